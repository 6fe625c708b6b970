"""The time that lines may take when nobody asked for them."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from torchbisect.investigate.trials import Trials
from torchbisect.model.records import Stop

LEAST_SECONDS = 300
OVER = Stop("depth", "the time for lines is spent; add `--depth line` to go on from here")


def is_asked(trials: Trials) -> bool:
    return trials.context.options.depth is not None


@contextmanager
def limited(trials: Trials) -> Iterator[float | None]:
    """Gives the deadline, at which OutOfTurnError is raised. All of a repro's findings share it."""
    if is_asked(trials):
        yield None
        return
    began, log = time.monotonic(), trials.log
    searched = began - trials.context.began - log.line_seconds
    left = max(LEAST_SECONDS, searched) - log.line_seconds
    try:
        with trials.within(left):
            yield began + left
    finally:
        log.line_seconds += time.monotonic() - began
