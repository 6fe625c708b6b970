"""A checkpoint's recompute saves other tensors than its forward did (pytorch/pytorch#166926).

One CheckpointError, two causes. Loss and gradients are checked against an eager run without
checkpointing. It needs one process:

    BISECT_CAUSE=recompile BISECT_AC=selective python repro_ac_recompute_shape.py

cause=recompile   A compiled expert sees two token counts before backward. The second compiles a
                  dynamic graph, which the first call's recompute then picks in place of its own.
                  Workarounds: fix=mark_dynamic, fix=no_lru.
cause=router      The router updates its load-balancing bias in forward, so the recompute sends
                  the tokens elsewhere. This is a bug in the model. Workaround: fix=late_update.
"""

from __future__ import annotations

import copy

import torch
import torch._dynamo
from torch import nn

import _common as common

WIDTH, EXPERTS = 8, 2
FIXES = {"recompile": ("none", "mark_dynamic", "no_lru"), "router": ("none", "late_update")}
TOKEN_COUNTS = {"recompile": (3, 37), "router": (63,)}


def expert(tokens: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    # The graph for a few tokens recomputes this mean in backward. The one for many saves it.
    return torch.sin(tokens - tokens.mean(dim=0)) @ weight


class OneExpert(nn.Module):
    def __init__(self, fix: str) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(WIDTH, WIDTH))
        self.expert, self.mark_dynamic = expert, fix == "mark_dynamic"

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        tokens = torch.tanh(x)
        if self.mark_dynamic:
            torch._dynamo.mark_dynamic(tokens, 0)
        return self.expert(tokens, self.weight).square().sum()


class BalancedExperts(nn.Module):
    def __init__(self, fix: str) -> None:
        super().__init__()
        self.gate = nn.Linear(WIDTH, EXPERTS, bias=False)
        self.weights = nn.Parameter(torch.randn(EXPERTS, WIDTH, WIDTH))
        self.register_buffer("bias", torch.zeros(EXPERTS))
        self.expert, self.update_in_forward = expert, fix != "late_update"

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        scores = self.gate(x).softmax(dim=-1)
        chosen = (scores + self.bias).argmax(dim=-1)
        self.load = torch.bincount(chosen, minlength=EXPERTS).float()
        if self.update_in_forward:
            self.balance()
        total = x.new_zeros(())
        for index, weight in enumerate(self.weights):
            mine = chosen == index
            total = (
                total + (self.expert(x[mine], weight) * scores[mine, index, None]).square().sum()
            )
        return total

    def balance(self) -> None:
        self.bias -= 0.1 * torch.sign(self.load - self.load.mean())


def keep_graphs_in_order() -> None:
    set_lru_cache = getattr(torch._C._dynamo.eval_frame, "_set_lru_cache", None)
    if set_lru_cache is None:
        common.skip("this torch has no _set_lru_cache")
    set_lru_cache(False)


def train(model: nn.Module, batches: list[torch.Tensor], ac: str) -> float:
    forward = common.checkpointed(model, ac)
    loss = torch.stack([forward(batch) for batch in batches]).sum()
    loss.backward()
    if isinstance(model, BalancedExperts) and not model.update_in_forward:
        model.balance()
    return float(loss.item())


def main() -> None:
    cause = common.choice("cause", "recompile", "router")
    fix = common.choice("fix", *FIXES[cause])
    ac = common.choice("ac", "full", "none", "selective")
    compiler = common.choice("compile", *common.COMPILERS)
    if fix == "no_lru":
        keep_graphs_in_order()
    if hasattr(torch._dynamo.config, "enable_cpp_symbolic_shape_guards"):
        torch._dynamo.config.enable_cpp_symbolic_shape_guards = False  # saves 20 s of C++ builds

    torch.manual_seed(0)
    model = (OneExpert if cause == "recompile" else BalancedExperts)(fix).to(common.DEVICE)
    batches = [
        torch.randn(n, WIDTH).to(common.DEVICE).requires_grad_() for n in TOKEN_COUNTS[cause]
    ]
    reference = copy.deepcopy(model)
    reference_loss = train(reference, batches, "none")

    model.expert = common.compiled(expert, compiler)
    common.check_loss(train(model, batches, ac), reference_loss)
    common.check_gradients(
        {name: p.grad for name, p in model.named_parameters()},
        {name: p.grad for name, p in reference.named_parameters()},
    )


if __name__ == "__main__":
    main()
