"""Notes the operators that a probe's Python dispatches, and sums of the tensors that they touch.

op      NAME      as it begins, since it may never end
values  SUM...    taken as the next one begins, when a collective has been waited for
"""

from __future__ import annotations

import atexit
import contextlib
import importlib
import os
import sys
from typing import Any

AFTER_TORCH = True
MOST = 20_000


def _sums(torch: Any, tensor: Any) -> str:
    """Two numbers that depend on every element, and on their order."""
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_meta
    with contextlib.suppress(RuntimeError, TypeError):  # such as a sparse or quantized tensor
        if is_plain:
            flat = tensor.detach().reshape(-1).to("cpu", torch.float64)
            weights = torch.linspace(1, 2, len(flat), dtype=flat.dtype, device="cpu")
            return f"{float(flat.abs().sum())!r} {float(flat @ weights)!r}"
    return ""


def _start(out: int) -> None:
    torch = sys.modules["torch"]
    dispatch = importlib.import_module("torch.utils._python_dispatch")
    trees = importlib.import_module("torch.utils._pytree")

    touched: list[Any] = []

    def settle() -> None:
        if touched:
            with dispatch._disable_current_modes():
                sums = [_sums(torch, one) for one in touched if isinstance(one, torch.Tensor)]
            touched.clear()
            os.write(out, f"values\t{' '.join(filter(None, sums))}\n".encode())

    class Noting(dispatch.TorchDispatchMode):  # type: ignore[misc,name-defined]
        count = 0

        def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            settle()
            self.count += 1
            if self.count > MOST:
                return func(*args, **(kwargs or {}))
            os.write(out, f"op\t{func}\n".encode())
            result = func(*args, **(kwargs or {}))
            touched.extend(trees.tree_flatten((args, kwargs, result))[0])
            return result

    torch.manual_seed(0)  # or a repro that sets no seed would differ from itself
    mode = Noting()
    mode.__enter__()
    atexit.register(settle)
    atexit.register(mode.__exit__, None, None, None)  # first: entering a mode at exit crashes


def begin(out: int, _site: str = "") -> None:
    with contextlib.suppress(ImportError):  # a torch without dispatch modes
        _start(out)
