"""The failures of some cells, or of some tests, located in the first window."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from torchbisect.investigate import findings, groups, timeouts
from torchbisect.investigate.failure_survey import FailureSurvey
from torchbisect.investigate.findings import Found
from torchbisect.investigate.targets import FailureTarget
from torchbisect.investigate.transitions import Transitions
from torchbisect.investigate.trials import Trials
from torchbisect.model.plans import Job, Plan
from torchbisect.search import rules

LONGER_LIMITS = 2  # how often a search may start again with more time for each run


def failures_with_enough_time(
    trials: Trials, jobs: Sequence[Job], named: FailureTarget | None
) -> list[Found]:
    return _with_enough_time(trials, jobs, lambda used: failures(trials, used, named))


def from_an_end(
    trials: Trials, plan: Plan, jobs: Sequence[Job], target: FailureTarget, *, fix: bool
) -> list[Found]:
    """Where the failure at the window's new end began, or where that at its old end was fixed."""
    return _with_enough_time(
        trials, jobs, lambda used: _from_an_end(trials, plan, used, target, fix)
    )


def failures(trials: Trials, jobs: Sequence[Job], named: FailureTarget | None) -> list[Found]:
    find = trials.context.options.find
    survey = FailureSurvey(trials, jobs, named)
    if find == "all":
        transitions = Transitions(trials, jobs, named)
        searched = transitions.search()
        if not searched and survey.repeat(trials.size - 1):
            searched = transitions.search()
    else:
        survey.search(fix=find == "fix" or trials.window.reversed)
        searched = survey.searched
    found = [findings.of_search(trials, jobs, one) for one in searched]
    found = found or [Found(findings.nothing(trials, jobs, named, survey.bad_end))]
    if (end := survey.anchor) is not None:
        statuses = {job: {o.status for o in trials.outcomes(job, end)} for job in jobs}
        if unrun := [job for job in jobs if statuses[job] == {"error"}]:
            found.append(Found(findings.unrun(trials, unrun, end)))
    return found


def _from_an_end(
    trials: Trials, plan: Plan, jobs: Sequence[Job], target: FailureTarget, fix: bool
) -> list[Found]:
    end, survey = 0 if fix else trials.size - 1, FailureSurvey(trials, jobs, None)
    cells = [*jobs, *(job for job in plan.jobs if all(job.cell != j.cell for j in jobs))]
    for job in cells:
        trials.recall(job, [end])
    trials.survey([*jobs, *([] if fix else _earlier_layers(jobs, cells))], end)
    if failing := groups.failing(trials, jobs if fix else cells, end, target):
        survey.follow([group if fix else _widened(trials, group) for group in failing], fix=fix)
    found = [findings.of_search(trials, cells, one) for one in survey.searched]
    return found or [Found(findings.nothing(trials, jobs, target))]


def _with_enough_time(
    trials: Trials, jobs: Sequence[Job], search: Callable[[Sequence[Job]], list[Found]]
) -> list[Found]:
    """What the search finds, once each cell has time enough to tell a hang from a slow run."""
    used = list(jobs)
    for _ in range(LONGER_LIMITS):
        trials.log.may_wait_longer = set(used)
        found = search(used)
        trials.log.may_wait_longer = set()
        earlier, used = used, [timeouts.lengthened(trials, job) for job in used]
        if used == earlier:
            break
    else:
        found = search(used)

    def noted(one: Found) -> Found:
        pairs = (pair for pair in zip(jobs, used, strict=True) if pair[0].cell in one.finding.cells)
        notes = next(filter(None, (tuple(timeouts.notes(trials, *pair)) for pair in pairs)), ())
        return one._replace(finding=replace(one.finding, notes=(*one.finding.notes, *notes)))

    return list(map(noted, found))


def _widened(trials: Trials, group: groups.Group) -> groups.Group:
    """The group with what its cell's other ranks show as a target too: ranks may race to fail."""
    shown = groups.shown(trials, group.lead, group.at)
    return replace(group, target=FailureTarget((*group.target.signatures, *shown)))


def _earlier_layers(jobs: Sequence[Job], cells: Sequence[Job]) -> list[Job]:
    """The cells that differ from a failing one only in compiling less."""
    order = list(rules.LAYERS)
    return [
        other
        for job in jobs
        if job.cell.get("compile") in order
        for other in cells
        if other.cell.get("compile") in order[: order.index(job.cell["compile"])]
        and {**other.cell, "compile": ""} == {**job.cell, "compile": ""}
    ]
