"""Turns trouble with the cache's disk into one message."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from torchbisect_workers.envs.commands import Completed
from torchbisect_workers.errors import InfraError

_FULL = r"No space left on device|Disk quota exceeded|File too large|File size limit exceeded"


class DiskFullError(InfraError):
    """The cache's disk is full. No build is to blame, and no other would fare better."""


def _full(cache: Path, detail: str) -> DiskFullError:
    return DiskFullError(
        f"The disk is full (the cache is {cache}). Free some space, run `bisect env prune`, or "
        f"point TORCHBISECT_CACHE at a larger disk.\n{detail}"
    )


def check_disk(done: Completed, cache: Path) -> None:
    if not done.ok and done.says(_FULL):
        raise _full(cache, done.tail(4))


@contextmanager
def explained(cache: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise _full(cache, f"  {error}") from error
        raise InfraError(
            f"Cannot work in the cache {cache}: {error}. If that folder is at fault, point "
            "TORCHBISECT_CACHE at one that you can write to."
        ) from error
