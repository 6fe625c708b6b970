"""A causal time-series forecaster with a GPipe schedule or context parallelism.

Axes: pp or cp (one at a time), checkpoint, dropout (applied from step 3), dtype, bug.
"""

import os
from types import SimpleNamespace

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

args = SimpleNamespace(
    pp=int(os.environ.get("BISECT_PP", "1")),
    cp=int(os.environ.get("BISECT_CP", "1")),
    checkpoint=os.environ.get("BISECT_CHECKPOINT") == "1",
    dropout=float(os.environ.get("BISECT_DROPOUT", "0")),
    bf16=os.environ.get("BISECT_DTYPE") == "bf16",
    bug=os.environ.get("BISECT_BUG", ""),
    rank=int(os.environ.get("RANK", "0")),
    channels=6,
    width=32,
    heads=2,
    depth=4,
    length=40,
    micro_batch=3,
    micro_batches=2,
    steps=4,
    dropout_from=3,
)
STAGE = args.rank // args.cp
CP_RANK = args.rank % args.cp
IS_FIRST, IS_LAST = STAGE == 0, args.pp - 1 == STAGE


class GatherTime(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        pieces = [torch.empty_like(x) for _ in range(args.cp)]
        dist.all_gather(pieces, x)
        return torch.cat(pieces, dim=1)

    @staticmethod
    def backward(ctx, grad):
        grad = grad.clone(memory_format=torch.contiguous_format)
        if args.bug != "kv_grad_reduce":
            dist.all_reduce(grad)
        return grad.chunk(args.cp, dim=1)[CP_RANK]


class CausalAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.to_q = nn.Linear(args.width, args.width, bias=False)
        self.to_kv = nn.Linear(args.width, 2 * args.width, bias=False)
        self.to_out = nn.Linear(args.width, args.width)

    def forward(self, x):
        q, kv = self.to_q(x), self.to_kv(x)
        if args.cp > 1:
            kv = GatherTime.apply(kv)
        q, k, v = (t.unflatten(-1, (args.heads, -1)) for t in (q, *kv.chunk(2, dim=-1)))
        sim = torch.einsum("bihd,bjhd->bhij", q, k) * q.shape[-1] ** -0.5
        rows = torch.arange(x.shape[1]) + CP_RANK * x.shape[1]
        sim = sim.masked_fill(rows[:, None] < torch.arange(args.length), float("-inf"))
        out = torch.einsum("bhij,bjhd->bihd", sim.softmax(dim=-1), v)
        return self.to_out(out.flatten(2))


class FeedForward(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc_in = nn.Linear(args.width, 4 * args.width)
        self.drop = nn.Dropout(0.0)
        self.fc_out = nn.Linear(4 * args.width, args.width)

    def forward(self, x):
        hidden = self.drop(F.gelu(self.fc_in(x)))
        return self.fc_out(hidden)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attn_norm = nn.LayerNorm(args.width)
        self.attn = CausalAttention()
        self.ff_norm = nn.LayerNorm(args.width)
        self.ff = FeedForward()

    def forward(self, x):
        x = x + self.attn(self.attn_norm(x))
        return x + self.ff(self.ff_norm(x))


class SeriesEmbedding(nn.Module):
    def __init__(self):
        super().__init__()
        self.value = nn.Linear(args.channels, args.width)
        self.position = nn.Embedding(args.length, args.width)
        nn.init.normal_(self.position.weight, std=0.1)

    def forward(self, series):
        offset = 0 if args.bug == "position_offset" else CP_RANK * series.shape[1]
        positions = torch.arange(offset, offset + series.shape[1])
        return self.value(series) + self.position(positions)


class Forecaster(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = SeriesEmbedding()
        self.blocks = nn.ModuleDict({str(i): Block() for i in range(args.depth)})
        self.norm = nn.LayerNorm(args.width)
        self.head = nn.Linear(args.width, args.channels)

    def forward(self, x):
        if self.embed is not None:
            x = self.embed(x)
        for block in self.blocks.values():
            if args.checkpoint:
                keep_rng = args.bug != "recompute_rng"
                x = checkpoint(block, x, use_reentrant=False, preserve_rng_state=keep_rng)
            else:
                x = block(x)
        return x if self.head is None else self.head(self.norm(x))


def keep_stage(model):
    for i in range(args.depth):
        owner = i % args.pp if args.bug == "stage_division" else i * args.pp // args.depth
        if owner != STAGE:
            del model.blocks[str(i)]
    if not IS_FIRST:
        model.embed = None
    if not IS_LAST:
        model.norm = model.head = None
    return model


def receive(source):
    buffer = torch.empty(args.micro_batch, args.length, args.width)
    dist.recv(buffer, source)
    return buffer


def run_schedule(model, inputs, targets):
    in_flight, total = [], torch.zeros(())
    for series, target in zip(inputs, targets, strict=True):
        x = series if IS_FIRST else receive(STAGE - 1).requires_grad_()
        with torch.autocast("cpu", torch.bfloat16, enabled=args.bf16):
            y = model(x)
        if IS_LAST:
            y = F.smooth_l1_loss(y.float(), target) / (args.micro_batches * args.cp)
            total += y.detach()
        else:
            dist.send(y.detach(), STAGE + 1)
        in_flight.append((x, y))
    for x, y in in_flight:
        y.backward(None if IS_LAST else receive(STAGE + 1))
        if not IS_FIRST:
            dist.send(x.grad, STAGE - 1)
    return total


def next_batch(generator):
    shape = (args.micro_batches, args.micro_batch, 1, args.channels)
    frequency = torch.rand(shape, generator=generator) * 0.5
    phase = torch.rand(shape, generator=generator) * 6.28
    series = torch.sin(torch.arange(args.length + 1)[:, None] * frequency + phase)
    series = series + 0.1 * torch.randn(series.shape, generator=generator)
    return [t.chunk(args.cp, dim=2)[CP_RANK] for t in (series[:, :, :-1], series[:, :, 1:])]


def train():
    torch.manual_seed(2024)
    model = keep_stage(Forecaster())
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    generator = torch.Generator().manual_seed(9)
    for step in range(1, args.steps + 1):
        for block in model.blocks.values():
            block.ff.drop.p = args.dropout if step >= args.dropout_from else 0.0
        loss = run_schedule(model, *next_batch(generator))
        if args.cp > 1:
            dist.all_reduce(loss)
            for parameter in model.parameters():
                dist.all_reduce(parameter.grad)
        optimizer.step()
        optimizer.zero_grad()
        if IS_LAST and CP_RANK == 0:
            print(f"step={step} loss={loss.item():.6f}")


if __name__ == "__main__":
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    train()
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()
