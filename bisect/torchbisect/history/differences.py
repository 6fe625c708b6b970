"""What differs between two runs of one cell, and so may be why they ended differently."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from torchbisect.model.builds import Build
from torchbisect.model.records import Outcome, PackageChanges, package_changes

Pair = tuple[str, str]
PackagesOf = Callable[[str], Mapping[str, str]]  # by a lock's digest; empty if its text is unknown


class Conditions(NamedTuple):
    """All that is recorded of what a cell ran under. What is empty was not recorded."""

    build: Build
    revision: str | None
    inputs: str
    job: str
    lock: str
    machine: str


def conditions_of(outcome: Outcome, job: str) -> Conditions:
    """`job` is the digest of what the config made the cell run, as in `Result`."""
    return Conditions(
        outcome.build, outcome.project_commit, outcome.inputs, job, outcome.lock, outcome.machine
    )


@dataclass(frozen=True)
class Differences:
    """False if nothing differs."""

    torch: Pair | None = None  # versions, which are equal if it was built again
    revision: Pair | None = None  # of the project
    files: bool = False
    job: bool = False
    packages: PackageChanges = field(default_factory=dict)  # other than torch
    unknown_packages: bool = False  # one torch has two locks, and the text of either is missing
    machine: Pair | None = None

    def __bool__(self) -> bool:
        return any(vars(self).values())


def differences(old: Conditions, new: Conditions, packages_of: PackagesOf) -> Differences:
    """What was not recorded on both sides is no difference."""
    a, b = old.build, new.build
    hashes = (build.wheel.sha256 if build.wheel else None for build in (a, b))
    is_other_torch = a.version != b.version or _pair(a.commit, b.commit) or _pair(*hashes)
    packages: PackageChanges = {}
    is_unknown = False
    if _pair(old.lock, new.lock):
        before, after = packages_of(old.lock), packages_of(new.lock)
        if before and after:
            packages = package_changes(before, after)
            packages.pop("torch", None)
        else:
            is_unknown = not is_other_torch  # a lock names its torch too
    return Differences(
        torch=(a.version, b.version) if is_other_torch else None,
        revision=_pair(old.revision, new.revision),
        files=bool(_pair(old.inputs, new.inputs)),
        job=bool(_pair(old.job, new.job)),
        packages=packages,
        unknown_packages=is_unknown,
        machine=_pair(old.machine, new.machine),
    )


def _pair(old: str | None, new: str | None) -> Pair | None:
    return (old, new) if old and new and old != new else None
