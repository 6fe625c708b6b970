"""The user's results: one SQLite file, and the form of what it holds."""

from torchbisect.store.sqlite import Store

__all__ = ["Store"]
