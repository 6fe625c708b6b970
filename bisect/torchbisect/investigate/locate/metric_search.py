"""The search for steps in one metric of one job, and the test of further builds for one step."""

import math
from collections.abc import Sequence
from dataclasses import replace

from torchbisect.investigate import messages
from torchbisect.investigate.change import End, Located, Symptom
from torchbisect.investigate.locate.driver import Search
from torchbisect.investigate.run_log import ProbeRun
from torchbisect.investigate.table import Table
from torchbisect.investigate.targets import MetricPolicy
from torchbisect.model.plans import Job
from torchbisect.model.records import MetricValue, Step, Stop
from torchbisect.search.bisection import Ask
from torchbisect.search.samples import difference, sample, threshold
from torchbisect.search.steps import PAIR_RUNS, Jump, Reading, StepFinder


class MetricSearch(Search[StepFinder]):
    def __init__(self, table: Table, job: Job, policy: MetricPolicy, direction: int = 0) -> None:
        super().__init__(table, job, range(table.size))
        self._policy, self.direction = policy, direction

    @property
    def distrusts_warm(self) -> bool:
        return self.job in self.table.log.cold_only

    @property
    def policy(self) -> MetricPolicy:
        return replace(self._policy, cold=True) if self.distrusts_warm else self._policy

    def run(self) -> StepFinder:
        """The core, once every step is located and holds cold too, or the budget is spent."""
        self.table.recall(self.job, range(self.table.size))
        core = self.drive()
        if core.settled and not all(self._holds_cold(jump) for jump in core.jumps):
            if self.table.lab.can_run(self.job):  # else the cold runs were only cut short
                self.distrust_warm()
            self._policy = replace(self._policy, cold=True)
            core = self.drive()
        return core

    def measure(self, indices: Sequence[int], *, cold: bool = False) -> None:
        """Run once more on each of these builds."""
        for index in indices:
            self.table.start(
                self.job, index, cold=cold or self.policy.launches_cold, alone=self.policy.alone
            )
        self.table.finish()

    def visit(self, indices: Sequence[int]) -> None:
        """Have at least one usable reading of each of these builds."""
        self.table.open(self.job, *indices)
        while todo := [i for i in indices if not self._usable(i) and not self.table.unavailable(i)]:
            self.measure(todo)
            if not self.table.lab.can_run(self.job):
                return

    def core(self) -> StepFinder:
        table, policy, every = self.table, self.policy, self.span
        metric = policy.metric
        told = tuple(Reading(i, policy.value(run)) for i in every for run in self._usable(i))
        return StepFinder(
            table.gaps(every),
            table.options.confidence,
            len(told) + table.lab.probes_left(self.job),
            metric.rtol or 0.0,
            metric.compare == "exact",
            self.direction,
            not table.window.old_end_given,
            frozenset(filter(table.unavailable, every)),
            told,
        )

    def choose(self, core: StepFinder, running: Sequence[Ask]) -> list[Ask]:
        """The next round, once the last has ended: the core asks in whole rounds."""
        if running:
            return []
        width = 1 if self.policy.alone else self.table.lab.width(self.job)
        return [Ask(build) for build in core.ask(width if width > 2 else 1, self.installed())]

    def launch(self, ask: Ask) -> tuple[bool, bool]:
        return self.policy.launches_cold, self.policy.alone

    def narrowing(self, core: StepFinder, asks: Sequence[Ask]) -> tuple[int, int] | None:
        first = ((jump.before, jump.after) for jump in core.jumps[:1])
        return next((p for p in first if any(p[0] < ask.build < p[1] for ask in asks)), None)

    def trail(self) -> tuple[Step, ...]:
        table, name, steps = self.table, self.policy.metric.name, []
        for index, step in zip(table.extent(self.job), table.trail(self.job, None), strict=True):
            values = tuple(
                v for t in self._usable(index) if (v := t.outcome.metrics.get(name)) is not None
            )
            note = (
                "" if values else step.note or (messages.not_printed(name) if step.probes else "")
            )
            steps.append(replace(step, values=values, note=note))
        return tuple(steps)

    def _usable(self, index: int) -> list[ProbeRun]:
        return self.policy.usable(self.table.runs(self.job, index))

    def _holds_cold(self, jump: Jump) -> bool:
        """Whether cold launches show the step too, within as many runs as warm ones needed."""
        pair = (jump.before, jump.after)
        most = max(len(self._usable(index)) for index in pair) if jump.noise or jump.lead > 1 else 1
        cold = replace(self.policy, cold=True)

        def readings(index: int) -> list[MetricValue | None]:
            return list(map(cold.value, cold.usable(self.table.runs(self.job, index))))

        for count in range(1, most + 1):
            self.measure([index for index in pair if len(readings(index)) < count], cold=True)
            old, new = ([v for v in readings(index) if v is not None] for index in pair)
            if old and new:
                size = difference(*(sample(each, jump.reach).level for each in (old, new)))
                if _alike(size, jump.size, self.policy):
                    return True
        return False


def _alike(size: float, expected: float, policy: MetricPolicy) -> bool:
    if policy.metric.compare == "exact" or size == expected:
        return size != 0
    return size / expected > 0.5


class MetricSymptom(Symptom):
    repeats = True

    def __init__(self, job: Job, policy: MetricPolicy, jump: Jump, *, is_fix: bool) -> None:
        self.job, self._policy, self._jump = job, policy, jump
        self.is_fix, self.is_timed = is_fix, policy.alone
        self.is_mended_before = not is_fix

    def locate(self, table: Table) -> Located | Stop:
        exact, name = self._policy.metric.compare == "exact", self._policy.metric.name
        direction = 0 if exact else int(math.copysign(1, self._jump.size))
        search = MetricSearch(table, self.job, self._policy, direction)
        try:
            core = search.run()
        finally:
            table.log.trail += search.trail()
        if not core.settled:
            raise table.lab.exhausted()
        jumps = [jump for jump in core.jumps if exact or jump.size * direction > 0]
        if not jumps:
            return messages.no_such_step(name)
        best = max(jumps, key=lambda jump: abs(jump.size))
        note = messages.largest_step(name, len(jumps)) if len(jumps) > 1 else ""
        return Located(best.before, best.after, core.confidence, note)

    def _needs_run(self, table: Table, index: int, cold: bool) -> bool:
        values = self._readings(table, index, cold)
        if table.unavailable(index) or None in values or len(values) >= PAIR_RUNS:
            return False
        return not values or (self._varies and self._end(table, index, cold) is None)

    def _start(self, table: Table, index: int, cold: bool) -> None:
        policy = self._policy
        table.start(self.job, index, cold=cold or policy.launches_cold, alone=policy.alone)

    def _end(self, table: Table, index: int, cold: bool) -> End | None:
        jump = self._jump
        values = [value for value in self._readings(table, index, cold) if value is not None]
        if not values:
            return None
        found = sample(values, jump.reach)
        level = found.level
        if len(values) - 2 * found.strays < jump.lead:
            return None
        from_old, from_new = (abs(difference(end, level)) for end in (jump.old, jump.new))
        nearer: End = "before" if from_old < from_new else "after"
        if math.isinf(jump.size) or (self._policy.metric.compare == "exact" and not jump.noise):
            alike = min(from_old, from_new) == 0 or math.isinf(from_old) != math.isinf(from_new)
            return nearer if alike else None
        # It must be clearly off the far level, and not in the middle between the two.
        error = jump.noise / math.sqrt(len(values))
        clear = max(from_old, from_new) > threshold(table.options.confidence, 2) * error
        return nearer if clear and abs(from_old - from_new) > abs(jump.size) / 3 else None

    @property
    def _varies(self) -> bool:
        return bool(self._jump.noise) or self._jump.lead > 1

    def _readings(self, table: Table, index: int, cold: bool) -> list[MetricValue | None]:
        cold = cold or self.job in table.log.cold_only
        policy = replace(self._policy, cold=cold or self._policy.cold)
        return [policy.value(run) for run in policy.usable(table.runs(self.job, index))]
