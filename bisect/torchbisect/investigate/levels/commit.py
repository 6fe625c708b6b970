"""From two builds and the route between them to the commit."""

from dataclasses import replace
from typing import NamedTuple

from torchbisect.git.commits import uncancelled
from torchbisect.investigate.bracket import Bracket, History, Undone
from torchbisect.investigate.levels import blame, by_build, leads, restart
from torchbisect.investigate.levels.by_overlay import Flip, Overlays
from torchbisect.investigate.levels.commit_builds import CommitBuilds
from torchbisect.investigate.levels.leads import Narrowed
from torchbisect.investigate.levels.narrowing import Narrowing, allows, apply, at_depth
from torchbisect.investigate.levels.spans import Span
from torchbisect.investigate.trials import Trials
from torchbisect.model.options import Level
from torchbisect.model.records import MOST_SUSPECTS, Stop
from torchbisect.model.words import count


class Why(NamedTuple):
    """Why these steps are the suspects."""

    text: str
    is_evidence: bool = True  # else nothing has ruled any step out


def find_commit(bracket: Bracket, trials: Trials) -> Bracket | Stop:
    """The bracket of one commit or of the candidates, or one that must be searched again.

    It is left open only for files or lines to follow.
    """
    history = bracket.history
    if history is None or not allows(trials, "commit"):
        return at_depth(trials)
    if not isinstance(history, History):
        return bracket.passing_over("commit", history.text) if allows(trials, "file") else history
    overlays = Overlays(CommitBuilds(Narrowing(bracket, trials), history))
    if not history.route.steps:
        why = "no commit between them can change the wheel, so they differ in how they were built"
        return _not_torch(bracket, overlays, why)
    found = _search(bracket, overlays)
    if not _goes_deeper(found, trials.context.options.depth):
        return found
    assert found.stop
    reason = "" if found.culprit else found.stop.text
    return replace(found.passing_over("commit", reason), stop=None)


def _goes_deeper(found: Bracket, depth: Level | None) -> bool:
    if not found.stop or (found.culprit and found.culprit.locations):
        return False
    if depth == "line":
        return bool(found.culprit) and found.stop.code == "answered"
    return depth == "file" and bool(found.python_step)


def _search(bracket: Bracket, overlays: Overlays) -> Bracket:
    builds = overlays.builds
    narrowed: list[Narrowed] = []
    idle: list[int] = []  # of leads that showed nothing
    for flip in overlays.flips():
        bracket = flip.span.qualify(bracket)
        result = leads.follow(bracket, overlays, flip)
        if isinstance(result, Bracket):
            return result
        if result is None:
            idle += flip.suspects
            continue
        narrowed.append(result)
        if len(flip.suspects) == 1 or flip.exact:  # else other binaries may run those between
            break
    if narrowed:
        best = min(narrowed, key=lambda each: len(each.suspects))
        bracket = replace(bracket.in_torch(), evidence="overlay", python_step=best.undo.step)
        return _by_build(bracket, overlays, best.suspects, Why(best.why), anchored=True)
    suspects = overlays.binary_suspects()
    if suspects is None:
        every = builds.route.between(0, builds.last)
        return _by_build(bracket, overlays, every, Why("overlays gave no evidence", False))
    if not suspects:
        before, after = (end.name for end in bracket.ends.values())
        why = (
            f"the change follows the binaries, yet no commit from {before} to {after} touches"
            " native code, so the two differ in how they were built or in another package"
        )
        return _not_torch(bracket, overlays, why)
    if builds.python:
        bracket = replace(bracket, evidence="overlay")
    return _by_build(
        bracket, overlays, sorted({*suspects, *idle}), Why("the change follows the binaries")
    )


def _not_torch(bracket: Bracket, overlays: Overlays, why: str) -> Bracket:
    if ended := restart.if_it_went_away(bracket, overlays.builds.by_overlay, ()):
        return ended
    if any(not each.until for each in bracket.undone):
        bracket = blame.leave_open(bracket, overlays.builds.repository, ())
    return replace(bracket, cause="unknown", stop=Stop("not_torch", why))


def _by_build(
    bracket: Bracket, overlays: Overlays, suspects: list[int], why: Why, *, anchored: bool = False
) -> Bracket:
    """The answer of exact builds. If they are cut short, the suspects are the candidates.

    `anchored` says that an undo has tied the suspects to the far end.
    """
    builds = overlays.builds
    steps = uncancelled(builds.steps(suspects))
    # Before hours are spent on it, see whether this is the change that the far end shows.
    if not anchored and (ended := restart.if_it_went_away(bracket, builds.by_overlay, steps)):
        return ended
    trials, likely = builds.narrowing.trials, list[int]()
    if _lines_may_tell(builds, suspects, why):
        from torchbisect.investigate.levels.line.commits import by_lines

        lined, likely = by_lines(bracket, overlays, suspects)
        if lined.stop:
            has_commits = lined.candidates or (lined.culprit and lined.culprit.commit)
            return lined if has_commits else _open(lined, builds, suspects, why)
        bracket = lined
        if lined.culprit and likely:  # they are not enough, so a later commit may have set them off
            rivals = (k for k in suspects if k > min(likely))
            suspects, why = sorted({*likely, *rivals}), Why("a later commit may matter too")
    so_far = _open(bracket, builds, suspects, why)
    found = apply(lambda *_: _settled(bracket, overlays, suspects, why, likely), so_far, trials)
    if found.culprit and found.culprit.commit:
        return replace(found, suspects=())
    first = [step.sha for step in map(builds.route.step, likely) if step.sha in found.candidates]
    if found.culprit and not first and why.is_evidence:
        cleared = "undoing it restores the old result, but its commit is cleared"
        places = (replace(place, why=cleared) for place in found.culprit.locations[:MOST_SUSPECTS])
        found = replace(found, culprit=None, suspects=tuple(places))
    return replace(found, candidates=tuple(dict.fromkeys([*first, *found.candidates])))


def _lines_may_tell(builds: CommitBuilds, suspects: list[int], why: Why) -> bool:
    """Unasked, they are not searched once overlays have shown that the binaries matter."""
    trials = builds.narrowing.trials
    if trials.context.options.depth == "line":
        return True
    is_open = not why.is_evidence or not any(k in builds.binary for k in suspects)
    return allows(trials, "file") and is_open and any(k in builds.python for k in suspects)


def _settled(
    bracket: Bracket, overlays: Overlays, suspects: list[int], why: Why, likely: list[int]
) -> Bracket:
    builds = overlays.builds
    by_build.ask_to_build(builds, suspects)
    span = by_build.settle(builds, suspects, likely)
    bracket = span.qualify(bracket).qualified(1, builds.uncompiled)
    inside = builds.route.between(span.low, span.high)
    left = [k for k in suspects if k in inside] or inside
    # Until an undo says otherwise, the change may have gone away after the span and come back.
    onward = sorted({*left, *(k for k in suspects if k > span.low)})
    built = builds.builder.can_make(*builds.to_build(span.high))
    trouble = span.trouble
    if not trouble and not any(k in builds.binary for k in inside):
        lead = leads.follow(bracket, overlays, Flip(span, inside, "after", exact=True))
        if isinstance(lead, Bracket):
            return lead
        onward = lead.suspects if isinstance(lead, Narrowed) else onward
    elif not trouble and built and (builds.builder.may_build or len(inside) == 1):
        if trouble := by_build.why_not_comparable(builds, span):
            onward = sorted({*suspects, *onward})
        elif isinstance(proven := _undo_built(bracket, builds, span, left), Bracket):
            return proven
        else:
            bracket = replace(bracket.in_torch(), evidence="build")
            onward = left if proven else onward
            if len(inside) == 1:
                unsure = "its undo gave no evidence, and it may have been mended since"
                begins = f"it begins at {builds.route.step(span.high).sha[:12]}"
                trouble = Stop("no_evidence", f"{begins}, but {unsure}")
    found = _open(bracket, builds, onward, why)
    return found.stopped(_what_settles(found, builds, onward, trouble).after(why.text, ", and "))


def _undo_built(
    bracket: Bracket, builds: CommitBuilds, span: Span, left: list[int]
) -> Bracket | bool:
    """The answer of a build of the far end without these steps, else whether they are its cause."""
    undoer, steps = builds.by_build, builds.steps(left)
    alone = span.high - span.low == 1
    undo = (
        undoer.alone(steps[0])
        if alone
        else undoer.together([Undone(step, alone=False) for step in steps])
    )
    if undo.result in ("persists", "gone"):
        return blame.set_aside(bracket, undoer, undo) or False
    # A build script may have broken the far end, where a build of our own would pass anyway.
    way = builds.repository.route(builds.route.start, undo.at.sha).steps
    scripts = any(step.binary and not step.native for step in way)
    if scripts and builds.narrowing.side(builds.builder.torch(undo.at.sha)) == "before":
        gone = replace(undo, undone=tuple(Undone(step, (), undo.at.sha, alone) for step in steps))
        return blame.set_aside(bracket, undoer, gone) or False
    if not alone or undo.result == "untried":
        return undo.result == "mends"
    found = blame.name(bracket.in_torch(), builds.repository, steps[0], "build", undo)
    return replace(found, evidence="build", python_step=None)


def _open(bracket: Bracket, builds: CommitBuilds, suspects: list[int], why: Why) -> Bracket:
    steps = restart.as_landed(builds.by_overlay, builds.steps(suspects))
    found = blame.leave_open(bracket, builds.repository, steps)
    nothing_learned = not why.is_evidence and len(suspects) == builds.last > 1
    return replace(found, level=bracket.level) if nothing_learned else found


def _what_settles(
    bracket: Bracket, builds: CommitBuilds, left: list[int], trouble: Stop | None
) -> Stop:
    remain = f"{count(len(bracket.candidates), 'commit')} may be the cause"
    if bracket.uncrossed:
        remain += f", or else {', '.join(bracket.uncrossed)}, which changed too"
    if not builds.builder.may_build and (needed := by_build.builds_needed(builds, left)):
        about = count(needed, "source build")
        return Stop(
            "needs_build", f"{remain}; `--from-source always` settles it with about {about}"
        )
    if trouble:
        return trouble.after(remain, ": ")
    if builds.builder.may_build:
        return Stop(
            "no_evidence",
            f"{remain}: those between them do not build or run."
            " A --source-command that gets past that would settle it",
        )
    if any(k in builds.binary for k in left):
        scripts = "a --source-command that runs the release's build scripts would settle it"
        return Stop("needs_build", f"{remain}; {scripts}")
    return Stop("no_evidence", f"{remain}; run the repro on each by hand")
