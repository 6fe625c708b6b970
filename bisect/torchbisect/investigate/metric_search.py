"""One metric of one job, followed along a line: the loop between the core and the lab."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from torchbisect.failures.metrics import DEFAULT_RTOL
from torchbisect.investigate import findings
from torchbisect.investigate.ledger import Trial
from torchbisect.investigate.line import Line
from torchbisect.investigate.targets import crashed, is_nan
from torchbisect.model.plans import Job, Metric, Repro
from torchbisect.model.records import MetricValue, Step
from torchbisect.search.samples import difference, sample
from torchbisect.search.steps import Jump, Reading, StepFinder

BUILT_IN = ("seconds", "peak_rss_mib")
# Any other name may be a time, and is therefore measured with the cores to itself.
_UNTIMED = re.compile(r"loss|norm|acc|hash|digest|sum\b|count|bytes|mem|rss|[kmg]i?b\b", re.I)
_TIME = re.compile(r"time|laten|durat|elaps|sec|[_./-][mun]?s$", re.I)  # as in `layernorm_ms`
_RATE = re.compile(r"throughput|per_?s|/s\b|[tw]ps\b|flops|mfu|speed|accuracy", re.I)


def metric_named(repro: Repro, name: str) -> Metric:
    declared = next((metric for metric in repro.metrics if metric.name == name), None)
    metric = declared or Metric(name, compare="higher" if _RATE.search(name) else "lower")
    if name in BUILT_IN and metric.rtol is None:
        return replace(metric, rtol=DEFAULT_RTOL)
    return metric


@dataclass(frozen=True)
class MetricPolicy:
    """How a metric is read."""

    metric: Metric
    cold: bool = False

    @property
    def built_in(self) -> bool:
        return self.metric.name in BUILT_IN

    @property
    def alone(self) -> bool:
        name = self.metric.name
        speed = _TIME.search(name) or _RATE.search(name.replace("accuracy", ""))
        timed = speed or not _UNTIMED.search(name)
        return self.built_in or (self.metric.compare != "exact" and bool(timed))

    @property
    def launches_cold(self) -> bool:
        return self.cold or self.built_in

    def value(self, trial: Trial) -> MetricValue | None:
        """Whatever the exit code, if it was printed. A run that crashed did not do the work."""
        outcome = trial.outcome
        value = outcome.metrics.get(self.metric.name)
        if outcome.status in ("skip", "error") or (self.built_in and crashed(outcome)):
            return None
        return None if is_nan(value) else value

    def usable(self, trials: Iterable[Trial]) -> list[Trial]:
        fit = [t for t in trials if t.probe.alone or not self.alone]
        if self.launches_cold:
            fit = [trial for trial in fit if trial.cold]
        else:  # a cold confirmation may sit at another level, and would pass for noise
            fit = [trial for trial in fit if not trial.probe.cold]
        # The first run in an environment also writes its bytecode and fills the page cache.
        warm_up = self.built_in and fit and self.value(fit[0]) is not None
        return fit[1:] if warm_up else fit


class MetricSearch:
    def __init__(self, line: Line, job: Job, way: MetricPolicy, direction: int = 0) -> None:
        self.line, self.job, self.way, self.direction = line, job, way, direction
        self.distrusts_warm = False

    def run(self) -> StepFinder:
        """Until every step is located and a cold launch shows it too, or the budget is spent."""
        self.line.recall(self.job, range(self.line.size))
        core = self._drive()
        if core.settled and not all(self._holds_cold(jump) for jump in core.jumps):
            self.way, self.distrusts_warm = replace(self.way, cold=True), True
            core = self._drive()
        return core

    def measure(self, indices: Sequence[int], *, cold: bool = False) -> None:
        for index in indices:
            self.line.start(
                self.job, index, cold=cold or self.way.launches_cold, alone=self.way.alone
            )
        self.line.ledger.finish()

    def visit(self, indices: Sequence[int]) -> None:
        """At least one reading of each."""
        self.line.open(self.job, *indices)
        while todo := [i for i in indices if not self._usable(i) and not self.line.unavailable(i)]:
            self.measure(todo)
            if self.line.ledger.out_of_time:
                return

    def core(self) -> StepFinder:
        line, metric, every = self.line, self.way.metric, range(self.line.size)
        free = sum(trial.outcome.cached for index in every for trial in self._usable(index))
        return StepFinder(
            line.gaps(every),
            line.context.options.confidence,
            line.context.options.max_probes + free,
            metric.rtol or 0.0,
            metric.compare == "exact",
            self.direction,
            not line.window.old_end_given,
            frozenset(filter(line.unavailable, every)),
            tuple(Reading(i, self.way.value(trial)) for i in every for trial in self._usable(i)),
        )

    def trail(self) -> tuple[Step, ...]:
        steps = []
        for index, step in zip(
            findings.extent(self.line, self.job),
            findings.trail(self.line, self.job, None),
            strict=True,
        ):
            name = self.way.metric.name
            values = tuple(
                v for t in self._usable(index) if (v := t.outcome.metrics.get(name)) is not None
            )
            note = "" if values else step.note or (f"{name} was not printed" if step.probes else "")
            steps.append(replace(step, values=values, note=note))
        return tuple(steps)

    def _usable(self, index: int) -> list[Trial]:
        return self.way.usable(self.line.trials(self.job, index))

    def _drive(self) -> StepFinder:
        line = self.line
        while True:
            core = self.core()
            width = 1 if self.way.alone else line.context.prober.width(self.job)
            cheap = {index for index in range(line.size) if line.is_installed(self.job, index)}
            asks = core.ask(width if width > 2 else 1, cheap)
            if not asks or line.ledger.out_of_time:
                return core
            if not line.open(self.job, *asks):
                for jump in core.jumps[:1]:
                    before, after = line.labels[jump.before], line.labels[jump.after]
                    between = jump.after - jump.before - 1
                    if any(jump.before < index < jump.after for index in asks):
                        line.context.progress.narrowed(self.job, before, after, between)
                self.measure(asks)

    def _holds_cold(self, jump: Jump) -> bool:
        """With as many cold runs as the warm ones needed, at most."""
        pair = (jump.before, jump.after)
        runs = max(len(self._usable(index)) for index in pair) if jump.noise else 1
        cold = replace(self.way, cold=True)
        for count in range(1, runs + 1):
            trials = {index: cold.usable(self.line.trials(self.job, index)) for index in pair}
            self.measure([index for index in pair if len(trials[index]) < count], cold=True)
            old, new = (
                [
                    v
                    for t in cold.usable(self.line.trials(self.job, i))
                    if (v := cold.value(t)) is not None
                ]
                for i in pair
            )
            if self.line.ledger.out_of_time:
                return False
            if (
                old
                and new
                and _alike(difference(sample(old).level, sample(new).level), jump.size, self.way)
            ):
                return True
        return False


def _alike(size: float, expected: float, way: MetricPolicy) -> bool:
    if way.metric.compare == "exact" or size == expected:
        return size != 0
    return size / expected > 0.5
