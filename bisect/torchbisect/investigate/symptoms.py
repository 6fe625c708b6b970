"""A located change, as narrowing sees it."""

import math
from collections.abc import Sequence
from dataclasses import replace

from torchbisect.investigate import findings
from torchbisect.investigate.failure_search import FailureSearch, SearchResult
from torchbisect.investigate.ledger import Ledger, Trial
from torchbisect.investigate.line import Line
from torchbisect.investigate.metric_search import MetricPolicy, MetricSearch
from torchbisect.investigate.targets import FailureTarget, timed_out
from torchbisect.model.builds import Build, Prepare, Window
from torchbisect.model.errors import OutOfBudgetError
from torchbisect.model.options import Level
from torchbisect.model.plans import Job
from torchbisect.model.protocols import Located, Side
from torchbisect.model.records import MetricValue, Step
from torchbisect.search.bisection import runs_to_clear
from torchbisect.search.samples import difference, sample, threshold
from torchbisect.search.steps import PAIR_RUNS, Jump


class FailureBoundary:
    def __init__(self, ledger: Ledger, caught: SearchResult) -> None:
        self.steps: list[Step] = []
        self._ledger, self._caught = ledger, caught
        self._forwards = caught.span[0] <= caught.span[-1]

    @property
    def job(self) -> Job:
        return self._caught.job

    def sides(self, builds: Sequence[Build], *, cold: bool = False) -> list[Side | None]:
        ledger, job = self._ledger, self.job
        while todo := [b for b in dict.fromkeys(builds) if self._needs_run(b, cold)]:
            ledger.run([ledger.probe(job, b, cold=cold, alone=self._may_hang(b)) for b in todo])
            if ledger.out_of_time:
                raise OutOfBudgetError(findings.OUT_OF_TIME)
        return [self._side(self._trials(build, cold)) for build in builds]

    def locate(
        self, builds: Sequence[Build], level: Level, prepare: Prepare | None = None
    ) -> Located:
        caught = self._caught
        if len(builds) < 2:
            return Located(None, None, stopped_because="there are not two builds to compare")
        line = Line(self._ledger, Window(tuple(builds), level, prepare=prepare))
        span = range(line.size) if self._forwards else range(line.size)[::-1]
        rivals = [caught.rival] if caught.rival else []
        hunt = FailureSearch(line, self.job, caught.target, span, known=caught.runs, rivals=rivals)
        try:
            found = hunt.run()
        finally:
            self.steps += findings.trail(line, self.job, caught.target)
        if not found.settled and self._ledger.out_of_time:
            raise OutOfBudgetError(findings.OUT_OF_TIME)
        if not found.settled or found.good is None or found.bad is None:
            return Located(None, None, stopped_because=_why_not(line, found))
        old, new = sorted((found.good, found.bad))
        return Located(old, new, found.confidence)

    def _trials(self, build: Build, cold: bool) -> list[Trial]:
        """A timeout counts only if the probe ran alone."""
        return [
            trial
            for trial in self._ledger.trusted(self.job, build)
            if (trial.cold or not cold) and (trial.probe.alone or not timed_out(trial.outcome))
        ]

    def _may_hang(self, build: Build) -> bool:
        signatures = self._caught.target.signatures
        return any(signature.kind == "timeout" for signature in signatures) or any(
            timed_out(trial.outcome) for trial in self._ledger.trials(self.job, build)
        )

    def _is_good(self, trial: Trial) -> bool:
        target, rival = self._caught.target, self._caught.rival
        if rival:
            return FailureTarget((rival,)).find(trial.outcome) is not None
        return target.passed(trial.outcome)

    def _needs_run(self, build: Build, cold: bool) -> bool:
        trials, runs = self._trials(build, cold), self._caught.runs
        if build.unavailable or any(self._caught.target.find(t.outcome) for t in trials):
            return False
        if not trials:
            return True
        good = sum(map(self._is_good, trials))
        if not runs.passes or not good or len(trials) - good > 2:
            return False
        return good < runs_to_clear(runs, self._ledger.context.options.confidence)

    def _side(self, trials: Sequence[Trial]) -> Side | None:
        if any(self._caught.target.find(trial.outcome) for trial in trials):
            return "after" if self._forwards else "before"
        runs, confidence = self._caught.runs, self._ledger.context.options.confidence
        needed = runs_to_clear(runs, confidence) if runs.passes else 1
        if sum(map(self._is_good, trials)) < needed:
            return None
        return "before" if self._forwards else "after"


def _why_not(line: Line, found: SearchResult) -> str:
    if not found.settled:
        return findings.spent(line)
    near, far = found.span[-1], found.span[0]
    if found.bad is None and found.good is not None:
        if found.good == near:
            return f"{line.labels[near]} does not show the failure"
        return f"no build that could be tested shows the failure: {_no_evidence(line, found, near)}"
    if found.bad == far:
        return f"{line.labels[far]} shows the failure too"
    return f"no build that could be tested is free of the failure: {_no_evidence(line, found, far)}"


def _no_evidence(line: Line, found: SearchResult, index: int) -> str:
    reasons = (findings.aside(outcome) for outcome in line.outcomes(found.job, index))
    why = line.unavailable(index) or next(filter(None, reasons), "no reason given")
    return f"{line.labels[index]} gave no evidence ({why})"


class MetricBoundary:
    def __init__(self, ledger: Ledger, job: Job, way: MetricPolicy, jump: Jump) -> None:
        self.steps: list[Step] = []
        self.job = job
        self._ledger, self._way, self._jump = ledger, way, jump

    def sides(self, builds: Sequence[Build], *, cold: bool = False) -> list[Side | None]:
        ledger, way = self._ledger, replace(self._way, cold=cold or self._way.cold)
        while todo := [b for b in dict.fromkeys(builds) if self._needs_run(b, way)]:
            probes = [
                ledger.probe(self.job, b, cold=way.launches_cold, alone=way.alone) for b in todo
            ]
            ledger.run(probes)
            if ledger.out_of_time:
                raise OutOfBudgetError(findings.OUT_OF_TIME)
        return [self._side(self._values(build, way)) for build in builds]

    def locate(
        self, builds: Sequence[Build], level: Level, prepare: Prepare | None = None
    ) -> Located:
        if len(builds) < 2:
            return Located(None, None, stopped_because="there are not two builds to compare")
        line = Line(self._ledger, Window(tuple(builds), level, prepare=prepare))
        exact, name = self._way.metric.compare == "exact", self._way.metric.name
        direction = 0 if exact else int(math.copysign(1, self._jump.size))
        gauge = MetricSearch(line, self.job, self._way, direction)
        try:
            core = gauge.run()
        finally:
            self.steps += gauge.trail()
        if self._ledger.out_of_time and not core.settled:
            raise OutOfBudgetError(findings.OUT_OF_TIME)
        if not core.settled:
            return Located(None, None, stopped_because=findings.spent(line))
        jumps = [jump for jump in core.jumps if exact or jump.size * direction > 0]
        if not jumps:
            return Located(None, None, stopped_because=f"{name} takes no such step in these builds")
        best = max(jumps, key=lambda jump: abs(jump.size))
        several = f"{name} moves in {len(jumps)} steps here, and this is the largest"
        return Located(best.before, best.after, core.confidence, several if len(jumps) > 1 else "")

    def _values(self, build: Build, way: MetricPolicy) -> list[MetricValue | None]:
        return [way.value(trial) for trial in way.usable(self._ledger.trusted(self.job, build))]

    def _needs_run(self, build: Build, way: MetricPolicy) -> bool:
        values = self._values(build, way)
        if build.unavailable or None in values or len(values) >= PAIR_RUNS:
            return False
        return not values or (bool(self._jump.noise) and self._side(values) is None)

    def _side(self, readings: Sequence[MetricValue | None]) -> Side | None:
        jump, values = self._jump, [value for value in readings if value is not None]
        if not values:
            return None
        level = sample(values).level
        from_old, from_new = (abs(difference(end, level)) for end in (jump.old, jump.new))
        nearer: Side = "before" if from_old < from_new else "after"
        if math.isinf(jump.size) or (self._way.metric.compare == "exact" and not jump.noise):
            return (
                nearer
                if min(from_old, from_new) == 0 or math.isinf(from_old) != math.isinf(from_new)
                else None
            )
        # It must be clearly off the far level, and not in the middle between the two.
        error = jump.noise / math.sqrt(len(values))
        clear = (
            max(from_old, from_new) > threshold(self._ledger.context.options.confidence, 2) * error
        )
        return nearer if clear and abs(from_old - from_new) > abs(jump.size) / 3 else None
