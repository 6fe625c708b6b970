"""Trains with data parallelism, and saves or loads a distributed checkpoint."""

import argparse
import os

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from . import data

parser = argparse.ArgumentParser()
parser.add_argument("--rendezvous", required=True)
parser.add_argument("--steps", type=int, required=True)
parser.add_argument("--save")
parser.add_argument("--load")
args = parser.parse_args()

rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
dist.init_process_group("gloo", f"file://{args.rendezvous}", rank=rank, world_size=ranks)
torch.manual_seed(0)
model = nn.parallel.DistributedDataParallel(nn.Linear(16, 16))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
x, target = torch.from_numpy(np.load(data.PATH))

if args.load:
    weights, moments = get_state_dict(model, optimizer)
    dcp.load({"model": weights, "optimizer": moments}, checkpoint_id=args.load)
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)

for _ in range(args.steps):
    nn.functional.mse_loss(model(x[rank::ranks]), target[rank::ranks]).backward()
    optimizer.step()
    optimizer.zero_grad()
    if rank == 0:
        print(f"loss={nn.functional.mse_loss(model.module(x), target).item():.7f}")

if args.save:
    weights, moments = get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optimizer": moments}, checkpoint_id=args.save)
dist.destroy_process_group()
