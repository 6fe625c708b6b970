"""The levels that offer another build: the good side, or the first later one that passes."""

import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from torchbisect.builds.patching import UserPatch
from torchbisect.failures.changes import age
from torchbisect.investigate import messages
from torchbisect.investigate.change import Change
from torchbisect.investigate.edits import Patched
from torchbisect.investigate.explain import lines
from torchbisect.investigate.explain.case import Case
from torchbisect.investigate.explain.case_lab import CaseLab
from torchbisect.investigate.explain.results import (
    FixedIn,
    Mends,
    Note,
    Proven,
    Result,
    RuledOut,
    StillIn,
)
from torchbisect.investigate.explain.workarounds import in_job, where_it_holds
from torchbisect.investigate.lab import Trial
from torchbisect.investigate.locate import failures
from torchbisect.investigate.question import Question
from torchbisect.investigate.table import Table
from torchbisect.investigate.targets import FailureTarget
from torchbisect.model.builds import Build, Window
from torchbisect.model.errors import InfraError
from torchbisect.model.records import Culprit, Workaround

LINES_SECONDS = 100  # with less left, a search among lines is not begun


def offer_good_side(case: Case, lab: CaseLab) -> Iterator[Result]:
    """The search has run its own cell there, cold."""
    good = case.change.before
    if _is_published(good.build) and not good.build.package_commit:
        package = lab.options.package
        text = f"{package}=={good.label}" if package else f"torch=={good.build.spec}"
        workaround = Workaround("release", text, (lab.job.cell,))
        yield Mends(workaround)
        yield from where_it_holds(case, lab, workaround, lambda job: in_job(job, Trial(good.build)))


def find_fix(case: Case, lab: CaseLab) -> Iterator[Result]:
    """The newest release, or else nightly. If that passes, the first that does, and its lines."""
    bad, newest = case.change.after.build, None
    if lab.options.package or bad.kind == "commit":
        return
    for later in _later_builds(lab, bad):
        lab.say(messages.trying_newest(later[-1]))
        seen = lab.behaves_like(Trial(later[-1]), cold=True)
        if seen == "after":
            newest = later[-1]
            yield StillIn(newest.label)
            continue
        if seen:
            yield from _offer(case, lab, later[-1])
        # If it fails in another way, one before it may still pass.
        if fix := _first_fix(case, lab, [newest or bad, *later]):
            yield FixedIn(fix.after.label)
            yield from _offer(case, lab, fix.after.build)
            yield from _backport(case, lab, fix)
        if seen or fix:
            return
        yield Note(messages.newest_told_nothing(later[-1], lab.outcomes(Trial(later[-1]))))
    if newest:
        yield RuledOut(messages.later_builds(newest))


def _later_builds(lab: CaseLab, bad: Build) -> Iterator[list[Build]]:
    """The releases after it, and then the nightlies after those."""
    last = bad
    for listed in (lab.catalog.releases, lab.catalog.nightlies):
        later = []
        with suppress(InfraError):  # there may be no nightly index
            later = [b for b in listed() if age(b) > age(last) and not b.unavailable]
        if later:
            last = later[-1]
            yield later


def _offer(case: Case, lab: CaseLab, build: Build) -> Iterator[Result]:
    workaround = Workaround("release", f"torch=={build.spec}")
    return where_it_holds(case, lab, workaround, lambda job: in_job(job, Trial(build)))


def _first_fix(case: Case, lab: CaseLab, builds: list[Build]) -> Change | None:
    assert case.cells.plan
    window = Window(tuple(builds), "nightly" if builds[-1].kind == "nightly" else "release")
    target = FailureTarget(tuple(lab.symptom.signatures))
    question = Question(case.cells.plan, [lab.job], window, "fix", target, bad_end_given=False)
    found = failures.from_bad_end(question, Table(lab, window))
    fix = next((one.change for one in found if one.finding.kind == "fix"), None)
    if fix is None:
        lab.require_room(lab.job)  # a search that a budget ends does not raise
    return fix


def _backport(case: Case, lab: CaseLab, fix: Change) -> Iterator[Result]:
    """The lines of the fix, and whether they mend the failing build too."""
    if lab.log.turn_ends - time.monotonic() < LINES_SECONDS:
        return
    of_fix = Case(fix, case.cells)
    results = lines.between_ends(of_fix, CaseLab(lab, of_fix, is_asked=lab.is_asked))
    culprit = next((each.culprit for each in results if isinstance(each, Proven)), None)
    # Unless it could be added to the older build, the diff only undoes the fix.
    if culprit and culprit.diff and culprit.applies_to == fix.before.label:
        yield FixedIn(fix.after.label, culprit)
        bad = case.change.after.build
        if bad.label != fix.before.label and _mends(lab, bad, culprit):
            yield FixedIn(fix.after.label, replace(culprit, applies_to=bad.label))


def _mends(lab: CaseLab, build: Build, culprit: Culprit) -> bool:
    patch = UserPatch(culprit.diff or "", culprit.files)
    return lab.behaves_like(Trial(build, (Patched(patch),)), cold=True) == "before"


def _is_published(build: Build) -> bool:
    return build.kind in ("release", "nightly")
