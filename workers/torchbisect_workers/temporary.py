"""Temporary files and folders. The next command clears the folders of one that was killed."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from torchbisect_workers.locking import is_locked, locked, require_shared_locks

PREFIX, SHORT_PREFIX = "torchbisect-", "tb-"
_MARK = ".torchbisect-in-use"  # locked while its maker lives


@contextmanager
def owned(folder: Path, *, inherited: bool = False) -> Iterator[Path]:
    """The folder, which is removed after the block or else by `sweep`.

    If it is `inherited`, a child that outlives a kill of this process still holds it.
    """
    try:
        with locked(folder / f"{_MARK}.part") as lock:
            os.set_inheritable(lock, inherited)
            os.rename(folder / f"{_MARK}.part", folder / _MARK)  # so that it is never seen unlocked
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def folder(parent: Path | None = None, prefix: str = PREFIX) -> Iterator[Path]:
    with owned(Path(tempfile.mkdtemp(prefix=prefix, dir=parent))) as made:
        yield made


def write_whole(path: Path, data: bytes) -> None:
    """Write the file atomically, so that no reader sees a part of it."""
    part = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        part.write_bytes(data)
        os.replace(part, path)
    finally:
        part.unlink(missing_ok=True)


def sockets_of(session: str) -> Path:
    """A socket's path holds 107 bytes, which rules out the cache and TMPDIR."""
    return Path(f"/tmp/{PREFIX}{session}")


def remove_sockets(session: str) -> None:
    """With the folders of its probes, whose names begin the same."""
    sockets = sockets_of(session)
    for folder in (sockets, *sockets.parent.glob(f"{sockets.name}-*")):
        shutil.rmtree(folder, ignore_errors=True)


def sweep(cache: Path) -> None:
    """Remove this user's folders whose makers are gone. One without the mark is not ours."""
    require_shared_locks(cache, "TORCHBISECT_CACHE")
    places = [(cache, "work/*"), (cache, f"source/*/{PREFIX}*"), (Path("/tmp"), f"{SHORT_PREFIX}*")]
    for parent, pattern in [*places, (Path(tempfile.gettempdir()), f"{PREFIX}*")]:
        for found in parent.glob(pattern):
            with suppress(OSError):
                is_ours = not found.is_symlink() and found.stat().st_uid == os.getuid()
                if is_ours and (found / _MARK).exists() and not is_locked(found / _MARK):
                    if pattern == "work/*":
                        remove_sockets(found.name)
                    shutil.rmtree(found, ignore_errors=True)
