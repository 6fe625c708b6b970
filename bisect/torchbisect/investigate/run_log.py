"""The runs of one investigation, and which of them to trust. No I/O."""

from collections import defaultdict
from collections.abc import Sequence
from copy import copy
from typing import NamedTuple

from torchbisect.investigate.targets import timed_out
from torchbisect.model.builds import Build
from torchbisect.model.plans import Job, Probe
from torchbisect.model.records import Cell, Outcome, Step, cell_text


class Trial(NamedTuple):
    probe: Probe
    outcome: Outcome

    @property
    def cold(self) -> bool:
        return self.probe.cold or self.outcome.launcher == "cold"

    @property
    def plain(self) -> bool:
        """Whether neither a warm launch nor the load of other probes can have decided it."""
        return self.cold and (self.probe.alone or not timed_out(self.outcome))


def outside_advice(outcomes: Sequence[Outcome]) -> str:
    """What these runs were seen to share outside the working folder, and what to do about it."""
    seen = "The repro may keep state outside its working folder"
    if read := next((o.read_outside for o in outcomes if o.read_outside), None):
        seen = f"The repro read {read}, which an earlier probe had written"
    elif left := next((o.left_outside for o in outcomes if o.left_outside), None):
        seen = f"The repro writes {left}, which later probes find there"
    return (
        f"{seen}. Have it write in its working folder or under BISECT_OUT, or download in `setup`,"
        " and remove what it left"
    )


class RunLog:
    """Shared by every window that the investigation searches."""

    def __init__(self) -> None:
        self.out_of_time = False
        self.may_wait_longer: set[Job] = set()  # their search ends if it needs a longer limit
        self.count = 0
        self.held_back = 0  # of each cell's probes, for a later step
        self.line_seconds = 0.0  # spent on lines that were not asked for
        self.taken: set[Probe] = set()  # submitted, and not cancelled
        self.cold_only: set[Job] = set()  # a warm launch changed their verdict
        self.crowded: set[Job] = set()  # they timed out under load, and not alone
        self.trail: list[Step] = []  # of the windows below the first, as each was searched
        self.imports: dict[tuple[Job, Build], bool] = {}  # whether torch does
        self._spent: defaultdict[object, set[Probe | str]] = defaultdict(set)
        self._runs: defaultdict[tuple[Job, Build], list[Trial]] = defaultdict(list)

    def spent(self, job: Job) -> int:
        """How many probes have run for the job's cell or test, whatever became of them."""
        return len(self._spent[cell_text(job.cell), job.test])

    def charge(self, job: Job, trial: Trial) -> None:
        """Count a probe against the job's cell. What an earlier command stored is free."""
        if not trial.outcome.cached:
            self._spent[cell_text(job.cell), job.test].add(trial.outcome.log or trial.probe)

    def alike(self, job: Job, other: Job) -> Job:
        """The other job, whose runs are now doubted in the same ways as this one's."""
        for doubted in (self.cold_only, self.crowded):
            doubted.update([other] if job in doubted else [])
        return other

    def every(self, job: Job, build: Build) -> list[Trial]:
        return self._runs.get((job, build), [])

    def of_cell(self, cell: Cell) -> list[Trial]:
        return [
            trial for (job, _), runs in self._runs.items() if job.cell == cell for trial in runs
        ]

    def without_runs(self) -> "RunLog":
        """A log that shares this one's budget and numbering of probes."""
        log = copy(self)
        log._runs = defaultdict(list)
        return log

    def trusted(self, job: Job, build: Build) -> list[Trial]:
        """The runs, without those of a kind that has been seen to change this job's verdict."""
        if job not in self.cold_only and job not in self.crowded:
            return list(self.every(job, build))
        return [
            trial
            for trial in self.every(job, build)
            if (trial.cold or job not in self.cold_only)
            and (trial.probe.alone or job not in self.crowded or not timed_out(trial.outcome))
        ]

    def next_probe(self, job: Job, build: Build, *, cold: bool, alone: bool) -> Probe:
        """A trustworthy probe that is not taken yet, so that a repeat is never the same outcome."""
        cold, alone = cold or job in self.cold_only, alone or job in self.crowded
        attempt = 0
        while Probe(job, build, attempt, cold, alone) in self.taken:
            attempt += 1
        return Probe(job, build, attempt, cold, alone)

    def add(self, trial: Trial) -> None:
        probe, outcome = trial
        runs = self._runs[probe.job, probe.build]
        # Where nothing is launched warm, a prober may store both kinds of attempt as one.
        folders = {t.outcome.log for t in runs if t.outcome.log and t.outcome.status != "error"}
        if outcome.log in folders:
            return
        runs.append(trial)
        self.count += 1
        self.charge(probe.job, trial)
        ended_alone = any(
            t.probe.alone and t.outcome.status in ("pass", "fail") and not timed_out(t.outcome)
            for t in runs
        )
        if ended_alone and any(timed_out(t.outcome) and not t.probe.alone for t in runs):
            self.crowded.add(probe.job)
