"""The cells that the two sides of `bisect diverge` stand for."""

from collections.abc import Callable
from dataclasses import replace

from torchbisect.model.errors import UsageError
from torchbisect.model.options import Selection
from torchbisect.model.plans import Plan
from torchbisect.model.records import Cell, cell_text
from torchbisect.model.sides import Side


def side_plans(
    plan: Callable[[Selection], Plan], selection: Selection, sides: tuple[Side, Side]
) -> list[Plan]:
    """A plan for each side, whose jobs go in pairs; or one plan, if the sides name no cell.

    An axis that neither a side nor `--set` names has its first value.
    """
    if not any(side.cell for side in sides):
        return [plan(selection)]
    chosen = {text.partition("=")[0].strip() for text in selection.sets}
    chosen.update(["case"] if selection.cases else [])
    named = {axis for side in sides for axis in side.cell}
    if both := sorted(chosen & named):
        raise UsageError(f"both a side and --set give {both[0]}. Keep one.")
    plans = []
    for side in sides:
        own = replace(selection, sets=(*selection.sets, *_sets(side.cell)))
        axes = plan(own).repro.axes
        first = {axis: axes[axis][0] for axis in axes if axis not in chosen | side.cell.keys()}
        plans.append(plan(replace(own, sets=(*own.sets, *_sets(first)), sample="all")))
    # `exclude` and the mesh may leave out other cells on each side.
    good, bad = ({_shared(job.cell, chosen): job for job in each.jobs} for each in plans)
    if not (shared := [key for key in good if key in bad]):
        raise UsageError("the two sides have no cell of --set in common that can run.")
    if all(good[key].cell == bad[key].cell for key in shared):
        if sides[0]._replace(cell={}) == sides[1]._replace(cell={}):
            same = cell_text(good[shared[0]].cell)
            raise UsageError(f"both sides are {same}. With no sides, one run checks itself.")
        return plans[:1]
    pairs = zip(plans, (good, bad), strict=True)
    return [replace(each, jobs=tuple(jobs[key] for key in shared)) for each, jobs in pairs]


def _sets(cell: Cell) -> list[str]:
    return [f"{axis}={value}" for axis, value in cell.items()]


def _shared(cell: Cell, axes: set[str]) -> frozenset[tuple[str, str]]:
    return frozenset((axis, value) for axis, value in cell.items() if axis in axes)
