"""Failures as the observable: subjects that fail alike are one turn, and one is bisected."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from torchbisect.failures import signatures
from torchbisect.investigate import messages
from torchbisect.investigate.change import Found
from torchbisect.investigate.locate import boundaries, findings, sampling, stretches
from torchbisect.investigate.locate.failure_search import FailureSearch, SearchResult
from torchbisect.investigate.locate.loop import Answer, Observable, Turn, locate
from torchbisect.investigate.locate.stretches import PASSES, Border, Stretch
from torchbisect.investigate.question import Question
from torchbisect.investigate.run_log import timed_out
from torchbisect.investigate.table import Table, mark
from torchbisect.investigate.targets import FailureTarget, lacks_api
from torchbisect.model.plans import Job
from torchbisect.search import rules
from torchbisect.search.bisection import runs_to_clear
from torchbisect.search.posterior import NO_RUNS, NOTHING_KNOWN, Count, Known, total

REPEATS = 30  # probes in all for noticing a flaky failure that passed at the bad end
STEADY_RUNS = 4  # of a failure on one build
# A pass that takes over half of the time limit makes a timeout doubtful, so the search starts
# again with three times as long, at most twice.
NEAR_LIMIT, LONGER, MOST_LENGTHENINGS = 0.5, 3, 2
_MARKS = ("error", "skip", "pass", "other", "target")  # of several runs, the last of these counts


class Group(NamedTuple):
    """Subjects that fail in the same way on one build."""

    jobs: tuple[Job, ...]  # the cheapest first
    target: FailureTarget


@dataclass(frozen=True)
class FailureTurn(Turn):
    target: FailureTarget
    span: Sequence[int]  # from the build that should be good
    at: int  # the bad build on which the subjects were compared
    good: Sequence[int] = ()  # the builds that were seen to be, if it was read from stretches
    known: Known = NOTHING_KNOWN  # how often it fails outside the span
    is_from_end: bool = False


class Searched(NamedTuple):
    search: SearchResult
    at: int
    later: "Searched | None" = None  # the failure that this one turned into, and was found behind


def search(question: Question, table: Table) -> list[Found]:
    """The failures of the question's subjects."""
    return _with_enough_time(question, table, Failures)


def from_bad_end(question: Question, table: Table) -> list[Found]:
    """The question's failure alone, which its subjects are known to show on the bad end."""
    return _with_enough_time(replace(question, looks_inside=False), table, KnownFailure)


class Failures(Observable[FailureTurn, Searched]):
    def __init__(self, question: Question, table: Table, may_lengthen: bool = False) -> None:
        super().__init__(question, table)
        self.named, self._may_lengthen = question.failure, may_lengthen
        self._introduced: set[str] = set()
        self._followers: dict[Job, Sequence[Job]] = {}  # of each lead that fails on both ends

    # From the bad end

    def turns_at(self, end: int) -> list[FailureTurn]:
        if self.question.is_open_fix:  # the failure that was fixed lies somewhere further back
            return []
        return self._from_end(self._groups(self.subjects, end), end)

    def last_turns(self, answers: Sequence[Answer[Searched]], end: int | None) -> list[FailureTurn]:
        """An API's arrival, a flaky failure, or the start of one whose fix was asked for."""
        question, table = self.question, self.table
        if end is None:
            if answers:
                return []
            turns = self._settled(self.subjects, skip_old=not table.window.old_end_given)
            if not turns and self._repeat(table.size - 1):
                turns = self._settled(self.subjects)
            return turns
        if question.is_open_fix:
            return self._from_end(self._groups(self.subjects, end), end)
        if question.is_reversed and not self.named:
            too_old = [job for job in self.subjects if self._predates_api(job, end)]
            return self._from_end(groups(table, too_old, end, None), end)
        return []

    def _from_end(self, found: Sequence[Group], end: int) -> list[FailureTurn]:
        """Those that fail on the good end too go first, while it is at hand."""
        table, span = self.table, self.question.span_to(end)
        turns = [FailureTurn(jobs, target, span, end, is_from_end=True) for jobs, target in found]
        if turns and table.window.old_end_given:
            self._bisection(turns[0]).expect_good_start()
            table.ensure((turn.subjects[0], span[0], True) for turn in turns)
            turns.sort(key=lambda turn: not table.shows(turn.subjects[0], span[0], turn.target))
        return turns

    def repeat(self, end: int) -> bool:
        if self.question.is_open_fix or self._groups(self.subjects, end):
            return False
        return self._repeat(end)

    def _repeat(self, index: int) -> bool:
        """Whether a passing cell fails when it runs again, once cold: it may be flaky."""
        table, options = self.table, self.table.options
        # A suite's test is here because it has failed somewhere already.
        jobs = [job for job in self.subjects if job.test is None and self._passes(job, index)]
        clear = runs_to_clear(NO_RUNS, options.confidence)
        wanted = min(clear, options.max_probes, max(2, REPEATS // max(1, len(jobs))))
        while True:
            runs = {job: len(table.runs(job, index)) for job in jobs}
            if not (short := [j for j in jobs if runs[j] < wanted and table.lab.can_run(j)]):
                return False
            for job in short:
                table.start(job, index, cold=runs[job] == 1)
            table.finish()
            if self._groups(jobs, index):
                return True

    def _passes(self, job: Job, index: int) -> bool:
        table, target = self.table, self.named or FailureTarget()
        fails = table.shows(job, index, target) if self.named else table.failures(job, index)
        return not fails and any(map(target.passed, table.outcomes(job, index)))

    def _groups(self, jobs: Sequence[Job], index: int) -> list[Group]:
        table = self.table
        if not self.named and index < table.size - 1:
            jobs = [job for job in jobs if not self._predates_api(job, index)]
        while True:
            found = groups(table, jobs, index, self.named)
            # A cell may time out only because the others ran beside it.
            leads = (group.jobs[0] for group in found)
            doubtful = [job for job in leads if self._never_hung_alone(job, index)]
            if not doubtful or len(self.subjects) == 1:
                return found
            for job in doubtful:
                table.start(job, index, cold=True, alone=True)
            table.finish()

    def _predates_api(self, job: Job, index: int) -> bool:
        table = self.table
        return lacks_api(table.failures(job, index)) and index in sampling.too_old(table, job)

    def _never_hung_alone(self, job: Job, index: int) -> bool:
        runs = self.table.runs(job, index)
        in_company = any(timed_out(r.outcome) for r in runs) and not any(
            r.probe.alone for r in runs
        )
        return in_company and self.table.lab.can_run(job)

    # Inside the window

    def undecided(self, answers: Sequence[Answer[Searched]]) -> Sequence[Job]:
        """The leads of steady failures on both ends, and the subjects that fail on neither."""
        for answer in answers:
            result = answer.result.search
            # Where a failure is flaky, a build that passes once is no news.
            if result.kind == "always_failing" and not result.is_flaky:
                self._followers[result.job] = answer.subjects[1:]
        taken = {job for answer in answers for job in answer.subjects}
        if self.question.is_open_fix:
            failing = self._groups(self.subjects, self.table.size - 1)
            taken.update(job for group in failing for job in group.jobs)
        return [*self._followers, *(job for job in self.subjects if job not in taken)]

    def first_visits(self, subjects: Sequence[Job]) -> Iterable[object]:
        clean = [job for job in subjects if job not in self._followers]
        return sampling.between_unlike(self.table, clean) if self.named else ()

    def turns_inside(self, subjects: Sequence[Job]) -> list[FailureTurn]:
        followers = (job for lead in subjects for job in self._followers.get(lead, ()))
        return self._settled([*subjects, *followers])

    def _settled(self, jobs: Sequence[Job], *, skip_old: bool = True) -> list[FailureTurn]:
        """The turns, once a search of each adds no run: a repeat can change a build's state."""
        table, log = self.table, self.table.log
        while True:
            results, runs, cold = [], log.count, set(log.cold_only)
            for turn in self._turns(jobs, skip_old):
                result = self._bisection(turn).run()
                results.append((turn, result))
                if result.good is not None and result.bad is not None and result.settled:
                    alike = [job for job in jobs if table.shows(job, turn.span[-1], turn.target)]
                    table.survey([*turn.subjects, *alike], result.good, result.bad)
                if log.count > runs:
                    break
            distrusted = [job for job in jobs if job in log.cold_only - cold]
            if distrusted and self.question.find == "all":
                sampling.everywhere(table, distrusted, self.visit)
            elif log.count == runs:
                return _worth_telling(results)

    def _turns(self, jobs: Sequence[Job], skip_old: bool) -> Iterator[FailureTurn]:
        table, every = self.table, range(self.table.size)
        bugs = sampling.bug_numbers([s for j in jobs for i in every for s in table.failures(j, i)])
        alike: dict[tuple[int, ...], dict[Job, Border]] = {}
        for job in jobs:
            row = stretches.stretches(table, job, self.named, bugs, skip_old)
            if self.question.find != "all":
                row = stretches.without_lucky_passes(table, job, row)
            for border in self._borders(job, row):
                alike.setdefault(border.place, {})[job] = border
        for _, borders in sorted(alike.items()):
            ordered = by_cost(table, list(borders), next(iter(borders.values())).edge)
            yield self._turn(ordered, borders[ordered[0]], bugs)

    def _borders(self, job: Job, row: Sequence[Stretch]) -> list[Border]:
        """Those that the question asks about."""
        question, found = self.question, stretches.borders(row)
        if not any(stretch.is_sought for stretch in row):
            return []
        first, last = row[0], row[-1]
        if question.find == "all":
            return found or [Border(first, None, range(first.builds[0], first.builds[-1] + 1))]
        # Between two builds that fail alike, another failure is no evidence.
        if first.state == last.state and first.is_sought and PASSES not in (s.state for s in row):
            found = []
        older, newer = stretches.open_borders(self.table, job, row)
        found = [*older, *found, *newer]
        if question.find == "fix":  # what came before the last fix was not asked for
            fixes = (at for at, border in enumerate(found) if border.is_fix and border.good)
            found = found[max(fixes, default=0) :]
        nearest = max([*first.builds, *last.builds], key=question.order.index)
        return found or [Border(first, None, question.span_to(nearest))]

    def _turn(self, jobs: Sequence[Job], border: Border, bugs: Mapping[str, int]) -> FailureTurn:
        table, lead, every = self.table, jobs[0], range(self.table.size)
        shown = {s.id: s for index in reversed(every) for s in table.failures(lead, index)}
        wordings = tuple(s for s in shown.values() if bugs[s.id] in border.bad.state)
        target, elsewhere = self.named or FailureTarget(wordings), []
        for index in (index for index in every if index not in border.span):
            outcomes = table.outcomes(lead, index)
            if fails := sum(target.find(outcome) is not None for outcome in outcomes):
                # One of its failures is the reason that this build is counted at all.
                elsewhere.append(Count(fails - 1, sum(map(target.passed, outcomes))))
        good = border.good.builds if border.good else ()
        known = Known(total(elsewhere))
        return FailureTurn(tuple(jobs), target, border.span, border.edge, good, known)

    # One turn

    def search(self, turn: FailureTurn) -> list[Answer[Searched]]:
        if turn.is_from_end and self.table.window.old_end_given:
            self.table.ensure([(turn.subjects[0], turn.span[0], True)])
        if self.table.size == 1:  # no other build will show whether it is flaky
            self.table.repeat(turn.subjects[0], STEADY_RUNS, 0)
        result = self._bisection(turn).run()
        if result.kind == "no_failure":  # it was the launch or the load that failed
            return []
        *earlier, own = [result] if self.named else boundaries.split(self.table, result)
        is_moved = own is not result and not turn.is_from_end
        last = Searched(own, own.bad if is_moved and own.bad is not None else turn.at)
        parts = [*(Searched(part, part.span[-1], last) for part in earlier), last]
        return [Answer(turn.subjects[:1], part.search.located, part) for part in parts]

    def _bisection(self, turn: FailureTurn) -> FailureSearch:
        table, lead = self.table, turn.subjects[0]
        self._introduce(turn)

        def is_moot() -> bool:
            if any(table.shows(lead, index, turn.target) for index in turn.good):
                return True  # the stretches are now others
            return self._may_lengthen and _is_short_of_time(table, lead)

        is_bounded = table.window.old_end_given or self.question.find == "all" or turn.good
        is_open = not is_bounded and turn.span[0] == 0
        return FailureSearch(
            table,
            lead,
            turn.target,
            turn.span,
            open_ended=is_open,
            known=turn.known,
            is_moot=is_moot,
        )

    def _introduce(self, turn: FailureTurn) -> None:
        lead, is_fix = turn.subjects[0], turn.span[0] > turn.span[-1]
        shown = filter(None, map(turn.target.find, self.table.outcomes(lead, turn.at)))
        if signature := next(shown, None):
            line = messages.searching_for(signature, lead, is_fix=is_fix)
            if line not in self._introduced:
                self._introduced.add(line)
                self.table.say(line)

    def sharing(
        self, turn: FailureTurn, answer: Answer[Searched], others: Sequence[Job]
    ) -> Sequence[Job]:
        if later := answer.result.later:
            others = self._agreeing(later, others)
        return self._agreeing(answer.result, others)

    def _agreeing(self, searched: Searched, others: Sequence[Job]) -> Sequence[Job]:
        """The subjects that do on the last two builds what the searched one did."""
        table, result = self.table, searched.search
        target, good, bad = result.target, result.good, result.bad
        if not result.settled or bad is None:
            return others
        table.survey(others, *([bad] if good is None else [good, bad]))
        on_good_builds = result.runs.good

        def agrees(job: Job) -> bool:
            if table.out_of_time:
                return True
            if not result.is_flaky and not table.shows(job, bad, target):
                return False
            if not self.named and not boundaries.keeps_subject(
                table, job, target, bad, searched.at
            ):
                return False
            if good is None or on_good_builds.fails:  # one run of it tells nothing
                return True
            alike = FailureTarget((result.rival,)).find if result.rival else target.passed
            return not table.shows(job, good, target) and any(map(alike, table.outcomes(job, good)))

        return list(filter(agrees, others))

    def left(self, turn: FailureTurn, answers: Sequence[Answer[Searched]]) -> list[FailureTurn]:
        if not answers:
            again = groups(self.table, turn.subjects, turn.at, self.named)
            others = [g for g in again if (g.jobs[0], g.target) != (turn.subjects[0], turn.target)]
            return [replace(turn, subjects=jobs, target=target) for jobs, target in others]
        *earlier, last = answers
        turns = []
        for answer in earlier:
            part, at, _ = answer.result
            jobs = tuple(job for job in last.subjects if job not in answer.subjects)
            span = turn.span[: turn.span.index(at) + 1] if at in turn.span else part.span
            turns.append(replace(turn, subjects=jobs, target=part.target, span=span, at=at))
        turns.append(turn.only(job for job in turn.subjects if job not in last.subjects))
        return [each for each in turns if each.subjects]

    def is_same(self, one: Answer[Searched], other: Answer[Searched]) -> bool:
        a, b = one.result.search, other.result.search
        if (a.kind, {a.good, a.bad}) != (b.kind, {b.good, b.bad}):
            return False
        if not a.located and a.span[-1] != b.span[-1]:
            return False
        if a.target == b.target or (a.located and a.job is b.job and a.beside == b.beside):
            return True
        return all(map(a.target.covers, b.target.signatures)) and all(
            map(b.target.covers, a.target.signatures)
        )

    def findings(self, answers: Sequence[Answer[Searched]], end: int | None) -> list[Found]:
        table, question = self.table, self.question
        if question.find == "all":
            answers = sorted(answers, key=lambda answer: _oldest(answer.result.search))
        found = list(map(self._found, answers))
        if not found:
            found = [findings.no_failure(table, self.subjects, self.named, question.bad_end)]
        return [*found, *findings.unrun(table, self.subjects, end)]

    def _found(self, answer: Answer[Searched]) -> Found:
        result, at, _ = answer.result
        others = {
            job: max(marks, key=_MARKS.index)
            for job in self.subjects
            if job not in answer.subjects
            and (marks := [mark(result.target, o) for o in self.table.outcomes(job, at)])
        }
        own = (job for job in self.subjects if job in answer.subjects)
        return findings.of_search(self.table, result).among(own, others)


class KnownFailure(Failures):
    """The plan's other cells are not run, but count where they have outcomes."""

    def __init__(self, question: Question, table: Table, may_lengthen: bool = False) -> None:
        super().__init__(replace(question, failure=None), table, may_lengthen)
        self._target, self._failing = question.failure, question.subjects
        others = (j for j in question.plan.jobs if all(j.cell != own.cell for own in self._failing))
        self.subjects = [*self._failing, *others]

    def bad_end(self) -> int:
        end = self.question.order[-1]
        for job in self.subjects:
            self.table.recall(job, [end])
        layers = [] if self.question.is_reversed else _earlier_layers(self._failing, self.subjects)
        self.table.survey([*self._failing, *layers], end)
        return end

    def turns_at(self, end: int) -> list[FailureTurn]:
        table = self.table
        if self.question.is_reversed:
            return self._from_end(groups(table, self._failing, end, self._target), end)
        widened = [  # with what the lead's other ranks show, as ranks may race to fail
            Group(jobs, FailureTarget((*target.signatures, *table.failures(jobs[0], end))))
            for jobs, target in groups(table, self.subjects, end, self._target)
        ]
        return self._from_end(widened, end)

    def repeat(self, end: int) -> bool:
        return False

    def last_turns(self, answers: Sequence[Answer[Searched]], end: int | None) -> list[FailureTurn]:
        return []

    def findings(self, answers: Sequence[Answer[Searched]], end: int | None) -> list[Found]:
        found = list(map(self._found, answers))
        return found or [findings.no_failure(self.table, self._failing, self._target)]


def groups(
    table: Table, jobs: Sequence[Job], index: int, named: FailureTarget | None
) -> list[Group]:
    jobs = by_cost(table, jobs, index)
    if named:
        hit = tuple(job for job in jobs if table.shows(job, index, named))
        return [Group(hit, named)] if hit else []
    failures = {job: found for job in jobs if (found := table.failures(job, index))}
    bug = sampling.bug_numbers([signature for found in failures.values() for signature in found])
    members: dict[Job, list[Job]] = {}
    for job, found in failures.items():
        # Two cells belong together when each shows what the other's lowest rank shows.
        mine = {bug[s.id] for s in found}
        alike = (
            lead
            for lead in members
            if bug[failures[lead][0].id] in mine
            and bug[found[0].id] in {bug[s.id] for s in failures[lead]}
        )
        members.setdefault(next(alike, job), []).append(job)
    return [
        Group(
            tuple(cells),
            FailureTarget(signatures.one_for_each_id(s for job in cells for s in failures[job])),
        )
        for cells in members.values()
    ]


def by_cost(table: Table, jobs: Sequence[Job], index: int) -> list[Job]:
    """The jobs, cheapest first. Only a first run's seconds count, coarsely, so a resume agrees."""

    def cost(job: Job) -> tuple[int, int]:
        seconds = next((outcome.seconds for outcome in table.outcomes(job, index)), 0.0)
        return job.ranks or 1, int(math.log(max(seconds, 10) / 10, 3))

    return sorted(jobs, key=cost)


def _worth_telling(results: Sequence[tuple[FailureTurn, SearchResult]]) -> list[FailureTurn]:
    """What is left unlocated beside a change is the rest of a flaky stretch."""
    changed = {job for turn, result in results if result.located for job in turn.subjects}
    return [
        turn
        for turn, result in results
        if result.kind != "no_failure"
        and not (result.kind == "always_failing" and result.job in changed)
    ]


def _oldest(result: SearchResult) -> int:
    return min((at for at in (result.good, result.bad) if at is not None), default=0)


def _earlier_layers(jobs: Sequence[Job], cells: Sequence[Job]) -> list[Job]:
    """The cells that differ from a failing one only in compiling less."""
    order = list(rules.LAYERS)
    return [
        other
        for job in jobs
        if job.cell.get("compile") in order
        for other in cells
        if other.cell.get("compile") in order[: order.index(job.cell["compile"])]
        and {**other.cell, "compile": ""} == {**job.cell, "compile": ""}
    ]


# A slow run can look like a hang


def _with_enough_time(
    question: Question, table: Table, observable: Callable[[Question, Table, bool], Failures]
) -> list[Found]:
    given = used = list(question.subjects)
    for tries_left in reversed(range(MOST_LENGTHENINGS + 1)):
        found = locate(observable(replace(question, subjects=used), table, tries_left > 0))
        short = [job for job in used if tries_left and _is_short_of_time(table, job)]
        if not short:
            break
        used = [replace(j, timeout=j.timeout * LONGER) if j in short else j for j in used]
    lengthened = [(old, new) for old, new in zip(given, used, strict=True) if old is not new]
    for at, one in enumerate(found):
        if pair := next((p for p in lengthened if p[0].cell in one.finding.cells), None):
            found[at] = one.noting(*_lengthening_notes(table, *pair))
    return found


def _is_short_of_time(table: Table, job: Job) -> bool:
    """Whether the job needs a longer limit before its timeouts can be called hangs."""
    outcomes = [outcome for index in range(table.size) for outcome in table.outcomes(job, index)]
    slowest = max((o.seconds for o in outcomes if o.status == "pass"), default=0)
    return slowest > NEAR_LIMIT * job.timeout and any(map(timed_out, outcomes))


def _lengthening_notes(table: Table, given: Job, used: Job) -> Iterator[str]:
    """What the longer limit was for, and which build turned out to be only slow."""
    yield messages.lengthened(given.timeout, used.timeout)
    passes: dict[str, float] = {}
    for index, label in enumerate(table.labels):
        outcomes = [*table.outcomes(given, index), *table.outcomes(used, index)]
        if seconds := [outcome.seconds for outcome in outcomes if outcome.status == "pass"]:
            passes[label] = min(seconds)
    if slow := [label for label, seconds in passes.items() if seconds > given.timeout]:
        yield messages.slowdown(passes, slow[0], min(passes, key=passes.__getitem__))
