"""A run's tensors, read one step at a time, with each known sharding put back together."""

import base64
import gzip
import math
import struct
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby, zip_longest
from operator import add, itemgetter, sub
from pathlib import Path
from typing import NamedTuple

import msgspec

from torchbisect.plumbing.grouping import grouped
from torchbisect.tensors.probing import FLOAT32, FLOAT64
from torchbisect_workers.inside.tensors.protocol import WIDTH, Fact, Record
from torchbisect_workers.types import TENSOR_RECORDING

Values = tuple[complex, ...]


class Key(NamedTuple):
    """What a tensor is called on every rank, and on both sides."""

    kind: str  # a record's, or `update` for the change of a weight over one step
    name: str
    during: str = ""
    slot: str = ""
    turn: int = 0
    training: bool = False
    operator: str = ""
    line: tuple[object, ...] = ()  # of an operator


@dataclass(frozen=True)
class Piece:
    """What one rank had of a tensor in one call. It may be all of it, a copy, or a part."""

    record: Record
    call: int  # among this step's, on its rank
    time: float  # at which the first rank came to this call
    shape: tuple[int, ...]
    ordered: Values
    summed: Values  # over its rows, so the same in whatever order those are
    squares: float | None
    rounding: float  # the distance that its type's precision leaves open
    bits: int
    is_finite: bool = True
    is_declared: bool = False  # its sharding is known, so it is whole

    @property
    def rank(self) -> int:
        return self.record["rank"]

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def columns(self) -> int:
        return self.shape[-1] if self.shape else 1

    @property
    def norm(self) -> float:
        return size_of(self.ordered) if self.squares is None else math.sqrt(self.squares)


def size_of(values: Sequence[complex]) -> float:
    """The norm of the tensor that has this fingerprint, roughly."""
    return math.hypot(*map(abs, values)) / math.sqrt(WIDTH)


@dataclass
class Step:
    number: int
    records: list[Record]
    ranks: int  # that have recorded anything in the run
    updates: dict[Key, list[Piece]] = field(default_factory=dict)
    is_renamed: bool = False  # so the job itself knows some modules by other names

    @cached_property
    def tensors(self) -> dict[Key, list[Piece]]:
        """The pieces of each, by rank and then by call."""
        measured = (record for record in self.records if "fingerprint" in record)
        pieces = {key: _pieces(own) for key, own in grouped(measured, key_of).items()}
        return {key: own for key, own in pieces.items() if own}

    @property
    def is_complete(self) -> bool:
        return len(self.facts("stepped")) == self.ranks

    @property
    def epsilon(self) -> float:
        """That of the coarsest type in which it computes, apart from inside a module."""
        edges = (record for record in self.records if record["kind"] != "operator")
        types = (r["fingerprint"]["epsilon"] for r in edges if "fingerprint" in r)
        return max([*types, *(float(r["text"]) for r in self.facts("autocast"))], default=0)

    def facts(self, name: Fact) -> list[Record]:
        return [r for r in self.records if r["kind"] == "fact" and r["name"] == name]

    def of_kind(self, kind: str) -> dict[Key, list[Piece]]:
        return {key: pieces for key, pieces in self.tensors.items() if key.kind == kind}


def key_of(record: Record) -> Key:
    kind, during, slot = record["kind"], record.get("during", ""), record.get("slot", "")
    turn, training = record.get("turn", 0), record.get("training", False)
    key = Key(kind, record.get("name", ""), during, slot, turn, training)
    if kind != "operator":
        return key
    line = tuple(record["frames"][0][:2]) if record["frames"] else ()
    return key._replace(name=record["caller"] or "", operator=record["operator"], line=line)


def steps(folder: str) -> Iterator[Step]:
    """The steps that the probe in this folder recorded. Only one is in memory at a time."""
    files = [own[-1] for own in _by_rank(folder)]
    ranks = [(list(own) for _, own in groupby(_records(f), itemgetter("step"))) for f in files]
    for number, parts in enumerate(zip_longest(*ranks, fillvalue=list[Record]()), 1):
        yield Step(number, [record for part in parts for record in part], len(files))


def other_processes(folder: str) -> int:
    """How many had a model, and were passed over for a busier one of their rank."""
    return sum(len(own) - 1 for own in _by_rank(folder))


def _by_rank(folder: str) -> list[list[Path]]:
    """The processes that have a model, the busiest last. The others launch them, or load data."""
    found: dict[int, list[Path]] = {}
    paths = Path(folder).glob(TENSOR_RECORDING) if folder else []
    for path in sorted(paths, key=lambda path: path.stat().st_size):
        telling = (r for r in _records(path) if r["kind"] == "start" or r.get("name") == "stepped")
        if record := next(telling, None):
            found.setdefault(record["rank"], []).append(path)
    return [found[rank] for rank in sorted(found)]


def _records(path: Path) -> Iterator[Record]:
    # A kill may have cut the last line, and all before it stands.
    with suppress(msgspec.DecodeError, EOFError, zlib.error), gzip.open(path) as file:
        yield from map(msgspec.json.decode, file)


def _pieces(records: Sequence[Record]) -> list[Piece]:
    calls, numbered = Counter[int](), []
    for record in records:
        numbered.append((calls[record["rank"]], record))
        calls[record["rank"]] += 1
    if records[0]["kind"] == "gradient":  # only that after the last backward is complete
        numbered = [(0, record) for call, record in numbered if call == calls[record["rank"]] - 1]
    pieces = []
    for call, own in grouped(numbered, itemgetter(0)).items():
        began = min(record["time"] for _, record in own)
        wholes = grouped((r for _, r in own), lambda r: r["fingerprint"]["whole"] or r["rank"])
        complete = (
            each for each in wholes.values() if len(each) == each[0]["fingerprint"]["shards"]
        )
        pieces += [_whole(shards, call, began) for shards in complete]
    return sorted(pieces, key=lambda piece: (piece.rank, piece.call))


def _whole(shards: Sequence[Record], call: int, began: float) -> Piece:
    prints, values = [record["fingerprint"] for record in shards], [0j] * (2 * WIDTH)
    for each in prints:
        doubles = struct.unpack(f"<{4 * WIDTH}d", base64.b64decode(each["values"]))
        values = list(map(add, values, map(complex, doubles[::2], doubles[1::2])))
    first, squares = prints[0], [each["squares"] for each in prints]
    piece = Piece(
        shards[0],
        call,
        began,
        tuple(first["shape"]),
        ordered=tuple(values[:WIDTH]),
        summed=tuple(values[WIDTH:]),
        squares=None if None in squares else sum(filter(None, squares)),
        rounding=0,
        bits=hash(tuple(each["bits"] for each in prints)),
        is_finite=not any(each["nonfinite"] for each in prints),
        is_declared=bool(first["whole"]),
    )
    # Rounding to a type errs by a quarter of its epsilon, and the fingerprint's own sums by 4.
    arithmetic = FLOAT64 if first["epsilon"] == FLOAT64 else FLOAT32
    return replace(piece, rounding=piece.norm * max(first["epsilon"] / 4, 4 * arithmetic))


def with_updates(run: Iterator[Step]) -> Iterator[Step]:
    """Each step with the change in each weight, which shows far more than the weight itself."""
    latest: dict[str, list[Piece]] = {}
    for step in run:
        latest.update((key.name, pieces) for key, pieces in step.of_kind("start").items())
        for key, pieces in step.of_kind("weight").items():
            earlier = {piece.rank: piece for piece in latest.get(key.name, ())}
            pairs = [(piece, earlier.get(piece.rank)) for piece in pieces]
            changes = [_change(old, new) for new, old in pairs if old and old.shape == new.shape]
            if changes:
                step.updates[key._replace(kind="update")] = changes
            latest[key.name] = pieces
        yield step


def _change(old: Piece, new: Piece) -> Piece:
    ordered, summed = map(sub, new.ordered, old.ordered), map(sub, new.summed, old.summed)
    return replace(new, ordered=tuple(ordered), summed=tuple(summed), squares=None)


# A pipeline that is cut by hand often numbers each stage's layers from 0 again.


def renamed_like(model: Step, run: Iterator[Step]) -> Iterator[Step]:
    """The steps, with each module under the name that has the same weights in `model`."""
    names: dict[int, dict[str, str]] = {}
    for step in run:
        if step.number == 1:
            names = _other_names(model, step)
        if names:
            records = [_renamed(r, names.get(r["rank"], {})) for r in step.records]
            step = replace(step, records=records, is_renamed=True)
        yield step


def _other_names(model: Step, first: Step) -> dict[int, dict[str, str]]:
    """For each rank, the modules whose weights are those of a module that it lacks."""
    starts = ((key.name, p) for key, pieces in model.of_kind("start").items() for p in pieces)
    by_value = grouped(starts, lambda named: (named[1].shape, named[1].bits))
    found: dict[int, dict[str, str]] = {}
    for key, pieces in first.of_kind("start").items():
        for piece in pieces:
            alike = {name for name, _ in by_value.get((piece.shape, piece.bits), ())}
            if len(alike) == 1 and key.name not in alike:
                ours, theirs = key.name.split("."), alike.pop().split(".")
                while min(len(ours), len(theirs)) > 1 and ours[-1] == theirs[-1]:
                    del ours[-1], theirs[-1]
                found.setdefault(piece.rank, {})[".".join(ours)] = ".".join(theirs)
    # Modules that have only changed places were loaded wrongly, which is no renaming.
    return {rank: own for rank, own in found.items() if set(own) != set(own.values())}


def _renamed(record: Record, names: dict[str, str]) -> Record:
    def new(name: str) -> str:
        old = max((each for each in names if is_within(name, each)), key=len, default=None)
        return name if old is None else names[old] + name[len(old) :]

    changed = record.copy()
    if record["kind"] != "fact" and "name" in record:
        changed["name"] = new(record["name"])
    if caller := record.get("caller"):
        changed["caller"] = new(caller)
    if "uses" in record:
        changed["uses"] = list(map(new, record["uses"]))
    return changed


def is_within(name: str, module: str) -> bool:
    return not module or name == module or name.startswith(f"{module}.")
