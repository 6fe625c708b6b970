"""Which earlier outcome a result is compared with, and what changed. No I/O."""

from collections.abc import Sequence
from dataclasses import replace

from torchbisect.failures import metrics
from torchbisect.failures.changes import age, with_changes
from torchbisect.model.builds import Build
from torchbisect.model.plans import Metric
from torchbisect.model.records import MetricValue, Outcome, Result


def channel_of(build: Build) -> str:
    """What a build's history is filed under. Give it as listed: PyPI's CUDA changes by release."""
    channel = f"{build.kind} {build.variant or '-'} {build.device} py{build.python}"
    return f"{channel} {build.patch}" if build.patch else channel


def differ_only_in_variant(channel: str, other: str) -> bool:
    """Whether two channels differ in their variant, and in nothing else."""
    one, another = channel.split(), other.split()
    return one.pop(1) != another.pop(1) and one == another


def not_after(build: Build, past: Sequence[Result]) -> list[Result]:
    """The results of builds no later than this one, nearest first. `past` is newest first."""
    earlier = [result for result in past if age(result.outcome.build) <= age(build)]
    return sorted(
        earlier,
        key=lambda result: (age(result.outcome.build), result.outcome.build.label == build.label),
        reverse=True,
    )


def previous_of(build: Build, past: Sequence[Result]) -> Result | None:
    """The same build's last result, so that nothing is news twice, else the nearest before it."""
    return next(iter(not_after(build, past) or past), None)


def compared(
    result: Result, past: Sequence[Result], watched: Sequence[Metric], beside: Outcome | None = None
) -> Result:
    """The result with what changed. `beside` is the cell on the run's next older build."""
    new = result.outcome
    previous = previous_of(new.build, past)
    if previous and previous.outcome.status == "skip" and new.status != "skip":
        # A night that could not test the cell makes its old failure no news, and hides no fix.
        tested = [each for each in past if each.outcome.status != "skip"]
        previous = previous_of(new.build, tested) or previous
    if previous is None or new.status == "error":
        return result
    old = previous.outcome
    # A build that is older than the one that failed has fixed nothing.
    if new.status == "fail" or age(old.build) <= age(new.build):
        result = with_changes(result, old, [each.outcome for each in not_after(new.build, past)])
        result = _if_worse_again(result, old, watched)
    moved = _moved(old, new, watched) | (_moved(beside, new, watched) if beside else {})
    if not beside and is_same_run(old, new):  # it is as much of a move as it was last time
        moved = {name: pair for name, pair in previous.moved.items() if name in new.metrics}
    return replace(result, previous=old.build.label, moved=moved)


def _if_worse_again(result: Result, old: Outcome, watched: Sequence[Metric]) -> Result:
    """A gate that had failed has changed if its metric is worse yet."""
    others, new = dict(result.others), result.outcome
    for signature in new.signatures:
        metric, standing = metrics.gated_by(signature, watched), others.get(signature.id)
        if metric and standing and standing.change == "still" and not standing.expected:
            then, now = (outcome.metrics.get(metric.name) for outcome in (old, new))
            if then is not None and (now is None or metrics.is_worse(metric, then, now)):
                others[signature.id] = replace(standing, change="changed")
    is_news = others != result.others and result.change == "still"
    return replace(result, others=others, change="changed" if is_news else result.change)


def is_same_run(old: Outcome, new: Outcome) -> bool:
    return new.cached and (old.finished, old.build.label) == (new.finished, new.build.label)


def _moved(
    old: Outcome, new: Outcome, watched: Sequence[Metric]
) -> dict[str, tuple[MetricValue, MetricValue]]:
    return {
        metric.name: (old.metrics[metric.name], new.metrics[metric.name])
        for metric in watched
        if metric.name in old.metrics
        and metric.name in new.metrics
        and metrics.moved(metric, old.metrics[metric.name], new.metrics[metric.name])
    }
