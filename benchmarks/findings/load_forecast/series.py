import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler


def simulate(meters, hours, seed):
    rs = np.random.RandomState(seed)
    t = np.arange(hours)
    base = rs.uniform(1.0, 3.0, (meters, 1))
    phase = rs.uniform(0, 2 * np.pi, (meters, 1))
    daily = 0.4 * np.sin(2 * np.pi * t / 24 + phase)
    weekend = 0.2 * ((t // 24) % 7 >= 5)
    return (base * (1 + daily - weekend) + 0.05 * rs.randn(meters, hours)).astype("float32")


def fill_gaps(load):
    for row in load:
        missing = np.isnan(row)
        row[missing] = np.interp(np.flatnonzero(missing), np.flatnonzero(~missing), row[~missing])
    return load


class Windows(Dataset):
    def __init__(self, load, first, last, lookback, horizon):
        self.load = torch.from_numpy(load)
        self.lookback, self.horizon = lookback, horizon
        self.keys = torch.tensor(
            [(m, h) for m in range(len(load)) for h in range(max(first, lookback), last, horizon)]
        )

    def __len__(self):
        return len(self.keys)

    def __getitem__(self, i):
        meter, hour = self.keys[i].tolist()
        row = self.load[meter]
        return self.keys[i], row[hour - self.lookback : hour], row[hour : hour + self.horizon]


def get_loaders(p, cluster):
    load = simulate(p["meters"], p["hours"], p["seed"])
    cut = p["hours"] - p["valid_hours"]
    loaders = []
    for first, last, shuffle in [(0, cut, True), (cut, p["hours"], False)]:
        ds = Windows(load, first, last, p["lookback"], p["horizon"])
        sampler = DistributedSampler(
            ds, cluster.size, cluster.rank, shuffle=shuffle, seed=p["seed"]
        )
        loaders.append(DataLoader(ds, batch_size=p["batch_size"], sampler=sampler))
    return loaders
