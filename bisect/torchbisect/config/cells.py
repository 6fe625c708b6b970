"""Which cells of a repro run, and which are left out."""

import itertools
import math
from dataclasses import dataclass

from torchbisect.config import limits, pairwise
from torchbisect.config.axes import Exclusions, Mesh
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
            size = min(size, pairwise.pair_count(self.axes))
        return size + len(self.included)

    def check_size(self, room: int) -> None:
        place, name = self.entry.place.at("axes"), self.entry.name
        if self.sampled and (pairs := pairwise.pair_count(self.axes)) > limits.PAIRS:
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
            cells = pairwise.sample(pairwise.AllowedCells(self.axes, exclusions, self.mesh))
        except pairwise.TooHardError:
            raise self.entry.place.at("exclude").error(
                "these constraints are too entangled to sample. Simplify them, or split the repro."
            ) from None
        seen = {setting for cell in cells for setting in cell.items()}
        absent = ({a: v} for a, labels in self.axes.items() for v in labels if (a, v) not in seen)
        reason = "no mesh within the constraints has this value"
        return cells, [(part, reason) for part in absent if not exclusions.match(part)]
