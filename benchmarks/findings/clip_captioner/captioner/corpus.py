from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from captioner.config import Corpus

FRAMES = 2


class Example(NamedTuple):
    patches: Tensor
    tokens: Tensor
    positions: Tensor


def coordinates(grid: int, text_length: int, start: int) -> Tensor:
    """Time, row and column of each patch, then of each token."""
    axes = torch.meshgrid(
        torch.arange(FRAMES), torch.arange(grid), torch.arange(grid), indexing="ij"
    )
    video = torch.stack(axes).flatten(1)
    text = (video.max() + 1 + torch.arange(text_length)).expand(3, -1)
    return torch.cat([video, text], dim=1) + start


class Clips(IterableDataset):
    def __init__(self, spec: Corpus, seed: int) -> None:
        self.spec, self.seed = spec, seed

    def __iter__(self) -> Iterator[Example]:
        spec, rng = self.spec, torch.Generator().manual_seed(self.seed)
        scenes = torch.randn(spec.vocab, spec.patch_dim, generator=rng)
        while True:
            for index in torch.randperm(spec.samples, generator=rng).tolist():
                scene = index % spec.vocab
                noise = torch.randn(FRAMES * spec.grid**2, spec.patch_dim, generator=rng)
                tokens = (scene + torch.arange(spec.text_length + 1)) % spec.vocab
                where = coordinates(spec.grid, spec.text_length, index % 4)
                yield Example(scenes[scene] + 0.1 * noise, tokens, where)


def batches(spec: Corpus, size: int, seed: int) -> DataLoader:
    return DataLoader(Clips(spec, seed), batch_size=size)
