"""Where a cut script must fail, and where it must pass."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import cast

from torchbisect.builds.patching import RefusedError, UserPatch
from torchbisect.compiler.candidates import UNCACHED
from torchbisect.investigate import messages
from torchbisect.investigate.explain.compiler_trials import Compiling
from torchbisect.investigate.lab import Lab, Setup, Trial
from torchbisect.model.builds import Build
from torchbisect.model.errors import InfraError, UsageError
from torchbisect.model.plans import Job, Plan
from torchbisect.model.records import Finding, Signature
from torchbisect.search import rules
from torchbisect_workers.inside.compiler.protocol import CompilerStage, Intervention


@dataclass(frozen=True)
class Problem:
    """A finding, or a failure of a matrix, with what it takes to run it again."""

    plan: Plan
    bad: Setup
    good: Setup | None
    finding: Finding | None
    signature: Signature | None  # None: only numbers differ
    test: str = ""


@dataclass(frozen=True, eq=False)
class Side:
    name: str  # as it follows "passes"
    trial: Trial
    fails: bool = False
    cell: Job | None = None  # if it is another cell than the bad side's
    is_eager: bool = False


def bad_side(problem: Problem) -> Side:
    build = problem.bad.build
    return Side(messages.on_build(build, problem.finding), Trial(build), fails=True)


def eager_side(problem: Problem) -> Side:
    trial = Trial(problem.bad.build, (Compiling(Intervention("eager")),))
    return Side(messages.WITHOUT_COMPILER, trial, is_eager=True)


def good_sides(lab: Lab, problem: Problem) -> Iterator[Side]:
    """The best first. Another cell is the last, since the script must then hold both."""
    (job, build), good, finding = problem.bad, problem.good, problem.finding
    if good and good.job.cell == job.cell and good.build != build:
        yield Side(messages.on_build(good.build, finding), Trial(good.build))
    workarounds = finding.diagnosis.workarounds if finding else ()
    for text in (each.text for each in workarounds if each.kind == "setting"):
        yield Side(f"with {text}", Trial(build, (Compiling(Intervention(pasted=text)),)))
    for text in (each.text for each in workarounds if each.kind == "release"):
        if (other := _release(lab, text)) and not (good and good.build.label == other.label):
            yield Side(messages.on_build(other, None), Trial(other))
    compiler = finding and finding.diagnosis.compiler
    if compiler and compiler.stage != "eager":
        yield eager_side(problem)
    if cell := _passing_cell(problem):
        moved = rules.moved(job.cell, cell.job.cell)
        yield Side(
            messages.in_other_cell(moved, cell.build, build), Trial(cell.build), cell=cell.job
        )


def _release(lab: Lab, requirement: str) -> Build | None:
    name, _, spec = requirement.partition("==")
    with suppress(InfraError, UsageError):  # the index may have dropped it
        return lab.context.runnable(lab.catalog.resolve(spec)) if name == "torch" else None
    return None


def _passing_cell(problem: Problem) -> Setup | None:
    (job, build), good, finding = problem.bad, problem.good, problem.finding
    if good and good.job.cell != job.cell:
        return good
    if job.baseline:
        return Setup(job.baseline, build)
    workarounds = finding.diagnosis.workarounds if finding else ()
    changes = [each.axes for each in workarounds if each.kind == "cell"]
    if finding and finding.workaround:
        changes.append(finding.workaround)
    cells = (job.cell | change for change in changes if change.keys() <= job.cell.keys())
    other = next(filter(None, map(problem.plan.job_in, cells)), None)
    return Setup(other, build) if other else None


def undoing_sides(lab: Lab, problem: Problem) -> Iterator[Side]:
    """The proven lines or steps, undone. A script that this does not flip shows another bug."""
    finding, bad = problem.finding, problem.bad
    if finding is None:
        return
    culprit = finding.culprit or finding.diagnosis.backport
    if culprit and culprit.diff and culprit.applies_to:
        for job, build in filter(None, (bad, problem.good)):
            if build.label == culprit.applies_to and not build.interpreter:
                with suppress(RefusedError), lab.site_packages(job, build) as site:
                    patched = UserPatch(culprit.diff, culprit.files).over(build, site, lab.cache)
                    name = messages.with_the_diff(build)
                    yield Side(name, Trial(patched), fails=build is not bad.build)
                break
    if (compiler := finding.diagnosis.compiler) and compiler.steps:
        steps = tuple(sorted(step.name for step in compiler.steps))
        forced = tuple((each.name, each.value) for each in UNCACHED)
        edit = Compiling(Intervention(cast("CompilerStage", compiler.stage), steps, forced))
        yield Side(f"without {', '.join(steps)}", Trial(bad.build, (edit,)))
