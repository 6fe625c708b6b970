"""A window's builds and what each job did on them. It alone submits a search's probes."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from itertools import pairwise, product
from pathlib import Path

from packaging.version import InvalidVersion, Version

from torchbisect.investigate.context import Context
from torchbisect.investigate.run_log import RunLog, Trial, outside_advice
from torchbisect.model.builds import Build, Window
from torchbisect.model.errors import InfraError, OutOfBudgetError
from torchbisect.model.plans import Job, Probe
from torchbisect.model.records import Outcome, PackageChanges, package_changes

PATCH = 0.2  # a patch release's share of changes, beside 1 for a minor release
IMPORT_SECONDS = 120
_LAUNCHES = ((False, False), (True, False), (False, True), (True, True))  # cold, alone


class CarryOverError(InfraError):
    """Something outside the working folder passes from probe to probe, and changes verdicts."""

    def __init__(self, evidence: str, runs: Sequence[Trial]) -> None:
        super().__init__(f"{evidence}. {outside_advice([trial.outcome for trial in runs])}")


class StaleError(Exception):
    """A new run disagrees with the stored outcomes that steered the search."""


class OutOfProbesError(Exception):
    """`--max-probes` is spent before an experiment has its answer."""


class OutOfTurnError(Exception):
    """A step's own share of the time is spent."""


class Trials:
    """Submits a search's probes and counts its budget. A build is named by its index."""

    def __init__(self, context: Context, window: Window, log: RunLog | None = None) -> None:
        self.context, self.window, self.log = context, window, log or RunLog()
        self.size = len(window.builds)
        self.labels = [build.label for build in window.builds]
        # A release at which the variant changes is there twice.
        twice = {old for old, new in pairwise(self.labels) if old == new}
        self.names = [b.spec if b.label in twice else b.label for b in window.builds]
        self.on_arrival: Callable[[Trial], None] = lambda _: None
        self._prober = context.prober
        self._prepared: dict[int, Build] = {} if window.prepare else dict(enumerate(window.builds))
        self._recalled: set[tuple[Job, int]] = set()
        self._installed: dict[int, bool] = {}

    def over(self, window: Window) -> "Trials":
        """The same investigation on other builds. What has run, and the time left, are shared."""
        return Trials(self.context, window, self.log)

    def anew(self, build: Build) -> "Trials":
        """The same on one build, on which only further runs count."""
        return Trials(self.context, Window((build,)), self.log.without_runs())

    # What is known

    @property
    def out_of_time(self) -> bool:
        return self.log.out_of_time

    def build(self, index: int) -> Build:
        """The build, prepared on first use because that may mean compiling it."""
        if index not in self._prepared and self.window.prepare:
            listed = self.window.builds[index]
            self._prepared[index] = listed if listed.unavailable else self.window.prepare(listed)
        return self._prepared[index]

    def after(self, index: int, last: int) -> tuple[Build, ...]:
        """The builds after one and up to another, as far prepared as they are."""
        return tuple(map(self._as_known, range(index + 1, last + 1)))

    def _as_known(self, index: int) -> Build:
        return self._prepared.get(index, self.window.builds[index])

    def unavailable(self, index: int) -> str | None:
        """Why the build cannot be tested, as far as is known without preparing it."""
        return self._as_known(index).unavailable

    def is_unreachable(self, index: int) -> bool:
        return self._as_known(index).unreachable

    def runs(self, job: Job, index: int) -> list[Trial]:
        """The job's trusted runs on the build."""
        return self.log.trusted(job, self._prepared[index]) if index in self._prepared else []

    def outcomes(self, job: Job, index: int) -> list[Outcome]:
        return [trial.outcome for trial in self.runs(job, index)]

    def has_verdict(self, job: Job, index: int) -> bool:
        return any(outcome.status in ("pass", "fail") for outcome in self.outcomes(job, index))

    def probes_left(self, job: Job) -> int:
        """What `--max-probes` still allows the job's cell, the running ones included."""
        return self.context.options.max_probes - self.log.spent(job) - self.log.held_back

    def can_run(self, job: Job) -> bool:
        running = sum(probe.job is job for probe in self.pending())
        return not self.out_of_time and running < self.probes_left(job)

    def require_room(self, job: Job) -> None:
        """Raise if a budget allows the job no more probes."""
        if self.out_of_time:
            raise OutOfBudgetError
        if not self.can_run(job):
            raise OutOfProbesError

    def gaps(self, indices: Sequence[int]) -> tuple[float, ...]:
        """How likely a change is between each two neighbours."""
        minors = [_minor(self.window.builds[index]) for index in indices]
        return tuple(PATCH if a is not None and a == b else 1.0 for a, b in pairwise(minors))

    # Stored outcomes

    def open(self, job: Job, *indices: int) -> bool:
        """Whether anything was learned by preparing the builds and reading what is stored."""

        def known() -> list[object]:
            return [(len(self.runs(job, index)), self.unavailable(index)) for index in indices]

        before = known()
        for index in indices:
            if not self.build(index).unavailable and (job, index) not in self._recalled:
                self._recalled.add((job, index))
                self._replay(job, self.build(index))
        return known() != before

    def recall(self, job: Job, indices: Iterable[int]) -> None:
        """Open the builds that have stored outcomes, which are free evidence wherever they lie."""
        for index in indices:
            build = self._at_hand(index)
            if (job, index) not in self._recalled and build and self._is_stored(job, build):
                self.open(job, index)

    def _is_stored(self, job: Job, build: Build) -> bool:
        return any(self._prober.stored(Probe(job, build, 0, *launch)) for launch in _LAUNCHES)

    def _replay(self, job: Job, build: Build) -> None:
        """Take in all that earlier commands stored, so that resuming repeats nothing."""
        while True:
            wanted = (self.log.next_probe(job, build, cold=c, alone=a) for c, a in _LAUNCHES)
            probe = next(filter(self._is_worth_replaying, dict.fromkeys(wanted)), None)
            if probe is None or not self._submit(probe):
                return
            while probe in self.pending():
                self.collect()

    def _is_worth_replaying(self, probe: Probe) -> bool:
        outcome = self._prober.stored(probe)
        if outcome is None or outcome.status == "error":
            return False
        # A cell that fits no node is a skip for every attempt, and one of those is enough.
        return outcome.status != "skip" or not self.log.every(probe.job, probe.build)

    # New runs

    def start(
        self, job: Job, index: int, *, cold: bool = False, alone: bool = False
    ) -> Probe | None:
        """The probe that was submitted. None if the build is unavailable or a budget is spent."""
        probe = self.log.next_probe(job, self.build(index), cold=cold, alone=alone)
        if probe.build.unavailable or not self.can_run(job) or not self._submit(probe):
            return None
        self._installed[index] = True
        return probe

    def pending(self) -> list[Probe]:
        return [probe for probe in self._prober.pending() if probe in self.log.taken]

    def collect(self) -> None:
        """Wait until at least one pending probe has run, or the time is spent."""
        waiting = self.pending()
        try:
            arrived = self._prober.wait()
        except OutOfBudgetError:
            self.log.out_of_time = True
            for probe in waiting:
                self.cancel(probe)
        else:
            for probe, outcome in arrived:
                if probe in self.log.taken:
                    self.log.add(Trial(probe, outcome))
            for probe, _ in arrived:
                self._check_agreement(probe)
            for trial in arrived:
                self.on_arrival(Trial(*trial))

    def _check_agreement(self, probe: Probe) -> None:
        """Raise if a build has passed and failed, and there is a likelier cause than flakiness."""
        runs = self.log.every(probe.job, probe.build)
        if not {"pass", "fail"} <= {trial.outcome.status for trial in runs}:
            return
        if any(trial.outcome.steers for trial in runs):
            raise StaleError
        if any(trial.outcome.read_outside for trial in runs):
            for other in self.pending():
                self.cancel(other)
            raise CarryOverError(f"{probe.build.name} has both passed and failed", runs)

    def finish(self) -> None:
        while self.pending():
            self.collect()

    def cancel(self, probe: Probe) -> None:
        self._prober.cancel(probe)
        self.log.taken.remove(probe)

    def ensure(self, wanted: Iterable[tuple[Job, int, bool]]) -> None:
        """Have at least one run of each job on its build. The flag launches a new one cold."""
        pairs = {(job, index): cold for job, index, cold in wanted}
        for job, index in pairs:
            self.open(job, index)
        for (job, index), cold in pairs.items():
            if not self.runs(job, index):
                self.start(job, index, cold=cold)
        self.finish()

    def survey(self, jobs: Sequence[Job], *indices: int) -> None:
        """Have at least one run of every job on every one of these builds."""
        self.ensure((job, index, False) for index in indices for job in jobs)

    def _submit(self, probe: Probe) -> bool:
        try:
            self._prober.submit(probe)
        except OutOfBudgetError:
            self.log.out_of_time = True
            return False
        self.log.taken.add(probe)
        return True

    # Workers and environments

    def width(self, job: Job) -> int:
        """How many probes of the job can run at once."""
        return self._prober.width(job)

    def is_installed(self, job: Job, index: int) -> bool:
        if index not in self._installed:
            build = self._at_hand(index)
            self._installed[index] = bool(build and self._prober.is_installed(job.repro, build))
        return self._installed[index]

    def prefetch(self, job: Job, indices: Iterable[int]) -> None:
        """Install these ahead, unless one is slow to prepare or the job has run on it."""
        unseen = (self._at_hand(index) for index in indices if not self.runs(job, index))
        builds = [build for build in unseen if build and not self._is_stored(job, build)]
        if builds and not self.out_of_time:
            self._prober.prefetch(job.repro, builds)

    def _at_hand(self, index: int) -> Build | None:
        """The build, if something to install is known without preparing it."""
        build = self._prepared.get(index)
        if build is None:
            listed = self.window.builds[index]
            published = self.window.level in ("release", "nightly") and listed.kind != "commit"
            ready = (published and (listed.wheel or listed.interpreter)) or self.window.is_ready(
                listed
            )
            build = listed if ready else None
        return None if build is None or build.unavailable else build

    # Any build, in the window or not

    def first_outcome(self, job: Job, build: Build) -> Outcome | None:
        """The outcome of a first attempt, cold if there is one. It runs nothing."""
        launches = product((True, False), (False, True))
        probes = (Probe(job, build, cold=cold, alone=alone) for cold, alone in launches)
        return next(filter(None, map(self._prober.stored, probes)), None)

    def packages(self, outcome: Outcome | None) -> dict[str, str]:
        return self._prober.packages(outcome) if outcome else {}

    def package_changes(self, old: Outcome | None, new: Outcome | None) -> PackageChanges:
        """What differs between the environments of two outcomes, apart from torch."""
        moved = package_changes(self.packages(old), self.packages(new))
        return {name: change for name, change in moved.items() if name != "torch"}

    def has_environment(self, job: Job, build: Build) -> bool:
        return self._prober.is_installed(job.repro, build)

    def site_packages(self, job: Job, build: Build) -> AbstractContextManager[Path]:
        return self._prober.site_packages(job.repro, build)

    def aside(
        self, payer: Job, wanted: Sequence[tuple[Job, Build]], attempt: int = 0
    ) -> list[Outcome]:
        """The outcomes of runs that are no evidence about the payer, and count against its cell."""
        self.require_room(payer)
        cold = payer in self.log.cold_only
        probes = [Probe(job, build, attempt, cold) for job, build in wanted]
        outcomes = self._prober.run(probes)
        for trial in map(Trial, probes, outcomes):
            self.log.charge(payer, trial)
        return outcomes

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
        was_out = self.log.out_of_time
        try:
            with self._prober.within(seconds):
                yield
        except OutOfBudgetError:
            if was_out or self._prober.is_late():
                raise
            self.log.out_of_time = False
            raise OutOfTurnError from None

    def imports_torch(self, job: Job, build: Build) -> bool:
        """Whether `import torch` works in the job's environment. This is no run of the job."""
        repro = replace(job.repro, script=None, metrics=(), parity=None)
        command = ("python", "-c", "import torch")
        check = Job(repro, {}, max(job.timeout, IMPORT_SECONDS), commands=(command,), env=job.env)
        if (job, build) not in self.log.imports:
            self.require_room(job)
            probe = Probe(check, build, cold=True)
            [outcome] = self._prober.run([probe])
            self.log.charge(job, Trial(probe, outcome))
            self.log.imports[job, build] = outcome.status == "pass"
        return self.log.imports[job, build]


def _minor(build: Build) -> tuple[int, ...] | None:
    try:
        return Version(build.label).release[:2] if build.kind == "release" else None
    except InvalidVersion:
        return None
