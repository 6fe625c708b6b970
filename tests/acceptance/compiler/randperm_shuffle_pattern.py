"""Shuffling rows with randperm must compile and keep every row exactly once.

Source: pytorch/pytorch#158457
"""

import torch


def shuffle(rows):
    return rows[torch.randperm(len(rows))]


torch.manual_seed(0)
rows = torch.arange(30.0).reshape(6, 5)
shuffled = torch.compile(shuffle)(rows)
torch.testing.assert_close(shuffled[shuffled[:, 0].argsort()], rows)
