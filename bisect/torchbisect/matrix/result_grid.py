"""One repro's cells by builds, filled in as outcomes arrive, beside what earlier runs saw."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

from torchbisect.failures import signatures, suites
from torchbisect.failures.changes import age, oldest_first
from torchbisect.investigate.context import Context
from torchbisect.investigate.lab import Edit, Lab, Trial
from torchbisect.investigate.targets import MetricPolicy
from torchbisect.matrix import history, known, lost
from torchbisect.matrix.history import History
from torchbisect.model.builds import Build
from torchbisect.model.plans import Job, Plan, Probe
from torchbisect.model.records import Outcome, Result, Signature
from torchbisect.plumbing.grouping import grouped
from torchbisect.plumbing.hashes import file_hash
from torchbisect.search.rules import fails_when
from torchbisect.store import Store
from torchbisect_workers.redact import redact_variables, redact_words
from torchbisect_workers.types import digest_of

GridIndex = tuple[int, int]  # the index of the build, and of the job
RECENT = 64  # results of one cell that a comparison looks through
MOST_COMPARED = 100  # distinct signatures


class Shown(NamedTuple):
    """One failure in one place."""

    at: GridIndex
    test: str
    signature: Signature


@dataclass(frozen=True)
class SharedFailure:
    """The places in a grid that show one failure."""

    signatures: tuple[Signature, ...]  # its wordings
    shown: tuple[Shown, ...]

    @property
    def indices(self) -> list[GridIndex]:
        return list(dict.fromkeys(each.at for each in self.shown))


def job_digest(job: Job) -> str:
    commands, setup = (list(map(redact_words, each)) for each in (job.commands, job.repro.setup))
    return digest_of(commands, redact_variables(job.env), job.ranks, job.timeout, setup)[:16]


class ResultGrid:
    def __init__(self, plan: Plan, context: Context, builds: Sequence[Build], store: Store) -> None:
        self.plan, self.repro = plan, plan.repro
        self.lab = Lab(context)
        self.builds = builds
        self.inputs = self.repro.inputs.digest
        picked = [context.catalog.is_picked(build) for build in builds]
        self.history = History(store, plan.repro, builds, picked)
        self.channels = self.history.channels
        self.outcomes: dict[GridIndex, Outcome] = {}
        self.passed_alone: set[str] = set()  # under `--test`, though the whole suite fails them
        plain = (replace(build, label=build.plain_label) for build in builds)
        self.known = [known.entries_for(plan.repro, build, context.catalog) for build in plain]
        self._digests = [job_digest(job) for job in plan.jobs]
        self.history_order = sorted(range(len(builds)), key=lambda i: age(builds[i]))
        self._source_digest = cache(self._read_source)

    def past(
        self,
        at: GridIndex,
        limit: int | None = RECENT,
        now: Mapping[str, Sequence[Result]] | None = None,
    ) -> list[Result]:
        """What was reported for that cell in that build's channel, and then in its kin.

        Each channel's come newest first, beginning with what `now` has of this run.
        """
        column, cell, now = at[0], self.plan.jobs[at[1]].cell, now or {}
        return [
            result
            for channel in (self.channels[column], *self.history.kin[column])
            for results in (now.get(channel, ()), self.history.stored(cell, channel, limit))
            for result in results
        ]

    def probe(self, at: GridIndex, attempt: int = 0, edits: tuple[Edit, ...] = ()) -> Probe:
        """The place's probe. A gated time is measured as a search would measure it."""
        job, build = self.lab.realise(self.plan.jobs[at[1]], Trial(self.builds[at[0]], edits))
        policies = [MetricPolicy(metric) for metric in job.repro.metrics if metric.gate]
        cold, alone = any(p.launches_cold for p in policies), any(p.alone for p in policies)
        return Probe(job, build, attempt, cold, alone)

    def results(self) -> dict[GridIndex, Result]:
        """The results so far, compared with their past: by build as given, then by cell."""
        results: dict[GridIndex, Result] = {}
        for column, entries in enumerate(self.known):
            rows = [row for row in range(len(self.plan.jobs)) if (column, row) in self.outcomes]
            plain = [self._result(column, row) for row in rows]
            marked = known.marked(plain, entries)
            results.update(zip(((column, row) for row in rows), marked, strict=True))
        for row in range(len(self.plan.jobs)):
            self._compare(row, results)
            self._mark_lost(row, results)
        return results

    def _result(self, column: int, row: int) -> Result:
        cell, outcome = self.plan.jobs[row].cell, self.outcomes[column, row]
        return Result(self.repro.name, cell, outcome, job=self._digests[row])

    def _compare(self, row: int, results: dict[GridIndex, Result]) -> None:
        now: dict[str, list[Result]] = {}
        for column in self.history_order:
            at, watched = (column, row), self.repro.metrics
            if at in results and results[at].outcome.status != "error":
                older = [r.outcome for r in now.get(self.channels[column], ()) if r.outcome.metrics]
                past = self.past(at, now=now)
                if self.builds[column].is_patched:  # its past is the plain build before it
                    past = [r for r in [results.get((column - 1, row))] if r and r.outcome.log]
                if self.plan.jobs[row].tests and results[at].outcome.status == "pass":
                    past = [r for r in past if not self._needs_company(r.outcome, results[at])]
                results[at] = history.compared(results[at], past, watched, next(iter(older), None))
                now.setdefault(self.channels[column], []).insert(0, results[at])

    def _mark_lost(self, row: int, results: dict[GridIndex, Result]) -> None:
        """Hold each build to what the run's older builds judged, and to its own history."""
        own = {c: results[c, row] for c in oldest_first(self.builds) if (c, row) in results}
        in_run: lost.Baselines = {}
        for column, result in own.items():
            at = (column, row)
            if self.builds[column].is_patched:  # its past is the plain build before it
                baselines = lost.baselines_in(own[column - 1]) if column - 1 in own else {}
            else:
                past = history.not_after(result.outcome.build, self.past(at))
                baselines = lost.in_history(result, past, self._source_digest) | in_run
                in_run = lost.baselines_in(result) | in_run
            if result.outcome.status == "skip" and result.outcome.series:
                baselines[suites.OUTSIDE] = result  # it ran, but its parity's baseline did not
            wanted = self.plan.jobs[row].tests
            result = lost.marked(result, baselines, self.known[column], wanted)
            files = dict.fromkeys(map(suites.file_of, result.outcome.tests))
            results[at] = replace(result, sources={f: self._source_digest(f) for f in files})

    def _read_source(self, file: str) -> str:
        """The digest of a file of tests. Another runner's IDs name none, so all inputs count."""
        try:
            return file_hash(str(self.repro.workdir / file))[:16]
        except (OSError, ValueError):
            return self.inputs[:16]

    def _needs_company(self, whole: Outcome, part: Result) -> bool:
        """Whether the whole suite, as it is now and on this build, failed one of these tests."""
        now = part.outcome
        is_same = (whole.build.label, whole.inputs) == (now.build.label, now.inputs)
        failed = [id for id in now.tests if is_same and suites.part(whole, id).status == "fail"]
        self.passed_alone.update(failed)
        return bool(failed)

    def record(
        self, run_id: str, results: dict[GridIndex, Result], withheld: Collection[GridIndex]
    ) -> None:
        """Make these what the next run compares with. A repeated outcome is kept once."""
        if self.plan.jobs[0].tests:  # a part of a suite says nothing of its cell
            return
        news: dict[str, list[Result]] = {}
        for at, result in results.items():
            if result.outcome.status == "error" or at in withheld or self.builds[at[0]].is_patched:
                continue
            if not (result.outcome.cached and self._is_recorded(at, result.outcome)):
                news.setdefault(self.channels[at[0]], []).append(result)
        self.history.add(run_id, news)

    def _is_recorded(self, at: GridIndex, new: Outcome) -> bool:
        previous = history.previous_of(new.build, self.past(at))
        old = previous.outcome if previous else None
        return old is not None and (old.finished, old.status) == (new.finished, new.status)

    def groups(self, found: Iterable[Shown]) -> list[SharedFailure]:
        """The distinct failures among these."""
        shown = sorted(found, key=lambda each: each.at)
        bugs = signatures.wordings((each.signature for each in shown), MOST_COMPARED)
        number = {signature.id: n for n, bug in enumerate(bugs) for signature in bug}
        members = grouped(shown, lambda each: number[each.signature.id])
        return [SharedFailure(bug, tuple(members[n])) for n, bug in enumerate(bugs)]

    def rule(self, indices: Sequence[GridIndex]) -> str | None:
        """The rule for which cells are among these places, on the newest build that has any."""
        column = max({column for column, _ in indices}, key=self.history_order.index)
        rows = {row for each, row in indices if each == column}
        # Cells that fail in another way are outside the rule too, or it would claim them.
        outside = [
            job.cell
            for row, job in enumerate(self.plan.jobs)
            if (outcome := self.outcomes.get((column, row))) and row not in rows
            if outcome.status in ("pass", "fail")
        ]
        return fails_when([self.plan.jobs[row].cell for row in sorted(rows)], outside)

    def rules(self) -> dict[str, str]:
        failed = (Shown(at, *one) for at, o in self.outcomes.items() for one in suites.failures(o))
        return {
            f"{self.repro.name}/{signature.id}": rule
            for group in self.groups(failed)
            if (rule := self.rule(group.indices))
            for signature in group.signatures
        }
