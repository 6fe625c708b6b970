"""The builds that a search starts with: published ones, torch's commits, or another package's."""

import difflib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from torchbisect.builds.from_source import SourceBuilder
from torchbisect.builds.revisions import (
    git_version,
    nightlies_on,
    release_commit,
    resolve,
    source_commit,
    tagged,
)
from torchbisect.git.commits import Route
from torchbisect.git.repository import Repository
from torchbisect.git.trees import Checkout
from torchbisect.investigate import messages
from torchbisect.investigate.context import Context
from torchbisect.investigate.project_builds import ProjectBuilds
from torchbisect.investigate.project_sides import between, laid_over
from torchbisect.model.builds import Build, Revision, Window
from torchbisect.model.errors import InfraError, UsageError
from torchbisect.model.plans import Plan, Repro
from torchbisect.model.sides import day_in


def first_window(context: Context, plan: Plan, good: str | None, bad: str | None) -> Window:
    """The builds from one end to the other. An end that is None is left open."""
    context.repositories.check_paths()
    if context.options.package:
        return _package_window(context, plan, good, bad)
    if context.options.torch:
        build = _held_torch(context)
        return Window((build,), build.kind if build.kind in ("nightly", "commit") else "release")
    listed = context.catalog.window(good, bad, plan.repro.good)
    has_commits = any(build.kind == "commit" for build in listed.builds)
    return _commit_window(context, listed) if has_commits else listed


def window_between(context: Context, plan: Plan, good: Build, bad: Build) -> Window:
    """The published builds or revisions between the two. A wheel or an interpreter has none."""
    if bad.is_of_project:
        return between(ProjectBuilds(context, plan.repro), good, bad)
    if {good.kind, bad.kind} <= {"release", "nightly"} and good.label != bad.label:
        context.repositories.check_paths()
        with suppress(UsageError):  # the index may have dropped the older
            window = first_window(context, plan, good.spec, bad.spec)
            if not window.reversed:
                return window
    return Window((good, bad), "nightly" if bad.kind == "nightly" else "release")


# Torch's commits


def _commit_window(context: Context, listed: Window) -> Window:
    """The builds between the ends of `listed`, which the catalog could not put in order."""
    if context.settings.torch_repo == "none":
        raise UsageError(
            "A SHA or ref needs PyTorch's repository, but --torch-repo is none. Give it a"
            " checkout's path, a URL or auto."
        )
    repository = context.repositories.torch()
    if not listed.old_end_given:
        return _back_from(context, repository, listed)
    ends = [_pinned(repository, listed.builds[0]), _pinned(repository, listed.builds[-1])]
    if listed.reversed:
        ends.reverse()
    if not all(git_version(context.catalog, end) for end in ends):
        return replace(listed, builds=tuple(context.runnable(b) for b in listed.builds))
    good, bad = (source_commit(context.catalog, repository, end) for end in ends)
    if not listed.new_end_given and (good == bad or _is_later(repository, good, bad)):
        bad = repository.main() or bad
        ends[1] = replace(ends[0], label=bad, version=bad, commit=bad)
    if good == bad:
        raise UsageError(f"Both ends are commit {good[:12]}. Give --good and --bad that differ.")
    backwards = _is_later(repository, good, bad)
    route = repository.route(*((bad, good) if backwards else (good, bad)))
    old, new = (context.runnable(end) for end in (reversed(ends) if backwards else ends))
    return Window(
        (old, *_inside(context, repository, route, old, new), new),
        "commit",
        new_end_given=listed.new_end_given,
        reversed=backwards,
        prepare=partial(context.runnable, may_build=False),
    )


def _back_from(context: Context, repository: Repository, listed: Window) -> Window:
    *releases, commit = listed.builds
    sha = resolve(repository, commit.label)
    known = [(release_commit(context.catalog, repository, b), b) for b in releases]
    earlier = [build for own, build in known if own and _is_later(repository, sha, own)]
    if not earlier:
        raise UsageError(f"No release is known to come before {sha[:12]}. Give --good.")
    return replace(listed, builds=(*earlier, context.runnable(commit)))


def _inside(
    context: Context, repository: Repository, route: Route, old: Build, new: Build
) -> list[Build]:
    """The builds on the route that need no compiling. Narrowing goes on below them."""
    with suppress(InfraError):
        if nightlies := nightlies_on(context.catalog, repository, route):
            return nightlies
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


# Another package


def _package_window(context: Context, plan: Plan, good: str | None, bad: str | None) -> Window:
    """The package's releases if the ends are among them, else its commits."""
    options, torch = context.options, _held_torch(context)
    package = canonicalize_name(options.package or "")
    try:
        versions = context.catalog.releases_of(package)
    except (InfraError, UsageError):
        if not options.package_repo or not package.replace("-", "").isalnum():
            raise
        versions = []
    if not options.package_repo:
        good, bad = (_release_by(context, end) for end in (good, bad))
    given = [end for end in (good, bad) if end]
    unknown = [end for end in given if _position(versions, end) is None]
    if options.package_repo and (unknown or len(versions) < 2):
        return _package_commits(
            package_builder(context, plan.repro, torch), plan, versions, good, bad
        )
    if unknown or not versions:
        near = difflib.get_close_matches(unknown[0], versions) if unknown else []
        hint = f" Near it: {', '.join(near)}." if near else ""
        raise UsageError(
            f"{package} has no release {' '.join(unknown[:1])} with a wheel for Python"
            f" {torch.python}.{hint} For a commit or ref, give --package-repo."
        )
    first, last = _position(versions, good) if good else 0, _position(versions, bad or "latest")
    assert first is not None and last is not None
    if first == last and len(given) == 2:
        raise UsageError(
            f"--good and --bad are both {versions[first]}. Name two different releases."
        )
    builds = [
        replace(torch, label=version, pins=(*torch.pins, f"{package}=={version}"))
        for version in versions[min(first, last) : max(first, last) + 1]
    ]
    window = Window(tuple(builds), "release", bool(good), bool(bad), first > last)
    if not context.repositories.holds_package(plan.repro):
        return window
    return _with_tagged_files(package_builder(context, plan.repro, torch), plan, window)


def package_builder(context: Context, repro: Repro, like: Build) -> SourceBuilder:
    """Builds the commits of `--package`, which run their own files if the repro is among them."""
    repositories, package = context.repositories, canonicalize_name(context.options.package or "")
    checkout = repositories.project(repro) if repositories.holds_package(repro) else None
    shared, repository = context.source_builds, repositories.package()
    return SourceBuilder(shared, repository, like, package, repro, checkout=checkout)


def _with_tagged_files(builder: SourceBuilder, plan: Plan, window: Window) -> Window:
    """Each release with the files of its tag, if all have one."""
    checkout, labels = builder.checkout, [build.label for build in window.builds]
    tags = [tagged(builder.repository, builder.package, label) for label in labels]
    if not (checkout and all(tags)):
        return window
    like, notes = _like_every_revision(checkout, plan, [tags[0], tags[-1]])
    revisions = (checkout.revision(like, tag or "", {}) for tag in tags)
    builds = (replace(b, revision=r) for b, r in zip(window.builds, revisions, strict=True))
    return replace(window, builds=tuple(builds), notes=notes)


def _like_every_revision(
    checkout: Checkout, plan: Plan, ends: Sequence[str | None]
) -> tuple[Revision, tuple[str, ...]]:
    laid = laid_over(checkout, plan.jobs, ends)
    notes = (messages.laid_over([name for name, _ in laid]),) if laid else ()
    return Revision("", laid=laid), notes


def _held_torch(context: Context) -> Build:
    options = context.options
    if not options.torch:
        raise UsageError("--package needs --torch BUILD, the torch to hold fixed.")
    if (options.package or "").lower() == "torch":
        raise UsageError("torch is what is searched by default. Leave out --package and --torch.")
    torch = context.runnable(context.catalog.resolve(options.torch))
    if torch.interpreter and options.package:
        raise UsageError(
            "--torch: an interpreter is used as it is, so --package cannot change a package in"
            " it. Give a version or a wheel's path."
        )
    if torch.unavailable:
        raise UsageError(f"--torch {options.torch} cannot be used: {torch.unavailable}")
    return torch


def _release_by(context: Context, spec: str | None) -> str | None:
    """The spec, or for a date the newest release that was out by the end of that day."""
    if not (day := day_in(spec)):
        return spec
    package = canonicalize_name(context.options.package or "")
    if not (versions := context.catalog.releases_of(package, day)):
        raise UsageError(
            f"The index lists no release of {package} as uploaded by {day}. Give a later date or a"
            " version, or search its commits with --package-repo."
        )
    return versions[-1]


def _position(versions: list[str], spec: str) -> int | None:
    if spec == "latest" and versions:
        return len(versions) - 1
    try:
        return [Version(version) for version in versions].index(Version(spec))
    except (InvalidVersion, ValueError):
        return None


def _package_commits(
    builder: SourceBuilder, plan: Plan, versions: list[str], good: str | None, bad: str | None
) -> Window:
    repository = builder.repository

    def commit_of(spec: str) -> str:
        if day := day_in(spec):
            if sha := repository.as_of(day, repository.main() or "HEAD"):
                return sha
            raise UsageError(f"{repository.name} has no commit by {day}. Give a later date.")
        position = _position(versions, spec)
        tag = tagged(repository, builder.package, spec if position is None else versions[position])
        return repository.sources_of(tag or resolve(repository, spec), spec)

    last = commit_of(bad or repository.main() or "main")
    first = commit_of(good) if good else repository.root(last)
    if first == last:
        raise UsageError(f"Both ends are commit {first[:12]}. Give --good and --bad that differ.")
    backwards = repository.descends(first, last)
    route = repository.route(*((last, first) if backwards else (first, last)))
    shas = [route.start, *(commit.result for commit in route.commits)]
    notes: tuple[str, ...] = ()
    if builder.checkout:
        revision, notes = _like_every_revision(builder.checkout, plan, [first, last])
        builder = replace(builder, like=replace(builder.like, revision=revision))
    return Window(
        # A wheel that is kept costs nothing to prepare, and may have stored outcomes.
        tuple(builder.at(sha) if builder.kept(sha) else builder.unbuilt(sha) for sha in shas),
        "commit",
        bool(good),
        bool(bad),
        backwards,
        lambda build: builder.at(build.package_commit or ""),
        lambda build: bool(build.extra_wheels),
        notes=notes,
    )
