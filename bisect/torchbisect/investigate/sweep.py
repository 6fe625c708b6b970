"""Visiting builds where no bisection leads: the first end that can be tested, and the inside."""

from collections.abc import Iterator, Sequence
from itertools import islice

from torchbisect.investigate import groups
from torchbisect.investigate.line import Line
from torchbisect.investigate.targets import lacks_api
from torchbisect.model.plans import Job
from torchbisect.search import order

SAMPLE = 16  # nightlies or commits to look at, where a release history is looked at whole
TOO_OLD = 2  # builds that lack the repro's API, after which older ones are not tried


def inward(line: Line, indices: Sequence[int]) -> list[int]:
    return order.sparse([index for index in indices if not line.unavailable(index)])


def too_old(line: Line, job: Job) -> list[int]:
    """The builds that lack an API of the repro, before any that has it."""
    old = []
    for index in range(line.size):
        if lacks_api(groups.shown(line, job, index)):
            old.append(index)
        elif line.has_verdict(job, index):
            break
    return old


def inside(
    line: Line, jobs: Sequence[Job], limit: int, *, strides: bool = False, survey: bool = True
) -> Iterator[list[int]]:
    """Runs the jobs on up to `limit` more builds, and yields after each few."""
    for job in jobs:
        line.recall(job, range(line.size))
    width = line.context.prober.width(jobs[0])
    at_once = max(1, width // len(jobs)) if width > 2 else 1
    todo = list(islice(_unvisited(line, jobs, strides), limit))
    while todo and not line.ledger.out_of_time:
        batch, todo = todo[:at_once], todo[at_once:]
        if survey:
            line.prefetch(jobs[0], [*batch, *todo[:1]])
            line.survey(jobs, *batch)
        yield batch
        if not line.window.old_end_given:
            floors = [old[-TOO_OLD] if len(old := too_old(line, j)) >= TOO_OLD else 0 for j in jobs]
            todo = [index for index in todo if index >= min(floors)]


def _unvisited(line: Line, jobs: Sequence[Job], strides: bool) -> Iterator[int]:
    every = range(line.size)
    visited = {index for index in every if all(line.trials(job, index) for job in jobs)}
    open_ended = not line.window.old_end_given
    first = inward(line, every[::-1]) if open_ended and strides else []
    backwards = open_ended and line.window.level == "release"
    rest = list(order.spread(line.size, visited, backwards=backwards))
    if not open_ended:  # the ends, then what costs no install
        rest.sort(key=lambda i: (0 < i < line.size - 1, not line.is_installed(jobs[0], i)))
    wanted = dict.fromkeys([*first, *rest])
    return (index for index in wanted if index not in visited and not line.unavailable(index))


def look_limit(line: Line, jobs: Sequence[Job]) -> int:
    """How many builds to look at before saying that nothing changed."""
    affordable = max(3, line.context.options.max_probes // len(jobs))
    return affordable if line.window.level == "release" else min(affordable, SAMPLE)
