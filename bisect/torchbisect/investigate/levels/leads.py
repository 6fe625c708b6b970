"""What a flip between two overlays amounts to, once its commits are undone on the far end."""

from dataclasses import replace
from typing import NamedTuple

from torchbisect.git.commits import Commit, uncancelled
from torchbisect.investigate.bracket import Bracket, Undone
from torchbisect.investigate.levels import blame
from torchbisect.investigate.levels.by_overlay import Flip, Overlays
from torchbisect.investigate.levels.proof import Undo
from torchbisect.investigate.symptoms import Side
from torchbisect.model.records import Proof

FEW = 8  # suspects, which are each undone alone


class Narrowed(NamedTuple):
    """The steps that the far end's change is shown to come from, none of them proven."""

    suspects: list[int]
    why: str
    undo: Undo


def follow(bracket: Bracket, overlays: Overlays, flip: Flip) -> Bracket | Narrowed | None:
    """The answer, a bracket to search again, or fewer suspects. None if the lead shows nothing."""
    builds = overlays.builds
    steps = uncancelled(builds.steps(flip.suspects))
    if len(steps) == 1:
        return _one(bracket, overlays, flip, steps[0])
    return _band(bracket, overlays, flip, steps)


def _one(
    bracket: Bracket, overlays: Overlays, flip: Flip, step: Commit
) -> Bracket | Narrowed | None:
    builds = overlays.builds
    undo = builds.by_overlay.alone(step)
    if undo.result in ("persists", "gone"):
        # Half of a mixed commit is no undo: its old Python may fail on its new binaries.
        return None if step.binary else blame.set_aside(bracket, builds.by_overlay, undo)
    if undo.result == "mends":
        redone = is_redone(overlays, step)
        # If the older binaries do not show it, the change may begin only with later ones.
        rivals = [k for k in builds.binary if k > builds.position(step)]
        alone = flip.exact or not rivals
        if alone or (not step.binary and (redone or overlays.shows_on_older_binaries(flip))):
            return named(bracket, overlays, step, undo, redone)
        why = (
            f"undoing the Python of {step.sha[:12]} on {undo.at.build.name} restores the old"
            " result, but the binaries matter too"
        )
        return Narrowed([builds.position(step), *rivals], why, undo)
    if undo.result == "holds" and flip.exact:
        found = blame.name(bracket.in_torch(), builds.repository, step, "build", undo)
        return replace(found, evidence="overlay")
    if undo.step:
        why = f"overlays point at {step.sha[:12]}, which cannot be undone alone"
        return Narrowed(_with_rivals(overlays, flip, [step, *undo.undone[0].rewrites]), why, undo)
    return None


def _band(
    bracket: Bracket, overlays: Overlays, flip: Flip, steps: list[Commit]
) -> Bracket | Narrowed | None:
    """The same for several steps, between which no overlay gave evidence."""
    undoer = overlays.builds.by_overlay
    pure = [Undone(step, alone=False) for step in steps if not step.binary]
    if not pure:
        return None
    whole = undoer.together(pure)
    if whole.result == "persists":
        return blame.set_aside(bracket, undoer, whole)
    likely = undoer.fewest(pure, whole.at) if whole.result == "mends" else pure
    for step in (each.commit for each in likely[:FEW]):
        undo = undoer.alone(step)
        if undo.result == "gone":
            quiet = tuple(each._replace(alone=False) for each in undo.undone)
            if onward := blame.set_aside(bracket, undoer, replace(undo, undone=quiet)):
                return onward
        # With no flip of its own, it must also be enough by itself.
        if undo.result == "mends" and is_redone(overlays, step):
            return named(bracket, overlays, step, undo, redone=True)
    if whole.result != "mends":
        return None
    why = "the commits between the candidates gave no evidence"
    return Narrowed(_with_rivals(overlays, flip, steps), why, whole)


def is_redone(overlays: Overlays, step: Commit) -> bool:
    return redo(overlays, step) == "after"


def redo(overlays: Overlays, step: Commit) -> Side | None:
    """Which end the older one behaves like, with only this step added."""
    build = overlays.builds.with_only([step])
    return overlays.narrowing.side(build, cold=True) if build else None


def named(bracket: Bracket, overlays: Overlays, step: Commit, undo: Undo, redone: bool) -> Bracket:
    proof: Proof = "undo_and_redo" if redone else "undo"
    found = blame.name(bracket.in_torch(), overlays.builds.repository, step, proof, undo)
    if step.binary:
        found = found.noting(f"only the Python of {step.sha[:12]} was undone, not its native code")
    return replace(found, evidence="overlay", python_step=undo.step)


def _with_rivals(overlays: Overlays, flip: Flip, steps: list[Commit]) -> list[int]:
    """The steps' positions, and the later ones that may have set the change off."""
    builds = overlays.builds
    own = [builds.position(step) for step in steps if builds.position(step)]
    binaries_matter = not flip.exact and not overlays.shows_on_older_binaries(flip)
    mixed = any(step.binary for step in steps)
    return sorted({*own, *(k for k in builds.binary if k > own[0] and (binaries_matter or mixed))})
