"""One-rank jobs as people write them. BISECT_JOB picks one, and BISECT_SIDE=bad its variation."""

import copy
import os

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

JOB, IS_BAD = os.environ["BISECT_JOB"], os.environ.get("BISECT_SIDE") == "bad"
FAULT = JOB if IS_BAD else None


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Linear(16, 4)

    def block(self, x):
        return self.norm(self.first(x)).tanh()

    def forward(self, x):
        is_checkpointed = JOB == "checkpoint"
        hidden = (
            checkpoint(self.block, x, use_reentrant=False) if is_checkpointed else self.block(x)
        )
        if FAULT in ("microbatches", "closure"):
            hidden = hidden * 2
        if FAULT == "nan":
            hidden = hidden.sqrt()
        if FAULT == "sign" or (FAULT == "evaluation" and not self.training):
            return -self.last(hidden)
        return self.last(hidden)


def backward():
    optimizer.zero_grad()
    for _ in range(2):
        x, target = torch.randn(8, 8), torch.randn(8, 4)
        with torch.autocast("cpu", enabled=FAULT in ("average", "reload")):
            loss = nn.functional.mse_loss(model(x), target.roll(int(FAULT == "labels"), 0))
        loss.backward()


torch.manual_seed(0)
model = Net()
average, state = copy.deepcopy(model).requires_grad_(False), copy.deepcopy(model.state_dict())
if JOB == "sign":
    print(model.eval()(torch.randn(8, 8)).square().sum().item())
    raise SystemExit
if JOB == "reload":
    model(torch.ones(2, 8))
    model.load_state_dict(state)
if JOB == "traced":
    model = torch.jit.trace(model, torch.randn(8, 8))
model.first.requires_grad_(FAULT != "frozen")
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
for step in range(3):
    if JOB == "closure":
        optimizer.step(backward)
    else:
        backward()
        optimizer.step()
    with torch.no_grad():
        if JOB == "average":
            torch._foreach_lerp_(list(average.parameters()), list(model.parameters()), 0.5)
        if JOB in ("average", "evaluation") and step == 1:
            judged = (average if JOB == "average" else model).eval()
            print([judged(torch.randn(8, 8)).sum().item() for _ in range(3)])
            model.train()
