"""The one loop that explains a change. It alone owns the order of levels, the depth and restarts.

A level is a generator. It runs trials in the lab, and yields typed results, which the loop adds to
the case as they come. So what a level has yielded stands if a budget or an error cuts it short.
"""

import math
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import NamedTuple, get_args

from torchbisect.investigate import messages
from torchbisect.investigate.change import Change
from torchbisect.investigate.explain import (
    cells,
    compiler,
    dependencies,
    files,
    history,
    lines,
    nightly,
    overlays,
    packages,
    releases,
    restart,
    revisions,
    settings,
    source_builds,
    variant,
)
from torchbisect.investigate.explain.case import Case
from torchbisect.investigate.explain.case_lab import CUTTING_SHORT, CaseLab
from torchbisect.investigate.explain.results import Result, SearchAgain
from torchbisect.investigate.lab import Lab, OutOfTurnError, Trial
from torchbisect.investigate.run_log import timed_out
from torchbisect.model.options import Level
from torchbisect.model.plans import Job

Depth = Level | None  # what `--depth` says; None is as deep as it can go by itself


class Share(NamedTuple):
    """Of the time that is left, which a level may take unless it is asked for."""

    size: float
    sought: str  # as the note names it, if that was too little


@dataclass(frozen=True)
class Stage:
    """One level's place in the loop."""

    finds: Level  # a later level that finds the same replaces this one's stop
    level: Callable[[Case, CaseLab], Iterable[Result]]
    when: Callable[[Case, Depth], bool] = lambda case, depth: True
    needs: Level | None = None  # the least depth that allows it; by default what it finds
    asked_by: tuple[Depth, ...] = ()  # the depths at which it spares no effort: `lab.is_asked`
    share: Share | None = None


def _has_history(case: Case, depth: Depth) -> bool:
    return case.history is not None


def _has_suspects(case: Case, depth: Depth) -> bool:
    # A search that began among commits goes on among them at any depth.
    return bool(case.suspects) and (_allows(depth, "commit") or case.change.level == "commit")


def _lines_may_tell(case: Case, depth: Depth) -> bool:
    """Unasked, they are not searched once overlays have shown that the binaries matter."""
    return case.suspects is not None and (depth == "line" or case.suspects.may_be_python)


def _files_may_tell(case: Case, depth: Depth) -> bool:
    if case.history is None:
        return depth != "line"
    return depth == "file" and bool(case.answer.python_step) and not case.answer.has_lines


def _commit_lacks_lines(case: Case, depth: Depth) -> bool:
    return depth == "line" and bool(case.answer.culprit) and not case.answer.has_lines


def _only_lines_are_left(case: Case, depth: Depth) -> bool:
    is_native = "file" in case.stops and case.stops["file"].code == "needs_build"
    return case.history is None and not case.answer.culprit and not is_native


def _has_culprit(case: Case, depth: Depth) -> bool:
    return bool(case.answer.culprit or case.answer.witness)


def _has_own_files(case: Case, depth: Depth) -> bool:
    return case.answer.python_step is not None


def _is_before_later_commits(case: Case, depth: Depth) -> bool:
    change = case.change
    commits = set(map(revisions.commit_of, (change.after.build, change.far_end)))
    return change.first is not None and len(commits) > 1


def _is_in_a_package(case: Case, depth: Depth) -> bool:
    return case.attribution.cause == "package" and None not in chain(*case.change.packages.values())


def _has_good_side(case: Case, depth: Depth) -> bool:
    return case.has_good_side


def _has_no_good_side(case: Case, depth: Depth) -> bool:
    return not case.has_good_side


_FROM_COMMIT: tuple[Depth, ...] = (None, "commit", "file", "line")
_LINES: tuple[Depth, ...] = ("file", "line")  # `--depth file` falls back on lines

OF_TORCH = (
    Stage("release", variant.find_variant),
    Stage("release", history.compare_wheels),
    Stage("nightly", nightly.find_nightlies),
    Stage("release", variant.find_variant),  # the nightlies may differ in theirs
    Stage("release", history.compare_wheels),
    Stage("commit", history.list_commits, needs="release", asked_by=_FROM_COMMIT),
    Stage("release", dependencies.find_package),
    Stage("commit", overlays.find_commit, _has_history, asked_by=("commit", "file")),
    Stage("commit", lines.among_commits, _lines_may_tell, needs="file", asked_by=_LINES),
    Stage("commit", source_builds.find_commit, _has_suspects),
    Stage("file", files.find_files, _files_may_tell, asked_by=("file",)),
    Stage("line", lines.of_commit, _commit_lacks_lines, asked_by=_LINES),
    Stage("line", lines.between_ends, _only_lines_are_left, needs="file", asked_by=_LINES),
)
OF_A_PACKAGE = (
    Stage("commit", history.list_package_commits, needs="release"),
    Stage("commit", source_builds.find_commit, _has_suspects, needs="release"),
)
OF_REVISIONS = (
    Stage("commit", revisions.list_commits, needs="release"),
    Stage("commit", revisions.find_commit, _has_suspects, needs="release"),
    Stage("commit", revisions.find_part, _has_culprit, needs="release"),
    Stage("file", revisions.find_hunks, _has_own_files, asked_by=_LINES),
)
OF_LOCKS = (
    Stage("release", revisions.follow_to_far_end, _is_before_later_commits),
    Stage("release", packages.find_package),
    Stage("line", packages.find_lines, _is_in_a_package, needs="file", asked_by=_LINES),
)


def _of_failure(
    level: Callable[[Case, CaseLab], Iterable[Result]],
    share: Share,
    when: Callable[[Case, Depth], bool] = lambda case, depth: True,
    needs: Level = "line",
) -> Stage:
    return Stage("line", level, when, needs, asked_by=("line",), share=share)


# On a build that has the failure. Workarounds that need no search belong to an answer of any depth.
OF_A_FAILURE = (
    _of_failure(releases.offer_good_side, Share(0.3, "a release"), _has_good_side, "release"),
    _of_failure(cells.find_least, Share(0.3, "the least cell"), _has_no_good_side),
    _of_failure(cells.offer_other_cells, Share(0.3, "cells that pass"), needs="release"),
    _of_failure(compiler.find_stage, Share(0.4, "the stage"), _has_no_good_side),
    _of_failure(compiler.find_steps, Share(0.6, "steps"), _has_no_good_side),
    _of_failure(settings.find_setting, Share(0.6, "settings")),
    _of_failure(releases.find_fix, Share(1.0, "later releases")),
)
# For those levels together: seconds, or else the time of so many runs, or of so many hangs
FAILURE_SECONDS, FAILURE_RUNS, FAILURE_HANGS = 240, 40, 12
SHARE_OF_A_REGRESSION = 0.5  # which has its cause already


def explain(case: Case, lab: Lab, prepare: Callable[[Change], None] | None = None) -> Case:
    """The case once it is as deep as the options and the evidence allow, with why it stopped."""
    depth = lab.options.depth
    if prepare and _allows(depth, "nightly"):
        prepare(case.change)
    stages = _stages_for(case.change, lab)
    case = _through(stages, case, lab, depth)
    if not case.is_closed and "commit" not in case.stops and stages is not OF_LOCKS:
        case = case.stopped("commit", messages.at_depth(depth))
    return case


def _stages_for(change: Change, lab: Lab) -> Sequence[Stage]:
    """By what differs between the sides."""
    before, after = change.ends.values()
    if lab.options.package:
        return OF_A_PACKAGE
    if not after.is_of_project:
        return OF_TORCH
    return OF_LOCKS if revisions.commit_of(before) == revisions.commit_of(after) else OF_REVISIONS


def diagnose(case: Case, lab: Lab, depth: Depth) -> Case:
    """The case with what moves its failure, which `after` has."""
    job = case.change.job
    outcomes = [run.outcome for run in lab.log.of_cell(job.cell)]
    costs = (o.seconds * (FAILURE_HANGS if timed_out(o) else FAILURE_RUNS) for o in outcomes)
    seconds = max(FAILURE_SECONDS, min(costs, default=0))
    if case.has_good_side:
        seconds *= SHARE_OF_A_REGRESSION
    return _through(OF_A_FAILURE, case, lab, depth, time.monotonic() + seconds)


def _through(
    stages: Sequence[Stage], case: Case, lab: Lab, depth: Depth, deadline: float = math.inf
) -> Case:
    todo = list(stages)
    while todo and not case.is_closed:
        stage = todo.pop(0)
        if not _allows(depth, stage.needs or stage.finds) or not stage.when(case, depth):
            continue
        case_lab = CaseLab(lab, case, is_asked=depth in stage.asked_by)
        share = None if case_lab.is_asked else stage.share
        try:
            with lab.within(share.size * (deadline - time.monotonic())) if share else nullcontext():
                for result in stage.level(case, case_lab):
                    case = result.onto(case)
                    if result.stop:
                        case = case.stopped(stage.finds, result.stop)
                    if isinstance(result, SearchAgain):
                        todo = [Stage("release", partial(restart.move_on, result)), *stages]
        except OutOfTurnError:
            assert share
            case = case.noting(messages.turn_is_over(share.sought))
        except CUTTING_SHORT as error:
            case = case.stopped(stage.finds, case_lab.stop_for(error))
    return case


def _allows(depth: Depth, level: Level) -> bool:
    levels = get_args(Level)
    return depth is None or levels.index(level) <= levels.index(depth)


def unexplained_subjects(case: Case, lab: Lab, jobs: Sequence[Job]) -> list[Job]:
    """The other cells or tests that still show the change once the culprit is undone."""
    change, witness, found = case.change, case.answer.witness, []
    others = (job for job in jobs if (job.cell, job.test) != (change.job.cell, change.job.test))
    with suppress(*CUTTING_SHORT):  # the culprit stands for its own
        for job in others:
            theirs = replace(case, change=replace(change, symptom=change.symptom.of(job)))
            if witness and CaseLab(lab, theirs).behaves_like(Trial(witness, as_is=True)) == "after":
                found.append(job)
    return found
