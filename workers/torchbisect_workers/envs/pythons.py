"""Finds a Python, lends it this tool's pip, and describes one that already has torch."""

import importlib.util
import os
import shutil
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path

import msgspec

from torchbisect_workers.envs.commands import run
from torchbisect_workers.errors import InfraError, UntestableError
from torchbisect_workers.files import link_tree
from torchbisect_workers.inside import describe as script

RUNNING = "{}.{}".format(*sys.version_info) + ("t" if "t" in sys.abiflags else "")
_PIP_SCRIPT = '#!/bin/sh\nexec "$(dirname -- "$0")/python" -m pip "$@"\n'


def uv() -> str:
    from uv import find_uv_bin

    return find_uv_bin()


def find_python(version: str, variables: Mapping[str, str]) -> Path:
    if version == RUNNING:
        return Path(sys.executable)
    # pyenv's shims only answer for the selected versions.
    pyenv = Path(variables.get("PYENV_ROOT") or Path(variables.get("HOME", "/"), ".pyenv"))
    hidden = sorted(pyenv.glob(f"versions/{version.rstrip('t')}.*/bin"), reverse=True)
    path = os.pathsep.join([variables.get("PATH", os.defpath), *map(str, hidden)])
    words = [uv(), "python", "find", "--no-project", "--system", "--no-cache", version]
    done = run(words, {**variables, "PATH": path}, Path("/"), timeout=120)
    if not done.ok:
        raise InfraError(
            f"Python {version} is not installed on {os.uname().nodename}. Put python{version} on "
            f"PATH, run `{uv()} python install {version}`, or choose another with --python."
        )
    return Path(done.output.splitlines()[-1])


def site_packages(venv: Path) -> Path:
    return next(venv.glob("lib/*/site-packages"))


def own_packages(names: Iterable[str]) -> list[Path]:
    """The paths of those of the named packages that this tool's own Python has."""
    specs = filter(None, map(importlib.util.find_spec, names))
    origins = [Path(spec.origin) for spec in specs if spec.origin]
    return [origin.parent if origin.stem == "__init__" else origin for origin in origins]


def lend_pip(venv: Path, *, copied: bool = False) -> None:
    """Link this tool's pip into a venv. It is much quicker than ensurepip, which Debian lacks."""
    target = site_packages(venv) / "pip"
    if target.exists():
        return
    for source in own_packages(["pip"]):
        for folder in (source, *source.parent.glob("pip-*.dist-info")):
            (shutil.copytree if copied else link_tree)(
                str(folder), str(target.parent / folder.name)
            )
    for name in ("pip", "pip3"):
        (venv / "bin" / name).write_text(_PIP_SCRIPT)
        (venv / "bin" / name).chmod(0o755)


# Interpreters that already have torch, which are described and never changed.


class NoTorchError(UntestableError):
    """The interpreter runs, and finds no torch."""


class Description(msgspec.Struct, frozen=True, omit_defaults=True):
    python: str  # X.Y
    prefix: str
    path: list[str]
    packages: dict[str, str]
    torch: str  # the package's folder
    version: str
    commit: str | None
    free_threaded: bool = False


def describe_interpreter(
    interpreter: str, variables: Mapping[str, str], *, packages: bool = True
) -> Description:
    """What the interpreter has. Listing its `packages` takes most of the time."""
    # Isolated as a probe is: no PYTHONPATH and no user site.
    words = [interpreter, "-I", script.__file__, *([] if packages else [script.NO_PACKAGES])]
    done = run(words, variables, Path("/"), timeout=120)
    documents = [line for line in done.output.splitlines() if line.startswith('{"python"')]
    if not done.ok or not documents:
        raise UntestableError(f"{interpreter} does not run as Python 3.9 or later:\n{done.tail()}")
    try:
        return msgspec.json.decode(documents[-1], type=Description)
    except msgspec.ValidationError:
        raise NoTorchError(
            f"{interpreter} has no torch. Probes see neither PYTHONPATH nor the user site, so "
            "install torch into that interpreter's own environment."
        ) from None
