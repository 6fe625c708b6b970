"""What decides a probe's outcome, and when a stored one answers it."""

import os
from collections.abc import Mapping
from dataclasses import replace

from packaging.utils import canonicalize_name

from torchbisect.model.options import Settings
from torchbisect.model.plans import Job, Probe, Repro
from torchbisect.model.records import Outcome
from torchbisect.probes import overlay_notes, shell_variables
from torchbisect.probes.cluster import Cluster
from torchbisect.probes.command_forms import python_call
from torchbisect.probes.environments import Environments
from torchbisect.probes.pending import PendingProbe
from torchbisect.probes.repro_files import ReproFiles
from torchbisect.store import Store
from torchbisect_workers.blobs import Blobs
from torchbisect_workers.inputs import Surroundings
from torchbisect_workers.redact import redact_variables, redact_words
from torchbisect_workers.types import EnvSpec, Observed, Overlay, digest_of


class OutcomeCache:
    def __init__(
        self,
        settings: Settings,
        store: Store,
        run_id: str,
        cluster: Cluster,
        environments: Environments,
        package: str | None,
    ) -> None:
        self._settings, self._store, self._run_id = settings, store, run_id
        self._cluster, self._environments = cluster, environments
        self._package = package and canonicalize_name(package)
        self._unchanged: dict[tuple[Repro, str], bool] = {}  # by the digest of what was observed
        self._files: dict[Repro, ReproFiles] = {}
        self._passed: dict[tuple[Repro, frozenset[str]], dict[str, str]] = {}

    def keyed(self, probe: Probe) -> PendingProbe:
        """The probe with all that decides its outcome, apart from its environment."""
        job, repro = probe.job, probe.job.repro
        if repro not in self._files:
            self._files[repro] = ReproFiles(repro, Blobs(self._settings.cache))
        files = self._files[repro]
        needs = self._cluster.needs(job, probe.build.device, probe.alone)
        call = None if repro.script else python_call(job.commands)
        may_fork = self._settings.launcher == "auto" and not probe.cold
        # A command's recorders start from its environment's hook, which a fork does not run.
        warm = may_fork and not (call and job.record) and files.may_start_warm(call)
        passed = self._passed_on(job, files)
        recipe = recipe_of(probe, passed, needs.machine or "", warm)
        if self._package:
            recipe = digest_of(recipe, self._package)
        return PendingProbe(probe, files, needs, passed, warm, recipe, self._package, call)

    def known(self, run: PendingProbe) -> Outcome | None:
        """The stored outcome, or a skip if the probe cannot run. None if it has to run."""
        probe = run.probe
        if probe.build.unavailable:
            return run.unrun(
                "error" if probe.build.unreachable else "skip", probe.build.unavailable
            )
        env = self._environments.stored_spec(probe.job.repro, probe.build)
        if stored := env and self._stored(run, env):
            return stored
        placement = self._cluster.place(run.needs)
        return run.unrun("skip", placement) if isinstance(placement, str) else None

    def keep(
        self, run: PendingProbe, outcome: Outcome, observed: Observed | None = None
    ) -> Outcome:
        """Store the outcome, and return it as it is stored."""
        outcome = replace(outcome, observed=self._store.save_observed(observed) if observed else "")
        job, key = run.probe.job, key_of(run.recipe, run.env) if run.env else ""
        attempt = run.probe.attempt
        overlay_notes.keep(outcome, self._settings)
        self._store.add_outcome(
            key, attempt, self._run_id, job.repro.name, job.cell, _slim(outcome)
        )
        return outcome

    def keep_compared(self, outcome: Outcome) -> None:
        self._store.save_compared(self._run_id, _slim(outcome))

    def _stored(self, run: PendingProbe, env: EnvSpec) -> Outcome | None:
        probe = run.probe
        rows = self._store.outcomes(key_of(run.recipe, env), probe.attempt)
        # This run's own come first, so that resuming it replays what it saw.
        limit = probe.job.timeout
        rows.sort(key=lambda row: (row[0] != self._run_id, row[1].timeout != limit))
        for run_id, outcome in rows:
            own = run_id == self._run_id
            reusable = is_reusable(outcome, probe, same_run=own, rerun=self._settings.rerun)
            if reusable and (not outcome.observed or self._is_unchanged(probe.job.repro, outcome)):
                seen = outcome.build
                commit = probe.build.commit or seen.commit
                build = replace(
                    probe.build, version=seen.version, variant=seen.variant, commit=commit
                )
                return replace(outcome, build=build, cached=not own)
        return None

    def _is_unchanged(self, repro: Repro, outcome: Outcome) -> bool:
        """Whether all that the probe was seen to depend on is still as it was."""
        key = repro, outcome.observed
        if key not in self._unchanged:
            observed = self._store.observed(outcome.observed)
            self._unchanged[key] = (
                observed is not None
                and any(
                    node.memory_limit == observed.memory_limit for node in self._cluster.nodes()
                )
                and Surroundings(repro.workdir, os.environ).holds(observed)
            )
        return self._unchanged[key]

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


def _slim(outcome: Outcome) -> Outcome:
    """Without its overlay's files, which can be thousands that the key already stands for."""
    emptied = outcome.build.overlay and Overlay(())
    return replace(outcome, build=replace(outcome.build, overlay=emptied))


def recipe_of(probe: Probe, passed: Mapping[str, str], machine: str, warm: bool) -> str:
    """A digest of all that decides an outcome, apart from the environment. Stores hold it."""
    job, repro = probe.job, probe.job.repro
    commands = tuple(tuple(redact_words(words)) for words in job.commands)
    is_of_suite = job.junit or job.tests or job.tests_done
    return digest_of(
        repro.inputs.digest,
        repro.script and ascii(os.path.relpath(repro.script, repro.workdir)),
        ascii((sorted(job.cell.items()), sorted(redact_variables(job.env).items()), commands)),
        ascii(sorted(shell_variables.without_secrets(passed).items())),
        [(metric.name, metric.regex) for metric in repro.metrics],
        (job.ranks, probe.build.device, machine),
        (warm, probe.cold, probe.alone),
        *filter(None, [job.record]),
        *([ascii((job.junit, job.tests, job.tests_done))] if is_of_suite else []),
    )


def key_of(recipe: str, env: EnvSpec) -> str:
    return digest_of(recipe, env.key)[:32]


def is_reusable(outcome: Outcome, probe: Probe, *, same_run: bool, rerun: bool) -> bool:
    """Whether it may answer the probe, provided that what it was seen to depend on is unchanged."""
    if outcome.status == "error":
        return False
    known = probe.job.repro.inputs.declared and outcome.observed
    if not same_run and (rerun or probe.fresh or not known):
        return False
    if outcome.timeout == probe.job.timeout:
        return True
    if any(signature.kind == "timeout" for signature in outcome.signatures):
        return probe.job.timeout <= outcome.timeout
    return outcome.seconds <= probe.job.timeout
