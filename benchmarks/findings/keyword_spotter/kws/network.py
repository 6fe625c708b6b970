import logging

import torch
import torch.nn.functional as F
from torch import nn

log = logging.getLogger(__name__)


class SeparableBlock(nn.Module):
    def __init__(self, width, kernel, dropout):
        super().__init__()
        self.depthwise = nn.Conv1d(width, width, kernel, padding=kernel // 2, groups=width)
        self.pointwise = nn.Conv1d(width, width, 1)
        self.norm = nn.GroupNorm(4, width)
        self.drop = nn.Dropout(dropout)

    def forward(self, x):
        return x + self.drop(F.silu(self.norm(self.pointwise(self.depthwise(x)))))


class Codebook(nn.Module):
    """Nearest-neighbour quantiser whose entries follow a moving average."""

    def __init__(self, size, width, decay, revive_below):
        super().__init__()
        self.size, self.decay, self.revive_below = size, decay, revive_below
        self.adapting = False
        self.register_buffer("entries", torch.randn(size, width) * 0.5)
        self.register_buffer("usage", torch.ones(size))

    def forward(self, frames):
        flat = frames.reshape(-1, frames.size(-1))
        distance = (flat.detach()[:, None] - self.entries[None]).pow(2).sum(-1)
        codes = distance.argmin(-1)
        quantised = self.entries[codes].view_as(frames)
        commitment = F.mse_loss(frames, quantised)
        log.debug("quantised %d frames", flat.size(0))
        with torch.no_grad():
            if self.training and self.adapting:
                with torch.autocast("cpu", enabled=False):
                    members = F.one_hot(codes, self.size).float()
                    counts = members.sum(0)
                    means = members.t() @ flat.float() / counts.clamp(min=1)[:, None]
                    self.usage.lerp_(counts, 1 - self.decay)
                    self.entries.lerp_(means, (1 - self.decay) * (counts > 0).float()[:, None])
                    stale = self.usage < self.revive_below
                    if stale.any():
                        self.entries.copy_(
                            torch.where(stale[:, None], flat[: self.size], self.entries)
                        )
        return frames + (quantised - frames).detach(), commitment

    def perplexity(self):
        share = self.usage / self.usage.sum()
        return float(torch.exp(-(share * (share + 1e-9).log()).sum()))


class Spotter(nn.Module):
    def __init__(self, cfg, mel_bins, classes):
        super().__init__()
        self.stem = nn.Conv1d(mel_bins, cfg.width, 3, stride=2, padding=1)
        self.blocks = nn.Sequential(
            *(SeparableBlock(cfg.width, cfg.kernel, cfg.dropout) for _ in range(cfg.blocks))
        )
        self.codebook = Codebook(cfg.codebook_size, cfg.width, cfg.codebook_decay, cfg.revive_below)
        self.attend = nn.Linear(cfg.width, 1)
        self.classify = nn.Linear(cfg.width, classes)

    def forward(self, mel):
        frames = self.blocks(self.stem(mel.transpose(1, 2))).transpose(1, 2)
        units, commitment = self.codebook(frames)
        pooled = (self.attend(units).softmax(1) * units).sum(1)
        return self.classify(pooled), commitment
