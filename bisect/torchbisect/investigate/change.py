"""What `locate` hands to `explain`: two neighbouring sides, and the test that tells them apart."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from torchbisect.investigate.run_log import timed_out
from torchbisect.investigate.table import Mark, Table
from torchbisect.model.builds import Build
from torchbisect.model.options import Level
from torchbisect.model.plans import Job
from torchbisect.model.records import Finding, PackageChanges, Signature, Stop, cell_text
from torchbisect.search import rules

End = Literal["before", "after"]  # in history's order, so under a fix `before` is the bad one
ENDS: tuple[End, End] = ("before", "after")


def other(end: End) -> End:
    return "after" if end == "before" else "before"


class Side(NamedTuple):
    """One point in the history that is searched, which may be torch's or another package's."""

    label: str  # as the window listed it
    build: Build  # the environment to run it in
    seen: Build  # with the version, variant and commit that the environment really had


class Located(NamedTuple):
    """Two indices in the window that was searched. The builds between gave no evidence."""

    before: int
    after: int
    confidence: float
    note: str = ""


class Symptom(ABC):
    """A located change, as a test for further builds: which end do they behave like?"""

    job: Job
    signatures: Sequence[Signature] = ()  # of both ends
    repeats: bool  # whether one run of a build may not be enough
    is_fix = False
    is_mended_before = False  # whether a trial that behaves like `before` is a workaround
    is_timed = False
    outlasting: End | None = None  # the end that a run is taken for if it reaches the time limit

    @abstractmethod
    def locate(self, table: Table) -> Located | Stop:
        """Where in the window the change lies, with both ends checked and the pair run cold.

        Raises if a budget ends first. The window is added to the log's trail in any case.
        """

    def of(self, job: Job) -> "Symptom":
        """The same change, in another job."""
        same = copy(self)
        same.job = job
        return same

    def read(self, table: Table, cold: bool, runs: int = 1) -> list[End | None]:
        """Which end each of the window's builds behaves like. None is no evidence."""
        while self.start_needed(table, cold, runs):
            table.finish()
        return self.ends(table, cold)

    def start_needed(self, table: Table, cold: bool, runs: int) -> bool:
        """Start the runs that `ends` still lacks. Returns whether there are any."""

        def needs_run(index: int) -> bool:
            few = len(table.runs(self.job, index)) < runs and not table.unavailable(index)
            is_open = few or self._needs_run(table, index, cold)
            return is_open and not self._is_cut_short(table, index)

        if todo := list(filter(needs_run, range(table.size))):
            table.lab.require_room(self.job)
        for index in todo:
            owed = runs - len(table.runs(self.job, index))  # these can run side by side
            for _ in range(max(1, min(owed, table.lab.width(self.job)))):
                self._start(table, index, cold)
        return bool(todo)

    def ends(self, table: Table, cold: bool) -> list[End | None]:
        return [
            self.outlasting if self._is_cut_short(table, index) else self._end(table, index, cold)
            for index in range(table.size)
        ]

    def _is_cut_short(self, table: Table, index: int) -> bool:
        return bool(self.outlasting) and any(map(timed_out, table.outcomes(self.job, index)))

    @abstractmethod
    def _needs_run(self, table: Table, index: int, cold: bool) -> bool: ...

    @abstractmethod
    def _start(self, table: Table, index: int, cold: bool) -> None: ...

    @abstractmethod
    def _end(self, table: Table, index: int, cold: bool) -> End | None: ...


@dataclass(frozen=True)
class Change:
    symptom: Symptom
    before: Side
    after: Side
    level: Level
    packages: PackageChanges  # the others that differ between the two
    confidence: float = 1.0
    untested: tuple[str, ...] = ()
    gap: Stop | None = None  # why the builds between them told nothing
    later: tuple[Build, ...] = ()  # after `after`, up to the far end, which a culprit must explain
    first: Build | None = None  # the window's oldest, if a partner of the culprit may lie after it

    @property
    def job(self) -> Job:
        return self.symptom.job

    @property
    def ends(self) -> dict[End, Build]:
        return {"before": self.before.build, "after": self.after.build}

    @property
    def is_of_project(self) -> bool:
        """Whether its sides are revisions or locks, and not builds of torch."""
        return self.after.build.is_of_project

    @property
    def far_end(self) -> Build:
        """The newest build that behaves like `after`."""
        return self.later[-1] if self.later else self.after.build

    def doubted(self, confidence: float, untested: Iterable[str] = ()) -> "Change":
        """The change after one more search: no surer than that, and with what it left untested."""
        left = tuple(dict.fromkeys([*self.untested, *untested]))
        return replace(self, confidence=min(self.confidence, confidence), untested=left)


@dataclass(frozen=True)
class Found:
    """What changed and, if it was located, where."""

    finding: Finding
    change: Change | None = None
    jobs: tuple[Job, ...] = ()  # the subjects that share it
    others: dict[Job, Mark] = field(default_factory=dict)  # what the rest did on a bad build
    prepare: Callable[[Change], None] | None = None  # makes the trials that explain it cheaper
    # From a good build to one with the failure, whichever is older. With no good one, both are bad.
    failure: Change | None = None

    @property
    def is_all_clear(self) -> bool:
        return self.finding.kind == "no_failure"

    def amended(self, **fields: object) -> "Found":
        return replace(self, finding=replace(self.finding, **fields))  # type: ignore[arg-type]

    def noting(self, *notes: str) -> "Found":
        return self.amended(notes=tuple(dict.fromkeys([*self.finding.notes, *notes])))

    def among(self, jobs: Iterable[Job], others: dict[Job, Mark]) -> "Found":
        """This as the finding of these subjects, with the rule that tells them from the others."""
        jobs = tuple(jobs)
        own = {cell_text(job.cell): job.cell for job in jobs}  # a suite's tests share theirs
        cells = tuple(own.values())
        rest = {job: seen for job, seen in others.items() if cell_text(job.cell) not in own}
        # Cells that fail in another way are outside the rule too, or two findings would share one.
        outside = [job.cell for job, seen in rest.items() if seen in ("pass", "other", "target")]
        passing = [job.cell for job, seen in rest.items() if seen == "pass"]
        return replace(self, jobs=jobs, others=others).amended(
            cells=cells,
            tests=tuple(dict.fromkeys(job.test for job in jobs if job.test)),
            fails_when=rules.fails_when(cells, outside),
            workaround=rules.workaround(self.finding.cell, passing, cells),
            layer=rules.layer(cells),
        )

    def parted(self, leaving: Sequence[Job]) -> tuple["Found", "Found"]:
        """This without some of its subjects, and the same change for those."""
        assert self.change
        staying = [job for job in self.jobs if job not in leaving]
        change = replace(self.change, symptom=self.change.symptom.of(leaving[0]))
        theirs = replace(self, change=change).amended(cell=leaving[0].cell, trail=())
        return (
            self.among(staying, self.others | dict.fromkeys(leaving, "other")),
            theirs.among(leaving, self.others | dict.fromkeys(staying, "other")),
        )
