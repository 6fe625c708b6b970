#!/usr/bin/env python
"""Link prediction on a small citation graph."""

import argparse
import os

import graph_io
import metrics
import torch
import torch.nn.functional as F
from models import LinkModel, bpr_loss
from torch.utils.data import DataLoader

HERE = os.path.dirname(os.path.abspath(__file__))

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", default=os.path.join(HERE, "data"))
parser.add_argument("--hidden", type=int, default=16)
parser.add_argument("--layers", type=int, default=2)
parser.add_argument("--directed", action="store_true")
parser.add_argument("--debias", type=float, default=0.0)
parser.add_argument("--venue-weight", type=float, default=0.1)
parser.add_argument("--epochs", type=int, default=4)
parser.add_argument("--batch-size", type=int, default=34)
parser.add_argument("--lr", type=float, default=0.05)
parser.add_argument("--max-norm", type=float, default=10.0)
parser.add_argument("--backend", default="aot_eager", help="torch.compile backend, or 'none'")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--history")
parser.add_argument("--save")


def run_epoch(net, graph, adj, loader, opt, args):
    losses, norms = [], []
    for anchor, pos, neg in loader:
        scores, venue_logits = net(graph.features, adj)
        loss = bpr_loss(scores, anchor, pos, neg)
        loss = loss + args.venue_weight * F.cross_entropy(venue_logits, graph.venues)
        opt.zero_grad()
        loss.backward()
        norms.append(torch.nn.utils.clip_grad_norm_(net.parameters(), args.max_norm).item())
        opt.step()
        losses.append(loss.item())
    return sum(losses) / len(losses), sum(norms) / len(norms)


def main(args):
    torch.manual_seed(args.seed)
    graph = graph_io.read_graph(args.data)
    n, d = graph.features.shape
    train_edges, test_edges = graph_io.split_edges(graph.edges, 0.2, args.seed)
    adj = graph_io.normalized_adjacency(train_edges, n)
    triples = graph_io.EdgeTriples(train_edges, graph.edges, n, args.seed)
    loader = DataLoader(triples, batch_size=args.batch_size, shuffle=True)

    n_venues = int(graph.venues.max()) + 1
    model = LinkModel(d, n_venues, args.hidden, args.layers, args.directed, args.debias)
    net = model if args.backend == "none" else torch.compile(model, backend=args.backend)
    opt = torch.optim.SGD(model.parameters(), lr=args.lr, momentum=0.9, weight_decay=5e-4)
    sched = torch.optim.lr_scheduler.StepLR(opt, step_size=2, gamma=0.5)

    history = metrics.History(args.history)
    for epoch in range(1, args.epochs + 1):
        loss, grad_norm = run_epoch(net, graph, adj, loader, opt, args)
        sched.step()
        history.log(epoch=epoch, loss=loss, grad_norm=grad_norm)
    with torch.no_grad():
        scores, _ = model(graph.features, adj)
    history.log(hits10=metrics.hits_at(scores, test_edges, 10), mrr=metrics.mrr(scores, test_edges))
    history.close()
    if args.save:
        torch.save({"args": vars(args), "state": model.state_dict()}, args.save)


if __name__ == "__main__":
    main(parser.parse_args())
