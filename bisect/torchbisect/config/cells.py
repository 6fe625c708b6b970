"""Which cells of a repro run: the product of its axes, or a pairwise sample of that."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from allpairspy import AllPairs

from torchbisect.config import limits
from torchbisect.config.axes import CASE, DEGREES, Exclusions, Mesh
from torchbisect.config.entries import ReproEntry
from torchbisect.config.selecting import Sets, values_of
from torchbisect.model.options import Selection
from torchbisect.model.records import Cell


@dataclass(frozen=True)
class Matrix:
    """A repro's axes under the flags, not yet expanded."""

    entry: ReproEntry
    axes: dict[str, tuple[str, ...]]
    included: list[Cell]
    mesh: Mesh
    sampled: bool

    @classmethod
    def of(cls, entry: ReproEntry, selection: Selection, sets: Sets) -> "Matrix":
        section = entry.section
        axes = values_of(entry, sets)
        first = {axis: next(iter(labels)) for axis, labels in entry.axes.items()}
        whole = ({**first, **cell} for cell in section.include)
        chosen = {axis: set(labels) for axis, labels in sets.items() if axis in axes}
        included = [cell for cell in whole if all(cell[a] in chosen[a] for a in chosen)]
        of_case = {name: case.ranks for name, case in section.cases.items() if case.ranks}
        mesh = Mesh(selection.ranks, section.ranks, of_case, section.max_ranks)
        # With two axes that vary, the pairs are the product.
        varied = sum(len(labels) > 1 for labels in axes.values())
        sampled = (selection.sample or section.sample) == "pairwise" and varied > 2
        return cls(entry, axes, included, mesh, sampled and all(axes.values()))

    def most_cells(self) -> int:
        size = math.prod(map(len, self.axes.values()))
        if self.sampled:
            size = min(size, pair_count(self.axes))
        return size + len(self.included)

    def check_size(self, room: int) -> None:
        place, name = self.entry.place.at("axes"), self.entry.name
        if self.sampled and (pairs := pair_count(self.axes)) > limits.PAIRS:
            raise place.error(
                f"{name} has {pairs:,} pairs of values, and the limit for `pairwise` is "
                f"{limits.PAIRS:,}. Use fewer values."
            )
        size = self.most_cells()
        if size > room:
            used = limits.CELLS - room
            others = f", {used:,} of them used already" if used else ""
            raise place.error(
                f"{name} has {size:,} cells, and the limit is {limits.CELLS:,}{others}. "
                "Use --sample pairwise, or fewer values."
            )
        if size * max(len(each.texts()) for each in self.entry.templates.values()) > limits.WORDS:
            raise place.error(
                f"the commands of {name}'s {size:,} cells pass the limit of {limits.WORDS:,} "
                "words. Move the arguments into a script."
            )

    def expand(self) -> tuple[list[Cell], list[tuple[Cell, str]]]:
        exclusions = Exclusions(self.entry.section.exclude)
        if self.sampled:
            candidates, left_out = self._sample(exclusions)
        else:
            rows = itertools.product(*self.axes.values())
            product = (dict(zip(self.axes, row, strict=True)) for row in rows)
            candidates, left_out = [cell for cell in product if not exclusions.match(cell)], []
        cells = []
        for cell in {tuple(c.values()): c for c in (*candidates, *self.included)}.values():
            if problem := self.mesh.problem(cell):
                left_out.append((cell, problem))
            else:
                cells.append(cell)
        return cells, left_out

    def _sample(self, exclusions: Exclusions) -> tuple[list[Cell], list[tuple[Cell, str]]]:
        """A pairwise sample of the cells, and what is left out with the reason.

        The product is never listed, so only values that no mesh can hold are reported as left out.
        """
        try:
            cells = pairwise_sample(AllowedCells(self.axes, exclusions, self.mesh))
        except TooHardError:
            raise self.entry.place.at("exclude").error(
                "these constraints are too entangled to sample. Simplify them, or split the repro."
            ) from None
        seen = {setting for cell in cells for setting in cell.items()}
        absent = ({a: v} for a, labels in self.axes.items() for v in labels if (a, v) not in seen)
        reason = "no mesh within the constraints has this value"
        return cells, [(part, reason) for part in absent if not exclusions.match(part)]


# A small set of cells that holds every pair of values which an allowed cell can hold.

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


def pairwise_sample(space: AllowedCells) -> list[Cell]:
    """Cells that cover every allowed pair of values, in the order of the full product.

    It needs two axes or more.
    """
    if not space.allows({}):
        return []
    names = list(space.axes)
    missing = dict.fromkeys(pair for pair in _all_pairs(space.axes) if space.allows(dict(pair)))
    cells, pinned = [], dict[str, str]()

    def fits(row: Sequence[str]) -> bool:
        part = dict(zip(names, row, strict=False))
        return part | pinned == pinned | part and space.allows(part | pinned)

    rows = AllPairs([list(labels) for labels in space.axes.values()], filter_func=fits)
    while missing:
        if row := next(rows, None):
            cells.append(dict(zip(names, row, strict=True)))
            for pair in itertools.combinations(cells[-1].items(), 2):
                missing.pop(pair, None)
        # The library stops at its first row that adds nothing, often with pairs left. From
        # then on, each row is made to hold one of those.
        if pinned or not row:
            pinned = dict(next(iter(missing), ()))
    position = {axis: {v: i for i, v in enumerate(labels)} for axis, labels in space.axes.items()}
    return sorted(cells, key=lambda cell: [position[axis][cell[axis]] for axis in names])


def _all_pairs(axes: Values) -> Iterator[Pair]:
    settings = [[(axis, value) for value in labels] for axis, labels in axes.items()]
    for first, second in itertools.combinations(settings, 2):
        yield from itertools.product(first, second)
