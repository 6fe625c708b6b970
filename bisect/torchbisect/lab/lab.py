"""The lab as searches and runs see it."""

import queue
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TypeVar, cast

from torchbisect.errors import OutOfBudgetError
from torchbisect.interfaces import Catalog
from torchbisect.lab.desk import Desk
from torchbisect.lab.provider import Provider
from torchbisect.lab.runner import Event, Runner
from torchbisect.lab.station import Station
from torchbisect.lab.tickets import Slot, Ticket
from torchbisect.lab.watcher import Watcher
from torchbisect.metrics import parity_failure
from torchbisect.plans import Job, Probe, Repro
from torchbisect.records import Build, Outcome, Result, cell_text
from torchbisect.settings import Settings
from torchbisect.store import Store

T = TypeVar("T")


class RayLab:
    def __init__(
        self,
        settings: Settings,
        store: Store,
        run_id: str,
        catalog_for: Callable[[Repro], Catalog],
        watcher: Watcher,
    ) -> None:
        events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self.station = Station(settings, store, events.put)
        self.provider = Provider(settings, store, catalog_for, watcher)
        self.desk = Desk(settings, store, run_id, self.station, self.provider)
        parts = (self.station, self.provider, self.desk, watcher)
        logs = settings.home / "logs" / run_id
        self._runner = Runner(settings, logs, events, parts, self._settle)
        self._running: dict[Slot, Ticket] = {}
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
                if known := self.desk.known(ticket):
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
        found = [self._outcomes.get(s) or self.desk.known(t) for s, t in tickets.items()]
        return _combined(probe.job, list(filter(None, found))) if all(found) else None

    def width(self, job: Job) -> int:
        needs = self.desk.needs(job, self.station.device(job.repro.target.device))
        placement = self.station.place(needs)
        return 1 if isinstance(placement, str) else placement.width

    def is_installed(self, repro: Repro, build: Build) -> bool:
        if self.station.is_local:
            return self.provider.is_installed(repro, build)
        spec = self.provider.stored_spec(repro, build)
        keys = (key for node in self.station.nodes() for key in node.environments)
        return spec is not None and any(key.startswith(spec.key) for key in keys)

    def prefetch(self, repro: Repro, builds: Iterable[Build]) -> None:
        self._runner.hint((repro, b) for b in builds if b.wheel and not b.unavailable)

    def packages(self, outcome: Outcome) -> dict[str, str]:
        return self.provider.locks.packages(outcome.lock)

    @contextmanager
    def site_packages(self, repro: Repro, build: Build) -> Iterator[Path]:
        with self.provider.environment(repro, build) as environment:
            yield environment.site_packages

    def on_worker(self, function: Callable[..., T], *args: object) -> T:
        return cast("T", self._runner.call(function, args))

    def close(self) -> None:
        if warm := sys.modules.get("torchbisect_workers.launch.warm"):
            warm.release_all()
        self.station.close()

    def _tickets(self, probe: Probe) -> Iterator[Ticket]:
        yield self.desk.ticket(probe)
        if probe.job.baseline:
            yield self.desk.ticket(replace(probe, job=probe.job.baseline))

    def _step(self) -> None:
        try:
            self._runner.step()
        except OutOfBudgetError:
            for probe in list(self._asked):
                self.cancel(probe)
            raise

    def _settle(self, ticket: Ticket, outcome: Outcome) -> None:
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
