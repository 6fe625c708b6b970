"""What decides a probe's outcome, and when a stored one answers it."""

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
        self._files: dict[Repro, ReproFiles] = {}
        self._passed: dict[tuple[Repro, frozenset[str]], dict[str, str]] = {}

    def keyed(self, probe: Probe) -> PendingProbe:
        """The probe with all that decides its outcome, apart from its environment."""
        job, repro = probe.job, probe.job.repro
        if repro not in self._files:
            self._files[repro] = ReproFiles(repro, Blobs(self._settings.cache))
        files = self._files[repro]
        needs = self._cluster.needs(job, probe.build.device, probe.alone)
        warm = files.warm if self._settings.launcher == "auto" and not probe.cold else None
        passed = self._passed_on(job, files)
        recipe = recipe_of(probe, passed, needs.machine or "", warm is not None)
        return PendingProbe(probe, files, needs, passed, warm, recipe)

    def known(self, run: PendingProbe) -> Outcome | None:
        """The stored outcome, or a skip if the probe cannot run. None if it has to run."""
        probe = run.probe
        if probe.build.unavailable:
            return run.unrun("skip", probe.build.unavailable)
        env = self._environments.stored_spec(probe.job.repro, probe.build)
        if stored := env and self._stored(run, env):
            return stored
        placement = self._cluster.place(run.needs)
        return run.unrun("skip", placement) if isinstance(placement, str) else None

    def keep(self, run: PendingProbe, outcome: Outcome) -> None:
        job, key = run.probe.job, key_of(run.recipe, run.env) if run.env else ""
        # An overlay can list thousands of files, and the key already stands for them.
        slim = replace(outcome, build=replace(outcome.build, overlay=None))
        attempt = run.probe.attempt
        self._store.add_outcome(key, attempt, self._run_id, job.repro.name, job.cell, slim)

    def _stored(self, run: PendingProbe, env: EnvSpec) -> Outcome | None:
        probe = run.probe
        rows = self._store.outcomes(key_of(run.recipe, env), probe.attempt)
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

    def _passed_on(self, job: Job, files: ReproFiles) -> dict[str, str]:
        in_words = shell_variables.mentioned(
            os.fsencode(word) for words in job.commands for word in words
        )
        key = (job.repro, frozenset(in_words))
        if key not in self._passed:
            self._passed[key] = shell_variables.passed_on(
                os.environ,
                job.repro.pass_env,
                files.variables | in_words,
                same_machine=self._cluster.is_local,
            )
        return self._passed[key]


def recipe_of(probe: Probe, passed: Mapping[str, str], machine: str, warm: bool) -> str:
    """A digest of all that decides an outcome, apart from the environment. Stores hold it."""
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
