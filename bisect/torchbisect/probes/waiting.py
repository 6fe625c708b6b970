"""Who waits for which run. This is the controller's one record of what is pending. No I/O."""

from collections.abc import Iterable, Sequence

from torchbisect.model.plans import Probe, Repro
from torchbisect.model.records import Outcome
from torchbisect.probes.pending import PendingProbe, Slot, new_id
from torchbisect.probes.prefetcher import Stage


class WaitingList:
    """A probe waits for its own run and its baseline's, and several probes may share one run."""

    def __init__(self) -> None:
        self.outcomes: dict[Slot, Outcome] = {}  # of every run that has ended
        self._needs: dict[Probe, Sequence[Slot]] = {}  # until the answer is taken
        self._answered: dict[Probe, None] = {}  # in order of arrival
        self._runs: dict[Slot, PendingProbe] = {}
        self._by_id: dict[str, PendingProbe] = {}
        self._by_stage: dict[Stage, dict[str, PendingProbe]] = {}

    @property
    def probes(self) -> list[Probe]:
        return list(self._needs)

    @property
    def answered(self) -> list[Probe]:
        return list(self._answered)

    @property
    def running(self) -> int:
        return len(self._runs)

    def has(self, probe: Probe) -> bool:
        return probe in self._needs

    def is_answered(self, probe: Probe) -> bool:
        return probe in self._answered

    def is_blocked(self) -> bool:
        """Whether some probe waits, and none has its answer."""
        return bool(self._needs) and not self._answered

    def knows(self, slot: Slot) -> bool:
        """Whether that run has ended or is on its way."""
        return slot in self.outcomes or slot in self._runs

    def by_id(self, id: str) -> PendingProbe | None:
        return self._by_id.get(id)

    def by_stage(self, stage: Stage) -> list[PendingProbe]:
        """The runs that need this environment."""
        return list(self._by_stage.get(stage, {}).values())

    def of_repro(self, repro: Repro) -> list[PendingProbe]:
        return [run for run in self._runs.values() if run.probe.job.repro is repro]

    def renumber(self, run: PendingProbe) -> None:
        """Give the run a new ID, so that a reply to its earlier launch is not taken for its own."""
        del self._by_id[run.id], self._by_stage[run.stage][run.id]
        run.id = new_id()
        self._by_id[run.id] = self._by_stage[run.stage][run.id] = run

    def needs_stage(self, stage: Stage) -> bool:
        return stage in self._by_stage

    def add(self, probe: Probe, slots: Sequence[Slot], new: Iterable[PendingProbe]) -> None:
        """Let the probe wait for these slots. `new` are the runs of those that are not known."""
        for run in new:
            self._runs[run.slot] = self._by_id[run.id] = run
            self._by_stage.setdefault(run.stage, {})[run.id] = run
        self._needs[probe] = slots
        for slot in slots:
            if slot in self._runs:
                self._runs[slot].askers[probe] = None
        self._check(probe)

    def settle(self, slot: Slot, outcome: Outcome) -> None:
        self.outcomes[slot] = outcome
        if run := self._runs.get(slot):
            self._forget(run)
            for probe in run.askers:
                self._check(probe)

    def slot_of(self, probe: Probe) -> Slot:
        """The slot of the probe's own run."""
        return self._needs[probe][0]

    def outcomes_of(self, probe: Probe) -> list[Outcome]:
        """An answered probe's own outcome, and then its baseline's if it has one."""
        return [self.outcomes[slot] for slot in self._needs[probe]]

    def remove(self, probe: Probe) -> list[PendingProbe]:
        """Take the probe off the list. Returns the runs that nothing waits for any more."""
        self._answered.pop(probe, None)
        runs = [self._runs[slot] for slot in self._needs.pop(probe, ()) if slot in self._runs]
        for run in runs:
            del run.askers[probe]
            if not run.askers:
                self._forget(run)
        return [run for run in runs if not run.askers]

    def _check(self, probe: Probe) -> None:
        if all(slot in self.outcomes for slot in self._needs[probe]):
            self._answered[probe] = None

    def _forget(self, run: PendingProbe) -> None:
        del self._runs[run.slot], self._by_id[run.id], self._by_stage[run.stage][run.id]
        if not self._by_stage[run.stage]:
            del self._by_stage[run.stage]
