"""Runs the failing job with its compiler changed, and reads what the compiler did."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Generic, TypeVar

from torchbisect.compiler.activity import Activity, Setting, activity_of
from torchbisect.compiler.candidates import UNCACHED
from torchbisect.investigate import messages
from torchbisect.investigate.change import End
from torchbisect.investigate.explain.case import Case
from torchbisect.investigate.explain.case_lab import CaseLab
from torchbisect.investigate.lab import Lab, Setup, Trial
from torchbisect.investigate.run_log import rounded_limit, timed_out
from torchbisect.lines import recordings
from torchbisect.model.plans import Job
from torchbisect.search.delta import separate_sets
from torchbisect_workers.inside.compiler.protocol import CompilerStage, Intervention
from torchbisect_workers.inside.compiler_hook import INTERVENTION

# A trial that takes this much longer than any run so far has hung, or has begun to tune kernels.
PATIENCE, SPARE_SECONDS = 2, 5

T = TypeVar("T")


@dataclass(frozen=True)
class Compiling:
    """The edit. `limit` shortens the job's time."""

    asked: Intervention
    limit: float | None = None

    def apply(self, setup: Setup, lab: Lab) -> Setup:
        return setup._replace(job=self._edited(setup.job))

    def _edited(self, job: Job) -> Job:
        """A user would make the change for the cell that `parity` compares with, too."""
        env = job.env | {INTERVENTION: json.dumps(self.asked._asdict())}
        timeout = min(job.timeout, self.limit or job.timeout)
        baseline = job.baseline and self._edited(job.baseline)
        return replace(job, env=env, timeout=timeout, baseline=baseline)


class CompilerTrials:
    def __init__(self, case: Case, lab: CaseLab) -> None:
        self.lab, self.bad = lab, case.after
        symptom = lab.symptom.of(lab.job)
        symptom.outlasting = "after"  # so that a trial which times out is not run again alone
        self._steering = CaseLab(lab, replace(case, change=replace(case.change, symptom=symptom)))
        self.signatures = symptom.signatures
        self._hangs = any(signature.kind == "timeout" for signature in self.signatures)

    # The trials

    def as_it_is(self, stage: CompilerStage | None = None) -> Trial:
        """Up to that stage."""
        return self._trial(messages.up_to_stage(self.bad, stage), Intervention(stage))

    def without(self, steps: Sequence[str], stage: CompilerStage | None) -> Trial:
        """With none, it only lists them."""
        label = messages.without_steps(self.bad, steps)
        return self._trial(label, Intervention(stage, tuple(sorted(steps))))

    def forcing(self, settings: Sequence[Setting]) -> Trial:
        forced = tuple(sorted((each.name, each.value) for each in settings))
        return self._trial(messages.with_settings(self.bad, forced), Intervention(forced=forced))

    def pasting(self, line: str) -> Trial:
        """As a user would, so with the caches that the job has."""
        label = messages.with_(self.bad, line)
        return Trial(self.bad, (Compiling(Intervention(pasted=line)),), label)

    def _trial(self, label: str, asked: Intervention) -> Trial:
        forced = (*((each.name, each.value) for each in UNCACHED), *asked.forced)
        return Trial(self.bad, (Compiling(asked._replace(forced=forced)),), label)

    # What they show

    def activity(self, trial: Trial) -> Activity | None:
        """Of the trial's latest run. None if it had none, or no Python of it made the edit."""
        outcomes = self.lab.outcomes(trial)
        events = recordings.of_compiler(outcomes[-1].log) if outcomes else None
        return None if events is None else activity_of(events)

    def watched(self) -> tuple[End | None, Activity | None]:
        """How the job behaves with nothing left out, and what its compiler does."""
        end = self.lab.behaves_like(self.as_it_is())
        self.lab.require_no_error(self.as_it_is())
        return end, self.activity(self.as_it_is())

    def with_short_timeout(self, trial: Trial) -> Trial:
        """With a limit that suits one trial of many. Only the job's own tells a hang."""
        plain = (self.as_it_is(), self.as_it_is("eager"))
        quickest = (min((o.seconds for o in self.lab.outcomes(t)), default=0) for t in plain)
        limit = rounded_limit(PATIENCE * max(quickest) + SPARE_SECONDS)
        [edit] = trial.edits
        assert isinstance(edit, Compiling)
        return trial if self._hangs else replace(trial, edits=(replace(edit, limit=limit),))

    def mend(self, trials: Sequence[Trial]) -> list[bool | None]:
        """Whether each passes. None is no evidence, as when it only ran out of time."""
        ends = self._steering.each_behaves_like(trials)
        for trial in trials:
            self.lab.require_no_error(trial)
        return [
            None if end is None or self.ran_out_of_time(trial) else end == "before"
            for trial, end in zip(trials, ends, strict=True)
        ]

    def ran_out_of_time(self, trial: Trial) -> bool:
        return not self._hangs and any(map(timed_out, self.lab.outcomes(trial)))


@dataclass
class GroupSearch(Generic[T]):
    """Finds the steps or settings that mend the job, by trying them in groups."""

    trials: CompilerTrials
    trial_of: Callable[[Sequence[T]], Trial]
    is_fair: Callable[[Trial, Sequence[T]], bool]  # of a trial that passes: whether it did the work
    halves: bool = True  # the groups that give no evidence
    cleared: set[T] = field(default_factory=set)  # it fails with these changed too
    _slow: list[T] = field(default_factory=list)

    def among(self, groups: Sequence[Sequence[T]]) -> Iterator[tuple[T, ...]]:
        """Each smallest set with which it passes again and again, if only warm."""
        trials, lab = self.trials, self.trials.lab
        for found in separate_sets(groups, self._mend, width=lab.width(lab.job)):
            if lab.is_steadily_good(trials.with_short_timeout(self.trial_of(found))):
                yield found
        while self._slow and self.halves:  # a job that used to stop early may go on to its end
            found = (self._slow.pop(0),)
            trial = self.trial_of(found)
            if (
                trials.mend([trial])[0]
                and self.is_fair(trial, found)
                and lab.is_steadily_good(trial)
            ):
                yield found

    def _mend(self, subsets: list[tuple[T, ...]]) -> list[bool | None]:
        short = [self.trials.with_short_timeout(self.trial_of(subset)) for subset in subsets]
        seen = self.trials.mend(short)
        for at, (subset, trial) in enumerate(zip(subsets, short, strict=True)):
            if seen[at] is False:
                self.cleared.update(subset)
            elif seen[at] and not self.is_fair(trial, subset):
                seen[at] = None
            elif len(subset) == 1 and self.trials.ran_out_of_time(trial):
                self._slow += subset
        return seen if self.halves else list(map(bool, seen))
