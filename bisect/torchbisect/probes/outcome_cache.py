"""Writes each probe's ticket, and looks for its outcome in the store."""

import os
from collections.abc import Mapping
from dataclasses import replace

from torchbisect.model.options import Settings
from torchbisect.model.plans import Job, Probe, Repro
from torchbisect.model.records import Outcome
from torchbisect.probes import shell_variables
from torchbisect.probes.cluster import Cluster
from torchbisect.probes.environments import Environments
from torchbisect.probes.pending import PendingProbe
from torchbisect.probes.repro_files import ReproFiles
from torchbisect.store import Store
from torchbisect_workers.blobs import Blobs
from torchbisect_workers.orders import Needs
from torchbisect_workers.types import EnvSpec, digest_of


class OutcomeCache:
    def __init__(
        self,
        settings: Settings,
        store: Store,
        run_id: str,
        cluster: Cluster,
        environments: Environments,
    ) -> None:
        self._settings, self._store, self._run_id = settings, store, run_id
        self._cluster, self._environments = cluster, environments
        self._sources: dict[Repro, ReproFiles] = {}
        self._passed: dict[tuple[Repro, frozenset[str]], dict[str, str]] = {}

    def needs(self, job: Job, device: str, alone: bool = False) -> Needs:
        machine = self._cluster.machine(device)
        return Needs(job.ranks or 1, device, machine, alone, may_span=job.repro.script is not None)

    def ticket(self, probe: Probe) -> PendingProbe:
        job, repro = probe.job, probe.job.repro
        if repro not in self._sources:
            self._sources[repro] = ReproFiles(repro, Blobs(self._settings.cache))
        sources = self._sources[repro]
        needs = self.needs(job, probe.build.device, probe.alone)
        warm = sources.warm if self._settings.launcher == "auto" and not probe.cold else None
        passed = self._passed_on(job, sources)
        recipe = recipe_of(probe, passed, needs.machine or "", warm is not None)
        return PendingProbe(probe, sources, needs, passed, warm, recipe)

    def known(self, ticket: PendingProbe) -> Outcome | None:
        """An answer that takes no probe."""
        probe = ticket.probe
        if probe.build.unavailable:
            return ticket.unrun("skip", probe.build.unavailable)
        env = self._environments.stored_spec(probe.job.repro, probe.build)
        if stored := env and self._stored(ticket, env):
            return stored
        placement = self._cluster.place(ticket.needs)
        return ticket.unrun("skip", placement) if isinstance(placement, str) else None

    def keep(self, ticket: PendingProbe, outcome: Outcome) -> None:
        job, key = ticket.probe.job, key_of(ticket.recipe, ticket.env) if ticket.env else ""
        # An overlay can list thousands of files, and the key already stands for them.
        slim = replace(outcome, build=replace(outcome.build, overlay=None))
        attempt = ticket.probe.attempt
        self._store.add_outcome(key, attempt, self._run_id, job.repro.name, job.cell, slim)

    def _stored(self, ticket: PendingProbe, env: EnvSpec) -> Outcome | None:
        probe = ticket.probe
        rows = self._store.outcomes(key_of(ticket.recipe, env), probe.attempt)
        # This run's own come first, so that resuming it replays what it saw.
        for run_id, outcome in sorted(rows, key=lambda row: row[0] != self._run_id):
            own = run_id == self._run_id
            if is_reusable(outcome, probe, same_run=own, rerun=self._settings.rerun):
                seen = outcome.build
                commit = probe.build.commit or seen.commit
                build = replace(
                    probe.build, version=seen.version, variant=seen.variant, commit=commit
                )
                return replace(outcome, build=build, cached=not own)
        return None

    def _passed_on(self, job: Job, sources: ReproFiles) -> dict[str, str]:
        in_words = shell_variables.mentioned(
            os.fsencode(word) for words in job.commands for word in words
        )
        key = (job.repro, frozenset(in_words))
        if key not in self._passed:
            self._passed[key] = shell_variables.passed_on(
                os.environ,
                job.repro.pass_env,
                sources.variables | in_words,
                same_machine=self._cluster.is_local,
            )
        return self._passed[key]


def recipe_of(probe: Probe, passed: Mapping[str, str], machine: str, warm: bool) -> str:
    """All that decides an outcome, apart from the environment."""
    job, repro = probe.job, probe.job.repro
    return digest_of(
        repro.inputs.digest,
        repro.script and ascii(os.path.relpath(repro.script, repro.workdir)),
        ascii((sorted(job.cell.items()), sorted(job.env.items()), job.commands)),
        ascii(sorted(shell_variables.without_secrets(passed).items())),
        [(metric.name, metric.regex) for metric in repro.metrics],
        (job.ranks, probe.build.device, machine),
        (warm, probe.cold, probe.alone),
    )


def key_of(recipe: str, env: EnvSpec) -> str:
    return digest_of(recipe, env.key)[:32]


def is_reusable(outcome: Outcome, probe: Probe, *, same_run: bool, rerun: bool) -> bool:
    if outcome.status == "error":
        return False
    if same_run:
        return True
    if rerun or probe.fresh or not probe.job.repro.inputs.declared:
        return False
    if any(signature.kind == "timeout" for signature in outcome.signatures):
        return probe.job.timeout <= outcome.timeout
    return outcome.seconds <= probe.job.timeout
