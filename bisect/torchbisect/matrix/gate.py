"""`gate: true`: a cell fails when one of its metrics is worse than it was, or cannot be judged."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from torchbisect.failures import changes, metrics, suites
from torchbisect.failures.metrics import NOT_PRINTED, UNSTEADY, WORSE, gate_failure, shown
from torchbisect.matrix import history, known
from torchbisect.matrix.result_grid import RECENT, GridIndex, ResultGrid
from torchbisect.model.errors import OutOfBudgetError
from torchbisect.model.plans import Metric
from torchbisect.model.records import MetricValue, Outcome, Result, Signature
from torchbisect.search import samples

RUNS = (3, 6, 12, 24)  # of each build, until it is clear; only the first if no reading varies
NEAR = 5  # past readings


class Reference(NamedTuple):
    outcome: Outcome
    at: GridIndex | None = None  # if it is of this run, and so can be measured again
    near: Sequence[Outcome] = ()  # else those of the past beside it, which steady a noisy level

    @property
    def build_name(self) -> str:
        return self.outcome.build.name


class UnjudgedError(Exception):
    """A level may be worse, but its noise or its unit hides that."""


def apply(grid: ResultGrid) -> None:
    """Add the failures to the grid's outcomes. A pass that time runs out on is withdrawn."""
    gated = [metric for metric in grid.repro.metrics if metric.gate]
    if not gated:
        return
    for row in range(len(grid.plan.jobs)):
        for at in ((column, row) for column in grid.history_order):
            outcome = grid.outcomes.get(at)
            if outcome is None or outcome.status not in ("pass", "fail"):
                continue
            found, doubts = list[Signature](), list[str]()
            try:
                for metric in gated:
                    try:
                        found += filter(None, [_failure(grid, at, metric)])
                    except UnjudgedError as error:
                        doubts.append(str(error))
            except OutOfBudgetError:
                if outcome.status == "pass":
                    del grid.outcomes[at]
                continue
            if found:
                signatures = (*outcome.signatures, *found)
                grid.outcomes[at] = replace(outcome, status="fail", signatures=signatures)
            elif doubts:
                grid.outcomes[at] = replace(outcome, status="error", reason="; ".join(doubts))


def notes(grid: ResultGrid) -> Iterator[str]:
    """Names the gates that a run with `--test` had nothing to judge by."""
    repro = grid.repro
    if not grid.plan.jobs[0].tests:
        return
    for metric in repro.metrics:
        builds = {at[0] for at, outcome in grid.outcomes.items() if metric.name in outcome.metrics}
        if metric.gate and len(builds) < 2:
            yield f"{repro.name}: {metric.name} was not gated: --test needs it from two builds"


def _failure(grid: ResultGrid, at: GridIndex, metric: Metric) -> Signature | None:
    new = grid.outcomes[at].metrics.get(metric.name)
    if new is None:
        return _not_printed(grid, at, metric)
    if new == "nan":
        return None  # it has failed already
    for index, reference in enumerate(_references(grid, at, metric)):
        units = [o.units.get(metric.name) for o in (grid.outcomes[at], reference.outcome)]
        if all(units) and units[0] != units[1]:
            raise UnjudgedError(
                f"{metric.name} is in {units[0]}, against {units[1]} on"
                f" {reference.build_name}. Print it in one unit"
            )
        # A fresh move for the better is repeated too, as the value may have become random.
        differs = metrics.is_worse if index else metrics.moved
        if differs(metric, reference.outcome.metrics[metric.name], new) and (
            failure := _repeated(grid, at, metric, reference)
        ):
            return failure
    return None


def _not_printed(grid: ResultGrid, at: GridIndex, metric: Metric) -> Signature | None:
    """The failure of a run without the metric, unless another failure may be the reason."""
    outcome = grid.outcomes[at]
    if reference := next(_references(grid, at, metric), None):
        if _failed(outcome) - _failed(reference.outcome):
            return None
        what = f"was not printed, against {_level(reference, metric)}"
        return gate_failure(NOT_PRINTED, metric, what)
    if _broke_off(outcome) or grid.plan.jobs[0].tests:  # the chosen tests may never print it
        return None
    remedy = "Check its `regex`" if metric.regex else f"Print `{metric.name}=NUMBER`"
    if outcome.tests:
        remedy = "pytest hides what tests print, unless it is given -s"
    return gate_failure(NOT_PRINTED, metric, f"is gated, but was not printed. {remedy}")


def _level(reference: Reference, metric: Metric) -> str:
    return f"{shown(reference.outcome.metrics[metric.name])} on {reference.build_name}"


def _broke_off(outcome: Outcome) -> bool:
    return any(signature.kind != "mismatch" for signature in suites.outside(outcome))


def _failed(outcome: Outcome) -> set[str]:
    return {test or s.id for test, s in suites.failures(outcome) if s.kind != "mismatch"}


def _references(grid: ResultGrid, at: GridIndex, metric: Metric) -> Iterator[Reference]:
    """Of the run's older builds, and then of the cell's past, as far as each was accepted.

    A level that failed the gate is no reference, or the next run would be green again.
    """
    (column, row), now = at, grid.outcomes[at]
    older = grid.history_order[: grid.history_order.index(column)]
    older = [other for other in older if not grid.builds[other].is_patched]
    cell, ran = grid.plan.jobs[row].cell, {}
    for other in (other for other in reversed(older) if (other, row) in grid.outcomes):
        [result] = known.marked([Result("", cell, grid.outcomes[other, row])], grid.known[other])
        if _is_accepted(result, metric, now):
            ran[other, row] = result
    places = list(ran)
    for index in _nearest_and_furthest(list(ran.values()), metric):
        yield Reference(ran[places[index]].outcome, places[index])
    if grid.plan.jobs[0].tests:  # the past is of the whole suite, which has other metrics
        return
    for limit in (RECENT, None):
        accepted = [result for result in grid.past(at, limit) if _is_accepted(result, metric, now)]
        if past := history.not_after(grid.builds[column], accepted)[:RECENT]:
            indices = _nearest_and_furthest(past, metric)
            level = [result.outcome for result in past[: indices[-1] + 1]]
            for index in indices:
                yield Reference(level[index], near=level[-NEAR:] if index else level[:NEAR])
            return


def _nearest_and_furthest(accepted: Sequence[Result], metric: Metric) -> list[int]:
    """Small steps add up, so the furthest counts too: back to a move that the config accepted."""
    moves = (
        index
        for index, result in enumerate(accepted)
        if any(metrics.gated_by(signature, [metric]) for signature in result.outcome.signatures)
    )
    return sorted({0, next(moves, len(accepted) - 1)}) if accepted else []


def _is_accepted(result: Result, metric: Metric, now: Outcome) -> bool:
    value = result.outcome.metrics.get(metric.name, "nan")
    moves = (each for _, s, each in changes.failures(result) if metrics.gated_by(s, [metric]))
    # A run that broke off has not the metric of a whole one, but has that of one that broke alike.
    is_alike = not _broke_off(result.outcome) or _failed(result.outcome) == _failed(now)
    return value != "nan" and is_alike and all(m.expected for m in moves)


def _repeated(
    grid: ResultGrid, at: GridIndex, metric: Metric, reference: Reference
) -> Signature | None:
    """What repeats make of a reading that has left its reference. None: it is no worse."""
    # Each look at the growing samples is one more chance to be fooled.
    options = grid.lab.options
    needed = samples.threshold(options.confidence, len(RUNS) - 1)
    against = f"against {_level(reference, metric)}"
    what = f"is {shown(grid.outcomes[at].metrics[metric.name])}, {against}"
    remedy = "" if metric.compare or metric.worse else ". If that is better, declare `compare`"
    worse = gate_failure(WORSE, metric, what + remedy)
    for runs in RUNS:
        places = [at, *filter(None, [reference.at])]
        outcomes = grid.lab.run([grid.probe(p, n) for p in places for n in range(runs)])
        new = _readings(outcomes[:runs], metric) or _readings([grid.outcomes[at]], metric)
        old = _readings(outcomes[runs:], metric) or _readings([reference.outcome], metric)
        if len(set(new)) > 1:
            old = _readings(reference.near, metric) or old
        if len(new) < 2 or len(set(new)) == len(set(old)) == 1:
            return worse if metrics.is_worse(metric, old[0], new[0]) else None
        unsteady = gate_failure(UNSTEADY, metric, f"varies between runs, {against}")
        if any(isinstance(value, str) for value in (*old, *new)):  # a hash has no level
            if len(set(old)) > 1:
                raise UnjudgedError(f"{metric.name} {what}, where it varies between runs")
            return unsteady
        if runs == RUNS[0]:
            continue
        within = samples.reach([old, new])
        before, after = samples.sample(old, within), samples.sample(new, within)
        is_worse = metrics.is_worse(metric, before.level, after.level)
        if is_worse and samples.score(before, after, samples.pooled([before, after])) > needed:
            return worse
        was_steady = len(old) >= RUNS[0] and len(set(old)) == 1
        if was_steady and any(metrics.is_worse(metric, old[0], value) for value in new):
            return unsteady
        if not is_worse:
            return None
    raise UnjudgedError(
        f"{metric.name} {what}, and {runs} runs could not tell that from its noise. "
        "Make it steadier, or raise its `rtol`"
    )


def _readings(outcomes: Sequence[Outcome], metric: Metric) -> list[MetricValue]:
    values = (o.metrics.get(metric.name, "nan") for o in outcomes if o.status in ("pass", "fail"))
    return [value for value in values if value != "nan"]
