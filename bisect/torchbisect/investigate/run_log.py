"""The runs of one investigation, and which of them to trust. No I/O."""

import math
from collections import defaultdict
from copy import copy
from typing import NamedTuple

from torchbisect.model.builds import Build
from torchbisect.model.plans import Job, Probe
from torchbisect.model.records import Cell, Outcome, Step, cell_text

LEAST_LIMIT = 15  # seconds


def timed_out(outcome: Outcome) -> bool:
    return any(signature.kind == "timeout" for signature in outcome.signatures)


def rounded_limit(seconds: float) -> float:
    """The next of 15, 30, 60 and so on, so that a stored trial still answers on another day."""
    limit = LEAST_LIMIT
    while limit < seconds:
        limit *= 2
    return limit


class ProbeRun(NamedTuple):
    probe: Probe
    outcome: Outcome

    @property
    def job(self) -> Job:
        return self.probe.job

    @property
    def build(self) -> Build:
        return self.probe.build

    @property
    def cold(self) -> bool:
        return self.probe.cold or self.outcome.launcher == "cold"

    @property
    def plain(self) -> bool:
        """Whether neither a warm launch nor the load of other probes can have decided it."""
        return self.cold and (self.probe.alone or not timed_out(self.outcome))


class RunLog:
    """Shared by every window that the investigation searches."""

    def __init__(self) -> None:
        self.out_of_time = False
        self.count = 0
        self.held_back = 0  # of each cell's probes, for a later step
        self.line_seconds = 0.0  # spent on lines that were not asked for
        self.turn_ends = math.inf  # on the monotonic clock, while a step has a share of the time
        self.taken: set[Probe] = set()  # submitted, and not cancelled
        self.cold_only: set[Job] = set()  # a warm launch changed their verdict
        self.crowded: set[Job] = set()  # they timed out under load, and not alone
        self.trail: list[Step] = []  # of the windows below the first, as each was searched
        self.imports: dict[tuple[Job, Build], bool] = {}  # whether torch does
        self.edited_jobs: dict[tuple[Job, object], Job] = {}  # so that a repeat is of the same job
        self._spent: defaultdict[object, set[Probe | str]] = defaultdict(set)
        self._runs: defaultdict[tuple[Job, Build], list[ProbeRun]] = defaultdict(list)

    def spent(self, job: Job) -> int:
        """How many probes have run for the job's cell or test, whatever became of them."""
        return len(self._spent[cell_text(job.cell), job.test])

    def charge(self, job: Job, run: ProbeRun) -> None:
        """Count a probe against the job's cell. What an earlier command stored is free."""
        if not run.outcome.cached:
            self._spent[cell_text(job.cell), job.test].add(run.outcome.log or run.probe)

    def alike(self, job: Job, other: Job) -> Job:
        """The other job, whose runs are now doubted in the same ways as this one's."""
        for doubted in (self.cold_only, self.crowded):
            if job in doubted:
                doubted.add(other)
        return other

    def every(self, job: Job, build: Build) -> list[ProbeRun]:
        return self._runs.get((job, build), [])

    def of_cell(self, cell: Cell) -> list[ProbeRun]:
        return [run for (job, _), runs in self._runs.items() if job.cell == cell for run in runs]

    def has_wavered(self, cell: Cell) -> bool:
        """Whether the same experiment in this cell has both passed and failed."""
        own = (runs for (job, _), runs in self._runs.items() if job.cell == cell)
        return any({"pass", "fail"} <= {run.outcome.status for run in runs} for runs in own)

    def without_runs(self) -> "RunLog":
        """A log that shares this one's budget and numbering of probes."""
        log = copy(self)
        log._runs = defaultdict(list)
        return log

    def trusted(self, job: Job, build: Build) -> list[ProbeRun]:
        """The runs, without those of a kind that has been seen to change this job's verdict."""
        if job not in self.cold_only and job not in self.crowded:
            return list(self.every(job, build))
        return [
            run
            for run in self.every(job, build)
            if (run.cold or job not in self.cold_only)
            and (run.probe.alone or job not in self.crowded or not timed_out(run.outcome))
        ]

    def next_probe(self, job: Job, build: Build, *, cold: bool, alone: bool) -> Probe:
        """A trustworthy probe that is not taken yet, so that a repeat is never the same outcome."""
        cold, alone = cold or job in self.cold_only, alone or job in self.crowded
        attempt = 0
        while Probe(job, build, attempt, cold, alone) in self.taken:
            attempt += 1
        return Probe(job, build, attempt, cold, alone)

    def add(self, run: ProbeRun) -> None:
        probe, outcome = run
        runs = self._runs[probe.job, probe.build]
        # Where nothing is launched warm, a prober may store both kinds of attempt as one.
        folders = {t.outcome.log for t in runs if t.outcome.log and t.outcome.status != "error"}
        if outcome.log in folders:
            return
        runs.append(run)
        self.count += 1
        self.charge(probe.job, run)
        ended_alone = any(
            t.probe.alone and t.outcome.status in ("pass", "fail") and not timed_out(t.outcome)
            for t in runs
        )
        if ended_alone and any(timed_out(t.outcome) and not t.probe.alone for t in runs):
            self.crowded.add(probe.job)
