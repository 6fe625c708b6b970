import itertools

import torch
import torch.nn as nn
import torch.nn.functional as F
from ops import affinity, reverse_grad


class GraphConv(nn.Module):
    def __init__(self, d_in, d_out):
        super().__init__()
        self.neigh = nn.Linear(d_in, d_out)
        self.root = nn.Linear(d_in, d_out, bias=False)

    def forward(self, x, adj):
        return adj @ self.neigh(x) + self.root(x)


class Encoder(nn.Module):
    def __init__(self, d_in, hidden, layers):
        super().__init__()
        dims = [d_in] + [hidden] * layers
        self.convs = nn.ModuleList(GraphConv(a, b) for a, b in itertools.pairwise(dims))

    def forward(self, x, adj):
        for i, conv in enumerate(self.convs):
            x = conv(x, adj)
            if i + 1 < len(self.convs):
                x = F.elu(x)
        return x


class LinkModel(nn.Module):
    def __init__(self, d_in, n_venues, hidden=16, layers=2, directed=False, debias=0.0):
        super().__init__()
        self.encoder = Encoder(d_in, hidden, layers)
        self.as_target = nn.Linear(hidden, hidden) if directed else None
        self.venue_head = nn.Linear(hidden, n_venues)
        self.temperature = nn.Parameter(torch.tensor(4.0))
        self.debias = debias

    def forward(self, x, adj):
        z = self.encoder(x, adj)
        targets = self.as_target(z) if self.as_target is not None else None
        scores = affinity(z, targets) * self.temperature
        venue_in = reverse_grad(z, self.debias) if self.debias else z
        return scores, self.venue_head(venue_in)


def bpr_loss(scores, anchor, pos, neg):
    return -F.logsigmoid(scores[anchor, pos] - scores[anchor, neg]).mean()
