"""Which items of two sequences correspond."""

from collections.abc import Callable, Hashable, Sequence
from difflib import SequenceMatcher
from typing import TypeVar

T = TypeVar("T")
MOST_COMPARED = 40_000  # pairs in one gap


def aligned(
    olds: Sequence[T],
    news: Sequence[T],
    key: Callable[[T], Hashable],
    likeness: Callable[[T, T], float],
) -> list[tuple[T, T]]:
    """The pairs in order: those with equal keys, and between them the most alike.

    Items whose likeness is 0 are never paired.
    """
    matcher = SequenceMatcher(None, list(map(key, olds)), list(map(key, news)), autojunk=False)
    pairs: list[tuple[T, T]] = []
    for tag, i, j, k, m in matcher.get_opcodes():
        if tag == "equal":
            pairs += zip(olds[i:j], news[k:m], strict=True)
        elif tag == "replace" and (j - i) * (m - k) <= MOST_COMPARED:
            pairs += _most_alike(olds[i:j], news[k:m], likeness)
    return pairs


def _most_alike(
    olds: Sequence[T], news: Sequence[T], likeness: Callable[[T, T], float]
) -> tuple[tuple[T, T], ...]:
    best: list[tuple[float, tuple[tuple[T, T], ...]]] = [(0, ())] * (len(news) + 1)
    for old in olds:
        row = [best[0]]
        for at, new in enumerate(news):
            options = [best[at + 1], row[at]]
            if alike := likeness(old, new):
                options.append((best[at][0] + alike, (*best[at][1], (old, new))))
            row.append(max(options, key=lambda option: option[0]))
        best = row
    return best[-1][1]


def overlap(one: set[str], other: set[str]) -> float:
    return len(one & other) / (len(one | other) or 1)
