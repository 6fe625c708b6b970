"""Records each operator of one step: its results, what made its inputs, and the user's line."""

from __future__ import annotations

import atexit
from typing import Any, NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten

from .journal import unseen, user_frames
from .names import joined
from .observer import Observer
from .protocol import GIVEN, Pass, Record
from .shards import local_of

_WRITTEN = None  # in place of a view's geometry: the memory as a whole


class Operator(NamedTuple):
    number: int
    record: Record


class Operators(TorchDispatchMode):  # type: ignore[misc]
    supports_higher_order_operators = True

    def __init__(self, observer: Observer) -> None:
        super().__init__()
        self._observer, self._journal = observer, observer.journal
        self._count = 0
        # By memory: its last writer, and the operators that have made views of it since
        self._makers: dict[Any, dict[object, Operator]] = {}
        self._by_node: dict[int, Operator] = {}  # by autograd's sequence number
        self._unread: dict[Any, Record] = {}  # collectives, whose result is read at its first use
        self._was_during: Pass = "forward"

    def start(self) -> None:
        """It is on from the start, so that it lies below all of the job's own modes."""
        self._observer.made_by = self._number_of
        self.__enter__()
        atexit.register(self.__exit__, None, None, None)

    def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = str(getattr(func, "overloadpacket", func))
        # Autograd detaches what it saves, which changes nothing.
        if name == "aten.detach" or not self._is_wanted():
            return func(*args, **(kwargs or {}))
        inputs = _leaves((args, kwargs))
        with unseen():
            record = self._before(name, inputs, is_view=getattr(func, "is_view", False))
        result = func(*args, **(kwargs or {}))
        with unseen():
            # Some that work in place return no tensor, as collectives and those on lists do.
            results = _leaves(result) or _leaves(args[:1] if name.endswith("_") else ())
            self._after(record, results, is_view=getattr(func, "is_view", False))
        return result

    def _is_wanted(self) -> bool:
        observer, watch = self._observer, self._observer.watch
        if observer.muted or observer.steps.is_over or self._journal.step != watch.steps:
            return False
        if not watch.operators:
            return bool(observer.names.models)
        return any(name == watch.operators for name, _ in observer.calls)

    def _before(self, name: str, inputs: list[Any], *, is_view: bool) -> Record:
        record = self._placed(name)
        if record["during"] == "recompute" and self._was_during != "recompute":
            self._forget_forward()
        self._was_during = record["during"]
        parameters = self._parameters()
        record["uses"] = [parameters[id(tensor)] for tensor in inputs if id(tensor) in parameters]
        record["inputs"] = []
        for tensor in inputs:
            if not is_view and "c10d" not in name:
                self._read_collective(tensor)
            if maker := self._maker(tensor):
                record["inputs"].append(maker.number)
            elif id(tensor) not in parameters:
                given = self._placed(GIVEN)
                self._after(given, [tensor], is_view=True)
                record["inputs"].append(given["made_by"])
        return record

    def _after(self, record: Record, results: list[Any], *, is_view: bool) -> None:
        self._count += 1
        record["made_by"], name = self._count, record["operator"]
        operator = Operator(self._count, record)
        if record["during"] != "backward" and name != GIVEN:
            self._by_node.setdefault(torch.autograd._get_sequence_nr() - 1, operator)
        self._journal.catch_up()
        for slot, tensor in enumerate(results):
            own: Record = {**record, "slot": str(slot)}
            memory, geometry = _address(tensor)
            if is_view:
                self._makers.setdefault(memory, {})[geometry] = operator
            else:
                self._makers[memory] = {_WRITTEN: operator}
            if "c10d" in name:
                self._unread[memory] = own
            if memory in self._unread or "empty" in name:
                self._journal.write(own)
            else:
                self._journal.tensor(own, tensor)

    def _placed(self, name: str) -> Record:
        observer, frames = self._observer, user_frames()
        module = observer.calls[-1][0] if observer.calls else None
        record: Record = {"kind": "operator", "operator": name, "during": observer.during}
        if record["during"] != "backward" and observer.calls:
            record["training"] = observer.calls[0][1].training
        if record["during"] == "backward" and (forward := self._forward()):
            record["forward"], module = forward.number, forward.record["caller"]
            frames = frames or forward.record["frames"]
        place = (name, record["during"], module, *frames[:1])
        record.update({"caller": module, "frames": frames, "turn": observer.turns[place]})
        observer.turns[place] += 1
        return record

    def _forward(self) -> Operator | None:
        node = torch._C._current_autograd_node()
        return None if node is None else self._by_node.get(node._sequence_nr())

    def _parameters(self) -> dict[int, str]:
        """Those of the running modules, as they are now."""
        return {
            id(parameter): joined(name, own)
            for name, module in self._observer.calls
            for own, parameter in module._parameters.items()
        }

    def _read_collective(self, tensor: Any) -> None:
        if record := self._unread.pop(_address(tensor)[0], None):
            self._journal.tensor(record, tensor)

    def _forget_forward(self) -> None:
        """A recompute is compared with its forward, so what it takes from there counts as given."""
        for makers in self._makers.values():
            for geometry in [key for key, op in makers.items() if op.record["during"] == "forward"]:
                del makers[geometry]

    def _maker(self, tensor: Any) -> Operator | None:
        memory, geometry = _address(tensor)
        makers = self._makers.get(memory, {})
        return makers.get(geometry) or makers.get(_WRITTEN)

    def _number_of(self, tensor: Any) -> int:
        self._read_collective(tensor)
        maker = self._maker(tensor)
        return maker.number if maker else -1


def _leaves(nest: Any) -> list[Any]:
    return [leaf for leaf in tree_flatten(nest)[0] if isinstance(leaf, torch.Tensor)]


def _address(tensor: Any) -> tuple[Any, object]:
    """Its memory, by a reference that keeps the identity from being used again, and its view."""
    local = local_of(tensor)
    try:
        geometry = (local.storage_offset(), tuple(local.shape), local.stride())
        return StorageWeakRef(local.untyped_storage()), geometry
    except RuntimeError:  # it has no plain memory
        return id(local), _WRITTEN
