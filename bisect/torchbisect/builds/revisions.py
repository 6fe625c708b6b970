"""A SHA or ref of torch as a build, and as the end of a search."""

from dataclasses import replace
from functools import partial

from torchbisect.builds import published
from torchbisect.builds.from_source import SourceBuilder
from torchbisect.builds.overlays import with_python_of
from torchbisect.git.commits import Route
from torchbisect.git.open_repository import torch_repository
from torchbisect.git.repository import Repository
from torchbisect.model.builds import Build, Window
from torchbisect.model.errors import InfraError, UsageError
from torchbisect.model.protocols import Context

_NO_WHEEL = "no published wheel has its binaries; `--from-source always` builds it"


def runnable_commit(context: Context, build: Build, *, may_build: bool = True) -> Build:
    try:
        repository = torch_repository(context)
        sha = resolve(repository, build.label)
        build = replace(build, label=sha, commit=sha)
        builder = SourceBuilder(context, repository, build)
        found = _without_building(builder, repository.sources_of(sha, build.name))
        if found is None and may_build and builder.allowed(1, f"at {build.name}"):
            found = builder.torch(sha)
    except InfraError as error:
        return replace(build, unavailable=f"a commit needs PyTorch's repository: {error}")
    if found is None:
        return replace(build, unavailable=_NO_WHEEL)
    return replace(found, kind="commit", label=sha, commit=sha)


def resolve(repository: Repository, revision: str) -> str:
    if sha := repository.find(revision):
        return sha
    if repository.clone and repository.clone.trouble:
        raise InfraError(repository.clone.trouble)
    raise UsageError(
        f"{revision!r} is neither a version nor a commit or ref of {repository.name}. Check its"
        " spelling, or fetch it into that repository."
    )


def _without_building(builder: SourceBuilder, sha: str) -> Build | None:
    """Its own wheel, or its Python over a wheel that differs from it in nothing native."""
    context, repository = builder.context, builder.repository
    if builder.kept(sha):
        return builder.torch(sha)
    kept = [(commit, "") for commit in builder.kept_commits() if repository.held(commit)]
    exact = []
    for commit, spec in [*published.near(context.catalog, repository, sha), *kept]:
        changes = repository.changes(commit, sha)
        if not any(change.native for change in changes):
            exact.append((commit != sha, len(changes), commit, spec))
    for *_, commit, spec in sorted(exact):
        if spec:
            base = published.wheel_of(context.catalog, repository, spec, commit)
        else:
            base = builder.torch(commit)
        if base:
            return with_python_of(context.settings.cache, repository, base, commit, sha)
    return None


def commit_window(context: Context, listed: Window) -> Window:
    """The catalog cannot place a commit. `listed` is what it made of the ends all the same."""
    if context.settings.torch_repo == "none":
        raise UsageError(
            "A SHA or ref needs PyTorch's repository, but --torch-repo is none. Give it a"
            " checkout's path, a URL or auto."
        )
    repository = torch_repository(context)
    if not listed.old_end_given:
        return _back_from(context, repository, listed)
    ends = [_pinned(repository, listed.builds[0]), _pinned(repository, listed.builds[-1])]
    if listed.reversed:
        ends.reverse()
    if not all(published.git_version(context.catalog, end) for end in ends):
        return replace(listed, builds=tuple(_ready(context, b) for b in listed.builds))
    good, bad = (published.sources(context.catalog, repository, end) for end in ends)
    if not listed.new_end_given and (good == bad or _is_later(repository, good, bad)):
        bad = repository.main() or bad
        ends[1] = replace(ends[0], label=bad, version=bad, commit=bad)
    if good == bad:
        raise UsageError(f"Both ends are commit {good[:12]}. Give --good and --bad that differ.")
    backwards = _is_later(repository, good, bad)
    route = repository.route(*((bad, good) if backwards else (good, bad)))
    old, new = (_ready(context, end) for end in (reversed(ends) if backwards else ends))
    return Window(
        (old, *_inside(context, repository, route, old, new), new),
        "commit",
        new_end_given=listed.new_end_given,
        reversed=backwards,
        prepare=partial(_ready, context, may_build=False),
    )


def _back_from(context: Context, repository: Repository, listed: Window) -> Window:
    *releases, commit = listed.builds
    sha = resolve(repository, commit.label)
    known = [(published.release_commit(context.catalog, repository, b), b) for b in releases]
    earlier = [build for own, build in known if own and _is_later(repository, sha, own)]
    if not earlier:
        raise UsageError(f"No release is known to come before {sha[:12]}. Give --good.")
    return replace(listed, builds=(*earlier, _ready(context, commit)))


def _inside(
    context: Context, repository: Repository, route: Route, old: Build, new: Build
) -> list[Build]:
    """What runs with no build. Narrowing goes on between the two that the search ends at."""
    try:
        if nightlies := published.nightlies_on(context.catalog, repository, route):
            return nightlies
    except InfraError:
        pass
    last = len(route.steps)
    native = route.native(0, last)
    positions = [
        position
        for position in range(1, last)
        if (old.wheel and (not native or position < native[0]))
        or (new.wheel and (not native or position >= native[-1]))
    ]
    shas = map(route.sources, positions)
    return [Build("commit", sha, sha, new.python, new.device, commit=sha) for sha in shas]


def _is_later(repository: Repository, one: str, another: str) -> bool:
    places = repository.place(one), repository.place(another)
    if places[0] and places[1] and places[0] != places[1]:
        return repository.descends(places[0], places[1])
    return one != another and repository.descends(one, another)


def _pinned(repository: Repository, build: Build) -> Build:
    if build.kind != "commit":
        return build
    sha = resolve(repository, build.label)
    return replace(build, label=sha, commit=sha)


def _ready(context: Context, build: Build, *, may_build: bool = True) -> Build:
    if build.kind != "commit" or build.wheel or build.unavailable:
        return context.catalog.prepare(build)
    return runnable_commit(context, build, may_build=may_build)
