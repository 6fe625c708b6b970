"""A small set of cells that holds every pair of values which an allowed cell can hold."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence

from allpairspy import AllPairs

from torchbisect.config import limits
from torchbisect.config.axes import CASE, DEGREES, Exclusions, Mesh
from torchbisect.model.records import Cell

Values = Mapping[str, Sequence[str]]
Pair = tuple[tuple[str, str], tuple[str, str]]


class TooHardError(Exception):
    """The constraints take more than the limit to solve."""


class AllowedCells:
    """Tells whether part of a cell can be completed, without expanding the product."""

    def __init__(self, axes: Values, exclusions: Exclusions, mesh: Mesh) -> None:
        self.axes = axes
        self._exclusions = exclusions
        self._mesh = mesh
        self._mesh_axes = [axis for axis in axes if axis in DEGREES or axis == CASE]
        self._groups = _connected([self._mesh_axes, *exclusions.patterns], axes)
        self._solved: dict[tuple[int, tuple[str | None, ...]], bool] = {}
        self._checks = 0

    def allows(self, part: Cell) -> bool:
        for index, group in enumerate(self._groups):
            key = (index, tuple(map(part.get, group)))
            if key not in self._solved:
                own = {axis: part[axis] for axis in group if axis in part}
                self._solved[key] = self._fits(own) and (
                    self._completes_at_once(own, group) or self._completes(own, group)
                )
            if not self._solved[key]:
                return False
        return True

    def _fits(self, part: Cell) -> bool:
        if self._exclusions.match(part):
            return False
        return not (all(axis in part for axis in self._mesh_axes) and self._mesh.problem(part))

    def _completes_at_once(self, part: Cell, group: Sequence[str]) -> bool:
        """Whether the first value that fits each axis completes the cell. It nearly always does."""
        for axis in group:
            if axis not in part:
                tries = ({**part, axis: value} for value in self.axes[axis])
                if (longer := next(filter(self._fits, tries), None)) is None:
                    return False
                part = longer
        return True

    def _completes(self, part: Cell, group: Sequence[str]) -> bool:
        """Whether any values complete the cell. It backtracks, most constrained axis first."""
        self._checks += sum(len(self.axes[axis]) for axis in group if axis not in part)
        if self._checks > limits.CONSTRAINT_CHECKS:
            raise TooHardError
        choices = [
            [more for value in self.axes[axis] if self._fits(more := {**part, axis: value})]
            for axis in group
            if axis not in part
        ]
        return not choices or any(self._completes(more, group) for more in min(choices, key=len))


def _connected(links: Iterable[Iterable[str]], axes: Values) -> list[list[str]]:
    """Groups of axes that constrain each other. Each can be solved by itself."""
    groups: list[set[str]] = []
    for link in map(set, links):
        joined = link.union(*(group for group in groups if group & link))
        groups = [group for group in groups if not group & link] + [joined]
    return [[axis for axis in axes if axis in group] for group in groups]


def pair_count(axes: Values) -> int:
    return sum(len(a) * len(b) for a, b in itertools.combinations(axes.values(), 2))


def sample(space: AllowedCells) -> list[Cell]:
    """Cells that cover every allowed pair of values, in the order of the full product.

    It needs two axes or more.
    """
    if not space.allows({}):
        return []
    names = list(space.axes)
    missing = dict.fromkeys(pair for pair in _all_pairs(space.axes) if space.allows(dict(pair)))
    cells = []
    rows = AllPairs(
        [list(labels) for labels in space.axes.values()],
        filter_func=lambda row: space.allows(dict(zip(names, row, strict=False))),
    )
    suggested = (dict(zip(names, row, strict=True)) for row in rows)
    while missing:
        # The library stops at its first row that adds nothing, often with pairs left. Greedy
        # cells alone would be up to 2.6 times as many.
        cell = next(suggested, None) or _best_cell(space, missing)
        cells.append(cell)
        for pair in itertools.combinations(cell.items(), 2):
            missing.pop(pair, None)
    position = {axis: {v: i for i, v in enumerate(labels)} for axis, labels in space.axes.items()}
    return sorted(cells, key=lambda cell: [position[axis][cell[axis]] for axis in names])


def _all_pairs(axes: Values) -> Iterator[Pair]:
    settings = [[(axis, value) for value in labels] for axis, labels in axes.items()]
    for first, second in itertools.combinations(settings, 2):
        yield from itertools.product(first, second)


def _best_cell(space: AllowedCells, missing: Mapping[Pair, None]) -> Cell:
    """The first missing pair, completed with the values that cover most of the others."""
    cell = dict(next(iter(missing)))

    def gain(setting: tuple[str, str]) -> int:
        return sum((setting, own) in missing or (own, setting) in missing for own in cell.items())

    for axis, labels in space.axes.items():
        if axis not in cell:
            ranked = sorted(((axis, value) for value in labels), key=gain, reverse=True)
            cell[axis] = next(v for _, v in ranked if space.allows({**cell, axis: v}))
    return {axis: cell[axis] for axis in space.axes}
