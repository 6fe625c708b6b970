"""The window of `--package`: another package's releases or commits, with torch held still."""

import difflib
import re
from dataclasses import replace
from datetime import date

from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from torchbisect.builds import package_releases
from torchbisect.builds.from_source import SourceBuilder
from torchbisect.builds.revisions import resolve, tagged
from torchbisect.investigate.context import Context
from torchbisect.model.builds import Build, Window
from torchbisect.model.errors import InfraError, UsageError
from torchbisect.model.plans import Repro


def package_window(context: Context, repro: Repro, good: str | None, bad: str | None) -> Window:
    """The package's releases if the ends are among them, else its commits."""
    options, torch = context.options, _held_torch(context)
    package = canonicalize_name(options.package or "")
    try:
        versions = package_releases(package, context.settings, repro.target)
    except (InfraError, UsageError):
        if not options.package_repo or not package.replace("-", "").isalnum():
            raise
        versions = []
    if not options.package_repo:
        good, bad = (_release_by(context, repro, end) for end in (good, bad))
    given = [end for end in (good, bad) if end]
    unknown = [end for end in given if _position(versions, end) is None]
    if options.package_repo and (unknown or len(versions) < 2):
        repository = context.repositories.package()
        builder = SourceBuilder(context.source_builds, repository, torch, package)
        return _commits(builder, versions, good, bad)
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
    return Window(tuple(builds), "release", bool(good), bool(bad), first > last)


def _held_torch(context: Context) -> Build:
    options = context.options
    if not options.torch:
        raise UsageError("--package needs --torch BUILD, the torch to hold fixed.")
    if (options.package or "").lower() == "torch":
        raise UsageError("torch is what is searched by default. Leave out --package and --torch.")
    torch = context.runnable(context.catalog.resolve(options.torch))
    if torch.interpreter:
        raise UsageError(
            "--torch: an interpreter is used as it is, so --package cannot change a package in"
            " it. Give a version or a wheel's path."
        )
    if torch.unavailable:
        raise UsageError(f"--torch {options.torch} cannot be used: {torch.unavailable}")
    return torch


def _day(spec: str | None) -> date | None:
    if not spec or not re.fullmatch(r"\d{4}-\d\d-\d\d", spec):
        return None
    try:
        return date.fromisoformat(spec)
    except ValueError as error:
        raise UsageError(f"{spec} is not a date: {error}.") from None


def _release_by(context: Context, repro: Repro, spec: str | None) -> str | None:
    """The spec, or for a date the newest release that was out by the end of that day."""
    if not (day := _day(spec)):
        return spec
    package = canonicalize_name(context.options.package or "")
    if not (versions := package_releases(package, context.settings, repro.target, day)):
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


def _commits(
    builder: SourceBuilder, versions: list[str], good: str | None, bad: str | None
) -> Window:
    repository = builder.repository

    def commit_of(spec: str) -> str:
        if day := _day(spec):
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
    return Window(
        # A wheel that is kept costs nothing to prepare, and may have stored outcomes.
        tuple(
            builder.with_package(s) if builder.kept(s) else replace(builder.like, label=s)
            for s in shas
        ),
        "commit",
        bool(good),
        bool(bad),
        backwards,
        lambda build: builder.with_package(build.label),
        lambda build: bool(build.extra_wheels),
    )
