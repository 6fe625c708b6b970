"""Delta debugging for slow tests: the smallest subset that flips a result, in few rounds.

Each needed item costs one search for the shortest prefix that flips, so about log2(n) tests.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, combinations
from typing import Generic, TypeVar

T = TypeVar("T")
# For each subset: whether it flips the result, or None when it gave no evidence.
Ask = Callable[[list[tuple[T, ...]]], Sequence[bool | None]]
_Subset = frozenset[int]
_MOST_TANGLED = 4  # of more, not every group is tried
_FEW = 12


@dataclass(frozen=True)
class Smallest(Generic[T]):
    items: tuple[T, ...]  # always a subset that was seen to flip, or all of them
    minimal: bool  # False when the tests ran out first


class _SpentError(Exception):
    pass


def smallest(
    items: Sequence[T],
    ask: Ask[T],
    *,
    weight: Callable[[T], float] = lambda _: 1.0,
    width: int = 1,
    limit: int = 100,
) -> Smallest[T]:
    """The smallest subset of the items that flips the result.

    All of them together must flip it, and the empty set must not. Heavier items are likelier, and
    are tried first.
    """
    order = sorted(range(len(items)), key=lambda index: -weight(items[index]))

    def chosen(subset: _Subset) -> tuple[T, ...]:
        return tuple(items[index] for index in sorted(order[rank] for rank in subset))

    search = _Search(
        [weight(items[index]) for index in order],
        lambda subsets: ask([chosen(subset) for subset in subsets]),
        max(width, 1),
        limit,
    )
    try:
        return Smallest(chosen(search.pruned(search.needed())), minimal=True)
    except _SpentError:
        flipping = (subset for subset, flips in search.known.items() if flips)
        return Smallest(chosen(min(flipping, key=len)), minimal=False)


def pared(items: Sequence[T], ask: Ask[T], *, width: int = 1) -> tuple[T, ...]:
    """The items, which flip the result, without each run of them that it flips without.

    They come the likeliest first. Where many need each other, and so most subsets give no evidence,
    this takes fewer tests than `smallest`: each subset is near to one that flips.
    """
    kept, end, step = tuple(items), len(items), max(len(items) // 2, 1)
    while end and len(kept) > 1:
        step = min(step, end, len(kept) - 1)
        sizes = sorted({max(step >> halved, 1) for halved in range(max(width, 1))}, reverse=True)
        subsets = [kept[: end - size] + kept[end:] for size in sizes]
        if flipping := [
            subset for subset, flips in zip(subsets, ask(subsets), strict=True) if flips
        ]:
            dropped = len(kept) - len(flipping[0])
            kept, end, step = flipping[0], end - dropped, dropped * (2 if dropped == step else 1)
        elif sizes[-1] == 1:
            end, step = end - 1, 2 if width > 1 else 1
        else:
            step = sizes[-1] // 2
    return kept


def separate_sets(
    groups: Sequence[Sequence[T]], ask: Ask[T], *, width: int = 1
) -> Iterator[tuple[T, ...]]:
    """Smallest subsets of the groups that flip the result, no two with an item in common.

    The likeliest groups, and items, come first. Unlike in `smallest`, a group need not flip it. One
    that gives no evidence is halved, and its halves wait for the other groups.
    """
    todo = [tuple(group) for group in groups if group]
    while todo:
        batch, todo = todo[:width], todo[width:]
        for group, flips in zip(batch, ask(batch), strict=True):
            if flips:
                found = smallest(group, ask, width=width).items
                yield found
                if rest := tuple(item for item in group if item not in found):
                    todo.insert(0, rest)
            elif flips is None and len(group) > 1:
                todo += [group[: len(group) // 2], group[len(group) // 2 :]]


class _Search:
    def __init__(
        self,
        weights: list[float],
        ask: Callable[[list[_Subset]], Sequence[bool | None]],
        width: int,
        limit: int,
    ) -> None:
        self._mass = [0.0, *accumulate(weights)]
        self._ask, self._width, self._left = ask, width, limit
        self._count = len(weights)
        self.known: dict[_Subset, bool | None] = {frozenset(): False}
        self.known[frozenset(range(self._count))] = True

    def _flips(self, subsets: list[_Subset]) -> list[bool | None]:
        if new := [subset for subset in subsets if subset not in self.known]:
            if len(new) > self._left:
                raise _SpentError
            self._left -= len(new)
            self.known.update(zip(new, self._ask(new), strict=True))
        return [self.known[subset] for subset in subsets]

    def needed(self) -> _Subset:
        """A subset that flips the result, found one needed item at a time.

        Throughout, `found` and the first `length` items flip it together.
        """
        found: _Subset = frozenset()
        length = self._count
        while length and not self._flips([found])[0]:
            if len(found) > 2 and length <= _FEW and self.known[found] is None:
                # Most of these need each other, so it is cheaper to leave out one at a time.
                return found | frozenset(range(length))
            length = self._shortest(found, length) - 1
            found |= {length}
        return found

    def _shortest(self, found: _Subset, high: int) -> int:
        low = 0
        while high - low > 1:
            cuts = self._cuts(low, high)
            answers = self._flips([found | frozenset(range(cut)) for cut in cuts])
            high = next((cut for cut, flips in zip(cuts, answers, strict=True) if flips), high)
            low = max([low, *(cut for cut in cuts if cut < high)])
        return high

    def _cuts(self, low: int, high: int) -> list[int]:
        """Lengths that part the weight between the two evenly."""
        share = (self._mass[high] - self._mass[low]) / (self._width + 1)
        goals = [self._mass[low] + share * part for part in range(1, self._width + 1)]

        def nearest(goal: float) -> int:
            return min(range(low + 1, high), key=lambda cut: abs(self._mass[cut] - goal))

        return sorted({nearest(goal) for goal in goals})

    def pruned(self, found: _Subset) -> _Subset:
        """Drop what was taken along only because a mix without it gave no evidence."""
        dropped = -1
        while smaller := self._without_some(found, dropped):
            found, dropped = smaller, min(found - smaller)
        return found

    def _without_some(self, found: _Subset, after: int) -> _Subset | None:
        """A smaller subset of `found` that still flips the result, or None.

        Items up to `after` were needed a moment ago, so they are tried last.
        """
        members = sorted(found, key=lambda member: (member <= after, member))
        singles = [found - {member} for member in members]
        if smaller := self._first_flipping(singles):
            return smaller
        # Items that need each other to import can only leave together.
        tangled = [member for member in members if self.known[found - {member}] is None]
        sizes = range(len(tangled), 1, -1) if len(tangled) <= _MOST_TANGLED else (len(tangled),)
        groups = (group for size in sizes for group in combinations(tangled, size))
        return self._first_flipping([found - set(group) for group in groups])

    def _first_flipping(self, subsets: list[_Subset]) -> _Subset | None:
        for start in range(0, len(subsets), self._width):
            batch = subsets[start : start + self._width]
            for subset, flips in zip(batch, self._flips(batch), strict=True):
                if flips:
                    return subset
        return None
