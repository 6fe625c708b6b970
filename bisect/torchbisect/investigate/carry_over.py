"""Keeps a repro that saves its state outside its own folder from getting a build blamed.

Such state shows in the order of the verdicts: once it is there, one of them is never seen again.
"""

from collections.abc import Sequence
from dataclasses import replace

from torchbisect.investigate import messages
from torchbisect.investigate.change import Change, other
from torchbisect.investigate.lab import Lab
from torchbisect.investigate.run_log import ProbeRun, RunLog, timed_out
from torchbisect.investigate.table import CarryOverError, Table
from torchbisect.model.builds import Window
from torchbisect.model.records import Finding


def check(change: Change, lab: Lab) -> None:
    """Raise CarryOverError unless each end gives its result after the other has run too."""
    job = change.job
    every = [run for run in lab.log.of_cell(job.cell) if run.job is job]
    runs = {end: lab.log.every(job, build) for end, build in change.ends.items()}
    for end, build in change.ends.items():
        own, theirs = runs[end], runs[other(end)]
        if not _follows(_telling(own, theirs), _telling(theirs, own)):
            again = Table(Lab(lab.context, lab.log.without_runs(), lab.queue), Window((build,)))
            if change.symptom.read(again, cold=False) == [other(end)]:
                evidence = messages.changed_after(build, change.ends[other(end)])
                raise CarryOverError(evidence, [*every, *again.runs(job, 0)])
    # A file that only some builds can read gives steady verdicts, but spares the first probe.
    failed = [run for run in every if run.outcome.status == "fail"]
    if any(t.outcome.read_outside for t in failed) and all(_follows([t], every) for t in failed):
        raise CarryOverError(messages.FAILED_AFTER_OTHERS, failed)


def noted(finding: Finding, log: RunLog) -> Finding:
    """A finding without a place, with a note if state outside may be why it has none."""
    # A warm launch, a time limit and one test of many have reasons of their own to differ.
    runs = [
        run
        for run in log.of_cell(finding.cell)
        if run.cold or run.job not in log.cold_only
        if run.job.test in (None, *finding.tests[:1]) and not timed_out(run.outcome)
    ]
    passed, failed = ([t for t in runs if t.outcome.status == s] for s in ("pass", "fail"))
    disputed = {t.probe.build for t in passed} & {t.probe.build for t in failed}
    if disputed and not (_follows(passed, failed) and _follows(failed, passed)):
        evidence = messages.never_changed_back(min(build.name for build in disputed))
    elif any(run.outcome.read_outside or run.outcome.left_outside for run in runs):
        evidence = messages.MAY_DEPEND
    else:
        return finding
    note = messages.state_outside(evidence, [run.outcome for run in runs])
    return replace(finding, notes=(*finding.notes, f"{note}."))


def _telling(own: Sequence[ProbeRun], theirs: Sequence[ProbeRun]) -> Sequence[ProbeRun]:
    """Of a flaky end's runs, those that the other end's are unlike."""
    statuses = {run.outcome.status for run in theirs}
    return [run for run in own if run.outcome.status not in statuses] or own


def _follows(later: Sequence[ProbeRun], earlier: Sequence[ProbeRun]) -> bool:
    """Whether one of the first began after one of the second had ended."""
    if not (later and earlier):
        return False
    return max(t.outcome.started for t in later) >= min(t.outcome.finished for t in earlier)
