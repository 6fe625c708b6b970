"""Where a failure begins, and how often it shows: a posterior over both.

Position `k` says that builds `k` and later are bad: 0 is all of them, and `size` is none.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

STEADY = 0.7  # the prior that a bad build fails every time
FLAKY = {0.85: 0.15, 0.7: 0.2, 0.55: 0.3, 0.4: 0.22, 0.25: 0.1, 0.1: 0.03}  # rate: its share
STRAY = 0.02  # the prior that good builds show the failure too, at a tenth of the rate
RETURN = 0.05  # the prior that the failure had come and gone once before


class Count(NamedTuple):
    fails: int = 0
    passes: int = 0


NO_RUNS = Count()


def total(counts: Sequence[Count]) -> Count:
    return Count(sum(c.fails for c in counts), sum(c.passes for c in counts))


@dataclass(frozen=True)
class Model:
    prior: float
    bad: float  # the chance that one run of a bad build shows the failure
    good: float


_RATES = [(STEADY, 1.0), *(((1 - STEADY) * share, rate) for rate, share in FLAKY.items())]
MODELS = [
    model
    for prior, rate in _RATES
    for model in (Model(prior * (1 - STRAY), rate, 0.0), Model(prior * STRAY, rate, rate / 10))
]


class Posterior:
    def __init__(self, prior: Sequence[float], counts: Mapping[int, Count], known: Count) -> None:
        """Weigh each position by how well it explains the counts.

        `prior` has one weight a position. `known` counts runs of other bad builds.
        """
        self.mass = [0.0] * len(prior)
        self._bad = [0.0] * len(prior)  # the expected rates, given each position
        self._good = [0.0] * len(prior)
        stretches = list(_stretches(len(prior), counts, known))
        top = max(log for _, fits in stretches for log, _ in fits)
        for positions, fits in stretches:
            weights = [(math.exp(log - top), model) for log, model in fits]
            weight = sum(w for w, _ in weights)
            if weight > 0:
                bad = sum(w * model.bad for w, model in weights) / weight
                good = sum(w * model.good for w, model in weights) / weight
                for k in positions:
                    self.mass[k] = weight * prior[k]
                    self._bad[k], self._good[k] = bad, good
        scale = sum(self.mass)
        self.mass = [mass / scale for mass in self.mass]
        self._mass = self._sums([1.0] * len(prior))
        self._shows = self._sums(self._bad), self._sums(self._good)
        self._noise = (
            self._sums([_entropy(p) for p in self._bad]),
            self._sums([_entropy(p) for p in self._good]),
        )

    def between(self, low: int, high: int) -> float:
        """The chance that build `low` is good and build `high` is bad."""
        return self._mass[high + 1] - self._mass[low + 1]

    def gain(self, build: int, low: int, high: int) -> float:
        """The bits that a run of `build` gives on the position, beyond runs of `low` and `high`."""
        mass = self.between(low, high)
        if mass < 1e-12:
            return 0.0

        def mean(sums: tuple[list[float], list[float]]) -> float:
            bad, good = sums
            return (bad[build + 1] - bad[low + 1] + good[high + 1] - good[build + 1]) / mass

        return mass * (_entropy(mean(self._shows)) - mean(self._noise))

    def _sums(self, values: Sequence[float]) -> list[float]:
        return [0.0, *accumulate(m * v for m, v in zip(self.mass, values, strict=True))]


def _stretches(
    positions: int, counts: Mapping[int, Count], known: Count
) -> Iterator[tuple[range, list[tuple[float, Model]]]]:
    """Each stretch of positions between two probed builds, with each model's log fit there.

    A stretch's positions explain the runs equally well, so it is fitted once.
    """
    probed = sorted(build for build, count in counts.items() if any(count))
    steady = not known.passes and not any(all(count) for count in counts.values())
    for cut, (low, high) in enumerate(pairwise([-1, *probed, positions - 1])):
        older = [counts[build] for build in probed[:cut]]
        good, bad = total(older), total([known, *(counts[build] for build in probed[cut:])])
        fits = [
            (math.log(m.prior) + _log_chance(m.bad, bad) + _log_chance(m.good, good), m)
            for m in MODELS
        ]
        if steady and good.fails and older[-1].passes and not bad.passes:
            returns = sum(1 for a, b in pairwise(older) if a.fails and b.passes)
            fits.append((math.log(STEADY) + returns * math.log(RETURN), MODELS[0]))
        yield range(low + 1, high + 1), fits


def _log_chance(rate: float, count: Count) -> float:
    if (count.fails and rate == 0) or (count.passes and rate == 1):
        return -math.inf
    return sum(n * math.log(p) for n, p in zip(count, (rate, 1 - rate), strict=True) if n)


def _entropy(p: float) -> float:
    return 0.0 if p <= 0 or p >= 1 else -p * math.log2(p) - (1 - p) * math.log2(1 - p)
