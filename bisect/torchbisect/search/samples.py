"""Repeated readings of a number, and whether two sets of them differ by more than their noise."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from statistics import NormalDist, fmean, median

from torchbisect.model.records import MetricValue

FAR = 6  # standard deviations from its fellows, beyond which a reading was disturbed
NEAR = 0.05  # of the level, within which none was
_QUANTILE = 0.35  # of the gaps between repeats. It holds until 40% of the readings are disturbed.
_GAP = math.sqrt(2) * NormalDist().inv_cdf((1 + _QUANTILE) / 2)  # that gap, in standard deviations


@dataclass(frozen=True)
class Sample:
    level: MetricValue
    weight: int  # readings behind the level
    squares: float = 0.0  # of deviations between repeats on one build
    freedom: int = 0
    strays: int = 0  # disturbed readings, which are left out of the rest

    @property
    def noise(self) -> float:
        return math.sqrt(self.squares / self.freedom) if self.freedom else 0.0


def reach(builds: Iterable[Sequence[MetricValue]]) -> float:
    """How far a reading may lie from the others of its build, and not count as disturbed."""
    numbers = [[v for v in values if not isinstance(v, str)] for values in builds]
    gaps = sorted(abs(a - b) for values in numbers for a, b in combinations(values, 2))
    if not gaps:
        return math.inf
    size = median(abs(value) for values in numbers for value in values)
    return max(FAR * gaps[int(_QUANTILE * len(gaps))] / _GAP, NEAR * size)


def sample(values: Sequence[MetricValue], within: float = math.inf) -> Sample:
    """The level and noise of one build's readings: of the largest cluster that lies `within`."""
    numbers = sorted(value for value in values if not isinstance(value, str))
    if len(set(values)) == 1 or len(numbers) < len(values):
        return Sample(values[0], len(values), 0.0, len(values) - 1)
    middle = median(numbers)
    centres = sorted(numbers, key=lambda number: abs(number - middle))
    cluster = max(([n for n in numbers if abs(n - c) <= within] for c in centres), key=len)
    if len(numbers) >= 24 and len(cluster) < 0.6 * len(numbers):  # so many are the noise itself
        cluster = numbers
    return replace(_trimmed(cluster), strays=len(numbers) - len(cluster))


def lead_needed(strays: int, readings: int, confidence: float) -> int:
    """By how many readings a level must outnumber the disturbed ones, which may agree by chance."""
    rate = min(0.25, (strays + 1) / (readings + 6))
    # A search meets many disturbed runs, and each is a chance to be fooled.
    return math.ceil(math.log((1 - confidence) / 50) / math.log(rate / (1 - rate)))


def _trimmed(numbers: Sequence[float]) -> Sample:
    """Yuen's trimmed mean of sorted numbers, which heavy tails do not move."""
    if numbers[0] == numbers[-1]:
        return Sample(numbers[0], len(numbers), 0.0, len(numbers) - 1)
    cut = len(numbers) // 5
    kept = numbers[cut : len(numbers) - cut]
    if kept[0] == kept[-1]:  # trimming must not make a noisy number look exact
        cut, kept = 0, numbers
    clipped = [*[kept[0]] * cut, *kept, *[kept[-1]] * cut]
    middle = fmean(clipped)
    return Sample(fmean(kept), len(kept), sum((v - middle) ** 2 for v in clipped), len(kept) - 1)


def pooled(samples: Iterable[Sample]) -> Sample:
    parts = list(samples)
    numbers = [(part.level, part.weight) for part in parts if not isinstance(part.level, str)]
    level = parts[0].level if parts else 0.0
    if len({value for value, _ in numbers}) > 1:
        level = sum(value * weight for value, weight in numbers) / sum(w for _, w in numbers)
    return Sample(
        level,
        sum(part.weight for part in parts),
        sum(part.squares for part in parts),
        sum(part.freedom for part in parts),
        sum(part.strays for part in parts),
    )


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
