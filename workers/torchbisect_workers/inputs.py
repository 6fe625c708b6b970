"""What a probe was seen to depend on. A node takes its state, and the controller checks it."""

import hashlib
import os
import re
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from torchbisect_workers.inside.watching import stamp
from torchbisect_workers.types import InputKind, Observed, digest_of
from torchbisect_workers.variables import is_incidental, is_inherited

HASHED_BYTES = 1 << 18  # a larger file is known by its size and time, so that a check stays quick
# What interpreters, test runners and download caches keep for themselves
CACHE_FOLDER = re.compile(r"(^|/)(__pycache__|\.cache|\.\w+_cache|\.hypothesis)(/|$)")


@dataclass(frozen=True)
class Surroundings:
    """Where a probe runs, or would run."""

    workdir: Path
    variables: Mapping[str, str]

    def holds(self, observed: Observed) -> bool:
        modules = set(observed.modules)
        return all(self.state(kind, name, modules) == was for kind, name, was in observed.states)

    def state(self, kind: InputKind, name: str, modules: Container[str] = ()) -> str:
        if kind == "variable":
            return self._variables([name])
        if kind == "variables":
            return self._variables(name for name in self.variables if not is_incidental(name))
        path = self.workdir / name
        try:
            if kind == "file":
                return _content(path)
            entries = os.listdir(path)
        except OSError:
            return "" if kind == "modules" else "unreadable"
        if kind == "listing":
            return listing_state(entries)
        importable = (e for e in entries if "." not in e or e.endswith((".py", ".so", ".pyc")))
        found = [entry for entry in importable if entry.partition(".")[0] in modules]
        return listing_state(found) if found else ""

    def _variables(self, names: Iterable[str]) -> str:
        values = {name: self.variables[name] for name in names if name in self.variables}
        given = sorted(pair for pair in values.items() if is_inherited(*pair))
        return digest_of(ascii(given))[:16] if given else ""


def listing_state(entries: Iterable[str]) -> str:
    return digest_of(ascii(sorted(e for e in entries if not CACHE_FOLDER.match(e))))[:16]


def _content(path: Path) -> str:
    seen = stamp(str(path))
    if not seen[:1].isdigit() or int(seen.split()[0]) > HASHED_BYTES:
        return seen
    return hashlib.sha256(path.read_bytes()).hexdigest()[:16]
