"""`--package`: from two releases of another package to its commit, with torch held still."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from packaging.utils import canonicalize_name

from torchbisect.builds.from_source import SourceBuilder
from torchbisect.builds.revisions import tagged
from torchbisect.git.commits import Commit, is_sha, uncancelled
from torchbisect.git.patches import backwards, patched
from torchbisect.git.repository import Repository
from torchbisect.investigate.bracket import Bracket, History
from torchbisect.investigate.levels import blame, spans, undoing
from torchbisect.investigate.levels.history import with_history
from torchbisect.investigate.levels.narrowing import Narrowing, allows, apply, at_depth
from torchbisect.investigate.levels.proof import Undoer
from torchbisect.investigate.levels.spans import Span
from torchbisect.investigate.trials import Trials
from torchbisect.model.builds import Build
from torchbisect.model.records import Stop
from torchbisect.model.words import count


def blame_package(bracket: Bracket, trials: Trials) -> Bracket:
    """The bracket with the searched package as its cause, since nothing else was moved."""
    package = _package(trials)
    others = {name: change for name, change in bracket.package_changes.items() if name != package}
    return replace(bracket, cause="package", package=package, package_changes=others)


def find_commit(bracket: Bracket, trials: Trials) -> Bracket | Stop:
    """The bracket of the package's commit, or of the candidates."""
    package = _package(trials)
    if not trials.context.options.package_repo:
        hint = f"`--package-repo` would search the commits of {package} between the two"
        return Stop("unavailable", hint)
    repository = trials.context.repositories.package()
    labels = [end.label for end in bracket.ends.values()]
    start, end = (_commit_of(repository, package, end) for end in bracket.ends.values())
    if not start or not end:
        missing = f"{repository.name} has no tag for {package} {labels[bool(start)]}"
        return Stop("unavailable", missing)
    history = _history(repository, start, end)
    bracket = with_history(bracket, history)
    if not history.route.steps:
        return bracket.stopped(Stop("answered", "both releases are the same commit"))
    if not all(map(is_sha, labels)) and not allows(trials, "commit"):
        return bracket.stopped(at_depth(trials))
    return apply(partial(_search, history=history), bracket, trials)


def _package(trials: Trials) -> str:
    return canonicalize_name(trials.context.options.package or "")


def _commit_of(repository: Repository, package: str, build: Build) -> str | None:
    return build.label if is_sha(build.label) else tagged(repository, package, build.label)


def _history(repository: Repository, start: str, end: str) -> History:
    return History(repository, replace(repository.route(start, end), of_torch=False))


def _search(bracket: Bracket, trials: Trials, history: History) -> Bracket:
    (repository, route), narrowing = history, Narrowing(bracket, trials)
    shared, package = trials.context.source_builds, _package(trials)
    builder = SourceBuilder(shared, repository, bracket.after.build, package)

    def make(position: int) -> Build:
        sha = route.sources(position)
        changes = backwards(undoing.present(repository, bracket.undone, sha))
        return builder.with_package(sha, patched(repository, sha, changes).sources)

    span = Span(0, len(route.steps))
    if bracket.undone or bracket.level != "commit":  # else the first search was among these
        span = spans.locate(narrowing, route, span, range(span.high), make)
    bracket = span.qualify(bracket)
    if span.trouble and not bracket.undone:
        unlike = "wheels built from the tags do not show the change"
        return bracket.stopped(span.trouble.after(unlike, ": "))
    bracket = replace(bracket, evidence="build")
    steps = uncancelled([route.step(k) for k in route.between(span.low, span.high)])
    if len(steps) > 1 or span.trouble:
        return _open(bracket, repository, steps, "those between them do not build or run")
    undoer = Undoer(
        narrowing,
        history,
        partial(_commit_of, repository, package),
        lambda _, sha, patch: builder.with_package(sha, patch.sources if patch else {}),
        by_overlay=False,
    )
    so_far = blame.leave_open(bracket, repository, steps)
    return apply(lambda *_: _proven(bracket, undoer, steps[0]), so_far, trials)


def _proven(bracket: Bracket, undoer: Undoer, step: Commit) -> Bracket:
    """The answer once the step is undone on the far end. If that mends nothing, it searches on."""
    (repository, route), trials = undoer.history, undoer.narrowing.trials
    undo = undoer.alone(step)
    if undo.result in ("mends", "holds"):
        return blame.name(bracket, repository, step, "build", undo)
    onward = None if undo.result == "untried" else blame.set_aside(bracket, undoer, undo)
    if onward is None:
        later = [step, *undoer.after(step)]
        return _open(bracket, repository, later, f"{step.sha[:12]} may have been mended since")
    if onward.stop:
        return onward
    wide = Narrowing(onward, trials).between(bracket.before.build, undo.at.build, ())
    history = _history(repository, route.start, undo.at.sha)
    wide = with_history(blame_package(replace(wide, unexplained=None), trials), history)
    return apply(partial(_search, history=history), wide, trials)


def _open(bracket: Bracket, repository: Repository, steps: Sequence[Commit], why: str) -> Bracket:
    found = blame.leave_open(bracket, repository, steps)
    remain = f"{count(len(found.candidates), 'commit')} may be the cause: {why}"
    return found.stopped(Stop("no_evidence", remain))
