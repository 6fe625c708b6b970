"""What each Python of a probe can be asked to do as it starts, for a search.

It notes the files that it opens, so that one which carries state from probe to probe can be named.
And it takes the package under test from its install alone.

Dynamo must compile the same with and without it, so this code bears a file name that Dynamo skips,
and calls only C functions.
"""

from __future__ import annotations

import os
import posix
import sys

TYPE_CHECKING = False  # importing `typing` would slow every Python's start
if TYPE_CHECKING:
    from typing import Any

# Lines: this file, the log, whether to note files, site-packages, and the top-level names of the
# package under test. In the log, an event is a kind, a time and a name, and ends in NUL.
VARIABLE = "BISECT_WATCH"
FILE_NAME = "<frozen importlib: torchbisect>"
STARTED_BY_SITE = "_torchbisect_watching"
MOST_FILES = 10_000  # of one process


class Watcher:
    def __init__(self, log: str, site: str, pinned: list[str]) -> None:
        self.log, self.site, self.pinned = log, site, pinned
        self.ignored = (f"{site}/", f"{os.path.dirname(os.__file__)}/", "/proc/", "/sys/", "/dev/")
        self.seen: set[tuple[bytes, bytes]] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self.pinned:
            return None
        self.tell(b"import", 0, name.encode())
        return sys.modules["_frozen_importlib_external"].PathFinder.find_spec(name, [self.site])

    def hear(self, event: str, args: tuple[Any, ...]) -> None:
        """An audit hook."""
        if event == "open":
            is_read = args[2] & posix.O_ACCMODE != posix.O_WRONLY and not args[2] & posix.O_TRUNC
            self.note(b"read" if is_read else b"write", args[0])
        elif event == "os.mkdir":  # native code may then fill it unseen, as `torch.save` does
            self.note(b"write", args[0])
        elif event == "os.rename":
            self.note(b"write", args[1])

    def note(self, kind: bytes, given: Any) -> None:
        try:
            name = posix.fspath(given)
            if isinstance(name, str) and name.startswith(self.ignored):
                return
            path = name if isinstance(name, bytes) else name.encode("utf-8", "surrogateescape")
            path = path if path.startswith(b"/") else posix.getcwdb() + b"/" + path
            if (kind, path) not in self.seen and len(self.seen) < MOST_FILES:
                self.seen.add((kind, path))
                self.tell(kind, posix.stat(path).st_mtime_ns if kind == b"read" else 0, path)
        except (OSError, TypeError, ValueError):
            pass  # it is a descriptor, or the call is about to fail

    def tell(self, kind: bytes, changed: int, name: bytes) -> None:
        self.seen.add((b"write", self.log.encode("utf-8", "surrogateescape")))
        try:
            log = posix.open(self.log, posix.O_WRONLY | posix.O_APPEND | posix.O_CREAT)
        except OSError:  # the probe is over, or this is another machine
            return
        posix.write(log, b"%b %d %b\0" % (kind, changed, name))
        posix.close(log)


def install(settings: str) -> None:
    _, log, notes_files, site, pinned = settings.split("\n")
    if not (notes_files or pinned) or any(hasattr(finder, "pinned") for finder in sys.meta_path):
        return
    for function in (Watcher.find_spec, Watcher.hear, Watcher.note, Watcher.tell):
        function.__code__ = function.__code__.replace(co_filename=FILE_NAME)
    watcher = Watcher(log, site, pinned.split())
    sys.meta_path.insert(0, watcher)
    if notes_files:
        sys.addaudithook(watcher.hear)


if __name__ == STARTED_BY_SITE:
    install(os.environ[VARIABLE])
