"""One investigation: choose the window and the kind of search, then narrow what was located."""

from collections.abc import Sequence
from dataclasses import replace

from torchbisect.investigate import findings, groups, levels, targets
from torchbisect.investigate.failure_survey import FailureSurvey, Searched
from torchbisect.investigate.ledger import Ledger
from torchbisect.investigate.line import Line
from torchbisect.investigate.metric_search import metric_named
from torchbisect.investigate.metric_survey import Found, MetricSurvey
from torchbisect.investigate.symptoms import FailureBoundary
from torchbisect.investigate.targets import FailureTarget
from torchbisect.investigate.transitions import Transitions
from torchbisect.model.builds import Build, Window
from torchbisect.model.errors import OutOfBudgetError, UsageError
from torchbisect.model.plans import Job, Plan, Repro
from torchbisect.model.protocols import Context
from torchbisect.model.records import Finding, Signature
from torchbisect.search import rules


def investigate(context: Context, plan: Plan) -> list[Finding]:
    """What changed for this repro. Located changes come first."""
    named = targets.named(context.options)
    if not plan.jobs:
        raise UsageError(f"{plan.repro.name} has no cell to run: check --set, --case and `exclude`")
    ledger = Ledger(context)
    try:
        line = _line(ledger, plan, named)
        if name := context.options.metric:
            found = _numbers(line, plan, name)
        else:
            found = _failures(line, plan.jobs, named)
            if not named and all(f.finding.kind == "no_failure" for f in found):
                found = _drifts(line, plan) or found
    except OutOfBudgetError:
        return [_no_time(plan)]
    return _deepened(ledger, found)


def investigate_failure(
    context: Context,
    plan: Plan,
    jobs: Sequence[Job],
    signature: Signature,
    good: Build,
    bad: Build,
) -> list[Finding]:
    """Where a failure that `jobs` show on `bad` began, given that they passed on `good`."""
    ledger = Ledger(context)
    try:
        line = Line(ledger, _window_between(context, plan.repro, good, bad))
        last, failures = line.size - 1, FailureSurvey(line, jobs, None)
        cells = [*jobs, *(job for job in plan.jobs if all(job.cell != j.cell for j in jobs))]
        for job in cells:
            line.recall(job, [last])
        line.survey([*jobs, *_earlier_layers(jobs, cells)], last)
        if found := groups.failing(line, cells, last, FailureTarget((signature,))):
            failures.follow([_widened(line, group) for group in found], fix=False)
    except OutOfBudgetError:
        return [_no_time(plan)]
    nothing = [Found(findings.nothing(line, jobs, FailureTarget((signature,))))]
    return _deepened(ledger, _reported(line, cells, failures.searched) or nothing)


def _window_between(context: Context, repro: Repro, good: Build, bad: Build) -> Window:
    """A wheel or an interpreter has no place in an index, so nothing lies next to it."""
    if {good.kind, bad.kind} <= {"release", "nightly"} and good.label != bad.label:
        options = replace(context.options, good=good.label, bad=bad.label, find=None)
        window = levels.window(replace(context, options=options), repro)
        if not window.reversed:
            return window
    return Window((good, bad), "nightly" if bad.kind == "nightly" else "release")


def _widened(line: Line, group: groups.Group) -> groups.Group:
    """With what the cell's other ranks show, since ranks may race to fail."""
    shown = groups.shown(line, group.lead, group.at)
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


def _line(ledger: Ledger, plan: Plan, named: FailureTarget | None) -> Line:
    context, options = ledger.context, ledger.context.options
    given = [spec for spec in (options.good, options.bad) if spec is not None]
    if options.find != "fix" or len(given) != 1 or options.metric:
        return Line(ledger, levels.window(context, plan.repro))

    def towards(good: str | None, bad: str | None) -> Line:
        ends = replace(options, good=good, bad=bad, find=None)
        return Line(ledger, levels.window(replace(context, options=ends), plan.repro))

    # One end is given: the fix comes after it if it fails, and before it if it passes.
    try:
        later = towards(given[0], None)
    except UsageError:
        return towards(None, given[0])
    later.survey(plan.jobs, 0)
    if groups.failing(later, plan.jobs, 0, named) or not later.has_verdict(plan.jobs[0], 0):
        return later
    try:
        return towards(None, given[0])
    except UsageError:
        return later


def _failures(line: Line, jobs: Sequence[Job], named: FailureTarget | None) -> list[Found]:
    find = line.context.options.find
    failures = FailureSurvey(line, jobs, named)
    if find == "all":
        transitions = Transitions(line, jobs, named)
        searched = transitions.search()
        if not searched and failures.repeat(line.size - 1):
            searched = transitions.search()
    else:
        failures.search(fix=find == "fix" or line.window.reversed)
        searched = failures.searched
    found = _reported(line, jobs, searched)
    found = found or [Found(findings.nothing(line, jobs, named, failures.bad_end))]
    if (end := failures.anchor) is not None:
        statuses = {job: {o.status for o in line.outcomes(job, end)} for job in jobs}
        if unrun := [job for job in jobs if statuses[job] == {"error"}]:
            found.append(Found(findings.unrun(line, unrun, end)))
    return found


def _reported(line: Line, jobs: Sequence[Job], searched: Sequence[Searched]) -> list[Found]:
    found = []
    for one in searched:
        finding = findings.of_search(line, jobs, one)
        boundary = FailureBoundary(line.ledger, one.caught) if one.caught.located else None
        found.append(Found(finding, boundary))
    return found


def _numbers(line: Line, plan: Plan, name: str) -> list[Found]:
    """NaN has no size, so it is searched for as a failure."""
    measure = MetricSurvey(line, plan.jobs, metric_named(plan.repro, name))
    with_nan = measure.nan_at_end()
    found = [] if len(with_nan) == len(plan.jobs) else measure.search(skip=with_nan)
    located = [one for one in found if one.boundary]
    if not with_nan and (not located or line.context.options.find == "all"):
        with_nan = measure.nan_anywhere()
    if not with_nan:
        return found
    return [*located, *_failures(line, with_nan, FailureTarget(nan=name))]


def _drifts(line: Line, plan: Plan) -> list[Found]:
    """Nothing fails, but the config wants some metrics to stay exactly as they are."""
    exact = (metric for metric in plan.repro.metrics if metric.compare == "exact")
    measures = (MetricSurvey(line, plan.jobs, metric) for metric in exact)
    return [one for m in measures if m.is_printed() for one in m.search() if one.boundary]


def _deepened(ledger: Ledger, found: Sequence[Found]) -> list[Finding]:
    """Only after every search of the window, so that a budget buys the coarse answers first."""
    result = []
    for finding, boundary in sorted(found, key=lambda one: one.boundary is None):
        if boundary:
            try:
                finding = levels.deepen(ledger.context, boundary, finding)
            except OutOfBudgetError:
                ledger.out_of_time = True
                finding = replace(finding, stopped_because=findings.OUT_OF_TIME)
            finding = replace(finding, trail=(*finding.trail, *boundary.steps))
        result.append(finding)
    if ledger.out_of_time and not findings.ran_out(result):
        note = f"{findings.OUT_OF_TIME.capitalize()}, so `bisect resume` may find more."
        result[-1] = replace(result[-1], notes=(*result[-1].notes, note))
    return result


def _no_time(plan: Plan) -> Finding:
    cell = plan.jobs[0].cell
    return Finding(plan.repro.name, cell, "inconclusive", stopped_because=findings.OUT_OF_TIME)
