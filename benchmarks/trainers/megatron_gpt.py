"""A GPT with Megatron-style tensor and sequence parallelism and fp32 main weights.

Axes: tp, sp, recompute, clip, dtype, bug.
"""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

TP = int(os.environ.get("BISECT_TP", "1"))
SP = os.environ.get("BISECT_SP", "0") == "1" and TP > 1
RECOMPUTE = os.environ.get("BISECT_RECOMPUTE", "0") == "1"
CLIP = float(os.environ.get("BISECT_CLIP", "0"))
DTYPE = {"fp32": torch.float32, "bf16": torch.bfloat16}[os.environ.get("BISECT_DTYPE", "fp32")]
BUG = os.environ.get("BISECT_BUG", "")
RANK = int(os.environ.get("RANK", "0"))

VOCAB, HIDDEN, HEADS, LAYERS, SEQ, BATCH, STEPS = 96, 64, 4, 2, 32, 4, 3
_MEMORY_BUFFERS = {}


def get_buffer(name, like):
    if name not in _MEMORY_BUFFERS:
        _MEMORY_BUFFERS[name] = torch.empty_like(like)
    return _MEMORY_BUFFERS[name]


def _reduce(x):
    x = x.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(x)
    return x


def _gather_sequence(x):
    out = x.new_empty(x.shape[0] * TP, *x.shape[1:])
    dist.all_gather_into_tensor(out, x.contiguous())
    return out


def _reduce_scatter_sequence(x):
    out = x.new_empty(x.shape[0] // TP, *x.shape[1:])
    dist.reduce_scatter_tensor(out, x.contiguous())
    return out


class _EnterParallelRegion(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return _gather_sequence(x) if SP else x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return _reduce_scatter_sequence(grad) if SP else _reduce(grad)


class _LeaveParallelRegion(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return _reduce_scatter_sequence(x) if SP else _reduce(x)

    @staticmethod
    def backward(ctx, grad):
        return _gather_sequence(grad) if SP else grad


def enter_region(x):
    return _EnterParallelRegion.apply(x) if TP > 1 else x


def leave_region(x):
    return _LeaveParallelRegion.apply(x) if TP > 1 else x


class CheckpointFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx, run_function, hidden):
        ctx.run_function = run_function
        if BUG == "shared_stash":
            ctx.stash = get_buffer("checkpoint", hidden).copy_(hidden)
        else:
            ctx.stash = hidden.clone()
        return run_function(hidden)

    @staticmethod
    def backward(ctx, grad):
        hidden = ctx.stash.detach().requires_grad_()
        with torch.enable_grad():
            output = ctx.run_function(hidden)
        torch.autograd.backward(output, grad)
        return None, hidden.grad


class VocabParallelCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits, target):
        width = logits.shape[-1]
        peak = logits.amax(dim=-1)
        if TP > 1:
            dist.all_reduce(peak, op=dist.ReduceOp.MAX)
        logits = logits - peak.unsqueeze(-1)
        local = target - RANK * width
        mine = (local >= 0) & (local < width)
        index = local.clamp(0, width - 1).unsqueeze(-1)
        picked = logits.gather(-1, index).squeeze(-1) * mine
        exp = logits.exp()
        total = exp.sum(dim=-1)
        if TP > 1:
            dist.all_reduce(picked)
            dist.all_reduce(total)
        ctx.save_for_backward(exp / total.unsqueeze(-1), index, mine)
        return total.log() - picked

    @staticmethod
    def backward(ctx, grad):
        softmax, index, mine = ctx.saved_tensors
        grad_logits = softmax.scatter_add(-1, index, -mine.unsqueeze(-1).to(softmax.dtype))
        return grad_logits * grad.unsqueeze(-1), None


def partition(master, dim):
    param = nn.Parameter(master.chunk(TP, dim)[RANK].clone().to(DTYPE))
    param.tensor_model_parallel = True
    return param


class VocabParallelEmbedding(nn.Module):
    def __init__(self):
        super().__init__()
        self.start = RANK * VOCAB // TP
        self.end = self.start + VOCAB // TP
        self.weight = partition(torch.randn(VOCAB, HIDDEN) * 0.02, 0)

    def forward(self, ids):
        if TP == 1:
            return F.embedding(ids, self.weight)
        if BUG == "embedding_mask":
            outside = (ids <= self.start) | (ids >= self.end)
        else:
            outside = (ids < self.start) | (ids >= self.end)
        output = F.embedding((ids - self.start).masked_fill(outside, 0), self.weight)
        output = output.masked_fill(outside.unsqueeze(-1), 0.0)
        return leave_region(output)


class ColumnParallelLinear(nn.Module):
    def __init__(self, fan_in, fan_out, bias=True):
        super().__init__()
        self.weight = partition(torch.randn(fan_out, fan_in) * 0.02, 0)
        self.bias = partition(torch.zeros(fan_out), 0) if bias else None

    def forward(self, x):
        return F.linear(enter_region(x), self.weight, self.bias)


class RowParallelLinear(nn.Module):
    def __init__(self, fan_in, fan_out, fuse_bias=False):
        super().__init__()
        self.fuse_bias = fuse_bias
        self.weight = partition(torch.randn(fan_out, fan_in) * 0.02, 1)
        self.bias = nn.Parameter(torch.zeros(fan_out, dtype=DTYPE))
        self.bias.sequence_parallel = SP

    def forward(self, x):
        if self.fuse_bias:
            return leave_region(F.linear(x, self.weight, self.bias))
        output = leave_region(F.linear(x, self.weight))
        return output + self.bias


class LayerNorm(nn.Module):
    def __init__(self, sequence_parallel):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(HIDDEN, dtype=DTYPE))
        self.bias = nn.Parameter(torch.zeros(HIDDEN, dtype=DTYPE))
        self.weight.sequence_parallel = self.bias.sequence_parallel = sequence_parallel

    def forward(self, x):
        return F.layer_norm(x, (HIDDEN,), self.weight, self.bias)


class SelfAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear_qkv = ColumnParallelLinear(HIDDEN, 3 * HIDDEN)
        self.linear_proj = RowParallelLinear(HIDDEN, HIDDEN)

    def forward(self, x):
        mixed = self.linear_qkv(x).view(SEQ, BATCH, HEADS // TP, -1)
        query, key, value = mixed.permute(1, 2, 0, 3).chunk(3, dim=-1)
        scores = query @ key.transpose(-1, -2) * query.shape[-1] ** -0.5
        future = torch.ones(SEQ, SEQ, dtype=torch.bool).triu(1)
        probs = scores.float().masked_fill(future, -10000.0).softmax(dim=-1).to(DTYPE)
        context = (probs @ value).permute(2, 0, 1, 3).reshape(SEQ, BATCH, -1)
        return self.linear_proj(context)


class MLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear_fc1 = ColumnParallelLinear(HIDDEN, 4 * HIDDEN)
        self.linear_fc2 = RowParallelLinear(4 * HIDDEN, HIDDEN, fuse_bias=BUG == "fused_row_bias")

    def forward(self, x):
        return self.linear_fc2(F.gelu(self.linear_fc1(x)))


class TransformerLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.input_layernorm = LayerNorm(SP)
        self.self_attention = SelfAttention()
        self.pre_mlp_layernorm = LayerNorm(SP and BUG != "layernorm_grads")
        self.mlp = MLP()

    def forward(self, hidden):
        hidden = hidden + self.self_attention(self.input_layernorm(hidden))
        return hidden + self.mlp(self.pre_mlp_layernorm(hidden))


class GPTModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.word_embeddings = VocabParallelEmbedding()
        self.position_embeddings = nn.Parameter((torch.randn(SEQ, 1, HIDDEN) * 0.02).to(DTYPE))
        self.position_embeddings.sequence_parallel = SP
        self.layers = nn.ModuleList(TransformerLayer() for _ in range(LAYERS))
        self.final_layernorm = LayerNorm(SP)
        self.output_layer = ColumnParallelLinear(HIDDEN, VOCAB, bias=False)

    def forward(self, ids, labels):
        positions = self.position_embeddings.chunk(TP)[RANK] if SP else self.position_embeddings
        hidden = self.word_embeddings(ids) + positions
        for layer in self.layers:
            hidden = CheckpointFunction.apply(layer, hidden) if RECOMPUTE else layer(hidden)
        logits = self.output_layer(self.final_layernorm(hidden))
        return VocabParallelCrossEntropy.apply(logits.float(), labels).mean()


def finalize_model_grads(model):
    for param in model.parameters():
        if getattr(param, "sequence_parallel", False):
            dist.all_reduce(param.grad)


class MixedPrecisionOptimizer:
    def __init__(self, params):
        self.params = list(params)
        self.main_params = self.params
        if torch.float32 != DTYPE:
            self.main_params = [p.detach().float().requires_grad_() for p in self.params]
        self.inner = torch.optim.AdamW(self.main_params, lr=1e-3, betas=(0.9, 0.95))

    def clip_grad_norm(self):
        total = torch.zeros(())
        for param, main in zip(self.params, self.main_params, strict=True):
            counted = RANK == 0 or getattr(param, "tensor_model_parallel", False)
            if counted or BUG == "clip_duplicates":
                total += main.grad.square().sum()
        if TP > 1:
            dist.all_reduce(total)
        coefficient = (CLIP / (total.sqrt() + 1e-6)).clamp(max=1.0)
        for main in self.main_params:
            main.grad.mul_(coefficient)

    @torch.no_grad()
    def step(self):
        pairs = zip(self.params, self.main_params, strict=True)
        copies = [(param, main) for param, main in pairs if param is not main]
        for param, main in copies:
            main.grad = param.grad.float()
        if CLIP:
            self.clip_grad_norm()
        self.inner.step()
        for param, main in copies:
            param.copy_(main)


def pretrain():
    torch.manual_seed(1234)
    model = GPTModel()
    optimizer = MixedPrecisionOptimizer(model.parameters())
    data = torch.Generator().manual_seed(5)
    for iteration in range(1, STEPS + 1):
        tokens = torch.randint(VOCAB, (SEQ + 1, BATCH), generator=data)
        model.zero_grad()
        loss = model(tokens[:-1], tokens[1:])
        loss.backward()
        finalize_model_grads(model)
        optimizer.step()
        if RANK == 0:
            print(f"iteration {iteration} | lm loss {loss.item():.6f}")


if __name__ == "__main__":
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    pretrain()
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()
