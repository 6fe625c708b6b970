"""The batch size that is found must still divide the global batch of 128."""

import torch
from accelerate.utils import find_executable_batch_size

model = torch.nn.Linear(4, 1)


@find_executable_batch_size(starting_batch_size=128)
def train(batch_size):
    if batch_size > 40:  # stands in for a small GPU
        raise RuntimeError("CUDA out of memory.")
    model(torch.ones(batch_size, 4)).sum().backward()
    return batch_size


found = train()
assert 128 % found == 0, f"batch size {found} does not divide 128"
print("ok")
