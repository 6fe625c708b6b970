"""What an experiment is, and the lab that makes and runs it within the command's budgets."""

import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import NamedTuple, Protocol

from packaging.utils import canonicalize_name

from torchbisect.investigate import messages
from torchbisect.investigate.context import Context
from torchbisect.investigate.run_log import ProbeRun, RunLog
from torchbisect.investigate.suite_queue import SuiteQueue
from torchbisect.model.builds import Build
from torchbisect.model.errors import OutOfBudgetError
from torchbisect.model.plans import Job, Probe
from torchbisect.model.records import Outcome, PackageChanges, Stop, package_changes

IMPORT_SECONDS = 120


class OutOfProbesError(Exception):
    """`--max-probes` is spent before an experiment has its answer."""


class OutOfTurnError(Exception):
    """A step's own share of the time is spent."""


class Setup(NamedTuple):
    """All that decides what a run does."""

    job: Job  # the repro, with its cell, variables and commands
    build: Build  # the environment: torch, files laid over it, and pinned packages


class Edit(Protocol):
    """One change to a setup. It must be hashable, as a frozen dataclass is."""

    def apply(self, setup: Setup, lab: "Lab") -> Setup: ...


@dataclass(frozen=True)
class Trial:
    """One experiment: a build, and the edits that are made in turn to it or to the job."""

    base: Build
    edits: tuple[Edit, ...] = ()
    label: str = ""  # for progress and logs; the base's by default
    as_is: bool = False  # what a search has set aside stays in it


class Lab:
    """Runs the probes of one investigation, and counts them against its budgets."""

    def __init__(
        self, context: Context, log: RunLog | None = None, queue: SuiteQueue | None = None
    ) -> None:
        self.context, self.options, self.catalog = context, context.options, context.catalog
        self.cache, self.say = context.settings.cache, context.progress.say
        self.log, self.queue = log or RunLog(), queue or SuiteQueue(context.prober)
        self.prober, self.settings = context.prober, context.settings

    # Trials

    def realise(self, job: Job, trial: Trial) -> Setup:
        """What to run for the trial. If its edits change nothing, that is its base."""
        setup = base = Setup(job, trial.base)
        for edit in trial.edits:
            made = edit.apply(setup, self)
            if made.job is not setup.job:
                edited = self.log.edited_jobs.setdefault((setup.job, edit), made.job)
                made = made._replace(job=self.log.alike(setup.job, edited))
            setup = made
        if setup == base:
            return base
        build = replace(setup.build, label=trial.label or setup.build.label)
        if build.interpreter and build.overlay:
            build = replace(build, unavailable=messages.NO_OVERLAY_ON_INTERPRETER)
        return setup._replace(build=build)

    def run(self, probes: Sequence[Probe], payer: Job | None = None) -> list[Outcome]:
        """The outcomes of runs that belong in no table. They count against the payer's cell."""
        if payer:
            self.require_room(payer)
        outcomes = self.queue.run(probes)
        if payer:
            for run in map(ProbeRun, probes, outcomes):
                self.log.charge(payer, run)
        return outcomes

    def imports_torch(self, job: Job, build: Build) -> bool:
        """Whether `import torch` works in the job's environment."""
        if (job, build) not in self.log.imports:
            repro = replace(job.repro, script=None, metrics=(), parity=())
            limit, command = max(job.timeout, IMPORT_SECONDS), ("python", "-c", "import torch")
            check = Job(repro, {}, limit, commands=(command,), env=job.env)
            [outcome] = self.run([Probe(check, build, cold=True)], job)
            self.log.imports[job, build] = outcome.status == "pass"
        return self.log.imports[job, build]

    # What is known without running anything

    def first_outcome(self, job: Job, build: Build) -> Outcome | None:
        """The outcome of a first attempt, cold if there is one."""
        launches = product((True, False), (False, True))
        probes = (Probe(job, build, cold=cold, alone=alone) for cold, alone in launches)
        return next(filter(None, map(self.queue.stored, probes)), None)

    def packages(self, outcome: Outcome | None) -> dict[str, str]:
        return self.prober.packages(outcome) if outcome else {}

    def package_changes(self, old: Outcome | None, new: Outcome | None) -> PackageChanges:
        """What differs between the environments of two outcomes, apart from what is searched."""
        searched = ("torch", canonicalize_name(self.options.package or ""))
        moved = package_changes(self.packages(old), self.packages(new))
        return {name: change for name, change in moved.items() if name not in searched}

    def is_installed(self, job: Job, build: Build) -> bool:
        return self.prober.is_installed(job.repro, build)

    def site_packages(self, job: Job, build: Build) -> AbstractContextManager[Path]:
        return self.prober.site_packages(job.repro, build)

    def width(self, job: Job) -> int:
        """How many probes of the job can run at once."""
        return self.prober.width(job)

    # Budgets

    def pending(self) -> list[Probe]:
        return [probe for probe in self.queue.pending() if probe in self.log.taken]

    def probes_left(self, job: Job) -> int:
        """What `--max-probes` still allows the job's cell, the running ones included."""
        return self.options.max_probes - self.log.spent(job) - self.log.held_back

    def can_run(self, job: Job) -> bool:
        running = sum(probe.job is job for probe in self.pending())
        return not self.log.out_of_time and running < self.probes_left(job)

    def require_room(self, job: Job) -> None:
        """Raise if a budget allows the job no more probes."""
        if not self.can_run(job):
            raise self.exhausted()

    def exhausted(self) -> Exception:
        """The error of the budget that kept a search from settling."""
        return OutOfBudgetError() if self.log.out_of_time else OutOfProbesError()

    def spent(self) -> Stop:
        """The same, as a stop."""
        if self.log.out_of_time:
            return messages.OUT_OF_TIME
        return messages.out_of_probes(self.options.max_probes)

    @contextmanager
    def holding_back(self, probes: int) -> Iterator[None]:
        """Keep so many of `--max-probes` for what follows the block."""
        self.log.held_back += probes
        try:
            yield
        finally:
            self.log.held_back -= probes

    @contextmanager
    def within(self, seconds: float) -> Iterator[None]:
        """Raise OutOfTurnError if the block's probes take longer, and leave `--budget` as it is."""
        log = self.log
        was_out, outer = log.out_of_time, log.turn_ends
        log.turn_ends = min(outer, time.monotonic() + seconds)
        try:
            with self.prober.within(seconds):
                yield
        except OutOfBudgetError:
            if was_out or self.prober.is_late():
                raise
            raise OutOfTurnError from None
        finally:
            log.turn_ends = outer
            log.out_of_time = was_out or (log.out_of_time and self.prober.is_late())
