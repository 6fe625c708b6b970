"""Hashes of local files, read again only when `stat` changes."""

import hashlib
import os
import stat
import time

_SETTLED_NS = 2 * 10**9  # a file this old cannot change again within one tick of its clock
_hashes: dict[str, tuple[tuple[int, ...], str]] = {}


def file_hash(file: str) -> str:
    status = os.stat(file)
    key = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    if (known := _hashes.get(file)) and known[0] == key:
        return known[1]
    settled = time.time_ns() - status.st_ctime_ns > _SETTLED_NS
    hasher = hashlib.sha256(b"x" if status.st_mode & stat.S_IXUSR else b"-")
    with open(file, "rb") as stream:
        while chunk := stream.read(1 << 20):
            hasher.update(chunk)
    if settled:
        _hashes[file] = (key, hasher.hexdigest())
    return hasher.hexdigest()
