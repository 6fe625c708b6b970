"""The lines that a probe ran, as the workers' `inside/recording.py` wrote them."""

import gzip
import zlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from torchbisect_workers.types import RECORDING

Line = tuple[str, int]
Called = tuple[str, str]  # a file, and a function's name as its code has it


@dataclass
class Recording:
    """All its processes together."""

    # By file: how far into its process each line first ran, from 0 to 1
    lines: dict[str, dict[int, float]] = field(default_factory=dict)
    callers: dict[Called, Line] = field(default_factory=dict)  # of each first call
    raised: Counter[str] = field(default_factory=Counter)
    raised_for: dict[str, set[str]] = field(default_factory=dict)  # the raisers' callers, by type
    in_children: set[str] = field(default_factory=set)  # files that ran in a Python of its own

    def ran(self, path: str, lines: range) -> list[int]:
        seen = self.lines.get(path, {})
        return [line for line in lines if line in seen]


def processes(folder: Path) -> Iterator[tuple[str, str, list[list[str]]]]:
    """Each process's rank, kind and events. Raises OSError if the recording is lost."""
    parts = []
    for path in sorted(folder.glob(RECORDING)):
        try:
            text = gzip.decompress(path.read_bytes()).decode(errors="replace")
        except (EOFError, zlib.error) as error:
            raise OSError(f"{path} is damaged") from error
        parts += f"\n{text}".split("\nprocess\t")[1:]
    if not parts:  # also if no Python ran the environment's hook
        raise FileNotFoundError(folder / RECORDING)
    for part in parts:
        (rank, kind), *events = (row.split("\t") for row in part.splitlines())
        yield rank, kind, events


def read(folder: Path) -> Recording:
    found = Recording()
    for _, kind, events in processes(folder):
        for at, event in enumerate(events):
            match event:
                case ["line", path, line] if line.isdecimal():
                    found.lines.setdefault(path, {}).setdefault(int(line), at / len(events))
                case ["call", path, name, caller, line] if line.isdecimal():
                    found.callers.setdefault((path, name), (caller, int(line)))
                    found.in_children.update([path] if kind == "child" else [])
                case ["raise", name, caller]:
                    found.raised[name] += 1
                    found.raised_for.setdefault(name, set()).add(caller)
    return found
