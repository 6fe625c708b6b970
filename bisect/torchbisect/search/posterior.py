"""Where a failure begins, and how often good and bad builds show it: a posterior over all three.

Position `k` says that builds `k` and later are bad: 0 is all of them, and `size` is none. So
position 0 is also "no change", at any rate of failure.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import NamedTuple

# Each rate of failure, with its prior. They are tuned so that, at the cost of five repeats, no pair
# of rates misleads much more often than another: see benchmarks/search.py.
BAD = {1.0: 0.76, 0.85: 0.027, 0.7: 0.053, 0.55: 0.098, 0.4: 0.044, 0.25: 0.014, 0.1: 0.004}
GOOD_IF_STEADY = {0: 0.785, 0.05: 0.02, 0.12: 0.01, 0.22: 0.035, 0.35: 0.03, 0.5: 0.1, 0.65: 0.02}
GOOD_IF_FLAKY = {0: 0.48, 0.05: 0.3, 0.12: 0.05, 0.22: 0.13, 0.35: 0.02, 0.5: 0.015, 0.65: 0.005}
UNCHANGED = {1.0: 0.5, **dict.fromkeys((0.85, 0.7, 0.5, 0.35, 0.2, 0.1, 0.04), 0.5 / 7)}
LEAST_STEP = 0.15  # between the rate of good builds that fail too, and that of bad ones
RETURN = 0.05  # the prior that a steady failure had come and gone once before


class Count(NamedTuple):
    fails: int = 0
    passes: int = 0


NO_RUNS = Count()


def total(counts: Sequence[Count]) -> Count:
    return Count(sum(c.fails for c in counts), sum(c.passes for c in counts))


class Model(NamedTuple):
    prior: float
    bad: float  # the chance that one run of a bad build shows the failure
    good: float


_CHANGES = tuple(
    Model(prior * BAD[bad], bad, good)
    for bad in BAD
    for good, prior in (GOOD_IF_STEADY if bad == 1 else GOOD_IF_FLAKY).items()
    if not good or bad - good >= LEAST_STEP
)
_MODELS = {
    "a change": _CHANGES,
    "all bad": tuple(Model(prior, rate, 0.0) for rate, prior in UNCHANGED.items()),
    "none bad": tuple(model for model in _CHANGES if not model.good),
}


class Fit(NamedTuple):
    """How well one position explains the runs, and the rates that are expected if it is right."""

    log: float
    bad: float
    good: float


class Known(NamedTuple):
    """The runs of other builds, whose side is settled."""

    bad: Count = NO_RUNS
    good: Count = NO_RUNS

    @property
    def flaky(self) -> bool:
        return bool(self.bad.passes or self.good.fails)


NOTHING_KNOWN = Known()


class Posterior:
    def __init__(self, prior: Sequence[float], counts: Mapping[int, Count], known: Known) -> None:
        """Weigh each position by how well it explains the counts. `prior` has a weight for each."""
        stretches = list(_stretches(len(prior), counts, known))
        top = max(fit.log for _, fit in stretches)
        rows = [
            (math.exp(fit.log - top), fit.bad, fit.good, _entropy(fit.bad), _entropy(fit.good))
            for _, fit in stretches
        ]
        weight, bad, good, bad_noise, good_noise = zip(
            *(row for (size, _), row in zip(stretches, rows, strict=True) for _ in range(size)),
            strict=True,
        )
        mass = [w * p for w, p in zip(weight, prior, strict=True)]
        scale = sum(mass)
        self.mass = [each / scale for each in mass]
        self._mass = [0.0, *accumulate(self.mass)]
        self._shows = self._sums(bad), self._sums(good)
        self._noise = self._sums(bad_noise), self._sums(good_noise)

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


def is_bad(runs: Count, known: Known, confidence: float) -> bool | None:
    """Whether one more build is bad, by its runs. None while they leave too much doubt."""
    if_bad = _fit("a change", known.good, total([known.bad, runs])).log
    if_good = _fit("a change", total([known.good, runs]), known.bad).log
    sure = abs(if_bad - if_good) >= math.log(confidence / (1 - confidence))
    return if_bad > if_good if sure else None


def _stretches(
    positions: int, counts: Mapping[int, Count], known: Known
) -> Iterator[tuple[int, Fit]]:
    """The length and the fit of each stretch of positions that explain the runs equally well."""
    probed = sorted(build for build, count in counts.items() if any(count))
    steady = not known.flaky and not any(all(count) for count in counts.values())
    good, bad = known.good, total([known.bad, *counts.values()])
    returns, last = 0, NO_RUNS
    # Without other builds to go by, the two outer positions say that nothing changed.
    edges = sorted({-1, 0, *probed, positions - 2, positions - 1})
    for low, high in pairwise(edges):
        if any(count := counts.get(low, NO_RUNS)):
            good = total([good, count])
            bad = Count(bad.fails - count.fails, bad.passes - count.passes)
            returns, last = returns + bool(last.fails and count.passes), count
        kind = "a change"
        if low == -1 and not any(known.good):
            kind = "all bad"
        elif high == positions - 1 and not known.good.fails:
            kind = "none bad"
        fit = _fit(kind, good, bad)
        if steady and returns and last.passes and not bad.passes:
            returned = Fit(math.log(_CHANGES[0].prior) + returns * math.log(RETURN), 1.0, 0.0)
            fit = _mixture([fit, returned])
        yield high - low, fit


@lru_cache(maxsize=1 << 14)
def _fit(kind: str, good: Count, bad: Count) -> Fit:
    on_good, on_bad = _log_chances(good), _log_chances(bad)
    return _mixture(
        [
            Fit(math.log(m.prior) + on_good[m.good] + on_bad[m.bad], m.bad, m.good)
            for m in _MODELS[kind]
        ]
    )


def _mixture(fits: Sequence[Fit]) -> Fit:
    top = max(fit.log for fit in fits)
    if top == -math.inf:
        return fits[0]
    weights = [math.exp(fit.log - top) for fit in fits]
    weight = sum(weights)
    bad = sum(w * fit.bad for w, fit in zip(weights, fits, strict=True))
    good = sum(w * fit.good for w, fit in zip(weights, fits, strict=True))
    return Fit(top + math.log(weight), bad / weight, good / weight)


@lru_cache(maxsize=1 << 12)
def _log_chances(count: Count) -> dict[float, float]:
    return {rate: _log_chance(rate, count) for rate in {*GOOD_IF_FLAKY, *BAD, *UNCHANGED}}


def _log_chance(rate: float, count: Count) -> float:
    if (count.fails and rate == 0) or (count.passes and rate == 1):
        return -math.inf
    return sum(n * math.log(p) for n, p in zip(count, (rate, 1 - rate), strict=True) if n)


def _entropy(p: float) -> float:
    return 0.0 if p <= 0 or p >= 1 else -p * math.log2(p) - (1 - p) * math.log2(1 - p)
