import math
from pathlib import Path

import torch
from torch import nn


def warmup_cosine(warmup: int, total: int, floor: float = 0.1):
    def factor(step: int) -> float:
        if step < warmup:
            return (step + 1) / warmup
        progress = (step - warmup) / max(total - warmup, 1)
        return floor + (1 - floor) * (1 + math.cos(math.pi * progress)) / 2

    return factor


class Ema:
    def __init__(self, model: nn.Module, decay: float) -> None:
        self.decay = decay
        self.shadow = {name: p.detach().clone() for name, p in model.named_parameters()}

    @torch.no_grad()
    def update(self, model: nn.Module) -> None:
        for name, p in model.named_parameters():
            self.shadow[name].lerp_(p, 1 - self.decay)

    def copy_to(self, model: nn.Module) -> None:
        model.load_state_dict(self.shadow, strict=False)


def write_checkpoint(folder: Path, step: int, keep: int = 2, **state) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    torch.save(state, folder / f"step-{step:06}.pt")
    for old in sorted(folder.glob("step-*.pt"))[:-keep]:
        old.unlink()
