import logging
import os

import torch
import torch.distributed as dist


class Cluster:
    """Thin wrapper so that the same code runs with and without torchrun."""

    def __init__(self):
        self.size = int(os.environ.get("WORLD_SIZE", 1))
        self.rank = int(os.environ.get("RANK", 0))

    def __enter__(self):
        if self.size > 1:
            dist.init_process_group("gloo")
        logging.basicConfig(
            level=logging.INFO if self.is_chief else logging.WARNING,
            format=f"[rank {self.rank}] %(message)s",
        )
        return self

    def __exit__(self, *exc):
        if dist.is_initialized():
            dist.destroy_process_group()

    @property
    def is_chief(self):
        return self.rank == 0

    def mean(self, value):
        t = torch.tensor(float(value))
        if self.size > 1:
            dist.all_reduce(t)
        return t.item() / self.size

    def collect(self, tensor):
        """Every rank's tensor, concatenated on the chief; None elsewhere."""
        if self.size == 1:
            return tensor
        parts = None
        if self.is_chief:
            parts = [torch.empty(tensor.shape, dtype=tensor.dtype) for _ in range(self.size)]
        dist.gather(tensor, parts, dst=0)
        return torch.cat(parts) if self.is_chief else None

    def share(self, obj):
        box = [obj]
        if self.size > 1:
            dist.broadcast_object_list(box, src=0)
        return box[0]
