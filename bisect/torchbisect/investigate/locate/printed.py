"""Printed text as the observable, for a repro that tells of its bug and exits 0.

Each line that differs becomes a check that fails a run, and is then bisected as a failure is.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from torchbisect.failures.printed import (
    LONGEST,
    SOUGHT,
    TYPE,
    Difference,
    Differs,
    Line,
    Matches,
    Output,
    differences_between,
    has_logs,
    lines_in,
    output_of,
)
from torchbisect.investigate import messages
from torchbisect.investigate.change import Change, Found
from torchbisect.investigate.locate import failures, sampling
from torchbisect.investigate.locate.loop import Answer, Observable, Turn, locate
from torchbisect.investigate.question import Question
from torchbisect.investigate.table import Table
from torchbisect.investigate.targets import FailureTarget
from torchbisect.model.plans import Job
from torchbisect.model.records import Outcome

RUNS = 3  # of each of two builds, the last of them cold, to learn what varies
MOST_SHOWN = 5  # lines
_SOUGHT = FailureTarget((SOUGHT,))


@dataclass(frozen=True)
class PrintedTurn(Turn):
    old: int
    new: int
    differences: dict[Job, list[Difference]]  # the first of each is searched for next


def matching(question: Question, table: Table, regex: str, indices: Sequence[int]) -> list[Found]:
    """The search for text that `--expect` names, if one of these builds has printed it."""
    check = Matches(regex)
    shown = (o for job in question.subjects for i in indices for o in table.outcomes(job, i))
    checked = (check(outcome) for outcome in shown if has_logs(outcome))
    if not any(s.id == SOUGHT.id for outcome in checked for s in outcome.signatures):
        return []
    jobs = [replace(job, check=check) for job in question.subjects]
    return failures.search(replace(question, subjects=jobs, failure=_SOUGHT), table)


class Printed(Observable[PrintedTurn, Found]):
    """Compares one build with others in turn, up to the first that prints something else."""

    def __init__(self, question: Question, table: Table) -> None:
        super().__init__(replace(question, find="regression", looks_inside=True), table)
        self.rounding: list[str] = []  # a note, if that was all that differed
        self._builds: Sequence[int] = ()  # the one, and then the others
        self._far = 0
        self._changes: list[Found] = []

    def from_end(self, end: int) -> list[Found]:
        """Against the other end. If that is open, against builds ever further back."""
        table = self.table
        if end == 0 or table.window.old_end_given:
            return self._compared([end, *{0, table.size - 1} - {end}])
        passes = (outcome for job in self.subjects for outcome in self._passes(job, end))
        if not any(line for outcome in passes for line in output_of(outcome)):
            return []
        return self._compared([end, *sampling.inward(table, range(end - 1, -1, -1))])

    def among_visited(self) -> list[Found]:
        every = reversed(range(self.table.size))
        return self._compared([i for i in every if all(self._passes(j, i) for j in self.subjects)])

    def unread(self) -> str | None:
        """The label of a build that passed, but whose output was not kept whole."""
        for index, label in enumerate(self.table.labels):
            passes = (outcome for job in self.subjects for outcome in self._passes(job, index))
            if not all(output_of(outcome).is_whole for outcome in passes):
                return label
        return None

    def _compared(self, builds: Sequence[int]) -> list[Found]:
        self._builds, self._changes = builds, []
        # A config that names its metrics has said which numbers matter.
        repro = self.question.plan.repro
        return [] if repro.metrics or not builds else locate(self)

    # For the loop

    def bad_end(self) -> int:
        return self._builds[0]

    def turns_at(self, end: int) -> list[PrintedTurn]:
        return []  # one build's output tells nothing

    def undecided(self, answers: Sequence[Answer[Found]]) -> Sequence[Job]:
        return [job for job in self.subjects if self._passes(job, self._builds[0])]

    def visits(self, subjects: Sequence[Job]) -> Iterator[object]:
        table = self.table
        for far in self._builds[1:]:
            table.survey(subjects, far)
            if not subjects or table.out_of_time or any(table.failures(j, far) for j in subjects):
                return  # the search for failures will have something to say about that
            self._far = far
            yield far

    def turns_inside(self, subjects: Sequence[Job]) -> list[PrintedTurn]:
        old, new = sorted((self._builds[0], self._far))
        real = {job: found for job in subjects if (found := self._real(job, old, new))}
        if not real:
            return []
        self.table.say(messages.prints_differently(self.table.labels[old], self.table.labels[new]))
        return [PrintedTurn(tuple(real), old, new, real)]

    def search(self, turn: PrintedTurn) -> list[Answer[Found]]:
        whole = self.table.window
        window = replace(whole, builds=whole.builds[turn.old : turn.new + 1], reversed=False)
        window = replace(window, old_end_given=True, new_end_given=True)
        checked = [replace(j, check=Differs(own[0])) for j, own in turn.differences.items()]
        question = Question(self.question.plan, checked, window, failure=_SOUGHT)
        answers = []
        for one in failures.from_bad_end(question, Table(self.table.lab, window)):
            jobs = tuple(job for job in turn.subjects if job.cell in one.finding.cells)
            if one.change:
                self._changes.append(one)
                answers.append(Answer(jobs, True, self._as_printed(one, one.change, turn)))
            elif one.finding.is_unfinished:
                answers.append(Answer(jobs, False, one))
        return answers

    def left(self, turn: PrintedTurn, answers: Sequence[Answer[Found]]) -> list[PrintedTurn]:
        if self.table.out_of_time or not all(answer.is_located for answer in answers):
            return []
        rest = {job: self._unexplained(job, own[1:]) for job, own in turn.differences.items()}
        rest = {job: own for job, own in rest.items() if own}
        return [replace(turn, subjects=tuple(rest), differences=rest)] if rest else []

    def is_same(self, one: Answer[Found], other: Answer[Found]) -> bool:
        """Differences that begin together are one finding."""
        a, b = one.result, other.result
        if not (a.change and b.change):
            return False
        return a.change.ends == b.change.ends and b.finding.cell in a.finding.cells

    def findings(self, answers: Sequence[Answer[Found]], end: int | None) -> list[Found]:
        return [answer.result for answer in answers]

    # Reading the output

    def _passes(self, job: Job, index: int) -> list[Outcome]:
        outcomes = self.table.outcomes(job, index)
        return [o for o in outcomes if o.status == "pass" and o.log and not o.tests]

    def _outputs(self, job: Job, index: int, runs: int) -> list[Output]:
        table = self.table
        while passes := self._passes(job, index):
            readable = list(filter(has_logs, passes))
            has_failed = len(passes) < len(table.runs(job, index)) - 1
            is_last = 1 < runs == len(readable) + 1
            if len(readable) >= runs or has_failed or not table.start(job, index, cold=is_last):
                return [each for each in map(output_of, readable) if each.is_whole]
            table.finish()
        return []

    def _real(self, job: Job, old: int, new: int) -> list[Difference]:
        found: list[Difference] = []
        for runs in (1, RUNS):  # one run of each is enough to see that nothing differs
            outputs = [self._outputs(job, index, runs) for index in (old, new)]
            if min(map(len, outputs)) < runs:
                return []
            found = differences_between(*outputs)
            if not any(each.size == "real" for each in found):
                break
        for each in found:
            if each.size == "rounding" and each.lines and not self.rounding:
                labels, texts = self.table.labels, (line.text for line in each.lines)
                self.rounding.append(messages.only_rounding(labels[old], labels[new], *texts))
        return [each for each in found if each.size == "real"]

    def _unexplained(self, job: Job, found: Sequence[Difference]) -> list[Difference]:
        """The differences that do not both begin and end at the changes located so far."""
        begun, ended = set[Difference](), set[Difference]()
        for one in (one for one in self._changes if job.cell in one.finding.cells):
            assert one.change
            for each, old, new in self._readings(job, one.change, found):
                before, after = each.side(old), each.side(new)
                if before == "old" and after != "old":
                    begun.add(each)
                if before != "new" and after == "new":
                    ended.add(each)
        return [each for each in found if each not in begun or each not in ended]

    def _as_printed(self, one: Found, change: Change, turn: PrintedTurn) -> Found:
        """With the line that was searched, and then the others that change at the same place."""
        if any(signature.type != TYPE for signature in change.symptom.signatures):
            return one  # between the ends lay a real failure
        own = next(found for job, found in turn.differences.items() if job.cell == change.job.cell)
        pairs: list[tuple[str, str]] = []
        for each, old, new in self._readings(change.job, change, own):
            if not pairs or each.side(old) != each.side(new):
                pairs.append((_shown(old), _shown(new)))
        shown = tuple(dict.fromkeys(pairs))[:MOST_SHOWN]
        one = replace(one, failure=None)  # neither text is known to be the right one
        return one.amended(kind="changed", signature=None, signature_before=None, printed=shown)

    def _readings(
        self, job: Job, change: Change, found: Sequence[Difference]
    ) -> Iterator[tuple[Difference, Line | None, Line | None]]:
        """Each difference, with what each side printed in its place."""
        outcomes = (self.table.lab.first_outcome(job, build) for build in change.ends.values())
        before, after = (
            lines_in(output_of(o), tuple(found)) if o else [None] * len(found) for o in outcomes
        )
        return zip(found, before, after, strict=True)


def _shown(line: Line | None) -> str:
    return line.text[:LONGEST] if line else ""
