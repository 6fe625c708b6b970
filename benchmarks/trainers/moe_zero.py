"""A mixture-of-experts language model with expert parallelism and a ZeRO-1 optimizer.

Axes: dp, ep (1 or equal to dp), dtype, bug.
"""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

bug = os.getenv("BISECT_BUG", "")
use_bf16 = os.getenv("BISECT_DTYPE", "fp32") == "bf16"
ep_size = int(os.getenv("BISECT_EP", "1"))
world_size = int(os.getenv("WORLD_SIZE", "1"))
rank = int(os.getenv("RANK", "0"))

vocab_size, d_model, n_head, n_layer = 80, 48, 3, 3
n_expert, top_k = 4, 2
batch_size, block_size, max_iters = 4, 16, 4


class AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, send_sizes, recv_sizes):
        ctx.sizes = (recv_sizes, send_sizes)
        out = x.new_empty(sum(recv_sizes), x.shape[1])
        dist.all_to_all_single(out, x.contiguous(), recv_sizes, send_sizes)
        return out

    @staticmethod
    def backward(ctx, grad):
        return AllToAll.apply(grad, *ctx.sizes), None, None


class Expert(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(d_model, 2 * d_model)
        self.down = nn.Linear(2 * d_model, d_model)

    def forward(self, x):
        return self.down(F.gelu(self.up(x)))


class SparseMoE(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(d_model, n_expert, bias=False)
        experts = [Expert() for _ in range(n_expert)]
        per_rank = n_expert // ep_size
        first = rank % ep_size * per_rank
        self.experts = nn.ModuleDict({str(i): experts[i] for i in range(first, first + per_rank)})
        for p in self.experts.parameters():
            p.expert_parallel = ep_size > 1

    def run_experts(self, tokens, counts):
        chunks = zip(self.experts.values(), tokens.split(counts.tolist()), strict=True)
        return torch.cat([expert(chunk) for expert, chunk in chunks])

    def run_remote_experts(self, tokens, counts):
        incoming = torch.empty_like(counts)
        dist.all_to_all_single(incoming, counts)
        send = counts.view(ep_size, -1).sum(1).tolist()
        recv = incoming.view(ep_size, -1).sum(1).tolist()
        tokens = AllToAll.apply(tokens, send, recv)
        local_ids = torch.arange(len(self.experts)).repeat(ep_size).repeat_interleave(incoming)
        order = local_ids.argsort(stable=True)
        out = self.run_experts(tokens[order], incoming.view(ep_size, -1).sum(0))
        out = out[order.argsort()]
        if bug == "combine_dtype":
            out = out.to(torch.bfloat16)
        return AllToAll.apply(out, recv, send)

    def forward(self, x):
        flat = x.flatten(0, 1)
        with torch.autocast("cpu", enabled=False):
            probs = self.router(flat.float()).softmax(-1)
        gates, chosen = probs.topk(top_k)
        order = chosen.flatten().argsort(stable=True)
        counts = chosen.flatten().bincount(minlength=n_expert)
        source = order // top_k
        run = self.run_remote_experts if ep_size > 1 else self.run_experts
        out = run(flat[source], counts) * gates.flatten()[order, None]
        return torch.zeros_like(flat).index_add(0, source, out).view_as(x)


class Block(nn.Module):
    def __init__(self, sparse):
        super().__init__()
        self.ln_1 = nn.LayerNorm(d_model)
        self.c_attn = nn.Linear(d_model, 3 * d_model, bias=False)
        self.c_proj = nn.Linear(d_model, d_model, bias=False)
        self.ln_2 = nn.LayerNorm(d_model)
        self.ffn = SparseMoE() if sparse else Expert()

    def forward(self, x):
        q, k, v = self.c_attn(self.ln_1(x)).unflatten(-1, (3, n_head, -1)).permute(2, 0, 3, 1, 4)
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.c_proj(y.transpose(1, 2).flatten(2))
        return x + self.ffn(self.ln_2(x))


class MoELanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.wte = nn.Embedding(vocab_size, d_model)
        self.wpe = nn.Embedding(block_size, d_model)
        self.h = nn.ModuleList(Block(sparse=i > 0) for i in range(n_layer))
        self.ln_f = nn.LayerNorm(d_model)
        self.lm_head = nn.Linear(d_model, vocab_size, bias=False)

    def forward(self, idx):
        x = self.wte(idx) + self.wpe(torch.arange(idx.shape[1]))
        for block in self.h:
            x = block(x)
        return self.lm_head(self.ln_f(x))


def is_expert_parallel(p):
    return getattr(p, "expert_parallel", False)


def reduce_gradients(model):
    for name, p in model.named_parameters():
        if is_expert_parallel(p):
            if bug != "expert_grad_scale":
                p.grad.div_(world_size)
            continue
        if bug == "router_grads" and ".router." in name:
            continue
        dist.all_reduce(p.grad)
        p.grad.div_(world_size)


class ShardedRMSprop(torch.optim.Optimizer):
    """Each replicated parameter has one owner, which keeps its state and broadcasts it."""

    def __init__(self, params, lr, beta=0.95, eps=1e-6):
        super().__init__(params, {"lr": lr, "beta": beta, "eps": eps})
        self.replicated = [p for p in self.param_groups[0]["params"] if not is_expert_parallel(p)]
        self.owner = {p: i % world_size for i, p in enumerate(self.replicated)}

    def update(self, p, group):
        state = self.state[p]
        if not state:
            state.update(step=0, square_avg=torch.zeros_like(p))
        state["step"] += 1
        state["square_avg"].lerp_(p.grad.square(), 1 - group["beta"])
        denom = (state["square_avg"] / (1 - group["beta"] ** state["step"])).sqrt() + group["eps"]
        p.addcdiv_(p.grad, denom, value=-group["lr"])

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                if self.owner.get(p, rank) == rank:
                    self.update(p, group)
        if world_size > 1:
            stop = len(self.replicated) - 1 if bug == "broadcast_tail" else len(self.replicated)
            for p in self.replicated[:stop]:
                dist.broadcast(p.data, src=self.owner[p])


if "RANK" in os.environ:
    dist.init_process_group("gloo")
torch.manual_seed(1337)
model = MoELanguageModel()
optimizer = ShardedRMSprop(model.parameters(), lr=1e-3)
sampler = torch.Generator().manual_seed(7)

for it in range(1, max_iters + 1):
    batch = torch.randint(vocab_size, (batch_size, block_size + 1), generator=sampler)
    batch = batch.chunk(world_size)[rank]
    with torch.autocast("cpu", torch.bfloat16, enabled=use_bf16):
        logits = model(batch[:, :-1])
    loss = F.cross_entropy(logits.float().flatten(0, 1), batch[:, 1:].flatten())
    loss.backward()
    if world_size > 1:
        reduce_gradients(model)
    optimizer.step()
    optimizer.zero_grad()
    mean_loss = loss.detach() / world_size
    if world_size > 1:
        dist.all_reduce(mean_loss)
    if rank == 0:
        print(f"iter {it}: loss {mean_loss.item():.6f}")

if dist.is_initialized():
    dist.barrier()
    dist.destroy_process_group()
