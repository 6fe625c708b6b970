"""The user's project in an environment: how it is built, and what that and `setup` wrote."""

import os
import re
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tomli

from torchbisect_workers.envs.installers import Workbench
from torchbisect_workers.files import children, remove, stamp
from torchbisect_workers.types import EnvSpec

# Builds the user's project without leaving anything of the build in their checkout.

_IMPORTS_TORCH = re.compile(rb"^\s*(import|from)\s+torch\b", re.MULTILINE)
_NAMES_TORCH = re.compile(r"torch(?![\w.-])", re.IGNORECASE)


Read = Callable[[Path], bytes | None]  # None: there is no such file


def _on_disk(path: Path) -> bytes | None:
    return path.read_bytes() if path.exists() else None


def pyproject(folder: Path, read: Read = _on_disk) -> dict[str, Any]:
    """The folder's pyproject.toml, or {} if it has none. Raises ValueError if it is no TOML."""
    return tomli.loads((read(folder / "pyproject.toml") or b"").decode("utf-8-sig"))


def build_requirements(folder: Path, read: Read = _on_disk) -> list[str]:
    system = pyproject(folder, read).get("build-system", {})
    return list(system.get("requires", ["setuptools", "wheel"]))


def builds_with_torch(folder: Path, read: Read = _on_disk) -> bool:
    """Whether the project's build needs torch.

    Such a project is built in the environment: an isolated build would get another torch.
    """
    if _IMPORTS_TORCH.search(read(folder / "setup.py") or b""):
        return True
    return any(map(_NAMES_TORCH.match, build_requirements(folder, read)))


def tidy_build(bench: Workbench) -> dict[str, str]:
    """Variables that keep setuptools' build/ and .egg-info out of the checkout.

    A build/ that stayed there would also put deleted modules into later wheels.
    """
    (bench.folder / "egg").mkdir(exist_ok=True)
    place = str(bench.folder).replace("%", "%%")
    text = f"[build]\nbuild_base = {place}/build\n[egg_info]\negg_base = {place}/egg\n"
    return {"DIST_EXTRA_CONFIG": str(bench.write("build.cfg", text))}


# An environment's own copy of what `setup` and the project's install wrote in the working folder.
#
# The next environment's may write the same files with another torch, as a build in place does.

OUTPUTS = "outputs"
KEPT_SECONDS = 86400  # for another command, which may still be running
LARGEST = 1 << 30  # a larger file that is new is taken for a download, which stays where it is


def project_outputs(environment: Path) -> Path:
    return environment / OUTPUTS / "project"


def setup_outputs(environment: Path, spec: EnvSpec) -> Path:
    return environment / OUTPUTS / f"setup-{spec.setup_for}"


@contextmanager
def keeping_outputs(workdir: Path, cache: Path, target: Path) -> Iterator[None]:
    """Make `target` after the block, with each file that it wrote, under its whole path."""
    before = _files(workdir.resolve(), cache.resolve())
    with new_outputs(target) as part:
        yield
        for path, now in _files(workdir.resolve(), cache.resolve()).items():
            if now and now != before.get(path) and (path in before or now[0] <= LARGEST):
                copy = part / path.lstrip("/")
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(path, copy)


@contextmanager
def new_outputs(target: Path) -> Iterator[Path]:
    """An empty folder, which becomes `target` if the block ends well."""
    for old in children(target.parent):
        if old.name != "project" and time.time() - old.stat().st_mtime > KEPT_SECONDS:
            remove(old)
    part = target.with_name(f"{target.name}.part")
    remove(part)
    part.mkdir(parents=True)
    yield part
    part.rename(target)


def _files(workdir: Path, cache: Path) -> dict[str, tuple[int, int] | None]:
    found: dict[str, tuple[int, int] | None] = {}
    for parent, folders, names in os.walk(workdir):
        folders[:] = [n for n in folders if n[0] != "." and Path(parent, n) != cache]
        paths = (f"{parent}/{name}" for name in names)
        found |= {p: stamp(p) for p in paths if os.path.isfile(p) and not os.path.islink(p)}
    return found
