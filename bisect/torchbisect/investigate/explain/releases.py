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
from torchbisect.investigate.explain.workarounds import Proof, in_job
from torchbisect.investigate.lab import Trial
from torchbisect.investigate.locate import failures
from torchbisect.investigate.question import Question
from torchbisect.investigate.table import Table
from torchbisect.investigate.targets import FailureTarget
from torchbisect.model.builds import Build, Window
from torchbisect.model.errors import InfraError, UsageError
from torchbisect.model.records import Culprit, Workaround

LINES_SECONDS = 100  # with less left, a search among lines is not begun


def offer_good_side(case: Case, lab: CaseLab) -> Iterator[Result]:
    """The published build before a regression, or after a fix."""
    good, package = case.change.before, lab.options.package
    is_published = good.build.kind in ("release", "nightly") and not good.build.package_commit
    if not is_published or good.build.is_of_project or not (package or _may_be_torch(case)):
        return
    text = f"{package}=={good.label}" if package else f"torch=={good.build.spec}"
    # The search has run its own cell there, as often as a flaky failure needs.
    is_proven = any(
        o.launcher == "cold" and o.status != "error" for o in lab.outcomes(Trial(good.build))
    )
    workaround = Workaround("release", text, (lab.job.cell,) if is_proven else ())
    if is_proven:
        yield Mends(workaround)
    yield from Proof(case, lab, workaround).in_each_cell(lambda job: in_job(job, Trial(good.build)))


def _may_be_torch(case: Case) -> bool:
    """Another torch is no way out if it only brought another package or variant along."""
    return case.attribution.cause in ("torch", "unknown")


def find_fix(case: Case, lab: CaseLab) -> Iterator[Result]:
    """The newest release, or else nightly. If that passes, the first that does, and its lines."""
    bad = last_bad = case.change.far_end
    if not lab.searches_torch or bad.kind == "commit" or not _may_be_torch(case):
        return
    for later in _later_builds(lab, bad):
        newest = Trial(later[-1])
        lab.say(messages.trying_newest(later[-1]))
        seen = lab.behaves_like(newest, cold=True)
        if seen == "before" and not lab.is_steadily_good(newest):
            seen = lab.behaves_like(newest)
        if seen == "after":
            last_bad = later[-1]
            yield StillIn(last_bad.label)
            continue
        if seen is None:  # one before it may still pass
            yield Note(messages.newest_told_nothing(later[-1], lab.outcomes(newest)))
        yield from _first_that_passes(case, lab, [last_bad, *later], is_mended=bool(seen))
        return
    if last_bad is not bad:
        yield RuledOut(messages.later_builds(last_bad))


def _first_that_passes(
    case: Case, lab: CaseLab, builds: list[Build], *, is_mended: bool
) -> Iterator[Result]:
    """`is_mended` says that the last of the builds passes."""
    newest = _proof(case, lab, builds[-1])
    if is_mended:
        yield from newest.in_each_cell(lambda job: in_job(job, Trial(builds[-1])))
    # Beside a regression's own answer, that is not worth several more installs.
    if case.has_good_side and not lab.is_asked:
        if newest.is_whole:
            yield Note(messages.fixed_by(builds[-1]))
        return
    if not (fix := _first_fix(case, lab, builds)):
        return
    first = _proof(case, lab, fix.after.build)
    yield from first.in_each_cell(lambda job: in_job(job, Trial(fix.after.build)))
    if first.is_whole:  # the fix of one cell need not be that of the others
        yield Mends(first.workaround, instead_of=newest.workaround.text)
        yield FixedIn(fix.after.label)
        if not case.has_good_side:  # a regression has a diff of its own
            yield from _backport(case, lab, fix)


def _later_builds(lab: CaseLab, bad: Build) -> Iterator[list[Build]]:
    """The releases after it, and then the nightlies after those."""
    last = bad
    for listed in (lab.catalog.releases, lab.catalog.nightlies):
        later = []
        with suppress(InfraError, UsageError):  # there may be no such index, or an empty one
            later = [b for b in listed() if age(b) > age(last) and not b.unavailable]
        if later:
            last = later[-1]
            yield later


def _proof(case: Case, lab: CaseLab, build: Build) -> Proof:
    return Proof(case, lab, Workaround("release", f"torch=={build.spec}"))


def _first_fix(case: Case, lab: CaseLab, builds: list[Build]) -> Change | None:
    if not (case.cells.plan and lab.symptom.signatures):  # a metric's step back is not searched
        return None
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
        bad = case.after
        if bad.label != fix.before.label and _mends(lab, bad, culprit):
            yield FixedIn(fix.after.label, replace(culprit, applies_to=bad.label))


def _mends(lab: CaseLab, build: Build, culprit: Culprit) -> bool:
    patch = UserPatch(culprit.diff or "", culprit.files)
    return lab.behaves_like(Trial(build, (Patched(patch),)), cold=True) == "before"
