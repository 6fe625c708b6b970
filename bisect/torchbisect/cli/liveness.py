"""Whether a run's command still lives. A lock says so, since a killed command cannot."""

import fcntl
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from torchbisect.errors import UsageError
from torchbisect.records import Run


@contextmanager
def running(home: Path, id: str) -> Iterator[None]:
    path = _path(home, id)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        for _ in range(10):  # `status` holds it for an instant
            with suppress(BlockingIOError):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            time.sleep(0.02)
        else:
            raise UsageError(f"run {id} is still running. `bisect status {id}` follows it.")
        try:
            yield
        finally:
            path.unlink(missing_ok=True)


def with_true_state(home: Path, run: Run) -> Run:
    if run.state != "running":
        return run
    try:
        with _path(home, run.id).open() as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return run
    except FileNotFoundError:
        pass
    return replace(run, state="interrupted")


def _path(home: Path, id: str) -> Path:
    return home / "running" / id
