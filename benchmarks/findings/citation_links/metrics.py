import json

import torch


def ranks_of(scores, edges):
    a, b = torch.tensor(edges).t()
    return (scores[a] > scores[a, b][:, None]).sum(1) + 1


def hits_at(scores, edges, k):
    return (ranks_of(scores, edges) <= k).float().mean().item()


def mrr(scores, edges):
    return ranks_of(scores, edges).float().reciprocal().mean().item()


class History:
    def __init__(self, path=None):
        self.path = path
        self.rows = []

    def log(self, **row):
        self.rows.append(row)
        print(
            " ".join(f"{k}={v:.4f}" if isinstance(v, float) else f"{k}={v}" for k, v in row.items())
        )

    def close(self):
        if self.path:
            with open(self.path, "w") as f:
                json.dump(self.rows, f, indent=1)


def auc(scores, positives, negatives):
    pos = scores[tuple(torch.tensor(positives).t())]
    neg = scores[tuple(torch.tensor(negatives).t())]
    return (pos[:, None] > neg[None, :]).float().mean().item()
