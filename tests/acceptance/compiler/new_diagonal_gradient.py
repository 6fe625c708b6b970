"""Only the elements outside an overwritten diagonal get a gradient.

Source: pytorch/pytorch#183602
"""

import torch


def overwritten_sum(base):
    return torch.diagonal_scatter(base, torch.zeros(4)).sum()


def gradient(function):
    base = torch.ones(4, 4, requires_grad=True)
    function(base).backward()
    return base.grad


torch.testing.assert_close(gradient(torch.compile(overwritten_sum)), gradient(overwritten_sum))
