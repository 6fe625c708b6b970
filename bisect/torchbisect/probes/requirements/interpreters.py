"""The lock of an interpreter that is used as it is: what it has, and a mark of its torch."""

import os
from collections.abc import Sequence

from torchbisect.model.errors import UsageError
from torchbisect.model.plans import Requirement
from torchbisect_workers.envs import lockfile
from torchbisect_workers.envs.interpreters import Description
from torchbisect_workers.inside.describe import fingerprint
from torchbisect_workers.types import digest_of


def stamp(interpreter: str, found: Description) -> str:
    """A digest that changes when the interpreter gains or loses a package. It runs nothing."""
    marks: list[object] = []
    try:
        marks.append(os.stat(interpreter).st_mtime_ns)
        for folder in found.path:
            names = sorted(os.listdir(folder))
            kinds = (".dist-info", ".egg-info", ".egg-link", ".pth")
            listed = [name for name in names if name.endswith(kinds)]
            marks += [(name, os.lstat(f"{folder}/{name}").st_mtime_ns) for name in listed]
    except OSError:
        marks.append("gone")
    return digest_of(marks)


def lock_of(found: Description) -> str:
    packages = {**found.packages, "torch": found.version}
    lines = lockfile.text_of({name: f"{name}=={version}" for name, version in packages.items()})
    return f"# torch's files: {fingerprint(found.torch)}\n{lines}"


def check(interpreter: str, found: Description, requires: Sequence[Requirement]) -> None:
    from packaging.requirements import Requirement as Parsed

    lacking = []
    for requirement in requires:
        parsed, version = Parsed(requirement.spec), found.packages.get(requirement.name)
        marker = parsed.marker
        if requirement.name == "torch" or (
            marker and not marker.evaluate({"python_version": found.python})
        ):
            continue
        wish = f"{parsed.name}{parsed.specifier}"
        if version is None:
            lacking.append(wish)
        elif not parsed.specifier.contains(version, prereleases=True):
            lacking.append(f"{wish} (it has {version})")
    if lacking:
        raise UsageError(
            f"{interpreter} is used as it is, and lacks what the repro requires: "
            f"{', '.join(lacking)}. Install that there first."
        )
