"""Runs every cell on every build, in the order that costs least."""

from collections.abc import Iterator, Sequence

from torchbisect.errors import OutOfBudgetError
from torchbisect.plans import Probe
from torchbisect.schedule.sheet import Sheet, Spot


def fill(sheets: Sequence[Sheet]) -> Iterator[None]:
    """Yields whenever outcomes have arrived. Spots that the budget did not reach stay empty."""
    lab = sheets[0].context.lab
    waiting: dict[Probe, tuple[Sheet, Spot]] = {}
    for sheet, spot in _ordered(sheets):
        probe = Probe(sheet.plan.jobs[spot[1]], sheet.builds[spot[0]])
        try:
            lab.submit(probe)
        except OutOfBudgetError:
            continue  # later ones may be stored
        waiting[probe] = (sheet, spot)
    while waiting:
        try:
            arrived = lab.wait()
        except OutOfBudgetError:
            break
        if not arrived:
            break
        for probe, outcome in arrived:
            if probe in waiting:
                sheet, spot = waiting.pop(probe)
                sheet.outcomes[spot] = outcome
        yield
    for probe in waiting:
        lab.cancel(probe)


def _ordered(sheets: Sequence[Sheet]) -> Iterator[tuple[Sheet, Spot]]:
    """One environment after another, the installed ones first."""
    lab, hurried = sheets[0].context.lab, sheets[0].context.settings.budget is not None
    columns = []
    for sheet in sheets:
        for column, build in enumerate(sheet.builds):
            spots = [(column, row) for row in range(len(sheet.plan.jobs))]
            # Under a budget the longest untested go first, or each new nightly would starve them.
            tested = {spot: _last_tested(sheet, spot) if hurried else 0.0 for spot in spots}
            # Asking what is installed may reach a cluster, which a stored run has no need of.
            stored = lab.stored(Probe(sheet.plan.jobs[0], build)) is not None
            at_hand = stored or lab.is_installed(sheet.plan.repro, build)
            key = (not at_hand, column, min(tested.values()))
            columns.append((key, sheet, sorted(spots, key=tested.__getitem__)))
    for _, sheet, spots in sorted(columns, key=lambda each: each[0]):
        yield from ((sheet, spot) for spot in spots)


def _last_tested(sheet: Sheet, spot: Spot) -> float:
    return next((result.outcome.finished for result in sheet.past(spot, 1)), 0.0)
