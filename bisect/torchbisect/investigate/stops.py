"""The stops that every kind of search can meet."""

from collections.abc import Iterable, Sequence

from torchbisect.investigate.trials import Trials
from torchbisect.model.plans import Job
from torchbisect.model.records import Stop

UNFINISHED = ("budget", "errors", "max_probes")  # the search was ended before it could answer
OUT_OF_TIME = Stop("budget", "the time budget ran out")


def spent(trials: Trials) -> Stop:
    """Which budget kept a search from settling."""
    if trials.out_of_time:
        return OUT_OF_TIME
    most = trials.context.options.max_probes
    return Stop("max_probes", f"{most} probes were not enough; --max-probes allows more")


def blocked(trials: Trials, jobs: Sequence[Job], indices: Iterable[int]) -> Stop:
    """Why these builds gave no evidence."""
    if trials.out_of_time:
        return OUT_OF_TIME
    reasons = []
    for index in indices:
        label = trials.labels[index]
        for outcome in (o for job in jobs for o in trials.outcomes(job, index)):
            if outcome.status == "error":
                return Stop("errors", f"errors prevented an answer: {label}: {outcome.reason}")
            if outcome.status == "skip":
                reasons.append(f"{label} cannot be tested: {outcome.reason or 'exit 125'}")
        if why := trials.unavailable(index):
            if trials.is_unreachable(index):
                return Stop("errors", f"errors prevented an answer: {label}: {why}")
            reasons.append(f"{label} cannot be tested: {why}")
    return Stop("no_evidence", reasons[0] if reasons else "no other build gave evidence")
