"""Log a short training run, then set up TensorBoard on it (no server is started)."""

import tempfile

import torch
from tensorboard import program
from torch.utils.tensorboard import SummaryWriter

with tempfile.TemporaryDirectory() as logdir:
    w = torch.ones(3, requires_grad=True)
    optimizer = torch.optim.SGD([w], lr=0.1)
    with SummaryWriter(logdir) as writer:
        for step in range(3):
            loss = w.square().sum()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            writer.add_scalar("loss", loss.item(), step)
    board = program.TensorBoard()
    board.configure(argv=[None, "--logdir", logdir])
    assert board.flags.logdir == logdir
print("ok")
