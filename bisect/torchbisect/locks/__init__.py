"""Locks: which version of every package goes beside each build."""

from torchbisect.locks.keeper import Locks, digest

__all__ = ["Locks", "digest"]
