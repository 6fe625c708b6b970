"""What the bundled repros share: their settings, the process group, checkpointing and the checks.

To hand a repro to someone who has no torchbisect, send this file with it. It needs only torch.
"""

from __future__ import annotations

import functools
import os
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import torch
import torch.distributed as dist
import torch.utils.checkpoint

aten = torch.ops.aten

DEVICE = os.environ.get("BISECT_DEVICE", "cpu")
BACKEND = {"cpu": "gloo", "xpu": "xccl"}.get(DEVICE, "nccl")
COMPILERS = ("aot_eager", "none", "eager", "inductor")


def skip(reason: str) -> NoReturn:
    print(reason, flush=True)
    sys.exit(125)


def choice(axis: str, *allowed: str) -> str:
    """This cell's value of an axis. The first allowed value is the default."""
    value = os.environ.get(f"BISECT_{axis.upper()}", allowed[0])
    if value not in allowed:
        # A mistyped value says nothing about torch, so it must not look like a failure.
        skip(f"{axis}={value} is not one of: {', '.join(allowed)}")
    return value


def join_ranks() -> int:
    """Join the process group that torchrun's variables describe, and return its size."""
    if DEVICE != "cpu":
        getattr(torch, DEVICE).set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group(BACKEND)
    return int(dist.get_world_size())


def leave_ranks() -> None:
    # Without the barrier a quick rank can close its sockets under a slow one's last collective.
    dist.barrier()
    # Gloo's threads need the GIL to free their last tensors, and some releases hold it while they
    # join those threads. That deadlock would look like the repro's failure.
    time.sleep(0.2)
    dist.destroy_process_group()


def compiled(function: Callable[..., Any], backend: str, **options: Any) -> Any:
    return function if backend == "none" else torch.compile(function, backend=backend, **options)


def checkpoint_options(ac: str) -> dict[str, Any]:
    """Arguments for torch's checkpoint. `selective` keeps matmuls and attention."""
    if ac != "selective":
        return {"use_reentrant": False}
    contexts = getattr(torch.utils.checkpoint, "create_selective_checkpoint_contexts", None)
    if contexts is None:
        skip("this torch has no selective activation checkpointing")
    kept = [
        aten.mm.default,
        aten._scaled_dot_product_flash_attention.default,
        aten._scaled_dot_product_efficient_attention.default,
    ]
    return {"use_reentrant": False, "context_fn": functools.partial(contexts, kept)}


def checkpointed(function: Callable[..., Any], ac: str) -> Callable[..., Any]:
    if ac == "none":
        return function
    options = checkpoint_options(ac)

    def run(*args: Any) -> Any:
        return torch.utils.checkpoint.checkpoint(function, *args, **options)

    return run


def check_loss(loss: float, reference: float) -> None:
    print(f"loss={loss:.6f}", flush=True)
    close = abs(loss - reference) <= 1e-4 * abs(reference)
    assert close, f"loss {loss:.6g} differs from the reference {reference:.6g}"


def check_gradients(
    gradients: Mapping[str, torch.Tensor], reference: Mapping[str, torch.Tensor]
) -> None:
    for name, gradient in gradients.items():
        size, wanted = gradient.norm().item(), reference[name].norm().item()
        error = (gradient - reference[name]).norm().item()
        assert error <= 1e-3 * wanted + 1e-7, (
            f"gradient of {name} differs from the reference: "
            f"norm {size:.6g} against {wanted:.6g}, off by {error:.6g}"
        )


def load_context_parallel() -> Any:
    try:
        from torch.distributed.tensor.experimental import context_parallel
    except ImportError:
        try:  # 2.5 keeps it private
            from torch.distributed.tensor.experimental._attention import context_parallel
        except ImportError:
            skip("this torch has no context_parallel")
    return context_parallel


@functools.cache  # the kernels stay registered for as long as the library object lives
def serve_flash_attention_on_cpu() -> Any:
    """Route attention through the flash op, which ring attention calls and a CPU lacks.

    The arithmetic is that of torch's own CPU flash kernel.
    """
    library = torch.library.Library("aten", "IMPL")
    library.impl("scaled_dot_product_attention", _attention, "AutogradCPU")
    library.impl("_scaled_dot_product_flash_attention", _flash, "CPU")
    library.impl("_scaled_dot_product_flash_attention_backward", _flash_backward, "CPU")
    return library


def _attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> torch.Tensor:
    if attn_mask is not None:
        raise NotImplementedError("the flash op takes no mask")
    flash = aten._scaled_dot_product_flash_attention
    return flash(query, key, value, dropout_p, is_causal, scale=options.get("scale"))[0]


def _flash(*args: Any, scale: float | None = None) -> tuple[Any, ...]:
    result, logsumexp = aten._scaled_dot_product_flash_attention_for_cpu(*args[:5], scale=scale)
    # The meta kernel gives the strides, and the bookkeeping outputs, that callers count on.
    shapes = aten._scaled_dot_product_flash_attention(*(t.detach().to("meta") for t in args[:3]))
    outputs = [torch.zeros_like(s, device="cpu") if torch.is_tensor(s) else s for s in shapes]
    return (outputs[0].copy_(result), logsumexp.contiguous(), *outputs[2:])


def _flash_backward(*args: Any, scale: float | None = None) -> tuple[torch.Tensor, ...]:
    upstream, *inputs, result, logsumexp = args[:6]
    dropout_p, is_causal = args[10:12]
    backward = aten._scaled_dot_product_flash_attention_for_cpu_backward
    saved = (*inputs, result.contiguous(), logsumexp)
    gradients = backward(upstream.contiguous(), *saved, dropout_p, is_causal, scale=scale)
    return tuple(torch.empty_like(inputs[i]).copy_(g) for i, g in enumerate(gradients))
