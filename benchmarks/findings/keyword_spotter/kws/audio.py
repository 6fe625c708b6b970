import math

import torch
from torch.utils.data import DataLoader, Dataset, random_split


def hz_to_mel(hz):
    return 2595.0 * math.log10(1.0 + hz / 700.0)


def spec_augment(features, max_width=3):
    features = features.clone()
    start = int(torch.randint(features.size(0) - max_width, ()))
    features[start : start + max_width] = 0
    return features


class Chirps(Dataset):
    """Each keyword is a formant that sweeps across the mel bins at its own rate."""

    def __init__(self, cfg, seed):
        rng = torch.Generator().manual_seed(seed)
        self.labels = torch.arange(cfg.utterances) % len(cfg.keywords)
        time = torch.linspace(0, 1, cfg.frames)[None, :, None]
        bins = torch.arange(cfg.mel_bins)[None, None, :]
        rate = (self.labels[:, None, None] + 1) * 0.5
        centre = (cfg.mel_bins - 1) * (0.5 + 0.5 * torch.sin(math.pi * rate * time))
        clean = 3 * torch.exp(-0.5 * (bins - centre) ** 2)
        self.features = clean + cfg.noise * torch.randn(clean.shape, generator=rng)

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        features = self.features[index]
        return {"mel": features - features.mean(), "label": self.labels[index]}


def make_loaders(cfg):
    corpus = Chirps(cfg.data, cfg.seed)
    held = int(len(corpus) * cfg.data.holdout)
    rng = torch.Generator().manual_seed(cfg.seed)
    train, dev = random_split(corpus, [len(corpus) - held, held], generator=rng)
    size = cfg.train.batch_size
    return DataLoader(train, size, shuffle=True, drop_last=True), DataLoader(dev, size)
