"""A batch whose targets are keyed by task number goes through a prepared loader."""

import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader

rows = [
    {"x": torch.ones(2) * i, "targets": {0: torch.tensor(i), 1: torch.tensor(-i)}} for i in range(4)
]
accelerator = Accelerator(cpu=True)
for batch in accelerator.prepare(DataLoader(rows, batch_size=2)):
    targets = accelerator.pad_across_processes(batch["targets"])
    assert sorted(targets) == [0, 1]
print("ok")
