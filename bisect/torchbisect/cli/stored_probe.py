"""Sets a stored probe up again on this machine, from the command that ran it."""

import getpass
import os
import socket
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from torchbisect import config
from torchbisect.cli import options, output
from torchbisect.cli.session import (
    KEPT_VARIABLES,
    Wiring,
    device_builds,
    hide_secrets,
    new_id,
    plans_for,
)
from torchbisect.config.project_files import ProjectFiles
from torchbisect.lines import recordings
from torchbisect.model.builds import Build
from torchbisect.model.errors import InfraError, UsageError
from torchbisect.model.options import Settings
from torchbisect.model.plans import Job, Plan, Repro
from torchbisect.model.records import Outcome, Result, Run, cell_text
from torchbisect.probes import overlay_archive
from torchbisect.probes.locks import lock_digest
from torchbisect.reports.scrubbing import Scrubber
from torchbisect.request import Request
from torchbisect.store import Store
from torchbisect_workers import revisions
from torchbisect_workers import variables as rules
from torchbisect_workers.envs import Cache, Environment
from torchbisect_workers.folders import Folders, View
from torchbisect_workers.machine import require_linux, this_node
from torchbisect_workers.redact import (
    MASK,
    PLACEHOLDER,
    redact_variables,
    remember,
    secrets_of,
    without_credentials,
)


@dataclass(frozen=True)
class StoredProbe:
    job: Job
    outcome: Outcome
    settings: Settings
    wiring: Wiring

    @property
    def repro(self) -> Repro:
        return self.job.repro

    @property
    def build(self) -> Build:
        return self.outcome.build

    def packages(self) -> dict[str, str]:
        """The version of each package that the probe had."""
        return self.wiring.prober.packages(self.outcome)

    def file(self, path: Path) -> bytes | None:
        """One of the repro's files, as the probe had it."""
        checkout = self.wiring.prober.environments.checkout(self.repro, self.build)
        tree = self.build.revision.tree if self.build.revision else ""
        return ProjectFiles(self.repro, checkout, tree).read(path)

    @property
    def has_changed(self) -> bool:
        return self.outcome.inputs not in ("", self.repro.inputs.digest)

    def scrubber(self) -> Scrubber:
        """Takes out of a text what a stranger should not learn of the repro or this machine."""
        repro, outcome = self.repro, self.outcome
        names = [socket.gethostname(), outcome.node.partition(":")[0]]
        with suppress(KeyError, OSError):
            names.append(getpass.getuser())
        passed = {name: os.environ.get(name, "") for name in repro.pass_env}
        commands = [*repro.setup, *self.job.commands]
        secrets = secrets_of({**passed, **self.job.env}, commands, repro.pass_env)
        folders = [repro.workdir]
        if repro.script:
            folders.append(repro.script.parent)
        if origin := repro.origin:
            folders.append(origin.path.parent)
        return Scrubber(folders, [*names, Path.home().name], secrets)

    @contextmanager
    def environment(self) -> Iterator[Environment]:
        """The probe's, made again if need be, and kept from eviction until the block ends."""
        outcome, prober = self.outcome, self.wiring.prober
        build = overlay_archive.build_of(outcome, self.settings)
        node = this_node(self.settings.cache)
        if build.device != "cpu" and (node.device != build.device or not node.accelerators):
            raise InfraError(
                f"that probe ran on {outcome.machine or build.device}, and this machine has no such"
                " device. Run this on one that has, with the same TORCHBISECT_HOME."
            )
        if outcome.machine and outcome.machine != node.machine(build.device):
            output.remark(f"It ran on another kind of machine: {outcome.machine}.")
        with prober.environments.environment(self.repro, build) as environment:
            spec = prober.environments.spec(self.repro, build)
            self.wiring.progress.close()
            if outcome.lock and lock_digest(spec) != outcome.lock:
                output.remark("Its packages have been resolved again since it ran.")
            if recordings.of_compiler(outcome.log) is not None:
                output.remark("It ran with its compiler changed, and this has it as it is.")
            yield environment

    @contextmanager
    def folders(self, written: Path) -> Iterator[View]:
        """Its revision's files, if it ran one. What is written among those ends in `written`."""
        environments, workdir = self.wiring.prober.environments, self.repro.workdir
        if not (revision := environments.revision_files(self.repro, self.build)):
            yield View(Folders((), (), ()), written)
            return
        settings, spec = self.settings, environments.spec(self.repro, self.build)
        built = Cache(settings.cache, settings.cache_size).setup_outputs(spec, workdir)
        with revisions.entered(
            revision, workdir, settings.cache, os.environ, built, written
        ) as view:
            yield view

    def variables(self, env: Environment) -> dict[str, str]:
        """A probe's, apart from those that name its own folders."""
        device, passed = self.build.device, self.repro.pass_env
        variables = {
            **rules.loopback_variables(),
            **rules.base_variables(os.environ, env.bin.parent, env.bin, env.scratch),
            **(rules.device_variables(device, ()) if device == "cpu" else {}),
            **{name: os.environ[name] for name in passed if name in os.environ},
            "BISECT_DEVICE": device,
            "PWD": str(self.repro.workdir),
        }
        return variables | rules.own_libraries(variables, env.site_packages)


@contextmanager
def revisit(run: Run, result: Result, *, with_secrets: bool = True) -> Iterator[StoredProbe]:
    """The probe with its job, which the run's request plans again. Nothing is run or stored."""
    require_linux()
    # Here, whichever cluster it ran on. With None, TORCHBISECT_RAY_ADDRESS would count.
    request = replace(go_back_to(run, with_secrets=with_secrets), ray_address="")
    search, settings = options.search_options(request), options.settings(request)
    loaded = config.load(request.config)
    plans = plans_for(request, loaded)
    hide_secrets(plans)
    job = job_of(run, result, plans)
    builds = device_builds(request, loaded)
    with closing(Wiring(settings, search, Store(settings.home), new_id(), builds)) as wiring:
        yield StoredProbe(job, result.outcome, settings, wiring)


def job_of(run: Run, result: Result, plans: Sequence[Plan]) -> Job:
    wanted = (result.repro, redact_variables(result.cell))
    for job in (job for plan in plans for job in plan.jobs):
        for each in filter(None, (job, job.baseline)):
            if (each.repro.name, redact_variables(each.cell)) == wanted:
                return each
    for plan in (plan for plan in plans if plan.repro.name == result.repro):
        axes = plan.repro.axes  # a search may have tried a cell that the sample left out
        is_valid = all(result.cell.get(axis) in axes[axis] for axis in axes)
        if is_valid and (unplanned := plan.job_in({axis: result.cell[axis] for axis in axes})):
            return unplanned
    cell = f"{result.repro} {cell_text(result.cell)}".strip()
    raise UsageError(f"the config no longer has {cell}, which run {run.id} ran.")


def go_back_to(run: Run, *, with_secrets: bool = True) -> Request:
    """Take on the run's folder and variables, and return its request.

    Its secrets were not stored, so they are asked for again, or else are left masked.
    """
    settings = options.settings()
    if with_secrets and any(MASK in word for word in run.argv):
        raise UsageError(
            f"run {run.id} had a secret in its command, whose name was not stored."
            " Type the command again."
        )
    if with_secrets:
        _ask_for_secrets(run)

    def filled(text: str) -> str:
        return PLACEHOLDER.sub(lambda found: os.environ.get(found[1], MASK), text)

    try:
        os.chdir(run.cwd)
    except OSError as error:
        raise UsageError(f"run {run.id} started in {run.cwd}: {error.strerror}.") from None
    os.environ.update(TORCHBISECT_HOME=str(settings.home), TORCHBISECT_CACHE=str(settings.cache))
    for name in KEPT_VARIABLES:
        value = filled(run.variables.get(name, ""))
        if without_credentials(os.environ.get(name, "")) != value:
            os.environ[name] = value
    # The run has already resolved afresh; again, that could change its locks.
    return replace(Request.from_argv([filled(word) for word in run.argv]), relock=False)


def _ask_for_secrets(run: Run) -> None:
    """Set each variable that the run has a placeholder for."""
    names = dict.fromkeys(PLACEHOLDER.findall(" ".join([*run.argv, *run.variables.values()])))
    for name in names:
        if name not in os.environ and sys.stdin and sys.stdin.isatty():
            with suppress(EOFError):
                os.environ[name] = getpass.getpass(f"Run {run.id} needs {name}: ")
    if missing := [name for name in names if name not in os.environ]:
        raise UsageError(
            f"run {run.id} needs {' and '.join(missing)}, and such values are never stored."
            f" Set {'them' if missing[1:] else 'it'} in the environment, and try again."
        )
    for name in PLACEHOLDER.findall(" ".join(run.argv)):
        remember(os.environ[name], name)
