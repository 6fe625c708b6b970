"""From two builds and the route between them to the commit."""

from dataclasses import replace

from torchbisect.investigate.bracket import Bracket, History, PythonStep
from torchbisect.investigate.levels import blame, by_build, by_overlay
from torchbisect.investigate.levels.commit_builds import CommitBuilds
from torchbisect.investigate.levels.narrowing import Narrowing, allows, apply, at_depth
from torchbisect.investigate.levels.spans import Span
from torchbisect.investigate.trials import Trials
from torchbisect.model.records import Stop
from torchbisect.model.words import count


def find_commit(bracket: Bracket, trials: Trials) -> Bracket | Stop:
    """The bracket of one commit, or of the candidates. It is left open only for files to follow."""
    history = bracket.history
    if history is None or not allows(trials, "commit"):
        return at_depth(trials)
    if not isinstance(history, History):
        return bracket.passing_over("commit", history.text) if allows(trials, "file") else history
    if not history.route.steps:
        why = "no commit between them can change the wheel, so they differ in how they were built"
        return replace(bracket, cause="unknown", stop=Stop("not_torch", why))
    builds = CommitBuilds(Narrowing(bracket, trials), history)
    crossing = by_overlay.cross(builds)
    if crossing.follows_binaries:
        return _native(bracket, builds)
    flip, searched = by_overlay.find_flip(builds, crossing)
    bracket = searched.qualify(bracket)
    if flip is None:
        everything = history.route.between(0, builds.last)
        return _by_build(bracket, builds, everything, "overlays gave no evidence", narrowed=False)
    bracket = replace(bracket, evidence="overlay", cause="torch", uncrossed=())
    return apply(lambda so_far, _: _python(so_far, builds, crossing, flip), bracket, trials)


def _python(
    bracket: Bracket, builds: CommitBuilds, crossing: by_overlay.Crossing, flip: by_overlay.Flip
) -> Bracket:
    """The answer when a change of Python alone flips the result."""
    if rivals := by_overlay.rivals(builds, crossing, flip):
        suspects = sorted({*flip.suspects, *rivals})
        return _by_build(bracket, builds, suspects, "both the Python and the binaries matter")
    steps = [builds.route.step(position) for position in flip.suspects]
    if len(steps) > 1 and builds.native:
        return _by_build(bracket, builds, flip.suspects, "some overlays gave no evidence")
    bracket = blame.conclude(bracket, builds.repository, steps, proven=len(steps) == 1)
    silent = "the commits between the candidates gave no evidence; run the repro on each by hand"
    wants_files = builds.narrowing.trials.context.options.depth == "file"
    if not wants_files or not (bracket.culprit or bracket.candidates):
        return bracket.stopped(bracket.stop or Stop("no_evidence", silent))
    if bracket.candidates:
        bracket = bracket.passing_over("commit", silent)
    old, new = map(builds.route.sources, (flip.low, flip.high))
    step = PythonStep(builds.over(flip.binaries, flip.low), old, new)
    return replace(bracket, python_step=step, stop=None)


def _native(bracket: Bracket, builds: CommitBuilds) -> Bracket:
    """The answer when the change follows the binaries."""
    if not builds.native:
        before, after = (end.name for end in bracket.ends.values())
        why = (
            f"the change follows the binaries, yet no commit from {before} to {after} touches"
            " native code, so the two differ in how they were built or in another package"
        )
        return replace(bracket, cause="unknown", stop=Stop("not_torch", why))
    if builds.python:
        bracket = replace(bracket, evidence="overlay")
    return _by_build(bracket, builds, builds.native, "the change follows the binaries")


def _by_build(
    bracket: Bracket, builds: CommitBuilds, suspects: list[int], why: str, *, narrowed: bool = True
) -> Bracket:
    """The answer of exact builds. If they are cut short, the suspects are the candidates."""
    steps = [builds.route.step(position) for position in suspects]
    so_far = blame.conclude(bracket, builds.repository, steps, proven=False)
    if not narrowed:
        so_far = replace(so_far, level=bracket.level)
    trials = builds.narrowing.trials
    return apply(lambda *_: _settled(bracket, builds, suspects, why, narrowed), so_far, trials)


def _settled(
    bracket: Bracket, builds: CommitBuilds, suspects: list[int], why: str, narrowed: bool
) -> Bracket:
    span, built = by_build.settle(builds, suspects)
    inside = builds.route.between(span.low, span.high)
    left = [position for position in suspects if position in inside] or inside
    ends = [builds.exact(span.low), builds.exact(span.high)]
    own, wheels_differ = list(map(builds.builder.made, ends)), ends[0].wheel != ends[1].wheel
    # Between two different published wheels, a package that changed too is a rival.
    rivalled = bool(bracket.uncrossed) and wheels_differ and not all(own)
    found = blame.conclude(
        replace(span, untested=(*span.untested, *builds.uncompiled)).qualify(bracket),
        builds.repository,
        [builds.route.step(position) for position in left],
        proven=len(left) == 1 and not span.trouble and not rivalled,
    )
    if any(own) and wheels_differ:
        found = replace(found, evidence="build")
    elif any(end.overlay for end in ends):
        found = replace(found, evidence="overlay")
    if found.stop:
        return replace(found, cause="torch")
    if not narrowed and (span.low, span.high) == (0, builds.last):
        found = replace(found, level=bracket.level)
    return found.stopped(_what_settles(found, builds, span, left, built).after(why, ", and "))


def _what_settles(
    bracket: Bracket, builds: CommitBuilds, span: Span, left: list[int], built: bool
) -> Stop:
    remain = f"{count(len(bracket.candidates), 'commit')} may be the cause"
    if span.trouble:
        return span.trouble.after(remain, ": ")
    if len(left) == 1:
        packages = ", ".join(bracket.uncrossed)
        return Stop("no_evidence", f"{remain}, or else {packages}, which changed too")
    if not built and (needed := by_build.builds_needed(builds, left)):
        about = count(needed, "source build")
        return Stop(
            "needs_build", f"{remain}; `--from-source always` settles it with about {about}"
        )
    return Stop(
        "no_evidence",
        f"{remain}: those between them do not build or run."
        " A --source-command that gets past that would settle it",
    )
