"""Cells that fail in the same way, so that each way is searched once."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from torchbisect.failures import signatures
from torchbisect.investigate.targets import FailureTarget
from torchbisect.investigate.trials import Trials
from torchbisect.model.plans import Job
from torchbisect.model.records import Signature


@dataclass(frozen=True)
class Group:
    jobs: tuple[Job, ...]  # the cheapest first
    target: FailureTarget
    at: int  # the build on which the cells were compared

    @property
    def lead(self) -> Job:
        return self.jobs[0]

    def only(self, jobs: Sequence[Job]) -> "Group":
        return replace(self, jobs=tuple(jobs))


def by_cost(trials: Trials, jobs: Sequence[Job], index: int) -> list[Job]:
    """The jobs, cheapest first. Only a first run's seconds count, coarsely, so a resume agrees."""

    def cost(job: Job) -> tuple[int, int]:
        seconds = next((outcome.seconds for outcome in trials.outcomes(job, index)), 0.0)
        return job.ranks or 1, int(math.log(max(seconds, 10) / 10, 3))

    return sorted(jobs, key=cost)


def shown(trials: Trials, job: Job, index: int) -> list[Signature]:
    """The failures of every run, lowest rank first: which rank fails first may be a race."""
    failed = (outcome for outcome in trials.outcomes(job, index) if outcome.status == "fail")
    distinct = {signature.id: signature for outcome in failed for signature in outcome.signatures}
    return sorted(distinct.values(), key=lambda signature: min(signature.ranks, default=0))


def failing(
    trials: Trials, jobs: Sequence[Job], index: int, named: FailureTarget | None
) -> list[Group]:
    jobs = by_cost(trials, jobs, index)
    if named:
        hit = [job for job in jobs if any(map(named.find, trials.outcomes(job, index)))]
        return [Group(tuple(hit), named, index)] if hit else []
    failures = {job: found for job in jobs if (found := shown(trials, job, index))}
    bug = bugs([signature for found in failures.values() for signature in found])
    members: dict[Job, list[Job]] = {}
    for job, found in failures.items():
        # Two cells belong together when each shows what the other's lowest rank shows.
        mine = {bug[s.id] for s in found}
        alike = (
            lead
            for lead in members
            if bug[failures[lead][0].id] in mine
            and bug[found[0].id] in {bug[s.id] for s in failures[lead]}
        )
        members.setdefault(next(alike, job), []).append(job)
    return [
        Group(
            tuple(cells),
            FailureTarget(signatures.one_for_each_id(s for job in cells for s in failures[job])),
            index,
        )
        for cells in members.values()
    ]


def bugs(found: Sequence[Signature]) -> dict[str, int]:
    """For each signature's id, a number that all wordings of one failure share."""
    return {s.id: number for number, bug in enumerate(signatures.wordings(found)) for s in bug}
