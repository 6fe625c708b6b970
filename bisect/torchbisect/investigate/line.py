"""A window's builds, with what each job did on them."""

from collections.abc import Iterable, Sequence
from itertools import pairwise

from packaging.version import InvalidVersion, Version

from torchbisect.investigate.ledger import Ledger, Trial
from torchbisect.model.builds import Build, Window
from torchbisect.model.plans import Job, Probe
from torchbisect.model.records import Outcome

PATCH = 0.2  # a patch release's share of changes, beside 1 for a minor release


class Line:
    def __init__(self, ledger: Ledger, window: Window) -> None:
        self.ledger = ledger
        self.context = ledger.context
        self.window = window
        self.size = len(window.builds)
        self.labels = [build.label for build in window.builds]
        self._ready: dict[int, Build] = {} if window.prepare else dict(enumerate(window.builds))
        self._recalled: set[tuple[Job, int]] = set()
        self._installed: dict[int, bool] = {}

    def build(self, index: int) -> Build:
        """Prepared only now, because that may mean compiling it."""
        if index not in self._ready and self.window.prepare:
            listed = self.window.builds[index]
            self._ready[index] = listed if listed.unavailable else self.window.prepare(listed)
        return self._ready[index]

    def unavailable(self, index: int) -> str | None:
        return self._ready.get(index, self.window.builds[index]).unavailable

    def trials(self, job: Job, index: int) -> list[Trial]:
        return self.ledger.trusted(job, self._ready[index]) if index in self._ready else []

    def outcomes(self, job: Job, index: int) -> list[Outcome]:
        return [trial.outcome for trial in self.trials(job, index)]

    def has_verdict(self, job: Job, index: int) -> bool:
        return any(outcome.status in ("pass", "fail") for outcome in self.outcomes(job, index))

    def open(self, job: Job, *indices: int) -> bool:
        """Prepare the builds and read what is stored. True if that changed what is known."""

        def known() -> list[object]:
            return [(len(self.trials(job, index)), self.unavailable(index)) for index in indices]

        before = known()
        for index in indices:
            if not self.build(index).unavailable and (job, index) not in self._recalled:
                self._recalled.add((job, index))
                self.ledger.recall(job, self.build(index))
        return known() != before

    def recall(self, job: Job, indices: Iterable[int]) -> None:
        """Stored outcomes are free evidence, wherever they lie."""
        for index in indices:
            build = self._tangible(index)
            unread = (job, index) not in self._recalled
            if unread and build and self.ledger.is_stored(job, build):
                self.open(job, index)

    def start(
        self, job: Job, index: int, *, cold: bool = False, alone: bool = False
    ) -> Probe | None:
        """None if the build is unavailable or the time is spent."""
        probe = self.ledger.probe(job, self.build(index), cold=cold, alone=alone)
        if probe.build.unavailable or not self.ledger.start(probe):
            return None
        self._installed[index] = True
        return probe

    def ensure(self, wanted: Iterable[tuple[Job, int, bool]]) -> None:
        """Have at least one run of each job on its build; the flag launches a new one cold."""
        pairs = {(job, index): cold for job, index, cold in wanted}
        for job, index in pairs:
            self.open(job, index)
        for (job, index), cold in pairs.items():
            if not self.trials(job, index):
                self.start(job, index, cold=cold)
        self.ledger.finish()

    def survey(self, jobs: Sequence[Job], *indices: int) -> None:
        self.ensure((job, index, False) for index in indices for job in jobs)

    def is_installed(self, job: Job, index: int) -> bool:
        if index not in self._installed:
            build = self._tangible(index)
            self._installed[index] = bool(
                build and self.context.prober.is_installed(job.repro, build)
            )
        return self._installed[index]

    def prefetch(self, job: Job, indices: Iterable[int]) -> None:
        """Never a build that is slow to prepare, or on which the job has run."""
        unseen = (self._tangible(index) for index in indices if not self.trials(job, index))
        builds = [build for build in unseen if build and not self.ledger.is_stored(job, build)]
        if builds and not self.ledger.out_of_time:
            self.context.prober.prefetch(job.repro, builds)

    def gaps(self, indices: Sequence[int]) -> tuple[float, ...]:
        """How likely a change is between each two neighbours."""
        minors = [_minor(self.window.builds[index]) for index in indices]
        return tuple(PATCH if a is not None and a == b else 1.0 for a, b in pairwise(minors))

    def _tangible(self, index: int) -> Build | None:
        """The build, if something to install is known without preparing it."""
        build = self._ready.get(index)
        if build is None:
            listed = self.window.builds[index]
            published = self.window.level in ("release", "nightly") and listed.kind != "commit"
            build = listed if published and (listed.wheel or listed.interpreter) else None
        return None if build is None or build.unavailable else build


def _minor(build: Build) -> tuple[int, ...] | None:
    try:
        return Version(build.label).release[:2] if build.kind == "release" else None
    except InvalidVersion:
        return None
