"""Where a metric moved to another level, and stayed there.

A search repeats a build to learn the noise. Here the runs on either side are the repeats.
"""

import operator
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torchbisect.failures import metrics
from torchbisect.history.differences import Differences, PackagesOf, differences
from torchbisect.history.timelines import Point
from torchbisect.model.plans import Metric
from torchbisect.model.records import MetricValue
from torchbisect.search import samples

WINDOW = 10  # runs on each side, which give its level
HOLD = 3  # runs on each side that must keep to that level, at the least
JUMP = 3  # times the usual move between two runs, which a step must exceed
# A large matrix has a thousand series, and hardly one of them may show a false step.
CONFIDENCE, HOLD_CONFIDENCE = 1 - 1e-5, 0.999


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
    if len(values) < 2:
        return
    moves = _moves(values)
    sizes = sorted(moves)
    usual, start = sizes[(len(sizes) - 1) // 2], 0
    is_exact = metric.compare == "exact" and not usual  # so there is no noise to rule out
    for at in [at for at, move in enumerate(moves, 1) if move > JUMP * usual]:
        before, after = values[max(start, at - WINDOW) : at], values[at : at + WINDOW]
        levels = (before[-1], after[0]) if is_exact else _levels(before, after, sizes)
        if levels and metrics.moved(metric, *levels):
            start = at
            yield at, *levels


def _levels(
    before: Sequence[MetricValue], after: Sequence[MetricValue], sizes: Sequence[float]
) -> tuple[MetricValue, MetricValue] | None:
    """Both sides' levels, if they last and are clearly apart. `sizes` are all moves, sorted."""
    if not _holds(before, after, HOLD):
        return None
    # The more often a metric strays so far, the longer a level must last to be more than that.
    size = abs(samples.difference(before[-1], after[0]))
    strays = (len(sizes) - bisect_left(sizes, size / 2)) // 2  # each moves out, and back
    if not _holds(before, after, samples.lead_needed(strays, len(sizes), HOLD_CONFIDENCE)):
        return None
    # The median move is about one standard deviation, and a third as sure a measure of it.
    usual, freedom = sizes[(len(sizes) - 1) // 2], len(sizes) // 3
    old, new = _level(before[::-1], after[0]), _level(after, before[-1])
    noise = samples.pooled([old, new, samples.Sample(old.level, 1, usual**2 * freedom, freedom)])
    is_clear = samples.score(old, new, noise) > samples.threshold(CONFIDENCE, len(sizes))
    return (old.level, new.level) if is_clear else None


def _moves(values: Sequence[MetricValue]) -> list[float]:
    try:  # a year has a million readings, and nearly all are numbers
        return list(map(abs, map(operator.sub, values[1:], values)))
    except TypeError:
        return list(map(abs, map(samples.difference, values, values[1:])))


def _holds(before: Sequence[MetricValue], after: Sequence[MetricValue], runs: int) -> bool:
    """Whether each side keeps to itself for so many runs."""
    if min(len(before), len(after)) < runs:
        return False
    old, new = before[-1], after[0]
    stays = all(_is_nearer(value, new, old) for value in after[1:runs])
    return stays and all(_is_nearer(value, old, new) for value in before[-runs:-1])


def _is_nearer(value: MetricValue, own: MetricValue, other: MetricValue) -> bool:
    return abs(samples.difference(value, own)) < abs(samples.difference(value, other))


def _level(values: Sequence[MetricValue], other: MetricValue) -> samples.Sample:
    """That of the first value. A further step, or a stray, must not pass for its noise."""
    gap = abs(samples.difference(values[0], other))
    own = [value for value in values if abs(samples.difference(value, values[0])) < gap]
    return samples.sample(own)
