"""Positions that are counted from ones must have the dtype that was asked for.

Source: pytorch/pytorch#189518
"""

import torch


def count_up():
    ones = torch.full((3, 5), 1, dtype=torch.int16)
    return torch.cumsum(ones, dim=1, dtype=torch.float64)


torch.testing.assert_close(torch.compile(count_up)(), count_up())
