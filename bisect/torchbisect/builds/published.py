"""Which published wheels belong to which commits."""

from collections.abc import Iterable, Iterator
from contextlib import suppress

from torchbisect.git.commits import Route, is_sha
from torchbisect.git.repository import Repository
from torchbisect.model.builds import Build
from torchbisect.model.errors import InfraError, SwitchedOffError, UsageError
from torchbisect.model.protocols import Catalog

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


def sources(catalog: Catalog, repository: Repository, build: Build) -> str:
    """The commit, of main or a release branch, that the build was made from."""
    commit = git_version(catalog, build)
    if commit is None:
        raise InfraError(f"{build.name} does not say which commit it was built from")
    return repository.sources_of(commit, build.name)


def near(catalog: Catalog, repository: Repository, sha: str) -> Iterator[tuple[str, str]]:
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
        return build if build.wheel and sources(catalog, repository, build) == sha else None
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
    by_day = {build.label[-8:]: build for build in builds}
    return [by_day[day] for day in days if day in by_day]


def _first_found(catalog: Catalog, days: Iterable[str]) -> Build | None:
    for day in list(days)[:_UNLISTED_TRIES]:
        try:
            return catalog.resolve(day)
        except UsageError:
            continue
    return None
