"""Writes each probe's ticket, and looks for its outcome in the store."""

import os
from dataclasses import replace

from torchbisect.lab import reuse, shell
from torchbisect.lab.provider import Provider
from torchbisect.lab.sources import Sources
from torchbisect.lab.station import Station
from torchbisect.lab.tickets import Ticket
from torchbisect.plans import Job, Probe, Repro
from torchbisect.records import Outcome
from torchbisect.settings import Settings
from torchbisect.store import Store
from torchbisect_workers.blobs import Blobs
from torchbisect_workers.orders import Needs
from torchbisect_workers.types import EnvSpec


class Desk:
    def __init__(
        self, settings: Settings, store: Store, run_id: str, station: Station, provider: Provider
    ) -> None:
        self._settings, self._store, self._run_id = settings, store, run_id
        self._station, self._provider = station, provider
        self._sources: dict[Repro, Sources] = {}
        self._passed: dict[tuple[Repro, frozenset[str]], dict[str, str]] = {}

    def needs(self, job: Job, device: str, alone: bool = False) -> Needs:
        machine = self._station.machine(device)
        return Needs(job.ranks or 1, device, machine, alone, may_span=job.repro.script is not None)

    def ticket(self, probe: Probe) -> Ticket:
        job, repro = probe.job, probe.job.repro
        if repro not in self._sources:
            self._sources[repro] = Sources(repro, Blobs(self._settings.cache))
        sources = self._sources[repro]
        needs = self.needs(job, probe.build.device, probe.alone)
        warm = sources.warm if self._settings.launcher == "auto" and not probe.cold else None
        passed = self._passed_on(job, sources)
        recipe = reuse.recipe_of(probe, passed, needs.machine or "", warm is not None)
        return Ticket(probe, sources, needs, passed, warm, recipe)

    def known(self, ticket: Ticket) -> Outcome | None:
        """An answer that takes no probe."""
        probe = ticket.probe
        if probe.build.unavailable:
            return ticket.unrun("skip", probe.build.unavailable)
        env = self._provider.stored_spec(probe.job.repro, probe.build)
        if stored := env and self._stored(ticket, env):
            return stored
        placement = self._station.place(ticket.needs)
        return ticket.unrun("skip", placement) if isinstance(placement, str) else None

    def keep(self, ticket: Ticket, outcome: Outcome) -> None:
        job, key = ticket.probe.job, reuse.key_of(ticket.recipe, ticket.env) if ticket.env else ""
        # An overlay can list thousands of files, and the key already stands for them.
        slim = replace(outcome, build=replace(outcome.build, overlay=None))
        attempt = ticket.probe.attempt
        self._store.add_outcome(key, attempt, self._run_id, job.repro.name, job.cell, slim)

    def _stored(self, ticket: Ticket, env: EnvSpec) -> Outcome | None:
        probe = ticket.probe
        rows = self._store.outcomes(reuse.key_of(ticket.recipe, env), probe.attempt)
        # This run's own come first, so that resuming it replays what it saw.
        for run_id, outcome in sorted(rows, key=lambda row: row[0] != self._run_id):
            own = run_id == self._run_id
            if reuse.is_reusable(outcome, probe, same_run=own, rerun=self._settings.rerun):
                seen = outcome.build
                commit = probe.build.commit or seen.commit
                build = replace(
                    probe.build, version=seen.version, variant=seen.variant, commit=commit
                )
                return replace(outcome, build=build, cached=not own)
        return None

    def _passed_on(self, job: Job, sources: Sources) -> dict[str, str]:
        in_words = shell.mentioned(os.fsencode(word) for words in job.commands for word in words)
        key = (job.repro, frozenset(in_words))
        if key not in self._passed:
            self._passed[key] = shell.passed_on(
                os.environ,
                job.repro.pass_env,
                sources.variables | in_words,
                same_machine=self._station.is_local,
            )
        return self._passed[key]
