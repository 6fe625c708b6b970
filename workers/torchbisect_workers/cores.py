"""Gives a timed probe the machine to itself, also against other commands and installs."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from torchbisect_workers.locking import locked


@contextmanager
def cores(cache: Path, *, alone: bool = False) -> Iterator[None]:
    with ExitStack() as held:
        # Everyone queues at the gate, so a stream of sharers cannot starve one who waits alone.
        with locked(cache / "cores.gate", poll=True):
            held.enter_context(locked(cache / "cores.lock", shared=not alone, poll=True))
        yield
