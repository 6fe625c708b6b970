import torch
from torch import nn


class QuantileGRU(nn.Module):
    def __init__(self, hidden, horizon, quantiles):
        super().__init__()
        self.horizon = horizon
        self.register_buffer("levels", torch.tensor(quantiles))
        self.rnn = nn.GRU(1, hidden, batch_first=True)
        self.head = nn.Linear(hidden, horizon * len(quantiles))

    def forward(self, past):
        centre = past.mean(1, keepdim=True)
        spread = past.std(1, keepdim=True) + 1e-3
        _, state = self.rnn(((past - centre) / spread).unsqueeze(-1))
        out = self.head(state[-1]).view(len(past), self.horizon, -1)
        return out.sort(-1).values * spread.unsqueeze(-1) + centre.unsqueeze(-1)


class SeasonalNaive(nn.Module):
    def __init__(self, horizon, period=24):
        super().__init__()
        self.horizon, self.period = horizon, period

    def forward(self, past):
        return past[:, -self.period :][:, : self.horizon].unsqueeze(-1)


def pinball(forecast, actual, levels):
    err = actual.unsqueeze(-1) - forecast
    return torch.maximum(levels * err, (levels - 1) * err).mean((1, 2))
