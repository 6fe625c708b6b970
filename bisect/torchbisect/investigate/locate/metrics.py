"""A metric as the observable: each cell's steps, with the cells that step alike as one finding."""

from collections.abc import Sequence
from dataclasses import replace
from difflib import get_close_matches
from typing import NamedTuple

from torchbisect.failures.metrics import is_worse
from torchbisect.investigate import messages
from torchbisect.investigate.change import Found
from torchbisect.investigate.locate import findings
from torchbisect.investigate.locate.loop import Answer, Observable, Turn, locate
from torchbisect.investigate.locate.metric_search import MetricSearch, MetricSymptom
from torchbisect.investigate.question import Question
from torchbisect.investigate.table import Mark, Table
from torchbisect.investigate.targets import MetricPolicy, is_nan, metric_named
from torchbisect.model.errors import UsageError
from torchbisect.model.plans import BUILT_IN, Job, Metric
from torchbisect.model.records import Finding, FindingKind, MetricStep, MetricValue, Stop
from torchbisect.search.steps import Jump, StepFinder


class Stepped(NamedTuple):
    core: StepFinder
    jump: Jump | None  # None: it has no step, or the search did not settle


def steps(question: Question, table: Table) -> list[Found]:
    return locate(Metrics(question, table))


class Metrics(Observable[Turn, Stepped]):
    """Noise differs from cell to cell, so each is searched, and none is only checked."""

    def __init__(self, question: Question, table: Table) -> None:
        super().__init__(question, table)
        self.metric = metric_named(question.plan.repro, question.metric or "")
        cheapest_first = sorted(self.subjects, key=lambda job: job.ranks or 1)
        policy = MetricPolicy(self.metric)
        self._searches = {job: MetricSearch(table, job, policy) for job in cheapest_first}
        self._cores: dict[Job, StepFinder] = {}
        self._worse = self.metric.worse  # the sign of a move for the worse, or 0

    # Whether it is printed, and as a number

    def is_printed(self) -> bool:
        return any(self._printed(job, range(self.table.size)) for job in self.subjects)

    def nan_at_end(self) -> list[Job]:
        """The cells that print NaN on the bad end.

        Raises UsageError if the repro passes there without printing the metric.
        """
        table, end, name = self.table, self.bad_end(), self.metric.name
        self.visit(list(self._searches), [end])
        passed = [
            o for job in self.subjects for o in table.outcomes(job, end) if o.status == "pass"
        ]
        if passed and not self.is_printed():
            names = sorted({*BUILT_IN, *(each for outcome in passed for each in outcome.metrics)})
            near = get_close_matches(name, names) or names[:12]
            raise UsageError(messages.metric_never_printed(name, table.labels[end], near))
        return self.with_nan([end])

    def with_nan(self, indices: Sequence[int]) -> list[Job]:
        return [job for job in self.subjects if any(map(is_nan, self._printed(job, indices)))]

    def _printed(self, job: Job, indices: Sequence[int]) -> list[MetricValue]:
        outcomes = (outcome for index in indices for outcome in self.table.outcomes(job, index))
        return [o.metrics[self.metric.name] for o in outcomes if self.metric.name in o.metrics]

    # For the loop

    def bad_end(self) -> int:
        return self.question.order[-1]  # the step finder moves inward by itself

    def visit(self, subjects: Sequence[Job], indices: Sequence[int]) -> None:
        for job in subjects:
            self._searches[job].visit(indices)

    def undecided(self, answers: Sequence[Answer[Stepped]]) -> Sequence[Job]:
        if not self._cores:
            return list(self._searches)
        if any(core.jumps for core in self._cores.values()):
            return []
        return [job for job, core in self._cores.items() if core.samples and core.unsteady is None]

    def turns_at(self, end: int) -> list[Turn]:
        self._worse = self._worse or self._worse_by_ends()
        for search in self._searches.values():
            search.direction = -self._worse if self.question.find == "fix" else self._worse
        return [Turn((job,)) for job in self._searches]

    def turns_inside(self, subjects: Sequence[Job]) -> list[Turn]:
        if not self._cores:
            self._worse = self._worse or self._worse_by_ends()
        for job in subjects:
            self._searches[job].direction = 0
        return [Turn((job,)) for job in subjects]

    def search(self, turn: Turn) -> list[Answer[Stepped]]:
        [job] = turn.subjects
        core = self._cores[job] = self._searches[job].run()
        if core.settled and core.jumps:
            return [Answer(turn.subjects, True, Stepped(core, jump)) for jump in core.jumps]
        return [Answer(turn.subjects, False, Stepped(core, None))]

    def is_same(self, one: Answer[Stepped], other: Answer[Stepped]) -> bool:
        a, b = one.result.jump, other.result.jump
        return a is not None and b is not None and self._place(a) == self._place(b)

    def findings(self, answers: Sequence[Answer[Stepped]], end: int | None) -> list[Found]:
        located = [(a.subjects, a.result.jump) for a in answers if a.result.jump]
        located.sort(key=lambda each: self._place(each[1]))
        found = [self._located(jobs, jump) for jobs, jump in located]
        unsettled = [job for job, core in self._cores.items() if not core.settled]
        if unsettled:
            return [*found, Found(self._unlocated(unsettled[0]))]
        best = max(self._cores, key=lambda job: len(self._cores[job].samples))
        return found or [Found(self._unlocated(best))]

    # Which way is worse

    def _worse_by_ends(self) -> int:
        """The sign of the move from `--good` to `--bad`, or 0 if they do not tell one."""
        options, backwards = self.table.options, self.table.window.reversed
        if self.metric.compare == "exact" or not (options.good and options.bad):
            return 0
        if self.question.find == "fix" and not backwards:  # the flags disagree on the bad end
            return 0
        # Cells that move in opposite ways cancel out.
        trend = sum({search.run().trend for search in self._searches.values()})
        return -trend if backwards else trend

    def _kind(self, jump: Jump) -> FindingKind:
        hashes = any(isinstance(v, str) and not v.endswith("inf") for v in (jump.old, jump.new))
        if not self._worse or hashes:
            return "changed"
        return "regression" if jump.size * self._worse > 0 else "fix"

    def _place(self, jump: Jump) -> tuple[int, int, FindingKind]:
        return jump.before, jump.after, self._kind(jump)

    # Findings

    def _located(self, jobs: Sequence[Job], jump: Jump) -> Found:
        table, job, name, kind = self.table, jobs[0], self.metric.name, self._kind(jump)
        search, core, pair = self._searches[job], self._cores[job], (jump.before, jump.after)
        old, new = (next(o for o in table.outcomes(job, i) if name in o.metrics) for i in pair)
        symptom = MetricSymptom(job, search.policy, jump, is_fix=kind == "fix")
        change = findings.change_of(table, symptom, pair, (old, new))
        later = table.after(jump.after, core.level_until(jump))
        change = replace(change, later=later, confidence=core.confidence)
        inside = range(jump.before + 1, jump.after)
        if any(index in core.samples for index in inside):
            untested = tuple(table.labels[i] for i in inside if i not in core.samples)
            change = replace(change, untested=untested, gap=messages.drift(name))
        step = MetricStep(name, jump.old, jump.new, jump.noise)
        finding = replace(self._finding(job), kind=kind, metric=step)
        others: dict[Job, Mark] = {
            other: "other" if theirs.jumps else "pass"
            for other, theirs in self._cores.items()
            if other not in jobs and theirs.settled and len(theirs.samples) > 1
        }
        found = Found(finding, change, failure=change if kind == "regression" else None)
        return found.among((j for j in self.subjects if j in jobs), others)

    def _finding(self, job: Job) -> Finding:
        search, core = self._searches[job], self._cores[job]
        notes = [messages.COLD_ONLY] if search.distrusts_warm else []
        if core.exact and core.noise:
            notes.append(messages.exact_but_noisy(self.metric.name))
        finding = findings.inconclusive(self.table, job)
        return replace(finding, trail=search.trail(), notes=tuple(notes))

    def _unlocated(self, job: Job) -> Finding:
        table, core, name = self.table, self._cores[job], self.metric.name
        measured = list(core.samples)
        finding = replace(
            self._finding(job),
            untested=tuple(table.labels[i] for i in table.extent(job) if i not in measured),
            cells=tuple(each.cell for each in self.subjects),
        )
        if stop := self._obstacle(job, core):
            return replace(finding, stop=stop)
        first, last = core.samples[measured[0]], core.samples[measured[-1]]
        step = MetricStep(name, first.level, last.level, core.noise)
        stop = messages.no_step(step, len(measured))
        finding = replace(finding, kind="no_failure", metric=step, stop=stop)
        return findings.from_first_to_last(table, job, measured, finding)

    def _obstacle(self, job: Job, core: StepFinder) -> Stop | None:
        """What keeps the builds from being compared, if anything does."""
        table, name = self.table, self.metric.name
        if core.unsteady is not None:
            return messages.unsteady(name, table.labels[core.unsteady])
        if not core.settled:
            return table.lab.spent()
        if len(core.samples) >= min(2, table.size):
            return None
        silent = [i for i in reversed(range(table.size)) if i not in core.samples]
        stop = findings.blocked(table, [job], silent)
        if stop.code != "errors" and any(table.has_verdict(job, index) for index in silent):
            return messages.too_few_readings(name)
        return stop


def first_as_good(
    table: Table, job: Job, metric: Metric, level: MetricValue
) -> tuple[str | None, str | None]:
    """The first build after a step back to this level, or else the last that is worse."""
    core = MetricSearch(table, job, MetricPolicy(metric)).run()
    if not core.settled or len(core.samples) < 2:
        return None, None
    for jump in core.jumps:
        if not is_worse(metric, level, jump.new):
            return table.labels[jump.after], None
    last = max(core.samples)
    return None, table.labels[last] if is_worse(metric, level, core.samples[last].level) else None
