"""Makes overlapping runs of one config take turns, so that the second finds the work done."""

import fcntl
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from torchbisect.errors import InfraError
from torchbisect_workers.types import digest_of


@contextmanager
def turn(home: Path, scopes: Iterable[str], say: Callable[[str], None]) -> Iterator[None]:
    """The kernel frees the lock when its holder dies, so a killed run blocks nobody."""
    folder = home / "turns"
    with ExitStack() as stack:
        for scope in sorted(set(scopes)):  # one order for everyone, so no two wait for each other
            try:
                folder.mkdir(parents=True, exist_ok=True)
                file = stack.enter_context((folder / digest_of(scope)[:20]).open("a"))
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    say(f"waiting for another `bisect run` of {scope}")
                    fcntl.flock(file, fcntl.LOCK_EX)
            except OSError as error:
                raise InfraError(
                    f"cannot lock a file in {folder}: {error.strerror}. "
                    "Set TORCHBISECT_HOME to a local folder that you may write to."
                ) from None
        yield
