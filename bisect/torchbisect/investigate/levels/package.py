"""`--package`: from two releases of another package to its commit, with torch held still."""

from dataclasses import replace
from functools import partial

from packaging.utils import canonicalize_name

from torchbisect.builds.from_source import SourceBuilder
from torchbisect.builds.revisions import tagged
from torchbisect.git.commits import is_sha
from torchbisect.investigate.bracket import Bracket, History
from torchbisect.investigate.levels import blame, spans
from torchbisect.investigate.levels.history import with_history
from torchbisect.investigate.levels.narrowing import Narrowing, allows, apply, at_depth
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
    start, end = (name if is_sha(name) else tagged(repository, package, name) for name in labels)
    if not start or not end:
        missing = f"{repository.name} has no tag for {package} {labels[bool(start)]}"
        return Stop("unavailable", missing)
    history = History(repository, replace(repository.route(start, end), of_torch=False))
    bracket = with_history(bracket, history)
    if not history.route.steps:
        return bracket.stopped(Stop("answered", "both releases are the same commit"))
    if all(map(is_sha, labels)):  # the first search was among its commits
        return _concluded(bracket, history, Span(0, len(history.route.steps)))
    if not allows(trials, "commit"):
        return bracket.stopped(at_depth(trials))
    return apply(partial(_search, history=history), bracket, trials)


def _package(trials: Trials) -> str:
    return canonicalize_name(trials.context.options.package or "")


def _search(bracket: Bracket, trials: Trials, history: History) -> Bracket:
    (repository, route), narrowing = history, Narrowing(bracket, trials)
    shared = trials.context.source_builds
    builder = SourceBuilder(shared, repository, bracket.after.build, _package(trials))

    def make(position: int) -> Build:
        return builder.with_package(route.sources(position))

    def search(span: Span) -> Span:
        return spans.locate(narrowing, route, span, range(span.high), make)

    span = spans.lasting(narrowing, route, Span(0, len(route.steps)), search, make)
    bracket = span.qualify(bracket)
    if span.trouble:
        unlike = "wheels built from the tags do not show the change"
        return bracket.stopped(span.trouble.after(unlike, ": "))
    return _concluded(bracket, history, span)


def _concluded(bracket: Bracket, history: History, span: Span) -> Bracket:
    repository, route = history
    steps = [route.step(position) for position in route.between(span.low, span.high)]
    bracket = blame.conclude(replace(bracket, evidence="build"), repository, steps, proven=True)
    why = f"{count(len(steps), 'commit')} may be the cause: those between them do not build or run"
    return bracket.stopped(bracket.stop or Stop("no_evidence", why))
