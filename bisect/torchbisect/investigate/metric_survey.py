"""`--metric`: each cell's steps, as findings that narrowing can take further."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from difflib import get_close_matches
from typing import NamedTuple

from torchbisect.investigate import findings, sweep
from torchbisect.investigate.line import Line
from torchbisect.investigate.metric_search import BUILT_IN, MetricPolicy, MetricSearch
from torchbisect.investigate.symptoms import FailureBoundary, MetricBoundary
from torchbisect.investigate.targets import is_nan
from torchbisect.model.errors import UsageError
from torchbisect.model.plans import Job, Metric
from torchbisect.model.records import Finding, FindingKind, MetricStep, MetricValue
from torchbisect.search.steps import Jump, StepFinder


class Found(NamedTuple):
    finding: Finding
    boundary: FailureBoundary | MetricBoundary | None = None  # if it was located


class MetricSurvey:
    def __init__(self, line: Line, jobs: Sequence[Job], metric: Metric) -> None:
        self.line, self.metric = line, metric
        self.find = line.context.options.find or ("fix" if line.window.reversed else "regression")
        self.worse = {"lower": 1, "higher": -1, "exact": 0}[metric.compare]
        direction = {"regression": self.worse, "fix": -self.worse, "all": 0}[self.find]
        self.jobs = jobs
        cheapest_first = sorted(jobs, key=lambda job: job.ranks or 1)
        self.gauges = [
            MetricSearch(line, job, MetricPolicy(metric), direction) for job in cheapest_first
        ]

    def is_printed(self) -> bool:
        return any(self._printed(job, range(self.line.size)) for job in self.jobs)

    def nan_at_end(self) -> list[Job]:
        """Reads every cell on the end that should be worse, and checks the metric's name there."""
        line = self.line
        end = 0 if self.find == "fix" and line.window.old_end_given else line.size - 1
        for gauge in self.gauges:
            gauge.visit([end])
        passed = [o for job in self.jobs for o in line.outcomes(job, end) if o.status == "pass"]
        if passed and not self.is_printed():
            names = sorted({*BUILT_IN, *(name for outcome in passed for name in outcome.metrics)})
            near = get_close_matches(self.metric.name, names) or names[:12]
            raise UsageError(
                f"--metric {self.metric.name}: the repro passed on {line.labels[end]} without "
                f"printing it. Print `{self.metric.name}=NUMBER`, give a regex under `metrics` "
                f"in the config, or try {', '.join(near)}"
            )
        return [job for job in self.jobs if any(map(is_nan, self._printed(job, [end])))]

    def nan_anywhere(self) -> list[Job]:
        every = range(self.line.size)
        return [job for job in self.jobs if any(map(is_nan, self._printed(job, every)))]

    def search(self, skip: Collection[Job] = ()) -> list[Found]:
        gauges = [gauge for gauge in self.gauges if gauge.job not in skip]
        if self.find == "all":
            self._look_inside(gauges, everywhere=True)
        cores = {gauge: gauge.run() for gauge in gauges}
        steady = [g for g, core in cores.items() if core.samples and core.unsteady is None]
        if steady and not any(core.jumps for core in cores.values()):
            self._look_inside(steady, everywhere=False)
            cores = {gauge: gauge.run() for gauge in gauges}
        found = self._located(cores)
        open_questions = [g for g, core in cores.items() if not core.settled]
        if not found:
            open_questions = open_questions or [max(gauges, key=lambda g: len(cores[g].samples))]
        return found + [Found(self._unlocated(g, cores[g])) for g in open_questions[:1]]

    def _printed(self, job: Job, indices: Sequence[int]) -> list[MetricValue]:
        outcomes = (outcome for index in indices for outcome in self.line.outcomes(job, index))
        return [o.metrics[self.metric.name] for o in outcomes if self.metric.name in o.metrics]

    def _look_inside(self, gauges: Sequence[MetricSearch], *, everywhere: bool) -> None:
        line, jobs = self.line, [gauge.job for gauge in gauges]
        limit = line.context.options.max_probes // 2 if everywhere else sweep.look_limit(line, jobs)
        for gauge in gauges:
            gauge.direction = 0
        for batch in sweep.inside(line, jobs, limit, survey=False):
            for gauge in gauges:
                gauge.visit(batch)
            if not everywhere and any(gauge.run().jumps for gauge in gauges):
                return

    def _located(self, cores: dict[MetricSearch, StepFinder]) -> list[Found]:
        """Cells that step in the same place and direction are one finding."""
        alike: dict[tuple[int, int, FindingKind], list[tuple[MetricSearch, Jump]]] = {}
        for gauge, core in cores.items():
            for jump in core.jumps if core.settled else ():
                place = (jump.before, jump.after, self._kind(jump))
                alike.setdefault(place, []).append((gauge, jump))
        found = []
        for _, members in sorted(alike.items()):
            (gauge, jump), moved = members[0], {gauge.job for gauge, _ in members}
            others: dict[Job, findings.Mark] = {
                other.job: "other" if core.jumps else "pass"
                for other, core in cores.items()
                if other.job not in moved and core.settled and len(core.samples) > 1
            }
            finding = self._finding(gauge, cores[gauge], jump)
            finding = findings.with_cells(finding, (j for j in self.jobs if j in moved), others)
            boundary = MetricBoundary(self.line.ledger, gauge.job, gauge.way, jump)
            found.append(Found(finding, boundary))
        return found

    def _kind(self, jump: Jump) -> FindingKind:
        hashes = any(isinstance(v, str) and not v.endswith("inf") for v in (jump.old, jump.new))
        if not self.worse or hashes:
            return "changed"
        return "regression" if jump.size * self.worse > 0 else "fix"

    def _finding(self, gauge: MetricSearch, core: StepFinder, jump: Jump) -> Finding:
        line, job, name = self.line, gauge.job, self.metric.name
        old, new = (
            next(outcome for outcome in line.outcomes(job, index) if name in outcome.metrics)
            for index in (jump.before, jump.after)
        )
        finding = findings.between(line, job, jump.before, jump.after, (old, new))
        inside = range(jump.before + 1, jump.after)
        if any(index in core.samples for index in inside):
            finding = replace(
                finding,
                untested=tuple(line.labels[i] for i in inside if i not in core.samples),
                stopped_because=f"{name} moves over this range, but in no step that stands out",
            )
        return replace(
            finding,
            kind=self._kind(jump),
            metric=MetricStep(name, jump.old, jump.new, jump.noise),
            confidence=core.confidence,
            trail=gauge.trail(),
            notes=self._notes(gauge, core),
        )

    def _notes(self, gauge: MetricSearch, core: StepFinder) -> tuple[str, ...]:
        notes = [findings.COLD_NOTE] if gauge.distrusts_warm else []
        if core.exact and core.noise:
            notes.append(
                f"{self.metric.name} differs between runs of one build, so only a drift beyond "
                "that noise counted."
            )
        return tuple(notes)

    def _unlocated(self, gauge: MetricSearch, core: StepFinder) -> Finding:
        line, job, name = self.line, gauge.job, self.metric.name
        measured = list(core.samples)
        finding = Finding(
            job.repro.name,
            job.cell,
            "inconclusive",
            level=line.window.level,
            untested=tuple(line.labels[i] for i in findings.extent(line, job) if i not in measured),
            cells=tuple(job.cell for job in self.jobs),
            trail=gauge.trail(),
            notes=self._notes(gauge, core),
        )
        if reason := self._obstacle(job, core):
            return replace(finding, stopped_because=reason)
        old, new = core.samples[measured[0]].level, core.samples[measured[-1]].level
        verdict = "the difference is within the noise"
        if not core.noise:
            verdict = "it did not change" if old == new else "the difference is within `rtol`"
        return replace(
            findings.ends(line, job, measured, finding, "passes"),
            kind="no_failure",
            metric=MetricStep(name, old, new, core.noise),
            stopped_because=f"{name} was measured on {len(measured)} builds, and {verdict}",
        )

    def _obstacle(self, job: Job, core: StepFinder) -> str:
        line, name = self.line, self.metric.name
        if core.unsteady is not None:
            label = line.labels[core.unsteady]
            return f"{name} differs between runs on {label}, so builds cannot be compared by it"
        if not core.settled:
            return findings.spent(line)
        if len(core.samples) < min(2, line.size):
            silent = [i for i in reversed(range(line.size)) if i not in core.samples]
            reason = findings.blocked(line, [job], silent)
            unprinted = any(line.has_verdict(job, index) for index in silent)
            infra = reason.startswith(findings.INFRASTRUCTURE)
            return f"{name} could be read on too few builds" if unprinted and not infra else reason
        return ""
