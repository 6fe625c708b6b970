"""The proof of a workaround: a cold run, in each failing cell that it is to mend."""

from collections.abc import Callable, Iterator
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


@dataclass
class Proof:
    case: Case
    lab: CaseLab
    workaround: Workaround

    @property
    def is_whole(self) -> bool:
        return len(self.workaround.cells) == len(self.case.cells.failing)

    def in_each_cell(
        self,
        trial_for: Callable[[Job], Trial | None],
        is_fair: Callable[[Job, Trial], bool] = lambda job, trial: True,
    ) -> Iterator[Mends]:
        """The workaround with ever more cells, so that it has some if the time runs out."""
        lab, width = self.lab, self.lab.width(self.lab.job)
        jobs = [job for job in self.case.cells.failing if job.cell not in self.workaround.cells]
        trials = [(job, trial) for job in jobs if (trial := trial_for(job))]
        for batch in (trials[at : at + width] for at in range(0, len(trials), width)):
            ends = lab.each_behaves_like([trial for _, trial in batch], cold=True)
            for (job, trial), end in zip(batch, ends, strict=True):
                if end == "before" and is_fair(job, trial) and self._is_no_luck(trial):
                    known = self.workaround
                    slowdown = known.slowdown or _slowdown(self.case, lab, job, trial)
                    self.workaround = replace(
                        known, cells=(*known.cells, job.cell), slowdown=slowdown
                    )
                    yield Mends(self.workaround)

    def _is_no_luck(self, trial: Trial) -> bool:
        """A search between two sides has shown how flaky it is. Else the first cell is repeated."""
        if self.case.has_good_side or self.workaround.cells:
            return True
        return self.lab.is_steadily_good(trial)


def _slowdown(case: Case, lab: CaseLab, job: Job, trial: Trial) -> float | None:
    """Against the failing run, if that went on to its end."""
    bad = case.after
    if trial.base != bad:  # a build's first run also writes its bytecode
        return None
    whole = (o for o in lab.outcomes(in_job(job, Trial(bad))) if not crashed(o))
    before, after = (
        min((outcome.seconds for outcome in some if outcome.launcher == "cold"), default=0)
        for some in (whole, lab.outcomes(trial))
    )
    is_slow = before and after > max(SLOW * before, before + SLOW_SECONDS)
    return round(after / before, 1) if is_slow else None
