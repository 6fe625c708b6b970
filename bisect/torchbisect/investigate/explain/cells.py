"""The levels that change the cell: the least one that fails, and the nearest ones that pass."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from torchbisect.config.axes import CASE
from torchbisect.investigate import messages
from torchbisect.investigate.change import End
from torchbisect.investigate.explain.case import Case
from torchbisect.investigate.explain.case_lab import CaseLab
from torchbisect.investigate.explain.results import LeastCell, Result, RuledOut
from torchbisect.investigate.explain.workarounds import Proof, in_job
from torchbisect.investigate.lab import Trial
from torchbisect.model.plans import Job
from torchbisect.model.records import Cell, Workaround, cell_text
from torchbisect.search import rules

MOST_TRIED = 6  # changes of cell
MOST_WHOLE = 2  # that mend every cell, where there is no good build to go back to


class Neighbours:
    """The searched job in other cells, on the bad build."""

    def __init__(self, case: Case, lab: CaseLab) -> None:
        self._lab, self._plan, self._bad = lab, case.cells.plan, Trial(case.after)
        jobs = (*case.cells.passing, *case.cells.failing, lab.job)
        self._jobs: dict[str, Job | None] = {cell_text(job.cell): job for job in jobs}

    def job(self, cell: Cell) -> Job | None:
        """None if the config allows no such cell."""
        if cell_text(cell) not in self._jobs:
            job, test = self._plan.job_in(cell) if self._plan else None, self._lab.job.test
            self._jobs[cell_text(cell)] = replace(job, test=test) if job and test else job
        return self._jobs[cell_text(cell)]

    def changed(self, change: Cell, job: Job) -> Trial | None:
        other = self.job(job.cell | change)
        return in_job(other, self._bad) if other else None

    def around(self, job: Job, changes: list[Cell]) -> dict[Job, End | None]:
        """How each of these changes of the job's cell behaves."""
        jobs = list(filter(None, (self.job(job.cell | change) for change in changes)))
        ends = self._lab.each_behaves_like([in_job(each, self._bad) for each in jobs])
        return dict(zip(jobs, ends, strict=True))


def _can_be_compared(lab: CaseLab) -> bool:
    """Another cell has a metric of another size, and other text or tensors to check."""
    return bool(lab.symptom.signatures) and lab.job.check is None


def find_least(case: Case, lab: CaseLab) -> Iterator[Result]:
    """The cell with the most first values that still fails, and the axes that it needs."""
    job, cells = lab.job, Neighbours(case, lab)
    axes = {a: values for a, values in job.repro.axes.items() if len(values) > 1 and a != CASE}
    if not axes or not _can_be_compared(lab):
        return
    for axis, (first, *_) in axes.items():
        if job.cell[axis] != first:
            seen = cells.around(job, [{axis: first}])
            job = next((other for other, end in seen.items() if end == "after"), job)
    changes = [{axis: v} for axis, values in axes.items() for v in values if v != job.cell[axis]]
    seen = cells.around(job, changes)
    ends: dict[str, set[End | None]] = {axis: set() for axis in axes}
    for other, end in seen.items():
        for axis in rules.moved(job.cell, other.cell):
            ends[axis].add(end)
    passing = tuple(other for other, end in seen.items() if end == "before")
    yield LeastCell(job, tuple(axis for axis in axes if "before" in ends[axis]), passing)
    if idle := [axis for axis in axes if ends[axis] == {"after"}]:
        yield RuledOut(messages.other_values_of(idle))


def offer_other_cells(case: Case, lab: CaseLab) -> Iterator[Result]:
    """Changes of the axes with which the failing cells pass."""
    if not _can_be_compared(lab):
        return
    cells, failing = Neighbours(case, lab), {cell_text(job.cell) for job in case.cells.failing}

    def trial_for(change: Cell, job: Job) -> Trial | None:
        return None if cell_text(job.cell | change) in failing else cells.changed(change, job)

    def order(change: Cell) -> tuple[int, tuple[int, int], bool]:
        unmended = sum(trial_for(change, job) is None for job in case.cells.failing)
        return unmended, rules.distance(own, own | change), "compile" in change  # which costs most

    own, wanted = lab.job.cell, 1 if case.has_good_side else MOST_WHOLE
    changes = (rules.moved(own, job.cell) for job in case.cells.passing)
    distinct = {cell_text(c): c for c in changes if c and CASE not in c}
    whole: list[Cell] = []
    for change in sorted(distinct.values(), key=order)[:MOST_TRIED]:
        if whole and (order(change)[0] or len(change) > len(whole[0])):
            return
        proof = Proof(case, lab, Workaround("cell", cell_text(change), axes=change))
        yield from proof.in_each_cell(partial(trial_for, change))
        if proof.is_whole:
            whole.append(change)
        if len(whole) == wanted:
            return
