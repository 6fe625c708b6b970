"""DeepSpeed ZeRO-3 gathers parameters inside a checkpoint (huggingface/optimum-habana#1336).

The reported error, "Graph compile failed. synStatus 26", comes from Gaudi's graph compiler and
cannot appear on a CPU. This runs the same pattern with real DeepSpeed, and checks each step's
loss and gradients against a plain copy of the model.

    BISECT_AC=reentrant torchrun --nproc-per-node 2 repro_zero3_checkpoint.py

ac=reentrant    torch's reentrant checkpoint
ac=full         torch's non-reentrant checkpoint
ac=deepspeed    DeepSpeed's own reentrant checkpoint, as in the report; it needs device streams
persist=on      parameters stay gathered, so no all-gather runs inside the checkpoint
"""

from __future__ import annotations

import copy
import functools
import os
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.utils.checkpoint
from torch import nn

import _common as common

BATCH, WIDTH, STEPS, LEARNING_RATE = 4, 32, 3, 0.1


def call(block: nn.Module, x: torch.Tensor) -> torch.Tensor:
    return block(x)


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        blocks = [nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(2)]
        self.first, self.blocks = nn.Linear(WIDTH, WIDTH), nn.ModuleList(blocks)
        self.run_block: Callable[..., torch.Tensor] = call

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.first(x)
        for block in self.blocks:
            x = x + self.run_block(block, x)
        return x.square().mean()


def load_deepspeed() -> Any:
    os.environ.setdefault("DS_ACCELERATOR", common.DEVICE)
    try:
        import deepspeed
    except ImportError as error:
        common.skip(f"DeepSpeed cannot be imported with this torch: {error}")
    # Only inference uses this extension, and building it takes minutes.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    return deepspeed


def checkpoint_function(ac: str, deepspeed: Any) -> Any:
    if ac == "none":
        return call
    if ac == "deepspeed":
        return deepspeed.checkpointing.checkpoint
    return functools.partial(torch.utils.checkpoint.checkpoint, use_reentrant=ac == "reentrant")


def main() -> None:
    persist = common.choice("persist", "off", "on")
    ac = common.choice("ac", "reentrant", "none", "full", "deepspeed")
    if ac == "deepspeed" and common.DEVICE == "cpu":
        common.skip("DeepSpeed's own checkpoint needs streams, which a CPU lacks")
    deepspeed = load_deepspeed()
    ranks = common.join_ranks()
    deepspeed.init_distributed(common.BACKEND)

    torch.manual_seed(0)
    model = Model().to(common.DEVICE)
    reference = copy.deepcopy(model)
    reference_optimizer = torch.optim.SGD(reference.parameters(), lr=LEARNING_RATE)
    model.run_block = checkpoint_function(ac, deepspeed)
    config = {
        "train_micro_batch_size_per_gpu": BATCH,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {
            "stage": 3,
            "stage3_param_persistence_threshold": 10_000 if persist == "on" else 0,
            "reduce_bucket_size": 10_000,
        },
    }
    optimizer = torch.optim.SGD(model.parameters(), lr=LEARNING_RATE)
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]

    checks: list[Callable[[], None]] = []
    for batches in torch.randn(STEPS, ranks, BATCH, WIDTH).to(common.DEVICE):
        reference_loss = reference(batches)
        reference_loss.backward()
        wanted = {name: p.grad.clone() for name, p in reference.named_parameters()}
        reference_optimizer.step()
        reference_optimizer.zero_grad()

        loss = engine(batches[dist.get_rank()])
        engine.backward(loss)
        gather = deepspeed.utils.safe_get_full_grad
        gradients = {name: gather(p).clone() for name, p in model.named_parameters()}
        engine.step()
        total = loss.detach().clone()
        dist.all_reduce(total)
        checks += [
            functools.partial(common.check_loss, total.item() / ranks, reference_loss.item()),
            functools.partial(common.check_gradients, gradients, wanted),
        ]

    common.leave_ranks()  # first, so that no rank waits for one whose check has failed
    for check in checks:
        check()


if __name__ == "__main__":
    main()
