"""One investigation, in three stages: ask the question, locate each change, and explain it."""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from torchbisect.failures import suites
from torchbisect.failures.changes import age
from torchbisect.git.opening import Repositories
from torchbisect.investigate import carry_over, diagnosis, leads, messages, steering, tensor_search
from torchbisect.investigate.change import Found
from torchbisect.investigate.context import Context
from torchbisect.investigate.explain.case import Case
from torchbisect.investigate.explain.loop import explain, unexplained_subjects
from torchbisect.investigate.lab import Lab, OutOfProbesError
from torchbisect.investigate.locate import failures, findings, metrics, observables
from torchbisect.investigate.locate.preflight import NeverStartsError, Preflight
from torchbisect.investigate.project_sides import as_of_its_day, project_window
from torchbisect.investigate.question import (
    Question,
    asked,
    hinted_failure,
    with_ends,
    without_wrong_ends,
)
from torchbisect.investigate.table import CarryOverError, Table
from torchbisect.investigate.targets import FailureTarget, metric_named
from torchbisect.investigate.windows import first_window, window_between
from torchbisect.model.builds import Build, Window
from torchbisect.model.errors import OutOfBudgetError, UsageError
from torchbisect.model.plans import Job, Plan
from torchbisect.model.records import LOCATED, Finding, Signature, Stop
from torchbisect.model.sides import Side


@dataclass(frozen=True)
class Investigation:
    findings: tuple[Finding, ...]  # located changes first
    out_of_budget: bool = False  # so resuming may add to them
    is_of_one_build: bool = False  # so no change was sought, and an explanation is the answer

    @property
    def exit_code(self) -> int:
        if any(finding.kind in LOCATED for finding in self.findings):
            return 0
        if self.is_of_one_build and any(finding.is_explained for finding in self.findings):
            return 0
        return 3 if any(finding.stop.code == "errors" for finding in self.findings) else 1


def investigate(context: Context, plan: Plan) -> Investigation:
    """What changed for this repro, between the ends that the options give."""
    origin, hint, flags = plan.repro.origin, None, context.options
    if origin:
        context = with_ends(context, origin)
        hint = hinted_failure(context, origin)

    if sides := flags.project_sides:
        return _of_project(context, plan, sides, hint)

    def search(lab: Lab) -> Investigation:
        return _searched(plan, _ask(lab, plan, hint))

    result = _conducted(context, plan, search)
    while wider := without_wrong_ends(context, flags, result.findings):
        context = wider
        result = _conducted(context, plan, search)
    return result


def _of_project(
    context: Context, plan: Plan, sides: tuple[Side, Side], hint: FailureTarget | None
) -> Investigation:
    """Between revisions or locks. A good side that does not pass is given what it may lack."""

    def among(window: Window) -> Investigation:
        def search(lab: Lab) -> Investigation:
            question = asked(lab.options, plan, window, hint)
            return _searched(plan, Preflight(question, Table(lab, window)))

        return _conducted(context, plan, search)

    result = among(window := project_window(context, plan, sides))
    tests = [
        test for finding in filter(_lacks_good_side, result.findings) for test in finding.tests
    ]
    if (
        tests
        and (with_tests := project_window(context, plan, sides, tests)).builds != window.builds
    ):
        result = among(window := with_tests)
    if not all(map(_lacks_good_side, result.findings)):
        return result
    if not (older := as_of_its_day(context, plan, window)):
        return result
    context.progress.say(older.notes[-1])
    again = among(older)
    return result if all(map(_lacks_good_side, again.findings)) else again


def _lacks_good_side(finding: Finding) -> bool:
    if finding.kind == "changed":
        return finding.signature_before is not None
    return finding.kind in ("always_failing", "inconclusive") and not finding.is_unfinished


def _searched(plan: Plan, preflight: Preflight) -> Investigation:
    found = observables.changes(preflight.question, preflight.table)
    return _explained(plan, preflight.table, list(map(preflight.advised, found)))


def _ask(lab: Lab, plan: Plan, hint: FailureTarget | None) -> Preflight:
    """The question and its table, under the watch of a preflight."""
    options = lab.options

    def between(good: str | None, bad: str | None) -> Preflight:
        window = first_window(lab.context, plan, good, bad)
        return Preflight(asked(options, plan, window, hint), Table(lab, window))

    given = [spec for spec in (options.good, options.bad) if spec is not None]
    if options.find != "fix" or len(given) != 1 or options.metric:
        return between(options.good, options.bad)
    # One end is given: the fix comes after it if it fails, and before it if it passes.
    try:
        later = between(given[0], None)
    except UsageError:
        return between(None, given[0])
    later.table.survey(plan.jobs, 0)
    failing = failures.groups(later.table, plan.jobs, 0, later.question.failure)
    if not failing and later.table.has_verdict(plan.jobs[0], 0):
        with suppress(UsageError):
            return between(None, given[0])
    return later


def _conducted(
    context: Context, plan: Plan, search: Callable[[Lab], Investigation]
) -> Investigation:
    try:
        found = steering.steered(context, lambda: search(Lab(context)))
        placed = (tensor_search.with_place(Lab(context), plan, each) for each in found.findings)
        return replace(found, findings=tuple(placed))
    except OutOfBudgetError:
        stop = messages.OUT_OF_TIME
    except CarryOverError as error:
        stop = Stop("errors", str(error))
    except NeverStartsError as error:
        return Investigation((error.finding,))
    finding = Finding(plan.repro.name, plan.jobs[0].cell, "inconclusive", stop=stop)
    return Investigation((finding,), out_of_budget=stop.code == "budget")


def _explained(plan: Plan, table: Table, found: Sequence[Found]) -> Investigation:
    """The findings, each as deep as it goes. It comes last, so a budget buys coarse ones first."""
    located = [Case(one.change).placed(one.finding) if one.change else one.finding for one in found]
    steering.confirm(table, located)
    for change in filter(None, (one.change for one in found)):
        with suppress(OutOfBudgetError, OutOfProbesError):  # its own runs stand
            carry_over.check(change, table.lab)
    changes = (_from_the_start(one, table.window) for one in found if one.change)
    told = [part for one in changes for part in _explain(table.lab, plan, one)]
    for one in (one for one in found if not one.change):
        finding = steering.noted(carry_over.noted(one.finding, table.log), table)
        told.append(replace(one, finding=findings.with_beyond(finding, table.window.beyond)))
    result = diagnosis.diagnosed(table.lab, plan, told)
    try:
        steering.confirm(table, result)
    except OutOfBudgetError:
        result = [replace(finding, stop=messages.OUT_OF_TIME) for finding in located]
    context = table.lab.context
    result = [
        _with_sides_told(finding, table.window, plan, context.repositories) for finding in result
    ]
    cut_short = any(finding.stop.code == "budget" for finding in result)
    if table.out_of_time and not cut_short:
        result[-1] = replace(result[-1], notes=(*result[-1].notes, messages.RESUME_MAY_FIND_MORE))
    return Investigation(
        tuple(result), table.out_of_time or cut_short, table.options.is_of_one_build
    )


def _from_the_start(one: Found, window: Window) -> Found:
    assert one.change
    first = window.builds[0] if window.old_end_given else one.change.ends["before"]
    return replace(one, change=replace(one.change, first=first))


def _with_sides_told(
    finding: Finding, window: Window, plan: Plan, repositories: Repositories
) -> Finding:
    if window.builds[-1].revision:
        checkout = repositories.project(plan.repro)
        finding = leads.without_made_commits(finding, checkout.uncommitted)
    is_held = finding.torch_is_held or (
        window.builds[-1].is_of_project and finding.kind not in LOCATED
    )
    return replace(finding, notes=(*finding.notes, *window.notes), torch_is_held=is_held)


def _explain(lab: Lab, plan: Plan, one: Found) -> list[Found]:
    """Its finding, and further ones for the subjects that its culprit does not explain."""
    assert one.change
    earlier = len(lab.log.trail)
    case = explain(Case(one.change, diagnosis.cells_of(one, plan)), lab, one.prepare)
    leaving = unexplained_subjects(case, lab, one.jobs)
    own, theirs = one.parted(leaving) if leaving else (one, None)
    trail = (*own.finding.trail, *lab.log.trail[earlier:])
    placed = replace(own, finding=replace(case.placed(own.finding), trail=trail))
    found = leads.followed(own, placed, case.attribution.leads, partial(_explain, lab, plan))
    return [*found, *_explain(lab, plan, theirs)] if theirs else found


# For `bisect run`, which has seen both ends already


def investigate_failure(
    context: Context,
    plan: Plan,
    jobs: Sequence[Job],
    signature: Signature,
    good: Build,
    bad: Build,
    tests: Collection[str] | None = None,
) -> Investigation:
    """Where a failure that `jobs` show on `bad` began, given that they passed on `good`.

    In a suite, `tests` are those that show it.
    """

    def search(lab: Lab) -> Investigation:
        table = Table(lab, window_between(context, plan, good, bad))
        question = Question(plan, jobs, table.window)
        return _explained(plan, table, observables.known_failure(question, table, signature, tests))

    return _conducted(context, plan, search)


def investigate_metric(
    context: Context, plan: Plan, jobs: Sequence[Job], name: str, good: Build, bad: Build
) -> Investigation:
    """Where the metric of `jobs` got worse between the two."""

    def search(lab: Lab) -> Investigation:
        table = Table(lab, window_between(context, plan, good, bad))
        question = Question(plan, jobs, table.window, metric=name)
        return _explained(plan, table, metrics.steps(question, table))

    return _conducted(context, plan, search)


def with_later_releases(context: Context, plan: Plan, finding: Finding, bad: Build) -> Finding:
    """The finding, with the first release after `bad` without it, or else the latest with it."""
    releases = [build for build in context.catalog.releases() if not build.unavailable]
    later = [build for build in releases if age(build) > age(bad)]
    if not later:
        return replace(finding, still_in=bad.label)
    lab = Lab(context)
    table = Table(lab, Window((bad, *later)))
    jobs = [job for job in plan.jobs if job.cell in (finding.cell, *finding.cells)]
    lead = next(job for job in jobs if job.cell == finding.cell)
    if step := finding.metric:
        metric = metric_named(plan.repro, step.name)
        fixed_in, still_in = metrics.first_as_good(table, lead, metric, step.before)
        return replace(finding, fixed_in=fixed_in, still_in=still_in)
    assert finding.signature
    is_suite = any(o.tests for o in filter(None, [lab.first_outcome(lead, bad)]))
    tests = finding.tests or (suites.OUTSIDE,)
    test, signature, target = tests[0], finding.signature, FailureTarget((finding.signature,))
    while True:  # each turn starts on a later build
        question = Question(plan, [lead], table.window, "fix", bad_end_given=False)
        found = observables.known_failure(question, table, signature, [test] if is_suite else None)
        fixes = (one.change for one in found if one.finding.kind == "fix")
        if not (fix := next(filter(None, fixes), None)):
            always = (one.finding.after for one in found if one.finding.kind == "always_failing")
            return replace(finding, still_in=next(always, finding.still_in))
        # The fix of one cell or test need not be that of the others.
        at = table.labels.index(fix.after.label)
        table.survey(jobs, at)
        shown = ((j, t, o) for j in jobs for o in table.outcomes(j, at) for t in tests)
        if not (left := [(j, t) for j, t, o in shown if target.find(suites.part(o, t))]):
            return replace(finding, fixed_in=fix.after.label, still_in=None)
        finding, (lead, test) = replace(finding, still_in=fix.after.label), left[0]
        if at == table.size - 1:
            return finding
        table = Table(lab, Window(table.window.builds[at:]))
