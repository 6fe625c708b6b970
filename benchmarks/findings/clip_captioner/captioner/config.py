from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import tomllib


@dataclass(frozen=True)
class Corpus:
    samples: int
    grid: int
    text_length: int
    vocab: int
    patch_dim: int


@dataclass(frozen=True)
class Model:
    heads: int
    head_dim: int
    layers: int
    max_position: int
    theta: float

    @property
    def width(self) -> int:
        return self.heads * self.head_dim


@dataclass(frozen=True)
class Optim:
    lr: float
    betas: list[float]
    warmup: int
    steps: int
    ema: float


@dataclass(frozen=True)
class Run:
    seed: int
    batch: int
    compile: bool
    log_every: int
    checkpoint_every: int
    checkpoint_dir: str


@dataclass(frozen=True)
class Config:
    corpus: Corpus
    model: Model
    optim: Optim
    run: Run

    @classmethod
    def read(cls, path: Path) -> Config:
        raw = tomllib.loads(path.read_text())
        return cls(
            Corpus(**raw["corpus"]), Model(**raw["model"]), Optim(**raw["optim"]), Run(**raw["run"])
        )
