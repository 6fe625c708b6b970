"""Expert parallel keeps state inside a compiled checkpoint.

The hook that sends tokens to their experts stores its all-to-all splits on `self`, for the hook
that brings them back. Dynamo traces a checkpoint as a higher-order operator, which may not change
anything outside itself, so under `fullgraph=True` it refuses. Loss and gradients are checked
against an eager copy that holds every expert.

    BISECT_AC=full BISECT_FIX=none torchrun --nproc-per-node 2 repro_ep_ac_side_effect.py

splits=counted     read from a tensor with tolist(), as a real router must
splits=constant    plain integers, which leaves the side effect as the only obstacle
fix=graph_break    compile with fullgraph=False
fix=allow          set skip_fwd_side_effects_in_bwd_under_checkpoint
"""

from __future__ import annotations

import copy
from typing import Any

import torch
import torch._dynamo
import torch.distributed._functional_collectives as collectives
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

import _common as common

TOKENS_PER_EXPERT, WIDTH = 4, 8


class Expert(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, tokens: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
        return torch.tanh(self.linear(tokens))


class Layer(nn.Module):
    def __init__(self, expert: Expert) -> None:
        super().__init__()
        self.before, self.expert = nn.Linear(WIDTH, WIDTH, bias=False), expert

    def forward(self, x: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
        return x + self.expert(self.before(x), counts)


class ExpertParallel:
    """Hooks around this rank's expert. `counts[r]` tokens go to rank r, and come back."""

    def __init__(self, mesh: DeviceMesh, splits: str) -> None:
        self.group, self.ranks, self.splits = mesh.get_group(), mesh.size(), splits
        self.sent: list[int] = []
        self.received: list[int] = []

    def dispatch(self, module: nn.Module, args: Any) -> Any:
        tokens, counts = args
        if self.splits == "counted":
            arriving = collectives.all_to_all_single(counts, None, None, self.group)
            self.sent, self.received = counts.tolist(), collectives.wait_tensor(arriving).tolist()
        else:
            self.sent = self.received = [TOKENS_PER_EXPERT] * self.ranks
        exchange = collectives.all_to_all_single_autograd
        return exchange(tokens, self.received, self.sent, self.group), counts

    def combine(self, module: nn.Module, args: Any, tokens: torch.Tensor) -> torch.Tensor:
        return collectives.all_to_all_single_autograd(tokens, self.sent, self.received, self.group)


def allow_side_effects() -> None:
    if not hasattr(torch._dynamo.config, "skip_fwd_side_effects_in_bwd_under_checkpoint"):
        common.skip("this torch has no skip_fwd_side_effects_in_bwd_under_checkpoint")
    torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True


def main() -> None:
    splits = common.choice("splits", "counted", "constant")
    fix = common.choice("fix", "none", "graph_break", "allow")
    ac = common.choice("ac", "full", "none", "selective")
    compiler = common.choice("compile", *common.COMPILERS)
    if fix == "allow":
        allow_side_effects()
    torch._dynamo.config.capture_scalar_outputs = True
    ranks = common.join_ranks()
    mesh = init_device_mesh(common.DEVICE, (ranks,))

    torch.manual_seed(0)
    experts = [Expert().to(common.DEVICE) for _ in range(ranks)]
    layer = Layer(copy.deepcopy(experts[mesh.get_rank()])).to(common.DEVICE)
    x = torch.randn(ranks, ranks * TOKENS_PER_EXPERT, WIDTH)[mesh.get_rank()]
    x = x.to(common.DEVICE).requires_grad_()
    counts = torch.full((ranks,), TOKENS_PER_EXPERT, device=common.DEVICE)
    shares = layer.before(x).chunk(ranks)
    routed = torch.cat([expert(shares[r], counts) for r, expert in enumerate(experts)])
    reference_loss = (x + routed).square().sum()
    (reference_gradient,) = torch.autograd.grad(reference_loss, x)

    hooks = ExpertParallel(mesh, splits)
    layer.expert.register_forward_pre_hook(hooks.dispatch)
    layer.expert.register_forward_hook(hooks.combine)
    fullgraph = fix != "graph_break"
    forward = common.compiled(common.checkpointed(layer, ac), compiler, fullgraph=fullgraph)
    loss = forward(x, counts).square().sum()
    loss.backward()

    common.leave_ranks()
    common.check_loss(loss.item(), reference_loss.item())
    common.check_gradients({"the input": x.grad}, {"the input": reference_gradient})


if __name__ == "__main__":
    main()
