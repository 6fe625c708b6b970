"""The tables of `benchmarks/search.py`. Each module prints its own, and yields its misses."""

from collections.abc import Callable, Iterable
from typing import Any

Spread = Callable[[Callable[[Any], Any], Iterable[Any]], Iterable[Any]]  # `map`, over the cores
