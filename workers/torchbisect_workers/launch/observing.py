"""From a probe's events to the inputs that its outcome depends on."""

import os
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from torchbisect_workers.inputs import CACHE_FOLDER, HASHED_BYTES, Surroundings, listing_state
from torchbisect_workers.inside.watching import stamp
from torchbisect_workers.launch.events import Event, changed_at, is_under
from torchbisect_workers.types import InputKind, Observed
from torchbisect_workers.variables import is_incidental

_WORD = re.compile(r"[\w.+/-]*[./][\w.+/-]*\w")  # what may be a file's name
MOST_FILES = 2000  # beyond which checking them would take longer than a stored run may
# What a library reads there belongs to the machine, whose kind is in the outcome's key.
_SYSTEM = ("/bin/", "/etc/", "/lib", "/run/", "/sbin/", "/usr/bin/", "/usr/lib", "/usr/share/")
# Libraries also look for tools in these, but what they read there may be the user's data.
_SHARED = (*_SYSTEM, "/opt/", "/usr/", "/var/")


class UnknownError(Exception):
    """The probe depends on something that cannot be checked later."""


@dataclass(frozen=True)
class Observer:
    around: Surroundings
    began: int  # by the file system's clock
    given: Collection[str]  # the variables that the order sets, which are in the outcome's key
    copy: str | None  # on a cluster: the folder of the repro's files, which are in that key too

    def observed(self, events: Sequence[Event], memory_limit: int) -> Observed | None:
        if any(event.kind == "unknown" for event in events):
            return None
        modules = {name for e in events if e.kind == "module" for name in e.subject.split()}
        states: dict[tuple[InputKind, str], str] = {}
        try:
            for kind, name, state in (*self._paths(events, modules), *self._variables(events)):
                states.setdefault((kind, name), state)
        except UnknownError:
            return None
        rows = tuple((*subject, state) for subject, state in sorted(states.items()))
        return Observed(rows, tuple(sorted(modules)), memory_limit)

    def _paths(
        self, events: Sequence[Event], modules: set[str]
    ) -> Iterator[tuple[InputKind, str, str]]:
        made: set[str] = set()  # by the probe, before it used them
        count = 0
        for event in events:
            path = event.subject
            is_new = not event.detail and (event.kind == "append" or self._is_scratch(event))
            if event.kind in ("write", "download") or is_new:
                made.add(path)
            kind = _KINDS.get(event.kind)
            if kind is None or not self._is_users(event) or made.intersection(_upwards(path)):
                continue
            if (count := count + 1) > MOST_FILES:
                raise UnknownError
            name = os.path.relpath(path, self.around.workdir) if self._is_here(path) else path
            if event.kind == "source" and changed_at(stamp(path)) >= self.began:
                raise UnknownError  # it may have been loaded as it was before
            if kind == "listing":
                yield kind, name, listing_state(filter(None, event.detail.split("/")))
            elif not event.is_use or stamp(path) == event.detail:
                yield kind, name, self.around.state(kind, name, modules)
            elif event.kind == "read" and 0 < changed_at(event.detail) < self.began:
                raise UnknownError  # what it read is no longer there to compare with
            elif not event.detail and self._is_here(path):
                yield kind, name, ""

    def _is_scratch(self, event: Event) -> bool:
        """Whether it makes a folder in which the user will not put anything."""
        path = event.subject
        return event.is_mkdir and not (self._is_here(path) and os.path.isdir(path))

    def _is_here(self, path: str) -> bool:
        return is_under(path, str(self.around.workdir))

    def _is_users(self, event: Event) -> bool:
        path = event.subject
        if self.copy and (is_under(path, self.copy) or is_under(self.copy, path)):
            return False
        if self._is_here(path):
            return not CACHE_FOLDER.search(os.path.relpath(path, self.around.workdir))
        if event.is_use and event.detail == "folder":  # as on the way to any other path
            return event.own and not is_under(str(self.around.workdir), path)
        if "/__pycache__" in path:
            return False
        if event.own or event.kind == "modules":
            return True
        return not path.startswith(_SYSTEM if event.kind == "read" else _SHARED)

    def _variables(self, events: Sequence[Event]) -> Iterator[tuple[InputKind, str, str]]:
        for event in events:
            name = event.subject
            if event.kind == "variables":
                yield "variables", "", self.around.state("variables", "")
            elif event.kind == "variable" and name not in self.given:
                state = self.around.state("variable", name)
                # A node's own variables cannot be checked from afar, so only those that matter are.
                matters = (
                    (event.own and state) if self.copy else event.own or not is_incidental(name)
                )
                if matters:
                    yield "variable", name, state


_KINDS: dict[str, InputKind] = {
    **dict.fromkeys(("read", "test", "look", "source"), "file"),
    "list": "listing",
    "modules": "modules",
}


def _upwards(path: str) -> Iterator[str]:
    while path.strip("/"):
        yield path
        path = os.path.dirname(path)


def named_files(workdir: str, words: Sequence[str], scripts: Sequence[str]) -> list[Event]:
    """A look at each file that a command's words, its shell scripts or these scripts name.

    Shells and native libraries read unseen, but someone has to name the file for them.
    """
    found: dict[str, str] = {}
    texts = [*words, *map(_text, scripts)]
    while texts:
        text = texts.pop()
        for name in {text, *_WORD.findall(text)} if len(text) < 256 else set(_WORD.findall(text)):
            path = os.path.normpath(os.path.join(workdir, name))
            if "\0" not in path and path not in found and changed_at(seen := stamp(path)):
                found[path] = seen
                is_shell = path.endswith((".sh", ".bash")) or os.path.basename(path) == "Makefile"
                texts += (
                    [_text(path)] if is_shell or (name in words and "." not in name[1:]) else []
                )
    return [Event("look", path, seen, own=is_under(path, workdir)) for path, seen in found.items()]


def _text(path: str) -> str:
    with suppress(OSError), open(path, "rb") as file:
        return os.fsdecode(file.read(HASHED_BYTES))
    return ""
