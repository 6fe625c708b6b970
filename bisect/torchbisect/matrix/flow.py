"""`bisect run`: fills every grid, judges it, searches what is new, and reports."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Literal

from torchbisect.failures import suites
from torchbisect.investigate import messages
from torchbisect.investigate.context import Context
from torchbisect.investigate.lab import Lab
from torchbisect.matrix import gate, later_steps
from torchbisect.matrix.result_grid import GridIndex, ResultGrid
from torchbisect.matrix.searches import Searches
from torchbisect.model.builds import Build
from torchbisect.model.errors import InfraError, OutOfBudgetError, UntestableError
from torchbisect.model.plans import Plan, Probe, Repro
from torchbisect.model.records import Finding, Pin, Result
from torchbisect.model.words import count
from torchbisect.store import Store
from torchbisect_workers.locking import locked
from torchbisect_workers.types import digest_of


@dataclass(frozen=True)
class Report:
    results: tuple[Result, ...] = ()
    findings: tuple[Finding, ...] = ()
    rules: dict[str, str] = field(default_factory=dict)  # `fails_when`, by "repro/signature id"
    notes: tuple[str, ...] = ()
    out_of_budget: bool = False
    pins: tuple[Pin, ...] = ()


def exit_code(report: Report, fail_on: Literal["any", "new"] = "any") -> int:
    """The run's exit code. A failure with no earlier outcome is new: nobody has been told of it."""
    # Under --patch the plain builds are only there to compare with.
    if patched := tuple(result for result in report.results if result.build.is_patched):
        report = replace(report, results=patched)
    statuses = {result.outcome.status for result in report.results}
    failures = (r for r in report.results if r.outcome.status == "fail" and not r.expected)
    if any(fail_on == "any" or result.change != "still" for result in failures):
        return 1
    # An old failure that keeps other tests from running may hide a new one.
    if "error" in statuses or any(suites.unrun(result.outcome) for result in report.results):
        return 3
    if not statuses & {"pass", "fail"}:
        return 1
    # Only a scheduled run, which fails on news alone, may leave cells for its next turn.
    return 3 if report.out_of_budget and fail_on == "any" else 0


OnProgress = Callable[[Report], None]


def run_matrix(
    plans: Sequence[Plan],
    specs: Sequence[str],
    context_for: Callable[[Repro], Context],
    store: Store,
    run_id: str,
    *,
    bisect: bool = False,
    patch: str | None = None,
    on_progress: OnProgress | None = None,
) -> Report:
    """The report of every plan on every build.

    History is written last, so a run that is cut short reports the same news next time.
    """
    contexts = [(plan, context_for(plan.repro)) for plan in plans if plan.jobs]
    if not contexts:
        return Report()
    shared, tell = contexts[0][1], on_progress or (lambda report: None)
    with run_lock(shared.settings.home, (plan.repro.scope for plan in plans), shared.progress.say):
        try:
            builds = [_builds(context, specs) for _, context in contexts]
            if patch is not None:
                builds = _with_patch(contexts, builds, patch)
            grids = [ResultGrid(*pair, b, store) for pair, b in zip(contexts, builds, strict=True)]
        except OutOfBudgetError:
            return Report(notes=("the budget ran out before any cell ran",), out_of_budget=True)
        _probe(grids, on_progress)
        for grid in grids:
            later_steps.judge(grid)
            gate.apply(grid)
        results = [grid.results() for grid in grids]
        report = _report(grids, [result for each in results for result in each.values()])
        searches = [Searches(s, each, store) for s, each in zip(grids, results, strict=True)]
        if bisect:
            for each in searches:
                tell(_with_searches(report, searches))
                for _ in each.run(run_id):
                    tell(_with_searches(report, searches))
        for grid, grid_results, each in zip(grids, results, searches, strict=True):
            grid.record(run_id, grid_results, withheld=each.unfinished)
            each.record()
        return _with_searches(report, searches)


def _builds(context: Context, specs: Sequence[str]) -> list[Build]:
    builds = dict.fromkeys(context.catalog.expand(specs))
    return [_runnable(context, b) if b.kind == "commit" else b for b in builds]


def _with_patch(
    contexts: Sequence[tuple[Plan, Context]], builds: Sequence[list[Build]], given: str
) -> list[list[Build]]:
    from torchbisect.builds.patching import UserPatch
    from torchbisect.matrix.patches import side_by_side

    patch = UserPatch.of(given, contexts[0][1].repositories)
    if skipped := len(patch.files) - len(patch.needed):
        contexts[0][1].progress.say(f"left out {count(skipped, 'test or doc file')} of the patch")
    pairs = zip(contexts, builds, strict=True)
    return [list(side_by_side(Lab(context), plan, own, patch)) for (plan, context), own in pairs]


def _runnable(context: Context, commit: Build) -> Build:
    try:
        return context.runnable(commit)
    except UntestableError as error:
        return replace(commit, unavailable=str(error))


def _probe(grids: Sequence[ResultGrid], on_progress: OnProgress | None) -> None:
    def tell() -> None:
        if on_progress:
            on_progress(Report(tuple(r for grid in grids for r in grid.results().values())))

    due = time.monotonic() + 1
    try:
        for _ in fill(grids):
            if (started := time.monotonic()) >= due:
                tell()
                # A report costs more as it grows, so its share of the time is held to 5%.
                due = time.monotonic() + max(1, 20 * (time.monotonic() - started))
    except KeyboardInterrupt:
        tell()
        raise


def _report(grids: Sequence[ResultGrid], results: Sequence[Result]) -> Report:
    missing = sum(len(grid.builds) * len(grid.plan.jobs) for grid in grids) - len(results)
    notes = []
    if missing:
        notes.append(f"the budget ran out with {missing:,} to run; `bisect resume` runs those")
    elif _is_repeat(results):
        notes.append("no new build and no edit: this repeats the previous verdict")
    for test in sorted(test for grid in grids for test in grid.passed_alone)[:3]:
        notes.append(
            f"{test} failed in the whole suite on this build: it needs others, or is flaky"
        )
    for grid in grids:
        notes += gate.notes(grid)
        outcomes = list(grid.outcomes.values())
        if outcomes[1:] and any(each.read_outside or each.left_outside for each in outcomes):
            evidence = f"the cells of {grid.repro.name} may depend on each other"
            notes.append(messages.state_outside(evidence, outcomes))
    rules = {key: rule for grid in grids for key, rule in grid.rules().items()}
    pins = tuple(pin for grid in grids for pin in _pins(grid))
    return Report(tuple(results), (), rules, tuple(notes), bool(missing), pins)


def _pins(grid: ResultGrid) -> Iterable[Pin]:
    prober, repro = grid.lab.prober, grid.repro
    if not (repro.project or repro.requires):
        return ()
    from torchbisect.matrix import pins  # parsing requirements is slow to import

    ran = {column: each for (column, _), each in sorted(grid.outcomes.items()) if each.log}
    builds = [
        (outcome, prober.packages(outcome))
        for outcome in ran.values()
        if not outcome.build.is_patched
    ]
    return pins.conflicts(repro.name, prober.requirements(repro), builds)


def _is_repeat(results: Iterable[Result]) -> bool:
    return all(
        r.outcome.cached and r.previous == r.build.label and r.change in (None, "still")
        for r in results
    )


def _with_searches(report: Report, searches: Sequence[Searches]) -> Report:
    return replace(
        report,
        findings=tuple(finding for each in searches for finding in each.findings),
        notes=(*report.notes, *(note for each in searches for note in each.notes)),
        out_of_budget=report.out_of_budget or any(each.unfinished for each in searches),
    )


def fill(grids: Sequence[ResultGrid]) -> Iterator[None]:
    """Fill the grids, and yield as outcomes arrive. What the budget does not reach stays empty."""
    prober = grids[0].lab.prober
    waiting: dict[Probe, tuple[ResultGrid, GridIndex]] = {}
    for grid, at in _ordered(grids):
        probe = grid.probe(at)
        try:
            prober.submit(probe)
        except OutOfBudgetError:
            continue  # later ones may be stored
        waiting[probe] = (grid, at)
    while waiting:
        try:
            arrived = prober.wait()
        except OutOfBudgetError:
            break
        if not arrived:
            break
        for probe, outcome in arrived:
            if probe in waiting:
                grid, at = waiting.pop(probe)
                grid.outcomes[at] = outcome
        yield
    for probe in waiting:
        prober.cancel(probe)


def _ordered(grids: Sequence[ResultGrid]) -> Iterator[tuple[ResultGrid, GridIndex]]:
    """Every place in the grids, one environment after another and the installed ones first."""
    lab = grids[0].lab
    prober, hurried = lab.prober, lab.settings.budget is not None
    columns = []
    for grid in grids:
        for column, build in enumerate(grid.builds):
            indices = [(column, row) for row in range(len(grid.plan.jobs))]
            # Under a budget the longest untested go first, or each new nightly would starve them.
            tested = {at: _last_tested(grid, at) if hurried else 0.0 for at in indices}
            # Asking what is installed may reach a cluster, which a stored run has no need of.
            stored = prober.stored(grid.probe(indices[0])) is not None
            at_hand = stored or prober.is_installed(grid.repro, build)
            key = (not at_hand, column, min(tested.values()))
            # The widest go first, so that no core idles while a long one ends.
            indices.sort(key=lambda at: -(grid.plan.jobs[at[1]].ranks or 1))
            columns.append((key, grid, sorted(indices, key=tested.__getitem__)))
    for _, grid, indices in sorted(columns, key=lambda each: each[0]):
        yield from ((grid, at) for at in indices)


def _last_tested(grid: ResultGrid, at: GridIndex) -> float:
    return next((result.outcome.finished for result in grid.past(at, 1)), 0.0)


@contextmanager
def run_lock(home: Path, scopes: Iterable[str], say: Callable[[str], None]) -> Iterator[None]:
    """Hold each scope's lock. The kernel frees it with its holder, so a killed run blocks none."""
    folder = home / "turns"
    with ExitStack() as stack:
        for scope in sorted(set(scopes)):  # one order for everyone, so no two wait for each other
            waiting = partial(say, f"waiting for another `bisect run` of {scope}")
            try:
                stack.enter_context(locked(folder / digest_of(scope)[:20], on_wait=waiting))
            except OSError as error:
                raise InfraError(
                    f"cannot lock a file in {folder}: {error.strerror}. "
                    "Set TORCHBISECT_HOME to a local folder that you may write to."
                ) from None
        yield
