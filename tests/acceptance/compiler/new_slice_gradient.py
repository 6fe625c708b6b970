"""Only the elements outside an overwritten slice get a gradient.

Source: pytorch/pytorch#183898
"""

import torch


def overwritten_sum(base):
    return torch.slice_scatter(base, torch.zeros(2), start=3, end=5).sum()


def gradient(function):
    base = torch.ones(9, requires_grad=True)
    function(base).backward()
    return base.grad


torch.testing.assert_close(gradient(torch.compile(overwritten_sum)), gradient(overwritten_sum))
