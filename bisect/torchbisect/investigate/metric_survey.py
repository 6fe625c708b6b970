"""`--metric`: each cell's steps, as findings that narrowing can take further."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from difflib import get_close_matches

from torchbisect.investigate import findings, sampling, stops
from torchbisect.investigate.findings import Found
from torchbisect.investigate.metric_search import MetricPolicy, MetricSearch
from torchbisect.investigate.symptoms import MetricSymptom
from torchbisect.investigate.targets import is_nan
from torchbisect.investigate.trail import Mark, extent
from torchbisect.investigate.trials import Trials
from torchbisect.model.errors import UsageError
from torchbisect.model.plans import BUILT_IN, Job, Metric
from torchbisect.model.records import Finding, FindingKind, MetricStep, MetricValue, Stop
from torchbisect.search.steps import Jump, StepFinder


class MetricSurvey:
    """Runs one `MetricSearch` for each cell, and joins their steps into findings."""

    def __init__(self, trials: Trials, jobs: Sequence[Job], metric: Metric) -> None:
        self.trials, self.metric = trials, metric
        self.find = trials.context.options.find or (
            "fix" if trials.window.reversed else "regression"
        )
        self.jobs = jobs
        cheapest_first = sorted(jobs, key=lambda job: job.ranks or 1)
        self.searches = [MetricSearch(trials, job, MetricPolicy(metric)) for job in cheapest_first]
        self._aim(metric.worse)

    def is_printed(self) -> bool:
        return any(self._printed(job, range(self.trials.size)) for job in self.jobs)

    def nan_at_end(self) -> list[Job]:
        """The cells that print NaN on the end that should be worse.

        Raises UsageError if the repro passes there without printing the metric.
        """
        trials = self.trials
        end = 0 if self.find == "fix" and trials.window.old_end_given else trials.size - 1
        for search in self.searches:
            search.visit([end])
        passed = [o for job in self.jobs for o in trials.outcomes(job, end) if o.status == "pass"]
        if passed and not self.is_printed():
            names = sorted({*BUILT_IN, *(name for outcome in passed for name in outcome.metrics)})
            near = get_close_matches(self.metric.name, names) or names[:12]
            raise UsageError(
                f"--metric {self.metric.name}: the repro passed on {trials.labels[end]} without "
                f"printing it. Print `{self.metric.name}=NUMBER`, give a regex under `metrics` "
                f"in the config, or try {', '.join(near)}"
            )
        return [job for job in self.jobs if any(map(is_nan, self._printed(job, [end])))]

    def nan_anywhere(self) -> list[Job]:
        every = range(self.trials.size)
        return [job for job in self.jobs if any(map(is_nan, self._printed(job, every)))]

    def search(self, skip: Collection[Job] = ()) -> list[Found]:
        searches = [search for search in self.searches if search.job not in skip]
        if self.find == "all":
            self._look_inside(searches, everywhere=True)
        cores = {search: search.run() for search in searches}
        if not self.worse and (worse := self._worse_by_ends(cores.values())):
            self._aim(worse)
            cores = {search: search.run() for search in searches}
        steady = [g for g, core in cores.items() if core.samples and core.unsteady is None]
        if steady and not any(core.jumps for core in cores.values()):
            self._look_inside(steady, everywhere=False)
            cores = {search: search.run() for search in searches}
        found = self._located(cores)
        open_questions = [g for g, core in cores.items() if not core.settled]
        if not found:
            open_questions = open_questions or [max(searches, key=lambda g: len(cores[g].samples))]
        return found + [Found(self._unlocated(g, cores[g])) for g in open_questions[:1]]

    def _aim(self, worse: int) -> None:
        """Take this as the sign of a move for the worse, and seek the steps that were asked for."""
        self.worse = worse
        for search in self.searches:
            search.direction = {"regression": worse, "fix": -worse, "all": 0}[self.find]

    def _worse_by_ends(self, cores: Iterable[StepFinder]) -> int:
        """The sign of the move from `--good` to `--bad`, or 0 if they do not tell one."""
        options, backwards = self.trials.context.options, self.trials.window.reversed
        if self.metric.compare == "exact" or not (options.good and options.bad):
            return 0
        if self.find == "fix" and not backwards:  # the flags disagree on which end is the bad one
            return 0
        # Cells that move in opposite ways cancel out.
        trend = sum({core.trend for core in cores})
        return -trend if backwards else trend

    def _printed(self, job: Job, indices: Sequence[int]) -> list[MetricValue]:
        outcomes = (outcome for index in indices for outcome in self.trials.outcomes(job, index))
        return [o.metrics[self.metric.name] for o in outcomes if self.metric.name in o.metrics]

    def _look_inside(self, searches: Sequence[MetricSearch], *, everywhere: bool) -> None:
        trials, jobs = self.trials, [search.job for search in searches]
        limit = (
            trials.context.options.max_probes // 2
            if everywhere
            else sampling.look_limit(trials, jobs)
        )
        for search in searches:
            search.direction = 0
        for batch in sampling.inside(trials, jobs, limit, survey=False):
            for search in searches:
                search.visit(batch)
            if not everywhere and any(search.run().jumps for search in searches):
                return

    def _located(self, cores: dict[MetricSearch, StepFinder]) -> list[Found]:
        """One finding for all the cells that step in the same place and direction."""
        alike: dict[tuple[int, int, FindingKind], list[tuple[MetricSearch, Jump]]] = {}
        for search, core in cores.items():
            if core.settled:
                for jump in core.jumps:
                    place = (jump.before, jump.after, self._kind(jump))
                    alike.setdefault(place, []).append((search, jump))
        found = []
        for _, members in sorted(alike.items()):
            (search, jump), moved = members[0], {search.job for search, _ in members}
            others: dict[Job, Mark] = {
                other.job: "other" if core.jumps else "pass"
                for other, core in cores.items()
                if other.job not in moved and core.settled and len(core.samples) > 1
            }
            finding, bracket, *_ = self._found(search, cores[search], jump)
            finding = findings.with_cells(finding, (j for j in self.jobs if j in moved), others)
            found.append(Found(finding, bracket))
        return found

    def _kind(self, jump: Jump) -> FindingKind:
        hashes = any(isinstance(v, str) and not v.endswith("inf") for v in (jump.old, jump.new))
        if not self.worse or hashes:
            return "changed"
        return "regression" if jump.size * self.worse > 0 else "fix"

    def _found(self, search: MetricSearch, core: StepFinder, jump: Jump) -> Found:
        trials, job, name = self.trials, search.job, self.metric.name
        old, new = (
            next(outcome for outcome in trials.outcomes(job, index) if name in outcome.metrics)
            for index in (jump.before, jump.after)
        )
        symptom = MetricSymptom(job, search.policy, jump, is_fix=self._kind(jump) == "fix")
        bracket = findings.bracket_of(trials, symptom, (jump.before, jump.after), (old, new))
        bracket = replace(bracket, later=trials.after(jump.after, core.level_until(jump)))
        inside = range(jump.before + 1, jump.after)
        if any(index in core.samples for index in inside):
            drift = f"{name} moves over this range, but in no step that stands out"
            untested = tuple(trials.labels[i] for i in inside if i not in core.samples)
            bracket = replace(bracket, untested=untested, stop=Stop("no_evidence", drift))
        finding = Finding(
            job.repro.name,
            job.cell,
            self._kind(jump),
            metric=MetricStep(name, jump.old, jump.new, jump.noise),
            confidence=core.confidence,
            trail=search.trail(),
            notes=self._notes(search, core),
        )
        return Found(finding, bracket)

    def _notes(self, search: MetricSearch, core: StepFinder) -> tuple[str, ...]:
        notes = [findings.COLD_NOTE] if search.distrusts_warm else []
        if core.exact and core.noise:
            notes.append(
                f"{self.metric.name} differs between runs of one build, so only a drift beyond "
                "that noise counted."
            )
        return tuple(notes)

    def _unlocated(self, search: MetricSearch, core: StepFinder) -> Finding:
        trials, job, name = self.trials, search.job, self.metric.name
        measured = list(core.samples)
        finding = Finding(
            job.repro.name,
            job.cell,
            "inconclusive",
            level=trials.window.level,
            untested=tuple(trials.labels[i] for i in extent(trials, job) if i not in measured),
            cells=tuple(job.cell for job in self.jobs),
            trail=search.trail(),
            notes=self._notes(search, core),
        )
        if stop := self._obstacle(job, core):
            return replace(finding, stop=stop)
        old, new = core.samples[measured[0]].level, core.samples[measured[-1]].level
        verdict = "the difference is within the noise"
        if not core.noise:
            verdict = "it did not change" if old == new else "the difference is within `rtol`"
        return replace(
            findings.ends(trials, job, measured, finding, "passes"),
            kind="no_failure",
            metric=MetricStep(name, old, new, core.noise),
            stop=Stop("answered", f"{name} was measured on {len(measured)} builds, and {verdict}"),
        )

    def _obstacle(self, job: Job, core: StepFinder) -> Stop | None:
        """What keeps the builds from being compared, if anything does."""
        trials, name = self.trials, self.metric.name
        if core.unsteady is not None:
            unsteady = f"{name} differs between runs on {trials.labels[core.unsteady]}"
            return Stop("no_evidence", f"{unsteady}, so builds cannot be compared by it")
        if not core.settled:
            return stops.spent(trials)
        if len(core.samples) >= min(2, trials.size):
            return None
        silent = [i for i in reversed(range(trials.size)) if i not in core.samples]
        stop = stops.blocked(trials, [job], silent)
        if stop.code != "errors" and any(trials.has_verdict(job, index) for index in silent):
            return Stop("no_evidence", f"{name} could be read on too few builds")
        return stop
