"""Tensors in `bisect start`: as the symptom that it follows, and as the place of a finding."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from torchbisect.failures import metrics
from torchbisect.failures.printed import NUMBER
from torchbisect.investigate import messages
from torchbisect.investigate.lab import Lab, Setup
from torchbisect.investigate.targets import MetricPolicy, metric_named
from torchbisect.model.builds import Build
from torchbisect.model.errors import InfraError, OutOfBudgetError, UsageError
from torchbisect.model.plans import Job, Plan, Probe
from torchbisect.model.records import LOCATED, Finding, Outcome, cell_text
from torchbisect.probes import parity
from torchbisect.tensors import probing


@dataclass(frozen=True, eq=False)
class LikeGoodBuild:
    """A check that fails a run whose tensors differ from those on the good build."""

    good: Outcome
    nudged: Sequence[Outcome]

    def __call__(self, outcome: Outcome) -> Outcome:
        # A run that records its lines has no tensors, and is asked only for those lines.
        if outcome.status != "pass" or not probing.has_tensors(outcome.log):
            return outcome
        return parity.held_to(self.good, outcome, self.nudged, self.good.build.name)


def needs_good_build(jobs: Sequence[Job]) -> bool:
    """Whether `--parity tensors` has no other cell to hold these to."""
    return all(job.record == "tensors" and not (job.baseline or job.check) for job in jobs)


def held_to_build(lab: Lab, job: Job, good: Build | None) -> Job:
    if good is None:
        raise UsageError(messages.PARITY_NEEDS_GOOD)
    references = parity.references(Probe(replace(job, baseline=job), good, fresh=True))
    first, *nudged = lab.run(references, job)
    if first.status != "pass" or not probing.has_tensors(first.log):
        raise UsageError(messages.no_reference(first))
    return replace(job, check=LikeGoodBuild(first, nudged))


def with_place(lab: Lab, plan: Plan, finding: Finding) -> Finding:
    """The finding of a changed number or a failed recompute, with where in the job that begins."""
    job = next((job for job in plan.jobs if job.cell == finding.cell), None)
    if job is None or finding.tests or lab.options.depth not in (None, "line"):
        return finding
    if not (sides := _sides(job, finding)):
        return finding
    from torchbisect.investigate.diverge import Pair, diverge  # most findings have none

    good, bad = (setup._replace(job=probing.alone(setup.job)) for setup in sides)
    names = [cell_text(s.job.cell) if good.build == bad.build else s.build.name for s in sides]
    pair = Pair(bad, bad) if sides[0] == sides[1] else Pair(good, bad, (names[0], names[1]))
    lab.say(messages.FINDING_THE_PLACE)
    with suppress(OutOfBudgetError, InfraError):  # what the search has found stands
        found = diverge(lab, pair)
        if found.parting:
            return replace(finding, parting=found.parting, notes=(*finding.notes, *found.notes))
    return finding


def _sides(job: Job, finding: Finding) -> tuple[Setup, Setup] | None:
    good, bad = finding.before_build, finding.after_build
    if finding.kind == "fix":
        good, bad = bad, good
    failure = finding.signature or finding.signature_before
    kind = failure.type if failure else None
    if bad is None or finding.kind not in (*LOCATED, "always_failing"):
        return None
    if failure and probing.is_checkpoint_error(failure):
        return Setup(job, bad), Setup(job, bad)
    if job.baseline and kind in (metrics.PARITY_MISMATCH, metrics.TENSOR_MISMATCH):
        return Setup(job.baseline, bad), Setup(job, bad)
    is_changed = kind == metrics.TENSOR_MISMATCH or _is_computed_number(job, finding)
    if good and is_changed and finding.kind in LOCATED:
        return Setup(job, good), Setup(job, bad)
    return None


def _is_computed_number(job: Job, finding: Finding) -> bool:
    """A time says nothing about tensors."""
    if finding.metric:
        return not MetricPolicy(metric_named(job.repro, finding.metric.name)).alone
    return any(all(map(NUMBER.search, pair)) for pair in finding.printed)
