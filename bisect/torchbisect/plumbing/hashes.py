"""Hashes of local files, read again only when `stat` changes."""

import hashlib
import os
import stat
import time
from functools import cache

_SETTLED_NS = 2 * 10**9  # a file this old cannot change again within one tick of its clock


def file_hash(file: str) -> str:
    """The hash of a file's content and of whether it is executable. Raises OSError."""
    status = os.stat(file)
    stamp = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    settled = time.time_ns() - status.st_ctime_ns > _SETTLED_NS
    read = _hash_once if settled else _hash
    return read(file, bool(status.st_mode & stat.S_IXUSR), stamp)


def _hash(file: str, executable: bool, _stamp: tuple[int, ...]) -> str:
    hasher = hashlib.sha256(b"x" if executable else b"-")
    with open(file, "rb") as stream:
        while chunk := stream.read(1 << 20):
            hasher.update(chunk)
    return hasher.hexdigest()


_hash_once = cache(_hash)
