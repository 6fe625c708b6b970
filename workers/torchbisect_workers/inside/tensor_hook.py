"""Tells the tensor recorder of the calls that matter, by Python's trace function.

It sets no hook on a module and patches nothing, so Dynamo has nothing new to trace or to guard, and
compiles the same graphs. This file bears a name that Dynamo skips.
"""

from __future__ import annotations

import atexit
import contextlib
import importlib
import importlib.util
import json
import os
import sys
import traceback
from typing import Any

AFTER_TORCH = True
PACKAGE = "_torchbisect_tensors"  # `tensors/`, which a command's Python cannot import by its name

# A function's name, the end of its file's path, and the observer's method that hears of its calls
CALLS = (
    ("_wrapped_call_impl", "torch/nn/modules/module.py", "module"),
    ("__init__", "torch/nn/modules/module.py", "module_created"),
    ("__setstate__", "torch/nn/modules/module.py", "module_created"),
    ("backward", "torch/autograd/__init__.py", "backward"),
    ("grad", "torch/autograd/__init__.py", "gradients_asked_for"),
    ("load_state_dict", "torch/nn/modules/module.py", "weights_loaded"),
    ("add_param_group", "torch/optim/optimizer.py", "optimizer_created"),
    ("wrapper", "torch/optim/optimizer.py", "optimizer_step"),
    ("_take_model_step", "deepspeed/runtime/engine.py", "deepspeed_step"),
    ("pack_hook", "torch/utils/checkpoint.py", "saved"),
    ("recompute_fn", "torch/utils/checkpoint.py", "recompute"),
    ("forward", "torch/utils/checkpoint.py", "reentrant_checkpoint"),
    ("backward", "torch/utils/checkpoint.py", "recompute"),
    ("__enter__", "torch/amp/autocast_mode.py", "autocast"),
    ("_fn", "torch/_dynamo/eval_frame.py", "compiled"),
    ("compile_wrapper", "torch/_dynamo/eval_frame.py", "compiled"),
    ("_compile", "torch/_dynamo/convert_frame.py", "rehearsal"),
    ("_prepare_forward_infra", "torch/distributed/pipelining/stage.py", "rehearsal"),
    ("_prepare_backward_infra", "torch/distributed/pipelining/stage.py", "rehearsal"),
)


class Tracer:
    def __init__(self, observer: Any) -> None:
        self.observer, self.steps = observer, observer.steps
        self.handlers: dict[str, list[tuple[str, Any]]] = {}
        for function, path, method in CALLS:
            self.handlers.setdefault(function, []).append((path, getattr(observer, method)))
        self.unseen = _load("journal").unseen
        self.raised = _load("observer").RAISED
        self.native = native = sys.modules["torch"]._C
        self.set_compiler = native._dynamo.eval_frame.set_eval_frame
        self.fake_mode = self.native._TorchDispatchModeKey.FAKE

    def on_call(self, frame: Any, _event: str, _argument: Any) -> Any:
        code = frame.f_code
        if code.co_name in self.handlers:
            for path, handler in self.handlers[code.co_name]:
                if code.co_filename.endswith(path):
                    return self.follow(frame, handler)
        return None

    def follow(self, frame: Any, handler: Any) -> Any:
        """The frame's own trace function, if the handler waits for its end."""
        if self.steps.is_over:
            sys.settrace(None)
            return None
        # Tracing and exporting run the model too, and must not take in the recorder's operators.
        is_tracing = self.native._get_tracing_state() or self.native._get_dispatch_mode(
            self.fake_mode
        )
        if is_tracing and handler != self.observer.autocast:
            return None
        rest = self.quietly(_begun, handler, frame)
        if rest is None:
            return None
        has_raised = False

        def on_event(_frame: Any, event: str, result: Any) -> Any:
            nonlocal has_raised
            if event == "exception":
                has_raised = True
            elif event == "return":
                self.quietly(
                    _finish, rest, self.raised if has_raised and result is None else result
                )
            return on_event

        frame.f_trace_lines = False
        return on_event

    def quietly(self, function: Any, *arguments: Any) -> Any:
        """Call it where Dynamo will not compile it, and keep its errors from the job."""
        compiler = self.set_compiler(None)
        try:
            with self.unseen():
                return function(*arguments)
        except Exception as error:
            file, line, *_ = traceback.extract_tb(error.__traceback__)[-1]
            self.observer.journal.fact("trouble", f"{error!r} at {os.path.basename(file)}:{line}")
            return None
        finally:
            self.set_compiler(compiler)

    def exit(self) -> None:
        if sys.gettrace() != self.on_call and not self.steps.is_over:
            self.observer.journal.fact("trouble", "the job replaced Python's trace function")
        sys.settrace(None)
        self.quietly(self.steps.exit)


def _begun(handler: Any, frame: Any) -> Any:
    """The handler's generator, if it has one that now waits for the call's result."""
    rest = handler(frame)
    return rest if rest and next(rest, "over") is None else None


def _finish(rest: Any, result: Any) -> None:
    with contextlib.suppress(StopIteration):
        rest.send(result)


def _load(module: str) -> Any:
    if PACKAGE not in sys.modules:
        path = os.path.join(os.path.dirname(__file__), "tensors", "__init__.py")
        spec: Any = importlib.util.spec_from_file_location(PACKAGE, path)
        sys.modules[PACKAGE] = importlib.util.module_from_spec(spec)
    return importlib.import_module(f"{PACKAGE}.{module}")


def begin(_out: int, _site: str) -> None:
    protocol, folder = _load("protocol"), os.environ["BISECT_RECORD"].split("\n")[2]
    watch = protocol.Watch(**json.loads(os.environ[protocol.VARIABLE]))
    try:
        tracer = Tracer(_load("observer").Observer(watch, folder))
    except (ImportError, AttributeError):  # this torch is too old, so nothing is recorded
        return
    if watch.operators is not None:
        _load("operators").Operators(tracer.observer).start()
    atexit.register(tracer.exit)
    sys.settrace(tracer.on_call)
