"""Gives a timed probe the machine to itself, also against other commands and installs."""

import fcntl
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO


@contextmanager
def cores(cache: Path, *, alone: bool = False) -> Iterator[None]:
    cache.mkdir(parents=True, exist_ok=True)
    with (cache / "cores.lock").open("a") as held:
        # Everyone queues at the gate, so a stream of sharers cannot starve one who waits alone.
        with (cache / "cores.gate").open("a") as gate:
            _lock(gate, fcntl.LOCK_EX)
            _lock(held, fcntl.LOCK_EX if alone else fcntl.LOCK_SH)
        yield


def _lock(file: IO[str], mode: int) -> None:
    while True:  # polled, since Ray cannot cancel a task that is blocked in a system call
        try:
            return fcntl.flock(file, mode | fcntl.LOCK_NB)
        except BlockingIOError:
            time.sleep(0.02)
