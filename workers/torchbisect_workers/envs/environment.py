"""A finished environment, and the file that says that it is one."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

import msgspec

READY = "ready.json"  # written last and removed first
SCRATCH = "scratch"


@dataclass(frozen=True)
class Environment:
    key: str
    path: Path  # the venv, or an interpreter's prefix
    python: Path
    bin: Path
    site_packages: Path  # the folder that holds torch/
    torch_version: str  # as torch.__version__
    commit: str | None
    variant: str | None
    scratch: Path  # for what probes compile; it goes when the environment goes

    @property
    def ready(self) -> Path:
        """The file that vanishes when the environment is evicted."""
        return self.scratch.parent / READY


class Manifest(msgspec.Struct, frozen=True):
    label: str
    python_version: str
    overlay: bool
    folder: str
    path: str
    python: str
    site_packages: str
    torch_version: str
    commit: str | None
    flaws: tuple[str, ...] = ()  # where it differed from its packages' own lists when it was new

    def environment(self) -> Environment:
        folder, python = Path(self.folder), Path(self.python)
        return Environment(
            key=folder.name,
            path=Path(self.path),
            python=python,
            bin=python.parent,
            site_packages=Path(self.site_packages),
            torch_version=self.torch_version,
            commit=self.commit,
            variant=_variant(self.torch_version),
            scratch=folder / SCRATCH,
        )


def _variant(version: str) -> str | None:
    local = version.partition("+")[2]
    return local if re.match(r"cpu|cu\d|rocm|xpu|hpu", local) else None


def read_ready(folder: Path) -> Manifest | None:
    """The manifest of a finished environment, or None if the folder holds none.

    It is None too when the cache was moved or the Python behind the venv is gone.
    """
    try:
        ready = msgspec.json.decode((folder / READY).read_bytes(), type=Manifest)
    except (FileNotFoundError, NotADirectoryError, msgspec.DecodeError):
        return None
    return ready if ready.folder == str(folder) and os.path.exists(ready.python) else None


def write_whole(path: Path, value: object) -> None:
    """Write the value as JSON atomically, so that no reader sees a part of the file."""
    part = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        part.write_bytes(msgspec.json.encode(value))
        os.replace(part, path)
    finally:
        part.unlink(missing_ok=True)
