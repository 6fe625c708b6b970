"""Loading the citation graph and sampling edges from it."""

import csv
import os
import random
from collections import namedtuple

import torch
from torch.utils.data import Dataset

Graph = namedtuple("Graph", "features venues edges")


def read_graph(root):
    ids, rows, venues = {}, [], []
    with open(os.path.join(root, "papers.csv"), newline="") as f:
        for rec in csv.DictReader(f):
            ids[rec.pop("id")] = len(ids)
            venues.append(rec.pop("venue"))
            rows.append([float(v) for v in rec.values()])
    with open(os.path.join(root, "cites.tsv"), newline="") as f:
        edges = [(ids[r["source"]], ids[r["target"]]) for r in csv.DictReader(f, delimiter="\t")]
    names = sorted(set(venues))
    x = torch.tensor(rows).log1p()
    x = (x - x.mean(0)) / x.std(0)
    return Graph(x, torch.tensor([names.index(v) for v in venues]), edges)


def split_edges(edges, test_frac, seed):
    edges = list(edges)
    random.Random(seed).shuffle(edges)
    n_test = int(len(edges) * test_frac)
    return edges[n_test:], edges[:n_test]


def normalized_adjacency(edges, n):
    adj = torch.eye(n)
    for a, b in edges:
        adj[a, b] = adj[b, a] = 1.0
    scale = adj.sum(1).rsqrt()
    return scale[:, None] * adj * scale[None, :]


def drop_edges(edges, p, rng):
    return [e for e in edges if rng.random() > p]


class EdgeTriples(Dataset):
    """(paper, cited paper, a paper it does not cite)"""

    def __init__(self, edges, known, n, seed):
        self.edges = edges
        self.known = set(known) | {(b, a) for a, b in known}
        self.n = n
        self.rng = random.Random(seed)

    def __len__(self):
        return len(self.edges)

    def __getitem__(self, i):
        a, b = self.edges[i]
        while True:
            c = self.rng.randrange(self.n)
            if c != a and (a, c) not in self.known:
                return a, b, c
