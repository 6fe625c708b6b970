"""Tests as the observable: which of them changed, a search for a few of each kind, and the rest."""

from collections.abc import Collection, Container, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from torchbisect.failures import signatures, suites
from torchbisect.investigate import messages
from torchbisect.investigate.change import Change, Found
from torchbisect.investigate.lab import OutOfProbesError
from torchbisect.investigate.locate import failures, findings, sampling
from torchbisect.investigate.locate.isolation import Isolation, Overview, Profile, is_steady
from torchbisect.investigate.locate.loop import Answer, Observable, Turn, locate
from torchbisect.investigate.question import Question
from torchbisect.investigate.suite_queue import subject_of
from torchbisect.investigate.table import Mark, Table
from torchbisect.investigate.targets import FailureTarget
from torchbisect.model.builds import Window
from torchbisect.model.errors import OutOfBudgetError
from torchbisect.model.plans import Job
from torchbisect.model.records import cell_text
from torchbisect.plumbing.grouping import grouped
from torchbisect_workers.inside.pytest_ids import Patterns

MOST_KINDS = 50  # of failure, in one round
SAMPLES = (3, 10, 30)  # tests of each kind that are searched, in each round

Test = tuple[Job, str]  # in one cell
Kind = tuple[Job, Profile]  # tests that nothing has told apart yet


@dataclass(frozen=True)
class Round(Turn):
    number: int = 0


def search(question: Question, table: Table) -> list[Found] | None:
    """What changed for each test. None if it is no suite, after only runs that a cell needs too."""
    jobs, only = question.subjects, None
    if jobs[0].repro.script or not jobs[0].commands:
        return None
    if question.find == "all":
        sampling.everywhere(table, jobs, lambda each, indices: table.survey(each, *indices))
        return locate(Suite(question, table, None)) if _has_tests(table, jobs) else None
    if (end := sampling.bad_end(question, table)) is None:
        return None
    if jobs[0].tests and (whole := _if_only_in_whole_suite(table, jobs, end)):
        jobs, only = whole, Patterns(jobs[0].tests)
    if table.window.old_end_given:
        # A suite that cannot even start on this end shows its tests only on the other.
        failing, good = failures.groups(table, jobs, end, question.failure), question.order[0]
        table.ensure((group.jobs[0], good, True) for group in failing[:1])
        if _has_tests(table, jobs):
            table.survey([job for job in jobs if table.failures(job, end)], good)
    if not _has_tests(table, jobs):
        return None
    found = locate(Suite(replace(question, subjects=jobs), table, end, only))
    return [*found, *findings.unrun(table, jobs, end)]


def between_ends(question: Question, table: Table, tests: Collection[str]) -> list[Found]:
    """What changed for these tests of the question's cells, which are known to differ."""
    cells, ends = question.plan.jobs, (0, table.size - 1)
    table.survey(question.subjects, *ends)
    for job in cells:  # for the rule of where it fails
        table.recall(job, ends)
    whole = replace(question, subjects=cells, looks_inside=False, bad_end_given=False)
    return locate(Suite(whole, table, question.order[-1], set(tests)))


def _has_tests(table: Table, jobs: Sequence[Job]) -> bool:
    return any(o.tests for job in jobs for i in range(table.size) for o in table.outcomes(job, i))


def _if_only_in_whole_suite(table: Table, jobs: Sequence[Job], end: int) -> list[Job]:
    """The whole suite's jobs, if the tests of `--test` pass here, and fail among the rest."""
    if jobs[0].junit or any(table.failures(job, end) for job in jobs):
        return []
    whole, chosen = [replace(job, tests=()) for job in jobs], Patterns(jobs[0].tests)
    table.survey(whole, end)
    outcomes = (outcome for job in whole for outcome in table.outcomes(job, end))
    failed = (id for outcome in outcomes for id, _ in suites.failures(outcome))
    return whole if any(id in chosen for id in failed) else []


class Suite(Observable[Round, Found]):
    """The table is filled by runs of whole cells. A turn's subjects are jobs of one test each."""

    def __init__(
        self, question: Question, table: Table, end: int | None, only: Container[str] | None = None
    ) -> None:
        """With `only`, the other tests are run but not searched."""
        super().__init__(question, table)
        self._end, self._only, self._queue = end, only, table.lab.queue
        self._isolation = Isolation(table)
        self._overview = Overview(table, self.subjects, question.failure)
        self._jobs: dict[Test, Job] = {}
        self._tests: dict[object, Test] = {}  # by subject, as a longer time limit makes a new job
        self._searched: set[Job] = set()
        self._taken: set[Test] = set()

    # Which tests changed

    def bad_end(self) -> int | None:
        return self._end

    def repeat(self, end: int) -> bool:
        table = self.table
        if self.question.is_open_fix or not self.question.looks_inside:
            return False
        for job in self.subjects:
            if not any(run.probe.cold for run in table.runs(job, end)):
                table.start(job, end, cold=True)
        table.finish()
        self._read_again()
        return True

    def turns_at(self, end: int) -> list[Round]:
        if self.question.is_open_fix:
            return []
        return self._turn(test for test, profile in self._changed() if dict(profile).get(end))

    def turns_inside(self, subjects: Sequence[Job]) -> list[Round]:
        self._read_again()
        if self.question.is_open_fix:  # only a test that has begun to pass will do
            return self._turn(test for test, profile in self._changed() if not profile[-1][1])
        return self._turn(test for test, _ in self._changed())

    def last_turns(self, answers: Sequence[Answer[Found]], end: int | None) -> list[Round]:
        if self.question.is_open_fix and not _reported(answers):
            return self._turn(test for test, _ in self._changed())
        return []

    def _read_again(self) -> None:
        try:
            self._overview = Overview(self.table, self.subjects, self.question.failure)
        except OutOfBudgetError:
            self.table.log.out_of_time = True

    def _changed(self) -> list[tuple[Test, Profile]]:
        rows = self._overview.profiles.items()
        return [(t, row) for t, row in rows if t not in self._taken and not self._always_fails(row)]

    def _always_fails(self, profile: Profile) -> bool:
        """Whether it fails alike on both ends, and wherever else it ran."""
        return is_steady(profile) and {0, self.table.size - 1} <= dict(profile).keys()

    def _turn(self, changed: Iterable[Test]) -> list[Round]:
        tests = list(changed)
        self._taken.update(tests)
        jobs = tuple(map(self._job, tests))
        return [Round(jobs)] if any(map(self._is_wanted, jobs)) else []

    def _job(self, test: Test) -> Job:
        if test not in self._jobs:
            self._jobs[test] = replace(test[0], test=test[1])
            self._tests[subject_of(self._jobs[test])] = test
        return self._jobs[test]

    def _kind(self, job: Job) -> Kind:
        test = self._tests[subject_of(job)]
        return test[0], self._overview.profiles[test]

    def _is_wanted(self, job: Job) -> bool:
        return self._only is None or (job.test or "") in self._only

    # One round

    def search(self, turn: Round) -> list[Answer[Found]]:
        table = self.table
        if turn.number < len(SAMPLES) and not table.out_of_time:
            try:
                return self._search_sample(turn)
            except OutOfBudgetError:
                table.log.out_of_time = True
        jobs = tuple(filter(self._is_wanted, turn.subjects))
        self._searched.update(jobs)
        stop = messages.OUT_OF_TIME if table.out_of_time else messages.unsearched_tests(len(jobs))
        found = Found(findings.inconclusive(table, jobs[0])).among(jobs, {}).amended(stop=stop)
        return [Answer((), False, found)]

    def _search_sample(self, turn: Round) -> list[Answer[Found]]:
        kinds = list(grouped(turn.subjects, self._kind).values())
        if len(kinds) > MOST_KINDS:
            kinds.sort(key=lambda alike: not any(map(self._is_wanted, alike)))
        size = SAMPLES[turn.number]
        sample = [job for alike in kinds[:MOST_KINDS] for job in self._sample(alike, size)]
        for cell, own in grouped(sample, lambda job: self._kind(job)[0]).items():
            wanted = [job.test or "" for job in own if self._is_wanted(job)]
            self._isolation.arrange(self._overview, cell, [j.test or "" for j in own], wanted)
        searched = list(filter(self._is_wanted, sample))
        question = replace(self.question, subjects=searched, looks_inside=True)
        found = failures.search(question, self.table)
        self._searched.update(searched)
        return [Answer(one.jobs, bool(one.change), one) for one in found]

    def _sample(self, alike: Sequence[Job], size: int) -> list[Job]:
        spread = list(alike[:: -(-len(alike) // size)])
        wanted = list(filter(self._is_wanted, alike))
        return spread if set(spread) & set(wanted) else [*spread, *wanted[:size]]

    def sharing(self, turn: Round, answer: Answer[Found], others: Sequence[Job]) -> Sequence[Job]:
        """Those of its kinds that do what the searched test did, on the builds that it names."""
        unsearched = grouped(self._unsearched(others), self._kind)
        agreeing: list[Job] = []
        for kind in dict.fromkeys(map(self._kind, answer.subjects)):
            jobs = unsearched.get(kind, [])
            choice = tuple(job.test for job in jobs if job.test and not job.junit)
            for job in jobs:
                self._queue.choices[subject_of(job)] = [choice]
            with suppress(OutOfBudgetError, OutOfProbesError):
                agreeing.extend(job for job in jobs if self._agrees(answer.result, job))
        return agreeing

    def _agrees(self, one: Found, job: Job) -> bool:
        table, finding = self.table, one.finding
        if change := one.change:
            ends = Table(table.lab, Window(tuple(change.ends.values())))
            return change.symptom.of(job).read(ends, cold=False) == ["before", "after"]
        if finding.kind != "always_failing" or not finding.signature:
            return True  # nothing is claimed of it
        indices = [table.labels.index(str(label)) for label in (finding.before, finding.after)]
        table.survey([job], *indices)
        return all(table.shows(job, i, FailureTarget((finding.signature,))) for i in indices)

    def left(self, turn: Round, answers: Sequence[Answer[Found]]) -> list[Round]:
        spoken_for = {job for answer in answers for job in answer.subjects}
        jobs = tuple(job for job in self._unsearched(turn.subjects) if job not in spoken_for)
        return [Round(jobs, turn.number + 1)] if jobs else []

    def _unsearched(self, jobs: Iterable[Job]) -> list[Job]:
        return [job for job in jobs if job not in self._searched and self._is_wanted(job)]

    def is_same(self, one: Answer[Found], other: Answer[Found]) -> bool:
        def place(found: Found) -> object:
            finding, change = found.finding, found.change
            return finding.kind, change.ends if change else (finding.before, finding.after)

        a, b = one.result, other.result
        x, y = a.finding.signature, b.finding.signature
        return bool(one.subjects and x and y and place(a) == place(b) and signatures.same(x, y))

    # Findings

    def findings(self, answers: Sequence[Answer[Found]], end: int | None) -> list[Found]:
        changes = [answer.result.change for answer in answers if answer.result.change]

        def thin_out(change: Change) -> None:
            peers = (peer.job for peer in changes if peer.ends == change.ends)
            with suppress(OutOfBudgetError):  # which the first level will meet too
                self._isolation.thin_out(change.job, change.ends.values(), [change.job, *peers])

        found = [
            replace(
                self._of_tests(a.result, a.subjects) if a.subjects else a.result, prepare=thin_out
            )
            for a in _reported(answers)
        ]
        if found := [*found, *self._steady()]:
            return found
        question = self.question
        return [findings.no_failure(self.table, self.subjects, question.failure, question.bad_end)]

    def _of_tests(self, one: Found, jobs: Sequence[Job]) -> Found:
        """The finding of these tests. Its other cells are those of the test that was searched."""
        lead = one.change.job if one.change else jobs[0]
        members = {subject_of(job): job for job in (lead, *jobs)}.values()
        test, cells = lead.test or "", {cell_text(job.cell): job for job in self.subjects}
        own = self._overview.profile(cells[cell_text(lead.cell)], test)
        bad = [index for index, state in own if state][-1]
        states = {job: dict(self._overview.profile(job, test)).get(bad) for job in self.subjects}
        others: dict[Job, Mark] = {
            self._job((job, test)): "other" if state else "pass"
            for job, state in states.items()
            if state is not None and job.cell != lead.cell
        }
        if subject_of(lead) in self._isolation.dependent:
            one = one.noting(messages.needs_other_tests(test))
        return one.among(members, others)

    def _steady(self) -> Iterator[Found]:
        """A finding for each failure that every build shows. None of them costs a probe."""
        profiles, table = self._overview.profiles, self.table
        tests = (
            t for t, row in profiles.items() if self._always_fails(row) and t not in self._taken
        )
        wanted = (test for test in tests if self._is_wanted(self._job(test)))
        for alike in list(grouped(wanted, lambda test: profiles[test][0][1]).values())[:MOST_KINDS]:
            jobs = list(map(self._job, alike))
            lead, seen = jobs[0], [index for index, _ in profiles[alike[0]]]
            table.recall(lead, seen)
            shown = self._overview.shown(*alike[0], seen[-1])
            signature = next(s for outcome in shown for s in outcome.signatures)
            finding = replace(
                findings.inconclusive(table, lead),
                signature=signature,
                untested=tuple(label for i, label in enumerate(table.labels) if i not in seen),
                trail=table.trail(lead, FailureTarget((signature,))),
            )
            found = Found(findings.always_failing(table, lead, seen, finding))
            failure = findings.steady_failure(table, lead, signature, seen[-1], shown[0].build)
            yield self._of_tests(replace(found, failure=failure), jobs)


def _reported(answers: Sequence[Answer[Found]]) -> list[Answer[Found]]:
    return [answer for answer in answers if not answer.result.is_all_clear]
