"""The commit level without a build: each flip between overlays is a lead, and an undo proves it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

from torchbisect.git.commits import Commit, uncancelled
from torchbisect.investigate import messages
from torchbisect.investigate.change import ENDS, End, other
from torchbisect.investigate.explain import blame, restart
from torchbisect.investigate.explain.blame import Conclusion
from torchbisect.investigate.explain.case import Case, Suspects, Undone
from torchbisect.investigate.explain.case_lab import CaseLab
from torchbisect.investigate.explain.commit_trials import FAR, CommitTrials, Span
from torchbisect.investigate.explain.results import (
    Follows,
    InSource,
    ProvenCommit,
    Result,
    Suspected,
)
from torchbisect.investigate.explain.undo import Undo
from torchbisect.investigate.lab import Trial
from torchbisect.model.records import Stop
from torchbisect.search.order import turn_within_reach

FEW = 8  # suspects, which are each undone alone


# Leads: where a change of Python flips the result, on one side's binaries


@dataclass(frozen=True)
class Flip:
    """Where the result changes. It is only a lead, unless both sides of it are exact builds."""

    span: Span
    suspects: list[int]
    binaries: End
    exact: bool


class Overlays:
    def __init__(self, trials: CommitTrials) -> None:
        self.trials, self.lab = trials, trials.lab

    def flips(self) -> Iterator[Flip]:
        """Each lead, the most trustworthy first. The next is searched for only if it is wanted."""
        trials = self.trials
        if whole := self._differing("after"):
            yield from self._on("after", whole)
        if self._pure_python == "before":
            pure = [k for k in trials.python if k not in trials.binary]
            span = trials.locate(Span(0, trials.last), pure, self._without_python_after)
            stayed = trials.without_python_after(span.low)[1]
            suspects = [k for k in pure if span.low < k <= span.high and k not in stayed]
            if suspects and not span.trouble:
                yield Flip(span, suspects, "after", exact=False)
        if whole := self._differing("before"):
            for flip in self._on("before", whole):
                # Python that needs newer binaries fails only on the older ones.
                if self.lab.behaves_like(trials.over("after", flip.span.high)) == "before":
                    yield from self._on("after", flip.span.anew(flip.span.high, trials.last))
                else:
                    yield flip

    def binary_suspects(self) -> list[int] | None:
        """The steps that are left, if the newer binaries show the change with the older Python."""
        trials = self.trials
        if self._has_mixed_steps:
            stayed = trials.without_python_after(0)[1] if self._pure_python == "after" else None
            return None if stayed is None else sorted([*trials.binary, *stayed])
        return trials.binary if self._crossed["after"] == "after" else None

    def shows_on_older_binaries(self, flip: Flip) -> bool:
        """Whether the older binaries flip there too, so that no later native step is needed."""
        if flip.binaries == "before":
            return True
        trials, pair = self.trials, (flip.suspects[0] - 1, flip.suspects[-1])
        if self.lab.each_behaves_like([trials.over("before", k) for k in pair]) == list(ENDS):
            return True
        if not self._has_mixed_steps:
            return False
        pure = [k for k in trials.python if k not in trials.binary]
        tries = [trials.with_only(trials.steps(k for k in pure if k <= at)) for at in pair]
        return self.lab.each_behaves_like(list(filter(None, tries))) == list(ENDS)

    @cached_property
    def _crossed(self) -> dict[End, End | None]:
        """How each end's binaries behave under the other end's Python."""
        trials = self.trials
        if not trials.python:
            return {"before": "before", "after": "after"}
        if trials.one_wheel:
            return {"before": "after", "after": "before"}
        self.lab.say(messages.crossing_python(*trials.ends.values()))
        if trials.last <= FAR:
            changes = (c for step in trials.route.steps for c in step.changes if c.python)
            trials.repository.fetch_blobs(blob for c in changes for blob in (c.old, c.new) if blob)
        mixes = [trials.over("before", trials.python[-1]), trials.over("after", 0)]
        return dict(zip(ENDS, self.lab.each_behaves_like(mixes), strict=True))

    @property
    def _has_mixed_steps(self) -> bool:
        return self.trials.last <= FAR and any(k in self.trials.binary for k in self.trials.python)

    @cached_property
    def _pure_python(self) -> End | None:
        """How `after` behaves without the steps that are only Python, if some others are mixed.

        A mixed step's old Python may fail on its new binaries, just as the bug does.
        """
        return (
            self.lab.behaves_like(self._without_python_after(0)) if self._has_mixed_steps else None
        )

    def _without_python_after(self, position: int) -> Trial:
        return self.trials.without_python_after(position)[0]

    def _differing(self, binaries: End) -> Span | None:
        """Two positions that behave differently on these binaries."""
        trials, crossed = self.trials, self._crossed
        positions = [0, *trials.python]
        if crossed[binaries] == other(binaries):
            return Span(0, positions[-1])
        too_far = trials.last > FAR and not self.lab.is_asked  # lines are the quicker way
        if crossed[binaries] or too_far or trials.ends[binaries].interpreter:
            return None
        # The far end gave no evidence. Nearer steps may, so look for the reach of these binaries.
        outward = positions if binaries == "before" else positions[::-1]

        def differs(at: int) -> bool | None:
            seen = self.lab.behaves_like(trials.over(binaries, outward[at]))
            return seen and seen != binaries

        turn = turn_within_reach(len(outward), differs)
        return turn and Span(min(outward[at] for at in turn), max(outward[at] for at in turn))

    def _on(self, binaries: End, whole: Span) -> Iterator[Flip]:
        trials = self.trials
        span = trials.locate(whole, trials.python, partial(trials.over, binaries))
        suspects = [k for k in trials.python if span.low < k <= span.high]
        if suspects and not span.trouble:
            # Other steps leave the Python as it is, so the flip is that of the suspects alone.
            pair = (suspects[0] - 1, suspects[-1])
            exact = not trials.binary or all(trials.published(k) == binaries for k in pair)
            yield Flip(span, suspects, binaries, exact)


# The level


class Narrowed(NamedTuple):
    """The steps that the far end's change is shown to come from, none of them proven."""

    steps: list[int]
    why: str
    undo: Undo


def find_commit(case: Case, lab: CaseLab) -> Iterator[Result]:
    """A conclusion, or else the suspects that lines and source builds may tell apart."""
    trials = CommitTrials(case, lab)
    if not trials.last:
        yield from _not_in_commits(trials, messages.NO_COMMIT_CHANGES_WHEEL)
        return
    overlays, narrowed = Overlays(trials), list[Narrowed]()
    idle: list[int] = []  # of leads that showed nothing
    for flip in overlays.flips():
        yield flip.span.doubt
        lead = follow(overlays, flip)
        if lead is None:
            idle += flip.suspects
        elif not isinstance(lead, Narrowed):
            yield lead
            return
        else:
            narrowed.append(lead)
            if len(flip.suspects) == 1 or flip.exact:  # else other binaries may run those between
                break
    if narrowed:
        best = min(narrowed, key=lambda each: len(each.steps))
        suspects = _suspects(trials, best.steps, best.why)
        yield InSource("overlay")
        yield Suspected(suspects, python_step=best.undo.step)
        yield blame.left_open(trials, suspects)
    else:
        yield from _without_a_lead(overlays, idle)


def _without_a_lead(overlays: Overlays, idle: Sequence[int]) -> Iterator[Result]:
    trials, native = overlays.trials, overlays.binary_suspects()
    if native is None:
        every = trials.route.between(0, trials.last)
        why = messages.OVERLAYS_TOLD_NOTHING
        found = Suspected(Suspects(tuple(every), why, False, may_be_python=bool(trials.python)))
    elif native:
        suspects = _suspects(trials, sorted({*native, *idle}), messages.FOLLOWS_BINARIES)
        found = Suspected(suspects, "overlay" if trials.python else None)
    else:
        yield from _not_in_commits(trials, messages.no_native_commit(*trials.ends.values()))
        return
    # Before hours are spent on it, see whether this is the change that the far end shows.
    if again := restart.if_it_went_away(trials, uncancelled(trials.steps(found.suspects.steps))):
        yield again
    else:
        yield found
        yield blame.left_open(trials, found.suspects)


def _suspects(trials: CommitTrials, steps: Sequence[int], why: str) -> Suspects:
    is_python = any(k in trials.python for k in steps) and not any(
        k in trials.binary for k in steps
    )
    return Suspects(tuple(steps), why, may_be_python=is_python)


def _not_in_commits(trials: CommitTrials, stop: Stop) -> Iterator[Result]:
    if again := restart.if_it_went_away(trials, ()):
        yield again
        return
    if trials.set_aside.standing:
        yield blame.candidates(trials, ())
    yield Follows("unknown", stop=stop)


# What a flip amounts to, once its commits are undone on the far end


def follow(overlays: Overlays, flip: Flip) -> Conclusion | Narrowed | None:
    """None if the lead shows nothing."""
    steps = uncancelled(overlays.trials.steps(flip.suspects))
    return _one(overlays, flip, steps[0]) if len(steps) == 1 else _band(overlays, flip, steps)


def _one(overlays: Overlays, flip: Flip, step: Commit) -> Conclusion | Narrowed | None:
    trials = overlays.trials
    undo = trials.by_overlay.alone(step)
    if undo.result in ("persists", "gone"):
        # Half of a mixed commit is no undo: its old Python may fail on its new binaries.
        return None if step.binary else blame.set_aside(trials, trials.by_overlay, undo)
    if undo.result == "mends":
        redone = redo(trials, step) == "after"
        # If the older binaries do not show it, the change may begin only with later ones.
        rivals = [k for k in trials.binary if k > trials.position(step)]
        alone = flip.exact or not rivals
        if alone or (not step.binary and (redone or overlays.shows_on_older_binaries(flip))):
            return named(trials, step, undo, redone)
        why = messages.binaries_matter_too(step.sha, undo.at.build)
        return Narrowed([trials.position(step), *rivals], why, undo)
    if undo.result == "holds" and flip.exact:
        return blame.proven(trials, step, "build", undo, "overlay")
    if undo.step:
        steps = _with_rivals(overlays, flip, [step, *undo.undone[0].rewrites])
        return Narrowed(steps, messages.cannot_be_undone_alone(step.sha), undo)
    return None


def _band(overlays: Overlays, flip: Flip, steps: list[Commit]) -> Conclusion | Narrowed | None:
    """The same for several steps, between which no overlay gave evidence."""
    trials = overlays.trials
    undoer, pure = trials.by_overlay, [Undone(s, alone=False) for s in steps if not s.binary]
    if not pure:
        return None
    whole = undoer.together(pure)
    if whole.result == "persists":
        return blame.set_aside(trials, undoer, whole)
    likely = undoer.fewest(pure, whole.at) if whole.result == "mends" else pure
    for step in (each.commit for each in likely[:FEW]):
        undo = undoer.alone(step)
        if undo.result == "gone":
            quiet = tuple(each._replace(alone=False) for each in undo.undone)
            if onward := blame.set_aside(trials, undoer, replace(undo, undone=quiet)):
                return onward
        # With no flip of its own, it must also be enough by itself.
        if undo.result == "mends" and redo(trials, step) == "after":
            return named(trials, step, undo, redone=True)
    if whole.result != "mends":
        return None
    return Narrowed(_with_rivals(overlays, flip, steps), messages.BAND_TOLD_NOTHING, whole)


def redo(trials: CommitTrials, step: Commit) -> End | None:
    """Which side the older one behaves like, with only this step added."""
    trial = trials.with_only([step])
    return trials.lab.behaves_like(trial, cold=True) if trial else None


def named(trials: CommitTrials, step: Commit, undo: Undo, redone: bool) -> ProvenCommit:
    found = blame.proven(trials, step, "undo_and_redo" if redone else "undo", undo, "overlay")
    if step.binary:
        found = replace(found, notes=(*found.notes, messages.only_python_undone(step.sha)))
    return replace(found, python_step=undo.step)


def _with_rivals(overlays: Overlays, flip: Flip, steps: list[Commit]) -> list[int]:
    """The steps' positions, and the later ones that may have set the change off."""
    trials = overlays.trials
    own = list(filter(None, map(trials.position, steps)))
    binaries_matter = not flip.exact and not overlays.shows_on_older_binaries(flip)
    if binaries_matter or any(step.binary for step in steps):
        return sorted({*own, *(k for k in trials.binary if k > own[0])})
    return sorted(set(own))
