"""What decides a probe's outcome, and when a stored one answers it."""

import json
import os
from collections.abc import Mapping
from dataclasses import astuple, replace
from typing import Literal

from packaging.utils import canonicalize_name

from torchbisect.git.trees import Checkout
from torchbisect.model.options import Settings
from torchbisect.model.plans import Job, Probe, Repro
from torchbisect.model.records import Outcome
from torchbisect.probes import overlay_archive, shell_variables
from torchbisect.probes.cluster import Cluster
from torchbisect.probes.commands import python_call
from torchbisect.probes.environments import Environments
from torchbisect.probes.probe_queue import PendingProbe
from torchbisect.probes.repro_files import ReproFiles
from torchbisect.store import Store
from torchbisect_workers.blobs import Blobs
from torchbisect_workers.redact import redact_variables, redact_words
from torchbisect_workers.types import EnvSpec, Overlay, digest_of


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
        self.search: Literal["steered", "afresh"] | None = None
        self._files: dict[tuple[Repro, Checkout | None], ReproFiles] = {}
        self._passed: dict[tuple[Repro, frozenset[str]], dict[str, str]] = {}

    def keyed(self, probe: Probe) -> PendingProbe:
        """The probe with all that decides its outcome, apart from its environment."""
        job, repro = probe.job, probe.repro
        checkout = self._environments.checkout(repro, probe.build)
        if (repro, checkout) not in self._files:
            self._files[repro, checkout] = ReproFiles(repro, Blobs(self._settings.cache), checkout)
        files = self._files[repro, checkout]
        needs = self._cluster.needs(job, probe.build.device, probe.alone)
        call = None if repro.script else python_call(job.commands)
        may_fork = self._settings.launcher == "auto" and not probe.cold
        # A command's recorders start from its environment's hook, which a fork does not run.
        warm = may_fork and not (call and job.record) and files.may_start_warm(call)
        if job.candidate:
            warm = may_fork and job.candidate.warm is not None
        passed = self._passed_on(job, files)
        recipe = recipe_of(probe, passed, needs.machine or "", warm)
        if self._package:
            recipe = digest_of(recipe, self._package)
        is_timed = probe.alone and bool(repro.metrics or self._settings.metric)
        return PendingProbe(
            probe, files, needs, passed, warm, recipe, self._package, call, is_timed
        )

    def known(self, run: PendingProbe) -> Outcome | None:
        """The stored outcome, or a skip if the probe cannot run. None if it has to run."""
        probe = run.probe
        if probe.build.unavailable:
            return run.unrun(
                "error" if probe.build.unreachable else "skip", probe.build.unavailable
            )
        env = self._environments.stored_spec(probe.repro, probe.build)
        if stored := env and self._stored(run, env):
            return stored
        placement = self._cluster.place(run.needs)
        return run.unrun("skip", placement) if isinstance(placement, str) else None

    def keep(self, run: PendingProbe, outcome: Outcome) -> None:
        job, key = run.job, key_of(run.recipe, run.env) if run.env else ""
        overlay_archive.keep(outcome, self._settings)
        if run.env:
            self._store.remember("key", self._name_in_run(run, run.env), key)
        self._store.add_outcome(
            key, run.probe.attempt, self._run_id, job.repro.name, job.cell, _slim(outcome)
        )

    def keep_compared(self, outcome: Outcome) -> None:
        self._store.save_compared(self._run_id, _slim(outcome))

    def _stored(self, run: PendingProbe, env: EnvSpec) -> Outcome | None:
        probe, key = run.probe, key_of(run.recipe, env)
        rows = self._store.outcomes(key, probe.attempt)
        if (other := self._store.recall("key", self._name_in_run(run, env))) not in (None, key):
            resumed = self._store.outcomes(str(other), probe.attempt)
            rows += [row for row in resumed if row[0] == self._run_id]
        # This run's own come first, so that resuming it replays what it saw.
        rows.sort(key=lambda row: (row[0] != self._run_id, row[1].timeout != probe.job.timeout))
        for run_id, outcome in rows:
            is_own = run_id == self._run_id
            use = self._use_of(outcome, run, is_own)
            # Some answers are read from the logs, so an outcome without them is not whole.
            if use and answers(outcome, probe) and os.path.isdir(outcome.log):
                seen = outcome.build
                commit = probe.build.commit or seen.commit
                build = replace(
                    run.build.with_lock(outcome.lock),
                    version=seen.version,
                    variant=seen.variant,
                    commit=commit,
                )
                return replace(outcome, build=build, cached=not is_own, steers=use == "steers")
        return None

    def _use_of(
        self, outcome: Outcome, run: PendingProbe, is_own: bool
    ) -> Literal["counts", "steers"] | None:
        # A search compares builds, so it must not mix two kinds of machine.
        if is_own and not (self.search and outcome.machine != (run.needs.machine or "")):
            return "counts"
        if run.probe.fresh or (self._settings.rerun and not is_own):
            return None
        if not is_own and (self._settings.reuse or run.repro.reuse):
            return "counts"
        return "steers" if self.search == "steered" else None

    def _name_in_run(self, run: PendingProbe, env: EnvSpec) -> str:
        """Names the probe within this run, whatever terminal or machine that is resumed from."""
        anywhere = recipe_of(run.probe, {}, "", run.warm)
        return f"{self._run_id} {key_of(anywhere, env)} {run.probe.attempt}"

    def _passed_on(self, job: Job, files: ReproFiles) -> dict[str, str]:
        in_words = shell_variables.mentioned(
            os.fsencode(word) for words in job.commands for word in words
        )
        key = (job.repro, frozenset(in_words))
        if key not in self._passed:
            asked = (os.environ, job.repro.pass_env, files.variables | in_words)
            is_local = self._cluster.is_local
            self._passed[key] = shell_variables.passed_on(*asked, same_machine=is_local)
            earlier = json.loads(self._store.recall("variables", self._run_id) or "{}")
            noted = json.dumps({**shell_variables.for_resuming(*asked), **earlier})
            self._store.remember("variables", self._run_id, noted)
        return self._passed[key]


def _slim(outcome: Outcome) -> Outcome:
    """Without its overlay's files, which can be thousands that the key already stands for."""
    emptied = outcome.build.overlay and Overlay(())
    return replace(outcome, build=replace(outcome.build, overlay=emptied))


def recipe_of(probe: Probe, passed: Mapping[str, str], machine: str, warm: bool) -> str:
    """A digest of all that decides an outcome, apart from the environment. Stores hold it."""
    job, repro = probe.job, probe.repro
    commands = tuple(tuple(redact_words(words)) for words in job.commands)
    is_of_suite = job.junit or job.tests or job.tests_done
    build = repro.beside(probe.build)
    of_project = build.revision and build.revision.tree, build.packages and build.packages.folders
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
        *([ascii(of_project)] if any(of_project) else []),
        *([ascii(astuple(job.candidate))] if job.candidate else []),
    )


def key_of(recipe: str, env: EnvSpec) -> str:
    return digest_of(recipe, env.key)[:32]


def answers(outcome: Outcome, probe: Probe) -> bool:
    """Whether an outcome with the probe's key holds under its time limit too."""
    if outcome.status == "error":
        return False
    if outcome.timeout == probe.job.timeout:
        return True
    if any(signature.kind == "timeout" for signature in outcome.signatures):
        return probe.job.timeout <= outcome.timeout
    return outcome.seconds <= probe.job.timeout
