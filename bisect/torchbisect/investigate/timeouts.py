"""More time for cells that pass so near the limit that a slow run looks like a hang."""

from collections.abc import Iterator
from dataclasses import replace

from torchbisect.investigate.targets import timed_out
from torchbisect.investigate.trials import Trials
from torchbisect.model.plans import Job
from torchbisect.model.records import Outcome

NEAR = 0.5  # of the limit
MARGIN = 3  # times the limit


def is_short(trials: Trials, job: Job) -> bool:
    """Whether the job needs a longer limit before its timeouts can be called hangs."""
    outcomes = [outcome for index in range(trials.size) for outcome in trials.outcomes(job, index)]
    slowest = max((o.seconds for o in outcomes if o.status == "pass"), default=0)
    return slowest > NEAR * job.timeout and any(map(timed_out, outcomes))


def lengthened(trials: Trials, job: Job) -> Job:
    return replace(job, timeout=job.timeout * MARGIN) if is_short(trials, job) else job


def notes(trials: Trials, given: Job, used: Job) -> Iterator[str]:
    """What the longer limit was for, and which build turned out to be only slow."""
    if used is given:
        return
    yield (
        f"Passing runs ended near the limit of {given.timeout:g} s, so a run had"
        f" {used.timeout:g} s before it counted as a hang."
    )

    def both(index: int) -> list[Outcome]:
        return [*trials.outcomes(given, index), *trials.outcomes(used, index)]

    passes = {
        trials.labels[index]: min(seconds)
        for index in range(trials.size)
        if (seconds := [o.seconds for o in both(index) if o.status == "pass"])
    }
    if slow := [label for label, seconds in passes.items() if seconds > given.timeout]:
        quickest = min(passes, key=passes.__getitem__)
        yield (
            f"There is a slowdown: {slow[0]} passes in {passes[slow[0]]:.3g} s, and {quickest} in"
            f" {passes[quickest]:.3g} s. `--metric seconds` searches for it."
        )
