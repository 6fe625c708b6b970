"""A copy of an environment that shares no file with the cache, for a person to edit."""

import os
import shutil
from dataclasses import replace
from pathlib import Path

from torchbisect_workers.envs.environment import READY, SCRATCH, Environment
from torchbisect_workers.envs.files import children, readable, size_of
from torchbisect_workers.envs.pythons import lend_pip
from torchbisect_workers.envs.usage import FOOTPRINT
from torchbisect_workers.errors import InfraError

_OF_THE_CACHE = (READY, SCRATCH, FOOTPRINT)


def copy_of(env: Environment, folder: Path) -> Environment:
    needed, free = size_of(env.path, _OF_THE_CACHE), shutil.disk_usage(folder.parent).free
    if needed > free:
        raise InfraError(
            f"a copy of the environment takes {readable(needed)}, and the disk of {folder.parent}"
            f" has {readable(free)} free. `bisect env prune --all` makes room."
        )
    shutil.copytree(
        env.path,
        folder,
        symlinks=True,
        ignore=lambda parent, _: _OF_THE_CACHE if parent == str(env.path) else (),
    )
    old, new = os.fsencode(env.path), os.fsencode(folder)
    for script in children(folder / "bin"):
        if script.is_file() and not script.is_symlink() and script.stat().st_size < 1 << 20:
            text = script.read_bytes()
            script.write_bytes(text if b"\0" in text else text.replace(old, new))
    lend_pip(folder, copied=True)  # or `pip` would install into some other environment

    def moved(path: Path) -> Path:
        return folder / path.relative_to(env.path) if path.is_relative_to(env.path) else path

    places = {name: moved(getattr(env, name)) for name in ("python", "bin", "site_packages")}
    return replace(env, path=folder, scratch=folder / SCRATCH, **places)  # type: ignore[arg-type]
