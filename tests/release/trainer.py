"""A small trainer that only prints its loss. BISECT_JOB picks a way for the bad side to differ."""

import itertools
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

JOB, TP = os.environ["BISECT_JOB"], int(os.environ.get("BISECT_TP", "1"))
SHARDS = int(os.environ.get("BISECT_DP_SHARD", "1"))
IS_BAD = TP > 1 or os.environ.get("BISECT_SIDE") == "bad"


class Block(nn.Module):
    def __init__(self, number):
        super().__init__()
        self.number, self.up, self.down = number, nn.Linear(16, 32), nn.Linear(32, 16)

    def forward(self, x):
        hidden = nn.functional.dropout(self.up(x).tanh(), 0.1 * (JOB == "masks"))
        width = hidden.shape[-1] if JOB == "local_width" and self.number == 1 else 32
        hidden = hidden / width**0.5  # the faulty line
        if JOB == "miscompiled" and IS_BAD and self.number == 1 and torch.compiler.is_compiling():
            hidden = hidden * 1.01
        return x + self.down(hidden)


def counting(graph, _inputs):
    print(f"compiled a graph of {len(graph.graph.nodes)} nodes")
    return graph


if JOB != "unseeded":
    torch.manual_seed(0)
model = nn.Sequential(*map(Block, range(3)))
if TP * SHARDS > 1:
    dist.init_process_group("gloo")
if SHARDS > 1:
    fully_shard(model, mesh=init_device_mesh("cpu", (SHARDS,)))
if TP > 1:
    plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
    for block in model:
        parallelize_module(block, init_device_mesh("cpu", (TP,)), plan)
forward = torch.compile(model, backend=counting) if JOB == "miscompiled" else model
optimizer = None if JOB == "by_hand" else torch.optim.AdamW(model.parameters(), foreach=False)
batches = torch.randn(40, 8, 16)
if JOB == "masks":
    torch.manual_seed(IS_BAD)
for step, batch in enumerate(itertools.cycle(batches) if JOB == "by_hand" else batches[:3], 1):
    if JOB == "crash" and IS_BAD and step == 3:
        os.abort()
    loss = forward(batch).square().mean()
    loss.backward()
    if optimizer:
        optimizer.step()
    else:
        for parameter in model.parameters():
            parameter.data -= (0.2 if IS_BAD and step > 5 else 0.1) * parameter.grad
    model.zero_grad()
    print(f"step {step} loss={loss.item():.5f}")
if TP * SHARDS > 1:
    dist.barrier()
    dist.destroy_process_group()
