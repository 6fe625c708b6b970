"""Keeps a script that was cut from writing outside its folders, or starting another program.

The kernel forbids the writes, also those of native code and of other programs. An audit hook ends
the script at an attempt, since one that caught the error would do harm wherever it ran next.
"""

from __future__ import annotations

import contextlib
import ctypes
import importlib.util
import json
import os
import struct
import sys
from typing import Any, TypedDict

from torchbisect_workers.inside import mounts, watching
from torchbisect_workers.inside.protocol import SKIP_CODE

# For each audit event that starts a program, the argument with its words
STARTS = {"subprocess.Popen": 1, "os.system": 0, "os.exec": 1, "os.posix_spawn": 1}
_EVENTS = frozenset(("open", *watching.CHANGES, *STARTS))
_DEVICES = ("/dev", "/proc")
_IMPORTING = "<frozen importlib._bootstrap>"
# No cut can change what these start: a compiler, or what a library runs as it is imported.
_TRUSTED = ("torch", "triton", _IMPORTING)

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # Landlock's, on every architecture
_NO_NEW_PRIVILEGES, _SCOPE_SIGNALS = 38, 2
# By the version of Landlock that brought them: its rights to write, remove, make, move and cut
_WRITES = {1: 0b1_1111_1111_0010, 2: 1 << 13, 3: 1 << 14}


class Limits(TypedDict):
    script: str
    own: list[str]  # the folders that the script may write in
    shared: list[str]  # those inside them that are not its own after all
    caches: list[str]  # where only libraries may write
    temporary: str
    programs: list[str]  # each a `command_of`
    # For a script that is to stand alone: the user's files and folders, and variables
    unreadable: list[str]
    unset: list[str]


def command_of(words: Any) -> str:
    """Names a program with all its arguments, and tells nothing of them."""
    import hashlib

    listed = [words] if isinstance(words, (str, bytes, os.PathLike)) else words
    anywhere = b"\0".join(map(os.fsencode, listed)).replace(os.fsencode(sys.prefix), b"")
    return hashlib.sha256(anywhere).hexdigest()[:16]


def changed_paths(event: str, args: tuple[Any, ...]) -> list[str]:
    """The real paths that an audit event is about to change."""
    if event == "open":
        given = args[:1] if args[2] & (os.O_ACCMODE | os.O_CREAT | os.O_TRUNC) else ()
    else:
        given = tuple(args[at] for at in watching.CHANGES.get(event, ()))
    paths = [os.path.realpath(os.fsdecode(path)) for path in given if not isinstance(path, int)]
    if event == "os.mkdir":
        paths = [path for path in paths if not os.path.exists(path)]
    return [path for path in paths if "__pycache__" not in path and not _is_device(path)]


def is_inside(path: str, folders: list[str]) -> bool:
    return any(f"{path}/".startswith(f"{folder}/") for folder in folders)


def _is_device(path: str) -> bool:
    return is_inside(path, list(_DEVICES)) and not path.startswith("/dev/shm/")


class Guard:
    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.folder = os.getcwd()
        here = os.path.dirname(os.path.dirname(__file__))
        self.installed = list(map(os.path.realpath, (sys.prefix, sys.base_prefix, here)))
        if torch := importlib.util.find_spec("torch"):  # an interpreter's may lie in a checkout
            self.installed += map(os.path.realpath, torch.submodule_search_locations or ())

    def hear(self, event: str, args: tuple[Any, ...]) -> None:
        if event not in _EVENTS:
            return
        if event in STARTS:
            self.check_start(args[STARTS[event]])
        for path in changed_paths(event, args):
            self.check_change(path)
        if event == "open" and self.limits["unreadable"] and not isinstance(args[0], int):
            self.check_read(os.path.realpath(os.fsdecode(args[0])))

    def check_read(self, path: str) -> None:
        limits = self.limits
        anyones = [*limits["own"], *limits["caches"], *self.installed]
        is_users = is_inside(path, limits["unreadable"]) and not is_inside(path, anyones)
        if is_users and os.path.exists(path) and self.libraries_at_work() is not None:
            self.refuse(f"read {path}")

    def check_start(self, words: Any) -> None:
        libraries = self.libraries_at_work()
        is_known = command_of(words) in self.limits["programs"]
        if libraries is not None and not is_known and libraries.isdisjoint(_TRUSTED):
            self.refuse("start a program that the original did not")

    def check_change(self, path: str) -> None:
        limits = self.limits
        holders = [f for f in (*limits["own"], *limits["shared"]) if is_inside(path, [f])]
        # The folder itself is not its own: whoever runs the script next has other files there.
        if holders and max(holders, key=len) in limits["own"] and path != self.folder:
            return
        libraries = self.libraries_at_work()
        if libraries is not None and not (libraries and is_inside(path, limits["caches"])):
            self.refuse(f"change {path}")

    def libraries_at_work(self) -> set[str] | None:
        """The packages between here and the script's line. None if the script has no part in it."""
        frame: Any = sys._getframe()
        found = set()
        while frame is not None and frame.f_code.co_filename != self.limits["script"]:
            _, is_installed, rest = frame.f_code.co_filename.rpartition("-packages/")
            if is_installed or rest == _IMPORTING:
                found.add(rest.partition("/")[0])
            frame = frame.f_back
        return None if frame is None else found

    def refuse(self, deed: str) -> None:
        os.write(2, os.fsencode(f"\nthe script was stopped, as it would {deed}\n"))
        os._exit(SKIP_CODE)


def install(path: str) -> None:
    """Confine this process and its children, by the limits in that file."""
    with open(path, "rb") as file:
        limits: Limits = json.load(file)
    os.environ["TMPDIR"] = limits["temporary"]
    for name in limits["unset"]:
        os.environ.pop(name, None)
    if "tempfile" in sys.modules:
        vars(sys.modules["tempfile"])["tempdir"] = None
    guard = Guard(limits)
    writable = [*limits["own"], *limits["caches"], *_DEVICES]
    try:
        if not _landlock(writable):
            mounts.read_only_but(writable)
    except OSError:
        guard.refuse("run unconfined: this system has neither Landlock nor user namespaces")
    helpers = (changed_paths, is_inside, _is_device, command_of)
    watching.hide_from_dynamo(*vars(Guard).values(), *helpers)
    sys.addaudithook(guard.hear)


def _landlock(writable: list[str]) -> bool:
    """Whether the kernel has it. Then only these folders can be written in from now on."""
    system = ctypes.CDLL(None, use_errno=True)
    version = system.syscall(_CREATE_RULESET, None, ctypes.c_size_t(0), 1)
    if version < 2:  # the first forbids every move between folders
        return False
    writes = sum(rights for since, rights in _WRITES.items() if since <= version)
    handled = struct.pack("QQQ", writes, 0, _SCOPE_SIGNALS if version >= 6 else 0)
    rules = system.syscall(_CREATE_RULESET, handled, ctypes.c_size_t(len(handled)), 0)
    for folder in writable:
        with contextlib.suppress(FileNotFoundError):
            opened = os.open(folder, os.O_PATH)
            system.syscall(_ADD_RULE, rules, 1, struct.pack("=Qi", writes, opened), 0)
            os.close(opened)
    system.prctl(_NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    if system.syscall(_RESTRICT_SELF, rules, 0):
        return False
    os.close(rules)
    return True
