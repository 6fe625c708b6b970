"""Every run of one investigation. All of the search's traffic with the lab goes through here."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from torchbisect.investigate.targets import timed_out
from torchbisect.model.builds import Build
from torchbisect.model.errors import OutOfBudgetError
from torchbisect.model.plans import Job, Probe
from torchbisect.model.protocols import Context
from torchbisect.model.records import Outcome


class Trial(NamedTuple):
    probe: Probe
    outcome: Outcome

    @property
    def cold(self) -> bool:
        return self.probe.cold or self.outcome.launcher == "cold"

    @property
    def plain(self) -> bool:
        """Neither a warm launch nor the load of other probes can have decided it."""
        return self.cold and (self.probe.alone or not timed_out(self.outcome))


class Ledger:
    def __init__(self, context: Context) -> None:
        self.context = context
        self.out_of_time = False
        self.runs: Counter[Job] = Counter()
        self.cold_only: set[Job] = set()  # a warm launch changed their verdict
        self.crowded: set[Job] = set()  # they timed out under load, and not alone
        self._trials: defaultdict[tuple[Job, Build], list[Trial]] = defaultdict(list)
        self._started: set[Probe] = set()
        self._pending: set[Probe] = set()

    def trials(self, job: Job, build: Build) -> list[Trial]:
        return self._trials.get((job, build), [])

    def trusted(self, job: Job, build: Build) -> list[Trial]:
        return [
            trial
            for trial in self.trials(job, build)
            if (trial.cold or job not in self.cold_only)
            and (trial.probe.alone or job not in self.crowded or not timed_out(trial.outcome))
        ]

    def probe(self, job: Job, build: Build, *, cold: bool = False, alone: bool = False) -> Probe:
        """A run that this investigation has not seen, so a repeat is never the same outcome."""
        cold, alone = cold or job in self.cold_only, alone or job in self.crowded
        attempt = 0
        while Probe(job, build, attempt, cold, alone) in self._started:
            attempt += 1
        return Probe(job, build, attempt, cold, alone)

    def start(self, probe: Probe) -> bool:
        """False when the time is spent."""
        try:
            self.context.prober.submit(probe)
        except OutOfBudgetError:
            self.out_of_time = True
            return False
        self._started.add(probe)
        self._pending.add(probe)
        return True

    def collect(self) -> list[Probe]:
        """Wait for at least one pending probe, and return those that are no longer pending."""
        try:
            arrived = self.context.prober.wait()
        except OutOfBudgetError:
            self.out_of_time, arrived = True, []
        if not arrived:  # the lab dropped what had not begun when the time ran out
            self.out_of_time |= bool(self._pending)
            dropped = list(self._pending)
            for probe in dropped:
                self.cancel(probe)
            return dropped
        mine = [Trial(probe, outcome) for probe, outcome in arrived if probe in self._pending]
        for trial in mine:
            self._pending.remove(trial.probe)
            self._record(trial)
        return [trial.probe for trial in mine]

    def cancel(self, probe: Probe) -> None:
        self.context.prober.cancel(probe)
        self._pending.remove(probe)
        self._started.remove(probe)

    def finish(self) -> None:
        while self._pending:
            self.collect()

    def run(self, probes: Iterable[Probe]) -> None:
        for probe in probes:
            self.start(probe)
        self.finish()

    def is_stored(self, job: Job, build: Build) -> bool:
        return any(self.context.prober.stored(Probe(job, build, 0, *way)) for way in _WAYS)

    def recall(self, job: Job, build: Build) -> None:
        """Take in all that earlier commands stored, so that resuming repeats nothing."""
        while True:
            wanted = dict.fromkeys(self.probe(job, build, cold=c, alone=a) for c, a in _WAYS)
            probe = next(filter(self._is_worth_recalling, wanted), None)
            if probe is None or not self.start(probe):
                return
            while probe in self._pending:
                self.collect()

    def _is_worth_recalling(self, probe: Probe) -> bool:
        """A cell that fits no node is a skip for every attempt, and one of those is enough."""
        outcome = self.context.prober.stored(probe)
        if outcome is None or outcome.status == "error":
            return False
        return outcome.status != "skip" or not self.trials(probe.job, probe.build)

    def _record(self, trial: Trial) -> None:
        probe, outcome = trial
        trials = self._trials[probe.job, probe.build]
        # Where nothing is launched warm, a lab may store both kinds of attempt as one.
        folders = {t.outcome.log for t in trials if t.outcome.log and t.outcome.status != "error"}
        if outcome.log in folders:
            return
        trials.append(trial)
        self.runs[probe.job] += 1
        ended_alone = any(
            t.probe.alone and t.outcome.status in ("pass", "fail") and not timed_out(t.outcome)
            for t in trials
        )
        if ended_alone and any(timed_out(t.outcome) and not t.probe.alone for t in trials):
            self.crowded.add(probe.job)


_WAYS = ((False, False), (True, False), (False, True), (True, True))  # cold, alone
