"""Locks: which version of every package goes beside each build."""

from torchbisect.probes.requirements.locks import Locks, digest

__all__ = ["Locks", "digest"]
