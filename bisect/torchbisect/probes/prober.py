"""The lab as searches and runs see it."""

import queue
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TypeVar, cast

from torchbisect.failures.metrics import parity_failure
from torchbisect.model.builds import Build
from torchbisect.model.errors import OutOfBudgetError
from torchbisect.model.options import Settings
from torchbisect.model.plans import Job, Probe, Repro
from torchbisect.model.protocols import Catalog, Watcher
from torchbisect.model.records import Outcome, Result, cell_text
from torchbisect.probes.cluster import Cluster
from torchbisect.probes.environments import Environments
from torchbisect.probes.outcome_cache import OutcomeCache
from torchbisect.probes.pending import PendingProbe, Slot
from torchbisect.probes.runner import Event, Runner
from torchbisect.store import Store

T = TypeVar("T")


class PoolProber:
    def __init__(
        self,
        settings: Settings,
        store: Store,
        run_id: str,
        catalog_for: Callable[[Repro], Catalog],
        watcher: Watcher,
    ) -> None:
        events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self.cluster = Cluster(settings, store, events.put)
        self.environments = Environments(settings, store, catalog_for, watcher)
        self.cache = OutcomeCache(settings, store, run_id, self.cluster, self.environments)
        parts = (self.cluster, self.environments, self.cache, watcher)
        logs = settings.home / "logs" / run_id
        self._runner = Runner(settings, logs, events, parts, self._settle)
        self._running: dict[Slot, PendingProbe] = {}
        self._askers: dict[Slot, dict[Probe, None]] = {}
        self._asked: dict[Probe, list[Slot]] = {}  # its own, then its baseline's
        self._outcomes: dict[Slot, Outcome] = {}
        self._ready: dict[Probe, Outcome] = {}
        self.used: dict[Slot, Result] = {}

    def submit(self, probe: Probe) -> None:
        if probe in self._asked or probe in self._ready:
            return
        tickets = {ticket.slot: ticket for ticket in self._tickets(probe)}
        unknown = []
        for slot, ticket in tickets.items():
            if slot not in self._outcomes and slot not in self._running:
                if known := self.cache.known(ticket):
                    self._settle(ticket, known)
                else:
                    unknown.append(ticket)
        if unknown:
            self._runner.check_budget()
        self._asked[probe] = list(tickets)
        for slot in tickets.keys() - self._outcomes.keys():
            self._askers.setdefault(slot, {})[probe] = None
        self._answer(probe)
        for ticket in unknown:
            self._running[ticket.slot] = ticket
            self._runner.start(ticket)

    def wait(self) -> list[tuple[Probe, Outcome]]:
        while self._asked and not self._ready:
            self._step()
        ready, self._ready = self._ready, {}
        return list(ready.items())

    def pending(self) -> list[Probe]:
        return [*self._ready, *self._asked]

    def cancel(self, probe: Probe) -> None:
        self._ready.pop(probe, None)
        for slot in self._asked.pop(probe, ()):
            if slot in self._askers:
                del self._askers[slot][probe]
                if not self._askers[slot]:
                    del self._askers[slot]
                    self._runner.drop(self._running.pop(slot))

    def run(self, probes: Sequence[Probe]) -> list[Outcome]:
        try:
            for probe in probes:
                self.submit(probe)
            for probe in probes:
                while probe not in self._ready:
                    self._step()
            return [self._ready[probe] for probe in probes]
        finally:
            for probe in probes:
                self.cancel(probe)

    def stored(self, probe: Probe) -> Outcome | None:
        tickets = {ticket.slot: ticket for ticket in self._tickets(probe)}
        found = [self._outcomes.get(s) or self.cache.known(t) for s, t in tickets.items()]
        return _combined(probe.job, list(filter(None, found))) if all(found) else None

    def width(self, job: Job) -> int:
        needs = self.cache.needs(job, self.cluster.device(job.repro.target.device))
        placement = self.cluster.place(needs)
        return 1 if isinstance(placement, str) else placement.width

    def is_installed(self, repro: Repro, build: Build) -> bool:
        if self.cluster.is_local:
            return self.environments.is_installed(repro, build)
        spec = self.environments.stored_spec(repro, build)
        keys = (key for node in self.cluster.nodes() for key in node.environments)
        return spec is not None and any(key.startswith(spec.key) for key in keys)

    def prefetch(self, repro: Repro, builds: Iterable[Build]) -> None:
        self._runner.hint((repro, b) for b in builds if b.wheel and not b.unavailable)

    def packages(self, outcome: Outcome) -> dict[str, str]:
        return self.environments.locks.packages(outcome.lock)

    @contextmanager
    def site_packages(self, repro: Repro, build: Build) -> Iterator[Path]:
        with self.environments.environment(repro, build) as environment:
            yield environment.site_packages

    def on_worker(self, function: Callable[..., T], *args: object) -> T:
        return cast("T", self._runner.call(function, args))

    def close(self) -> None:
        if warm := sys.modules.get("torchbisect_workers.launch.warm"):
            warm.release_all()
        self.cluster.close()

    def _tickets(self, probe: Probe) -> Iterator[PendingProbe]:
        yield self.cache.ticket(probe)
        if probe.job.baseline:
            yield self.cache.ticket(replace(probe, job=probe.job.baseline))

    def _step(self) -> None:
        try:
            self._runner.step()
        except OutOfBudgetError:
            for probe in list(self._asked):
                self.cancel(probe)
            raise

    def _settle(self, ticket: PendingProbe, outcome: Outcome) -> None:
        slot, job = ticket.slot, ticket.probe.job
        self._outcomes[slot] = outcome
        self.used[slot] = Result(job.repro.name, job.cell, outcome)
        self._running.pop(slot, None)
        for probe in self._askers.pop(slot, ()):
            self._answer(probe)

    def _answer(self, probe: Probe) -> None:
        if all(slot in self._outcomes for slot in self._asked[probe]):
            outcomes = [self._outcomes[slot] for slot in self._asked.pop(probe)]
            self._ready[probe] = _combined(probe.job, outcomes)


def _combined(job: Job, outcomes: Sequence[Outcome]) -> Outcome:
    """A cell that ran well still fails if its metric leaves its baseline's."""
    own, baseline, parity = outcomes[0], outcomes[-1], job.repro.parity
    if own is baseline or own.status != "pass" or parity is None or job.baseline is None:
        return own
    if parity.metric not in baseline.metrics or baseline.status != "pass":
        reason = f"its baseline ({cell_text(job.baseline.cell)}) gave no {parity.metric} to compare"
        return replace(own, status="error" if baseline.status == "error" else "skip", reason=reason)
    failure = parity_failure(parity, own.metrics, baseline.metrics, job.baseline.cell)
    return replace(own, status="fail", signatures=(failure,)) if failure else own
