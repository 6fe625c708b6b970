"""Follows a tensor that differs back through the operators that made it, to the first. No I/O."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Literal, NamedTuple

from torchbisect.plumbing.grouping import grouped
from torchbisect.tensors.consistency import nearest
from torchbisect.tensors.differences import JUMP, Difference, Reason, limit_for
from torchbisect.tensors.matching import (
    QUIET,
    Match,
    Terms,
    closest,
    exact_match,
    is_laid_alike,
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
    "changes",  # the gradient, after the backward
    "makes",  # the term that is never reduced
]
Side = Literal["good", "bad"]
_ONLY: dict[Side, How] = {"good": "only_good", "bad": "only_bad"}
_MAKERS: dict[Reason, How] = {"unreduced": "makes", "adjusted": "changes"}
NEAR_MISS = 0.5  # relative. Two results that are nearer than this are meant to be the same.

Standing = Literal[
    "agrees",  # the other side has this result
    "differs",  # from what the other side has in its place
    "own",  # the other side has nothing like it, which may be another way to the same end
    "unknown",
]


class Verdict(NamedTuple):
    standing: Standing
    error: float = 0.0  # in each element. If it agrees, the largest that could have gone unseen


Judge = Callable[[Record], Verdict]


@dataclass(frozen=True)
class Origin:
    record: Record  # of the operator
    how: How


class Graph:
    """The operators that one rank ran, each with a record for each of its results."""

    def __init__(self, step: Step, rank: int) -> None:
        own = (r for r in step.records if r["kind"] == "operator" and r["rank"] == rank)
        self.results = grouped(own, lambda record: record["made_by"])

    def inputs(self, number: int) -> list[int]:
        return [each for each in self.results[number][0].get("inputs", ()) if each in self.results]

    def origin(self, ends: Sequence[int], judge: Judge) -> Origin | None:
        """The operator at which these results begin to differ."""

        @cache
        def verdict(number: int) -> Verdict:
            order = ("differs", "own", "agrees", "unknown")
            return min(map(judge, self.results[number]), key=lambda v: order.index(v.standing))

        ends = [number for number in ends if number in self.results]
        first, consumers = self._first_differing(ends, verdict)
        # A module's edge is known to differ. A gradient may have gone wrong after its operators.
        is_edge = all(self.results[number][0]["during"] != "backward" for number in ends)
        doubtful = ("own", "unknown") if is_edge else ("own",)
        unproven = (number for number in ends if verdict(number).standing in doubtful)
        if first is None and (first := max(unproven, default=None)) is None:
            return None
        if self._is_given(first):
            user = consumers.get(first)
            return None if user is None else Origin(self.results[user][0], "inputs_differ")
        return Origin(self.results[self._branching(first, verdict)][0], "inputs_agree")

    def _is_given(self, number: int) -> bool:
        return self.results[number][0]["operator"] == GIVEN

    def _first_differing(
        self, ends: Sequence[int], verdict: Callable[[int], Verdict]
    ) -> tuple[int | None, dict[int, int]]:
        """The earliest among these and what they were made of, and what each of those went into."""
        differing, seen, consumers = [], set(), dict[int, int]()
        todo = [(number, 0.0) for number in ends]  # each with the error that it led to
        while todo:
            number, error = todo.pop()
            if number in seen:
                continue
            seen.add(number)
            standing, own_error = verdict(number)
            if standing == "differs":
                differing.append(number)
                error = own_error
            elif standing == "agrees" and not own_error > error / JUMP > 0:
                continue  # else it is too coarse to show that error, and may have passed it on
            during = self.results[number][0]["during"]
            for source in self.inputs(number):
                made = self.results[source][0]
                # A module's forward has agreed at its edges. The code of the loss has none.
                if made["during"] == during or made["caller"] is None:
                    consumers.setdefault(source, number)
                    todo.append((source, error if made["during"] == during else 0))
        return min(differing, default=None), consumers

    def _branching(self, first: int, verdict: Callable[[int], Verdict]) -> int:
        """Where the side's own way to this operator leaves what both have, if it has such a way."""
        own, todo = {first}, [first]
        while todo:
            for source in set(self.inputs(todo.pop())) - own:
                if verdict(source).standing == "own" and not self._is_given(source):
                    own.add(source)
                    todo.append(source)
        shared = (n for n in own if any(verdict(s).standing == "agrees" for s in self.inputs(n)))
        return min(shared, default=min(own))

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
    if how := _MAKERS.get(difference.reason):
        made = Graph(bad, reading.bad[0].rank).results.get(reading.bad[0].record["made_by"])
        return Origin(made[0], how) if made else None
    limit = limit_for(reading.match.times)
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
        if difference.reason in ("unreduced_gradient", "no_gradient", "replicas"):
            continue
        if origin := graph.origin(ends, partial(sides.judge, side)):
            is_shared = sides.runs_too(side, origin.record)
            found.append(origin if is_shared else replace(origin, how=_ONLY[side]))
    # If the bad side leaves an operator out, its own walk stops at the next one.
    return min(found, key=lambda origin: origin.how not in _ONLY.values(), default=fallback)


class TwoSides:
    def __init__(self, good: Step, bad: Step, nudged: Sequence[Step] | None, limit: float) -> None:
        self._results = {"good": good.of_kind("operator"), "bad": bad.of_kind("operator")}
        self._nudged, self._limit = nudged, limit
        self._by_module = {"good": _by_module(good), "bad": _by_module(bad)}
        self._epsilon = max(good.epsilon, bad.epsilon)
        self._pair = cache(self._measure)
        self._scale = 1.0
        self._scale = self._backward_scale()

    def judge(self, side: Side, record: Record) -> Verdict:
        key = key_of(record)
        if key not in self._results[side] or "fingerprint" not in record:
            return Verdict("unknown")
        partners, found = self._partners(side, key), dict[Key, Match]()
        for other in sorted(self._near(side, key), key=lambda k: (k != key, k not in partners)):
            if each := self._pair(*((key, other) if side == "good" else (other, key))):
                if each.times <= self._limit:
                    return Verdict("agrees", self._limit * each.noise * each.size)
                found[other] = each
        # Pieces of the right size may only have a layout that is not known, and an index is often
        # into its own rank's piece.
        is_index = not record["fingerprint"]["epsilon"]
        telling = {
            k: m for k, m in found.items() if not (m.is_doubtful and (m.is_same_size or is_index))
        }
        twins = [m for k, m in telling.items() if k in partners]
        near = [m for m in telling.values() if m.factor or m.relative < NEAR_MISS]
        if best := min(twins or near, key=lambda each: each.relative, default=None):
            return Verdict("differs", best.relative * best.size)
        return Verdict("unknown" if partners or is_index or len(telling) < len(found) else "own")

    def runs_too(self, side: Side, record: Record) -> bool:
        """Whether the other side runs that operator at that line."""
        return bool(self._partners(side, key_of(record)))

    def _near(self, side: Side, key: Key) -> list[Key]:
        """The other side's results in the same module, where other operators may do the same."""
        other = "bad" if side == "good" else "good"
        passes = ("forward", "recompute") if key.during != "backward" else ("backward",)
        return [k for each in passes for k in self._by_module[other].get((each, key.name), ())]

    def _partners(self, side: Side, key: Key) -> list[Key]:
        place = (key.name, key.operator, key.line, key.slot)
        return [k for k in self._near(side, key) if (k.name, k.operator, k.line, k.slot) == place]

    def _measure(self, ours: Key, theirs: Key) -> Match | None:
        good, bad = self._results["good"][ours], self._results["bad"][theirs]
        if self._nudged is None:
            return exact_match(good, bad)
        # A cast to a coarser type than the run's is a difference, and no rounding to allow for.
        bad = [replace(p, rounding=min(p.rounding, p.norm * self._epsilon)) for p in bad]
        noise = noise_of(good, (run.tensors[ours] for run in self._nudged if ours in run.tensors))
        scales = {1.0, self._scale} if ours.during == "backward" else {1.0}
        over: Terms = "calls" if ours.during == "backward" else "ranks"
        in_order = is_laid_alike(good, bad)  # so an operator that only moves rows is seen
        return closest(
            match(good, bad, noise, terms=over, scale=s, in_order=in_order) for s in scales
        )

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


def _by_module(step: Step) -> dict[tuple[str, str], dict[Key, None]]:
    """For each pass and module, the results that its operators make or take."""
    measured = [r for r in step.records if r["kind"] == "operator" and key_of(r) in step.tensors]
    made = grouped(measured, lambda record: (record["rank"], record["made_by"]))
    found: dict[tuple[str, str], dict[Key, None]] = {}
    for record in measured:
        taken = (r for n in record.get("inputs", ()) for r in made.get((record["rank"], n), ()))
        own = found.setdefault((record["during"], record["caller"] or ""), {})
        own.update(dict.fromkeys(map(key_of, (record, *taken))))
    return found


def _of_recompute(step: Step, end: Piece) -> Origin | None:
    results = step.of_kind("operator").items()
    forward = [
        (k, p) for k, own in results if k.during == "forward" for p in own if p.rank == end.rank
    ]
    known = {piece.bits for _, piece in forward}
    by_place = grouped(forward, lambda each: (each[0].operator, each[0].line))
    pieces = {id(piece.record): piece for _, own in results for piece in own}

    def judge(record: Record) -> Verdict:
        if (piece := pieces.get(id(record))) is None:
            return Verdict("unknown")
        key = key_of(record)
        alike = forward if key.operator == GIVEN else by_place.get((key.operator, key.line), [])
        if piece.bits in known or nearest(piece, [each for _, each in alike]).times <= QUIET:
            return Verdict("agrees")
        return Verdict("differs")

    graph, made_by = Graph(step, end.rank), end.record["made_by"]
    origin = graph.origin([made_by], judge)
    if origin is None:  # it was made rightly, but the forward gave its operator something else
        later = (own[0] for own in graph.results.values() if own[0]["time"] >= end.record["time"])
        users = (r for r in later if r.get("inputs") and (made_by < 0 or made_by in r["inputs"]))
        return next((Origin(record, "inputs_differ") for record in users), None)

    def inputs_of(record: Record) -> list[int]:
        sources = (r for number in record.get("inputs", ()) for r in graph.results.get(number, ()))
        return [pieces[id(source)].bits for source in sources if id(source) in pieces]

    key = key_of(origin.record)
    if not (twins := by_place.get((key.operator, key.line))):
        return replace(origin, how="only_bad")
    is_same = any(inputs_of(piece.record) == inputs_of(origin.record) for _, piece in twins)
    return replace(origin, how="inputs_agree" if is_same else "inputs_differ")
