"""How far apart one tensor is on two sides, however each has spread it over ranks and calls.

A plain tensor does not say how it is sharded. So each usual layout is tried, and the closest
counts: two fingerprints never agree by chance.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from operator import mul, sub
from statistics import fmean
from typing import Literal, NamedTuple

from torchbisect.plumbing.grouping import grouped
from torchbisect.tensors.recording import Piece, Values, size_of
from torchbisect_workers.inside.tensors.protocol import turns

MARGIN = 8.0  # times its noise, beyond which a tensor differs
QUIET = 2.0  # and up to which it is no worse than a nudged run
CERTAIN = 1e9  # in place of an infinite ratio, which JSON lacks
MOST_PARTNERS = 32  # that are tried for each piece, so that many calls cost no square of time
RIGHT_LAYOUT = 0.2  # a wrong one leaves a gap of about 1, so under this no other is tried
# Noise points every way, so little of it lies along the tensor itself, where a wrong factor does.
ALONG = 1 / 3

Layout = Literal[
    "same",  # both have the same pieces
    "tiled",  # one's lie side by side, in the order of their ranks
    "unordered",  # the rows are the same on average, in whatever order and however often
    "summed",  # one side's pieces are the terms of the other's sum or mean
]
Terms = (
    Literal["ranks", "calls"] | None
)  # over which the pieces may yet be summed; calls, ranks too
Cut = Literal["good", "bad"] | None  # the side that ended within the step, and may lack pieces


class Gap(NamedTuple):
    """Three measures of a difference, each relative to the tensor's size."""

    ordered: float = 0.0
    rows: float = 0.0  # in the sum of the rows, which shows an error that all of them share
    scale: float = 0.0


@dataclass(frozen=True)
class Match:
    times: float  # the noise
    relative: float
    noise: float
    size: float = 0.0  # of an element on the good side, as a root mean square
    factor: float | None = None  # if that is all the difference
    layout: Layout = "same"
    is_doubtful: bool = False  # the pieces may have a layout that was not tried
    is_same_size: bool = False
    time: float = 0.0  # on the good side, of the first call that differs


class View(NamedTuple):
    """A whole tensor, scaled as if it had one row."""

    ordered: Values | None
    mean: Values  # of its rows
    norm: float | None
    rounding: float
    time: float

    @property
    def size(self) -> float:
        return size_of(self.ordered or self.mean) if self.norm is None else self.norm

    def scaled(self, factor: float) -> "View":
        norm = None if self.norm is None else self.norm * abs(factor)
        ordered, mean = self.ordered and _times(self.ordered, factor), _times(self.mean, factor)
        return View(ordered, mean, norm, self.rounding * abs(factor), self.time)


class Option(NamedTuple):
    layout: Layout
    good: list[View]
    bad: list[View]


def exact_match(good: Sequence[Piece], bad: Sequence[Piece], cut: Cut = None) -> Match | None:
    """For runs whose arithmetic should be the same, so that any other bit is a difference."""
    ours, theirs = ({(p.shape, p.bits) for p in side} for side in (good, bad))
    if (cut == "bad" or ours <= theirs) and (cut == "good" or theirs <= ours):
        return Match(0.0, 0.0, 0.0, time=good[0].time)
    first = min((p.time for p in good if (p.shape, p.bits) not in theirs), default=good[0].time)
    near = match(good, bad, Gap(), cut=cut) or Match(0, 1.0, 0)
    return replace(near, times=CERTAIN, noise=0.0, is_doubtful=False, time=first)


def noise_of(good: Sequence[Piece], nudged: Iterable[Sequence[Piece]]) -> Gap:
    """How far the tensor moves when the starting weights do so by their rounding."""
    gaps, rows = [Gap()], _rows(good)
    for run in nudged:
        if [piece.shape for piece in run] == [piece.shape for piece in good]:
            pairs = zip(good, run, strict=True)
            gaps += [_gap(_view(old), _view(new), old.rows) for old, new in pairs]
        if len(good) > 1 or [piece.shape for piece in run] != [good[0].shape]:
            gap = _gap(_unordered([good]), _unordered([run]), rows)
            gaps.append(gap._replace(ordered=gap.rows) if len(gaps) == 1 else gap)
    return Gap(*map(max, zip(*gaps, strict=True)))


def match(
    good: Sequence[Piece],
    bad: Sequence[Piece],
    noise: Gap,
    *,
    terms: Terms = None,
    cut: Cut = None,
    scale: float = 1.0,
    in_order: bool = False,
) -> Match | None:
    """None if the two cannot be joined into one shape. `scale` multiplies the bad one."""
    rows, columns = _rows(good), max(piece.columns for piece in (*good, *bad))

    def best(options: Iterable[Option]) -> Match | None:
        scaled = (o._replace(bad=[view.scaled(scale) for view in o.bad]) for o in options)
        return closest(_matched(option, noise, rows, cut) for option in scaled)

    is_spread = any(len({p.bits for p in side}) > 1 for side in (good, bad))
    is_alike = _shapes(good) == _shapes(bad)
    if cut and not is_alike and _is_short(*((bad, good) if cut == "bad" else (good, bad))):
        return None
    found = best(_in_order(good, bad))
    is_doubtful = found is None or found.is_doubtful
    if is_doubtful and not in_order and not (is_alike and len({p.bits for p in good}) == 1):
        found = closest([found, best(_in_any_order(good, bad))])
    if terms and is_spread and (found is None or found.times > QUIET):
        summed = best(_as_terms(good, bad, terms))
        found = summed if summed and summed.times <= MARGIN else found
    if found is None:
        return None
    size = fmean(_view(piece).size for piece in good) / math.sqrt(columns or 1)
    is_doubtful = is_doubtful and (is_spread or not is_alike) and not is_laid_alike(good, bad)
    return replace(found, size=size, is_doubtful=is_doubtful)


def is_laid_alike(good: Sequence[Piece], bad: Sequence[Piece]) -> bool:
    ours, theirs = ([(p.rank, p.call, p.shape) for p in side] for side in (good, bad))
    return ours == theirs


def closest(matches: Iterable[Match | None]) -> Match | None:
    return min(filter(None, matches), key=lambda each: each.times, default=None)


def _shapes(pieces: Sequence[Piece]) -> set[tuple[int, int]]:
    return {(piece.rows, piece.columns) for piece in pieces}


def _rows(pieces: Sequence[Piece]) -> int:
    return sum({piece.bits: piece.rows for piece in pieces}.values())


def _is_short(cut: Sequence[Piece], whole: Sequence[Piece]) -> bool:
    distinct = {piece.bits: piece for piece in whole}.values()
    return sum(p.rows * p.columns for p in cut) < sum(p.rows * p.columns for p in distinct)


# Layouts


def _in_order(good: Sequence[Piece], bad: Sequence[Piece]) -> Iterator[Option]:
    ours, theirs = _views(good), _views(bad)
    if _shapes(good) == _shapes(bad):
        yield Option("same", ours, theirs)
    else:
        yield from (Option("tiled", ours, views) for views in _tilings(bad, good[0]))
        yield from (Option("tiled", views, theirs) for views in _tilings(good, bad[0]))


def _in_any_order(good: Sequence[Piece], bad: Sequence[Piece]) -> Iterator[Option]:
    width = max(piece.columns for piece in (*good, *bad))
    for ours in _by_columns(good, width):
        for theirs in _by_columns(bad, width):
            yield Option("unordered", [_unordered(ours)], [_unordered(theirs)])


def _as_terms(good: Sequence[Piece], bad: Sequence[Piece], over: Terms) -> Iterator[Option]:
    """Pieces that wait for a reduction: their mean, times a number that divides their count."""
    is_scalar = _shapes([*good, *bad]) == {(1, 1)}  # a loss is summed over microbatches too
    counts = [_terms(side, "calls" if is_scalar else over) for side in (good, bad)]
    if {piece.columns for piece in good} != {piece.columns for piece in bad} or max(counts) == 1:
        return
    is_alike = len(_shapes([*good, *bad])) == 1
    ours, theirs = (_mean(side) if is_alike else _unordered([side]) for side in (good, bad))
    # Rows that add up to nothing would agree with any others that do.
    if not is_alike and size_of(ours.mean) * math.sqrt(_rows(good)) < RIGHT_LAYOUT * ours.size:
        return
    for factor in {n / m for m in _divisors(counts[0]) for n in _divisors(counts[1])}:
        terms = theirs.scaled(factor)
        # Terms have a greater norm than their mean, unless they are one tensor with a wrong factor.
        is_factor = not is_scalar and math.isclose(ours.size, terms.size, rel_tol=0.01)
        if (factor == 1 and is_alike) or (factor != 1 and not is_factor):
            yield Option("summed", [ours._replace(norm=None)], [terms._replace(norm=None)])


def _terms(pieces: Sequence[Piece], over: Terms) -> int:
    """How many there may be. Copies are one."""
    first = pieces if over == "calls" else [p for p in pieces if p.call == pieces[0].call]
    return len(first) if len({piece.bits for piece in first}) > 1 else 1


def _divisors(number: int) -> list[int]:
    return [each for each in range(1, number + 1) if number % each == 0]


def _mesh_axes(size: int) -> Iterator[tuple[int, int]]:
    """The length and stride of each axis that a mesh of this size may have."""
    return ((n, stride) for n in _divisors(size)[1:] for stride in _divisors(size // n))


def _tilings(pieces: Sequence[Piece], like: Piece) -> Iterator[list[View]]:
    """Each way to lay the pieces side by side into copies of that shape."""
    for length, stride in _mesh_axes(len(pieces)):
        copies = grouped(enumerate(pieces), lambda p: (p[0] % stride, p[0] // stride // length))  # noqa: B023
        wholes = [_tiled([piece for _, piece in copy], like) for copy in copies.values()]
        if all(wholes):
            yield _views(filter(None, wholes))


def _tiled(parts: Sequence[Piece], like: Piece) -> Piece | None:
    heights, widths = [part.rows for part in parts], [part.columns for part in parts]
    if set(widths) == {like.columns} and sum(heights) == like.rows:
        offsets = [(sum(heights[:at]), 0) for at in range(len(parts))]
    elif set(heights) == {like.rows} and sum(widths) == like.columns:
        offsets = [(0, sum(widths[:at])) for at in range(len(parts))]
    else:
        return None
    placed, squares = list(zip(parts, offsets, strict=True)), [part.squares for part in parts]
    return replace(
        parts[0],
        shape=like.shape,
        ordered=_total(_turned(part.ordered, row, column) for part, (row, column) in placed),
        summed=_total(_turned(part.summed, 0, column) for part, (_, column) in placed),
        squares=None if None in squares else sum(filter(None, squares)),
        rounding=math.hypot(*(part.rounding for part in parts)),
        bits=hash(tuple(part.bits for part in parts)),
    )


def _by_columns(pieces: Sequence[Piece], width: int) -> Iterator[list[Sequence[Piece]]]:
    """Each way to deal the ranks into bands of columns that make up that width."""
    if all(piece.columns == width for piece in pieces):
        yield [pieces]
        return
    ranks = sorted({piece.rank for piece in pieces})
    for length, stride in _mesh_axes(len(ranks)):
        band_of = {rank: at // stride % length for at, rank in enumerate(ranks)}
        bands: list[Sequence[Piece]] = [
            [piece for piece in pieces if band_of[piece.rank] == at] for at in range(length)
        ]
        is_even = all(piece.columns == band[0].columns for band in bands for piece in band)
        if is_even and sum(band[0].columns for band in bands) == width:
            yield bands


def _unordered(bands: Sequence[Sequence[Piece]]) -> View:
    """The average row, which is the same for copies, shards and microbatches of one tensor."""
    means, squares, roundings, offset = [], 0.0, 0.0, 0
    for band in bands:
        rows = sum(piece.rows for piece in band) or 1
        means.append(_turned(_times(_total(p.summed for p in band), 1 / rows), 0, offset))
        squares += sum(piece.norm**2 for piece in band) / rows
        roundings += sum(piece.rounding**2 for piece in band) / rows
        offset += band[0].columns
    return View(None, _total(means), math.sqrt(squares), math.sqrt(roundings), bands[0][0].time)


def _mean(pieces: Sequence[Piece]) -> View:
    ordered = _times(_total(piece.ordered for piece in pieces), 1 / len(pieces))
    rows = pieces[0].rows or 1
    return _unordered([pieces])._replace(ordered=_times(ordered, rows**-0.5))


def _views(pieces: Iterable[Piece]) -> list[View]:
    """Without copies, and the earliest first."""
    distinct = grouped(pieces, lambda piece: (piece.shape, piece.bits, piece.ordered[0]))
    return sorted((_view(alike[0]) for alike in distinct.values()), key=lambda view: view.time)


def _view(piece: Piece) -> View:
    share = (piece.rows or 1) ** -0.5
    norm = None if piece.squares is None else piece.norm * share
    ordered, mean = _times(piece.ordered, share), _times(piece.summed, share * share)
    return View(ordered, mean, norm, piece.rounding * share, piece.time)


def _times(values: Values, factor: float) -> Values:
    return tuple(value * factor for value in values)


def _turned(values: Values, row: int, column: int) -> Values:
    return tuple(map(mul, values, turns(row, column))) if row or column else values


def _total(terms: Iterable[Values]) -> Values:
    return tuple(map(sum, zip(*terms, strict=True)))


# Distances


def _matched(option: Option, noise: Gap, rows: int, cut: Cut) -> Match:
    """By the piece that is furthest from all of the other side's."""

    def nearest(view: View, at: int, others: Sequence[View], is_good: bool) -> Match:
        partners = (others[(at + n) % len(others)] for n in range(min(len(others), MOST_PARTNERS)))
        pairs = [(view, other) if is_good else (other, view) for other in partners]
        first = _measured(*pairs[0], noise, rows)
        if first.times <= QUIET:  # as it nearly always is, which saves trying every pair
            return first
        return min((_measured(*pair, noise, rows) for pair in pairs), key=lambda m: m.times)

    found = []
    if cut != "bad":
        found += [nearest(view, at, option.bad, True) for at, view in enumerate(option.good)]
    if cut != "good" and (cut or len(option.bad) > 1):
        found += [nearest(view, at, option.good, False) for at, view in enumerate(option.bad)]
    worst = max(found, key=lambda each: each.times)
    first = min((each.time for each in found if each.times > QUIET), default=option.good[0].time)
    factor = worst.factor if all(is_same_factor(m.factor, worst.factor) for m in found) else None
    return replace(worst, layout=option.layout, time=first, factor=factor)


def is_same_factor(one: float | None, other: float | None) -> bool:
    """Whether both differ from 1 in the same way, to within a tenth of that."""
    return one is not None and other is not None and abs(one - other) <= 0.1 * abs(one - 1)


def _measured(good: View, bad: View, noise: Gap, rows: int) -> Match:
    size = good.size or bad.size
    if not size:
        return Match(0.0, 0.0, noise.ordered, time=good.time, is_same_size=True)
    floor = max(good.rounding, bad.rounding) / size
    white = max(noise.ordered, floor)
    shared = floor * size_of(good.mean) * math.sqrt(rows) / size
    limits = Gap(white, max(noise.rows, white, shared), max(noise.scale, ALONG * white, floor))

    def times(gap: Gap) -> float:
        return min(
            CERTAIN,
            max(each / (limit or 1 / CERTAIN) for each, limit in zip(gap, limits, strict=True)),
        )

    gap, factor = _gap(good, bad, rows), _factor(good, bad)
    # The sum of the rows makes much of an error that they share, so it gives no true size.
    by_rows = gap.rows * min(1, size / (size_of(good.mean) * math.sqrt(rows) or size))
    relative = max(gap.scale, gap.ordered if good.ordered else by_rows)
    is_factor = False
    if factor and times(gap) > QUIET:
        is_factor = times(_gap(good, bad.scaled(1 / factor), rows)) <= min(MARGIN, times(gap) / 3)
    # Rows in another order leave a wide gap or, if they are much alike, none in their sum.
    is_wide = gap.ordered > RIGHT_LAYOUT * size_of(good.ordered or ()) / size
    is_shuffled = gap.ordered > 0 and gap.rows < max(limits.rows, RIGHT_LAYOUT * gap.ordered)
    return Match(
        times(gap),
        abs(factor - 1) if is_factor else relative,
        white,
        factor=factor if is_factor else None,
        is_doubtful=not is_factor and times(gap) > QUIET and (is_wide or is_shuffled),
        is_same_size=gap.scale <= MARGIN * limits.scale and None not in (good.norm, bad.norm),
        time=good.time,
    )


def _gap(good: View, bad: View, rows: int) -> Gap:
    size = good.size or bad.size
    if not size:
        return Gap()
    ordered = _distance(good.ordered, bad.ordered) if good.ordered and bad.ordered else 0.0
    if good.norm is not None and bad.norm is not None:
        scale = abs(good.norm - bad.norm) / size
    else:
        scale = abs(_along(good, bad) - 1) if good.ordered else 0.0
    return Gap(ordered / size, _distance(good.mean, bad.mean) * math.sqrt(rows) / size, scale)


def _distance(one: Values, other: Values) -> float:
    return size_of(list(map(sub, one, other)))


def _along(good: View, bad: View) -> float:
    """The multiple of the good one that is nearest to the bad one."""
    ours, theirs = (
        (good.ordered, bad.ordered) if good.ordered and bad.ordered else (good.mean, bad.mean)
    )
    inner = sum((a.conjugate() * b).real for a, b in zip(ours, theirs, strict=True))
    return inner / (sum(abs(value) ** 2 for value in ours) or math.inf)


def _factor(good: View, bad: View) -> float:
    along = _along(good, bad)
    return math.copysign(bad.norm / good.norm, along) if good.norm and bad.norm else along
