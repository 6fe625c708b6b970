"""Keeps two installs from downloading the same large wheel.

uv does so when an index sends no caching headers. Each copy is gigabytes, and is never shared.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from torchbisect_workers.envs import usage
from torchbisect_workers.locking import locked
from torchbisect_workers.types import EnvSpec, digest_of


@contextmanager
def turn(cache: Path, spec: EnvSpec) -> Iterator[None]:
    """Wait for the installs that are fetching one of this one's large wheels."""

    def unpacked() -> set[usage.Package]:
        return {archive.package for archive in usage.archives(cache)}

    large = filter(usage.is_large, usage.wanted(spec)) if spec.installer == "uv" else ()
    with ExitStack() as held:
        for package in sorted(set(large) - unpacked()):  # in one order, so no two wait for ever
            with ExitStack() as one:
                one.enter_context(locked(cache / "env-locks" / f"{digest_of(package)[:20]}.fetch"))
                if package not in unpacked():
                    held.enter_context(one.pop_all())
        yield
