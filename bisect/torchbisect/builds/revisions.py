"""Between commits and builds: what a SHA, ref or tag names, and which wheels were made from it."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace

from torchbisect.builds.from_source import SourceBuilder, SourceBuilds
from torchbisect.builds.nightlies import nightly_day
from torchbisect.builds.overlays import with_python_of
from torchbisect.git.commits import Route, is_sha
from torchbisect.git.opening import Repositories
from torchbisect.git.repository import Repository
from torchbisect.model.builds import Build
from torchbisect.model.errors import InfraError, SwitchedOffError, UsageError
from torchbisect.model.protocols import Catalog

_NO_WHEEL = "no published wheel has its binaries; `--from-source always` builds it"


def runnable_commit(
    build: Build,
    catalog: Catalog,
    repositories: Repositories,
    source_builds: SourceBuilds,
    *,
    may_build: bool,
) -> Build:
    """The commit that `build` is labelled with, with something to install or marked unavailable."""
    try:
        repository = repositories.torch()
        sha = resolve(repository, build.label)
        build = replace(build, label=sha, commit=sha)
        builder = SourceBuilder(source_builds, repository, build)
        found = _without_building(catalog, builder, repository.sources_of(sha, build.name))
        if found is None and may_build and builder.allowed(1, f"at {build.name}"):
            found = builder.at(sha)
    except SwitchedOffError as error:
        return replace(build, unavailable=f"a commit needs PyTorch's repository: {error}")
    except InfraError as error:
        return replace(build, unavailable=str(error), unreachable=True)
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


def tagged(repository: Repository, package: str, version: str) -> str | None:
    """The commit of a package's release, under any of the usual names of a tag."""
    names = (f"v{version}", version, f"{package}-{version}", f"{package}-v{version}")
    return next(filter(None, map(repository.find, names)), None) if "." in version else None


def _without_building(catalog: Catalog, builder: SourceBuilder, sha: str) -> Build | None:
    """The commit's own wheel, or its Python over a wheel that differs from it in nothing native."""
    repository = builder.repository
    if builder.kept(sha):
        return builder.at(sha)
    kept = [(commit, "") for commit in builder.kept_commits() if repository.held(commit)]
    known: list[tuple[str, str]] = []
    outage = None
    try:
        known.extend(commits_near(catalog, repository, sha))
    except InfraError as error:  # those that came before it may be enough
        outage = error
    exact = []
    for commit, spec in [*known, *kept]:
        changes = repository.changes(commit, sha)
        if not any(change.native for change in changes):
            exact.append((commit != sha, len(changes), commit, spec))
    for *_, commit, spec in sorted(exact):
        try:
            base = wheel_of(catalog, repository, spec, commit) if spec else builder.at(commit)
        except InfraError as error:  # another index may have one
            base, outage = None, error
        if base:
            return with_python_of(builder.shared.cache, repository, base, commit, sha)
    if outage:
        raise outage
    return None


# Which published wheels belong to which commits.

_NEAREST_NIGHTLIES = 6
_UNLISTED_TRIES = 5


def git_version(catalog: Catalog, build: Build) -> str | None:
    """The full SHA that the build says it was made from, or None.

    An overlay's `commit` is that of the wheel under it, so a commit build answers with its label.
    """
    if build.kind == "commit" and is_sha(build.label):
        return build.label
    commit = catalog.commit_of(build)
    return commit if commit and is_sha(commit) else None


def source_commit(catalog: Catalog, repository: Repository, build: Build) -> str:
    """The commit, of main or a release branch, that the build was made from."""
    commit = git_version(catalog, build)
    if commit is None:
        raise InfraError(f"{build.name} does not say which commit it was built from")
    return repository.sources_of(commit, build.name)


def commits_near(catalog: Catalog, repository: Repository, sha: str) -> Iterator[tuple[str, str]]:
    """Commits that may have a wheel, each with the BUILD that names it."""
    ages = repository.ages
    age = ages.get(repository.place(sha) or "", 0)
    days = [day for day, commit in repository.nightlies.items() if commit in ages]
    days.sort(key=lambda day: abs(ages[repository.nightlies[day]] - age))
    for day in days[:_NEAREST_NIGHTLIES]:
        yield repository.nightlies[day], day
    for release in catalog.releases():
        if release.wheel and (commit := release_commit(catalog, repository, release)):
            yield commit, release.label


def release_commit(catalog: Catalog, repository: Repository, release: Build) -> str | None:
    """The commit of a release. Tags give it without asking the index about every wheel."""
    if repository.tags:
        return repository.tags.get(f"v{release.label}")
    return repository.held(git_version(catalog, release) or "")


def wheel_of(catalog: Catalog, repository: Repository, spec: str, sha: str) -> Build | None:
    """The build that `spec` names, if it has a wheel that was made from commit `sha`.

    Raises InfraError if its index does not answer.
    """
    try:
        build = catalog.prepare(catalog.resolve(spec))
    except (SwitchedOffError, UsageError):
        return None
    if build.unreachable:
        raise InfraError(build.unavailable)
    with suppress(InfraError):  # it does not say, or names a commit that the repository lacks
        return build if build.wheel and source_commit(catalog, repository, build) == sha else None
    return None


def nightlies_on(catalog: Catalog, repository: Repository, route: Route) -> list[Build]:
    """The nightlies of the route's commits, oldest first and without its ends.

    Some still need `prepare`.
    """
    inside = {commit.sha for commit in route.commits if not commit.dropped} - {route.end}
    days = sorted(day for day, commit in repository.nightlies.items() if commit in inside)
    if not days:
        return []
    builds = catalog.nightlies()
    first, last = _first_found(catalog, days), _first_found(catalog, reversed(days))
    if first and last:
        builds = [*catalog.nightlies_between(first, last), first, last, *builds]
    by_day = {f"{nightly_day(build):%Y%m%d}": build for build in builds}
    return [by_day[day] for day in days if day in by_day]


def _first_found(catalog: Catalog, days: Iterable[str]) -> Build | None:
    for day in list(days)[:_UNLISTED_TRIES]:
        try:
            return catalog.resolve(day)
        except UsageError:
            continue
    return None
