"""Runs the failing job with its compiler changed, and reads what the compiler did."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from torchbisect.compiler.activity import Activity, Setting, activity_of
from torchbisect.compiler.candidates import UNCACHED
from torchbisect.investigate import messages
from torchbisect.investigate.explain.case import Case
from torchbisect.investigate.explain.case_lab import CaseLab
from torchbisect.investigate.lab import Lab, Setup, Trial
from torchbisect.investigate.run_log import rounded_limit, timed_out
from torchbisect.lines import recordings
from torchbisect_workers.inside.compiler.protocol import KIND, Intervention, Stage
from torchbisect_workers.inside.compiler_hook import INTERVENTION

# A trial that takes this much longer than any run so far has hung, or has begun to tune kernels.
PATIENCE, SPARE_SECONDS = 2, 5
# A failure that looked steady may not be, and then one of many trials passes by chance.
REPEATS, DOUBTING_REPEATS = 5, 15


@dataclass(frozen=True)
class Compiling:
    """The edit. `limit` shortens the job's time."""

    asked: Intervention
    limit: float | None = None

    def apply(self, setup: Setup, lab: Lab) -> Setup:
        job = setup.job
        env = job.env | {INTERVENTION: json.dumps(self.asked._asdict())}
        timeout = min(job.timeout, self.limit or job.timeout)
        return setup._replace(job=replace(job, env=env, timeout=timeout))


class CompilerTrials:
    def __init__(self, case: Case, lab: CaseLab) -> None:
        self.lab, self.bad, self.width = lab, case.change.after.build, lab.width(lab.job)
        hasty = lab.symptom.of(lab.job)
        hasty.outlasting = "after"  # so that a trial which times out is not run again alone
        self._steering = CaseLab(lab, replace(case, change=replace(case.change, symptom=hasty)))

    # The trials

    def as_it_is(self, stage: Stage | None = None) -> Trial:
        """Up to that stage, with its steps listed."""
        label = messages.up_to_stage(self.bad, stage)
        return self._trial(label, Intervention(stage, ()))

    def without(self, steps: Sequence[str], stage: Stage | None) -> Trial:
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
        outcomes = [outcome for outcome in self.lab.outcomes(trial) if outcome.log]
        try:
            processes = list(recordings.processes(Path(outcomes[-1].log))) if outcomes else []
        except OSError:
            return None
        own = [events for _, kind, events in processes if kind == KIND]
        return activity_of(event for events in own for event in events) if own else None

    def hasty(self, trial: Trial) -> Trial:
        """With a time limit that suits one trial of many, if any run has shown what that is."""
        plain = (self.as_it_is(), self.as_it_is("eager"), Trial(self.bad))
        runs = [self.lab.outcomes(each) for each in plain]
        if any(timed_out(outcome) for outcomes in runs for outcome in outcomes):
            runs = runs[1:2]
        quickest = [min(each.seconds for each in outcomes) for outcomes in runs if outcomes]
        if not quickest:
            return trial
        *earlier, last = trial.edits
        assert isinstance(last, Compiling)
        limit = rounded_limit(PATIENCE * max(quickest) + SPARE_SECONDS)
        return replace(trial, edits=(*earlier, replace(last, limit=limit)))

    def mend(self, trials: Sequence[Trial]) -> list[bool | None]:
        """Whether each of these hasty trials passes. None is no evidence."""
        hangs = any(signature.kind == "timeout" for signature in self.lab.symptom.signatures)
        ends = self._steering.each_behaves_like(trials)
        return [
            None if self.outlasted(trial) and not hangs else end and end == "before"
            for trial, end in zip(trials, ends, strict=True)
        ]

    def outlasted(self, trial: Trial) -> bool:
        return any(map(timed_out, self.lab.outcomes(trial)))

    def is_steady(self, trial: Trial) -> bool:
        """Whether a trial that has passed does so again and again."""
        is_doubted = self.lab.symptom.repeats or self.lab.log.has_wavered(self.lab.job.cell)
        # In two rounds, since one that passed by chance usually shows that at once.
        rounds = (1 + self.width, DOUBTING_REPEATS if is_doubted else REPEATS)
        return all(self.lab.behaves_like(trial, runs=min(n, rounds[1])) == "before" for n in rounds)
