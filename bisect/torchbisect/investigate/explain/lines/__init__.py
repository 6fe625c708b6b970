"""The levels that search lines of Python. Most searches never parse any, so the rest is lazy."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from torchbisect.git.commits import Commit
from torchbisect.investigate import messages
from torchbisect.investigate.change import End
from torchbisect.investigate.edits import WithoutCommits
from torchbisect.investigate.explain import blame, overlays
from torchbisect.investigate.explain.case import Case, Suspects
from torchbisect.investigate.explain.case_lab import CaseLab
from torchbisect.investigate.explain.commit_trials import CommitTrials
from torchbisect.investigate.explain.results import (
    NoAnswer,
    Note,
    Places,
    Result,
    Suspected,
    under_commit,
)
from torchbisect.investigate.explain.undo import Undo
from torchbisect.investigate.lab import OutOfTurnError, Trial
from torchbisect.model.builds import Build
from torchbisect.model.records import Culprit, Stop

if TYPE_CHECKING:
    from torchbisect.investigate.explain.lines.answer import Lines

LEAST_SECONDS = 300  # for lines that nobody asked for; more if the search so far took longer
LEAST_ROUNDS = 30  # of trials, for which a slow repro gets the time
PROBES_AFTER = 40  # for undoing commits and for source builds, which unasked lines may not spend
MOST_GUESSES = 3  # commits that are undone because they changed a suspect


def between_ends(case: Case, lab: CaseLab) -> Iterator[Result]:
    """The lines that turn one side's result into the other's, when no commit can be had."""
    found = _of_sides(case, lab)
    if isinstance(found, Stop):
        if "file" not in case.stops:  # which tells more
            yield NoAnswer(stop=found)
        return
    yield from found.results()
    yield NoAnswer(stop=messages.with_way_to_commit(found.stop))


def of_commit(case: Case, lab: CaseLab) -> Iterator[Result]:
    """The same, between the newer side and that side without the commit that is proven."""
    found = _of_commit(case, lab)
    if isinstance(found, Stop):
        yield NoAnswer(stop=messages.proven_but(found))
    elif not found.culprit and found.stop.code == "needs_build":
        yield NoAnswer(stop=messages.proven_but(messages.NO_SMALLER_EDIT))
    else:
        yield from found.results()
        yield NoAnswer(stop=found.stop)


def among_commits(case: Case, lab: CaseLab) -> Iterator[Result]:
    """The suspect that wrote the lines, if its undo proves it. Else source builds try it first."""
    from torchbisect.investigate.explain.lines.authors import authors

    trials, suspects = CommitTrials(case, lab), case.suspects
    assert suspects and case.history
    with lab.holding_back(0 if lab.is_asked else PROBES_AFTER):
        found = _of_sides(case, lab)
    if isinstance(found, Stop):
        yield Note(messages.lines_not_searched(found))
        return
    yield from found.results()
    stop, lines = found.stop, found.culprit
    if stop.code in ("budget", "errors"):
        yield NoAnswer(stop=stop)
        return
    writers = [
        c for c in authors(case.history, found.marks) if trials.position(c) in suspects.steps
    ]
    suspects = replace(suspects, likely=tuple(map(trials.position, writers)))
    if lines and writers:
        yield from _by_proven_lines(trials, suspects, writers, lines)
        return
    is_over = stop.code == "max_probes" and not lab.is_asked
    yield Note((messages.LINES_TIME_SPENT if is_over else stop).text)
    yield Suspected(suspects)
    with suppress(OutOfTurnError):
        # An undo that no proven line vouches for may only have caused a graph break.
        one = _only_one_that_mends(trials, writers[:MOST_GUESSES])
        if one and one.redo == "after":
            yield Places()
            yield overlays.named(trials, one.commit, one.undo, redone=True)


class Mending(NamedTuple):
    commit: Commit
    undo: Undo
    redo: End | None


def _by_proven_lines(
    trials: CommitTrials, suspects: Suspects, writers: Sequence[Commit], lines: Culprit
) -> Iterator[Result]:
    landed = trials.onward.as_landed(writers)
    yield blame.candidates(trials, landed)
    try:
        one = _only_one_that_mends(trials, writers[: overlays.FEW])
    except OutOfTurnError:
        yield NoAnswer(stop=messages.LINES_TIME_SPENT)
        return
    if one is None:
        yield NoAnswer(stop=messages.no_writer_proven(len(landed)))
    elif one.redo == "before" and trials.position(one.commit) < trials.last:
        # It is not enough by itself, so a later commit may have set it off.
        yield Note(messages.not_enough_alone(one.commit.sha))
        steps = sorted({*suspects.likely, *(k for k in suspects.steps if k > min(suspects.likely))})
        yield Suspected(Suspects(tuple(steps), messages.LATER_MAY_MATTER, likely=suspects.likely))
    else:
        named = overlays.named(trials, one.commit, one.undo, one.redo == "after")
        yield replace(named, culprit=under_commit(lines, named.culprit) if named.culprit else lines)


def _only_one_that_mends(trials: CommitTrials, commits: Sequence[Commit]) -> Mending | None:
    with time_limit(trials.lab):
        undos = [(commit, trials.by_overlay.alone(commit)) for commit in commits]
        mending = [(commit, undo) for commit, undo in undos if undo.result == "mends"]
        if len(mending) != 1:
            return None
        [(commit, undo)] = mending
        return Mending(commit, undo, overlays.redo(trials, commit))


def _of_sides(case: Case, lab: CaseLab) -> "Lines | Stop":
    """A `Stop` says why they could not be looked for."""
    before, after = (lab.build(Trial(end)) for end in case.change.ends.values())
    if before.interpreter and after.interpreter:
        return messages.NO_EDITING_INTERPRETERS
    return _search(case, lab, (before, after))


def _of_commit(case: Case, lab: CaseLab) -> "Lines | Stop":
    culprit, after = case.answer.culprit, lab.build(Trial(case.after))
    assert culprit and case.history
    repository, route = case.history
    commits = tuple(step for step in route.steps if step.sha == culprit.commit and step.python)
    if not commits or after.interpreter:
        return messages.NO_PYTHON_TO_UNDO
    label = messages.without(after, messages.some_commits(commits[0].sha, 1))
    without = Trial(after, (WithoutCommits(repository, route.end, commits),), label, as_is=True)
    if lab.behaves_like(without) != "before":
        return messages.python_does_not_explain(after)
    near = replace(case, change=replace(case.change, later=()))
    return _search(near, lab, (lab.build(without), after))


def _search(case: Case, lab: CaseLab, ends: tuple[Build, Build]) -> "Lines | Stop":
    from torchbisect.investigate.explain.lines.search import search

    return search(case, lab, ends, time_limit(lab))


@contextmanager
def time_limit(lab: CaseLab) -> Iterator[float | None]:
    """Gives the deadline, at which OutOfTurnError is raised. All of a repro's findings share it."""
    if lab.is_asked:
        yield None
        return
    began, log = time.monotonic(), lab.log
    searched = began - lab.context.began - log.line_seconds
    each = min((run.outcome.seconds for run in log.of_cell(lab.job.cell)), default=0)
    left = max(LEAST_SECONDS, searched, LEAST_ROUNDS * each) - log.line_seconds
    try:
        with lab.within(left):
            yield log.turn_ends
    finally:
        log.line_seconds += time.monotonic() - began
