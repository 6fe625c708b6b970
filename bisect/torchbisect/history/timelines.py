"""Runs, taken apart into a timeline for each cell on each channel."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from types import MappingProxyType
from typing import Literal, NamedTuple

from torchbisect.failures import changes, suites
from torchbisect.history.channels import channel_of_outcome, without_variant
from torchbisect.history.differences import Conditions
from torchbisect.model.builds import Build
from torchbisect.model.records import Cell, MetricValue, Run, Signature
from torchbisect.plumbing.grouping import grouped
from torchbisect.store.briefs import Brief

Tone = Literal["fail", "error", "known", "skip", "pass"]
VERDICTS = ("fail", "known", "pass")
Failure = tuple[str, Signature]  # with the ID of its test, if it has one


class Point(NamedTuple):
    """One result, with no more than a year of them can keep."""

    run: int  # its place among the runs
    tone: Tone
    conditions: Conditions
    metrics: Mapping[str, MetricValue]
    failing: Mapping[str, Sequence[Signature]] = MappingProxyType({})  # by test; none is expected
    is_partial: bool = False  # its failure may have kept tests from running
    reason: str = ""  # of an error or a skip

    @property
    def build(self) -> Build:
        return self.conditions.build

    @property
    def failures(self) -> list[Failure]:
        return [(test, each) for test, own in self.failing.items() for each in own]


@dataclass(frozen=True)
class Timeline:
    repro: str
    cell: Cell
    channel: str
    build: str | None  # the label of an older build that it stays on; None follows the newest
    points: Sequence[Point]  # oldest first, at most one for each run


def timelines(
    runs: Iterable[tuple[Run, Sequence[Brief]]], picked: Mapping[str, Collection[str]]
) -> tuple[list[Run], list[Timeline]]:
    """The runs that have a point, and the timelines.

    `runs` come oldest first. `picked` has each repro's channels whose variant was picked.
    """
    kept: list[Run] = []
    cells: dict[tuple[str, frozenset[tuple[str, str]]], tuple[Cell, dict[str, list[Point]]]] = {}
    for run, briefs in runs:
        results = [brief for brief in briefs if _counts(brief, run)]
        channel_of = cache(channel_of_outcome)
        for result in results:
            key = result.repro, frozenset(result.cell.items())
            _, channels = cells.setdefault(key, (result.cell, {}))
            points = channels.setdefault(channel_of(result.build), [])
            points.append(_point(len(kept), result, is_first=not points))
        if results:
            kept.append(run)
    return kept, [
        Timeline(repro, cell, channel, build, own)
        for (repro, _), (cell, channels) in cells.items()
        for channel, points in _joined(channels, picked.get(repro, ())).items()
        for build, own in _by_build(points)
    ]


def _counts(brief: Brief, run: Run) -> bool:
    """Gates and later steps are judged last, so only a failure stands in a run that was cut off."""
    if brief.build.is_patched:
        return False
    if run.state in ("finished", "out_of_budget"):
        return True
    return brief.whole is not None and brief.outcome.status == "fail" and not brief.whole.expected


def _point(run: int, brief: Brief, is_first: bool) -> Point:
    own = brief.outcome
    conditions = Conditions(
        brief.build, own.project_commit, own.inputs, brief.job, own.lock, own.machine
    )
    # A reused outcome is no new reading, and would make a noisy metric look steady.
    metrics = own.metrics if is_first or not own.cached else {}
    if (result := brief.whole) is None:
        return Point(run, "pass", conditions, metrics)
    outcome, unrun = result.outcome, suites.unrun(result.outcome)
    if outcome.status != "fail":
        return Point(run, outcome.status, conditions, {}, reason=outcome.reason)
    # A mismatch is found once the run has ended. Any other failure outside tests ends it.
    broke_off = any(each.kind != "mismatch" for each in suites.outside(outcome))
    metrics = {} if broke_off else metrics
    if result.expected and unrun:
        return Point(run, "error", conditions, metrics, reason=outcome.tests[unrun[0]].reason)
    if result.expected:
        return Point(run, "known", conditions, metrics)
    failing: dict[str, list[Signature]] = {}
    for test, signature, standing in changes.failures(result):
        if not standing.expected:
            failing.setdefault(test, []).append(signature)
    has_whole_file = any(test and "::" not in test for test in failing)
    is_partial = bool(unrun) or has_whole_file or (broke_off and not outcome.tests)
    return Point(run, "fail", conditions, metrics, failing, is_partial)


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
    by_label = grouped(points, lambda point: point.build.label)
    ages = {label: changes.age(own[0].build) for label, own in by_label.items()}
    newest: dict[int, Point] = {}  # by run
    behind: set[str] = set()
    latest = points[0].build.label
    for point in points:
        label = point.build.label
        if label != latest and ages[label] < ages[latest]:
            behind.add(label)
            continue
        if point.run in newest:
            behind.add(newest[point.run].build.label)
        newest[point.run], latest = point, label
    yield None, list(newest.values())
    for label in sorted(behind, key=lambda label: (ages[label], label), reverse=True):
        yield label, list({point.run: point for point in by_label[label]}.values())
