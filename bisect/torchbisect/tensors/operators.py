"""Follows a tensor that differs back through the operators that made it, to the first. No I/O."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Literal

from torchbisect.plumbing.grouping import grouped
from torchbisect.tensors.consistency import nearest
from torchbisect.tensors.differences import JUMP, Difference
from torchbisect.tensors.matching import (
    CERTAIN,
    MARGIN,
    QUIET,
    Match,
    exact_match,
    match,
    noise_of,
)
from torchbisect.tensors.recording import Key, Piece, Step, key_of
from torchbisect_workers.inside.tensors.protocol import GIVEN, Record

How = Literal[
    "inputs_agree",
    "inputs_differ",  # one was made before the part that was recorded
    "only_good",  # side runs it; for a recompute, that is the forward
    "only_bad",
    "uses",  # the parameter, whose gradient it computes rightly
    "makes",  # the term that is never reduced
]
Side = Literal["good", "bad"]
Judge = Callable[[Record], Match | None]  # how far one result is from the other side's, if known
_ONLY: dict[Side, How] = {"good": "only_good", "bad": "only_bad"}


@dataclass(frozen=True)
class Origin:
    record: Record  # of the operator
    how: How
    match: Match | None = None


class Graph:
    """The operators that one rank ran, each with a record for each of its results."""

    def __init__(self, step: Step, rank: int) -> None:
        own = (r for r in step.records if r["kind"] == "operator" and r["rank"] == rank)
        self.results = grouped(own, lambda record: record["made_by"])

    def first_differing(self, ends: Iterable[int], judge: Judge, limit: float) -> Origin | None:
        """The earliest that differs, among these and what they were made of."""
        differing: dict[int, Match] = {}
        consumers: dict[int, int] = {}
        todo: list[tuple[int, float]] = [(number, 0.0) for number in ends]
        seen = set()
        while todo:
            number, error = todo.pop()  # the size of the difference that it led to
            if number in seen or number not in self.results:
                continue
            seen.add(number)
            found = filter(None, map(judge, self.results[number]))
            worst = max(found, key=lambda each: each.times, default=None)
            if worst and worst.times > limit:
                differing[number], error = worst, worst.relative * worst.size
            elif worst and not limit * worst.noise * worst.size > error / JUMP > 0:
                continue  # else it is too coarse to show that error, and may have passed it on
            for source in self.results[number][0].get("inputs", ()):
                consumers.setdefault(source, number)
                todo.append((source, error))
        if not differing:
            return None
        first = min(differing)
        record = self.results[first][0]
        if record["operator"] == GIVEN and first in consumers:
            return Origin(self.results[consumers[first]][0], "inputs_differ", differing[first])
        return Origin(record, "inputs_agree", differing[first])

    def users_of(self, parameter: str) -> list[Record]:
        firsts = (results[0] for results in self.results.values())
        return [record for record in firsts if parameter in record.get("uses", ())]

    def backward_of(self, forward: Sequence[Record]) -> list[int]:
        numbers = {record["made_by"] for record in forward}
        return [n for n, results in self.results.items() if results[0].get("forward") in numbers]


def origin_of(
    difference: Difference, good: Step, bad: Step, nudged: Sequence[Step] | None
) -> Origin | None:
    """The operator to blame for a difference that these steps show. With no noise, bits count."""
    reading = difference.reading
    if difference.reason == "recompute":
        return _of_recompute(bad, reading.bad[0])
    if difference.reason == "unreduced":
        made = Graph(bad, reading.bad[0].rank).results.get(reading.bad[0].record["made_by"])
        return Origin(made[0], "makes") if made else None
    limit = min(MARGIN, max(QUIET, reading.match.times / JUMP))
    sides, found, fallback = TwoSides(good, bad, nudged, limit), [], None
    both: tuple[tuple[Side, Step, Sequence[Piece]], ...] = (
        ("bad", bad, reading.bad),
        ("good", good, reading.good),
    )
    for side, step, pieces in both:
        graph = Graph(step, pieces[0].rank)
        if difference.phase == "forward":
            ends = [piece.record["made_by"] for piece in pieces if piece.rank == pieces[0].rank]
        else:
            users = graph.users_of(reading.key.name)
            ends = graph.backward_of(users)
            fallback = fallback or (Origin(users[0], "uses") if users else None)
        if difference.reason in ("unreduced_gradient", "replicas"):
            continue
        if origin := graph.first_differing(ends, sides.judge(side), limit):
            is_shared = sides.runs_too(side, origin.record)
            found.append(origin if is_shared else replace(origin, how=_ONLY[side]))
    # If the bad side leaves an operator out, its own walk stops at the next one.
    return min(found, key=lambda origin: origin.how not in _ONLY.values(), default=fallback)


class TwoSides:
    def __init__(self, good: Step, bad: Step, nudged: Sequence[Step] | None, limit: float) -> None:
        self._results = {"good": good.of_kind("operator"), "bad": bad.of_kind("operator")}
        self._nudged, self._limit = nudged, limit
        self._by_module = {
            side: grouped(results, lambda key: (key.during, key.name))
            for side, results in self._results.items()
        }
        self._pair = cache(self._measure)
        self._scale = 1.0
        self._scale = self._backward_scale()

    def judge(self, side: Side) -> Judge:
        def judged(record: Record) -> Match | None:
            key = key_of(record)
            if key not in self._results[side]:
                return None
            partners = self._partners(side, key) or self._near(side, key)
            found = []
            for other in sorted(partners, key=lambda other: other != key):
                found.append(self._pair(*((key, other) if side == "good" else (other, key))))
                if found[-1] and found[-1].times <= self._limit:
                    return found[-1]
            best = min(filter(None, found), key=lambda each: each.times, default=None)
            if self._partners(side, key):
                # Sharded pieces of the right size may only have a layout that is not known.
                return None if best is None or (best.is_doubtful and best.is_same_size) else best
            if any(each and each.is_doubtful and each.is_same_size for each in found):
                return None
            return best and replace(best, factor=None)

        return judged

    def runs_too(self, side: Side, record: Record) -> bool:
        """Whether the other side runs that operator at that line."""
        return bool(self._partners(side, key_of(record)))

    def _near(self, side: Side, key: Key) -> list[Key]:
        """The other side's results in the same module, where other operators may do the same."""
        other = "bad" if side == "good" else "good"
        passes = ("forward", "recompute") if key.during != "backward" else ("backward",)
        return [k for each in passes for k in self._by_module[other].get((each, key.name), [])]

    def _partners(self, side: Side, key: Key) -> list[Key]:
        place = (key.operator, key.line, key.slot)
        return [k for k in self._near(side, key) if (k.operator, k.line, k.slot) == place]

    def _measure(self, ours: Key, theirs: Key) -> Match | None:
        good, bad = self._results["good"][ours], self._results["bad"][theirs]
        if self._nudged is None:
            return exact_match(good, bad)
        noise = noise_of(good, (run.tensors[ours] for run in self._nudged if ours in run.tensors))
        scales = {1.0, self._scale} if ours.during == "backward" else {1.0}
        found = (match(good, bad, noise, may_be_terms=True, scale=scale) for scale in scales)
        return min(filter(None, found), key=lambda each: each.times, default=None)

    def _backward_scale(self) -> float:
        """What undoes the factor with which the backward enters the model.

        The mean over a smaller batch gives one, and a later reduction takes it out again.
        """
        for key, pieces in self._results["good"].items():
            is_inside = key.during == "backward" and pieces[0].record["caller"] is not None
            if is_inside and key.operator != GIVEN and key in self._results["bad"]:
                first = self._measure(key, key)
                if first and (first.factor or first.times <= self._limit):
                    return 1 / first.factor if first.factor and first.times > self._limit else 1.0
        return 1.0


def _of_recompute(step: Step, end: Piece) -> Origin | None:
    results = step.of_kind("operator").items()
    forward = [
        (k, p) for k, own in results if k.during == "forward" for p in own if p.rank == end.rank
    ]
    known = {piece.bits for _, piece in forward}
    by_place = grouped(forward, lambda each: (each[0].operator, each[0].line))
    pieces = {id(piece.record): piece for _, own in results for piece in own}

    def judged(record: Record) -> Match | None:
        if (piece := pieces.get(id(record))) is None:
            return None
        if piece.bits in known:
            return Match(0.0, 0.0, 0.0)
        key = key_of(record)
        alike = forward if key.operator == GIVEN else by_place.get((key.operator, key.line), [])
        near = nearest(piece, [each for _, each in alike])
        return near if near.times <= QUIET else replace(near, times=CERTAIN)

    graph, made_by = Graph(step, end.rank), end.record["made_by"]
    origin = graph.first_differing([made_by], judged, MARGIN)
    if origin is None:  # it was made rightly, but the forward gave its operator something else
        later = (own[0] for own in graph.results.values() if own[0]["time"] >= end.record["time"])
        user = next((record for record in later if made_by in record.get("inputs", ())), None)
        return Origin(user, "inputs_differ") if user else None

    def inputs_of(record: Record) -> list[int]:
        sources = (r for number in record.get("inputs", ()) for r in graph.results.get(number, ()))
        return [pieces[id(source)].bits for source in sources if id(source) in pieces]

    key = key_of(origin.record)
    if not (twins := by_place.get((key.operator, key.line))):
        return replace(origin, how="only_bad")
    is_same = any(inputs_of(piece.record) == inputs_of(origin.record) for _, piece in twins)
    return replace(origin, how="inputs_agree" if is_same else "inputs_differ")
