"""`bisect diverge`."""

from collections.abc import Sequence
from dataclasses import replace

from torchbisect.cli import INFRASTRUCTURE
from torchbisect.cli.session import Session
from torchbisect.model.errors import UsageError
from torchbisect.model.records import Cell, Finding, Run, cell_text
from torchbisect.model.sides import parse_sides
from torchbisect.request import DivergeRequest


def diverge(request: DivergeRequest, argv: Sequence[str], resumed: Run | None = None) -> int:
    from torchbisect.investigate.diverge import Pair
    from torchbisect.investigate.diverge import diverge as compare_pair
    from torchbisect.investigate.lab import Lab, Setup
    from torchbisect.investigate.project_sides import ProjectSides

    if request.repro is None and not request.command:
        raise UsageError(
            "name a repro, a script or `-- COMMAND`, as in"
            " `bisect diverge train.py --good tp=1 --bad tp=2`."
        )
    sides = parse_sides(request.good, request.bad, request.torch)
    session = Session(request, argv, resumed)
    plans = session.plans[0], session.plans[-1]  # of the good side and the bad

    def compare() -> None:
        context = session.wiring.context(plans[1].repro)
        default, told = request.torch or session.config.torch[-1], tuple[str, ...]()
        if request.project_sides:
            made = ProjectSides(context, plans[1], sides)
            good_build, bad_build, told = made.good, made.bad, made.notes
        else:
            specs = (side.build or default for side in sides)
            good_build, bad_build = (
                context.runnable(context.catalog.expand([s])[-1]) for s in specs
            )
        if replace(good_build, label=bad_build.label) == bad_build and request.project_sides:
            good_build = bad_build
        if request.good and good_build == bad_build and plans[0] is plans[1]:
            raise UsageError("--good and --bad are the same. With neither, one run checks itself.")
        findings: list[Finding] = []
        for good_job, bad_job in zip(plans[0].jobs, plans[1].jobs, strict=True):
            pair = Pair(Setup(good_job, good_build), Setup(bad_job, bad_build))
            if not pair.is_one:
                builds = [
                    b.name if good_build != bad_build else "" for b in (good_build, bad_build)
                ]
                good = _name(builds[0], good_job.cell, bad_job.cell)
                pair = pair._replace(names=(good, _name(builds[1], bad_job.cell, good_job.cell)))
            findings.append(compare_pair(Lab(context), pair, request.steps))
            session.run = replace(session.run, findings=session.completed(findings))
        notes = (*session.origin_notes(), *told)
        session.run = replace(session.run, notes=notes, state="finished", exit_code=_code(findings))

    return session.conduct(compare)


def _name(build: str, cell: Cell, other: Cell) -> str:
    """What tells this side from the other."""
    own = cell_text({axis: value for axis, value in cell.items() if other.get(axis) != value})
    return f"{build} {own}".strip() or cell_text(cell) or "the default cell"


def _code(findings: Sequence[Finding]) -> int:
    kinds = {finding.kind for finding in findings}
    if "changed" in kinds:
        return 0
    return INFRASTRUCTURE if "inconclusive" in kinds else 1
