"""Repeated readings of a number, and whether two sets of them differ by more than their noise."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import NormalDist, fmean

from torchbisect.model.records import MetricValue


@dataclass(frozen=True)
class Sample:
    level: MetricValue
    weight: int  # readings behind the level
    squares: float = 0.0  # of deviations between repeats on one build
    freedom: int = 0

    @property
    def noise(self) -> float:
        return math.sqrt(self.squares / self.freedom) if self.freedom else 0.0


def sample(values: Sequence[MetricValue]) -> Sample:
    """The level and noise of one build's readings.

    It uses Yuen's trimmed mean, so that one slow run moves neither.
    """
    numbers = sorted(value for value in values if not isinstance(value, str))
    if len(set(values)) == 1 or len(numbers) < len(values):
        return Sample(values[0], len(values), 0.0, len(values) - 1)
    cut = len(numbers) // 5
    kept = numbers[cut : len(numbers) - cut]
    if kept[0] == kept[-1]:  # trimming must not make a noisy number look exact
        cut, kept = 0, numbers
    clipped = [kept[0]] * cut + kept + [kept[-1]] * cut
    middle = fmean(clipped)
    return Sample(fmean(kept), len(kept), sum((v - middle) ** 2 for v in clipped), len(kept) - 1)


def pooled(samples: Iterable[Sample]) -> Sample:
    parts = list(samples)
    numbers = [(part.level, part.weight) for part in parts if not isinstance(part.level, str)]
    level = parts[0].level if parts else 0.0
    if len({value for value, _ in numbers}) > 1:
        level = sum(value * weight for value, weight in numbers) / sum(w for _, w in numbers)
    weight = sum(part.weight for part in parts)
    return Sample(level, weight, sum(p.squares for p in parts), sum(p.freedom for p in parts))


def difference(old: MetricValue, new: MetricValue) -> float:
    """`new - old`. Two hashes are either equal or infinitely far apart."""
    if old == new:
        return 0.0
    if isinstance(old, str) or isinstance(new, str):
        return -math.inf if old == "inf" or new == "-inf" else math.inf
    return new - old


def score(old: Sample, new: Sample, everything: Sample) -> float:
    """How far apart two samples are, as a normal deviate.

    The noise may differ between levels, so it is the larger of theirs and that of `everything`.
    """
    gap = abs(difference(old.level, new.level))
    noise, freedom = max(everything.noise, pooled([old, new]).noise), everything.freedom
    if not gap or math.isinf(gap) or not noise:
        return math.inf if gap else 0.0
    if freedom < 2:
        return 0.0
    t = gap / (noise * math.sqrt(1 / old.weight + 1 / new.weight))
    # Student's t in closed form, within 1% from three degrees of freedom.
    return (freedom - 1) * math.sqrt(math.log1p(t * t / freedom) / (freedom - 1.5))


def threshold(confidence: float, comparisons: int) -> float:
    return NormalDist().inv_cdf(1 - (1 - confidence) / (2 * comparisons))
