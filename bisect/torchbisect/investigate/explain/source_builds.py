"""The commit level on exact builds: overlays where those are exact, and source builds beyond."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from torchbisect.investigate import messages
from torchbisect.investigate.change import ENDS
from torchbisect.investigate.explain import blame, overlays
from torchbisect.investigate.explain.blame import Conclusion
from torchbisect.investigate.explain.case import Case, Suspects, Undone
from torchbisect.investigate.explain.case_lab import CaseLab
from torchbisect.investigate.explain.commit_trials import CommitTrials, Span, commit_trials
from torchbisect.investigate.explain.overlays import Flip, Overlays
from torchbisect.investigate.explain.results import (
    Candidates,
    Doubt,
    InSource,
    Places,
    Result,
    SearchAgain,
)
from torchbisect.model.records import MOST_SUSPECTS, Culprit, Stop


class Unproven(NamedTuple):
    """What exact builds leave, when they name no commit."""

    steps: list[int]
    trouble: Stop | None = None
    is_built: bool = False  # builds of our own have shown that the change lies in these commits
    is_tied: bool = False  # and undoing them all mends the far end


def find_commit(case: Case, lab: CaseLab) -> Iterator[Result]:
    """The commit among the suspects, or the candidates with what would tell them apart."""
    trials, suspects = commit_trials(case, lab), case.suspects
    assert suspects
    culprit = case.answer.culprit
    yield from _left_open(trials, suspects, culprit)
    needed = _builds_needed(trials, suspects.steps)
    purpose = messages.to_search(len(suspects.steps))
    trials.builder.may_build = bool(needed) and trials.builder.allowed(needed, purpose)
    span = _shortest_span(trials, suspects)
    yield span.doubt
    yield Doubt(1.0, tuple(trials.uncompiled))
    left = _judged(trials, suspects, span)
    if not isinstance(left, Unproven):
        yield left
        return
    # No overlay has tied a package's steps to the far end, so the later commits are suspects too.
    route, far = trials.route, trials.onward.end
    if not route.of_torch and not left.is_tied and far.sha != route.end:
        yield SearchAgain(case.set_aside, far.build, widen=True)
        return
    if left.is_built:
        yield InSource("build")
    *lines, found = _left_open(trials, replace(suspects, steps=tuple(left.steps)), culprit)
    assert isinstance(found, Candidates)
    stop = _what_settles(trials, left, len(found.commits))
    yield from lines
    yield replace(found, stop=stop.after(suspects.why, ", and ") if suspects.why else stop)


def _left_open(trials: CommitTrials, suspects: Suspects, lines: Culprit | None) -> Iterator[Result]:
    """The candidates. Lines that none of them wrote are no longer the culprit."""
    found = blame.left_open(trials, suspects)
    writers = {trials.route.step(k).sha for k in suspects.likely}
    if lines and suspects.is_evidence and writers.isdisjoint(found.commits):
        places = lines.locations[:MOST_SUSPECTS]
        yield Places(tuple(replace(place, why=messages.COMMIT_IS_CLEARED) for place in places))
    yield found


def _builds_needed(trials: CommitTrials, steps: Sequence[int]) -> int:
    """About how many source builds it takes to prove one of these steps."""
    if not any(k in trials.compiled or not trials.published(k) for k in steps):
        return 0
    nearby = {trials.to_build(k)[0] for step in steps for k in (step - 1, step)}
    # A search among them, the other side of its answer, and the far end without that.
    return (len(nearby) - 1).bit_length() + 2


def _shortest_span(trials: CommitTrials, suspects: Suspects) -> Span:
    """What exact builds show. Those that are not allowed are stepped around."""

    def is_usable(position: int) -> bool:
        return bool(
            trials.published(position) or trials.builder.can_make(*trials.to_build(position))
        )

    span, tried = Span(0, trials.last), set[int]()
    # Suspects first, as each may cost a build. Then their parents, which prove them.
    likely = [k for step in suspects.likely for k in (step - 1, step)]
    for wanted in (likely, suspects.steps, [k - 1 for k in suspects.steps], range(trials.last)):
        inner = {k for k in wanted if span.low < k < span.high and is_usable(k)} - tried
        if inner and not span.trouble:
            span = trials.locate(span, inner, trials.exact)
        tried |= inner
    return span


def _judged(trials: CommitTrials, suspects: Suspects, span: Span) -> Conclusion | Unproven:
    """What the span amounts to, once its steps are undone on the far end."""
    inside = trials.route.between(span.low, span.high)
    left = [k for k in suspects.steps if k in inside] or inside
    # Until an undo says otherwise, the change may have gone away after the span and come back.
    onward = sorted({*left, *(k for k in suspects.steps if k > span.low)})
    if span.trouble:
        return Unproven(onward, span.trouble)
    if not any(k in trials.binary for k in inside):
        lead = overlays.follow(Overlays(trials), Flip(span, inside, "after", exact=True))
        return (
            Unproven(lead.steps)
            if isinstance(lead, overlays.Narrowed)
            else lead or Unproven(onward)
        )
    is_built = trials.builder.can_make(*trials.to_build(span.high))
    if not is_built or not (trials.builder.may_build or len(inside) == 1):
        return Unproven(onward)
    if trouble := _why_not_comparable(trials, span):
        return Unproven(sorted({*suspects.steps, *onward}), trouble)
    return _undone_in_a_build(trials, span, left, onward)


def _why_not_comparable(trials: CommitTrials, span: Span) -> Stop | None:
    """Why the span's two sides are not shown to differ on binaries that were built alike.

    Published wheels may differ from each other, and from a source build, by their flags alone.
    """
    for end, position in zip(ENDS, (span.low, span.high), strict=True):
        sha, own = trials.route.sources(position), trials.own(position)
        seen = trials.lab.behaves_like(own, cold=True)
        if seen is None:
            return messages.build_told_nothing(sha, own.base.unavailable)
        if seen != end:
            return messages.unlike_published_wheel(sha)
    return None


def _undone_in_a_build(
    trials: CommitTrials, span: Span, left: list[int], onward: list[int]
) -> Conclusion | Unproven:
    undoer, steps, alone = trials.by_build, trials.steps(left), span.high - span.low == 1
    if alone:
        undo = undoer.alone(steps[0])
    else:
        undo = undoer.together([Undone(step, alone=False) for step in steps])
    unproven = Unproven(onward, messages.may_be_mended(steps[0].sha) if alone else None, True)
    if undo.result in ("persists", "gone"):
        return blame.set_aside(trials, undoer, undo) or unproven
    # A build script may have broken the far end, where a build of our own would pass anyway.
    way = trials.repository.route(trials.route.start, undo.at.sha).steps
    scripts = any(step.binary and not step.native for step in way)
    if scripts and trials.lab.behaves_like(undoer.make(undo.at, undo.at.sha, None)) == "before":
        gone = tuple(Undone(step, (), undo.at.sha, alone) for step in steps)
        return blame.set_aside(trials, undoer, replace(undo, undone=gone)) or unproven
    if alone and undo.result != "untried":
        return blame.proven(trials, steps[0], "build", undo, "build")
    if undo.result == "mends":
        return unproven._replace(steps=left, is_tied=True)
    return unproven


def _what_settles(trials: CommitTrials, left: Unproven, candidates: int) -> Stop:
    rivals = () if left.is_built else trials.case.uncrossed
    remain = messages.may_be_the_cause(candidates, rivals)
    if not trials.builder.may_build and (needed := _builds_needed(trials, left.steps)):
        return messages.builds_would_settle(remain, needed)
    if left.trouble:
        return left.trouble.after(remain, ": ")
    if trials.builder.may_build:
        return messages.between_do_not_build(remain)
    if any(k in trials.binary for k in left.steps):
        return messages.scripts_would_settle(remain)
    return messages.run_each_by_hand(remain)
