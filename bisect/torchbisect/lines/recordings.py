"""The lines that a probe ran, and whether an edited run left work out.

The workers' `inside/recording.py` writes them.
"""

import gzip
import posixpath
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from torchbisect.lines.differences import Pair
from torchbisect.model.words import count
from torchbisect_workers.inside.compiler.protocol import KIND as COMPILER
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
    operators: set[str] = field(default_factory=set)
    settings: set[tuple[str, str]] = field(default_factory=set)  # each a file and a name
    modules: set[str] = field(default_factory=set)  # the files of all that were imported
    data: set[str] = field(default_factory=set)  # the other files that were opened
    # Of a run that was sampled: by stack, each function as its first line, the innermost first
    seconds: dict[tuple[Line, ...], float] = field(default_factory=dict)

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


def of_compiler(folder: str) -> list[list[str]] | None:
    """The events of a trial that changed the compiler. None if no Python made that change."""
    if not folder:
        return None
    try:
        own = [events for _, kind, events in processes(Path(folder)) if kind == COMPILER]
    except OSError:
        return None
    return [event for events in own for event in events] if own else None


def read(folder: Path) -> Recording:
    found = Recording()
    for _, kind, events in processes(folder):
        functions: list[Line] = []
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
                case ["operator", name]:
                    found.operators.add(name)
                case ["setting", path, name]:
                    found.settings.add((path, name.rpartition(".")[2]))
                case ["module", path]:
                    found.modules.add(path)
                case ["data", path]:
                    found.data.add(posixpath.normpath(path))
                case ["function", path, line]:
                    functions.append((path, int(line)))
                case ["time", seconds, *numbers]:
                    stack = tuple(functions[int(number)] for number in numbers)
                    found.seconds[stack] = found.seconds.get(stack, 0) + float(seconds)
    return found


# Whether an edited run got its result by leaving work out, as a graph break does.

# Of the functions that both builds ran. A true undo may take another way to a few of them.
MOST_LOST, FEW = 0.02, 2


def avoidance(
    run: Recording, ends: Pair[Recording], ordinary: Callable[[], Collection[str]] = tuple
) -> str | None:
    """How it differs from both ends, if it does.

    Torch also steers by exceptions, whose number varies with any change. So one counts only if
    it comes from a new place, and is not among the `ordinary` ones that any program causes.
    """
    for name, times in run.raised.most_common():
        most = max(end.raised[name] for end in ends)
        is_new = run.raised_for[name].difference(*(end.raised_for.get(name, ()) for end in ends))
        if times > most and is_new and not (most and name in ordinary()):
            how = "where neither build does" if most else "as neither build does"
            return f"torch raises and catches {name}, {how}"
    if unused := sorted((ends[0].operators & ends[1].operators) - run.operators):
        return f"it never calls the operator {unused[0]}, which both builds do"
    both = {called for called in ends[0].callers.keys() & ends[1].callers if "<" not in called[1]}
    lost = sorted(both - run.callers.keys())
    if len(lost) > FEW + MOST_LOST * len(both):
        return f"it skips {len(lost)} of the {count(len(both), 'function')} that both builds run"
    return None
