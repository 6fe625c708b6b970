"""Gives each finding its workarounds, and one with no good build a place too."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from typing import get_args

from torchbisect.investigate import messages
from torchbisect.investigate.change import Found
from torchbisect.investigate.explain.case import Attribution, Case, Cells
from torchbisect.investigate.explain.loop import diagnose
from torchbisect.investigate.lab import Lab
from torchbisect.model.plans import Job, Plan
from torchbisect.model.records import LOCATED, UNFINISHED, Finding, Stop, WorkaroundKind, cell_text
from torchbisect.search import rules

MOST_DIAGNOSED = 3  # findings. The rest get only the workarounds that need no search.


def cells_of(one: Found, plan: Plan) -> Cells:
    own, test = one.finding.cell, next(iter(one.finding.tests), None)
    failing: dict[str, Job] = {}
    for job in sorted(one.jobs, key=lambda job: (job.cell != own, job.test != test)):
        failing.setdefault(cell_text(job.cell), job)
    passing = [job for job, seen in one.others.items() if seen == "pass"]
    passing.sort(key=lambda job: rules.distance(own, job.cell))
    return Cells(tuple(failing.values()), tuple(passing), plan)


def diagnosed(lab: Lab, plan: Plan, found: Sequence[Found]) -> list[Finding]:
    """Their findings. Beside a change that was located, an old failure is not what was asked."""
    is_located = any(one.finding.kind in LOCATED for one in found)
    asked = (one for one in found if one.failure and _is_asked(one.finding, is_located))
    deep = list(islice(asked, MOST_DIAGNOSED))
    return [_diagnosed(lab, plan, one, any(one is each for each in deep)) for one in found]


def _is_asked(finding: Finding, is_any_located: bool) -> bool:
    if finding.kind == "always_failing":
        return not is_any_located and not finding.remedy  # else it may never reach its bug
    return finding.kind != "fix"


def _diagnosed(lab: Lab, plan: Plan, one: Found, is_deep: bool) -> Finding:
    finding, cells = one.finding, cells_of(one, plan)
    if not (one.failure and cells.failing):
        return finding
    change = replace(one.failure, symptom=one.failure.symptom.of(cells.failing[0]))
    if finding.metric:  # each cell's has a size of its own, and only this one's is known
        cells = cells._replace(failing=cells.failing[:1])
    depth = lab.options.depth if is_deep else "release"
    case = Case(change, cells, attribution=Attribution(finding.cause)).diagnosed(finding.diagnosis)
    case = diagnose(case, lab, depth)
    runs = lab.log.of_cell(finding.workaround) if finding.workaround else []
    if any(r.outcome.status == "fail" and r.build.label == change.after.label for r in runs):
        finding = replace(finding, workaround=None)  # it passed only at first
    finding = _with_diagnosis(finding, case)
    stop = next((stop for stop in case.stops.values() if stop.code in UNFINISHED), None)
    if finding.kind == "always_failing":  # else its stop is that of the search for its cause
        if stop and (stop.code == "budget" or lab.options.is_of_one_build):
            return replace(finding, stop=stop)
        where = Stop("answered") if lab.options.is_of_one_build else finding.stop
        is_unmoved = depth in (None, "line") and not stop and not finding.is_explained
        finding = replace(finding, stop=messages.nothing_moves_it(where) if is_unmoved else where)
    if stop and stop.code != "budget":  # which the investigation tells of
        return replace(finding, notes=(*finding.notes, messages.workarounds_cut_short(stop)))
    return finding


def _with_diagnosis(finding: Finding, case: Case) -> Finding:
    diagnosis, kinds = case.answer.diagnosis, get_args(WorkaroundKind)
    cheapest_first = sorted(
        diagnosis.workarounds,
        key=lambda w: (w.slowdown is not None, kinds.index(w.kind), -len(w.cells)),
    )
    return replace(
        finding,
        diagnosis=replace(diagnosis, workarounds=tuple(cheapest_first)),
        fixed_in=diagnosis.fixed_in,
        still_in=None if diagnosis.fixed_in else diagnosis.still_in,
        notes=tuple(dict.fromkeys([*finding.notes, *case.notes])),
    )
