"""Describes a set of cells in a few rows, in time linear in their number."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import prod

from torchbisect.model.records import Cell

ABSENT = "-"  # shown for an axis that a cell lacks
MOST_BLOCKS = 8
VALUES_WIDTH = 36
Point = tuple[str, ...]
Box = tuple[frozenset[str], ...]


@dataclass(frozen=True)
class Block:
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


class Space:
    """The cells of one repro that a run holds. Cells that it lacks may fall in any block."""

    def __init__(self, cells: Sequence[Cell]) -> None:
        self.axes = tuple(dict.fromkeys(axis for cell in cells for axis in cell))
        self._points = set(map(self._point, cells))
        self._values = {
            axis: tuple(dict.fromkeys(cell.get(axis, ABSENT) for cell in cells))
            for axis in self.axes
        }

    def describe(self, cells: Iterable[Cell], most: int = MOST_BLOCKS) -> list[Block]:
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

    def _block(self, box: Box, cells: int, among: int) -> Block:
        values = {
            axis: tuple(value for value in every if value in chosen)
            for (axis, every), chosen in zip(self._values.items(), box, strict=True)
            if len(chosen) < len(every) or len(every) == 1
        }
        return Block(values, cells, among)
