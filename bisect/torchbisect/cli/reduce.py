"""`bisect reduce`."""

import json
import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torchbisect import config
from torchbisect.cli import options, output
from torchbisect.cli.session import Session
from torchbisect.cli.stored_probe import StoredProbe, go_back_to, job_of
from torchbisect.investigate import messages
from torchbisect.investigate.lab import Lab, Setup
from torchbisect.investigate.reduction import scope
from torchbisect.investigate.reduction.baseline import Preparation
from torchbisect.investigate.reduction.flow import Reducer
from torchbisect.investigate.reduction.results import Writer
from torchbisect.investigate.reduction.sides import Problem
from torchbisect.model.errors import UsageError
from torchbisect.model.plans import Plan
from torchbisect.model.records import Reduced, Reduction, Result, Run
from torchbisect.model.words import count
from torchbisect.probes import overlay_archive, shell_variables
from torchbisect.reduce.finishing import lines_of_code
from torchbisect.reports import repeat, sides
from torchbisect.reports.sides import Sides
from torchbisect.request import ReduceRequest
from torchbisect.store import Store
from torchbisect_workers.files import shortest_path
from torchbisect_workers.temporary import write_whole

DEFAULT_OUTPUT = "reduced.py"


def reduce(request: ReduceRequest, argv: Sequence[str], resumed: Run | None = None) -> int:
    store, here = Store(options.settings().home), os.getcwd()
    earlier = resumed.reduction if resumed else None
    both = sides.sides(
        store, resumed or store.load_run(request.id), None if resumed else request.finding
    )
    if not both.bad:
        raise UsageError(messages.NOTHING_TO_REDUCE)
    name = earlier.output if earlier else request.output or DEFAULT_OUTPUT
    path = Path(os.path.abspath(os.path.expanduser(name)))
    own = earlier.reduced.script if earlier and earlier.reduced else None
    replaced = _check_output(path, own, is_forced=request.force and not resumed)
    source = replace(
        go_back_to(both.run),
        budget=request.budget,
        jobs=request.jobs,
        ray_address=request.ray_address,
        json=request.json,
        reuse=False,
    )
    inherited = _take_variables(store, both.run)
    session = Session(source, argv, resumed)
    reduction = earlier or Reduction(both.run.id, both.number, str(path))
    session.run = replace(session.run, command="reduce", cwd=here, reduction=reduction)
    command = _Command(session, both, request, path, replaced)
    return session.conduct(lambda: command.work(inherited))


def _check_output(path: Path, own: str | None, *, is_forced: bool) -> bytes | None:
    """What the file holds, if it exists and may be replaced. `own` is what this run wrote there."""
    if path.is_dir():
        raise UsageError(f"--output: {path} is a folder. Name a file.")
    if not path.parent.is_dir():
        raise UsageError(f"--output: there is no folder {path.parent}.")
    if not os.access(path.parent, os.W_OK | os.X_OK):
        raise UsageError(f"--output: cannot write in {path.parent}.")
    if not os.path.lexists(path):
        return None
    held = path.read_bytes() if path.exists() else b""
    if is_forced or (own is not None and held == own.encode()):
        return held
    if output.StderrProgress().confirm(f"Replace {path}?"):
        return held
    how = "Move it away first" if own is not None else "Name another with --output, or add --force"
    raise UsageError(f"{path} exists. {how}.")


def _take_variables(store: Store, run: Run) -> dict[str, str]:
    """The user's own that the run's probes had. Now a probe has them only from its script."""
    noted: dict[str, str | None] = json.loads(store.recall("variables", run.id) or "{}")
    shell_variables.restore(os.environ, noted, pass_env=run.variables)
    return {name: os.environ.pop(name) for name in noted if name in os.environ}


class _Command:
    def __init__(
        self,
        session: Session,
        both: Sides,
        request: ReduceRequest,
        path: Path,
        replaced: bytes | None,
    ) -> None:
        self._session, self._both, self._request = session, both, request
        self._path, self._replaced = path, replaced
        self._progress = session.wiring.progress
        self._lines = 0

    def work(self, inherited: dict[str, str]) -> None:
        session, bad = self._session, self._both.of("bad")
        problem = self._problem()
        job = problem.bad.job
        if objection := scope.objection(problem.finding, job, problem.test):
            raise UsageError(objection)
        lab = Lab(session.wiring.context(job.repro))
        stored = StoredProbe(job, bad.outcome, lab.settings, session.wiring)
        self._check_not_an_input(problem.plan)
        self._progress.say(messages.reducing(job.repro.name, self._both.name))
        if stored.has_changed:
            self._progress.say("The repro's files have changed since it ran. These are today's.")
        baseline = Preparation(lab, problem, stored.file, inherited).baseline()
        self._amend(lines_before=baseline.lines)
        session.run = replace(session.run, notes=tuple(baseline.notes))
        scrubber = stored.scrubber()
        scrubber.learn(baseline.script.text)
        writer = Writer(baseline.judge, self._path.name, scrubber, stored.packages())
        try:
            reducer = Reducer(baseline, writer, self._take)
            reduced = reducer.reduced()
            self._keep(reduced)
        finally:
            is_confirmed = self._hand_over()
        session.run = replace(
            session.run,
            state="out_of_budget" if reducer.is_out_of_time else "finished",
            exit_code=0 if is_confirmed else 1,
        )

    def _problem(self) -> Problem:
        both, plans, settings = self._both, self._session.plans, options.settings()

        def setup(result: Result) -> Setup:
            return Setup(
                job_of(both.run, result, plans), overlay_archive.build_of(result.outcome, settings)
            )

        bad = setup(both.of("bad"))
        plan = next(plan for plan in reversed(plans) if plan.repro is bad.job.repro)
        is_failure = both.signature and both.signature.kind != "mismatch"
        signature = both.signature if is_failure else None
        return Problem(
            plan, bad, setup(both.good) if both.good else None, both.finding, signature, both.test
        )

    def _check_not_an_input(self, plan: Plan) -> None:
        inputs, origin = plan.repro.inputs, plan.repro.origin
        files = [*(inputs.root / name for name in inputs.files), *([origin.path] if origin else [])]
        if self._path.resolve() in map(Path.resolve, files):
            raise UsageError(
                f"--output: {self._path} is one of the repro's own files. Name another."
            )

    def _amend(self, **fields: Any) -> None:
        run = self._session.run
        assert run.reduction
        self._session.run = replace(run, reduction=replace(run.reduction, **fields))

    def _take(self, reduced: Reduced, passes: Sequence[str]) -> None:
        self._keep(reduced)
        lines = lines_of_code(reduced.script)
        self._progress.range = f"{count(lines, 'line')} left"
        if lines != self._lines:
            self._progress.say(messages.lines_left(lines, passes))
        self._lines = lines

    def _keep(self, reduced: Reduced) -> None:
        """It is stored at once, unless a resumed run is still on its way to the one that it had."""

        def merit(each: Reduced) -> tuple[bool, bool, int]:
            return each.is_confirmed, each.is_alone, -lines_of_code(each.script)

        session = self._session
        reduction = session.run.reduction
        best = reduction and reduction.reduced
        if not best or merit(reduced) >= merit(best):
            self._amend(reduced=reduced, lines=lines_of_code(reduced.script))
            session.store.save_run(session.run)

    def _hand_over(self) -> bool:
        """Write the best script. Returns whether it is confirmed."""
        session, path = self._session, self._path
        reduction = session.run.reduction
        if not (reduction and reduction.reduced):
            return False
        reduced = reduction.reduced
        if path.exists() and path.read_bytes() != self._replaced:  # it was written meanwhile
            path = path.with_name(f"{path.stem}-{session.run.id}{path.suffix}")
        write_whole(path, reduced.script.encode())
        config.note_as_output(options.settings().home, session.plans, path)
        shown = shortest_path(path, session.run.cwd)
        steps = repeat.after_reduction(self._both, reduced, shown)
        self._amend(output=str(path), next=tuple(steps))
        if reduced.is_confirmed:
            session.store.remember("reduced", self._both.name, session.run.id)
        if sys.exc_info()[1]:  # no report will say so
            lines = count(reduction.lines, "line")
            self._progress.say(f"The best script so far, of {lines}, is in {shown}.")
        return reduced.is_confirmed
