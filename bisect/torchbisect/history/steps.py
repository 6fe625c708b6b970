"""Where a metric moved to another level, and stayed there.

A search repeats a build to learn the noise. Here the runs on either side are the repeats.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import median

from torchbisect.failures import metrics
from torchbisect.history.differences import Differences, PackagesOf, differences
from torchbisect.history.timelines import Point
from torchbisect.model.plans import Metric
from torchbisect.model.records import MetricValue
from torchbisect.search import samples

WINDOW = 10  # runs on each side, which give its level
HOLD = 3  # runs on each side that must keep to that level
JUMP = 3  # times the usual move between two runs, which a step must exceed
# A large matrix has a thousand series, and hardly one of them may show a false step.
CONFIDENCE = 1 - 1e-5


@dataclass(frozen=True)
class LevelStep:
    metric: str
    point: Point  # the first on the new level
    old: MetricValue
    new: MetricValue
    changed: Differences


def steps(points: Sequence[Point], metric: Metric, packages_of: PackagesOf) -> Iterator[LevelStep]:
    name = metric.name
    measured = [point for point in points if name in point.metrics]
    values = [point.metrics[name] for point in measured]
    for at, old, new in level_changes(values, metric):
        changed = differences(measured[at - 1].conditions, measured[at].conditions, packages_of)
        yield LevelStep(name, measured[at], old, new, changed)


def level_changes(
    values: Sequence[MetricValue], metric: Metric
) -> Iterator[tuple[int, MetricValue, MetricValue]]:
    """The index of each step's first value, with the levels before and after it."""
    if len(values) <= HOLD:
        return
    moves = [abs(samples.difference(old, new)) for old, new in pairwise(values)]
    least, start = JUMP * median(moves), 0
    needed = samples.threshold(CONFIDENCE, len(values))
    for at in (at for at, move in enumerate(moves, 1) if move > least):
        before, after = values[max(start, at - WINDOW) : at], values[at : at + WINDOW]
        if not _holds(before[-HOLD:], after[:HOLD], least):
            continue
        # The next step must not pass for this level's noise, nor the last for that one's.
        old, new = _level(before[::-1], after[0]), _level(after, before[-1])
        is_clear = samples.score(old, new, samples.pooled([old, new])) > needed
        if is_clear and metrics.moved(metric, old.level, new.level):
            start = at
            yield at, old.level, new.level


def _holds(before: Sequence[MetricValue], after: Sequence[MetricValue], usual: float) -> bool:
    """Whether each side keeps to itself. A metric that does not vary needs no runs to show that."""
    if len(before) < HOLD or (len(after) < HOLD and usual):
        return False
    return all(_is_nearer(v, before[-1], after[0]) for v in before) and all(
        _is_nearer(v, after[0], before[-1]) for v in after
    )


def _is_nearer(value: MetricValue, own: MetricValue, other: MetricValue) -> bool:
    return abs(samples.difference(value, own)) < abs(samples.difference(value, other))


def _level(values: Sequence[MetricValue], other: MetricValue) -> samples.Sample:
    gap = abs(samples.difference(values[0], other))
    own = [value for value in values if abs(samples.difference(value, values[0])) < gap]
    return samples.sample(own)
