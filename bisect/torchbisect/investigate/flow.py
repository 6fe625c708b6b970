"""One investigation: choose the window and the kind of search, then narrow what was located."""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from torchbisect.failures import suites
from torchbisect.failures.changes import age
from torchbisect.investigate import (
    carry_over,
    cell_flow,
    cell_search,
    findings,
    groups,
    issue_defaults,
    levels,
    steering,
    targets,
)
from torchbisect.investigate.context import Context
from torchbisect.investigate.findings import Found
from torchbisect.investigate.metric_search import first_as_good, metric_named
from torchbisect.investigate.metric_survey import MetricSurvey
from torchbisect.investigate.preflight import NeverStartsError, Preflight
from torchbisect.investigate.run_log import RunLog
from torchbisect.investigate.stops import OUT_OF_TIME
from torchbisect.investigate.suites import flow as suite_flow
from torchbisect.investigate.targets import FailureTarget
from torchbisect.investigate.trials import CarryOverError, OutOfProbesError, Trials
from torchbisect.investigate.windows import first_window
from torchbisect.model.builds import Build, Window
from torchbisect.model.errors import OutOfBudgetError, UsageError
from torchbisect.model.plans import Job, Plan, Repro
from torchbisect.model.records import LOCATED, Finding, Signature, Stop
from torchbisect.search import rules


@dataclass(frozen=True)
class Investigation:
    findings: tuple[Finding, ...]  # located changes first
    out_of_budget: bool = False  # so resuming may add to them

    @property
    def exit_code(self) -> int:
        if any(finding.kind in LOCATED for finding in self.findings):
            return 0
        return 3 if any(finding.stop.code == "errors" for finding in self.findings) else 1


def investigate(context: Context, plan: Plan) -> Investigation:
    """What changed for this repro, between the ends that the options give."""
    named = targets.named(context.options)
    if not plan.jobs:
        raise UsageError(f"{plan.repro.name} has no cell to run: check --set, --case and `exclude`")

    origin, hint, flags = plan.repro.origin, None, context.options
    if origin:
        context = issue_defaults.with_ends(context, origin)
        hint = None if named else issue_defaults.target(context, origin)

    def search() -> Investigation:
        trials, first = _first_trials(suite_flow.prepared(context, plan), plan, named or hint)
        if name := context.options.metric:
            return _narrowed(trials, _steps(trials, plan, name))
        if suite := suite_flow.search(trials, plan.jobs, named):
            found = suite.found
        else:
            found = cell_flow.search(trials, plan, named or hint, is_hint=hint is not None)
        if not named and all(f.finding.kind == "no_failure" for f in found):
            found = _drifts(trials, plan) or found
        found = [one._replace(finding=first.advised(one.finding)) for one in found]
        return _narrowed(trials, found, suite and suite.before_narrowing)

    result = _conducted(context, plan, search)
    while wider := issue_defaults.without_wrong_ends(context, flags, result.findings):
        context = wider
        result = _conducted(context, plan, search)
    return result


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

    def search() -> Investigation:
        window = _window_between(context, plan.repro, good, bad)
        trials = Trials(suite_flow.prepared(context, plan), window)
        found, suite = _from_an_end(trials, plan, jobs, signature, tests, fix=False)
        return _narrowed(trials, found, suite and suite.before_narrowing)

    return _conducted(context, plan, search)


def investigate_metric(
    context: Context, plan: Plan, jobs: Sequence[Job], name: str, good: Build, bad: Build
) -> Investigation:
    """Where the metric of `jobs` got worse between the two."""

    def search() -> Investigation:
        trials = Trials(context, _window_between(context, plan.repro, good, bad))
        return _narrowed(
            trials, MetricSurvey(trials, jobs, metric_named(plan.repro, name)).search()
        )

    return _conducted(context, plan, search)


def with_later_releases(context: Context, plan: Plan, finding: Finding, bad: Build) -> Finding:
    """The finding, with the first release after `bad` without it, or else the latest with it."""
    releases = [build for build in context.catalog.releases() if not build.unavailable]
    later = [build for build in releases if age(build) > age(bad)]
    if not later:
        return replace(finding, still_in=bad.label)
    context = suite_flow.prepared(
        replace(context, options=replace(context.options, find="fix")), plan
    )
    trials = Trials(context, Window((bad, *later)))
    jobs = [job for job in plan.jobs if job.cell in (finding.cell, *finding.cells)]
    lead = next(job for job in jobs if job.cell == finding.cell)
    if step := finding.metric:
        mended = first_as_good(trials, lead, metric_named(plan.repro, step.name), step.before)
        return replace(finding, fixed_in=mended[0], still_in=mended[1])
    assert finding.signature
    is_suite = any(o.tests for o in filter(None, [trials.first_outcome(lead, bad)]))
    tests = finding.tests or (suites.OUTSIDE,)
    test, target = tests[0], FailureTarget((finding.signature,))
    while True:  # each turn starts on a later build
        only = [test] if is_suite else None
        found = _from_an_end(trials, plan, [lead], finding.signature, only, fix=True)[0]
        fixes = (one.bracket for one in found if one.finding.kind == "fix")
        if not (fix := next(filter(None, fixes), None)):
            always = (one.finding.after for one in found if one.finding.kind == "always_failing")
            return replace(finding, still_in=next(always, finding.still_in))
        # The fix of one cell or test need not be that of the others.
        at = trials.labels.index(fix.after.label)
        trials.survey(jobs, at)
        shown = ((j, t, o) for j in jobs for o in trials.outcomes(j, at) for t in tests)
        if not (left := [(j, t) for j, t, o in shown if target.find(suites.part(o, t))]):
            return replace(finding, fixed_in=fix.after.label, still_in=None)
        finding, (lead, test) = replace(finding, still_in=fix.after.label), left[0]
        if at == trials.size - 1:
            return finding
        trials = trials.over(Window(trials.window.builds[at:]))


def _conducted(context: Context, plan: Plan, search: Callable[[], Investigation]) -> Investigation:
    try:
        return steering.steered(context, search)
    except OutOfBudgetError:
        return _stopped(plan, OUT_OF_TIME)
    except NeverStartsError as error:
        return Investigation((error.finding,))
    except CarryOverError as error:
        return _stopped(plan, Stop("errors", str(error)))


def _from_an_end(
    trials: Trials,
    plan: Plan,
    jobs: Sequence[Job],
    signature: Signature,
    tests: Collection[str] | None,
    *,
    fix: bool,
) -> tuple[list[Found], suite_flow.Searched | None]:
    if tests is not None:
        suite = suite_flow.search_between(trials, plan.jobs, jobs, tests, fix=fix)
        return suite.found, suite
    target = FailureTarget((signature,))
    return cell_search.from_an_end(trials, plan, jobs, target, fix=fix), None


def _window_between(context: Context, repro: Repro, good: Build, bad: Build) -> Window:
    """The published builds between the two. A wheel or an interpreter has none next to it."""
    if {good.kind, bad.kind} <= {"release", "nightly"} and good.label != bad.label:
        context.repositories.check_paths()
        with suppress(UsageError):  # the index may have dropped the older
            window = first_window(context, repro, good.spec, bad.spec)
            if not window.reversed:
                return window
    return Window((good, bad), "nightly" if bad.kind == "nightly" else "release")


def _first_trials(
    context: Context, plan: Plan, named: FailureTarget | None
) -> tuple[Trials, Preflight]:
    options, log = context.options, RunLog()

    def between(good: str | None, bad: str | None) -> tuple[Trials, Preflight]:
        trials = Trials(context, first_window(context, plan.repro, good, bad), log)
        first = trials.on_arrival = Preflight(trials, plan.jobs, named)
        return trials, first

    given = [spec for spec in (options.good, options.bad) if spec is not None]
    if options.find != "fix" or len(given) != 1 or options.metric:
        return between(options.good, options.bad)
    # One end is given: the fix comes after it if it fails, and before it if it passes.
    try:
        later, first = between(given[0], None)
    except UsageError:
        return between(None, given[0])
    later.survey(plan.jobs, 0)
    if groups.failing(later, plan.jobs, 0, named) or not later.has_verdict(plan.jobs[0], 0):
        return later, first
    try:
        return between(None, given[0])
    except UsageError:
        return later, first


def _steps(trials: Trials, plan: Plan, name: str) -> list[Found]:
    """The metric's steps. NaN has no size, so it is searched for as a failure."""
    survey = MetricSurvey(trials, plan.jobs, metric_named(plan.repro, name))
    with_nan = survey.nan_at_end()
    found = [] if len(with_nan) == len(plan.jobs) else survey.search(skip=with_nan)
    located = [one for one in found if one.bracket]
    if not with_nan and (not located or trials.context.options.find == "all"):
        with_nan = survey.nan_anywhere()
    if not with_nan:
        return found
    return [*located, *cell_search.failures(trials, with_nan, FailureTarget(nan=name))]


def _drifts(trials: Trials, plan: Plan) -> list[Found]:
    """The steps of the metrics that the config wants to stay exactly as they are."""
    exact = (metric for metric in plan.repro.metrics if metric.compare == "exact")
    surveys = (MetricSurvey(trials, plan.jobs, metric) for metric in exact)
    return [one for s in surveys if s.is_printed() for one in s.search() if one.bracket]


def _narrowed(
    trials: Trials, found: Sequence[Found], prepare: Callable[[Found], None] | None = None
) -> Investigation:
    """The findings, each as deep as it goes. It comes last, so a budget buys coarse ones first."""
    located = [one.bracket.placed(one.finding) if one.bracket else one.finding for one in found]
    steering.confirm(trials, located)
    for bracket in filter(None, (one.bracket for one in found)):
        with suppress(OutOfBudgetError, OutOfProbesError):  # its own runs stand
            carry_over.check(bracket, trials)
    result, queue = [], sorted(found, key=lambda one: one.bracket is None)
    while queue:
        one = queue.pop(0)
        if not one.bracket:
            finding = steering.noted(carry_over.noted(one.finding, trials.log), trials)
            result.append(findings.with_beyond(finding, trials.window.beyond))
            continue
        if prepare and trials.context.options.depth != "release":
            prepare(one)
        earlier = len(trials.log.trail)
        first = one.bracket.qualified(one.finding.confidence or 1.0).noting(*one.finding.notes)
        passing = (job for job, seen in one.others if seen == "pass")
        nearest = sorted(passing, key=lambda job: rules.distance(one.finding.cell, job.cell))
        last = levels.narrow(replace(first, controls=tuple(nearest)), trials)
        if strangers := levels.unexplained_cells(last, trials, one.jobs):
            one, theirs = one.parted(strangers)
            queue.insert(0, theirs)
        trail = (*one.finding.trail, *trials.log.trail[earlier:])
        result.append(replace(last.placed(one.finding), trail=trail))
    try:
        steering.confirm(trials, result)
    except OutOfBudgetError:
        result = [replace(finding, stop=OUT_OF_TIME) for finding in located]
    cut_short = any(finding.stop.code == "budget" for finding in result)
    if trials.out_of_time and not cut_short:
        note = "The time budget ran out, so `bisect resume` may find more."
        result[-1] = replace(result[-1], notes=(*result[-1].notes, note))
    return Investigation(tuple(result), trials.out_of_time or cut_short)


def _stopped(plan: Plan, stop: Stop) -> Investigation:
    finding = Finding(plan.repro.name, plan.jobs[0].cell, "inconclusive", stop=stop)
    return Investigation((finding,), out_of_budget=stop.code == "budget")
