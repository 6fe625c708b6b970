"""The best column of each row must not depend on how the two terms are laid out.

Source: pytorch/pytorch#178964
"""

import torch


def best_column(scores, bias):
    return (scores + bias).max(dim=1).indices


torch.manual_seed(1)
scores, bias = torch.randn(16, 16).t(), torch.randn(16, 16)
torch.testing.assert_close(torch.compile(best_column)(scores, bias), best_column(scores, bias))
