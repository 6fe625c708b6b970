"""Pretrain a small BERT-like encoder, with Megatron-style tensor and sequence parallelism.

Axes: tp, sp (0 or 1), attn (eager or fused), dtype (fp32 or bf16) and bug.
"""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

TP = int(os.environ.get("BISECT_TP", "1"))
SP = TP > 1 and os.environ.get("BISECT_SP") == "1"
FUSED = os.environ.get("BISECT_ATTN") == "fused"
DTYPE = {"fp32": torch.float32, "bf16": torch.bfloat16}[os.environ.get("BISECT_DTYPE", "fp32")]
BUG = os.environ.get("BISECT_BUG", "")
RANK = int(os.environ.get("RANK", "0"))
VOCAB, WIDTH, HEAD, SEQ, BATCH, PAD, MASK = 96, 32, 8, 16, 6, 0, 1


def all_reduce(x):
    x = x.contiguous().clone()
    dist.all_reduce(x)
    return x


def all_gather(x):
    parts = [torch.empty_like(x, memory_format=torch.contiguous_format) for _ in range(TP)]
    dist.all_gather(parts, x.contiguous())
    return torch.cat(parts, dim=1)


def split(x):
    return x.chunk(TP, dim=1)[RANK].contiguous()


def reduce_scatter(x):
    return split(all_reduce(x))


class Mapping(torch.autograd.Function):
    """One collective in the forward pass and its conjugate in the backward pass."""

    @staticmethod
    def forward(ctx, x, fwd, bwd):
        ctx.bwd = bwd
        return fwd(x)

    @staticmethod
    def backward(ctx, grad):
        return ctx.bwd(grad), None, None


def enter_region(x):
    if SP:
        return Mapping.apply(x, all_gather, reduce_scatter)
    return Mapping.apply(x, torch.clone, all_reduce) if TP > 1 else x


def leave_region(x):
    if SP:
        return Mapping.apply(x, reduce_scatter, all_gather)
    return Mapping.apply(x, all_reduce, torch.clone) if TP > 1 else x


def parameter(*shape, dim=None):
    full = torch.randn(shape) * (0.08 if len(shape) > 1 else 0.02)
    param = nn.Parameter(full if dim is None else full.chunk(TP, dim)[RANK].clone())
    param.sharded = dim is not None
    return param


class ColumnLinear(nn.Module):
    def __init__(self, n_in, n_out):
        super().__init__()
        self.weight, self.bias = parameter(n_out, n_in, dim=0), parameter(n_out, dim=0)

    def forward(self, x):
        return F.linear(x, self.weight, self.bias)


class RowLinear(nn.Module):
    def __init__(self, n_in, n_out, fuse_bias=False):
        super().__init__()
        self.weight, self.bias = parameter(n_out, n_in, dim=1), parameter(n_out)
        self.fuse_bias = fuse_bias

    def forward(self, x):
        if self.fuse_bias:
            return leave_region(F.linear(x, self.weight, self.bias))
        return leave_region(F.linear(x, self.weight)) + self.bias


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.value = (ColumnLinear(WIDTH, WIDTH) for _ in range(3))
        self.dense = RowLinear(WIDTH, WIDTH)

    def forward(self, x, keep):
        x = enter_region(x)
        q, k, v = (
            proj(x).unflatten(-1, (-1, HEAD)).transpose(1, 2)
            for proj in (self.query, self.key, self.value)
        )
        if FUSED:
            mask = keep.to(q.dtype) if BUG == "float_mask" else keep
            context = F.scaled_dot_product_attention(q, k, v, attn_mask=mask)
        else:
            scores = (q @ k.transpose(-1, -2) * HEAD**-0.5).masked_fill(~keep, float("-inf"))
            context = scores.softmax(-1) @ v
        return self.dense(context.transpose(1, 2).flatten(2))


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = Attention()
        self.attention_norm = nn.LayerNorm(WIDTH)
        self.intermediate = ColumnLinear(WIDTH, 3 * WIDTH)
        self.output = RowLinear(3 * WIDTH, WIDTH, fuse_bias=BUG == "row_bias")
        self.output_norm = nn.LayerNorm(WIDTH)

    def forward(self, x, keep):
        x = self.attention_norm(x + self.attention(x, keep))
        hidden = F.gelu(self.intermediate(enter_region(x)))
        return self.output_norm(x + self.output(hidden))


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.positions = nn.Embedding(VOCAB, WIDTH), nn.Embedding(SEQ, WIDTH)
        self.embed_norm = nn.LayerNorm(WIDTH)
        self.layers = nn.ModuleList(Layer() for _ in range(3))
        self.transform = nn.Linear(WIDTH, WIDTH)
        self.decoder = nn.Linear(WIDTH, VOCAB, bias=False)
        nn.init.normal_(self.words.weight, std=0.08)
        nn.init.normal_(self.positions.weight, std=0.08)
        self.decoder.weight = self.words.weight

    def forward(self, tokens):
        keep = (tokens != PAD)[:, None, None, :]
        x = self.embed_norm(self.words(tokens) + self.positions(torch.arange(SEQ)))
        if SP:
            x = Mapping.apply(x, split, all_gather)
        for layer in self.layers:
            x = layer(x, keep)
        if SP:
            backward = reduce_scatter if BUG == "gather_grad" else split
            x = Mapping.apply(x, all_gather, backward)
        return self.decoder(F.gelu(self.transform(x)))


def sync_sequence_parallel_grads(model):
    for name, param in model.layers.named_parameters():
        if BUG == "norm_grad" and "attention_norm" in name:
            continue
        if not getattr(param, "sharded", False):
            dist.all_reduce(param.grad)


def clip_gradients(params, max_norm):
    total = torch.zeros(())
    for param in params:
        if RANK == 0 or getattr(param, "sharded", False) or BUG == "clip_replicas":
            total += param.grad.float().square().sum()
    if TP > 1:
        dist.all_reduce(total)
    scale = (max_norm / (total.sqrt() + 1e-6)).clamp(max=1.0)
    for param in params:
        param.grad.mul_(scale)


def make_batch(generator):
    tokens = torch.randint(2, VOCAB, (BATCH, SEQ), generator=generator)
    real = torch.arange(SEQ) < torch.randint(9, SEQ + 1, (BATCH, 1), generator=generator)
    chosen = real & (torch.rand(BATCH, SEQ, generator=generator) < 0.3)
    inputs = tokens.masked_fill(chosen, MASK).masked_fill(~real, PAD)
    return inputs, tokens.masked_fill(~chosen, -100)


def main():
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    torch.manual_seed(7)
    model = Encoder().to(DTYPE)
    params = list(model.parameters())
    optimizer = torch.optim.SGD(params, lr=0.2, momentum=0.9)
    generator = torch.Generator().manual_seed(8)
    for step in range(1, 4):
        inputs, labels = make_batch(generator)
        loss = F.cross_entropy(model(inputs).float().flatten(0, 1), labels.flatten())
        loss.backward()
        if SP:
            sync_sequence_parallel_grads(model)
        clip_gradients(params, 0.25)
        optimizer.step()
        optimizer.zero_grad()
        if RANK == 0:
            print(f"step {step} loss {loss.item():.6f}")
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
