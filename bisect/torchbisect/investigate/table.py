"""The table of subjects by builds: what each job did on each build of a window."""

from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import Literal

from packaging.version import InvalidVersion, Version

from torchbisect.investigate import messages
from torchbisect.investigate.lab import Lab
from torchbisect.investigate.run_log import ProbeRun
from torchbisect.investigate.targets import FailureTarget
from torchbisect.model.builds import Build, Window
from torchbisect.model.errors import InfraError, OutOfBudgetError
from torchbisect.model.plans import Job, Probe
from torchbisect.model.records import Outcome, Signature, Step

Mark = Literal["pass", "target", "other", "skip", "error"]

PATCH = 0.2  # a patch release's share of changes, beside 1 for a minor release
_LAUNCHES = ((False, False), (True, False), (False, True), (True, True))  # cold, alone


class CarryOverError(InfraError):
    """Something outside the working folder passes from probe to probe, and changes verdicts."""

    def __init__(self, evidence: str, runs: Sequence[ProbeRun]) -> None:
        super().__init__(messages.state_outside(evidence, [run.outcome for run in runs]))


class StaleError(Exception):
    """A new run disagrees with the stored outcomes that steered the search."""


class Table:
    """Submits a search's probes, and holds their outcomes. A build is named by its index."""

    def __init__(self, lab: Lab, window: Window) -> None:
        self.lab, self.window = lab, window
        self.log, self.options, self.say = lab.log, lab.options, lab.say
        self.size = len(window.builds)
        self.labels = [build.label for build in window.builds]
        # A release at which the variant changes is there twice.
        twice = {old for old, new in pairwise(self.labels) if old == new}
        self.names = [b.spec if b.label in twice else b.label for b in window.builds]
        self.on_arrival: Callable[[ProbeRun], None] = lambda _: None
        self._queue, self._progress = lab.queue, lab.context.progress
        self._prepared: dict[int, Build] = {} if window.prepare else dict(enumerate(window.builds))
        self._recalled: set[tuple[Job, int]] = set()
        self._installed: dict[int, bool] = {}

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

    def runs(self, job: Job, index: int) -> list[ProbeRun]:
        """The job's trusted runs on the build."""
        return self.log.trusted(job, self._prepared[index]) if index in self._prepared else []

    def outcomes(self, job: Job, index: int) -> list[Outcome]:
        return [run.outcome for run in self.runs(job, index)]

    def has_verdict(self, job: Job, index: int) -> bool:
        return any(outcome.status in ("pass", "fail") for outcome in self.outcomes(job, index))

    def failures(self, job: Job, index: int) -> list[Signature]:
        """The failures of every run, lowest rank first: which rank fails first may be a race."""
        failed = (outcome for outcome in self.outcomes(job, index) if outcome.status == "fail")
        distinct = {s.id: s for outcome in failed for s in outcome.signatures}
        return sorted(distinct.values(), key=lambda signature: min(signature.ranks, default=0))

    def shows(self, job: Job, index: int, target: FailureTarget) -> bool:
        return any(map(target.find, self.outcomes(job, index)))

    def extent(self, job: Job) -> range:
        """The builds that a search is about: an open window begins at the oldest one tried."""
        tried = (index for index in range(self.size) if self.runs(job, index))
        return range(0 if self.window.old_end_given else next(tried, self.size - 1), self.size)

    def trail(self, job: Job, target: FailureTarget | None) -> tuple[Step, ...]:
        """What each build showed, as a finding lists it."""
        steps = []
        for index in self.extent(job):
            marks = [(mark(target, outcome), outcome) for outcome in self.outcomes(job, index)]
            others = (outcome for seen, outcome in marks if seen not in ("pass", "target"))
            note = next(map(messages.why_no_evidence, others), self.unavailable(index) or "")
            probes = tuple(seen for seen, _ in marks)
            steps.append(Step(self.names[index], self.window.level, probes, note=note))
        return tuple(steps)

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
        return any(self._queue.stored(Probe(job, build, 0, *launch)) for launch in _LAUNCHES)

    def _replay(self, job: Job, build: Build) -> None:
        """Take in all that earlier commands stored, so that resuming repeats nothing."""
        while True:
            wanted = (self.log.next_probe(job, build, cold=c, alone=a) for c, a in _LAUNCHES)
            probe = next(filter(self._is_worth_replaying, dict.fromkeys(wanted)), None)
            if probe is None or not self._submit(probe):
                return
            while probe in self.lab.pending():
                self.collect()

    def _is_worth_replaying(self, probe: Probe) -> bool:
        outcome = self._queue.stored(probe)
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
        if probe.build.unavailable or not self.lab.can_run(job) or not self._submit(probe):
            return None
        self._installed[index] = True
        return probe

    def collect(self) -> None:
        """Wait until at least one pending probe has run, or the time is spent."""
        waiting = self.lab.pending()
        try:
            arrived = self._queue.wait()
        except OutOfBudgetError:
            self.log.out_of_time = True
            for probe in waiting:
                self.cancel(probe)
        else:
            for probe, outcome in arrived:
                if probe in self.log.taken:
                    self.log.add(ProbeRun(probe, outcome))
            for probe, _ in arrived:
                self._check_agreement(probe)
            for run in arrived:
                self.on_arrival(ProbeRun(*run))

    def _check_agreement(self, probe: Probe) -> None:
        """Raise if a build has passed and failed, and there is a likelier cause than flakiness."""
        runs = self.log.every(probe.job, probe.build)
        if not {"pass", "fail"} <= {run.outcome.status for run in runs}:
            return
        if any(run.outcome.steers for run in runs):
            raise StaleError
        if any(run.outcome.read_outside for run in runs):
            for other in self.lab.pending():
                self.cancel(other)
            raise CarryOverError(messages.passed_and_failed(probe.build), runs)

    def finish(self) -> None:
        while self.lab.pending():
            self.collect()

    def cancel(self, probe: Probe) -> None:
        self._queue.cancel(probe)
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

    def repeat(self, job: Job, runs: int, *indices: int) -> None:
        """Have so many runs of the job on each of these builds, as far as the budgets allow."""
        for index in indices:
            for _ in range(runs - len(self.runs(job, index))):
                self.start(job, index)
        self.finish()

    def _submit(self, probe: Probe) -> bool:
        try:
            self._queue.submit(probe)
        except OutOfBudgetError:
            self.log.out_of_time = True
            return False
        self.log.taken.add(probe)
        return True

    def narrowed(self, job: Job, old: int, new: int) -> None:
        """Show that the job's search has only this range left."""
        self._progress.narrowed(job, self.names[old], self.names[new], new - old - 1)

    # Environments

    def is_installed(self, job: Job, index: int) -> bool:
        if index not in self._installed:
            build = self._at_hand(index)
            self._installed[index] = bool(build and self.lab.is_installed(job, build))
        return self._installed[index]

    def prefetch(self, job: Job, indices: Iterable[int]) -> None:
        """Install these ahead, unless one is slow to prepare or the job has run on it."""
        unseen = (self._at_hand(index) for index in indices if not self.runs(job, index))
        builds = [build for build in unseen if build and not self._is_stored(job, build)]
        if builds and not self.out_of_time:
            self.lab.prober.prefetch(job.repro, builds)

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


def mark(target: FailureTarget | None, outcome: Outcome) -> Mark:
    if target and target.find(outcome):
        return "target"
    if target and target.passed(outcome):
        return "pass"
    return "other" if outcome.status == "fail" else outcome.status


def _minor(build: Build) -> tuple[int, ...] | None:
    try:
        return Version(build.label).release[:2] if build.kind == "release" else None
    except InvalidVersion:
        return None
