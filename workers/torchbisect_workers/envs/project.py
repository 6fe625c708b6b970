"""Builds the user's project without leaving anything of the build in their checkout."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import tomli

from torchbisect_workers.envs.installers import Workbench

_IMPORTS_TORCH = re.compile(rb"^\s*(import|from)\s+torch\b", re.MULTILINE)
_NAMES_TORCH = re.compile(r"torch(?![\w.-])", re.IGNORECASE)


def pyproject(folder: Path) -> dict[str, Any]:
    """The folder's pyproject.toml, or {} if it has none. Raises ValueError if it is no TOML."""
    try:
        return tomli.loads((folder / "pyproject.toml").read_text(encoding="utf-8-sig"))
    except FileNotFoundError:
        return {}


def build_requirements(folder: Path) -> list[str]:
    return list(pyproject(folder).get("build-system", {}).get("requires", ["setuptools", "wheel"]))


def builds_with_torch(folder: Path) -> bool:
    """Whether the project's build needs torch.

    Such a project is built in the environment: an isolated build would get another torch.
    """
    with suppress(FileNotFoundError):
        if _IMPORTS_TORCH.search((folder / "setup.py").read_bytes()):
            return True
    return any(map(_NAMES_TORCH.match, build_requirements(folder)))


def tidy_build(bench: Workbench) -> dict[str, str]:
    """Variables that keep setuptools' build/ and .egg-info out of the checkout.

    A build/ that stayed there would also put deleted modules into later wheels.
    """
    (bench.folder / "egg").mkdir(exist_ok=True)
    place = str(bench.folder).replace("%", "%%")
    text = f"[build]\nbuild_base = {place}/build\n[egg_info]\negg_base = {place}/egg\n"
    return {"DIST_EXTRA_CONFIG": str(bench.write("build.cfg", text))}
