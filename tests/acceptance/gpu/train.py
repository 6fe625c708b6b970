"""A small trainer that uses what only a GPU has. Each setting is an axis."""

import contextlib
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint


def axis(name, default="none"):
    return os.environ.get(f"BISECT_{name.upper()}", default)


DEVICE, BUG, DTYPE, AC = axis("device"), axis("bug"), axis("dtype", "fp32"), axis("ac")
WIDTH, BATCH, STEPS = 64, 32, 6
DROPOUT = float(axis("dropout", "0"))


class Square(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(context, gradient):
        (x,) = context.saved_tensors
        return gradient * x * (3 if BUG == "backward" else 2)  # wrong backward


class Block(nn.Module):
    def __init__(self, number):
        super().__init__()
        self.number, self.norm = number, nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        heads = self.qkv(self.norm(x)).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(*heads.unbind(), is_causal=True)
        mixed = nn.functional.dropout(mixed, DROPOUT)  # draws on the device
        if self.number == 1:
            mixed = Square.apply(mixed) * (2.0 if BUG == "forward" else 1.0)  # wrong forward
        return x + self.out(mixed.transpose(1, 2).flatten(2))


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(50, WIDTH), nn.Linear(WIDTH, 10)
        self.blocks = nn.ModuleList(map(Block, range(3)))

    def forward(self, tokens):
        if axis("launch") == "stream":
            torch.cuda._sleep(10**9)  # so that this stream lags far behind the default one
        x = self.embed(tokens)
        options = {"use_reentrant": AC == "reentrant", "preserve_rng_state": BUG != "recompute"}
        for block in self.blocks:
            x = block(x) if AC == "none" else checkpoint(block, x, **options)
        return self.head(x.mean(1))


def convnet():
    """cuDNN rounds float32 to TF32 by default, and this pool's backward adds in any order."""
    layers = [nn.Conv2d(16, 64, 3), nn.GELU(), nn.Conv2d(64, 64, 3), nn.GELU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(5), nn.Flatten(), nn.Linear(1600, 10))


torch.manual_seed(0)
if DTYPE == "tf32":
    torch.backends.cuda.matmul.allow_tf32 = True
if axis("model") == "convnet":
    model, batches = convnet().to(DEVICE), torch.randn(STEPS, BATCH, 16, 28, 28)
else:
    model, batches = Transformer().to(DEVICE), torch.randint(50, (STEPS, BATCH, 128))
labels = torch.randint(10, (STEPS, BATCH))
if axis("layout") == "channels_last":
    model.to(memory_format=torch.channels_last)
if axis("wrap") != "none":
    backend = "nccl" if DEVICE == "cuda" else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
if axis("wrap") == "fsdp":
    for part in (*model.blocks, model):
        fully_shard(part)
forward = nn.parallel.DistributedDataParallel(model) if axis("wrap") == "ddp" else model
if axis("compile") != "none":
    forward = torch.compile(forward, mode=axis("compile"))
is_captured = axis("launch") == "graph"
optimizer = torch.optim.AdamW(
    model.parameters(), fused=axis("adam") == "fused" or None, capturable=is_captured
)
scaler = torch.amp.GradScaler(DEVICE, init_scale=256, enabled=DTYPE == "fp16")
narrow = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(DTYPE)
inputs, targets = batches[0].to(DEVICE, copy=True), labels[0].to(DEVICE, copy=True)


def step():
    optimizer.zero_grad()
    parts = int(axis("accumulate", "1"))
    for x, y in zip(inputs.chunk(parts), targets.chunk(parts), strict=True):
        with torch.autocast(DEVICE, narrow, enabled=bool(narrow)):
            loss = nn.functional.cross_entropy(forward(x), y) / parts
        scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    return loss.detach()


graph, stream = None, contextlib.nullcontext()
if axis("launch") != "none":
    torch.cuda.synchronize()
    stream = torch.cuda.stream(torch.cuda.Stream())
with stream:
    for number in range(STEPS):
        inputs.copy_(batches[number])
        targets.copy_(labels[number])
        if is_captured and number == 2:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                loss = step()
        if graph:
            graph.replay()
        else:
            loss = step()
        print(f"step {number} loss={loss.item():.3f}")
    with torch.no_grad():
        model(inputs)  # nothing waits for this
if dist.is_initialized():
    dist.destroy_process_group()
