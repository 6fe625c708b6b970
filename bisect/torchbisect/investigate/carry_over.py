"""Keeps a repro that saves its state outside its own folder from getting a build blamed.

Such state shows in the order of the verdicts: once it is there, one of them is never seen again.
"""

from collections.abc import Sequence
from dataclasses import replace

from torchbisect.investigate.bracket import Bracket, other
from torchbisect.investigate.run_log import RunLog, Trial, outside_advice
from torchbisect.investigate.targets import timed_out
from torchbisect.investigate.trials import CarryOverError, Trials
from torchbisect.model.records import Finding


def check(bracket: Bracket, trials: Trials) -> None:
    """Raise CarryOverError unless each end gives its result after the other has run too."""
    symptom = bracket.symptom
    every = [t for t in trials.log.of_cell(symptom.job.cell) if t.probe.job is symptom.job]
    runs = {side: trials.log.every(symptom.job, build) for side, build in bracket.ends.items()}
    for side, build in bracket.ends.items():
        own, theirs = runs[side], runs[other(side)]
        if not _follows(_telling(own, theirs), _telling(theirs, own)):
            again = trials.anew(build)
            if symptom.sides(again, cold=False) == [other(side)]:
                later = bracket.ends[other(side)].name
                evidence = f"{build.name} gave another result once {later} had run"
                raise CarryOverError(evidence, [*every, *again.runs(symptom.job, 0)])
    # A file that only some builds can read gives steady verdicts, but spares the first probe.
    failed = [trial for trial in every if trial.outcome.status == "fail"]
    if any(t.outcome.read_outside for t in failed) and all(_follows([t], every) for t in failed):
        raise CarryOverError("it failed only after other probes had run", failed)


def noted(finding: Finding, log: RunLog) -> Finding:
    """A finding without a place, with a note if state outside may be why it has none."""
    # A warm launch, a time limit and one test of many have reasons of their own to differ.
    runs = [
        trial
        for trial in log.of_cell(finding.cell)
        if trial.cold or trial.probe.job not in log.cold_only
        if trial.probe.job.test in (None, *finding.tests[:1]) and not timed_out(trial.outcome)
    ]
    passed, failed = ([t for t in runs if t.outcome.status == s] for s in ("pass", "fail"))
    disputed = {t.probe.build for t in passed} & {t.probe.build for t in failed}
    if disputed and not (_follows(passed, failed) and _follows(failed, passed)):
        evidence = f"{min(b.name for b in disputed)} changed its verdict, and never changed back"
    elif any(trial.outcome.read_outside or trial.outcome.left_outside for trial in runs):
        evidence = "Its probes may depend on each other"
    else:
        return finding
    advice = outside_advice([trial.outcome for trial in runs])
    return replace(finding, notes=(*finding.notes, f"{evidence}. {advice}."))


def _telling(own: Sequence[Trial], theirs: Sequence[Trial]) -> Sequence[Trial]:
    """Of a flaky end's runs, those that the other end's are unlike."""
    statuses = {trial.outcome.status for trial in theirs}
    return [trial for trial in own if trial.outcome.status not in statuses] or own


def _follows(later: Sequence[Trial], earlier: Sequence[Trial]) -> bool:
    """Whether one of the first began after one of the second had ended."""
    if not (later and earlier):
        return False
    return max(t.outcome.started for t in later) >= min(t.outcome.finished for t in earlier)
