"""In which configurations: the rule over the axes, the nearest way out, and the layer."""

from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import combinations, islice
from operator import and_
from typing import NamedTuple

from torchbisect.model.records import Cell

LAYERS = {"none": "eager", "eager": "eager", "aot_eager": "aot_eager", "inductor": "inductor"}
EXHAUSTIVE = 20_000  # conjunctions that are tried before the rest is chosen greedily


class _Test(NamedTuple):
    text: str
    failing: int  # the cells that satisfy it, as bits
    passing: int
    is_negation: bool = False


def fails_when(failing: Sequence[Cell], passing: Sequence[Cell]) -> str | None:
    """The shortest rule found that holds for each failing cell and for no passing one."""
    if not failing or not passing:
        return None
    tests = _tests(failing, passing)
    everyone = (1 << len(failing)) - 1
    single = _conjunction([test for test in tests if test.failing == everyone], everyone)
    rules = [[single]] if single else []
    if (not single or len(single) > 2) and (several := _disjunction(tests, everyone)):
        rules.append(several)
    if not rules:
        return None
    terms = min(rules, key=lambda rule: sum(map(len, rule)))
    texts = [" and ".join(test.text for test in sorted(term, key=tests.index)) for term in terms]
    wrap = len(terms) > 1
    return " or ".join(
        f"({text})" if wrap and len(term) > 1 else text
        for text, term in zip(texts, terms, strict=True)
    )


def _tests(failing: Sequence[Cell], passing: Sequence[Cell]) -> list[_Test]:
    """Each `axis=value` and `axis!=value` that some failing cell satisfies.

    They come in the config's order of axes, `=` before `!=`.
    """
    values: dict[str, dict[str, None]] = {}
    for cell in (*failing, *passing):
        for axis, value in cell.items():
            values.setdefault(axis, {})[value] = None
    tests = []
    for axis, taken in values.items():
        equal = [
            _Test(f"{axis}={value}", _bits(failing, axis, value), _bits(passing, axis, value))
            for value in taken
        ]
        tests += equal
        if len(taken) > 2 or any(axis not in cell for cell in (*failing, *passing)):
            ones = (1 << len(failing)) - 1, (1 << len(passing)) - 1
            tests += [
                _Test(f"{axis}!={value}", ones[0] ^ test.failing, ones[1] ^ test.passing, True)
                for value, test in zip(taken, equal, strict=True)
            ]
    return [test for test in tests if test.failing]


def _bits(cells: Sequence[Cell], axis: str, value: str) -> int:
    return int("".join("1" if cell.get(axis) == value else "0" for cell in reversed(cells)), 2)


def _left(term: Sequence[_Test]) -> int:
    return reduce(and_, (test.passing for test in term), -1)


def _covered(term: Sequence[_Test]) -> int:
    return reduce(and_, (test.failing for test in term), -1)


def _conjunction(tests: Sequence[_Test], wanted: int) -> tuple[_Test, ...]:
    """The fewest tests that shut out every passing cell, and of those the widest on `wanted`."""
    if not tests or _left(tests):
        return ()
    for size in range(1, len(tests) + 1):
        terms = list(islice(combinations(tests, size), EXHAUSTIVE))
        if fits := [term for term in terms if not _left(term)]:
            return max(fits, key=lambda term: ((_covered(term) & wanted).bit_count(), _plain(term)))
        if len(terms) == EXHAUSTIVE:
            break
    return tuple(_greedy(tests))


def _plain(term: Sequence[_Test]) -> int:
    return -sum(test.is_negation for test in term)


def _greedy(tests: Sequence[_Test]) -> Iterator[_Test]:
    left = reduce(lambda bits, test: bits | test.passing, tests, 0)
    while left:
        best = min(tests, key=lambda test: (test.passing & left).bit_count())
        left &= best.passing
        yield best


def _disjunction(tests: Sequence[_Test], uncovered: int) -> list[tuple[_Test, ...]]:
    terms: list[tuple[_Test, ...]] = []
    everyone = uncovered
    while uncovered:
        first = uncovered & -uncovered
        term = _conjunction([test for test in tests if test.failing & first], uncovered)
        if not term:
            return []
        terms.append(term)
        uncovered &= ~_covered(term)
    for term in list(terms):  # later terms may have made an early one needless
        others = [other for other in terms if other is not term]
        if reduce(lambda bits, other: bits | _covered(other), others, 0) & everyone == everyone:
            terms = others
    return terms


def workaround(cell: Cell, passing: Sequence[Cell], failing: Sequence[Cell]) -> Cell | None:
    """The passing cell that differs least, unless its change leads one failing cell to another."""
    fails = {frozenset(each.items()) for each in failing}

    def is_disproved(other: Cell) -> bool:
        change = moved(cell, other)
        return any(frozenset((each | change).items()) in fails for each in failing)

    nearest_first = sorted(passing, key=lambda other: distance(cell, other))
    return next((other for other in nearest_first if not is_disproved(other)), None)


def moved(cell: Cell, other: Cell) -> Cell:
    """The values of the other cell that differ."""
    return {axis: value for axis, value in other.items() if cell.get(axis) != value}


def distance(cell: Cell, other: Cell) -> tuple[int, int]:
    """How many axes differ, and how many of those are degrees, which set the job's size."""
    axes = [axis for axis in {*cell, *other} if cell.get(axis) != other.get(axis)]
    return len(axes), sum(cell.get(axis, "").isdigit() for axis in axes)


def layer(cells: Sequence[Cell]) -> str | None:
    """The first of eager, aot_eager and inductor among the cells that show a failure."""
    seen = {LAYERS.get(cell.get("compile", "")) for cell in cells}
    return next((name for name in LAYERS.values() if name in seen), None)
