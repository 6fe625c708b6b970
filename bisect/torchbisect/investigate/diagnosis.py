"""Gives each finding its workarounds, and one with no good build a place too."""

from collections.abc import Sequence
from dataclasses import replace
from typing import get_args, get_type_hints

from torchbisect.investigate import messages
from torchbisect.investigate.change import Found
from torchbisect.investigate.explain.case import Case, Cells
from torchbisect.investigate.explain.loop import diagnose
from torchbisect.investigate.lab import Lab
from torchbisect.model.plans import Job, Plan
from torchbisect.model.records import LOCATED, Finding, Stop, Workaround, cell_text
from torchbisect.search import rules

MOST_DIAGNOSED = 3  # findings. The rest get only the workarounds that need no search.
_KINDS = get_args(get_type_hints(Workaround)["kind"])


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
    deep = [one for one, _ in zip(asked, range(MOST_DIAGNOSED), strict=False)]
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
    # Another torch is no way out if it only brought another package or variant along.
    if finding.cause in ("package", "variant") and not lab.options.package:
        change = replace(change, before=change.after)
        is_deep = False
    depth = lab.options.depth if is_deep else "release"
    case = diagnose(Case(change, cells), lab, depth)
    runs = lab.log.of_cell(finding.workaround) if finding.workaround else []
    if any(r.outcome.status == "fail" and r.probe.build.label == change.after.label for r in runs):
        finding = replace(finding, workaround=None)  # it passed only at first
    return _with_diagnosis(finding, case, is_whole=depth in (None, "line"))


def _with_diagnosis(finding: Finding, case: Case, *, is_whole: bool) -> Finding:
    diagnosis, stops = case.answer.diagnosis, list(case.stops.values())
    cheapest_first = sorted(
        diagnosis.workarounds,
        key=lambda w: (w.slowdown is not None, _KINDS.index(w.kind), -len(w.cells)),
    )
    finding = replace(
        finding,
        diagnosis=replace(diagnosis, workarounds=tuple(cheapest_first)),
        fixed_in=diagnosis.fixed_in or finding.fixed_in,
        still_in=None if diagnosis.fixed_in else diagnosis.still_in or finding.still_in,
    )
    notes = [*finding.notes, *case.notes]
    notes += (messages.workarounds_cut_short(stop) for stop in stops if stop.code != "budget")
    finding = replace(finding, notes=tuple(dict.fromkeys(notes)))
    if finding.kind != "always_failing":  # its stop is that of the search for its cause
        return finding
    if any(stop.code == "budget" for stop in stops):
        return replace(finding, stop=messages.CUT_SHORT_BY_BUDGET)
    where = finding.stop if finding.before != finding.after else Stop("answered")
    is_unmoved = is_whole and not stops and not finding.is_explained
    return replace(finding, stop=messages.nothing_moves_it(where) if is_unmoved else where)
