"""Since when a timeline has been red, when each of its failures began, and what was found."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple

from torchbisect.failures import metrics, signatures
from torchbisect.history.differences import Differences, PackagesOf, differences
from torchbisect.history.timelines import VERDICTS, Failure, Point, Timeline
from torchbisect.model.plans import Metric
from torchbisect.model.records import LOCATED, Finding, Run
from torchbisect.plumbing.grouping import grouped


class Found(NamedTuple):
    run: str  # the ID of the run that shows it
    finding: Finding


@dataclass(frozen=True)
class Onset:
    """A run of a red stretch in which failures began."""

    point: Point
    before: Point | None  # the last verdict without them
    failures: tuple[Failure, ...]
    is_current: bool  # else they only began the stretch, and others keep it red
    changed: Differences | None
    findings: tuple[Found, ...]


def onsets(timeline: Timeline, runs: Sequence[Run], packages_of: PackagesOf) -> list[Onset]:
    """Oldest first, and so from the run that turned it red. Empty unless its last verdict is red.

    An error or a skip is no verdict, so it neither begins nor ends a stretch.
    """
    judged = [point for point in timeline.points if point.tone in VERDICTS]
    red = list(takewhile(lambda at: judged[at].tone == "fail", reversed(range(len(judged)))))
    if not red:
        return []
    current = grouped(judged[-1].failures, lambda failure: _start(failure, judged, red))
    found = []
    for at, failures in sorted(({red[-1]: judged[red[-1]].failures} | current).items()):
        earlier = (p for p in reversed(judged[:at]) if _says_of(p, failures))
        point, before = judged[at], next(earlier, None)
        changed = differences(before.conditions, point.conditions, packages_of) if before else None
        findings = tuple(_findings(timeline, failures, before, judged[at:], runs))
        is_current = at in current or not current
        found.append(Onset(point, before, tuple(failures), is_current, changed, findings))
    return found


def shows(point: Point, failure: Failure) -> bool | None:
    """Whether it has the failure. None if it may not have reached that test."""
    test, signature = failure
    if any(signatures.same(each, signature) for each in point.failing.get(test, ())):
        return True
    return False if _says_of(point, [failure]) else None


def _says_of(point: Point, failures: Sequence[Failure]) -> bool:
    return not point.is_partial or not all(test for test, _ in failures)


def _start(failure: Failure, judged: Sequence[Point], red: Sequence[int]) -> int:
    """Where the failure began. `red` are the stretch's places in `judged`, newest first."""
    start = red[0]
    for at in red:
        is_shown = shows(judged[at], failure)
        if is_shown is False:
            break
        if is_shown:
            start = at
    return start


def _findings(
    timeline: Timeline,
    failures: Sequence[Failure],
    before: Point | None,
    red: Sequence[Point],
    runs: Sequence[Run],
) -> Iterator[Found]:
    """For each failure, the latest finding since it began; a located one before any other."""
    # A finding that clears torch has only the build that passed before.
    labels = {point.build.label for point in (before, *red) if point}
    own = [
        Found(finding.run or run.id, finding)
        for run in reversed(runs[red[0].run :])
        for finding in run.findings
        if finding.repro == timeline.repro and timeline.cell in (finding.cell, *finding.cells)
        if finding.kind != "fix" and _is_on(finding, labels)
    ]
    own.sort(key=lambda found: found.finding.kind not in LOCATED)
    best = (next((f for f in own if _is_about(f.finding, each)), None) for each in failures)
    yield from {id(found): found for found in best if found}.values()


def _is_on(finding: Finding, labels: set[str]) -> bool:
    """A finding names no channel, so the builds that it tried tell whose it is."""
    ends = (build.torch.label for build in (finding.before_build, finding.after_build) if build)
    tried = {*ends, *(step.label for step in finding.trail), *filter(None, [finding.after])}
    return not tried or not tried.isdisjoint(labels)


def _is_about(finding: Finding, failure: Failure) -> bool:
    test, signature = failure
    if finding.metric and metrics.gated_by(signature, [Metric(finding.metric.name)]):
        return True
    if finding.tests and test not in finding.tests:
        return False
    return finding.signature is not None and signatures.same(finding.signature, signature)
