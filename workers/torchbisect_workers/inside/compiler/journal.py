"""Writes a process's events, each at once since it may be killed, and tells torch from the job."""

from __future__ import annotations

import contextlib
import os
import sys
from typing import Any


class Journal:
    def __init__(self, path: str, site: str) -> None:
        self.out = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        self.site, self.torch = f"{site}/", f"{site}/torch/"
        self.told: set[tuple[object, ...]] = set()

    def tell(self, *fields: object) -> None:
        if fields not in self.told:
            self.told.add(fields)
            line = "\t".join(" ".join(str(field).split()) for field in fields)
            with contextlib.suppress(OSError):  # the job may have closed every descriptor
                os.write(self.out, f"{line}\n".encode(errors="replace"))

    def name_of(self, path: str) -> str:
        """As a traceback's frames are named: from its package on, or else without its folder."""
        return path[len(self.site) :] if path.startswith(self.site) else os.path.basename(path)

    def caller(self, *files: str, function: str = "") -> Any:
        """The innermost frame outside this package, that function, and files that end so."""
        frame: Any = sys._getframe()
        files = (frame.f_code.co_filename, *files)
        while frame.f_code.co_filename.endswith(files) or frame.f_code.co_name == function:
            if frame.f_back is None:
                break
            frame = frame.f_back
        return frame

    def is_torchs(self, frame: Any) -> bool:
        return bool(frame.f_code.co_filename.startswith(self.torch))


def wrap(owner: Any, name: str, around: Any) -> None:
    """Have `around(original, *arguments)` called in place of a function, if this torch has it."""
    if (original := getattr(owner, name, None)) is None:
        return

    def wrapper(*arguments: Any, **options: Any) -> Any:
        return around(original, *arguments, **options)

    for attribute in ("__module__", "__name__", "__qualname__", "__doc__"):
        with contextlib.suppress(AttributeError):
            setattr(wrapper, attribute, getattr(original, attribute))
    vars(wrapper).update(getattr(original, "__dict__", {}), __wrapped__=original)
    setattr(owner, name, wrapper)
