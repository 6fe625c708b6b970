"""Which build to try when inference has nothing to go on."""

import math
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import pairwise

INSTALL = 1.6  # what a probe costs on a build that must be installed first, beside 1


def sparse(builds: Sequence[int]) -> list[int]:
    """The first builds, then ever fewer, and the last."""
    steps = {0, len(builds) - 1, *(1 << n for n in range(len(builds).bit_length()))}
    return [build for at, build in enumerate(builds) if at in steps]


def stride(
    size: int, tried: Collection[int], free: Sequence[int], cheap: Collection[int]
) -> int | None:
    """The next build to try when stepping back. It doubles the distance from the newest."""
    oldest = min(tried)
    older = [build for build in free if build < oldest]
    ideal = max(0, oldest - (size - oldest))
    near = [build for build in older if build in cheap and abs(build - ideal) <= (size - ideal) / 4]
    return min(near or older, key=lambda build: abs(build - ideal), default=None)


def spread(size: int, tried: Collection[int], *, backwards: bool) -> Iterator[int]:
    """The builds not yet tried: each far from those before it, or else from the newest back."""
    if backwards:
        yield from (build for build in reversed(range(size)) if build not in tried)
        return
    yield from (end for end in dict.fromkeys((size - 1, 0)) if end not in tried)
    taken = sorted({0, size - 1, *tried})
    while len(taken) < size:
        _, low, high = max((high - low, low, high) for low, high in pairwise(taken))
        middle = (low + high) // 2
        taken.insert(bisect_left(taken, middle), middle)
        yield middle


def chance_testable(build: int, tried: Sequence[int], untestable: Collection[int]) -> float:
    """The chance that a build can be tested, judged by its neighbours in the sorted `tried`.

    Untestable builds come in bands, so their neighbours are a poor bet.
    """
    at = bisect_left(tried, build)
    if not untestable or (at < len(tried) and tried[at] == build):
        return 1.0
    near = [(1 / abs(other - build), other) for other in tried[max(0, at - 1) : at + 1]]
    risk = sum(pull for pull, other in near if other in untestable) / sum(p for p, _ in near)
    return math.sqrt(1 - 0.98 * risk)


def bands(tried: Sequence[int], untestable: Collection[int]) -> set[int]:
    """The builds inside runs of untestable ones that have been sampled enough to give up on."""
    runs: list[list[int]] = [[]]
    for build in tried:
        if build not in untestable:
            runs.append([])
        else:
            runs[-1].append(build)
    return {
        build
        for run in runs
        if run and len(run) >= 4 + math.log2(run[-1] - run[0] + 1)
        for build in range(run[0], run[-1] + 1)
    }


def turn_within_reach(size: int, differs: Callable[[int], bool | None]) -> tuple[int, int] | None:
    """A build that is like build 0 and a later one that is not, or None if there is none in reach.

    `differs` gives None for no evidence, as it would for the last build.
    """
    near, far = 0, size - 1
    while far - near > 1:
        middle = (near + far) // 2
        answer = differs(middle)
        if answer:
            return near, middle
        near, far = (near, middle) if answer is None else (middle, far)
    return None
