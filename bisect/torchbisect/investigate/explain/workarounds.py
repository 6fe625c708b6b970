"""The proof of a workaround: a cold run, in each failing cell that it is to mend."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from torchbisect.investigate.explain.case import Case
from torchbisect.investigate.explain.case_lab import CaseLab
from torchbisect.investigate.explain.results import Mends
from torchbisect.investigate.lab import Lab, Setup, Trial
from torchbisect.investigate.targets import crashed
from torchbisect.model.plans import Job
from torchbisect.model.records import Workaround

SLOW, SLOW_SECONDS = 2, 10  # times as long, and so much longer, for a cost to be told


@dataclass(frozen=True)
class AsJob:
    """Runs another cell's job."""

    job: Job

    def apply(self, setup: Setup, lab: Lab) -> Setup:
        return setup._replace(job=self.job)


def in_job(job: Job, trial: Trial) -> Trial:
    return replace(trial, edits=(AsJob(job), *trial.edits))


def where_it_holds(
    case: Case,
    lab: CaseLab,
    workaround: Workaround,
    trial_for: Callable[[Job], Trial | None],
    is_fair: Callable[[Job, Trial], bool] = lambda job, trial: True,
) -> Iterator[Mends]:
    """The workaround with ever more cells, so that it has some if the time runs out."""
    jobs = [job for job in case.cells.failing if job.cell not in workaround.cells]
    trials = [(job, trial) for job in jobs if (trial := trial_for(job))]
    width = lab.width(lab.job)
    for batch in (trials[at : at + width] for at in range(0, len(trials), width)):
        ends = lab.each_behaves_like([trial for _, trial in batch], cold=True)
        for (job, trial), end in zip(batch, ends, strict=True):
            if end == "before" and is_fair(job, trial):
                slowdown = workaround.slowdown or _slowdown(case, lab, job, trial)
                cells = (*workaround.cells, job.cell)
                workaround = replace(workaround, cells=cells, slowdown=slowdown)
                yield Mends(workaround)


def mends_all(case: Case, found: Sequence[Mends]) -> bool:
    return bool(found) and len(found[-1].workaround.cells) == len(case.cells.failing)


def _slowdown(case: Case, lab: CaseLab, job: Job, trial: Trial) -> float | None:
    """Against the failing run, if that went on to its end."""
    bad = case.change.after.build
    if trial.base != bad:  # a build's first run also writes its bytecode
        return None
    whole = (o for o in lab.outcomes(in_job(job, Trial(bad))) if not crashed(o))
    before, after = (
        min((outcome.seconds for outcome in some if outcome.launcher == "cold"), default=0)
        for some in (whole, lab.outcomes(trial))
    )
    is_slow = before and after > max(SLOW * before, before + SLOW_SECONDS)
    return round(after / before, 1) if is_slow else None
