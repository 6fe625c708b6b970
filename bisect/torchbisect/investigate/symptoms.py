"""A located change, as a test that can be put to further builds: which end do they behave like?"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, replace
from typing import Literal

from torchbisect.investigate.failure_search import FailureSearch, SearchResult
from torchbisect.investigate.metric_search import MetricPolicy, MetricSearch
from torchbisect.investigate.run_log import Trial
from torchbisect.investigate.targets import FailureTarget, timed_out
from torchbisect.investigate.trail import aside, trail_of
from torchbisect.investigate.trials import OutOfProbesError, Trials
from torchbisect.model.errors import OutOfBudgetError
from torchbisect.model.plans import Job
from torchbisect.model.records import MetricValue, Signature, Stop
from torchbisect.search.posterior import Count, is_bad
from torchbisect.search.samples import difference, sample, threshold
from torchbisect.search.steps import PAIR_RUNS, Jump

Side = Literal["before", "after"]  # in history's order, so under a fix `before` is the bad one


@dataclass(frozen=True)
class Located:
    """Two indices in the window that was searched. The builds between gave no evidence."""

    before: int
    after: int
    confidence: float
    note: str = ""


class Symptom(ABC):
    job: Job
    signatures: Sequence[Signature] = ()  # of both ends
    repeats: bool  # whether one run of a build may not be enough
    is_fix = False
    subject: str  # tells this change from another of the same cell and builds

    @abstractmethod
    def locate(self, trials: Trials) -> Located | Stop:
        """Where in the window the change lies, with both ends checked and the pair run cold.

        Raises if a budget ends first. The window is added to the log's trail in any case.
        """

    def of(self, job: Job) -> "Symptom":
        """The same change, in another cell."""
        other = copy(self)
        other.job = job
        return other

    def sides(self, trials: Trials, cold: bool, runs: int = 1) -> list[Side | None]:
        """Which end each of the window's builds behaves like. None is no evidence."""
        every = range(trials.size)

        def needs_run(index: int) -> bool:
            few = len(trials.runs(self.job, index)) < runs and not trials.unavailable(index)
            return few or self._needs_run(trials, index, cold)

        while todo := list(filter(needs_run, every)):
            trials.require_room(self.job)
            for index in todo:
                self._start(trials, index, cold)
            trials.finish()
        return [self._side(trials, index, cold) for index in every]

    @abstractmethod
    def _needs_run(self, trials: Trials, index: int, cold: bool) -> bool: ...

    @abstractmethod
    def _start(self, trials: Trials, index: int, cold: bool) -> None: ...

    @abstractmethod
    def _side(self, trials: Trials, index: int, cold: bool) -> Side | None: ...


class FailureSymptom(Symptom):
    def __init__(self, result: SearchResult, signatures: Sequence[Signature]) -> None:
        self.job, self.signatures, self.repeats = result.job, signatures, result.is_flaky
        self._target, self._rival, self._known = result.target, result.rival, result.runs
        self._forwards = result.span[0] <= result.span[-1]
        self.is_fix = result.kind == "fix"
        self.subject = " ".join(signature.id for signature in signatures)

    def locate(self, trials: Trials) -> Located | Stop:
        span = range(trials.size) if self._forwards else range(trials.size)[::-1]
        rivals = [self._rival] if self._rival else []
        search = FailureSearch(
            trials, self.job, self._target, span, known=self._known, rivals=rivals
        )
        try:
            result = search.run()
        finally:
            trials.log.trail += trail_of(trials, self.job, self._target)
        if not result.settled:
            raise OutOfBudgetError if trials.out_of_time else OutOfProbesError
        if result.good is None or result.bad is None:
            return Stop("no_evidence", _why_not(trials, result))
        old, new = sorted((result.good, result.bad))
        return Located(old, new, result.confidence)

    def _needs_run(self, trials: Trials, index: int, cold: bool) -> bool:
        runs = self._counted(trials, index, cold)
        if trials.unavailable(index) or self._side(trials, index, cold):
            return False
        clear = sum(self._count(runs))
        return not runs or (bool(clear) and len(runs) - clear <= 2)

    def _start(self, trials: Trials, index: int, cold: bool) -> None:
        runs = trials.log.every(self.job, trials.build(index))
        may_hang = self._target.is_hang or any(timed_out(trial.outcome) for trial in runs)
        trials.start(self.job, index, cold=cold, alone=may_hang)

    def _side(self, trials: Trials, index: int, cold: bool) -> Side | None:
        count = self._count(self._counted(trials, index, cold))
        bad = bool(count.fails) if any(count) else None
        if self.repeats:
            bad = is_bad(count, self._known, trials.context.options.confidence)
        return None if bad is None else "after" if bad == self._forwards else "before"

    def _counted(self, trials: Trials, index: int, cold: bool) -> list[Trial]:
        """The runs that count. A timeout does only if the probe ran alone."""
        return [
            trial
            for trial in trials.runs(self.job, index)
            if (trial.cold or not cold) and (trial.probe.alone or not timed_out(trial.outcome))
        ]

    def _count(self, runs: Sequence[Trial]) -> Count:
        others = [trial for trial in runs if not self._target.find(trial.outcome)]
        return Count(len(runs) - len(others), sum(map(self._is_good, others)))

    def _is_good(self, trial: Trial) -> bool:
        if self._rival:
            return FailureTarget((self._rival,)).find(trial.outcome) is not None
        return self._target.passed(trial.outcome)


class MetricSymptom(Symptom):
    repeats = True

    def __init__(self, job: Job, policy: MetricPolicy, jump: Jump, *, is_fix: bool) -> None:
        self.job, self._policy, self._jump = job, policy, jump
        self.subject = ascii(policy.metric)
        self.is_fix = is_fix

    def locate(self, trials: Trials) -> Located | Stop:
        exact, name = self._policy.metric.compare == "exact", self._policy.metric.name
        direction = 0 if exact else int(math.copysign(1, self._jump.size))
        search = MetricSearch(trials, self.job, self._policy, direction)
        try:
            core = search.run()
        finally:
            trials.log.trail += search.trail()
        if not core.settled:
            raise OutOfBudgetError if trials.out_of_time else OutOfProbesError
        jumps = [jump for jump in core.jumps if exact or jump.size * direction > 0]
        if not jumps:
            return Stop("no_evidence", f"{name} takes no such step in these builds")
        best = max(jumps, key=lambda jump: abs(jump.size))
        several = f"{name} moves in {len(jumps)} steps here, and this is the largest"
        return Located(best.before, best.after, core.confidence, several if len(jumps) > 1 else "")

    def _needs_run(self, trials: Trials, index: int, cold: bool) -> bool:
        values = self._readings(trials, index, cold)
        if trials.unavailable(index) or None in values or len(values) >= PAIR_RUNS:
            return False
        return not values or (self._varies and self._side(trials, index, cold) is None)

    def _start(self, trials: Trials, index: int, cold: bool) -> None:
        policy = self._policy
        trials.start(self.job, index, cold=cold or policy.launches_cold, alone=policy.alone)

    def _side(self, trials: Trials, index: int, cold: bool) -> Side | None:
        jump = self._jump
        values = [value for value in self._readings(trials, index, cold) if value is not None]
        if not values:
            return None
        found = sample(values, jump.reach)
        level = found.level
        if len(values) - 2 * found.strays < jump.lead:
            return None
        from_old, from_new = (abs(difference(end, level)) for end in (jump.old, jump.new))
        nearer: Side = "before" if from_old < from_new else "after"
        if math.isinf(jump.size) or (self._policy.metric.compare == "exact" and not jump.noise):
            alike = min(from_old, from_new) == 0 or math.isinf(from_old) != math.isinf(from_new)
            return nearer if alike else None
        # It must be clearly off the far level, and not in the middle between the two.
        error = jump.noise / math.sqrt(len(values))
        clear = max(from_old, from_new) > threshold(trials.context.options.confidence, 2) * error
        return nearer if clear and abs(from_old - from_new) > abs(jump.size) / 3 else None

    @property
    def _varies(self) -> bool:
        return bool(self._jump.noise) or self._jump.lead > 1

    def _readings(self, trials: Trials, index: int, cold: bool) -> list[MetricValue | None]:
        cold = cold or self.job in trials.log.cold_only
        policy = replace(self._policy, cold=cold or self._policy.cold)
        return [policy.value(trial) for trial in policy.usable(trials.runs(self.job, index))]


def _why_not(trials: Trials, result: SearchResult) -> str:
    def no_evidence(index: int) -> str:
        reasons = map(aside, trials.outcomes(result.job, index))
        why = trials.unavailable(index) or next(filter(None, reasons), "no reason given")
        return f"{trials.labels[index]} gave no evidence ({why})"

    near, far = result.span[-1], result.span[0]
    if result.bad is None and result.good is not None:
        if result.good == near:
            return f"{trials.labels[near]} does not show the failure"
        return f"no build that could be tested shows the failure: {no_evidence(near)}"
    if result.bad == far:
        return f"{trials.labels[far]} shows the failure too"
    return f"no build that could be tested is free of the failure: {no_evidence(far)}"
