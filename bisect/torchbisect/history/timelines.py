"""Runs, taken apart into a timeline for each cell on each channel."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import groupby
from typing import Literal, NamedTuple

from torchbisect.failures import changes, suites
from torchbisect.history.channels import channel_of_outcome, without_variant
from torchbisect.history.differences import Conditions, conditions_of
from torchbisect.model.builds import Build
from torchbisect.model.records import Cell, MetricValue, Result, Run, Signature
from torchbisect.plumbing.grouping import grouped

Tone = Literal["fail", "error", "known", "skip", "pass"]
VERDICTS = ("fail", "known", "pass")
Failure = tuple[str, Signature]  # with the ID of its test, if it has one


class Point(NamedTuple):
    """One result, with no more than a year of them can keep."""

    run: int  # its place among the runs
    tone: Tone
    conditions: Conditions
    failures: tuple[Failure, ...]  # that the config does not expect
    is_whole: bool  # it says of each test whether that fails
    metrics: Mapping[str, MetricValue]
    reason: str


@dataclass(frozen=True)
class Timeline:
    repro: str
    cell: Cell
    channel: str
    build: str | None  # the label of an older build that it stays on; None follows the newest
    points: Sequence[Point]  # oldest first, at most one for each run


def timelines(
    runs: Iterable[Run], picked: Mapping[str, Collection[str]]
) -> tuple[list[Run], list[Timeline]]:
    """The runs that have a point, without their results, and the timelines.

    `runs` come oldest first. `picked` has each repro's channels whose variant was picked.
    """
    kept: list[Run] = []
    cells: dict[tuple[str, frozenset[tuple[str, str]]], tuple[Cell, dict[str, list[Point]]]] = {}
    for run in runs:
        results = [result for result in run.results if _counts(result, run)]
        channel_of = cache(channel_of_outcome)
        for result in results:
            key = result.repro, frozenset(result.cell.items())
            _, channels = cells.setdefault(key, (result.cell, {}))
            points = channels.setdefault(channel_of(result.outcome.build), [])
            points.append(_point(len(kept), result, is_first=not points))
        if results:
            kept.append(replace(run, results=()))
    return kept, [
        Timeline(repro, cell, channel, build, own)
        for (repro, _), (cell, channels) in cells.items()
        for channel, points in _joined(channels, picked.get(repro, ())).items()
        for build, own in _by_build(points)
    ]


def _counts(result: Result, run: Run) -> bool:
    """Gates and later steps are judged last, so only a failure stands in a run that was cut off."""
    if result.outcome.build.is_patched:
        return False
    is_red = result.outcome.status == "fail" and not result.expected
    return is_red or run.state in ("finished", "out_of_budget")


def _point(run: int, result: Result, is_first: bool) -> Point:
    outcome = result.outcome
    tone: Tone = outcome.status
    unrun = suites.unrun(outcome) if outcome.tests else ()
    failures: tuple[Failure, ...] = ()
    is_whole, has_run_through = not unrun, tone == "pass"
    if tone == "fail":
        every = list(changes.failures(result))
        failures = tuple((test, each) for test, each, standing in every if not standing.expected)
        # A mismatch is found once the run has ended. Any other failure outside tests ends it.
        has_run_through = all(each.kind == "mismatch" for each in suites.outside(outcome))
        is_whole = is_whole and has_run_through
        tone = "known" if result.expected else "fail"
    reason = outcome.reason
    if unrun and tone != "fail":
        tone, reason = "error", reason or outcome.tests[unrun[0]].reason
    # A reused outcome is no new reading, and would make a noisy metric look steady.
    metrics = outcome.metrics if has_run_through and (is_first or not outcome.cached) else {}
    return Point(run, tone, conditions_of(outcome, result.job), failures, is_whole, metrics, reason)


def _joined(channels: dict[str, list[Point]], picked: Collection[str]) -> dict[str, list[Point]]:
    """Variants that were picked in turn are one channel, as they are to `bisect run`."""
    joined = dict(channels)
    for name, kin in grouped((c for c in channels if c in picked), without_variant).items():
        runs = [{point.run for point in channels[each]} for each in kin]
        are_in_turn = len(set().union(*runs)) == sum(map(len, runs))
        if are_in_turn and (name in kin or name not in channels):
            points = [point for each in kin for point in joined.pop(each)]
            joined[name] = sorted(points, key=lambda point: point.run)
    return joined


def _by_build(points: Sequence[Point]) -> Iterator[tuple[str | None, list[Point]]]:
    """The points of a channel's newest build so far, and those of each that ran behind it.

    Two releases of one run would otherwise take turns in a row, and look like a flake.
    """
    newest: list[Point] = []
    behind: set[str] = set()
    for _, together in groupby(points, lambda point: point.run):
        *older, last = sorted(together, key=lambda point: changes.age(point.conditions.build))
        if newest and _is_older(last.conditions.build, newest[-1].conditions.build):
            older.append(last)
        else:
            newest.append(last)
        behind.update(point.conditions.build.label for point in older)
    yield None, newest
    stayed = (point for point in points if point.conditions.build.label in behind)
    for label, own in grouped(stayed, lambda point: point.conditions.build.label).items():
        yield label, list({point.run: point for point in own}.values())


def _is_older(build: Build, other: Build) -> bool:
    return build.label != other.label and changes.age(build) < changes.age(other)
