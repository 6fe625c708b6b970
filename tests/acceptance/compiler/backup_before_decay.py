"""A backup must keep the weights as they were before the decay.

Source: pytorch/pytorch#198131
"""

import torch


def decay(backup, weights):
    backup[0:, :] = weights[0:, :]
    return weights.mul_(0.5)


backup, weights = torch.zeros(3, 4), torch.full((3, 4), 8.0)
torch.compile(decay)(backup, weights)
torch.testing.assert_close(backup, torch.full((3, 4), 8.0))
