"""A revision or a lock as a build: its files, its packages, and the torch that those ask for."""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date
from functools import partial
from urllib.parse import urlsplit

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from torchbisect.builds import urls
from torchbisect.builds.from_source import UNCHANGED
from torchbisect.config.lockfiles import Declared
from torchbisect.config.project_files import ProjectFiles
from torchbisect.config.requirements import name_in
from torchbisect.git.trees import Checkout, Files
from torchbisect.investigate import messages
from torchbisect.investigate.context import Context
from torchbisect.investigate.lab import Lab, Setup
from torchbisect.model.builds import Build, Packages, Revision
from torchbisect.model.errors import InfraError, UntestableError, UsageError
from torchbisect.model.plans import Repro
from torchbisect.probes.resolver_input import LOGIN, local_wheel
from torchbisect_workers.envs import lockfile
from torchbisect_workers.envs.installers import LOGIN_ONLY
from torchbisect_workers.types import public_version


@dataclass(frozen=True)
class ProjectBuilds:
    """Makes the builds of one repro's project. Each is like another, apart from what is given."""

    context: Context
    repro: Repro

    @property
    def checkout(self) -> Checkout:
        return self.context.repositories.project(self.repro)

    def at(self, like: Build, sha: str, files: Files = UNCHANGED) -> Build:
        """The commit with these files in place of its own, or else marked unavailable."""
        assert like.revision
        try:
            revision = self.checkout.revision(like.revision, sha, files)
            build = replace(like, label=self.label(sha), revision=revision, unavailable=None)
            if revision.brings != "files":
                build = self.with_declared(build, self.declared(build))
            return self.with_install(build)
        except (UntestableError, UsageError) as error:
            return replace(self.listed(like, sha), unavailable=str(error))

    def listed(self, like: Build, sha: str) -> Build:
        """What stands for the commit until it is wanted."""
        assert like.revision
        revision = replace(like.revision, commit=sha, tree="")
        return replace(like, label=self.label(sha), revision=revision)

    def prepared(self, build: Build) -> Build:
        """The build that a listed one stands for. Any other is itself."""
        revision = build.revision
        return self.at(build, revision.commit) if revision and not revision.tree else build

    def label(self, sha: str) -> str:
        return messages.WORKING_TREE if sha in self.checkout.uncommitted else sha

    def files(self, revision: Revision | None) -> ProjectFiles:
        if revision is None:
            return ProjectFiles(self.repro)
        return ProjectFiles(self.repro, self.checkout, revision.tree)

    def declared(self, build: Build) -> Declared:
        """What the build's revision asks for. Raises UsageError if that cannot be read."""
        assert build.revision
        dependencies = partial(self.context.prober.dependencies, self.repro)
        with_locks = build.revision.brings != "dependencies"
        return self.files(build.revision).own(build.python, dependencies, with_locks=with_locks)

    def with_declared(self, build: Build, declared: Declared) -> Build:
        """The build with those packages, and with their torch if its revision brings that."""
        revision, like = build.revision, build.packages
        assert revision and like
        packages = with_others(self.packages(declared), dict(revision.instead))
        packages = replace(packages, as_of=like.as_of, is_forced=like.is_forced)
        if revision.brings == "dependencies":
            packages = replace(packages, preferred=like.preferred)  # as in the scheduled run
        if revision.brings == "torch":
            build = on_torch(build, self.torch_for(packages))
        return replace(build, packages=packages)

    def with_install(self, build: Build) -> Build:
        if not (build.revision and build.packages):
            return build
        install = self.files(build.revision).install(build.packages.folders)
        return replace(build, revision=replace(build.revision, install=install))

    def packages(self, declared: Declared) -> Packages:
        """Passwords go to the catalog, which stores none."""
        catalog, workdir = self.context.catalog, self.repro.workdir.resolve()
        pins, indexes = [], []
        for pin in declared.pins.values():
            url = urlsplit(_address(pin))
            if url.username and url.scheme in ("http", "https"):
                site = catalog.for_installers(f"{url.scheme}://{url.netloc}", "torch")
                indexes.append(f"{urls.bare(site)}/{LOGIN_ONLY}")
            pins.append(LOGIN.sub("", pin))
        for index in filter(urls.is_url, declared.indexes):
            if catalog.is_another_index(index):
                indexes.append(urls.bare(catalog.for_installers(index, "torch")))
        return Packages(
            pins=tuple(sorted(pins)),
            requires=tuple(sorted(set(declared.requires))),
            constraints=tuple(sorted(set(declared.constraints))),
            preferred=tuple(sorted(declared.preferred)),
            folders=tuple(os.path.relpath(folder, workdir) for folder in declared.folders),
            indexes=tuple(dict.fromkeys(indexes)),
        )

    def torch_for(self, packages: Packages) -> Build:
        """The one that they pin, or else the newest that they allow. Raises UsageError."""
        catalog = self.context.catalog
        if pin := lockfile.pins("\n".join(packages.pins)).get("torch"):
            if wheel := local_wheel(pin):
                return catalog.resolve(str(wheel))
            return self._pinned_torch(lockfile.versions(pin)["torch"])
        lines = (*packages.requires, *packages.constraints)
        allowed = SpecifierSet()
        for line in (line for line in lines if name_in(line) == "torch"):
            allowed &= Requirement(line).specifier
        if (version := lockfile.versions("\n".join(packages.preferred)).get("torch")) and (
            allowed.contains(version)
        ):
            return self._pinned_torch(version)
        then = set[Version]()
        if packages.as_of:
            with suppress(UsageError):  # an index without torch does not tell its dates
                days_releases = catalog.releases_of("torch", date.fromisoformat(packages.as_of))
                then.update(map(Version, days_releases))

        def fits(build: Build) -> bool:
            is_old_enough = not then or Version(build.label) in then
            return not build.unavailable and is_old_enough and allowed.contains(build.label)

        if fits(latest := catalog.resolve("latest")):
            return latest
        if newest := next(filter(fits, reversed(catalog.releases())), None):
            return newest
        raise UsageError(messages.no_such_torch(f"torch{allowed}", "no release here fits it"))

    def _pinned_torch(self, version: str) -> Build:
        """In the variant that it names, or else in the one that suits this machine."""
        why = "it is no published version"
        for spec in dict.fromkeys([version, public_version(version)]):
            try:
                Version(spec)
                build = self.context.runnable(self.context.catalog.resolve(spec))
            except ValueError:
                continue
            except (UsageError, InfraError) as error:
                why = str(error).rstrip(".")
            else:
                if build.kind != "commit" and not build.unavailable:
                    return build
                why = build.unavailable or why
        raise UsageError(messages.no_such_torch(f"torch=={version}", why))


@dataclass(frozen=True, eq=False)
class OwnFiles:
    """Puts these files in the build's revision. None deletes one. Its packages stay."""

    files: Mapping[str, bytes | None]

    def apply(self, setup: Setup, lab: Lab) -> Setup:
        builds, build = ProjectBuilds(lab.context, setup.job.repro), setup.build
        assert build.revision
        revision = replace(builds.checkout.edited(build.revision, self.files), brings="files")
        return setup._replace(build=builds.with_install(replace(build, revision=revision)))


def on_torch(build: Build, torch: Build) -> Build:
    """The same side, under the same label, with another torch."""
    return replace(torch, label=build.label, revision=build.revision, packages=build.packages)


def whole(pins: Iterable[str], like: Packages) -> Packages:
    """Exactly these lines of our own locks, with the folders and indexes of `like`."""
    exact = Packages(tuple(sorted(pins)), is_forced=like.is_forced, is_whole=True)
    return replace(exact, folders=like.folders, indexes=like.indexes)


def crossed(files: Build, other: Build, lock: str) -> Build:
    """One side's files in exactly the other's environment, whose lock that is."""
    assert files.packages and other.packages
    like = replace(other.packages, folders=files.packages.folders)
    return replace(
        other,
        label=messages.with_(files, "the packages", other.name),
        revision=files.revision and replace(files.revision, brings="files"),
        packages=whole(lockfile.pins(lock).values(), like),
    )


def with_others(packages: Packages, instead: Mapping[str, str]) -> Packages:
    """With these lines or indexes replaced, or left out for ""."""

    def kept(lines: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(filter(None, (instead.get(line, line) for line in lines)))

    pins, requires, indexes = map(kept, (packages.pins, packages.requires, packages.indexes))
    return replace(packages, pins=pins, requires=requires, indexes=indexes)


def _address(pin: str) -> str:
    """A pin's URL, without the name of a version control system. Empty if it has none."""
    url = pin.partition(" @ ")[2]
    scheme = url.partition("://")[0]
    return url.removeprefix(scheme[: scheme.rfind("+") + 1])
