"""Reads a project's dependencies, by building its metadata only when they are not written out."""

import ast
import json
import logging
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement

from torchbisect.model.errors import InfraError, UsageError
from torchbisect.model.options import Settings
from torchbisect_workers.envs import project
from torchbisect_workers.envs.commands import Completed
from torchbisect_workers.envs.installers import NETWORK, workbench
from torchbisect_workers.envs.pythons import uv

_ASK_BACKEND = """\
import json, pathlib, sys
from importlib.metadata import PathDistribution
from build import ProjectBuilder
from build.env import DefaultIsolatedEnv

with DefaultIsolatedEnv(installer=sys.argv[2]) as env:
    builder = ProjectBuilder.from_isolated_env(env, sys.argv[1])
    env.install(builder.build_system_requires)
    env.install(builder.get_requires_for_build("wheel"))
    info = pathlib.Path(builder.metadata_path("metadata"))
pathlib.Path("requires.json").write_text(json.dumps(PathDistribution(info).requires or []))
"""


def dependencies(settings: Settings, folder: Path, indexes: Sequence[str]) -> list[str]:
    if not any((folder / name).exists() for name in ("pyproject.toml", "setup.py")):
        raise UsageError(
            f"The project in {folder} has no pyproject.toml or setup.py to install it by. "
            "Add one, or say `install: none`."
        )
    try:
        table = project.pyproject(folder).get("project")
        needs_torch = project.builds_with_torch(folder)
        if table is not None and "dependencies" not in table.get("dynamic", ()):
            lines = list(table.get("dependencies", ()))
        elif needs_torch:
            lines = _written_in_setup(folder)
        else:
            lines = _from_backend(settings, folder, indexes)
        if needs_torch:  # it is built inside the environment
            lines += project.build_requirements(folder)
        parsed = [Requirement(line) for line in lines]
    except (ValueError, TypeError, AttributeError, SyntaxError, InvalidRequirement) as error:
        raise UsageError(f"Cannot read the project's metadata in {folder}: {error}") from None
    return [str(one) for one in parsed if "extra ==" not in str(one.marker)]


def _from_backend(settings: Settings, folder: Path, indexes: Sequence[str]) -> list[str]:
    installer = "uv" if settings.installer == "uv" else "pip"
    with workbench(settings.cache.resolve(), os.environ, indexes) as bench:
        words = [sys.executable, "-c", _ASK_BACKEND, str(folder.absolute()), installer]
        done = bench.fetch(words, (), UV=uv(), **project.tidy_build(bench))
        if done.ok:
            return list(json.loads((bench.folder / "requires.json").read_text()))
    reason = "\n".join(line for line in done.output.splitlines() if not line.startswith("  "))
    raise (InfraError if done.says(NETWORK) else UsageError)(
        f"The project in {folder} does not build:\n{Completed(done.code, reason).tail()}\n"
        "Mend its packaging, or say `install: none` and list what it needs under `requires`."
    )


def _written_in_setup(folder: Path) -> list[str]:
    """The `install_requires` of setup.py, if it is a plain list; else none, with a warning.

    This setup.py cannot be run before there is a torch.
    """
    script = folder / "setup.py"
    for node in ast.walk(ast.parse(script.read_bytes() if script.exists() else "")):
        if isinstance(node, ast.keyword) and node.arg == "install_requires":
            try:
                return list(ast.literal_eval(node.value))
            except ValueError:
                break
    logging.getLogger(__name__).warning(
        "The project in %s needs torch to build, so its dependencies cannot be read. "
        "List them under `requires`.",
        folder,
    )
    return []
