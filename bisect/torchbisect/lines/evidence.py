"""What two builds' files, their recordings and the failure say about a place in the code."""

import ast
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial

from torchbisect.lines.comparison import Comparison
from torchbisect.lines.differences import (
    Difference,
    Pair,
    Part,
)
from torchbisect.lines.recordings import Called, Line, Recording
from torchbisect.lines.sources import (
    Definition,
    Import,
    blocks,
    lines_of,
    statements,
    words_in,
)
from torchbisect.model.records import Signature
from torchbisect.plumbing.imports import dotted

_LOGGING = re.compile(r"(?i)(?:.*[._])?(?:log|logger|logging|warnings)(?:[._].*)?")
_CHAIN = re.compile(rb"(?<![\w.])[A-Za-z_]\w*(?:\.[A-Za-z_]\w*)*")
TELLING_FRAMES = 12
MOST_SAYING = 8


@dataclass(frozen=True)
class Evidence:
    comparison: Comparison
    runs: Pair[Recording]
    controls: Pair[Sequence[Recording]]  # passing programs, on each build
    failures: Pair[Sequence[Signature]]
    profiles: Pair[Recording] | None = None  # if one build is the slower

    def effect(self, side: int, part: Part) -> list[int]:
        """The part's lines that ran, and could have changed something."""
        lines = {n for node in statements(part.nodes) if _acts(node) for n in _own_lines(node)}
        if part.guards:
            lines.update(part.lines)
        ran = self.runs[side].ran(part.path, part.lines)
        return [n for n in ran if n in lines or (part.path, n) in self.framed_lines[side]]

    def reached(self, side: int, part: Part) -> bool:
        return bool(self.runs[side].ran(part.path, part.reach))

    def only_at_import(self, difference: Difference) -> bool:
        """Whether it is in a function that its module calls as it loads, and none calls later."""
        parts = difference.parts
        if any(self.ran_function(side, p.path, p.scope.name) for side, p in enumerate(parts)):
            return False
        return any(part.scope.is_called_at_import for part in parts)

    @cached_property
    def time_moved(self) -> dict[Called, float]:
        """Each function's share of the difference in time.

        Time in code that only one build runs goes to the function in which the builds part.
        """
        moved: dict[Called, float] = {}
        for side, profile in enumerate(self.profiles or ()):
            is_common = cache(partial(self.ran_function, 1 - side))
            for stack, seconds in profile.seconds.items():
                functions = (self.function_at(side, *line) for line in stack)
                if common := next((f for f in functions if f and is_common(*f)), None):
                    moved[common] = moved.get(common, 0) + (seconds if side else -seconds)
        whole = sum(moved.values())
        return {function: seconds / whole for function, seconds in moved.items()} if whole else {}

    def function_at(self, side: int, path: str, line: int) -> Called | None:
        source = self.comparison.sources[side](path)
        name = source and source.function_at(line)
        return (path, name) if name else None

    def rarity(self, side: int, path: str, lines: Iterable[int]) -> float | None:
        """The greatest share of the controls that did not run one of these lines."""
        seen = [control.lines.get(path, {}) for control in self.controls[side]]
        shares = (sum(line not in ran for ran in seen) / len(seen) for line in lines)
        return max(shares, default=None) if seen else None

    @cached_property
    def framed_lines(self) -> Pair[set[Line]]:
        old, new = ({(f.file, f.line) for s in shown for f in s.frames} for shown in self.failures)
        return old, new

    @cached_property
    def framed(self) -> set[Called]:
        """The functions of the tracebacks' inner ends."""
        every = (signature for shown in self.failures for signature in shown)
        return {(f.file, f.function) for s in every for f in s.frames[-TELLING_FRAMES:]}

    @cached_property
    def raising_packages(self) -> set[str]:
        """The parts of torch in which the failures were raised."""
        return {package_of(s.frames[-1].file) for shown in self.failures for s in shown if s.frames}

    @cached_property
    def said(self) -> set[str]:
        """The words of the failures' messages that only a few differences add or remove."""
        text = " ".join(s.message[:2000] for shown in self.failures for s in shown)
        words = {word for word in words_in(text.encode(errors="replace")) if len(word) > 3}
        changed = Counter(w for each in self.comparison.that_ran for w in each.words & words)
        return {word for word, times in changed.items() if times <= MOST_SAYING}

    @cached_property
    def set_off(self) -> Pair[Counter[Line]]:
        """For each line of common code, how many functions only its build ran from there.

        Those that a control ran, or that the other build lacks, do not count.
        """
        old, new = (Counter(self._origins(side)) for side in (0, 1))
        return old, new

    def _origins(self, side: int) -> Iterator[Line]:
        own, other = self.runs[side].callers, self.runs[1 - side].callers
        names = {(path, _outermost(name)): caller for (path, name), caller in reversed(own.items())}
        for (path, name), caller in own.items():
            usual = any((path, name) in control.callers for control in self.controls[side])
            if usual or (path, name) in other or not self._exists(1 - side, path, name):
                continue
            for _ in range(30):
                source = self.comparison.sources[side](caller[0]) if caller[0] else None
                function = source and source.function_at(caller[1])
                if not function:
                    break
                yield caller
                above = names.get((caller[0], function))
                above = above or names.get((caller[0], function.rpartition(".")[2]))
                if not above or self.ran_function(1 - side, caller[0], function):
                    break
                caller = above

    def _exists(self, side: int, path: str, name: str) -> bool:
        source = self.comparison.sources[side](path)
        return bool(source and name.rpartition(".")[2] in source.defined)

    def ran_function(self, side: int, path: str, name: str) -> bool:
        source = self.comparison.sources[side](path)
        node = source and source.functions.get(name)
        return bool(node and self.runs[side].ran(path, lines_of(node)))

    @cached_property
    def called_names(self) -> Pair[set[str]]:
        old, new = ({name.rpartition(".")[2] for _, name in run.callers} for run in self.runs)
        return old, new

    def is_setting_read(self, path: str, names: Iterable[str]) -> bool:
        return any((path, name) in run.settings for name in names for run in self.runs)

    def readers(self, side: int, name: str) -> list[Line]:
        """The lines that ran and mention the name."""
        return self._mentions[side].get(name, [])

    @cached_property
    def _mentions(self) -> Pair[dict[str, list[Line]]]:
        found: Pair[dict[str, list[Line]]] = {}, {}
        for side in (0, 1):
            for place, chain in self._chains[side]:
                for word in chain.split("."):
                    found[side].setdefault(word, []).append(place)
        return found

    @cached_property
    def paths_read(self) -> set[str]:
        """The modules whose names the runs used, such as those that hold settings."""
        found = {path for run in self.runs for path, _ in run.settings}
        for side, sources in enumerate(self.comparison.sources):
            for path, chain in {(path, chain) for (path, _), chain in self._chains[side]}:
                head, _, rest = chain.partition(".")
                target = (source := sources(path)) and source.imports.get(head)
                if target and (module := sources.resolve(f"{target}.{rest}")):
                    holder, name = module
                    # A function that was called has its file among those that ran.
                    if name and name not in holder.defined:
                        found.add(holder.path)
        return found

    @cached_property
    def _chains(self) -> Pair[list[tuple[Line, str]]]:
        old, new = (
            [
                ((path, line), chain.decode())
                for path, lines in self.runs[side].lines.items()
                if (source := self.comparison.sources[side](path))
                for line in lines
                for chain in _CHAIN.findall(b"".join(source.lines[line - 1 : line]))
            ]
            for side in (0, 1)
        )
        return old, new


def package_of(path: str) -> str:
    """Such as `torch/_inductor`."""
    return "/".join(path.split("/")[:2])


def _outermost(name: str) -> str:
    return name.partition(".<locals>")[0]


def _acts(node: ast.stmt) -> bool:
    """Whether running it does more than choose a branch, check something, import or log."""
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
        return not _LOGGING.fullmatch(dotted(node.value.func))
    return not isinstance(node, Import | Definition | ast.Pass | ast.Assert | ast.If | ast.Try)


def _own_lines(node: ast.stmt) -> range:
    inner = blocks(node)
    return range(node.lineno, max(inner[0][0].lineno, node.lineno + 1)) if inner else lines_of(node)
