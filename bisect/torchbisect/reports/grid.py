"""A run's results as cells by builds, with each distinct failure given a letter.

Cells with the same results share a row, and a run may be set beside another.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import prod
from string import ascii_uppercase
from typing import NamedTuple

from torchbisect.failures import changes, signatures, suites
from torchbisect.failures.changes import with_changes
from torchbisect.model.builds import Build
from torchbisect.model.records import Cell, Finding, Result, Run, Signature, Standing
from torchbisect.model.words import short
from torchbisect.plumbing.grouping import grouped
from torchbisect.reports.outline import Mark

ABSENT = "-"  # shown for an axis that a cell lacks
MOST_BLOCKS = 8
VALUES_WIDTH = 36
Point = tuple[str, ...]
Box = tuple[frozenset[str], ...]

# Most urgent first. A tone is a status, with expected failures told apart.
TONES = ("fail", "error", "known", "skip", "pass", "none")
MOST_COMPARED = 100  # distinct signatures
MOST_LETTERS = 3  # in one mark

CellKey = tuple[str, frozenset[tuple[str, str]]]


@dataclass(frozen=True)
class CellBlock:
    """Cells with one of these values on each named axis, and any value on the others."""

    values: dict[str, tuple[str, ...]]
    cells: int
    among: int  # how many cells fit the description; more than `cells` when it is only a bound

    def axis_text(self, axis: str) -> str:
        first, *others = self.values.get(axis, ("any",))
        for shown, value in enumerate(others):
            if len(first) + len(value) > VALUES_WIDTH:
                return f"{first},+{len(others) - shown}"
            first += f",{value}"
        return first

    @property
    def text(self) -> str:
        named = (axis for axis, values in self.values.items() if values != (ABSENT,))
        return " ".join(f"{axis}={self.axis_text(axis)}" for axis in named)

    @property
    def size(self) -> str:
        return f"{self.cells:,}" + (f" of {self.among:,}" if self.among > self.cells else "")


class CellSpace:
    """The cells of one repro that a run holds. Cells that it lacks may fall in any block.

    It describes a set of them in a few rows, in time linear in their number.
    """

    def __init__(self, cells: Sequence[Cell]) -> None:
        self.axes = tuple(dict.fromkeys(axis for cell in cells for axis in cell))
        self._points = set(map(self._point, cells))
        self._values = {
            axis: tuple(dict.fromkeys(cell.get(axis, ABSENT) for cell in cells))
            for axis in self.axes
        }

    def describe(self, cells: Iterable[Cell], most: int = MOST_BLOCKS) -> list[CellBlock]:
        """Blocks that describe exactly these cells, if `most` do; else one block around them."""
        points = dict.fromkeys(map(self._point, cells))
        bound = tuple(frozenset(values) for values in zip(*points, strict=True))
        among = self._count(bound)
        if among > len(points) and len(boxes := self._merge(points)) <= most:
            sizes = [prod(map(len, box)) for box in boxes]
            return [self._block(box, n, n) for box, n in zip(boxes, sizes, strict=True)]
        return [self._block(bound, len(points), among)]

    def _point(self, cell: Cell) -> Point:
        return tuple(cell.get(axis, ABSENT) for axis in self.axes)

    def _count(self, box: Box) -> int:
        if all(len(values) == 1 for values in box):
            return 1
        return sum(all(map(frozenset.__contains__, box, point)) for point in self._points)

    def _merge(self, points: Iterable[Point]) -> list[Box]:
        """Join boxes that differ on one axis only, for each axis in turn."""
        boxes = [tuple(frozenset([value]) for value in point) for point in points]
        for i in reversed(range(len(self.axes))):
            joined: dict[Box, set[str]] = {}
            for box in boxes:
                joined.setdefault(box[:i] + box[i + 1 :], set()).update(box[i])
            boxes = [(*rest[:i], frozenset(values), *rest[i:]) for rest, values in joined.items()]
        return boxes

    def _block(self, box: Box, cells: int, among: int) -> CellBlock:
        values = {
            axis: tuple(value for value in every if value in chosen)
            for (axis, every), chosen in zip(self._values.items(), box, strict=True)
            if len(chosen) < len(every) or len(every) == 1
        }
        return CellBlock(values, cells, among)


class Occurrence(NamedTuple):
    """One failure in one result."""

    result: Result
    test: str
    signature: Signature
    standing: Standing


@dataclass
class LetteredFailure:
    letter: str
    signature: Signature
    shown: list[Occurrence] = field(default_factory=list)

    @property
    def results(self) -> list[Result]:
        return list({id(each.result): each.result for each in self.shown}.values())

    @property
    def tests(self) -> list[str]:
        return list(dict.fromkeys(each.test for each in self.shown if each.test))


@dataclass(frozen=True)
class CellResults:
    """One cell on each of its repro's builds."""

    cell: Cell
    results: tuple[Result | None, ...]
    marks: tuple[Mark, ...]

    @property
    def urgency(self) -> int:
        return min(TONES.index(mark.tone) for mark in self.marks)


@dataclass(frozen=True)
class Row:
    """Cells with the same results."""

    block: CellBlock
    marks: tuple[Mark, ...]
    rest: bool = False  # every cell that no other row has


@dataclass(frozen=True)
class Table:
    repro: str
    builds: tuple[str, ...]
    lines: tuple[CellResults, ...]

    @cached_property
    def space(self) -> CellSpace:
        return CellSpace([line.cell for line in self.lines])

    @property
    def urgency(self) -> int:
        return min(line.urgency for line in self.lines)

    def rows(self, most: int) -> tuple[list[Row], int]:
        """At most `most` rows, urgent ones first, and how many cells they leave out."""
        alike: dict[tuple[Mark, ...], list[CellResults]] = {}
        for line in self.lines:
            alike.setdefault(line.marks, []).append(line)
        groups = sorted(alike.values(), key=lambda lines: lines[0].urgency)
        rows: list[Row] = []
        for position, lines in enumerate(groups[:most], start=1):
            cells, marks = [line.cell for line in lines], lines[0].marks
            spare = most - len(rows) - (len(groups) - position)
            if position == len(groups) and all(mark.tone == "pass" for mark in marks):
                (block,) = self.space.describe(cells, 1)
                rest = block.among > block.cells
                rows.append(
                    Row(CellBlock({}, len(cells), len(cells)) if rest else block, marks, rest)
                )
            else:
                rows += [
                    Row(block, marks)
                    for block in self.space.describe(cells, min(spare, MOST_BLOCKS))
                ]
        return rows, sum(map(len, groups[most:]))


class Grid:
    def __init__(self, run: Run) -> None:
        self.run = run
        self._failure_of = _failures(run.results)
        self.failures = list({f.letter: f for f in self._failure_of.values()}.values())
        self._names = _build_names(run.results)
        by_repro: dict[str, dict[CellKey, dict[str, Result]]] = {}
        for result in run.results:
            cells = by_repro.setdefault(result.repro, {})
            cells.setdefault(cell_key(result), {})[self.build_name(result)] = result
        self.tables = {name: self._table(name, cells) for name, cells in by_repro.items()}

    def build_name(self, result: Result) -> str:
        build = result.build
        return self._names.get(_identity(build)) or short(build.label)

    def letters(self, found: Iterable[Signature]) -> str:
        letters = {self._failure_of[signature.id].letter for signature in found}
        ordered = sorted(letters, key=lambda letter: (len(letter), letter))
        more = len(ordered) - MOST_LETTERS
        return ",".join(ordered[:MOST_LETTERS]) + (f"+{more}" if more > 0 else "")

    def failure_in(self, finding: Finding) -> LetteredFailure | None:
        sought = finding.signature
        if sought is None or finding.kind == "fix":
            return None
        alike = (f for f in self.failures[:MOST_COMPARED] if signatures.same(f.signature, sought))
        return self._failure_of.get(sought.id) or next(alike, None)

    def mark(self, result: Result | None) -> Mark:
        if result is None:
            return Mark("none")
        return Mark(tone_of(result), self.letters(s for _, s in suites.failures(result.outcome)))

    def _table(self, repro: str, cells: dict[CellKey, dict[str, Result]]) -> Table:
        # The fullest line first: in an unfinished run the others may lack early builds.
        fullest = max(cells.values(), key=len)
        builds = tuple(dict.fromkeys(name for line in (fullest, *cells.values()) for name in line))
        lines = []
        for line in cells.values():
            results = tuple(line.get(build) for build in builds)
            cell = next(iter(line.values())).cell
            lines.append(CellResults(cell, results, tuple(map(self.mark, results))))
        return Table(repro, builds, tuple(lines))


def tone_of(result: Result) -> str:
    status = result.outcome.status
    return "known" if status == "fail" and result.expected else status


def _failures(results: Iterable[Result]) -> dict[str, LetteredFailure]:
    """The failure that each signature id belongs to. Unexpected ones get the first letters."""
    failed = [Occurrence(result, *each) for result in results for each in changes.failures(result)]
    failed.sort(key=lambda each: each.standing.expected)
    bugs = signatures.wordings((each.signature for each in failed), MOST_COMPARED)
    failure_of = {}
    for position, bug in enumerate(bugs):
        failure = LetteredFailure(_letter(position), bug[0])
        failure_of.update({signature.id: failure for signature in bug})
    for each in failed:
        failure_of[each.signature.id].shown.append(each)
    return failure_of


def _letter(position: int) -> str:
    before, last = divmod(position, 26)
    return (_letter(before - 1) if before else "") + ascii_uppercase[last]


def _identity(build: Build) -> tuple[object, ...]:
    return build.label, build.wheel, build.interpreter


def _build_names(results: Iterable[Result]) -> dict[tuple[object, ...], str]:
    """Longer names for builds that share a label, such as two variants or two local wheels."""
    results = list(results)
    seen = Counter((cell_key(result), result.build.label) for result in results)
    shared = {label for (_, label), times in seen.items() if times > 1}
    builds = {_identity(b): b for r in results if (b := r.build).label in shared}
    names: dict[tuple[object, ...], str] = {}
    times: Counter[str] = Counter()
    for identity, build in builds.items():
        times[build.version] += 1
        nth = times[build.version]
        names[identity] = build.version if nth == 1 else f"{build.version} ({nth})"
    return names


@dataclass(frozen=True)
class RunComparison:
    """One run beside another, such as a pull request and its base."""

    run: Run  # whose results' `change`, `previous` and `moved` refer to the base
    base: Run
    only_here: int  # cells
    only_there: int


def cell_key(result: Result) -> CellKey:
    return result.repro, frozenset(result.cell.items())


def compare(run: Run, base: Run) -> RunComparison:
    """Pair each result with the base's on the same build, or else on the base's last build."""
    theirs = grouped(base.results, cell_key)
    results = tuple(_beside(r, theirs.get(cell_key(r), ())) for r in run.results)
    ours = {cell_key(result) for result in run.results}
    return RunComparison(
        replace(run, results=results), base, len(ours - theirs.keys()), len(theirs.keys() - ours)
    )


def _beside(result: Result, others: Sequence[Result]) -> Result:
    new = result.outcome
    theirs = [each.outcome for each in reversed(others) if each.outcome.status != "error"]
    if not theirs:
        nothing = replace(new, status="skip", signatures=(), tests={})
        return replace(with_changes(result, nothing), previous=None, moved={})
    alike = [each for each in theirs if each.build.label == new.build.label]
    old = next((o for o in alike if o.build.variant == new.build.variant), (alike or theirs)[0])
    moved = {
        name: (old.metrics[name], value)
        for name, value in new.metrics.items()
        if old.metrics.get(name, value) != value
    }
    return replace(with_changes(result, old), previous=old.build.label, moved=moved)
