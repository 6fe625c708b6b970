"""The user's results: one SQLite file."""

from torchbisect.store.sqlite import Store

__all__ = ["Store"]
