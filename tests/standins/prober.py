"""A prober that runs nothing: a function says what each probe does, and the clock is simulated."""

import math
from collections import Counter
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from torchbisect.builds.from_source import SourceBuilds
from torchbisect.git.opening import Repositories
from torchbisect.investigate.context import Context
from torchbisect.model.builds import Build, Window
from torchbisect.model.errors import OutOfBudgetError, UsageError
from torchbisect.model.options import SearchOptions, Settings, Target
from torchbisect.model.plans import Inputs, Job, Plan, Repro
from torchbisect.model.records import Frame, Outcome, Signature
from torchbisect_workers.types import Wheel, digest_of


def release(label, **fields):
    return Build("release", label, label, "3.11", wheel=Wheel(f"torch-{label}.whl"), **fields)


def releases(count):
    """Build `i` is release `1.i.0`."""
    return [release(f"1.{minor}.0") for minor in range(count)]


def number(build):
    return int(build.label.split(".")[1])


def failure(message, type="RuntimeError", rank=0, kind="exception"):
    name = digest_of(type, message)[:12]
    frames = (Frame(f"torch/{name}.py", f"f{name}", f"raise {type}(text)"),)
    return Signature(name, kind, type, message, (rank,), frames if kind == "exception" else ())


def plan_of(*cells, name="repro", **fields):
    inputs = Inputs(Path(), (), "digest")
    repro = Repro(name, "scope", Target("3.11"), Path(), inputs, **fields)
    jobs = (Job(repro, cell, 60, ranks=int(cell.get("cp", 1))) for cell in cells or [{}])
    return Plan(repro, tuple(jobs))


class SimulatedProber:
    """`behave(probe)` gives a status, a signature, a list of them, metrics, or an Outcome."""

    def __init__(
        self, behave, width=1, *, installed=(), store=None, earlier=None, budget=None, duration=None
    ):
        """`store` holds the run's own outcomes, and `earlier` those of other commands.

        A probe takes `duration(probe)` seconds of `clock`, and time is spent at `deadline`. It is
        also spent once a probe is refused, because `budget` probes have been started.
        """
        self.earlier, self._steering = earlier or {}, None
        self.behave, self._width, self.budget = behave, width, budget
        self.duration = duration or (lambda probe: 1)
        self.installed = set(installed)
        self.store = {} if store is None else store
        self.ran, self.cancelled, self.prefetched = [], [], []
        self.clock = max((outcome.finished for outcome in self.store.values()), default=0)
        self.deadline, self._refused = math.inf, False
        self._ready, self._queued, self._running, self._started = [], [], {}, {}

    @property
    def builds(self):
        """How often each build ran, apart from narrowing's runs with other packages."""
        return Counter(probe.build.label for probe in self.ran if not probe.build.pins)

    def submit(self, probe):
        assert not probe.build.unavailable
        assert probe not in self._queued and probe not in self._running
        if outcome := self.stored(probe):
            self._ready.append((probe, outcome))
            return
        if self.clock >= self.deadline:
            raise OutOfBudgetError
        if self.budget is not None and len(self.ran) + len(self._queued) >= self.budget:
            self._refuse()
        self._queued.append(probe)

    def wait(self):
        if self._ready:
            ready, self._ready = self._ready, []
            return ready
        while self._queued and self.clock < self.deadline and self._has_room(self._queued[0]):
            probe = self._queued.pop(0)
            self._running[probe] = self.clock + self.duration(probe)
            self._started[probe] = self.clock
            self.ran.append(probe)
            self.installed.add(probe.build.label)
        next_end = min(self._running.values(), default=self.clock)
        self.clock = min(next_end, self.deadline)
        done = [probe for probe, end in self._running.items() if end == self.clock]
        if not done and self.pending():
            for probe in self.pending():
                self.cancel(probe)
            raise OutOfBudgetError
        return [(probe, self._finish(probe)) for probe in done]

    def pending(self):
        return [*(probe for probe, _ in self._ready), *self._running, *self._queued]

    def cancel(self, probe):
        self.cancelled.append(probe)
        self._running.pop(probe, None)
        self._queued = [other for other in self._queued if other != probe]
        self._ready = [pair for pair in self._ready if pair[0] != probe]

    def run(self, probes):
        """What else arrives meanwhile is left for `wait`."""
        if any(probe.job.record for probe in probes) and not self.can_record():
            return [replace(outcome_of(probe, "pass"), cached=True) for probe in probes]
        for probe in probes:
            self.submit(probe)
        outcomes = {}
        while not all(probe in outcomes for probe in probes):
            outcomes.update(self.wait())
        self._ready += [pair for pair in outcomes.items() if pair[0] not in probes]
        return [outcomes[probe] for probe in probes]

    def can_record(self):
        return False

    @contextmanager
    def within(self, seconds):
        whole = self.deadline
        self.deadline = min(whole, self.clock + seconds)
        try:
            yield
        finally:
            self.deadline = whole

    def is_late(self):
        return self._refused or self.clock >= self.deadline

    def stored(self, probe):
        key = _key(probe)
        if key in self.store or key not in self.earlier or probe.fresh or self._steering is None:
            return self.store.get(key)
        self._steering[probe] = replace(self.earlier[key], cached=True, steers=True)
        return self._steering[probe]

    @contextmanager
    def searching(self, *, steered):
        self._steering = {} if steered else None
        try:
            yield
        finally:
            self._steering = None
            for probe in self.pending():
                self.cancel(probe)

    def steering(self):
        return dict(self._steering or {})

    def width(self, job):
        return self._width

    def is_installed(self, repro, build):
        return build.label in self.installed

    def prefetch(self, repro, builds):
        self.prefetched += [build.label for build in builds]

    def packages(self, outcome):
        return {"torch": outcome.build.version, "numpy": "2.0", "triton": outcome.build.label}

    def lock(self, outcome):
        return "".join(f"{name}=={version}\n" for name, version in self.packages(outcome).items())

    def requirements(self, repro):
        return []

    def _refuse(self):
        self._refused = True
        raise OutOfBudgetError

    def _has_room(self, probe):
        if any(other.alone for other in (probe, *self._running)):
            return not self._running
        return len(self._running) < self._width

    def _finish(self, probe):
        del self._running[probe]
        times = {"started": self._started.pop(probe), "finished": self.clock}
        outcome = replace(outcome_of(probe, self.behave(probe)), **times)
        if outcome.status != "error":
            self.store[_key(probe)] = outcome
        return outcome


class OnlyTorch(SimulatedProber):
    def packages(self, outcome):
        """Only torch differs, so narrowing has no other package to rule out."""
        return {"torch": outcome.build.version}


def _key(probe):
    cell = tuple(probe.job.cell.items())
    return (
        cell,
        probe.job.commands,
        probe.job.timeout,
        probe.job.record,
        probe.job.tests,
        probe.job.tests_done,
        probe.build,
        probe.attempt,
        probe.cold,
        probe.alone,
        probe.job.ranks,
        tuple(probe.job.env.items()),
    )


def outcome_of(probe, did):
    if isinstance(did, Outcome):
        return did
    outcome = Outcome("pass", probe.build, seconds=1.0, launcher="cold" if probe.cold else "warm")
    if isinstance(did, str):
        return replace(outcome, status=did, reason="" if did == "pass" else f"simulated {did}")
    if isinstance(did, dict):
        return replace(outcome, metrics=did)
    shown = (did,) if isinstance(did, Signature) else tuple(did)
    return replace(outcome, status="fail", signatures=shown)


class ListedCatalog:
    """Only releases, named in full."""

    def __init__(self, builds):
        self.builds = list(builds)

    def releases(self):
        return self.builds

    def resolve(self, spec):
        for build in self.builds:
            if build.label == spec:
                return build
        raise UsageError(f"there is no {spec}")

    def window(self, good, bad, floor):
        labels = [build.label for build in self.builds]
        old = labels.index(good or floor or labels[0])
        new = labels.index(bad or labels[-1])
        builds = tuple(self.builds[min(old, new) : max(old, new) + 1])
        return Window(builds, "release", bool(good or floor), bool(bad), reversed=old > new)

    def nightlies(self):
        return []

    def nightlies_between(self, before, after):
        return []

    def prepare(self, build):
        return build

    def commit_of(self, build):
        return None


class Transcript:
    def __init__(self):
        self.said, self.ranges = [], []

    def say(self, text):
        self.said.append(text)

    def narrowed(self, job, before, after, between):
        self.ranges.append((before, after, between))

    def confirm(self, question):
        return False


def wired(settings, options, prober, catalog, progress):
    """The context of one command."""
    repositories = Repositories(settings, options, progress)
    source_builds = SourceBuilds(settings.cache, options, prober, progress)
    return Context(settings, options, prober, catalog, progress, repositories, source_builds)


def context_of(prober, builds, **options):
    settings = Settings(Path(), Path(), nightly_index="none", torch_repo="none")
    chosen = SearchOptions(**{"depth": "release", **options})
    return wired(settings, chosen, prober, ListedCatalog(builds), Transcript())
