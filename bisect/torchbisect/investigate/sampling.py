"""Visiting builds where no bisection leads: the first end that can be tested, and the inside."""

from collections.abc import Iterator, Sequence
from itertools import islice, pairwise

from torchbisect.investigate import groups
from torchbisect.investigate.targets import lacks_api
from torchbisect.investigate.trials import Trials
from torchbisect.model.plans import Job
from torchbisect.search import order

SAMPLE = 16  # nightlies or commits to look at, where a release history is looked at whole
UNTESTABLE = 4  # builds between two that differ, after which the turn is given up
MANY = 8  # builds to look at, above which the wait is announced
TOO_OLD = 2  # builds that lack the repro's API, after which older ones are not tried


def inward(trials: Trials, indices: Sequence[int]) -> list[int]:
    """The builds to try for an end that can be tested, ever further from it."""
    return order.sparse([index for index in indices if not trials.unavailable(index)])


def too_old(trials: Trials, job: Job) -> list[int]:
    """The builds that lack an API of the repro, before any that has it."""
    old = []
    for index in range(trials.size):
        if lacks_api(groups.shown(trials, job, index)):
            old.append(index)
        elif trials.has_verdict(job, index):
            break
    return old


def inside(
    trials: Trials, jobs: Sequence[Job], limit: int, *, strides: bool = False, survey: bool = True
) -> Iterator[list[int]]:
    """Up to `limit` more builds, a few at a time. With `survey` the jobs have run on them."""
    for job in jobs:
        trials.recall(job, range(trials.size))
    width = trials.width(jobs[0])
    at_once = max(1, width // len(jobs)) if width > 2 else 1
    todo = list(islice(_unvisited(trials, jobs, strides), limit))
    if len(todo) > MANY:
        trials.context.progress.say(
            f"looking at up to {len(todo)} more builds, each of which may need an install."
            " A closer --good and --bad make that quicker; Ctrl-C loses no result"
        )
    while todo and not trials.out_of_time:
        batch, todo = todo[:at_once], todo[at_once:]
        if survey:
            trials.prefetch(jobs[0], [*batch, *todo[:1]])
            trials.survey(jobs, *batch)
        yield batch
        if not trials.window.old_end_given:
            floors = [
                old[-TOO_OLD] if len(old := too_old(trials, j)) >= TOO_OLD else 0 for j in jobs
            ]
            todo = [index for index in todo if index >= min(floors)]


def turns(trials: Trials, jobs: Sequence[Job]) -> Iterator[list[int]]:
    """Builds between two that behave unlike each other, halving: a third way often lies there."""
    if trials.window.old_end_given:
        trials.survey(jobs, 0)
        yield [0]
    for job in jobs:
        while trials.can_run(job) and (index := _at_a_turn(trials, job)) is not None:
            trials.survey(jobs, index)
            yield [index]


def _at_a_turn(trials: Trials, job: Job) -> int | None:
    every = range(trials.size)
    shown = {i: groups.shown(trials, job, i) for i in every if trials.has_verdict(job, i)}
    bug = groups.bugs([signature for each in shown.values() for signature in each])
    states = {index: {bug[s.id] for s in each} for index, each in shown.items()}
    for old, new in pairwise(states):
        free = [
            i for i in range(old + 1, new) if not trials.runs(job, i) and not trials.unavailable(i)
        ]
        if free and states[old] != states[new] and new - old - len(free) <= UNTESTABLE:
            return free[len(free) // 2]
    return None


def _unvisited(trials: Trials, jobs: Sequence[Job], strides: bool) -> Iterator[int]:
    every = range(trials.size)
    visited = {index for index in every if all(trials.runs(job, index) for job in jobs)}
    open_ended = not trials.window.old_end_given
    first = inward(trials, every[::-1]) if open_ended and strides else []
    backwards = open_ended and trials.window.level == "release"
    rest = list(order.spread(trials.size, visited, backwards=backwards))
    if not open_ended:  # the ends, then what costs no install
        rest.sort(key=lambda i: (0 < i < trials.size - 1, not trials.is_installed(jobs[0], i)))
    wanted = dict.fromkeys([*first, *rest])
    return (index for index in wanted if index not in visited and not trials.unavailable(index))


def look_limit(trials: Trials, jobs: Sequence[Job]) -> int:
    """How many builds to look at before saying that nothing changed."""
    affordable = max(3, trials.context.options.max_probes // len(jobs))
    return affordable if trials.window.level == "release" else min(affordable, SAMPLE)
