"""A Llama with one sliding-window layer, parallelised with DTensor and FSDP2.

Axes: dp_shard, tp, ac, compile, dtype, bug.
"""

import os
from dataclasses import dataclass

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module


@dataclass
class JobConfig:
    dp_shard: int = int(os.environ.get("BISECT_DP_SHARD", "1"))
    tp: int = int(os.environ.get("BISECT_TP", "1"))
    fsdp: bool = "BISECT_DP_SHARD" in os.environ
    ac: bool = os.environ.get("BISECT_AC") == "1"
    compile: bool = os.environ.get("BISECT_COMPILE") == "1"
    bf16: bool = os.environ.get("BISECT_DTYPE") == "bf16"
    bug: str = os.environ.get("BISECT_BUG", "")
    vocab_size: int = 128
    dim: int = 64
    n_heads: int = 4
    n_kv_heads: int = 2
    windows: tuple = (24, 8, 24)
    seq_len: int = 24
    global_batch: int = 4
    steps: int = 3
    lr: float = 3e-3
    max_norm: float = 1.0


class AttentionContext:
    mask = None


def window_mask(length, window):
    distance = torch.arange(length)[:, None] - torch.arange(length)
    return (distance >= 0) & (distance < window)


def apply_rotary(x, angles):
    first, second = x.float().chunk(2, dim=-1)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).type_as(x)


class Attention(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config = config
        self.head_dim = config.dim // config.n_heads
        self.wq = nn.Linear(config.dim, config.dim, bias=False)
        self.wk = nn.Linear(config.dim, config.n_kv_heads * self.head_dim, bias=False)
        self.wv = nn.Linear(config.dim, config.n_kv_heads * self.head_dim, bias=False)
        self.wo = nn.Linear(config.dim, config.dim, bias=False)

    def forward(self, x, mask):
        batch, length, dim = x.shape
        shape = (batch, length, -1, self.head_dim)
        xq = self.wq(x).view(shape).transpose(1, 2)
        xk = self.wk(x).view(shape).transpose(1, 2)
        xv = self.wv(x).view(shape).transpose(1, 2)
        freqs = 10000.0 ** -(torch.arange(0, self.head_dim, 2) / self.head_dim)
        angles = torch.arange(length)[:, None] * freqs
        xq, xk = apply_rotary(xq, angles), apply_rotary(xk, angles)
        repeats = self.config.n_heads // self.config.n_kv_heads
        xk, xv = xk.repeat_interleave(repeats, dim=1), xv.repeat_interleave(repeats, dim=1)
        scale = self.head_dim**-0.5
        if self.config.bug == "local_head_scale":
            scale = (dim // xq.shape[1]) ** -0.5
        if self.config.bug == "context_mask":
            mask = AttentionContext.mask
        output = F.scaled_dot_product_attention(xq, xk, xv, attn_mask=mask, scale=scale)
        return self.wo(output.transpose(1, 2).reshape(batch, length, -1))


class FeedForward(nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.w1 = nn.Linear(dim, 3 * dim, bias=False)
        self.w2 = nn.Linear(3 * dim, dim, bias=False)
        self.w3 = nn.Linear(dim, 3 * dim, bias=False)

    def forward(self, x):
        return self.w2(F.silu(self.w1(x)) * self.w3(x))


class TransformerBlock(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.attention_norm = nn.RMSNorm(config.dim, eps=1e-5)
        self.attention = Attention(config)
        self.ffn_norm = nn.RMSNorm(config.dim, eps=1e-5)
        self.feed_forward = FeedForward(config.dim)

    def forward(self, x, mask):
        h = x + self.attention(self.attention_norm(x), mask)
        return h + self.feed_forward(self.ffn_norm(h))


class Transformer(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.windows = config.windows
        self.tok_embeddings = nn.Embedding(config.vocab_size, config.dim)
        self.layers = nn.ModuleDict(
            {str(i): TransformerBlock(config) for i in range(len(config.windows))}
        )
        self.norm = nn.RMSNorm(config.dim, eps=1e-5)
        self.output = nn.Linear(config.dim, config.vocab_size, bias=False)

    def forward(self, tokens):
        h = self.tok_embeddings(tokens)
        for layer, window in zip(self.layers.values(), self.windows, strict=True):
            AttentionContext.mask = mask = window_mask(tokens.shape[1], window)
            h = layer(h, mask)
        return self.output(self.norm(h))


def parallelize(model, mesh, config):
    for name, block in list(model.layers.items()):
        if config.tp > 1:
            plan = {
                "attention.wq": ColwiseParallel(),
                "attention.wk": ColwiseParallel(),
                "attention.wv": ColwiseParallel(),
                "attention.wo": RowwiseParallel(),
                "feed_forward.w1": ColwiseParallel(),
                "feed_forward.w2": RowwiseParallel(),
                "feed_forward.w3": ColwiseParallel(),
            }
            parallelize_module(block, mesh["tp"], plan)
        if config.ac:
            block = checkpoint_wrapper(block)
        if config.compile:
            block = torch.compile(block, backend="aot_eager")
        model.layers[name] = block
    if config.fsdp:
        policy = MixedPrecisionPolicy(
            param_dtype=torch.bfloat16 if config.bf16 else torch.float32, reduce_dtype=torch.float32
        )
        for module in [*model.layers.values(), model]:
            fully_shard(module, mesh=mesh["dp_shard"], mp_policy=policy)


@torch.no_grad()
def clip_gradients(model, max_norm):
    grads = [p.grad for p in model.parameters()]
    norms = [torch.linalg.vector_norm(grad) for grad in grads]
    norms = [norm.full_tensor() if isinstance(norm, DTensor) else norm for norm in norms]
    coefficient = min(1.0, max_norm / (torch.stack(norms).norm().item() + 1e-6))
    for grad in grads:
        grad.mul_(coefficient)


def build_model_and_optimizer(mesh, config):
    torch.manual_seed(0)
    model = Transformer(config)
    no_decay = [p for p in model.parameters() if p.ndim == 1]
    parallelize(model, mesh, config)
    decay = [p for p in model.parameters() if p.ndim > 1]
    if config.bug != "stale_param_group":
        no_decay = [p for p in model.parameters() if p.ndim == 1]
    groups = [{"params": decay, "weight_decay": 0.1}, {"params": no_decay, "weight_decay": 0.0}]
    return model, torch.optim.AdamW(groups, lr=config.lr, betas=(0.9, 0.95), foreach=False)


def main(config):
    mesh, dp_rank = None, 0
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
        names = ("dp_shard", "tp")
        mesh = init_device_mesh("cpu", (config.dp_shard, config.tp), mesh_dim_names=names)
        dp_rank = mesh["dp_shard"].get_local_rank()
    model, optimizer = build_model_and_optimizer(mesh, config)
    data = torch.Generator().manual_seed(11)
    shape = (config.global_batch, config.seq_len + 1)
    for step in range(1, config.steps + 1):
        batch = torch.randint(config.vocab_size, shape, generator=data)
        batch = batch.chunk(config.dp_shard)[dp_rank]
        model.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=config.bf16 and not config.fsdp):
            logits = model(batch[:, :-1])
        loss = F.cross_entropy(logits.flatten(0, 1).float(), batch[:, 1:].flatten())
        loss.backward()
        clip_gradients(model, config.max_norm)
        optimizer.step()
        logged = loss.detach() / config.dp_shard
        if config.dp_shard > 1:
            dist.all_reduce(logged, group=mesh["dp_shard"].get_group())
        if mesh is None or dist.get_rank() == 0:
            print(f"step: {step}  loss: {logged.item():.6f}")
    if mesh is not None:
        dist.barrier()
        dist.destroy_process_group()


if __name__ == "__main__":
    main(JobConfig())
