"""An environment's own copy of what `setup` and the project's install wrote in the working folder.

The next environment's may write the same files with another torch, as a build in place does.
"""

import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from torchbisect_workers.envs.files import children, remove, stamp
from torchbisect_workers.types import EnvSpec

FOLDER = "outputs"
KEPT_SECONDS = 86400  # for another command, which may still be running
LARGEST = 1 << 30  # a larger file that is new is taken for a download, which stays where it is


def of_project(environment: Path) -> Path:
    return environment / FOLDER / "project"


def of_setup(environment: Path, spec: EnvSpec) -> Path:
    return environment / FOLDER / f"setup-{spec.setup_for}"


@contextmanager
def keeping(workdir: Path, cache: Path, target: Path) -> Iterator[None]:
    """Make `target` after the block, with each file that it wrote, under its whole path."""
    before = _files(workdir.resolve(), cache.resolve())
    yield
    for old in children(target.parent):
        if old.name != "project" and time.time() - old.stat().st_mtime > KEPT_SECONDS:
            remove(old)
    part = target.with_name(f"{target.name}.part")
    remove(part)
    part.mkdir(parents=True)
    for path, now in _files(workdir.resolve(), cache.resolve()).items():
        if now and now != before.get(path) and (path in before or now[0] <= LARGEST):
            copy = part / path.lstrip("/")
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(path, copy)
    part.rename(target)


def _files(workdir: Path, cache: Path) -> dict[str, tuple[int, int] | None]:
    found: dict[str, tuple[int, int] | None] = {}
    for parent, folders, names in os.walk(workdir):
        folders[:] = [n for n in folders if n[0] != "." and Path(parent, n) != cache]
        paths = (f"{parent}/{name}" for name in names)
        found |= {p: stamp(p) for p in paths if os.path.isfile(p) and not os.path.islink(p)}
    return found
