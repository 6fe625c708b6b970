"""Checks one run against itself, bit for bit: each recompute and each replica. No I/O."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from torchbisect.plumbing.grouping import grouped
from torchbisect.tensors.differences import Difference
from torchbisect.tensors.matching import CERTAIN, MARGIN, Gap, Match, match
from torchbisect.tensors.readings import EDGES, Reading
from torchbisect.tensors.recording import Key, Piece, Step


def recompute_difference(step: Step, *, has_checkpoint_error: bool) -> Difference | None:
    """The first tensor of a recompute that the forward never had."""
    own = (
        (key, piece)
        for key, pieces in step.tensors.items()
        if key.kind in (*EDGES, "saved")
        for piece in pieces
    )
    by_pass = grouped(own, lambda each: each[0].during)
    forward = by_pass.get("forward", [])
    known = {(_role(key), piece.rank, piece.bits) for key, piece in forward}
    shapes = {piece.shape for _, piece in forward if piece.record["computed"]}
    roles = {_role(key) for key, _ in forward}
    for key, piece in sorted(by_pass.get("recompute", []), key=lambda each: each[1].record["time"]):
        # Autograd also saves running statistics and scratch space, which no gradient depends on.
        matters = has_checkpoint_error or piece.record["computed"] or piece.shape in shapes
        role = _role(key)
        if matters and role in roles and (role, piece.rank, piece.bits) not in known:
            alike = [p for k, p in forward if _role(k) == role and p.rank == piece.rank]
            near = nearest(piece, alike)
            # Without autograd a forward may use other kernels, which only round differently.
            if near.times > MARGIN or has_checkpoint_error:
                name = (key.kind == "input" and piece.record["caller"]) or key.name
                return Difference(
                    step.number, "recompute", name, Reading(key, near, alike, [piece])
                )
    return None


def _role(key: Key) -> tuple[str, ...]:
    """A recompute runs outside the modules that held its forward, so what it saves has no name."""
    return (key.kind,) if key.kind == "saved" else (key.kind, key.name, key.slot)


def nearest(piece: Piece, others: Sequence[Piece]) -> Match:
    matches = (match([other], [piece], Gap()) for other in others if other.shape == piece.shape)
    found = min(filter(None, matches), key=lambda m: m.relative, default=Match(CERTAIN, 1.0, 0.0))
    return replace(found, noise=0.0)


class Replicas:
    """A DTensor says where it is replicated. Of plain parameters, those that start equal are."""

    def __init__(self) -> None:
        self._copies: dict[str, list[list[int]]] = {}  # for each parameter, the ranks of each value
        self.sharded: set[str] = set()  # those of which no two ranks start alike

    def difference(self, step: Step) -> Difference | None:
        self._learn(step.of_kind("start"))
        found = sorted(self._unequal(step), key=lambda reading: reading.good[0].time)
        if not found:
            return None
        first = found[0]
        count = sum(reading.key.kind == first.key.kind for reading in found)
        among = len(step.of_kind(first.key.kind))
        name = None if 1 < count == among else first.key.name
        return Difference(step.number, "replicas", name, first, count, among)

    def _learn(self, starts: dict[Key, list[Piece]]) -> None:
        for key, pieces in starts.items():
            alike = grouped(pieces, lambda piece: (piece.shape, piece.bits)).values()
            self._copies[key.name] = [[p.rank for p in group] for group in alike if len(group) > 1]
            if len(pieces) > 1 and not self._copies[key.name] and not pieces[0].is_declared:
                self.sharded.add(key.name)
        # The shards of a bias that starts as zeros are equal too, so each goes by its module.
        split = {name.rpartition(".")[0] for name in self.sharded}
        self.sharded.update(key.name for key in starts if key.name.rpartition(".")[0] in split)

    def _unequal(self, step: Step) -> Iterator[Reading]:
        for key, pieces in step.tensors.items():
            for one, *others in self._groups(key, pieces):
                if other := next((piece for piece in others if piece.bits != one.bits), None):
                    yield Reading(key, nearest(other, [one]), [one], [other])
                    break

    def _groups(self, key: Key, pieces: Sequence[Piece]) -> list[list[Piece]]:
        """The sets of pieces that must be equal."""
        if key.kind not in ("start", *EDGES, "applied", "weight"):
            return []
        if pieces[0].is_declared:
            # Copies are those on one mesh. The terms of a sum that is not yet reduced are none.
            whole = (piece for piece in pieces if piece.squares is not None)
            meshes = grouped(whole, lambda p: (p.call, p.record["fingerprint"]["whole"].split()[0]))
            return list(meshes.values())
        if key.kind in EDGES or key.name in self.sharded:
            return []
        groups = (
            [p for p in pieces if p.rank in ranks] for ranks in self._copies.get(key.name, ())
        )
        return [group for group in groups if group]
