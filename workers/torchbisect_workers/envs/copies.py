"""Copies of an environment: an overlay for probes, and a private one for a person to edit."""

import glob
import os
import shutil
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path, PurePosixPath

from torchbisect_workers.blobs import Blobs
from torchbisect_workers.envs.environment import READY, SCRATCH, Environment
from torchbisect_workers.envs.project import OUTPUTS
from torchbisect_workers.envs.pythons import lend_pip
from torchbisect_workers.envs.usage import FOOTPRINT
from torchbisect_workers.errors import InfraError, UntestableError
from torchbisect_workers.files import children, link_tree, readable, remove, size_of
from torchbisect_workers.types import Overlay

# A copy of an environment, made of hard links, with some files of site-packages replaced.


def lay_overlay(base: Environment, folder: Path, overlay: Overlay, blobs: Blobs) -> None:
    # The whole environment, because torch's libraries find their siblings by relative path.
    link_tree(str(base.path), str(folder), leave_out=(READY, SCRATCH, FOOTPRINT, OUTPUTS, "bin"))
    _copy_scripts(base.bin, folder / "bin")
    site = folder / base.site_packages.relative_to(base.path)
    targets = [(_inside(site, name), blob) for name, blob in overlay.files]
    # Deletions first: a package may have become a module, or a file a folder.
    deleted = [path for path, blob in targets if blob is None]
    for path in deleted:
        _unlink(path)
    _drop_emptied(site, deleted)
    for path, blob in targets:
        if blob is not None:
            _replace(path, blobs.path(blob))


def _inside(site: Path, name: str) -> Path:
    parts = PurePosixPath(name).parts
    plain = parts and not name.startswith("/") and ".." not in parts and "\0" not in name
    if not plain or not (site / name).parent.resolve().is_relative_to(site.resolve()):
        raise UntestableError(f"The overlay names {name!r}, which is outside site-packages.")
    return site / name


def _unlink(path: Path) -> None:
    """Remove a file and its bytecode, so that a new file can take its place.

    Writing to a linked file would change it in the base and in uv's cache too.
    """
    if os.path.lexists(path):
        remove(path)
    if path.suffix == ".py":
        # Bytecode is only checked by size and whole seconds.
        for stale in (path.parent / "__pycache__").glob(f"{glob.escape(path.stem)}.*.pyc"):
            stale.unlink()


def _replace(path: Path, blob: Path) -> None:
    if not blob.exists():
        raise UntestableError(f"The overlay's {path.name} is no longer in the cache; run again.")
    executable = path.is_file() and os.access(path, os.X_OK)
    _unlink(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(blob, path)
    if executable:
        path.chmod(0o755)


def _drop_emptied(site: Path, deleted: Iterable[Path]) -> None:
    """Remove the folders that the deletions emptied, or they would import as namespace packages."""
    folders = {up for path in deleted for up in path.parents if site in up.parents}
    for folder in sorted(folders, reverse=True):
        if folder.is_dir() and all(child.name == "__pycache__" for child in children(folder)):
            remove(folder)


def _copy_scripts(source: Path, target: Path) -> None:
    """Copy `bin`, with each script pointing at the new environment.

    Scripts such as torchrun name their environment's folder, which differs in its last part.
    """
    link_tree(str(source), str(target))
    _repoint_scripts(target, f"/{source.parent.name}", f"/{target.parent.name}")


def _repoint_scripts(bin_folder: Path, old_path: str, new_path: str) -> None:
    old, new = os.fsencode(old_path), os.fsencode(new_path)
    for script in children(bin_folder):
        if script.is_symlink() or not script.is_file() or script.stat().st_size > 1 << 20:
            continue
        text, mode = script.read_bytes(), script.stat().st_mode
        if old in text and b"\0" not in text:
            script.unlink()  # it may be a hard link
            script.write_bytes(text.replace(old, new))
            script.chmod(mode)


# A copy of an environment that shares no file with the cache, for a person to edit.

_OF_THE_CACHE = (READY, SCRATCH, FOOTPRINT)


def private_copy(env: Environment, folder: Path) -> Environment:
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
    _repoint_scripts(folder / "bin", str(env.path), str(folder))
    lend_pip(folder, copied=True)  # or `pip` would install into some other environment

    def moved(path: Path) -> Path:
        return folder / path.relative_to(env.path) if path.is_relative_to(env.path) else path

    places = {name: moved(getattr(env, name)) for name in ("python", "bin", "site_packages")}
    return replace(env, path=folder, scratch=folder / SCRATCH, **places)  # type: ignore[arg-type]
