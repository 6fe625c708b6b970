"""A comparison as the records that are stored and reported, with their words. No I/O."""

import json
import math
from collections.abc import Sequence

from torchbisect.model.records import (
    MAP_PHASES,
    Cell,
    Compared,
    Curve,
    Frame,
    Parting,
    Phase,
    TensorPlace,
)
from torchbisect.model.words import count
from torchbisect.tensors.comparison import Comparison, Heat, Place
from torchbisect.tensors.differences import Difference, Reason
from torchbisect.tensors.operators import How, Origin
from torchbisect.tensors.readings import Why
from torchbisect.tensors.recording import Piece, Step
from torchbisect_workers.inside.tensors.protocol import Record

MOST_ROWS, MOST_COLUMNS, MOST_POINTS, MOST_NAMES = 300, 16, 2000, 200

_WHERE: dict[Reason, str] = {
    "weights": "in the starting weights",
    "data": "in the data that the model is given",
    "dice": "in what it draws at random, such as a dropout mask",
}
_REMARKS: dict[Reason, str] = {
    "data": "no module is to blame. Give both sides the same batches",
    "dice": "no module is to blame. Compare them with dropout off",
    "unreduced": "its output is only one rank's term of a sum, and is used without a reduction",
    "unreduced_gradient": "each rank has only its own term, and they are never reduced",
    "no_gradient": "on one side it has none, as if it were frozen, detached or unused",
    "adjusted": "it agreed when the backward ended, so clipping, scaling or the like changed it",
    "loss": "the model's outputs agree, so the labels differ or the loss is computed otherwise",
    "replicas": "its replicas on different ranks are not equal",
}
_WHY: dict[How, str] = {
    "inputs_agree": "whose inputs agree",
    "inputs_differ": "whose inputs differ",
    "only_good": "which only {good} runs",
    "only_bad": "which only {bad} runs",
    "uses": "which uses that parameter",
    "changes": "which changes it last",
    "makes": "which makes that term",
}
_LEFT_OUT: dict[Why, str] = {
    "one_side": "only one side shows them, as happens inside compiled code",
    "unreadable": "their tensors cannot be read",
    "unseen": "no call of theirs was seen, as happens inside compiled code",
    "too_many": "only the first calls of a long evaluation are recorded",
    "layout": "their shards lie in an unknown layout",
    "only_noise": "their gradients are nothing but rounding",
}


def shown(name: str) -> str:
    return name or "the model"


def parting_of(place: Place, sides: tuple[str, str]) -> Parting:
    difference, origin = place.difference, place.origin
    found, reading = difference.match, difference.reading
    phase, name = _blamed(difference, origin)
    good, bad = sides
    if difference.reason == "recompute":
        good, bad = "the forward", "the recompute"
    tensor = TensorPlace(
        difference.step,
        phase,
        "model" if name == "" else name,
        _finite(found.relative) or 0.0,
        _finite(found.noise) or 0.0,
        found.factor if any(p.rows * p.columns > 1 for p in reading.bad) else None,
        operator=origin.record["operator"] if origin else None,
        why=_WHY[origin.how].format(good=good, bad=bad) if origin else "",
        frames=tuple(Frame(file, "", code, line) for file, line, code in _frames(place)),
        remark="; ".join(_remarks(place, name)),
    )
    where = f"step {difference.step}, {_where(difference, phase, name)}"
    return Parting("values", where, _tensor(reading.good), _tensor(reading.bad), tensor)


def _blamed(difference: Difference, origin: Origin | None) -> tuple[Phase, str | None]:
    """A wrong gradient may have been handed down from another module than its parameter's."""
    if difference.phase != "backward" or origin is None or origin.how == "uses":
        return difference.phase, difference.name
    module, during = origin.record["caller"], origin.record["during"]
    if during == "backward" and module == (difference.name or "").rpartition(".")[0]:
        return "backward", difference.name
    return during, module


def _where(difference: Difference, phase: Phase, name: str | None) -> str:
    if words := _WHERE.get(difference.reason):
        return f"{words} of {name}" if name else words
    if phase in ("forward", "recompute") or name != difference.name:
        if name is None:
            return f"in the {phase}, outside any module"
        return f"in the {phase} of {shown(name)}"
    noun = "update" if difference.key.kind in ("update", "weight") else "gradient"
    if phase == "start":
        noun = "starting weight"
    return f"in the {noun} of {name}" if name else f"in every {noun}"


def _remarks(place: Place, name: str | None) -> list[str]:
    difference, remarks = place.difference, []
    reading, first = difference.reading, difference.key.name
    if words := _REMARKS.get(difference.reason):
        remarks.append(words)
    ours, theirs = (
        {p.record.get("own_mode") for p in side} for side in (reading.good, reading.bad)
    )
    if ours and ours != theirs:
        remarks.append("it is in training mode on one side only")
    if all(p.is_finite for p in reading.good) and not all(p.is_finite for p in reading.bad):
        remarks.append("it has NaN or infinite elements")
    if difference.sources:
        right, wrong = difference.sources
        remarks.append(f"its input is the output of {wrong}, where it should be that of {right}")
    if name != difference.name and difference.name:
        remarks.append(f"it first shows in the gradient of {difference.name}")
    if difference.count > 1:
        share = f"{difference.count:,} of {count(difference.among, 'parameter')} differ"
        remarks.append(share if name == first else f"{share}, such as {first}")
    if difference.reason == "weights" and name is None:
        remarks.append("no module is to blame. Start both sides from one seed or checkpoint")
    if difference.reason == "update":
        if any(key.name == first for key in place.bad.of_kind("applied")):
            remarks.append("the gradients agree")
        remarks += _other_settings(place.good, place.bad)
    return remarks


def _other_settings(good: Step, bad: Step) -> list[str]:
    """Those of the optimizers that both sides have, with other values."""
    ours, theirs = (
        [group for fact in step.facts("optimizer") for group in json.loads(fact["text"])]
        for step in (good, bad)
    )
    found = []
    for name in dict.fromkeys(name for group in ours for name in group):
        old, new = (sorted({g[name] for g in groups if name in g}) for groups in (ours, theirs))
        if new and old != new:
            found.append(f"{name} is {' or '.join(new)}, against {' or '.join(old)}")
    return found[:3]


def _frames(place: Place) -> list[tuple[str, int, str]]:
    difference = place.difference
    records: list[Record] = [place.origin.record] if place.origin else []
    records += [piece.record for piece in difference.reading.bad]
    if difference.phase == "update":
        records += place.bad.facts("optimizer")
    elif difference.phase == "backward" and difference.name is None:
        records += [record for record in place.bad.records if record["kind"] == "loss"]
    return next((record["frames"] for record in records if record.get("frames")), [])


def _tensor(pieces: Sequence[Piece]) -> str:
    if not pieces:
        return "no such tensor"
    some = f"{len(pieces)} pieces, the first of " if len(pieces) > 1 else ""
    return f"{some}shape {list(pieces[0].shape)} and norm {pieces[0].norm:.6g}"


def extent(found: Comparison) -> str:
    """How much of two runs that agree was compared."""
    longest, left_out = (
        max(found.good.steps, found.bad.steps),
        set().union(*found.left_out.values()),
    )
    text = f"{count(found.tensors, 'tensor')} agree in {found.steps} of {count(longest, 'step')}"
    return f"{text}; {count(len(left_out), 'name')} not compared" if left_out else text


def compared_of(found: Comparison, sides: tuple[str, str], good_cell: Cell) -> Compared:
    curves = (
        Curve("loss", _points(found.good.losses), _points(found.bad.losses)),
        Curve(
            "gradient norm", _points(found.good.gradient_norms), _points(found.bad.gradient_norms)
        ),
    )
    left_out = [(_LEFT_OUT[why], list(names)) for why, names in found.left_out.items()]
    if found.shards:
        left_out.append(
            ("they start unequal across ranks, so they were taken for shards", found.shards)
        )
    last = max((step for row in found.heat.values() for step, _ in row), default=0)
    width = math.ceil(last / MOST_COLUMNS) or 1
    columns = tuple(range(1, last + 1, width))
    heat = {
        shown(name): tuple(
            _most(row, first, width, phase) for first in columns for phase in MAP_PHASES
        )
        for name, row in _outer_rows(found.heat).items()
    }
    return Compared(
        sides,
        good_cell,
        found.steps,
        found.tensors,
        closest.match.times if (closest := found.closest) else 0.0,
        tuple((why, tuple(map(shown, names[:MOST_NAMES]))) for why, names in left_out),
        tuple(curve for curve in curves if any(curve.good) or any(curve.bad)),
        columns,
        heat,
    )


def _outer_rows(heat: dict[str, Heat]) -> dict[str, Heat]:
    """With the deepest modules folded into their parents, if there are too many."""
    while len(heat) > MOST_ROWS:
        depth, folded = max(name.count(".") for name in heat), dict[str, Heat]()
        for name, row in heat.items():
            own = folded.setdefault(
                name.rpartition(".")[0] if name.count(".") == depth else name, {}
            )
            own.update({when: max(times, own.get(when, 0)) for when, times in row.items()})
        heat = folded
    return heat


def _most(row: Heat, first: int, steps: int, phase: Phase) -> float | None:
    seen = (row.get((step, phase)) for step in range(first, first + steps))
    return max((float(f"{times:.2g}") for times in seen if times is not None), default=None)


def _points(values: Sequence[float | None]) -> tuple[float | None, ...]:
    return tuple(map(_finite, values[:MOST_POINTS]))


def _finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None
