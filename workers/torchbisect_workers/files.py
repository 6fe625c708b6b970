"""Linking, measuring and removing folders that other processes may be changing."""

import errno
import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

_CANNOT_LINK = (errno.EXDEV, errno.EPERM, errno.EMLINK, errno.ENOTSUP, errno.EACCES)


def link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except FileExistsError:
        pass
    except OSError as error:
        if error.errno not in _CANNOT_LINK:
            raise
        part = f"{target}.{os.urandom(4).hex()}"
        shutil.copy2(source, part)  # the time is kept, or bytecode would count as stale
        os.replace(part, target)


def link_tree(source: str, target: str, leave_out: Collection[str] = ()) -> None:
    """Copy a folder, with hard links for its files. `leave_out` names entries at the top."""
    os.makedirs(target, exist_ok=True)
    with os.scandir(source) as entries:
        for entry in entries:
            copy = f"{target}/{entry.name}"
            if entry.name in leave_out:
                continue
            if entry.is_symlink():
                os.symlink(os.readlink(entry.path), copy)
            elif entry.is_dir():
                link_tree(entry.path, copy)
            else:
                with suppress(FileNotFoundError):  # a running probe's half-written bytecode
                    link_or_copy(entry.path, copy)


def children(folder: Path) -> list[Path]:
    try:
        return [folder / name for name in sorted(os.listdir(folder))]
    except (FileNotFoundError, NotADirectoryError):
        return []


def walk(folder: Path, leave_out: Collection[str] = ()) -> Iterator[tuple[str, os.stat_result]]:
    """Every file, folder and link below it. `leave_out` names entries at the top."""
    pending = [str(folder)]
    while pending:
        with suppress(OSError), os.scandir(pending.pop()) as entries:
            for entry in entries:
                with suppress(FileNotFoundError):
                    if entry.name not in leave_out:
                        yield entry.path, entry.stat(follow_symlinks=False)
                        if entry.is_dir(follow_symlinks=False):
                            pending.append(entry.path)
        leave_out = ()


def shortest_path(path: Path | str, start: Path | str = ".") -> str:
    """An absolute path as it is, or else from that folder."""
    return min(os.path.relpath(path, start), str(path), key=len)


def stamp(path: Path | str) -> tuple[int, int] | None:
    """The file's size and time, or None if it is not there."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


def bytes_of(status: os.stat_result) -> int:
    return status.st_blocks * 512


def size_of(folder: Path, leave_out: Collection[str] = ()) -> int:
    return sum({status.st_ino: bytes_of(status) for _, status in walk(folder, leave_out)}.values())


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def readable(size: float) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.0f} MB"
