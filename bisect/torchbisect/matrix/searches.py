"""`--bisect`: searches each new failure once, from the last build where its cell passed."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Literal

from torchbisect.failures import changes, metrics, signatures, suites
from torchbisect.failures.changes import age
from torchbisect.history.differences import Differences, conditions_of, differences
from torchbisect.matrix import history
from torchbisect.matrix.result_grid import GridIndex, ResultGrid, SharedFailure, Shown, job_digest
from torchbisect.model.builds import Build
from torchbisect.model.errors import InfraError, OutOfBudgetError, UsageError
from torchbisect.model.plans import Job, Probe
from torchbisect.model.records import (
    LOCATED,
    Cause,
    Finding,
    News,
    Outcome,
    PastSearch,
    Result,
    Signature,
    Stop,
)
from torchbisect.model.words import count
from torchbisect.plumbing.grouping import grouped
from torchbisect.store import Store
from torchbisect_workers.types import digest_of

if TYPE_CHECKING:
    from torchbisect.investigate.flow import Investigation

MOST_SEARCHES = 50  # of one repro in one run
MOST_REMEMBERED = 200
OLD_BUILDS_TRIED = 3  # a nightly that passed may have left the index


class Searches:
    """One repro's searches. None is remembered until `record`, when it will also be reported."""

    def __init__(self, grid: ResultGrid, results: dict[GridIndex, Result], store: Store) -> None:
        self.findings: list[Finding] = []
        self.notes: list[str] = []
        self.unfinished: set[GridIndex] = set()
        self._grid, self._lab, self._plan = grid, grid.lab, grid.plan
        self._results = results
        self._store = store
        self._changes: dict[Shown, News | None] = {}  # of each unexpected failure
        self._searched: dict[str, list[PastSearch]] = {}
        self._begun = 0
        self._of_suites: dict[object, Investigation] = {}

    def run(self, run_id: str) -> Iterator[None]:
        """Search each unexpected failure that has not been searched, and yield after each."""
        grid, repro = self._grid, self._plan.repro
        for at, result in self._results.items():
            for test, signature, standing in changes.failures(result):
                if not standing.expected:
                    self._changes[Shown(at, test, signature)] = standing.change
        by_family = grouped(self._changes, lambda shown: grid.history.family(shown.at[0]))
        for channels, shown in by_family.items():
            keys = [digest_of(repro.scope, repro.name, channel) for channel in channels]
            searched = list(
                dict.fromkeys(s for key in keys for s in self._store.past_searches(key))
            )
            self._searched |= dict.fromkeys(keys, searched)
            for group in grid.groups(shown):
                self._search_if_new(group, searched, run_id)
                yield
        if self._begun > MOST_SEARCHES:
            left = count(self._begun - MOST_SEARCHES, "more failure")
            self.notes.append(f"{repro.name}: {left} will be bisected by later runs")

    def record(self) -> None:
        for key, searched in self._searched.items():
            self._store.save_past_searches(key, searched[-MOST_REMEMBERED:])

    def _search_if_new(self, group: SharedFailure, searched: list[PastSearch], run_id: str) -> None:
        passes = {shown: found for shown in group.shown if (found := self._passes(shown))}
        title = f"{self._plan.repro.name}: {group.signatures[0].type}"
        if not passes:
            self._note_no_start(group, title)
            return
        marks = frozenset(_mark(found[0], shown.test) for shown, found in passes.items())
        inputs = self._grid.inputs
        is_edited = any(found[0].outcome.inputs != inputs for found in passes.values())
        if not self._is_upgrade(group) and self._was_searched(
            group, marks, searched, title, is_edited
        ):
            return
        self._begun += 1
        if self._begun > MOST_SEARCHES:
            return
        try:
            findings, out_of_budget = self._search(group, passes)
        except OutOfBudgetError:
            self._postpone(passes, title)
        except InfraError as error:
            self.notes.append(
                f"{title} could not be bisected, and the next run tries again: {error}"
            )
        else:
            self._keep(findings)
            if out_of_budget:
                self._postpone(passes, title)
            elif not any(map(_was_prevented, findings)):
                answer = f"run {run_id}: {'; '.join(map(_answer, findings))}"
                signature = replace(group.signatures[0], traceback="")
                searched.append(PastSearch(signature, marks, answer))

    def _keep(self, findings: Iterable[Finding]) -> None:
        """The search for one rank's failure may find another's again."""

        def what(finding: Finding) -> object:
            symptom = finding.signature and finding.signature.id, finding.metric, finding.tests
            return finding.kind, finding.cell, finding.before, finding.after, symptom

        told = list(map(what, self.findings))
        self.findings += [finding for finding in findings if what(finding) not in told]

    def _was_searched(
        self,
        group: SharedFailure,
        marks: frozenset[str],
        searched: list[PastSearch],
        title: str,
        is_edited: bool,
    ) -> bool:
        """Whether an earlier run has the answer, which a note then names."""
        is_old = all(self._changes[shown] == "still" for shown in group.shown)
        same = signatures.same if is_old else signatures.same_subject
        # Each test is searched once, though it may join a failure that others began.
        has_news = not is_old and any(shown.test for shown in group.shown)
        for index, old in enumerate(searched):
            alike = (same(old.signature, each) for each in group.signatures)
            is_covered = marks <= old.last_passes if has_news else marks & old.last_passes
            if is_covered and any(alike):
                searched[index] = replace(old, last_passes=old.last_passes | marks)
                doubt = ". Its files have changed since it last passed, so that may not hold now"
                self.notes.append(
                    f"{title} was bisected in {old.answer}{doubt if is_edited else ''}"
                )
                return True
        return False

    def _is_upgrade(self, group: SharedFailure) -> bool:
        """Whether an older build of this very run is free of the failure."""
        order, results = self._grid.history_order, self._results
        return any(
            (column, shown.at[1]) in results and self._is_clear(results[column, shown.at[1]], shown)
            for shown in group.shown
            for column in order[: order.index(shown.at[0])]
        )

    def _postpone(self, places: Iterable[Shown], title: str) -> None:
        self.unfinished.update(shown.at for shown in places)
        self.notes.append(f"{title}: the budget ran out; the next run goes on with its search")

    def _note_no_start(self, group: SharedFailure, title: str) -> None:
        if any(self._changes[shown] != "still" for shown in group.shown):
            self.notes.append(
                f"{title} was not bisected: no earlier build is known to pass in its cells. "
                "`bisect start` looks for one"
            )

    def _passes(self, shown: Shown) -> list[Result]:
        """The results without the failure in this channel up to this build, the nearest first."""
        grid, at = self._grid, shown.at
        column, row = at
        now: dict[str, list[Result]] = {}
        for other in reversed(range(len(grid.builds))):
            is_ordered = other < column or grid.builds[other].kind != "commit"
            if is_ordered and (other, row) in self._results:
                now.setdefault(grid.channels[other], []).append(self._results[other, row])
        past = history.not_after(self._results[at].outcome.build, grid.past(at, None, now))
        return [result for result in past if self._is_clear(result, shown)]

    def _is_clear(self, result: Result, shown: Shown) -> bool:
        """Whether it passed, or had only failures that go on beside this one."""
        then = suites.part(result.outcome, shown.test)
        if shown.test and not result.outcome.tests:  # it has one result for all its tests
            then = result.outcome
        if then.status != "fail" or shown.test:
            return then.status == "pass"
        beside = [s for s in suites.outside(self._grid.outcomes[shown.at]) if s != shown.signature]
        return all(any(signatures.same(a, b) for b in beside) for a in then.signatures)

    def _search(
        self, group: SharedFailure, passes: dict[Shown, list[Result]]
    ) -> tuple[Sequence[Finding], bool]:
        """The findings for one failure, and whether the budget cut them short."""
        grid = self._grid
        # The first build that shows it, and on that the cells with the latest pass.
        column = min((shown.at[0] for shown in passes), key=lambda c: age(grid.builds[c]))
        places = [shown for shown in passes if shown.at[0] == column]
        latest = max((passes[shown][0].outcome.build for shown in places), key=age)
        places = [shown for shown in places if passes[shown][0].build.label == latest.label]
        cheapest = min(places, key=lambda shown: self._cost(shown.at))
        job, bad, signature = (
            grid.plan.jobs[cheapest.at[1]],
            grid.builds[column],
            cheapest.signature,
        )
        finding = Finding(
            job.repro.name,
            job.cell,
            "inconclusive",
            signature,
            level=_level(bad),
            fails_when=grid.rule(group.indices),
            cells=tuple(grid.plan.jobs[row].cell for each, row in group.indices if each == column),
            tests=tuple(dict.fromkeys(shown.test for shown in (cheapest, *places) if shown.test)),
        )
        then, good, now = self._run_again(job, passes[cheapest])
        if self._fails_alike(job, good, (then.outcome, now), cheapest):
            return self._beside_torch(finding, places, then, (good, now))
        if good.spec == bad.spec:
            why = f"{bad.label} did not repeat the failure: it is flaky, so use `bisect start`"
            return [replace(finding, stop=Stop("no_evidence", why))], False
        found = self._between(places, signature, good, bad, now)
        return self._with_fixes(found.findings, group), found.out_of_budget

    def _beside_torch(
        self, finding: Finding, places: Sequence[Shown], then: Result, again: tuple[Build, Outcome]
    ) -> tuple[Sequence[Finding], bool]:
        """The torch that passed then fails now: search the revisions and locks since."""
        from torchbisect.investigate.project_sides import recorded_sides

        grid, (torch, now) = self._grid, again
        job = next(job for job in grid.plan.jobs if job.cell == finding.cell)
        packages = {each.lock: self._lab.packages(each) for each in (then.outcome, now)}
        conditions = conditions_of(then.outcome, then.job), conditions_of(now, job_digest(job))
        told = _not_torch(
            finding, then.outcome, now, differences(*conditions, packages.__getitem__)
        )
        try:
            sides = recorded_sides(grid.lab.context, grid.plan, torch, then.outcome, now)
        except (InfraError, UsageError) as error:
            return [
                replace(told, notes=(*told.notes, f"Commits were not searched: {error}"))
            ], False
        if sides is None:
            return [told], False
        assert finding.signature
        found = self._between(places, finding.signature, *sides, now)
        is_located = any(each.kind in ("regression", "changed") for each in found.findings)
        return found.findings if is_located else [told], found.out_of_budget

    def _between(
        self, places: Sequence[Shown], signature: Signature, good: Build, bad: Build, now: Outcome
    ) -> "Investigation":
        from torchbisect.investigate import flow  # most runs need no search

        context, plan = self._lab.context, self._plan
        jobs = list(dict.fromkeys(plan.jobs[shown.at[1]] for shown in places))
        if metric := metrics.gated_by(signature, plan.repro.metrics):
            return flow.investigate_metric(context, plan, jobs, metric.name, good, bad)
        if now.tests or any(self._grid.outcomes[shown.at].tests for shown in places):
            return self._of_suite(places, good, bad)
        return flow.investigate_failure(context, plan, jobs, signature, good, bad)

    def _of_suite(self, places: Sequence[Shown], good: Build, bad: Build) -> "Investigation":
        """These tests' part of one search for all that fail in their cells, which shares probes."""
        from torchbisect.investigate import flow

        grid, cells = self._grid, tuple(dict.fromkeys(shown.at for shown in places))
        own, jobs = {shown.test for shown in places}, [grid.plan.jobs[row] for _, row in cells]
        if (cells, good) not in self._of_suites:
            news = (shown for shown, change in self._changes.items() if change != "still")
            tests = own | {shown.test for shown in news if shown.at in cells}
            self._of_suites[cells, good] = flow.investigate_failure(
                grid.lab.context, grid.plan, jobs, places[0].signature, good, bad, tests
            )
        whole = self._of_suites[cells, good]
        findings = tuple(f for f in whole.findings if own.intersection(f.tests or [suites.OUTSIDE]))
        if findings or whole.out_of_budget:
            return replace(whole, findings=findings)
        signature = places[0].signature  # an old failure that was never searched, or a flaky one
        return flow.investigate_failure(
            grid.lab.context, grid.plan, jobs, signature, good, bad, own
        )

    def _with_fixes(self, findings: Sequence[Finding], group: SharedFailure) -> list[Finding]:
        """In an upgrade, each says whether a later release has its fix."""
        from torchbisect.investigate import flow

        grid, findings = self._grid, list(findings)
        bad = min((grid.builds[column] for column, _ in group.indices), key=age)
        for at, one in enumerate(findings if bad.kind == "release" else ()):
            is_open = one.kind in ("regression", "changed") and not one.fixed_in
            if is_open and self._is_upgrade(group):
                with suppress(OutOfBudgetError, InfraError):  # the finding stands without it
                    findings[at] = flow.with_later_releases(grid.lab.context, grid.plan, one, bad)
        return findings

    def _run_again(self, job: Job, passes: list[Result]) -> tuple[Result, Build, Outcome]:
        """The nearest pass whose build can still be tested, and what that does today."""
        reasons: dict[str, str] = {}
        for then in passes:
            label = then.build.label
            if label in reasons or len(reasons) == OLD_BUILDS_TRIED:
                continue
            for good in self._listed(then.build):
                self._lab.say(f"running {label} again, where {job.repro.name} last passed")
                [now] = self._lab.run([Probe(job, good, fresh=True, cold=True)])
                if now.status in ("pass", "fail"):
                    return then, good, now
                reasons[label] = f"{label}, which passed before, cannot be tested now: {now.reason}"
        raise InfraError(next(iter(reasons.values())))

    def _fails_alike(
        self, job: Job, good: Build, outcomes: tuple[Outcome, Outcome], shown: Shown
    ) -> bool:
        """Whether the old build shows that very failure, twice. Nothing less clears torch.

        `outcomes` are what it did then, and what it does now.
        """
        then, now = outcomes
        metric = metrics.gated_by(shown.signature, job.repro.metrics)

        def shows(outcome: Outcome) -> bool:
            if metric:
                bad = self._grid.outcomes[shown.at]
                old, new, worst = (o.metrics.get(metric.name, "nan") for o in (then, outcome, bad))
                return metrics.is_worse(metric, old, new) and not metrics.is_worse(
                    metric, new, worst
                )
            seen = suites.part(outcome, shown.test).signatures
            return any(signatures.same_subject(shown.signature, each) for each in seen)

        again = Probe(job, good, attempt=1, fresh=True, cold=True)
        return shows(now) and shows(self._lab.run([again])[0])

    def _cost(self, at: GridIndex) -> float:
        return self._grid.outcomes[at].seconds * (self._plan.jobs[at[1]].ranks or 1)

    def _listed(self, build: Build) -> list[Build]:
        """The build as the index lists it today, or as stored if the index has dropped it.

        The variant that would be picked now comes next, as the index or the GPU may be another.
        """
        listed = []
        if build.kind in ("release", "nightly"):
            for spec in (build.spec, build.label):
                with suppress(UsageError, InfraError):
                    listed.append(self._lab.catalog.resolve(spec))
        return list(dict.fromkeys(each for each in listed if not each.unavailable)) or [build]


def _mark(last_pass: Result, test: str) -> str:
    outcome = last_pass.outcome
    return digest_of(last_pass.cell, outcome.build.label, outcome.inputs, *filter(None, [test]))[
        :12
    ]


def _level(build: Build) -> Literal["release", "nightly", "commit"]:
    return build.kind if build.kind == "nightly" or build.kind == "commit" else "release"


def _was_prevented(finding: Finding) -> bool:
    errors = any("error" in step.probes for step in finding.trail)
    return finding.stop.code == "errors" or (finding.kind == "inconclusive" and errors)


def _answer(finding: Finding) -> str:
    if finding.culprit and finding.culprit.commit:
        return f"commit {finding.culprit.commit[:12]}"
    if finding.kind not in LOCATED:
        return ": ".join(filter(None, (finding.kind.replace("_", " "), finding.stop.text)))
    if finding.before != finding.after:
        whose = f"{finding.package} " if finding.package and finding.torch_is_held else ""
        return f"between {whose}{finding.before} and {finding.after}"
    return finding.stop.text


# Why a build that used to pass fails now, when torch cannot be the reason


def _reasons(changed: Differences) -> dict[Cause, str]:
    found: dict[Cause, str] = {}
    if changed.files:
        moved = " ({:.12} to {:.12})".format(*changed.revision) if changed.revision else ""
        found["project"] = f"the repro's files changed{moved}"
    elif changed.job:
        found["project"] = "the config changed what this cell runs"
    if changed.packages or changed.unknown_packages:
        names = ", ".join(list(changed.packages)[:8]) or "another lock"
        found["package"] = f"packages changed ({names})"
    if changed.machine:
        found["machine"] = "the machine changed from {} to {}".format(*changed.machine)
    return found


def _not_torch(finding: Finding, then: Outcome, now: Outcome, changed: Differences) -> Finding:
    """What is known if no search of revisions and locks tells more."""
    found = _reasons(changed) or {
        "machine": "its files and packages are the same, so something else on the machine changed"
    }
    label, packages = now.build.label, changed.packages
    advice = "Undo one of these changes and run again to tell them apart."
    settle = (advice,) if len(found) > 1 else ()
    return replace(
        finding,
        kind="regression",
        cause=next(iter(found)) if len(found) == 1 else "unknown",
        before=label,
        after=label,
        before_build=then.build,
        after_build=now.build,
        package_changes=packages,
        package=next(iter(packages)) if len(packages) == len(found) == 1 else None,
        stop=Stop("not_torch", f"{label} passed before and fails now: {'; '.join(found.values())}"),
        notes=settle,
    )
