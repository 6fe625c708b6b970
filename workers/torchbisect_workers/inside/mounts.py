"""Gives this process and its children a copy-on-write view of some folders, with overlayfs.

It takes a mount namespace, and for anyone but root a user namespace with the same IDs.
"""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import re

_NEW_MOUNTS, _NEW_USER = 0x20000, 0x10000000
_READ_ONLY, _AGAIN, _BIND, _RECURSIVE, _SLAVE = 0x1, 0x20, 0x1000, 0x4000, 0x80000
_LOCKED = 0x2 | 0x4 | 0x8  # nosuid, nodev and noexec, which a user namespace may not lift
_CAPABILITIES_V3 = 0x20080522


def enter(mounts: dict[str, list[str]]) -> None:
    """Mount an overlay at each path that has layers, and show each other path as it is.

    The first layer holds `upper`, which takes the writes, and `work`. The rest are only read.
    Raises OSError if the system forbids this.
    """
    _unshare()
    # Opened first, since one mount may cover the next one's path. It also spares any quoting.
    paths = {*mounts, *(layer for layers in mounts.values() for layer in layers)}
    opened = {path: os.open(path, os.O_PATH) for path in paths}
    named = {path: f"/proc/self/fd/{descriptor}" for path, descriptor in opened.items()}
    for path, layers in sorted(mounts.items()):
        if not layers:
            _mount(named[path], path, None, _BIND | _RECURSIVE, None)
            continue
        top, *lower = (named[layer] for layer in layers)
        folders = f"lowerdir={':'.join(lower)},upperdir={top}/upper,workdir={top}/work"
        # Without `volatile`, each unmount would wait until the whole disk is synced.
        _mount("overlay", path, b"overlay", 0, f"{folders},userxattr,volatile".encode())
        for folder, _, _ in os.walk(f"{top}/work"):
            os.chmod(folder, 0o700)  # the kernel's own folders, which only root could remove
    for descriptor in opened.values():
        os.close(descriptor)
    _drop_capabilities()


def read_only_but(folders: list[str]) -> None:
    """Let this process write only in these. Raises OSError if the system forbids this."""
    here = os.getcwd()
    _unshare()
    kept = tuple(f"{folder}/" for folder in folders if os.path.isdir(folder))
    for folder in kept:
        _mount(folder, folder, None, _BIND | _RECURSIVE, None)
    for path in mount_points():
        if not f"{path}/".startswith(kept) and os.access(path, os.X_OK):
            flags = _AGAIN | _BIND | _READ_ONLY | os.statvfs(path).f_flag & _LOCKED
            with contextlib.suppress(OSError) if path != "/" else contextlib.nullcontext():
                _mount("none", path, None, flags, None)  # one that another covers is out of reach
    os.chdir(here)  # or it would stay under its new mount
    _drop_capabilities()


def mount_points() -> list[str]:
    with open("/proc/self/mounts", "rb") as file:
        escaped = [line.split()[1] for line in file]
    unescaped = (re.sub(rb"\\(\d{3})", lambda octal: bytes([int(octal[1], 8)]), p) for p in escaped)
    return list(map(os.fsdecode, unescaped))


def _unshare() -> None:
    uid, gid = os.geteuid(), os.getegid()
    try:
        _call("unshare", _NEW_MOUNTS)
    except PermissionError:
        _call("unshare", _NEW_USER | _NEW_MOUNTS)
        maps = {"setgroups": "deny", "uid_map": f"{uid} {uid} 1", "gid_map": f"{gid} {gid} 1"}
        for name, text in maps.items():
            with open(f"/proc/self/{name}", "w") as file:
                file.write(text)
    _mount("none", "/", None, _RECURSIVE | _SLAVE, None)  # so that no other process sees these


def join(pid: int) -> None:
    """See the folders as that process does."""
    for kind in ("user", "mnt"):
        theirs = f"/proc/{pid}/ns/{kind}"
        if not os.path.samefile(theirs, f"/proc/self/ns/{kind}"):
            with open(theirs, "rb") as namespace:
                _call("setns", namespace.fileno(), 0)
    _drop_capabilities()


def _drop_capabilities() -> None:
    """A user namespace grants them all. Starting a program drops them, but a fork does not."""
    if os.geteuid():
        _call("capset", (ctypes.c_uint32 * 2)(_CAPABILITIES_V3, 0), (ctypes.c_uint32 * 6)())


def _mount(source: str, path: str, kind: bytes | None, flags: int, options: bytes | None) -> None:
    _call("mount", os.fsencode(source), os.fsencode(path), kind, ctypes.c_ulong(flags), options)


def _call(name: str, *args: object) -> None:
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*args):
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")


def main(mounts_json: str, *command: str) -> None:
    """Run the command with these mounts. Without one, exit 0 if they work here."""
    mounts = json.loads(mounts_json)
    for layers in filter(None, mounts.values()):
        os.setxattr(layers[0], "user.test", b"")  # or removing a folder would fail later
    folder = os.getcwd() if command else "/"
    enter(mounts)
    if command:
        os.chdir(folder)  # or it would stay under the mount
        os.execvp(command[0], command)
