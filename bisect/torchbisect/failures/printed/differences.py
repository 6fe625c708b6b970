"""Where two builds print different things, beyond what varies between runs of one."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from functools import lru_cache
from itertools import islice, tee, zip_longest
from typing import Literal

from torchbisect.failures.printed.alignment import partners
from torchbisect.failures.printed.lines import NUMBER, Line, Output, OwnVersion
from torchbisect.plumbing.grouping import grouped

MOST = 50  # differences of each kind that are kept
RTOL = Decimal("1e-5")
TINY = Decimal("1e-5")  # what float32's rounding leaves of a difference between two equal things
LAST_DIGIT = 4  # decimals, from which on one step in the last is rounding
FAR_APART = 100  # the factor between two sets of random numbers that is a change

Size = Literal["same", "rounding", "real"]
_SIZES: tuple[Size, ...] = ("same", "rounding", "real")


@dataclass(frozen=True)
class Place:
    """One line of a build's first run, with that line in each of its runs."""

    runs: tuple[Line | None, ...]

    @property
    def line(self) -> Line:
        assert self.runs[0]
        return self.runs[0]

    @property
    def readings(self) -> list[tuple[str, ...]] | None:
        """Each token's texts in all runs. None if the line itself comes and goes."""
        tokens = [line.tokens if line else () for line in self.runs]
        return list(zip(*tokens, strict=True)) if len(set(map(len, tokens))) == 1 else None

    def beside(self, line: Line) -> Size:
        return _of_lines(self.readings or [], [(token,) for token in line.tokens])


@dataclass(frozen=True)
class Difference:
    size: Size
    old: Place | None
    new: Place | None

    @property
    def place(self) -> Place:
        place = self.new or self.old
        assert place
        return place

    def side(self, line: Line | None) -> Literal["old", "new", "neither", "unclear"]:
        """Which build a run is like that printed this line there."""
        old, new = (
            (place, line) == (None, None)
            if place is None or line is None
            else place.beside(line) != "real"
            for place in (self.old, self.new)
        )
        return "unclear" if old and new else "old" if old else "new" if new else "neither"

    def steady_part(self, line: Line | None) -> list[str]:
        """The line's tokens, without those that vary from run to run or are only rounding."""
        readings = self.place.readings or []
        return [
            f"{float(token):.4g}" if NUMBER.fullmatch(token) else token
            for token, seen in zip_longest(line.tokens if line else (), readings, fillvalue=())
            if isinstance(token, str)
            and (not seen or (_is_steady(tuple(seen)) and not _are_versions(token, seen[0])))
        ]


def between(old: Sequence[Output], new: Sequence[Output]) -> list[Difference]:
    """Between two builds' runs: the first changed lines in order, then lost and added ones."""
    found: dict[Size, list[Difference]] = {"real": [], "rounding": []}
    lost: list[Difference] = []
    for before, after in _places(old, new):
        if not any(after.runs):
            if len(lost) < MOST and before.readings:
                lost.append(Difference("real", before, None))
        elif (a := before.readings) and (b := after.readings):
            size = _of_lines(a, b)
            if size != "same" and len(found[size]) < MOST:
                found[size].append(Difference(size, before, after))
            if len(found["real"]) == MOST:
                return [*found["real"], *found["rounding"], *lost]
    added = (
        Difference("real", None, after)
        for after, before in _places(new, old)
        if not any(before.runs) and after.readings
    )
    return [*found["real"], *found["rounding"], *lost, *islice(added, MOST)]


def _places(own: Sequence[Output], others: Sequence[Output]) -> Iterator[tuple[Place, Place]]:
    """Each line of a build's first run as both builds print it, unless no run differs in it."""
    runs = [*own[1:], *others]
    first, *copies = tee(own[0], len(runs) + 1)
    for row in zip(first, *map(partners, copies, runs), strict=True):
        if len({line and line.text for line in row}) > 1:
            yield Place(row[: len(own)]), Place(row[len(own) :])


@lru_cache(maxsize=1024)  # a search asks about each run many times
def lines_in(output: Output, found: tuple[Difference, ...]) -> list[Line | None]:
    """What another run printed in the place of each difference."""
    printed: dict[Difference, Line | None] = {}
    for first, own in grouped(found, lambda each: each.place.line.output).items():
        wanted = grouped(own, lambda each: each.place.line.at)
        for at, line in enumerate(islice(partners(first, output), max(wanted) + 1)):
            for each in wanted.get(at, ()):
                # Where one build prints nothing, whatever follows moves up into its place.
                if line and ((each.old and each.new) or line.is_like(each.place.line)):
                    printed[each] = line
    return list(map(printed.get, found))


def _of_lines(old: Sequence[tuple[str, ...]], new: Sequence[tuple[str, ...]]) -> Size:
    if len(old) != len(new):
        return "real"
    return max(map(_of_tokens, old, new), key=_SIZES.index, default="same")


def _of_tokens(old: tuple[str, ...], new: tuple[str, ...]) -> Size:
    if old == new or _are_versions(old[0], new[0]):
        return "same"
    if _is_steady(old) and _is_steady(new):
        return "same" if set(old) & set(new) else "rounding" if _close(old[0], new[0]) else "real"
    kinds = [{_value(token) is None for token in each} for each in (old, new)]
    if kinds != [{False}, {False}]:  # a number has become `nan`, say
        return "real" if kinds[0].isdisjoint(kinds[1]) else "same"
    low, high = sorted(
        ([abs(_value(token) or Decimal()) for token in each] for each in (old, new)), key=max
    )
    return "real" if min(high) > FAR_APART * max(*low, TINY / 10) else "same"


def _are_versions(first: str, second: str) -> bool:
    return isinstance(first, OwnVersion) and isinstance(second, OwnVersion)


def _is_steady(tokens: tuple[str, ...]) -> bool:
    return all(token == tokens[0] or _close(token, tokens[0]) for token in tokens)


def _close(first: str, second: str) -> bool:
    a, b = _value(first), _value(second)
    if a is None or b is None or all(text.lstrip("+-").isdigit() for text in (first, second)):
        return False
    largest = max(abs(a), abs(b))
    step = Decimal(1).scaleb(min(int(each.as_tuple().exponent) for each in (a, b)))
    in_last_digit = step * 10**LAST_DIGIT <= max(largest, 1) and abs(a - b) <= step
    return largest < TINY or abs(a - b) <= RTOL * largest or in_last_digit


def _value(token: str) -> Decimal | None:
    try:
        value = Decimal(token) if NUMBER.fullmatch(token) else None
    except InvalidOperation:
        return None
    return value if value is None or abs(value.adjusted()) < 1000 else None  # a hash, as 12e99999
