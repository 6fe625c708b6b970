"""The events of one probe, as `inside/watching.py` wrote them.

read, write, append, download   a file was opened; the detail is its stamp just before
source                          a module was loaded from its bytecode
test, look                      a path was asked about, or only passed on the way
mkdir, ensure, remove           `ensure` makes a folder right after asking about it
list, match                     a folder, with its entries as the detail; a glob's pattern
modules, module, package        where modules were looked for, their names, the one under test
variable, variables             one was read, or all of them
python, unknown                 a Python is watched; something ran that is not
"""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_BYTECODE = re.compile(r"/__pycache__/([^/.]+)\.[^/]*\.pyc$")
_OF_NAMES = ("variable", "variables", "module", "package", "python", "unknown")


class Event(NamedTuple):
    kind: str
    subject: str
    detail: str
    own: bool  # the repro's own code asked

    @property
    def is_use(self) -> bool:
        return self.kind in ("read", "test", "look")

    @property
    def is_write(self) -> bool:
        return self.kind in ("write", "append", "download")

    @property
    def is_mkdir(self) -> bool:
        return self.kind in ("mkdir", "ensure")


def read_events(log: Path) -> list[Event] | None:
    """The events in order. None if the log could not be kept."""
    try:
        fields = log.read_bytes().decode(errors="surrogateescape").split("\0")
    except FileNotFoundError:
        return None
    return [
        e
        for row in zip(fields[::3], fields[1::3], fields[2::3], strict=False)
        for e in _events(*row)
    ]


def _events(kind: str, subject: str, detail: str) -> Iterator[Event]:
    if kind.lower() not in _OF_NAMES:
        subject = os.path.normpath(subject)
    if kind.lower() == "write" and detail == "folder":
        return  # tempfile names the folder of a file that it makes
    if kind.lower() == "read" and _BYTECODE.search(subject):  # Python only looked at its source
        yield Event("source", _BYTECODE.sub(r"/\1.py", subject), "", kind.isupper())
    else:
        yield Event(kind.lower(), subject, detail, kind.isupper())


def is_under(path: str, folder: str) -> bool:
    return f"{path}/".startswith(f"{folder.rstrip('/')}/")


def changed_at(stamp: str) -> int:
    """The time in a file's stamp. 0 for anything that is no file."""
    size, _, when = stamp.partition(" ")
    return int(when) if size.isdigit() and when.isdigit() else 0
