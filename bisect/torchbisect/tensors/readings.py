"""Measures every tensor of one step on two sides, and sets aside those that tell nothing."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from statistics import median
from typing import Literal, NamedTuple

from torchbisect.plumbing.grouping import grouped
from torchbisect.tensors.matching import (
    QUIET,
    Cut,
    Gap,
    Match,
    Terms,
    closest,
    exact_match,
    is_laid_alike,
    match,
    noise_of,
)
from torchbisect.tensors.recording import Key, Piece, Step, is_within, key_of

EDGES = ("input", "output")
GRADIENTS = ("gradient", "applied")
# A few elements give a poor measure of their own noise: one flipped sign under Adam outweighs it.
# A tensor of this many is given at least the noise that is usual for its kind, and a smaller more.
FEW_ELEMENTS = 64
# A gradient that should be zero has more noise than the first, and less of the usual size.
MOSTLY_NOISE, SLIGHT = 0.25, 0.1

Why = Literal["one_side", "unreadable", "unseen", "layout", "only_noise", "too_many"]


class Reading(NamedTuple):
    key: Key
    match: Match
    good: Sequence[Piece]
    bad: Sequence[Piece]


@dataclass
class Readings:
    by_key: dict[Key, Reading] = field(default_factory=dict)
    left_out: dict[Key, Why] = field(default_factory=dict)

    def of(self, *kinds: str) -> list[Reading]:
        return [reading for key, reading in self.by_key.items() if key.kind in kinds]

    def leave_out(self, key: Key, why: Why) -> None:
        self.by_key.pop(key, None)
        self.left_out[key] = why


class Measurer:
    """It remembers which rank has which parameters, and those whose layout is unknown."""

    def __init__(self, *, is_exact: bool) -> None:
        self._is_exact = is_exact
        self._owned: dict[int, set[str]] = {}  # on the bad side
        self._unjoinable: set[str] = set()
        self._stage_of = cache(self._parameters_within)

    def measure(self, good: Step, bad: Step, nudged: Sequence[Step], cut: Cut) -> Readings:
        for record in (record for record in bad.records if record["kind"] == "start"):
            self._owned.setdefault(record["rank"], set()).add(record["name"])
            self._stage_of.cache_clear()
        ours, theirs = _compared(good, bad), _compared(bad, good)
        theirs = {_in_same_mode(key, ours, theirs): pieces for key, pieces in theirs.items()}
        # A model that is first used later may have been trained by then, as an average is.
        noise = _noise(ours, [_compared(run, run) for run in nudged], is_first=good.number == 1)
        found = Readings()
        for key in ours | theirs:
            if key not in ours or key not in theirs:
                found.leave_out(key, "one_side")
            elif key.kind not in EDGES and key.name in self._unjoinable:
                found.leave_out(key, "layout")
            elif each := self._match(key, ours[key], theirs[key], noise[key], cut):
                found.by_key[key] = Reading(key, each, ours[key], theirs[key])
            else:
                found.leave_out(key, "layout")
        _without_unrecorded(found, good, bad)
        if not self._is_exact:
            _without_pure_noise(found)
            _without_other_layouts(found)
        unknown = (key for key, why in found.left_out.items() if why == "layout")
        self._unjoinable.update(key.name for key in unknown if key.kind == "start")
        for reading in found.of(*GRADIENTS, "update"):
            if reading.key.name in self._unjoinable:
                found.leave_out(reading.key, "layout")
        return found

    def _match(
        self, key: Key, good: list[Piece], bad: list[Piece], noise: Gap, cut: Cut
    ) -> Match | None:
        if self._is_exact:
            return exact_match(good, bad, cut)
        options = [bad]
        if key.kind in EDGES:  # a module that spans pipeline stages has other edges on each
            stages = grouped(bad, lambda piece: self._stage_of(piece.rank, key.name))
            options += stages.values() if len(stages) > 1 else []
        terms: Terms = "ranks" if key.kind in (*EDGES, "gradient") else None
        best = closest(match(good, each, noise, terms=terms, cut=cut) for each in options)
        if best is None and len(good) == len(bad) == 1 and not cut and key.kind in EDGES:
            return exact_match(good, bad)  # it has another shape
        return best

    def _parameters_within(self, rank: int, module: str) -> frozenset[str]:
        return frozenset(name for name in self._owned.get(rank, ()) if is_within(name, module))


def _in_same_mode(key: Key, ours: Collection[Key], theirs: Collection[Key]) -> Key:
    """A call that is made in training mode on one side only is still the same call."""
    other = key._replace(training=not key.training)
    return other if key not in ours and other in ours and other not in theirs else key


def _without_unrecorded(found: Readings, good: Step, bad: Step) -> None:
    records = (*good.records, *bad.records)
    for record in records:
        if "text" in record and _is_compared(key := key_of(record)):
            found.leave_out(key, "unreadable")
    called = {record["name"] for record in records if record["kind"] in EDGES}
    for key in good.of_kind("start"):
        if (owner := key.name.rpartition(".")[0]) not in called:
            found.leave_out(Key("output", owner), "unseen")
    if good.facts("skipped") or bad.facts("skipped"):  # so each may have stopped at other data
        for key, _, ours, theirs in found.of(*EDGES):
            if not key.training and not is_laid_alike(ours, theirs):
                found.leave_out(key, "too_many")


def _is_compared(key: Key) -> bool:
    return key.kind in ("start", "loss", *GRADIENTS) or (
        key.kind in EDGES and key.during == "forward"
    )


def _compared(step: Step, other: Step) -> dict[Key, list[Piece]]:
    """The step's tensors. A gradient that is None is zero, in the shape of the other side's."""
    found = {key: pieces for key, pieces in step.tensors.items() if _is_compared(key)}
    for record in step.records:
        if record["kind"] == "applied" and "fingerprint" not in record and "text" not in record:
            key = key_of(record)
            if key not in found and key in other.tensors:
                found[key] = [_zero(other.tensors[key][0])]
    return found | step.updates


def _zero(like: Piece) -> Piece:
    zeros = (0j,) * len(like.ordered)
    return replace(like, ordered=zeros, summed=zeros, squares=0.0, rounding=0.0, bits=0)


def _noise(
    good: dict[Key, list[Piece]], nudged: Sequence[dict[Key, list[Piece]]], *, is_first: bool
) -> dict[Key, Gap]:
    noise = {key: noise_of(own, (r[key] for r in nudged if key in r)) for key, own in good.items()}
    if is_first:  # the starting weights are to be equal, and not only as close as nudged ones
        noise.update((key, Gap()) for key in good if key.kind == "start")
    computed = (key for key, gap in noise.items() if any(gap))
    for keys in grouped(computed, lambda key: key.kind).values():
        usual = median(noise[key].ordered for key in keys)
        for key in keys:
            elements = good[key][0].rows * good[key][0].columns or 1
            least = usual * math.sqrt(FEW_ELEMENTS / elements)
            noise[key] = noise[key]._replace(ordered=max(noise[key].ordered, least))
    return noise


def _without_pure_noise(found: Readings) -> None:
    """Leave out gradients such as that of attention's key bias, and what Adam makes of them."""
    gradients = found.of(*GRADIENTS)
    usual = median(reading.match.size for reading in gradients) if gradients else 0
    for key, each, _, bad in gradients:
        largest = max(piece.norm / math.sqrt(piece.rows * piece.columns or 1) for piece in bad)
        is_noise = each.noise > MOSTLY_NOISE or (not each.size and largest)
        if is_noise and max(each.size, largest) < SLIGHT * usual:
            found.leave_out(key, "only_noise")
            if key._replace(kind="update") in found.by_key:
                found.leave_out(key._replace(kind="update"), "only_noise")


def _without_other_layouts(found: Readings) -> None:
    """Leave out each mismatch of sharded pieces that nothing after it bears out."""
    outputs = grouped(found.of("output"), lambda reading: reading.key.name)
    callers = {r.key.name: r.good[0].record["caller"] for r in found.of(*EDGES)}
    final = [r for r in found.of("output") if callers[r.key.name] is None]
    learnt = found.of("applied") or found.of("update") or found.of("gradient")

    def witnesses(key: Key) -> Iterator[Sequence[Reading]]:
        if key.training or key.kind == "start":  # an evaluation leaves no trace in them
            yield learnt
        if key.kind == "start":
            yield final
        seen, name = set(), key.name if key.kind in EDGES else None
        while name is not None and name not in seen:
            seen.add(name)
            yield [reading for reading in outputs.get(name, ()) if reading.key != key]
            name = callers.get(name)

    for key, each, _, _ in found.of("start", *EDGES):
        if each.is_doubtful and each.times > QUIET:
            is_harmless = any(all(r.match.times <= QUIET for r in w) for w in witnesses(key) if w)
            is_rearranged = key.kind == "start" and each.is_same_size and each.layout != "same"
            if is_harmless or is_rearranged:
                found.leave_out(key, "layout")
