"""A pending collective's result passes through a compiled region (pytorch/pytorch#172556).

Tensor and expert parallel return an AsyncCollectiveTensor that nobody has waited for. When it
enters a compiled region and leaves through views, the compiler expects its gradient to be an
AsyncCollectiveTensor too, and backward brings a plain tensor. `wait=on` is the workaround. Loss
and gradients are checked against an unsharded eager copy.

    BISECT_FORM=dtensor torchrun --nproc-per-node 2 repro_tp_compile_tangent.py

form=dtensor      a row-parallel layer's output, as a DTensor that the region unwraps and rewraps
form=local        the same output as a local tensor
form=all_to_all   tokens that an all-to-all has just delivered, as in expert parallel
"""

from __future__ import annotations

import copy

import torch
import torch.distributed._functional_collectives as collectives
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

import _common as common

try:
    from torch.distributed.tensor import DTensor, parallel
except ImportError:  # private until 2.5
    from torch.distributed._tensor import DTensor
    from torch.distributed.tensor import parallel

BATCH, TOKENS, WIDTH, EXPERTS = 8, 4, 8, 4


class Router(nn.Module):
    """The head of a mixture-of-experts layer: hands the tokens on, with their scores."""

    def __init__(self) -> None:
        super().__init__()
        self.gate = nn.Linear(WIDTH, EXPERTS, bias=False)

    def forward(self, hidden: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        if isinstance(hidden, DTensor):
            tokens = hidden.to_local()
            layout = (hidden.device_mesh, hidden.placements)
            return DTensor.from_local(tokens, *layout, run_check=False), self.gate(tokens)
        tokens = hidden.view(-1, WIDTH)
        return tokens, self.gate(tokens)


def through_collective(
    mlp: nn.Module, x: torch.Tensor, form: str, mesh: DeviceMesh
) -> torch.Tensor:
    if form == "all_to_all":
        return collectives.all_to_all_single_autograd(mlp(x), None, None, mesh.get_group())
    plan = {
        "0": parallel.ColwiseParallel(),
        "1": parallel.RowwiseParallel(use_local_output=form == "local"),
    }
    return parallel.parallelize_module(mlp, mesh, plan)(x)


def loss_of(tokens: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
    if isinstance(tokens, DTensor):
        tokens = tokens.to_local()
    return tokens.square().sum() + scores.square().sum()


def main() -> None:
    form = common.choice("form", "dtensor", "local", "all_to_all")
    wait = common.choice("wait", "off", "on")
    compiler = common.choice("compile", *common.COMPILERS)
    mesh = init_device_mesh(common.DEVICE, (common.join_ranks(),))

    torch.manual_seed(0)
    mlp = nn.Sequential(nn.Linear(WIDTH, 16, bias=False), nn.Linear(16, WIDTH, bias=False))
    mlp, router = mlp.to(common.DEVICE), Router().to(common.DEVICE)
    x = torch.randn(BATCH, TOKENS, WIDTH).to(common.DEVICE).requires_grad_()
    reference_loss = loss_of(*router(copy.deepcopy(mlp)(x)))
    (reference_gradient,) = torch.autograd.grad(reference_loss, x)

    hidden = through_collective(mlp, x, form, mesh)
    if wait == "on":
        hidden = hidden.clone()  # any operator but a view waits, and gives a plain tensor
    loss = loss_of(*common.compiled(router, compiler, fullgraph=True)(hidden))
    loss.backward()

    total_loss = loss.detach().clone()
    if form == "all_to_all":  # each rank has one share of the batch, once from every rank
        total_loss = collectives.all_reduce(total_loss, "sum", mesh) / mesh.size()
    common.leave_ranks()
    common.check_loss(total_loss.item(), reference_loss.item())
    common.check_gradients({"the input": x.grad}, {"the input": reference_gradient})


if __name__ == "__main__":
    main()
