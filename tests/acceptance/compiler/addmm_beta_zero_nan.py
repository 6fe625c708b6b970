"""With beta=0.0, addmm must ignore its first argument, even when that holds NaN.

Source: pytorch/pytorch#196596
"""

import torch


def project(scratch, row, weight):
    return torch.addmm(scratch, row, weight, beta=0.0)


scratch = torch.tensor([1.0, torch.nan, 2.0, torch.nan, 3.0])
row = torch.tensor([[1.0, -2.0, 0.5]])
weight = torch.arange(15.0).reshape(3, 5)
torch.testing.assert_close(torch.compile(project)(scratch, row, weight), row @ weight)
