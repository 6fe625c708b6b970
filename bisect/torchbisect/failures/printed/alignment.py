"""Pairs the lines of two outputs of any length, in one pass. No I/O."""

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from operator import eq

from torchbisect.failures.printed.lines import Line

LOOKAHEAD = 1000  # lines, within which the two are brought back into step
COMPARED = 8  # lines, by which the ways to do so are judged


def partners(first: Iterable[Line], second: Iterable[Line]) -> Iterator[Line | None]:
    """For each line of the first, what the second printed in its place."""
    first, second = iter(first), iter(second)
    ours, theirs = deque[Line](), deque[Line]()  # those that were read ahead
    while line := ours.popleft() if ours else next(first, None):
        other = theirs.popleft() if theirs else next(second, None)
        if other is None or line.is_like(other):
            yield other
            continue
        for lines, head, rest in ((ours, line, first), (theirs, other, second)):
            lines.appendleft(head)
            lines.extend(islice(rest, LOOKAHEAD - len(lines)))
        lost, added = _surplus(ours, theirs)
        for _ in range(lost):
            ours.popleft()
            yield None
        for _ in range(added):
            theirs.popleft()
        ours.popleft()
        yield theirs.popleft()


def _surplus(ours: deque[Line], theirs: deque[Line]) -> tuple[int, int]:
    """How many lines each has before the next pair. Both are 0 if a line only changed."""

    def distance(line: Line, lines: deque[Line]) -> int:
        return next((at for at, other in enumerate(lines) if other.shape == line.shape), 0)

    def agreement(skipped: tuple[int, int]) -> int:
        a, b = (
            islice(lines, n, n + COMPARED) for lines, n in zip((ours, theirs), skipped, strict=True)
        )
        return sum(sum(map(eq, x.tokens, y.tokens)) for x, y in zip(a, b, strict=False))

    return max(
        (0, 0), (0, distance(ours[0], theirs)), (distance(theirs[0], ours), 0), key=agreement
    )
