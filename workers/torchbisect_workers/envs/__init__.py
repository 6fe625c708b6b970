"""Environments on a node: made from a lock, held while in use, evicted to fit a budget."""

from torchbisect_workers.envs.cache import Cache, CachedEnvironment
from torchbisect_workers.envs.environment import Environment

__all__ = ["Cache", "CachedEnvironment", "Environment"]
