"""A canary: train a tiny mixture-of-experts transformer under any mix of parallelisms.

It uses FSDP2, DTensor tensor parallel, context parallel, all-to-all expert parallel and a 1F1B
pipeline, with each layer checkpointed and compiled. Every step's loss and gradients are checked
against an unsharded eager copy. The world size is dp_shard * cp * tp * pp.

    BISECT_DP_SHARD=2 BISECT_TP=2 BISECT_EP=2 BISECT_COMPILE=aot_eager BISECT_AC=full \
        torchrun --nproc-per-node 4 repro_transformer.py
"""

from __future__ import annotations

import contextlib
import copy
import importlib
import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.nn import functional

import _common as common

VOCABULARY, WIDTH, HEAD_WIDTH, EXPERTS = 32, 64, 8, 8
BATCH, TOKENS, STEPS, LEARNING_RATE = 8, 16, 3, 0.1
MESH_AXES = ("pp", "dp_shard", "cp", "tp")

Step = tuple[float, dict[str, torch.Tensor]]  # a loss and its gradients


def linear(inputs: int = WIDTH, outputs: int = WIDTH) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=False)


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.wq, self.wk, self.wv, self.wo = linear(), linear(), linear(), linear()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        per_head = (x.shape[0], x.shape[1], -1, HEAD_WIDTH)
        query = self.wq(x).view(per_head).transpose(1, 2)
        key = self.wk(x).view(per_head).transpose(1, 2)
        value = self.wv(x).view(per_head).transpose(1, 2)
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        return self.wo(mixed.transpose(1, 2).flatten(2))


class Dense(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.up, self.down = linear(), linear()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.down(functional.silu(self.up(x)))


class Mixture(nn.Module):
    """Top-2 routing. Each expert has a slot for every token, so no shape depends on the data."""

    def __init__(self) -> None:
        super().__init__()
        self.gate = linear(outputs=EXPERTS)
        self.experts = nn.Parameter(torch.randn(EXPERTS, WIDTH, WIDTH) / math.sqrt(WIDTH))
        self.group: Any = None

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        tokens = x.flatten(0, 1)
        scores = self.gate(tokens).softmax(dim=-1)
        chosen = scores >= scores.detach().topk(2).values[:, -1:]
        slots = self.exchange(chosen.T[:, :, None] * tokens)
        by_sender = slots.view(-1, self.experts.shape[0], *tokens.shape)
        results = self.exchange(functional.silu(by_sender @ self.experts).flatten(0, 1))
        return (results * scores.T[:, :, None]).sum(dim=0).view_as(x)

    def exchange(self, slots: torch.Tensor) -> torch.Tensor:
        if self.group is None:
            return slots
        return collectives.all_to_all_single_autograd(slots.contiguous(), None, None, self.group)


class Layer(nn.Module):
    def __init__(self, feed_forward: nn.Module) -> None:
        super().__init__()
        self.attention, self.feed_forward = Attention(), feed_forward
        self.attention_norm, self.feed_forward_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x + self.attention(self.attention_norm(x))
        return x + self.feed_forward(self.feed_forward_norm(x))


class Transformer(nn.Module):
    def __init__(self, depth: int) -> None:
        super().__init__()
        self.embedding: Any = nn.Embedding(VOCABULARY + TOKENS, WIDTH)
        layers = {str(i): Layer(Mixture() if i % 2 else Dense()) for i in range(depth)}
        self.layers = nn.ModuleDict(layers)
        self.head: Any = linear(outputs=VOCABULARY)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self.embedding is not None:
            x = self.embedding(x).sum(dim=2)  # a token's row plus its position's
        for layer in self.layers.values():
            x = layer(x)
        return x if self.head is None else self.head(x)


def loss_of(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def make_batch() -> list[torch.Tensor]:
    text = torch.randint(VOCABULARY, (BATCH, TOKENS + 1)).to(common.DEVICE)
    positions = VOCABULARY + torch.arange(TOKENS, device=common.DEVICE).expand(BATCH, -1)
    return [torch.stack([text[:, :-1], positions], dim=2), text[:, 1:]]


def load(module: str, name: str) -> Any:
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError):
        common.skip(f"this torch has no {module}.{name}")


def keep_stage(model: Transformer, mesh: DeviceMesh) -> None:
    stage, stages = mesh.get_local_rank(), mesh.size()
    for name in list(model.layers):
        if int(name) != stage:
            del model.layers[name]
    if stage > 0:
        model.embedding = None
    if stage < stages - 1:
        model.head = None


def split_matmuls(layer: Layer, mesh: DeviceMesh) -> None:
    parallel = importlib.import_module("torch.distributed.tensor.parallel")
    columns, rows = ["attention.wq", "attention.wk", "attention.wv"], ["attention.wo"]
    if isinstance(layer.feed_forward, Dense):
        columns, rows = [*columns, "feed_forward.up"], [*rows, "feed_forward.down"]
    plan = {name: parallel.ColwiseParallel() for name in columns}
    plan |= {name: parallel.RowwiseParallel() for name in rows}
    parallel.parallelize_module(layer, mesh, plan)


class Parallel:
    """This rank's part of the model, and how to run and combine it."""

    def __init__(self, model: Transformer, degrees: dict[str, int]) -> None:
        self.model, self.degrees = model, degrees
        shape = tuple(degrees[axis] for axis in MESH_AXES)
        self.mesh = init_device_mesh(common.DEVICE, shape, mesh_dim_names=MESH_AXES)
        self.stage_ranks = math.prod(shape[1:])
        self.split_experts: set[nn.Parameter] = set()
        if degrees["pp"] > 1:
            keep_stage(model, self.mesh["pp"])
        if degrees["tp"] > 1:
            for layer in model.layers.values():
                split_matmuls(layer, self.mesh["tp"])
        if degrees["ep"] > 1:
            self.spread_experts()
        if degrees["dp_shard"] > 1:
            self.shard_parameters()
        self.schedule = self.make_schedule() if degrees["pp"] > 1 else None

    def spread_experts(self) -> None:
        ep, names = self.degrees["ep"], ("pp", "copies", "ep")
        shape = (self.degrees["pp"], self.stage_ranks // ep, ep)
        self.expert_mesh = init_device_mesh(common.DEVICE, shape, mesh_dim_names=names)
        for module in self.model.modules():
            if isinstance(module, Mixture):
                mine = module.experts.detach().chunk(ep)[self.expert_mesh.get_local_rank("ep")]
                module.experts = nn.Parameter(mine.clone())
                module.group = self.expert_mesh.get_group("ep")
                self.split_experts.add(module.experts)

    def shard_parameters(self) -> None:
        fully_shard = load("torch.distributed.fsdp", "fully_shard")
        if "ignored_params" not in inspect.signature(fully_shard).parameters:
            common.skip("this torch's FSDP2 has no ignored_params, and does not run on a CPU")
        for module in (*self.model.layers.values(), self.model):
            fully_shard(module, mesh=self.mesh["dp_shard"], ignored_params=self.split_experts)

    def make_schedule(self) -> Any:
        stage_type = load("torch.distributed.pipelining", "PipelineStage")
        schedule_type = load("torch.distributed.pipelining", "Schedule1F1B")
        if "scale_grads" not in inspect.signature(schedule_type).parameters:
            common.skip("this torch's pipeline schedules do not average over microbatches")
        mesh, device = self.mesh["pp"], next(self.model.parameters()).device
        place = (mesh.get_local_rank(), mesh.size(), device)
        stage = stage_type(self.model, *place, group=mesh.get_group())
        return schedule_type(stage, n_microbatches=mesh.size(), loss_fn=loss_of)

    def split_sequence(self, batch: list[torch.Tensor]) -> Any:
        if self.degrees["cp"] == 1:
            return contextlib.nullcontext()
        common.serve_flash_attention_on_cpu()
        buffers = {"buffers": batch, "buffer_seq_dims": [1, 1], "no_restore_buffers": set(batch)}
        return common.load_context_parallel()(self.mesh["cp"], **buffers)

    def forward_backward(self, inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        if self.schedule is None:
            loss = loss_of(self.model(inputs), targets)
            loss.backward()
            return loss.detach()
        if self.model.head is None:
            self.schedule.step(*([] if self.model.embedding is None else [inputs]))
            return torch.zeros((), device=inputs.device)
        losses: list[torch.Tensor] = []
        self.schedule.step(target=targets, losses=losses)
        return torch.stack(losses).detach().mean()

    def whole_gradient(self, parameter: nn.Parameter) -> torch.Tensor:
        """Finish the averaging that FSDP2 leaves undone, in place, and gather the shards."""
        gradient = parameter.grad
        if parameter in self.split_experts:
            dist.all_reduce(gradient, group=self.expert_mesh.get_group("copies"))
            gradient /= self.stage_ranks
            shards = [torch.empty_like(gradient) for _ in range(self.degrees["ep"])]
            dist.all_gather(shards, gradient, group=self.expert_mesh.get_group("ep"))
            return torch.cat(shards)
        sharded = hasattr(gradient, "full_tensor")
        if self.degrees["cp"] > 1:
            local = gradient.to_local() if sharded else gradient
            dist.all_reduce(local, group=self.mesh.get_group("cp"))
            local /= self.degrees["cp"]
        return (gradient.full_tensor() if sharded else gradient).clone()

    def step(self, batch: list[torch.Tensor]) -> Step:
        index = self.mesh.get_local_rank("dp_shard")
        mine = [tensor.chunk(self.degrees["dp_shard"])[index].clone() for tensor in batch]
        with self.split_sequence(mine):
            loss = self.forward_backward(*mine)
        dist.all_reduce(loss)
        with torch.no_grad():
            gradients = {name: self.whole_gradient(p) for name, p in self.model.named_parameters()}
        return loss.item() / self.stage_ranks, gradients


def unsharded_step(model: Transformer, batch: list[torch.Tensor]) -> Step:
    loss = loss_of(model(batch[0]), batch[1])
    loss.backward()
    return loss.item(), {name: p.grad.clone() for name, p in model.named_parameters()}


def train(model: Transformer, step: Callable[[Any], Step], batches: list[Any]) -> list[Step]:
    optimizer = torch.optim.SGD(model.parameters(), lr=LEARNING_RATE, foreach=False)
    steps = []
    for batch in batches:
        steps.append(step(batch))
        optimizer.step()
        optimizer.zero_grad()
    return steps


def read_degrees() -> dict[str, int]:
    degrees = {axis: int(common.choice(axis, "1", "2", "4", "8")) for axis in (*MESH_AXES, "ep")}
    stage_ranks = degrees["dp_shard"] * degrees["cp"] * degrees["tp"]
    if stage_ranks % degrees["ep"]:
        common.skip("ep must divide dp_shard*cp*tp")
    if BATCH % (degrees["dp_shard"] * degrees["pp"]):
        common.skip(f"a batch of {BATCH} is too small for dp_shard*pp microbatches")
    if common.join_ranks() != stage_ranks * degrees["pp"]:
        common.skip("the world size must be dp_shard*cp*tp*pp")
    return degrees


def main() -> None:
    ac = common.choice("ac", "none", "full", "selective")
    compiler = common.choice("compile", "none", "eager", "aot_eager", "inductor")
    degrees = read_degrees()

    torch.manual_seed(0)
    model = Transformer(depth=max(2, degrees["pp"])).to(common.DEVICE)
    batches = [make_batch() for _ in range(STEPS)]
    unsharded = copy.deepcopy(model)
    reference = train(unsharded, lambda batch: unsharded_step(unsharded, batch), batches)

    for layer in model.layers.values():
        forward = common.checkpointed(layer.forward, ac)
        layer.forward = common.compiled(forward, compiler, fullgraph=True)
    parallel = Parallel(model, degrees)
    steps = train(model, parallel.step, batches)

    common.leave_ranks()
    for number, (loss, gradients) in enumerate(steps):
        common.check_loss(loss, reference[number][0])
        common.check_gradients(gradients, reference[number][1])


if __name__ == "__main__":
    main()
