"""All that the recorder changes in a job: its seeds, and if asked, its weights or compiler."""

from __future__ import annotations

import functools
import os
import random
import sys
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from . import shards
from .fingerprints import ON_CPU
from .names import Model, walk
from .protocol import Watch

SEED = 20_250_806  # unusual, so that a job's own is told from it
WORDS = 624  # of the Mersenne Twister's state, which it renews when they are used up
MOST_RENEWALS = 200


class Seeds:
    """They are set before the job begins, so a job that sets its own is not affected."""

    def __init__(self, watch: Watch) -> None:
        rank = os.environ.get("RANK", "")
        self._seed = SEED + (int(rank) if watch.seeds_by_rank and rank.isdigit() else 0)
        self._numpy: Any = sys.modules.get("numpy")
        torch.manual_seed(self._seed)
        random.seed(self._seed)
        if self._numpy:
            self._numpy.random.seed(self._seed)

    def relied_on(self) -> Iterator[str]:
        """The generators that the job has drawn from without seeding them."""
        if torch.initial_seed() == self._seed:
            yield "torch"
        python = random.Random(self._seed)
        advance: Callable[[], object] = functools.partial(python.getrandbits, 32 * WORDS)
        if _leads_to(random.getstate()[1][0], advance, lambda: python.getstate()[1][0]):
            yield "random"
        if self._numpy:
            numpy, now = self._numpy.random.RandomState(self._seed), self._numpy.random.get_state()
            advance = functools.partial(numpy.bytes, 4 * WORDS)
            if _leads_to(now[1][0], advance, lambda: numpy.get_state()[1][0]):
                yield "NumPy"


def _leads_to(word: int, advance: Callable[[], object], first_word: Callable[[], int]) -> bool:
    """Whether drawing from a fresh generator brings its state to begin with that word."""
    for _ in range(MOST_RENEWALS):
        advance()
        if first_word() == word:
            return True
    return False


def nudge(model: Model, masters: Mapping[str, Any], watch: Watch) -> None:
    """Move each weight by about its rounding. Replicas get the same, and the job's dice rest."""
    for name, parameter in model.parameters().items():
        if isinstance(parameter, torch.nn.UninitializedParameter):
            continue
        data = shards.data_of(parameter).data
        if not data.is_floating_point() or data.is_meta:
            continue
        dice = torch.Generator().manual_seed(zlib.crc32(f"{watch.nudge_seed} {name}".encode()))
        for part in data.view(-1).split(ON_CPU) if data.is_contiguous() else [data]:
            shares = torch.rand(part.shape, generator=dice, dtype=torch.float32, device="cpu")
            part += part * ((2 * shares - 1) * watch.nudge).to(part.device)
        if name in masters:
            shards.local_of(masters[name]).data.copy_(data)


def turn_compiler_off() -> None:
    torch.compile = functools.partial(torch.compile, disable=True)


def split_graphs(model: Model) -> None:
    """Make Dynamo break its graph at each module, whose call can then be seen."""
    hook = torch.compiler.disable(lambda module, arguments: None)
    for _, module in walk(model.root(), ""):
        module.register_forward_pre_hook(hook)
