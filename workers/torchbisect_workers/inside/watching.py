"""What each Python of a probe is made to do as it starts.

It notes the files that it opens, so that one which carries state from probe to probe can be named.
In a copy of the user's folder, it is kept from writing in the folder itself. And it takes the
package under test from its install alone.

Dynamo must compile the same with and without it, so this code bears a file name that Dynamo skips,
and calls only C functions.
"""

from __future__ import annotations

import os
import posix
import sys
from stat import S_ISDIR

TYPE_CHECKING = False  # importing `typing` would slow every Python's start
if TYPE_CHECKING:
    from typing import Any

# Lines: this file, the log, site-packages, the top-level names of the package under test, and then
# folders that may (+) or may not (-) be written in, of which the first that fits counts.
# In the log, an event is a kind, a time and a name, and ends in NUL.
VARIABLE = "BISECT_WATCH"
FILE_NAME = "<frozen importlib: torchbisect>"
STARTED_BY_SITE = "_torchbisect_watching"
MOST_FILES = 10_000  # of one process


# For each audit event that changes a file, the arguments that name one
CHANGES = {
    **dict.fromkeys(("os.mkdir", "os.remove", "os.rmdir", "os.truncate", "shutil.rmtree"), (0,)),
    **dict.fromkeys(("os.chmod", "os.chown", "os.utime", "os.setxattr", "os.removexattr"), (0,)),
    **dict.fromkeys(("os.rename", "os.link"), (0, 1)),
    "os.symlink": (1,),
}
_REACHES_OUT = ("socket.connect", "subprocess.Popen", "os.system", "sqlite3.connect")
_EVENTS = frozenset(("open", *CHANGES, *_REACHES_OUT))


class Watcher:
    def __init__(self) -> None:
        self.log = ""  # until it is given a probe
        self.pinned: list[str] = []
        # For the recorder, since a second audit hook would slow every `id()`
        self.opened: set[str] = set()  # those files that may be torch's
        self.on_open: Any = self.opened.add

    def begin(self, log: str, site: str, pinned: list[str], rules: list[str]) -> None:
        self.log, self.site, self.pinned = log, site, pinned
        self.rules = [(os.fsencode(rule[1:]), rule[0] == "+") for rule in rules]
        # The log lies in the probe's scratch folder, with its compile caches.
        own = (site, os.path.dirname(log), os.path.dirname(os.__file__), "/proc", "/sys", "/dev")
        self.ignored = tuple(f"{folder}/" for folder in own)
        self.seen: set[tuple[bytes, bytes]] = set()
        self.has_left_traces = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self.pinned:
            return None
        self.tell(b"import", 0, name.encode())
        return sys.modules["_frozen_importlib_external"].PathFinder.find_spec(name, [self.site])

    def hear(self, event: str, args: tuple[Any, ...]) -> None:
        """An audit hook."""
        if event not in _EVENTS:
            return
        may_be_torchs = event == "open" and isinstance(args[0], str) and "/torch" in args[0]
        if may_be_torchs and len(self.opened) < MOST_FILES:
            self.on_open(args[0])
        if not self.log:
            return
        if event == "open":
            mode = args[2] & posix.O_ACCMODE
            if mode != posix.O_WRONLY and not args[2] & posix.O_TRUNC:
                self.note(b"read", args[0])
            if mode != posix.O_RDONLY:
                self.note(b"write", args[0])
        elif event in _REACHES_OUT:
            self.has_left_traces = True
        else:  # native code may fill a new folder unseen, as `torch.save` does
            for at in CHANGES[event]:
                self.note(b"change", args[at])

    def note(self, kind: bytes, given: Any) -> None:
        try:
            name = posix.fspath(given)
            if isinstance(name, str):
                if name.startswith(self.ignored) or "__pycache__" in name:
                    return
                name = name.encode("utf-8", "surrogateescape")
            path = name if name.startswith(b"/") else posix.getcwdb() + b"/" + name
            status = posix.stat(path) if kind == b"read" else None
        except (OSError, TypeError, ValueError):
            return  # it is a descriptor, or the call is about to fail
        if status is None:
            self.has_left_traces = True
            self.guard(path)
        elif S_ISDIR(status.st_mode):
            return  # a folder is opened to remove or sync it, which reads nothing
        if (kind, path) not in self.seen and len(self.seen) < MOST_FILES:
            self.seen.add((kind, path))
            self.tell(kind, status.st_mtime_ns if status else 0, path)

    def guard(self, path: bytes) -> None:
        for folder, is_allowed in self.rules:
            if (path + b"/").startswith(folder):
                if is_allowed:
                    return
                self.tell(b"refused", 0, path)
                raise PermissionError(13, "Permission denied", path)

    def tell(self, kind: bytes, changed: int, name: bytes) -> None:
        try:
            log = posix.open(self.log, posix.O_WRONLY | posix.O_APPEND | posix.O_CREAT)
        except OSError:  # the probe is over, or this is another machine
            return
        posix.write(log, b"%b %d %b\0" % (kind, changed, name))
        posix.close(log)


def hide_from_dynamo(*functions: Any) -> None:
    for function in functions:
        if hasattr(function, "__code__"):
            function.__code__ = function.__code__.replace(co_filename=FILE_NAME)


def has_left_traces() -> bool:
    """Whether this process has done anything that might outlast it."""
    return any(getattr(finder, "has_left_traces", False) for finder in sys.meta_path)


def listen() -> Any:
    """This process's one watcher."""
    for finder in sys.meta_path:
        if hasattr(finder, "pinned"):
            return finder
    hide_from_dynamo(*vars(Watcher).values())
    watcher = Watcher()
    sys.meta_path.insert(0, watcher)
    sys.addaudithook(watcher.hear)
    return watcher


def install(settings: str) -> None:
    watcher = listen()
    if not watcher.log:
        _, log, site, pinned, *rules = settings.split("\n")
        watcher.begin(log, site, pinned.split(), rules)
        sys.meta_path.insert(0, sys.meta_path.pop(sys.meta_path.index(watcher)))


if __name__ == STARTED_BY_SITE:
    install(os.environ[VARIABLE])
