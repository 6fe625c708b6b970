"""`--package`: another package's releases or commits, with torch held still."""

import difflib
from dataclasses import replace
from functools import partial

from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from torchbisect.builds import package_releases
from torchbisect.builds.from_source import SourceBuilder
from torchbisect.builds.revisions import resolve
from torchbisect.git.commits import is_sha
from torchbisect.git.open_repository import package_repository
from torchbisect.git.repository import Repository
from torchbisect.investigate.levels import blame
from torchbisect.investigate.levels.commit_builds import Span, locate
from torchbisect.investigate.levels.narrowing import Narrowing
from torchbisect.model.builds import Build, Window
from torchbisect.model.errors import InfraError, UntestableError, UsageError
from torchbisect.model.plans import Repro
from torchbisect.model.protocols import Context
from torchbisect.model.words import count


def _package(context: Context) -> str:
    return canonicalize_name(context.options.package or "")


def package_window(context: Context, repro: Repro, torch: Build) -> Window:
    options, package = context.options, _package(context)
    try:
        versions = package_releases(package, context.settings, repro.target)
    except (InfraError, UsageError):
        if not options.package_repo or not package.replace("-", "").isalnum():
            raise
        versions = []
    given = [end for end in (options.good, options.bad) if end]
    unknown = [end for end in given if _position(versions, end) is None]
    if options.package_repo and (unknown or len(versions) < 2):
        return _commit_window(context, torch, versions)
    if unknown or not versions:
        near = difflib.get_close_matches(unknown[0], versions) if unknown else []
        hint = f" Near it: {', '.join(near)}." if near else ""
        raise UsageError(
            f"{package} has no release {' '.join(unknown[:1])} with a wheel for Python"
            f" {torch.python}.{hint} For a commit or ref, give --package-repo."
        )
    good = _position(versions, options.good) if options.good else 0
    bad = _position(versions, options.bad or "latest")
    assert good is not None and bad is not None
    if good == bad and len(given) == 2:
        raise UsageError(
            f"--good and --bad are both {versions[good]}. Name two different releases."
        )
    builds = [
        replace(torch, label=version, pins=(*torch.pins, f"{package}=={version}"))
        for version in versions[min(good, bad) : max(good, bad) + 1]
    ]
    return Window(tuple(builds), "release", bool(options.good), bool(options.bad), good > bad)


def _position(versions: list[str], spec: str) -> int | None:
    if spec == "latest" and versions:
        return len(versions) - 1
    try:
        return [Version(version) for version in versions].index(Version(spec))
    except (InvalidVersion, ValueError):
        return None


def _commit_window(context: Context, torch: Build, versions: list[str]) -> Window:
    options, repository = context.options, package_repository(context)

    def commit_of(spec: str) -> str:
        position = _position(versions, spec)
        tagged = _tagged(context, repository, spec if position is None else versions[position])
        return repository.sources_of(tagged or resolve(repository, spec), spec)

    bad = commit_of(options.bad or repository.main() or "main")
    good = commit_of(options.good) if options.good else repository.root(bad)
    if good == bad:
        raise UsageError(f"Both ends are commit {good[:12]}. Give --good and --bad that differ.")
    backwards = repository.descends(good, bad)
    route = repository.route(*((bad, good) if backwards else (good, bad)))
    shas = [route.start, *(commit.result for commit in route.commits)]
    builder = SourceBuilder(context, repository, torch, _package(context))
    return Window(
        tuple(replace(torch, label=sha) for sha in shas),
        "commit",
        bool(options.good),
        bool(options.bad),
        backwards,
        partial(_with_wheel, builder),
    )


def _tagged(context: Context, repository: Repository, version: str) -> str | None:
    package = _package(context)
    names = (f"v{version}", version, f"{package}-{version}", f"{package}-v{version}")
    return next(filter(None, map(repository.find, names)), None) if "." in version else None


def _with_wheel(builder: SourceBuilder, build: Build) -> Build:
    """`build` is labelled with a commit of the package."""
    pins = tuple(pin for pin in builder.like.pins if not pin.startswith(f"{builder.package}=="))
    build = replace(builder.like, label=build.label, pins=pins, extra_wheels=())
    try:
        return replace(build, extra_wheels=(builder.wheel(build.label),))
    except UntestableError as error:
        return replace(build, unavailable=str(error))


def deepen_package(inquiry: Narrowing) -> str:
    """Returns why it went no further."""
    context, package = inquiry.context, _package(inquiry.context)
    others = {p: c for p, c in inquiry.finding.package_changes.items() if p != package}
    # torch is held still, so its commits say nothing here.
    inquiry.update(cause="package", package=package, package_changes=others)
    inquiry.update(commit_range=None, compare_url=None)
    if not context.options.package_repo:
        return f"`--package-repo` would search the commits of {package} between the two"
    repository = package_repository(context)
    labels = [end.label for end in inquiry.ends.values()]
    start, end = (
        label if is_sha(label) else _tagged(context, repository, label) for label in labels
    )
    if not start or not end:
        return f"{repository.name} has no tag for {package} {labels[bool(start)]}"
    route = replace(repository.route(start, end), of_torch=False)
    blame.set_range_on_main(inquiry, repository, route)
    if not route.steps:
        return "both releases are the same commit"
    span = Span(0, len(route.steps))
    if not all(map(is_sha, labels)):
        if not inquiry.allows("commit"):
            return f"--depth is {context.options.depth}"
        builder = SourceBuilder(context, repository, inquiry.ends["after"], package)

        def make(position: int) -> Build:
            return _with_wheel(builder, replace(builder.like, label=route.sources(position)))

        def search(first: int) -> Span:
            whole = Span(first, len(route.steps))
            return locate(inquiry, route, whole, range(whole.high), make)

        span = blame.lasting(inquiry, route, span.high, search, make)
        if span.trouble:
            return f"wheels built from the tags do not show the change: {span.trouble}"
    inquiry.update(evidence="build")
    steps = [route.step(position) for position in route.between(span.low, span.high)]
    if culprit := blame.conclude(inquiry, repository, steps, proven=True):
        return blame.reason_for(inquiry, culprit)
    return f"{count(len(steps), 'commit')} may be the cause: those between them do not build or run"
