"""Makes overlapping runs of one config take turns, so that the second finds the work done."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from torchbisect.model.errors import InfraError
from torchbisect_workers.locking import locked
from torchbisect_workers.types import digest_of


@contextmanager
def run_lock(home: Path, scopes: Iterable[str], say: Callable[[str], None]) -> Iterator[None]:
    """Hold each scope's lock. The kernel frees it with its holder, so a killed run blocks none."""
    folder = home / "turns"
    with ExitStack() as stack:
        for scope in sorted(set(scopes)):  # one order for everyone, so no two wait for each other
            waiting = partial(say, f"waiting for another `bisect run` of {scope}")
            try:
                stack.enter_context(locked(folder / digest_of(scope)[:20], on_wait=waiting))
            except OSError as error:
                raise InfraError(
                    f"cannot lock a file in {folder}: {error.strerror}. "
                    "Set TORCHBISECT_HOME to a local folder that you may write to."
                ) from None
        yield
