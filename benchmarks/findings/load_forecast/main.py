"""Usage: torchrun --nproc-per-node N main.py [--params FILE] [--epochs E]"""

import argparse
import json
import logging
import os

import torch
from forecaster import QuantileGRU, pinball
from report import summarise, validate
from series import get_loaders
from torch.nn.parallel import DistributedDataParallel

from cluster import Cluster


def get_params():
    ap = argparse.ArgumentParser(usage=__doc__)
    ap.add_argument("--params", default=os.path.join(os.path.dirname(__file__), "params.json"))
    ap.add_argument("--epochs", type=int)
    ap.add_argument("--lr", type=float)
    ap.add_argument("--snapshot")
    given = vars(ap.parse_args())
    with open(given.pop("params")) as fh:
        params = json.load(fh)
    params.update({k: v for k, v in given.items() if v is not None})
    return params


def fit(p, cluster):
    torch.manual_seed(p["seed"])
    train_loader, valid_loader = get_loaders(p, cluster)
    names = [f"feeder-{i:02d}" for i in range(p["meters"])]
    model = QuantileGRU(p["hidden"], p["horizon"], p["quantiles"])
    if p["snapshot"] and os.path.exists(p["snapshot"]):
        model.load_state_dict(torch.load(p["snapshot"]))
    wrapped = DistributedDataParallel(model) if cluster.size > 1 else model
    opt = torch.optim.Adam(model.parameters(), lr=p["lr"])
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(opt, factor=0.5, patience=p["patience"])

    for epoch in range(p["epochs"]):
        train_loader.sampler.set_epoch(epoch)
        model.train()
        total = 0.0
        for _, past, actual in train_loader:
            opt.zero_grad()
            loss = pinball(wrapped(past), actual, model.levels).mean()
            loss.backward()
            opt.step()
            total += loss.item()
        train_loss = cluster.mean(total / len(train_loader))

        table = validate(model, valid_loader, cluster, names)
        score = None
        if cluster.is_chief:
            score, worst = summarise(table)
            logging.info(
                "epoch %d: train %.4f valid %.4f (worst: %s)", epoch, train_loss, score, worst
            )
            if p["snapshot"]:
                torch.save(model.state_dict(), p["snapshot"])
        plateau.step(cluster.share(score))


if __name__ == "__main__":
    with Cluster() as cluster:
        fit(get_params(), cluster)
