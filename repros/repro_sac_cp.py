"""Context parallel under activation checkpointing (pytorch/torchtitan#1434).

Context parallel reaches attention by patching `F.scaled_dot_product_attention`, or through a
TorchFunctionMode. A mode is off while backward recomputes a checkpoint, so the recompute runs
another attention than the forward did. Loss and gradients are checked against an unsharded copy.

    BISECT_DISPATCH=mode BISECT_AC=selective BISECT_COMPILE=none \
        torchrun --nproc-per-node 2 repro_sac_cp.py
"""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.nn import functional
from torch.overrides import TorchFunctionMode

import _common as common

BATCH, TOKENS, HEADS, WIDTH = 2, 16, 2, 16
PLAIN_ATTENTION = functional.scaled_dot_product_attention


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.wq = nn.Linear(WIDTH, WIDTH, bias=False)
        self.wk = nn.Linear(WIDTH, WIDTH, bias=False)
        self.wv = nn.Linear(WIDTH, WIDTH, bias=False)
        self.wo = nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        per_head = (BATCH, -1, HEADS, WIDTH // HEADS)
        query = self.wq(x).view(per_head).transpose(1, 2)
        key = self.wk(x).view(per_head).transpose(1, 2)
        value = self.wv(x).view(per_head).transpose(1, 2)
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        mixed = mixed.transpose(1, 2).contiguous().view(BATCH, x.shape[1], -1)
        return x + torch.tanh(self.wo(mixed))


class RedirectAttention(TorchFunctionMode):
    def __init__(self, target: Callable[..., Any]) -> None:
        super().__init__()
        self.target = target

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is PLAIN_ATTENTION:
            func = self.target
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def dispatched_by(dispatch: str) -> Iterator[None]:
    """Inside `context_parallel`: keep its patch, or reach the same ring attention by a mode."""
    if dispatch == "patch":
        yield
        return
    ring_attention = functional.scaled_dot_product_attention
    functional.scaled_dot_product_attention = PLAIN_ATTENTION
    with RedirectAttention(ring_attention):
        yield


def summed_over_ranks(tensor: torch.Tensor) -> torch.Tensor:
    total = tensor.detach().clone()
    dist.all_reduce(total)
    return total


def main() -> None:
    dispatch = common.choice("dispatch", "mode", "patch")
    ac = common.choice("ac", "selective", "none", "full")
    compiler = common.choice("compile", *common.COMPILERS)
    context_parallel = common.load_context_parallel()
    mesh = init_device_mesh(common.DEVICE, (common.join_ranks(),))

    torch.manual_seed(0)
    model = Attention().to(common.DEVICE)
    x = torch.randn(BATCH, TOKENS, WIDTH).to(common.DEVICE)
    reference = copy.deepcopy(model)
    reference_loss = reference(x).square().sum()
    reference_loss.backward()

    common.serve_flash_attention_on_cpu()
    forward = common.compiled(common.checkpointed(model, ac), compiler)
    sharded = context_parallel(mesh, buffers=[x], buffer_seq_dims=[1], no_restore_buffers={x})
    with sharded, dispatched_by(dispatch):
        loss = forward(x).square().sum()
        loss.backward()

    total_loss = summed_over_ranks(loss)
    gradients = {name: summed_over_ranks(p.grad) for name, p in model.named_parameters()}
    common.leave_ranks()
    common.check_loss(total_loss.item(), reference_loss.item())
    common.check_gradients(gradients, {name: p.grad for name, p in reference.named_parameters()})


if __name__ == "__main__":
    main()
