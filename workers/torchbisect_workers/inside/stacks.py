"""Takes the Python stacks of processes that hang."""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Callable

from torchbisect_workers.inside import processes

DUMP_SECONDS = 5


def freeze(pids: list[int]) -> list[int]:
    """Stop these processes, and return their IDs.

    This comes first, because one rank's death would move the others off the line they hang on.
    """
    for pid in pids:
        processes.send(pid, signal.SIGSTOP)
    return pids


def take(pid: int, drain: Callable[[], bytes]) -> str:
    """The stacks of a frozen process. It is aborted, so that faulthandler prints every thread."""
    stderr = os.path.realpath(f"/proc/{pid}/fd/2")
    # A command's own launcher may have sent this rank's stderr to a file.
    offset = os.path.getsize(stderr) if os.path.isfile(stderr) else None
    drain()
    processes.send(pid, signal.SIGABRT)
    processes.send(pid, signal.SIGCONT)
    printed = b""
    deadline = time.monotonic() + DUMP_SECONDS
    while not processes.is_gone(pid) and time.monotonic() < deadline:
        time.sleep(0.005)
        printed = (printed + drain())[-(1 << 20) :]
    processes.send(pid, signal.SIGKILL)
    printed += drain()
    if offset is not None:
        with open(stderr, "rb") as file:
            file.seek(offset)
            printed = file.read(1 << 20)
    start = printed.rfind(b"Fatal Python error")
    return printed[start:].decode(errors="replace") if start >= 0 else ""


def of_command(pids: list[int], drain: Callable[[], bytes]) -> list[tuple[int | None, str]]:
    """The rank and stacks of a command's frozen processes.

    They are its ranks if it has any, else up to 16 Python processes, children before parents.
    """
    found: list[tuple[int | None, int]] = []
    for pid in filter(processes.is_python, pids):
        rank = processes.rank_of(pid)
        # Later processes with the same rank are its data loaders and compile workers.
        if rank is None or rank not in dict(found):
            found.append((rank, pid))
    chosen = [entry for entry in found if entry[0] is not None] or found[::-1][:16]
    return [(rank, take(pid, drain)) for rank, pid in chosen]
