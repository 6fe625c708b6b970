"""Decides which of a job's tensors are recorded when.

Each public method hears of a call that `tensor_hook` has seen begin. If it yields, it goes on when
that call ends, and is sent its result.
"""

from __future__ import annotations

import json
import sys
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Mapping
from itertools import islice
from typing import Any

import torch

from . import interventions, shards
from .fingerprints import has_coarse_matmul
from .journal import Journal, user_frames
from .names import Model, Names, joined, unwrapped, walk
from .protocol import COMPILED, Kind, Pass, Record, Watch
from .steps import Steps

MOST_SLOTS = 32  # tensors among one call's arguments, or its results
TF32 = 2.0**-10
_SETTINGS = (bool, int, float, tuple)  # the types of an optimizer's that are noted
RAISED = object()  # in place of a call's result

Follow = Generator[None, Any, None]


class Observer:
    def __init__(self, watch: Watch, folder: str) -> None:
        self.watch, self.journal, self.names = watch, Journal(folder), Names()
        self.calls: list[tuple[str, Any]] = []  # the modules that are running, with their names
        self.turns: Counter[object] = Counter()  # of what has run in this pass
        self.muted = 0  # while what runs is not the job's own work
        self.recomputing = 0
        self.steps = Steps(watch, self.journal, self.names)
        self.made_by: Callable[[Any], int] = lambda tensor: -1  # the operator, if it is recorded
        self._random_state = 0
        self._reloaded: set[Model] = set()
        if watch.compiler == "off":
            interventions.turn_compiler_off()

    @property
    def during(self) -> Pass:
        if torch._C._current_graph_task_id() == -1:
            return "forward"
        return "recompute" if self.recomputing or self.calls else "backward"

    # Modules

    def module_created(self, frame: Any) -> None:
        if not self.muted:
            self.names.created(frame.f_locals["self"])

    def module(self, frame: Any) -> Follow:
        values = frame.f_locals
        module, arguments = values["self"], {**dict(enumerate(values["args"])), **values["kwargs"]}
        if self.muted or (name := self._name_of(module, arguments)) is None:
            return
        caller = self.calls[-1][0] if self.calls else None
        self.calls.append((name, module))
        try:
            if name == caller:  # a wrapper has recorded it
                yield
                return
            during = self.during
            record: Record = {"name": name, "during": during, "caller": caller}
            record.update({"turn": self.turns[name, during], "own_mode": module.training})
            record["training"] = self.calls[0][1].training
            self.turns[name, during] += 1
            self._edge({**record, "kind": "input"}, arguments)
            result = yield
            self._edge({**record, "kind": "output"}, result)
        finally:
            self.calls.pop()

    def _name_of(self, module: Any, arguments: Any) -> str | None:
        """None if the call is no part of the model's work."""
        name = self.names.of(module)
        if name is None and isinstance(unwrapped(module), torch.fx.GraphModule):
            return None
        if not self.calls and self.during == "forward":
            if name is None and next(module.parameters(), None) is None:
                is_loss = any(tensor.requires_grad for _, tensor in _with_paths(arguments))
                return type(module).__name__ if is_loss else None  # else it prepares the data
            self._begin_forward()
        elif not self.calls:
            self.turns.clear()
        if name is None:
            self._adopt(module)
            name = self.names.of(module)
        if name is None:
            name = joined(self.calls[-1][0] if self.calls else "", type(module).__name__)
        return None if self.steps.is_over else name

    def _edge(self, record: Record, value: Any) -> None:
        """Record the tensors that enter or leave a module."""
        if not self.watch.fingerprints or self.steps.is_skipping:
            return
        self.journal.catch_up()
        earlier, self._random_state = self._random_state, _random_state()
        if self._random_state != earlier:
            record["drew"] = self._random_state
        tensors = list(islice(_with_paths(value), MOST_SLOTS + 1))
        for slot, tensor in tensors[:MOST_SLOTS]:
            self._tensor({**record, "slot": slot, "computed": tensor.requires_grad}, tensor)
        for slot, _ in tensors[MOST_SLOTS:]:
            self.journal.write({**record, "slot": slot, "text": "one of too many tensors"})

    def _tensor(self, record: Record, tensor: Any) -> None:
        if self.watch.fingerprints:
            self.journal.tensor({**record, "made_by": self.made_by(tensor)}, tensor)

    def _adopt(self, module: Any) -> None:
        if (model := self.names.adopt(module)) is None:
            return
        if has_coarse_matmul():
            self.journal.fact("autocast", repr(TF32))
        for optimizer in self.steps.optimizers:
            self.names.find_masters(optimizer)
        self._start(model)
        if self.watch.compiler == "split":
            interventions.split_graphs(model)

    def _start(self, model: Model) -> None:
        if self.watch.nudge:
            interventions.nudge(model, self.names.masters, self.watch)
        if self.watch.fingerprints:
            for name, parameter in model.parameters().items():
                self.journal.tensor({"kind": "start", "name": name}, parameter, shards.weight_of)

    def weights_loaded(self, frame: Any) -> None:
        """A model that has been used starts again, or a nudge would be lost."""
        module = frame.f_locals["self"]
        for model in self.names.models:
            if any(each is module for _, each in walk(model.root(), "")):
                self._reloaded.add(model)

    # The compiler, checkpoints and pipelines

    def compiled(self, frame: Any) -> Follow:
        """A compiled function may run whole models, whose calls are then never seen."""
        if self.muted or frame.f_locals.get("callback") in (None, False):
            return
        self.journal.fact("compiled")
        if self.calls or self.during != "forward" or self.steps.is_in_closure:
            return
        self._begin_forward()
        self._adopt_trained()
        result = yield
        record: Record = {"kind": "output", "name": COMPILED, "during": "forward", "caller": None}
        if not self.steps.is_over:
            self._edge({**record, "training": torch.is_grad_enabled()}, result)

    def _adopt_trained(self) -> None:
        """Find the models, if none has been seen to be called."""
        if self.names.models:
            return
        groups = (group for each in self.steps.optimizers for group in each.param_groups)
        trained = {id(parameter) for group in groups for parameter in group["params"]}
        roots = [root for root in self.names.roots() if "_parameters" in vars(root)]
        chosen = [root for root in roots if not trained.isdisjoint(map(id, root.parameters()))]
        for root in chosen or roots:
            self._adopt(root)

    def rehearsal(self, _frame: Any) -> Follow:
        """Dynamo and pipelines call modules on made-up inputs, to learn their shapes."""
        self.muted += 1
        yield
        self.muted -= 1

    def autocast(self, frame: Any) -> None:
        context = frame.f_locals["self"]
        if context._enabled:
            self.journal.fact("autocast", repr(torch.finfo(context.fast_dtype).eps))

    def saved(self, frame: Any) -> None:
        """A checkpoint's region saves a tensor, in its forward or again in its recompute."""
        tensor = frame.f_locals["x"]
        buffers = self.calls[-1][1]._buffers.values() if self.calls else ()
        # Batch norm saves its running statistics, which each forward changes and no gradient uses.
        if not self.muted and not any(tensor is buffer for buffer in buffers):
            self._saved(tensor, frame)

    def _saved(self, tensor: Any, frame: Any, *, is_result: bool = False) -> None:
        record: Record = {"kind": "saved", "during": self.during, "frames": user_frames(frame)}
        record["name"] = self.calls[-1][0] if self.calls else ""
        self._tensor({**record, "computed": is_result or tensor.requires_grad}, tensor)

    def recompute(self, _frame: Any) -> Follow:
        self.recomputing += 1
        yield
        self.recomputing -= 1

    def reentrant_checkpoint(self, frame: Any) -> Follow:
        """It saves nothing, so its results stand for that. `backward` sees their recompute."""
        if "run_function" in frame.f_locals and not self.muted:
            for _, tensor in _with_paths((yield)):
                self._saved(tensor, frame, is_result=True)

    # The backward and the step

    def backward(self, frame: Any) -> Follow:
        if self.muted:
            return
        roots = [tensor for _, tensor in _with_paths(frame.f_locals["tensors"])]
        if self.during != "forward":
            caller = frame.f_back
            if caller.f_code.co_filename.endswith("torch/utils/checkpoint.py"):
                for tensor in roots:
                    self._saved(tensor, caller, is_result=True)
            recomputing, self.recomputing = self.recomputing, 0
            yield
            self.recomputing = recomputing
            return
        self._begin_backward()
        frames = user_frames(frame.f_back)
        for tensor in roots:
            if tensor.numel() == 1:
                self._tensor({"kind": "loss", "frames": frames}, tensor)
            _trace_backward_thread(tensor)
        if (yield) is not RAISED and not self.steps.is_over:
            self.journal.catch_up()
            self._gradients("gradient", self.names.parameters())
            self.steps.end_backward()

    def gradients_asked_for(self, _frame: Any) -> None:
        """`torch.autograd.grad`, after which a job updates its weights by hand."""
        if not self.muted and not self.calls and self.during == "forward":
            self._begin_backward()
            self.steps.end_backward()

    def optimizer_created(self, frame: Any) -> None:
        self.steps.optimizers.add(frame.f_locals["self"])

    def optimizer_step(self, frame: Any) -> Follow:
        if "args" not in frame.f_locals:  # a decorator's function of the same name
            return
        optimizer, *others = frame.f_locals["args"]
        others += frame.f_locals["kwargs"].values()
        if self.muted or self.steps.is_in_closure or not self._begin_update(optimizer, frame):
            return
        self.names.find_masters(optimizer)
        given = {id(each) for group in optimizer.param_groups for each in group["params"]}
        parameters = (self.names.parameters() | self.names.masters).items()
        own = {name: parameter for name, parameter in parameters if id(parameter) in given}
        if not any(map(callable, others)):
            self._gradients("applied", own)
            yield from self._update()
            return
        self.steps.is_in_closure = True
        yield
        self.steps.is_in_closure = False
        self._gradients("applied", own)

    def deepspeed_step(self, frame: Any) -> Follow:
        engine = frame.f_locals["self"]
        if not self._begin_update(engine.optimizer, frame.f_back):
            return
        # It clips and unscales inside the step, so then these are not yet what is applied.
        is_final = not (engine.gradient_clipping() or engine.fp16_enabled())
        for name, parameter in self.names.parameters().items():
            record: Record = {"kind": "applied" if is_final else "gradient", "name": name}
            if not (self.watch.fingerprints and parameter.requires_grad):
                continue
            if shard := shards.zero_gradient_of(parameter):
                self.journal.tensor(record, shard, find=lambda shard: shard)
            elif parameter.grad is not None:
                self.journal.tensor(record, parameter.grad)
        yield from self._update()

    def _update(self) -> Follow:
        self.muted += 1
        if (yield) is RAISED:
            self.steps.abandon_update()
        self.muted -= 1

    def _begin_update(self, optimizer: Any, frame: Any) -> bool:
        self._adopt_trained()
        self.steps.begin_update(optimizer)
        if self.steps.is_over:
            return False
        settings = [
            {name: _shown(value) for name, value in group.items() if isinstance(value, _SETTINGS)}
            for group in optimizer.param_groups
        ]
        fact: Record = {"kind": "fact", "name": "optimizer", "text": json.dumps(settings)}
        self.journal.write({**fact, "frames": user_frames(frame)})
        return True

    def _gradients(self, kind: Kind, parameters: Mapping[str, Any]) -> None:
        for name, parameter in reversed(list(parameters.items())):
            if parameter.is_leaf and parameter.grad is not None:
                self._tensor({"kind": kind, "name": name}, parameter.grad)
            elif kind == "applied" and self.watch.fingerprints:
                self.journal.write({"kind": kind, "name": name})

    def _begin_forward(self) -> None:
        self.turns.clear()
        self.steps.begin_forward()
        while self._reloaded and not self.steps.is_over:
            self._start(self._reloaded.pop())

    def _begin_backward(self) -> None:
        self.turns.clear()
        self.steps.begin_backward()
        self._adopt_trained()


def _with_paths(value: Any, slot: str = "", depth: int = 3) -> Iterator[tuple[str, Any]]:
    """The tensors in a nest of containers, each with its path."""
    if isinstance(value, torch.Tensor):
        yield slot, value
        return
    if not depth:
        return
    items: Any = ()
    if isinstance(value, Mapping):
        items = value.items()
    elif isinstance(value, (tuple, list)):
        items = enumerate(value[: MOST_SLOTS + 1])
    elif hasattr(type(value), "__dataclass_fields__"):
        items = ((name, getattr(value, name, None)) for name in value.__dataclass_fields__)
    for key, item in items:
        yield from _with_paths(item, joined(slot, str(key)), depth - 1)


def _shown(setting: object) -> str:
    return f"{setting:.8g}" if isinstance(setting, float) else repr(setting)


def _random_state() -> int:
    states = [torch.get_rng_state()]
    if torch.cuda.is_initialized():
        states.append(torch.cuda.get_rng_state())
    return hash(tuple(tuple(state.view(torch.int64).tolist()) for state in states)) or 1


def _trace_backward_thread(root: Any) -> None:
    """An accelerator's backward, and so each recompute, runs on a thread of autograd's own."""
    tracer = sys.gettrace()
    if root.device.type != "cpu" and root.grad_fn is not None:
        root.grad_fn.register_prehook(lambda gradients: sys.settrace(tracer))
