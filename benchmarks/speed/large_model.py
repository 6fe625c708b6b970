"""Trains a transformer of 100 million parameters, and prints the mean time of a step."""

import sys
import time

import torch
from torch import nn

WORDS, WIDTH, LAYERS, BATCH, TOKENS = 10_000, 768, 12, 4, 128

torch.manual_seed(0)
blocks = [
    nn.TransformerEncoderLayer(WIDTH, 12, 4 * WIDTH, dropout=0, batch_first=True, norm_first=True)
    for _ in range(LAYERS)
]
model = nn.Sequential(nn.Embedding(WORDS, WIDTH), *blocks, nn.Linear(WIDTH, WORDS))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
steps, began = int(sys.argv[1]), time.perf_counter()
for _ in range(steps):
    text = torch.randint(WORDS, (BATCH, TOKENS + 1))
    nn.functional.cross_entropy(model(text[:, :-1]).flatten(0, 1), text[:, 1:].flatten()).backward()
    optimizer.step()
    optimizer.zero_grad()
print((time.perf_counter() - began) / steps)
