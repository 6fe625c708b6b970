"""From a SHA, ref or tag to its commit, and from a commit of torch to a build."""

from dataclasses import replace

from torchbisect.builds import published
from torchbisect.builds.from_source import SourceBuilder, SourceBuilds
from torchbisect.builds.overlays import with_python_of
from torchbisect.git.open_repository import Repositories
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
            found = builder.torch(sha)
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
        return builder.torch(sha)
    kept = [(commit, "") for commit in builder.kept_commits() if repository.held(commit)]
    known: list[tuple[str, str]] = []
    outage = None
    try:
        known.extend(published.near(catalog, repository, sha))
    except InfraError as error:  # those that came before it may be enough
        outage = error
    exact = []
    for commit, spec in [*known, *kept]:
        changes = repository.changes(commit, sha)
        if not any(change.native for change in changes):
            exact.append((commit != sha, len(changes), commit, spec))
    for *_, commit, spec in sorted(exact):
        try:
            base = (
                published.wheel_of(catalog, repository, spec, commit)
                if spec
                else builder.torch(commit)
            )
        except InfraError as error:  # another index may have one
            base, outage = None, error
        if base:
            return with_python_of(builder.shared.cache, repository, base, commit, sha)
    if outage:
        raise outage
    return None
