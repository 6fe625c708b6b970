"""Other packages: those that move with torch, have their own index, or are searched."""

import re
from collections.abc import Iterable, Iterator
from datetime import date, timedelta

from packaging.requirements import InvalidRequirement
from packaging.requirements import Requirement as Pep508
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

from torchbisect.builds import urls, variants
from torchbisect.builds.reader import BrokenWheelError, Reader, find_unlisted
from torchbisect.builds.specs import day_of, shown, version_of
from torchbisect.builds.wheels import File, best_wheel
from torchbisect.model.builds import Build
from torchbisect.model.errors import UntestableError, UsageError
from torchbisect.model.options import Target
from torchbisect.model.plans import Requirement
from torchbisect.plumbing.grouping import grouped
from torchbisect_workers.types import Wheel

# A nightly's companions are built after it, that day or on one of the next.
LATER = (0, 1, 2)


def package_releases(
    name: str,
    reader: Reader,
    target: Target,
    as_of: date | None = None,
    indexes: Iterable[str] = (),
) -> list[str]:
    """The versions that have a wheel for this machine, oldest first.

    They are those of the first index that has the package, and the usual one comes last.
    With `as_of`, only those that it says were uploaded by then.
    """
    if not re.fullmatch(r"[A-Za-z0-9](?:[\w.-]*[A-Za-z0-9])?", name, re.ASCII):
        raise UsageError(f"--package takes a name such as torchtitan, not {shown(name)}.")
    asked = [*filter(urls.is_url, indexes), reader.usual]
    listings = (reader.listing(index, canonicalize_name(name), fresh=True) for index in asked)
    listed = next((each for each in listings if each is not None), None)
    if listed is None:
        raise UsageError(
            f"--package: {reader.usual} has no {name}. Check the name, or search its commits "
            "with --package-repo."
        )
    found = _installable(listed, target.python)
    versions = [f.version for f in found if not as_of or (f.uploaded and f.uploaded <= str(as_of))]
    return list(SpecifierSet().filter(reversed(versions)))


def wheel_for(reader: Reader, requirement: Requirement, build: Build, as_of: str | None) -> Wheel:
    """The wheel of a package that follows torch or has its own index, for this build.

    The first answer is kept, so that a newer upload does not change an environment.
    """
    name, follows = requirement.name, requirement.follows_torch
    if requirement.index:
        indexes = [reader.credentials.take(requirement.index, f"The index of {name}", name)]
    else:
        indexes = list(dict.fromkeys(filter(None, (build.index, reader.usual))))
    torch = _torch_version(build) if follows else None
    runs_on = (build.python, build.device)
    key = ("companion", requirement.spec, indexes, runs_on, str(torch) if follows else as_of)
    if not reader.settings.relock and (known := reader.memo.get(key, Wheel)):
        return known
    wanted = Pep508(requirement.spec).specifier
    for index in indexes:
        listed = reader.listing(index, name, fresh=True) or ()
        choices = _installable(_of_variant(listed, build, torch), build.python)
        if torch is None:
            found = _newest(choices, wanted, as_of)
        else:
            found = _Pairing(reader, index, name, torch, build.python).find(choices, wanted)
        if found:
            reader.memo.put(key, found.wheel)
            return found.wheel
        if torch and day_of(torch) and any(day_of(Version(f.version)) for f in choices):
            break  # it has nightlies, so a release from elsewhere would be a mismatch
    purpose = f"goes with torch {torch}" if follows else "fits"
    raise UntestableError(
        f"No wheel of {name}{wanted} {purpose} on Python {build.python}, on {' or '.join(indexes)}."
    )


def _torch_version(build: Build) -> Version:
    """The version of torch that a companion must pair with.

    An overlay runs on its wheel's binaries, so the wheel's version is what counts.
    """
    version = version_of(build.wheel.filename.split("-")[1] if build.wheel else build.version)
    if version is None:
        raise UntestableError(f"Nothing can follow torch {build.label}, which has no version.")
    return version


def _of_variant(listed: Iterable[File], build: Build, torch: Version | None) -> Iterator[File]:
    variant = torch.local if torch and variants.device_of(torch.local) else None
    for file in listed:
        local = file.version.partition("+")[2]
        device = variants.device_of(local)
        if device is None or (local == variant if variant else build.device in ("cpu", device)):
            yield file


def _installable(listed: Iterable[File], python: str) -> list[File]:
    """One wheel for each version, newest first."""
    by_version = grouped(listed, lambda file: file.version)
    found = (
        best_wheel(by_version[v], python) for v in sorted(by_version, key=Version, reverse=True)
    )
    return [file for file in found if file]


def _newest(choices: list[File], wanted: SpecifierSet, as_of: str | None) -> File | None:
    old_enough = {f.version: f for f in choices if not as_of or (f.uploaded or "") <= as_of}
    return next((old_enough[version] for version in wanted.filter(old_enough)), None)


class _Pairing:
    """Finds, on one index, the wheel that was made for one torch."""

    def __init__(self, reader: Reader, index: str, name: str, torch: Version, python: str) -> None:
        self._reader, self._index, self._name = reader, index, name
        self._torch, self._python = torch, python

    def find(self, choices: list[File], wanted: SpecifierSet) -> File | None:
        dated = [file for file in choices if day_of(Version(file.version))]
        if day_of(self._torch) and dated:
            near, nightly = self._near(dated), True
        else:
            near, nightly = (f for f in choices if not Version(f.version).is_prerelease), False
        loose = None
        for file in near:
            if not wanted.contains(file.version, prereleases=True):
                continue
            try:
                pin = self._pin(file)
            except BrokenWheelError:
                continue
            if self._is_exact(file, pin):
                return file
            loose = loose or (file if self._will_do(file, pin, nightly) else None)
        return loose

    def _is_exact(self, file: File, pin: SpecifierSet) -> bool:
        if pin:
            exact = any(part.operator in ("==", "===") for part in pin)
            return exact and pin.contains(self._torch, prereleases=True)
        version, day = Version(file.version), day_of(self._torch)
        return (
            day_of(version) == day
            if day
            else Version(version.public) == Version(self._torch.public)
        )

    def _will_do(self, file: File, pin: SpecifierSet, nightly: bool) -> bool:
        if pin:
            return pin.contains(self._torch, prereleases=True)
        return not nightly and Version(file.version).release <= self._torch.release

    def _near(self, dated: list[File]) -> Iterator[File]:
        start = day_of(self._torch)
        assert start
        oldest = min(dated, key=lambda file: Version(file.version).dev or 0)
        for day in (start + timedelta(days) for days in LATER):
            yield from (file for file in dated if day_of(Version(file.version)) == day)
            if int(f"{day:%Y%m%d}") < (Version(oldest.version).dev or 0):
                versions = [f"{base}.dev{day:%Y%m%d}{local}" for base, local in self._bases(oldest)]
                arguments = (self._index, self._name, versions, day, self._python, oldest)
                if found := find_unlisted(self._reader, *arguments):
                    yield found

    def _bases(self, listed: File) -> list[tuple[str, str]]:
        """The base versions and local parts that an unlisted nightly of this package may have.

        They are guessed from a listed one: companions raise their minor version when torch does.
        """
        version = Version(listed.version)
        pinned = next((version_of(part.version) for part in self._pin(listed)), None)
        steps = pinned.minor - self._torch.minor if pinned else version.minor - self._torch.minor
        minors = dict.fromkeys((version.minor - steps, version.minor - steps - 1, version.minor))
        local = f"+{version.local}" if version.local else ""
        return [(f"{version.major}.{minor}.0", local) for minor in minors if minor >= 0]

    def _pin(self, file: File) -> SpecifierSet:
        pin = SpecifierSet()
        python = self._python.rstrip("t")
        here = {"extra": "", "python_version": python, "python_full_version": f"{python}.0"}
        for line in self._reader.requirements(file):
            try:
                needed = Pep508(line)
            except InvalidRequirement:
                continue
            if needed.name.lower() == "torch" and (
                not needed.marker or needed.marker.evaluate(here)
            ):
                pin &= needed.specifier
        return pin
