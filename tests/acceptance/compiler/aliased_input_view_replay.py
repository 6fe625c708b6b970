"""A function that mutates a buffer must be able to return a view of an overlapping input.

Source: pytorch/pytorch#198095
"""

import torch


def scale_then_flatten(buffer, tail):
    buffer.mul_(2)
    return tail.view(-1)


def run(fn):
    buffer = torch.arange(15.0).reshape(5, 3)
    return fn(buffer, buffer[2:])


torch.testing.assert_close(run(torch.compile(scale_then_flatten)), run(scale_then_flatten))
