"""Makes a config concrete: what each cell of each chosen repro runs."""

import os
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from torchbisect.config import limits, requirements
from torchbisect.config.axes import CASE, Exclusions, variable_of
from torchbisect.config.cells import Matrix
from torchbisect.config.commands import Filler
from torchbisect.config.document import Place
from torchbisect.config.entries import ReproEntry
from torchbisect.config.loading import Config
from torchbisect.config.repro_files import ReproPaths, locate, runnable
from torchbisect.config.schema import (
    PARITY_RTOL,
    valid_date,
    valid_device,
    valid_python,
    valid_ranks,
    valid_seconds,
    valid_variant,
)
from torchbisect.config.selecting import parse_sets, select
from torchbisect.model.errors import UsageError
from torchbisect.model.options import Selection, Target
from torchbisect.model.plans import Job, Known, Metric, Parity, Plan, Repro, Requirement
from torchbisect.model.records import Cell, cell_text
from torchbisect.tensors import probing
from torchbisect_workers import machine
from torchbisect_workers.inside.tensors.protocol import Watch
from torchbisect_workers.types import Words

DEFAULT_TIMEOUT = 600.0
TENSORS = "tensors"  # to `--parity`
T = TypeVar("T")
V = TypeVar("V")


def plan(config: Config, selection: Selection, home: Path | None = None) -> list[Plan]:
    """A plan for each chosen repro: the cells that run, and those that are left out.

    With `home`, what earlier runs left in a project is not taken for its source.
    """
    selection = _checked(selection)
    sets = parse_sets(config, selection)
    copies = home or machine.home_folder(os.environ)
    entries = [runnable(entry, selection, copies) for entry in select(config, selection, sets)]
    matrices = [Matrix.of(entry, selection, sets) for entry in entries]
    room = limits.CELLS
    for matrix in matrices:
        matrix.check_size(room)
        room -= matrix.most_cells()
    plans = [_plan(matrix, selection, home) for matrix in matrices if all(matrix.axes.values())]
    if selection.tests and not (plans := [each for each in plans if not each.repro.script]):
        raise Place("--test").error("a script has no tests. Give a command, as in `-- pytest -q`.")
    if not any(each.jobs for each in plans):
        raise _no_cells(matrices[0].entry, plans, bool(sets))
    return plans


def _no_cells(entry: ReproEntry, plans: list[Plan], narrowed: bool) -> UsageError:
    place = Place("--set") if narrowed else entry.place
    for cell, reason in (item for each in plans for item in each.left_out):
        return place.error(f"no cell can run. {cell_text(cell)}: {reason}. Change the degrees.")
    where = entry.place.at("exclude")
    cells = "every cell that --set chose" if narrowed else "every cell"
    return where.error(f"`exclude` drops {cells}. Loosen it.")


def _checked(selection: Selection) -> Selection:
    def flag(name: str, check: Callable[[V], T], value: V | None) -> T | None:
        try:
            return None if value is None else check(value)
        except ValueError as error:
            raise Place(name).error(str(error)) from None

    if not all(test.strip() for test in selection.tests):
        raise Place("--test").error("is empty. Give an ID, such as tests/test_a.py::test_b.")
    if selection.on_cpu and selection.device not in (None, "auto", "cpu"):
        raise Place("--on-cpu").error(f"it cannot run on --device {selection.device}. Keep one.")
    return replace(
        selection,
        ranks=flag("--ranks", valid_ranks, selection.ranks),
        timeout=flag("--timeout", valid_seconds, selection.timeout),
        as_of=flag("--as-of", valid_date, selection.as_of),
        python=flag("--python", valid_python, selection.python),
        device=flag("--device", valid_device, "cpu" if selection.on_cpu else selection.device),
        variant=flag("--variant", valid_variant, selection.variant),
    )


def _plan(matrix: Matrix, selection: Selection, home: Path | None) -> Plan:
    cells, left_out = matrix.expand()
    located = locate(matrix.entry, home, by_revision=selection.by_revision)
    repro = _repro(matrix, located, selection)
    jobs = _Jobs(matrix, repro, located.launcher, selection)
    return Plan(repro, tuple(map(jobs.job, cells)), tuple(left_out), jobs.if_allowed)


def _repro(matrix: Matrix, located: ReproPaths, selection: Selection) -> Repro:
    entry, section = matrix.entry, matrix.entry.section
    metrics = {
        name: Metric(name, m.regex, m.compare, m.rtol, m.gate)
        for name, m in section.metrics.items()
    }
    rtol = section.parity.rtol if section.parity else PARITY_RTOL
    held = [section.parity.metric] if section.parity else []
    held += [name for name in selection.parity if name != TENSORS]
    parity = tuple(Parity(name, rtol) for name in dict.fromkeys(held))
    for name in held:
        metrics.setdefault(name, Metric(name))
    return Repro(
        name=entry.name,
        scope=entry.scope,
        target=Target(
            selection.python or section.python or "{}.{}".format(*sys.version_info),
            selection.device or section.device or "auto",
            selection.variant or section.variant,
        ),
        workdir=located.workdir,
        inputs=located.inputs,
        script=located.script,
        axes={
            axis: tuple(dict.fromkeys((*labels, *(cell[axis] for cell in matrix.included))))
            for axis, labels in matrix.axes.items()
        },
        project=located.project,
        checkout=located.checkout,
        project_commit=located.project_commit,
        setup=entry.setup,
        requires=_requirements(entry, located, selection),
        as_of=selection.as_of or section.as_of,
        pass_env=tuple(section.pass_env),
        metrics=tuple(metrics.values()),
        parity=parity,
        known=tuple(
            Known(
                {a: tuple(v) for a, v in k.cell.items()},
                ",".join(k.torch) or None,
                k.match,
                k.why,
                tuple(k.test),
            )
            for k in section.known
        ),
        good=section.good,
        origin=entry.origin,
        reuse=section.reuse,
    )


def _requirements(
    entry: ReproEntry, located: ReproPaths, selection: Selection
) -> tuple[Requirement, ...]:
    return requirements.merged(
        requirements.of_script(located.script) if located.script else (),
        (requirements.parse(text, entry.place) for text in entry.origin.requires)
        if entry.origin
        else (),
        (
            requirements.named(r.name, entry.place.at("requires", index), r.index, bool(r.follow))
            for index, r in enumerate(entry.section.requires)
        ),
        (requirements.named(text, Place("--with")) for text in selection.requirements),
    )


class _Jobs:
    """Makes each cell's job once, so that a baseline is the very job that the plan holds."""

    def __init__(self, matrix: Matrix, repro: Repro, launcher: Words, selection: Selection):
        self._entry = matrix.entry
        self._mesh, self._exclusions = matrix.mesh, Exclusions(self._entry.section.exclude)
        self._repro = repro
        self._launcher = launcher
        self._selection = selection
        self._variables = {axis: variable_of(axis) for axis in matrix.axes}
        self._first: Cell = {}  # the baseline of `--parity`. Each case is a program of its own.
        if selection.parity:
            self._first = {axis: labels[0] for axis, labels in matrix.axes.items() if axis != CASE}
        self._made: dict[tuple[str, ...], Job] = {}

    def job(self, cell: Cell) -> Job:
        key = tuple(cell.values())
        if key not in self._made:
            self._made[key] = self._make(cell)
        return self._made[key]

    def if_allowed(self, cell: Cell) -> Job | None:
        if tuple(cell.values()) in self._made:
            return self.job(cell)
        if self._exclusions.match(cell) or self._mesh.problem(cell):
            return None
        try:
            return self.job(cell)
        except UsageError:  # it has no command, or no baseline
            return None

    def _make(self, cell: Cell) -> Job:
        entry = self._entry
        template = entry.templates[cell[CASE] if entry.section.cases else None]
        ranks = self._mesh.world_size(cell)
        filler = Filler(entry.axes, cell, ranks or 1)
        commands = [filler.words(words) for words in template.commands]
        commands.append(self._launcher + filler.words(template.args))
        if template.commands and not any(commands):
            raise template.place.error(f"the command is empty for {cell_text(cell)}.")
        env = {name: filler.text(text) for name, text in template.env.items()}
        env.update((self._variables[axis], value) for axis, value in cell.items())
        timeout = self._selection.timeout or template.timeout or DEFAULT_TIMEOUT
        kept = tuple(filter(None, commands))
        job = Job(self._repro, cell, timeout, ranks, kept, env, self._baseline(cell))
        junit = template.junit and filler.text(template.junit)
        job = replace(job, junit=junit, tests=self._selection.tests)
        return probing.observed(job, Watch()) if TENSORS in self._selection.parity else job

    def _baseline(self, cell: Cell) -> Job | None:
        parity = self._entry.section.parity
        baseline = {**cell, **(parity.baseline if parity else self._first)}
        if baseline == cell:
            return None
        if problem := self._mesh.problem(baseline):
            cause = f"the baseline of {cell_text(cell)} cannot run: {problem}."
            if not parity:
                raise Place("--parity").error(f"{cause} Put other values first with --set.")
            where = self._entry.place.at("parity", "baseline")
            raise where.error(f"{cause} Name more axes in it.")
        return self.job(baseline)
