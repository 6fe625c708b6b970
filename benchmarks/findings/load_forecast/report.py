from collections import defaultdict

import torch
from forecaster import pinball


@torch.no_grad()
def validate(model, loader, cluster, names):
    """Mean pinball loss of each meter (on the chief)."""
    model.eval()
    keys, losses = [], []
    for key, past, actual in loader:
        keys.append(key)
        losses.append(pinball(model(past), actual, model.levels))
    keys = torch.cat(keys)
    meters = cluster.collect(keys[:, 0])
    losses = cluster.collect(torch.cat(losses))
    if not cluster.is_chief:
        return None
    by_meter = defaultdict(list)
    for meter, loss in zip(meters.tolist(), losses.tolist(), strict=False):
        by_meter[names[meter]].append(loss)
    return {name: sum(v) / len(v) for name, v in sorted(by_meter.items())}


def summarise(table):
    worst = max(table, key=table.get)
    return sum(table.values()) / len(table), worst


def to_markdown(table):
    lines = ["| meter | pinball |", "|---|---|"]
    lines += ["| {} | {:.4f} |".format(*item) for item in table.items()]
    return "\n".join(lines)
