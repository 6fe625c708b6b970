"""`bisect start` and `bisect run`."""

import json
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from torchbisect import config
from torchbisect.builds import target_of
from torchbisect.cli import options
from torchbisect.cli.flags import (
    BuildFlags,
    CellFlags,
    DepthFlags,
    Invocation,
    LockFlags,
    ProbeFlags,
    QuestionFlags,
)
from torchbisect.cli.session import Session
from torchbisect.model.errors import UsageError
from torchbisect.model.options import SearchOptions, Selection
from torchbisect.model.plans import Plan
from torchbisect.model.records import Finding, LeftOut, Run, cell_text
from torchbisect.probes import shell_variables
from torchbisect.reports import copies, repeat
from torchbisect.store import Store
from torchbisect_workers.machine import require_linux


@dataclass(frozen=True)
class Flags:
    cells: CellFlags
    depth: DepthFlags
    probes: ProbeFlags
    locks: LockFlags
    builds: BuildFlags
    json: bool


class Work:
    """A command's plans and session. All is checked before anything is stored or started."""

    def __init__(
        self,
        call: Invocation,
        repros: list[str],
        flags: Flags,
        search: SearchOptions,
        named_builds: list[str],
    ) -> None:
        require_linux()
        settings = options.settings(flags.builds, flags.locks, flags.probes, flags.depth)
        selection = options.selection(
            repros, call.command, flags.cells, flags.builds, flags.locks, flags.probes.timeout
        )
        self.config = config.load(flags.cells.config)
        selection = _with_python_of(named_builds, selection, flags)
        self.plans = config.plan(self.config, selection, settings.home)
        self.settings = settings
        if call.resumes:
            _take_up(Store(settings.home), call.resumes, self.plans)
        builds = named_builds or self.config.torch
        if call.argv[0] == "start":  # the variant that one end names serves the other
            builds = [end for end in named_builds if "+" in end] or named_builds
        self.session = Session(call, settings, search, self.config.name, builds)
        self.session.note_secrets(self.plans)
        self._call, self._flags, self._options = call, flags, search
        left_out = [LeftOut(p.repro.name, *entry) for p in self.plans for entry in p.left_out]
        self.session.run = replace(self.session.run, left_out=tuple(left_out), notes=())

    def conduct(self, work: Callable[[], None]) -> int:
        session = self.session
        if self._call.instead:
            return self._call.instead(self)
        for plan in self.plans:
            for line in copies.taken(plan):
                session.wiring.progress.say(line)
        with config.noting_leftovers(self.settings.home, self.plans):
            return session.conduct(work, self._flags.json)

    def notes(self) -> list[str]:
        """What was made of the files that do not run as they are."""
        origins = filter(None, (plan.repro.origin for plan in self.plans))
        return [note for origin in origins for note in origin.told]

    def with_commands(self, findings: Sequence[Finding]) -> tuple[Finding, ...]:
        run = replace(self.session.run, findings=tuple(findings))
        return tuple(
            finding if finding.repeat else self._with_commands(finding, run, number)
            for number, finding in enumerate(findings, 1)
        )

    def _with_commands(self, finding: Finding, run: Run, number: int) -> Finding:
        flags, argv = self._flags, self._call.argv
        groups = (flags.cells, flags.probes, flags.locks, flags.builds, flags.depth, self._options)
        given = {_flag(name): value for group in groups for name, value in vars(group).items()}
        repro = next(plan.repro for plan in self.plans if plan.repro.name == finding.repro)
        return replace(
            finding,
            run=run.id,
            repeat=repeat.one_finding(finding, argv, self._options, given),
            next=tuple(repeat.next_steps(finding, run, number)),
            notes=(*finding.notes, *copies.caveat(repro)),
        )


def start(call: Invocation, repro: str | None, question: QuestionFlags, flags: Flags) -> int:
    from torchbisect.investigate.flow import investigate

    if repro is None and not call.command:
        raise UsageError(
            "name a repro, a script or `-- COMMAND`, as in `bisect start repro_sac_cp`."
            " `bisect list` shows the repros."
        )
    asked = options.search_options(flags.depth, question)
    ends = [end for end in (question.good, question.bad, question.torch) if end]
    work = Work(call, [repro] if repro is not None else [], flags, asked, ends)
    session, plan = work.session, work.plans[0]
    _require_cells(plan)

    def search() -> None:
        found = investigate(session.wiring.context(plan.repro), plan)
        session.run = replace(
            session.run,
            findings=work.with_commands(found.findings),
            notes=tuple(work.notes()),
            state="out_of_budget" if found.out_of_budget else "finished",
            exit_code=found.exit_code,
        )

    return work.conduct(search)


def run(
    call: Invocation,
    repros: list[str],
    torch: list[str],
    bisect: bool,
    patch: str | None,
    fail_on: Literal["any", "new"],
    flags: Flags,
) -> int:
    from torchbisect import matrix

    if bisect and patch is not None:
        raise UsageError(
            "--patch compares each build with itself, so --bisect has no range. Keep one."
        )
    named = [spec for specs in torch for spec in specs.split(",")]
    work = Work(call, repros, flags, options.search_options(flags.depth), named)
    session = work.session

    def keep(report: matrix.Report) -> None:
        session.run = replace(
            session.run,
            results=report.results,
            findings=work.with_commands(report.findings),
            rules=report.rules,
            notes=(*work.notes(), *report.notes, *copies.advice(work.plans, report.results)),
            pins=report.pins,
            metrics={p.repro.name: tuple(m.name for m in p.repro.metrics) for p in work.plans},
        )

    def run_matrix() -> None:
        report = matrix.run_matrix(
            work.plans,
            torch or work.config.torch,
            session.wiring.context,
            session.store,
            session.run.id,
            bisect=bisect,
            patch=patch,
            on_progress=keep,
        )
        keep(report)
        session.run = replace(
            session.run,
            state="out_of_budget" if report.out_of_budget else "finished",
            exit_code=matrix.exit_code(report, fail_on),
        )

    return work.conduct(run_matrix)


def _take_up(store: Store, id: str, plans: Sequence[Plan]) -> None:
    """Give a resumed run's probes what its earlier ones had. Raises UsageError if that is gone."""
    digests = {(result.repro, result.outcome.inputs) for result in store.outcomes_of(id)}
    began = store.load_run(id).started
    for repro in (plan.repro for plan in plans):
        root, files = repro.inputs.root, repro.inputs.files
        if {digest for name, digest in digests if name == repro.name} - {repro.inputs.digest}:
            edited = [name for name in files if (root / name).stat().st_mtime > began]
            raise UsageError(
                f"{', '.join(edited[:3]) or f'the files of {repro.name}'} changed after run {id}"
                " began, so its outcomes no longer hold. Undo that, or start a new run."
            )
    if noted := store.recall("variables", id):
        asked_for = [name for plan in plans for name in plan.repro.pass_env]
        shell_variables.restore(os.environ, json.loads(noted), asked_for)


def _flag(field: str) -> str:
    renamed = {"requirements": "--with", "tests": "--test", "blocks": "--block"}
    return renamed.get(field, f"--{field.replace('_', '-')}")


def _with_python_of(builds: list[str], selection: Selection, flags: Flags) -> Selection:
    """The selection with the Python of a wheel or interpreter, which the other builds share."""
    default = options.target(replace(flags.builds, python=None))
    if selection.python is None:
        for spec in builds:
            if (python := target_of(spec, default).python) != default.python:
                return replace(selection, python=python)
    return selection


def _require_cells(plan: Plan) -> None:
    if not plan.jobs:
        why = "".join(f" {cell_text(cell)}: {reason}." for cell, reason in plan.left_out[:1])
        raise UsageError(f"{plan.repro.name} has no cell that can run.{why}")
