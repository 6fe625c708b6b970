"""Interpreters that already have torch, which are described and never changed."""

from collections.abc import Mapping
from pathlib import Path

import msgspec

from torchbisect_workers.envs.commands import run
from torchbisect_workers.errors import UntestableError
from torchbisect_workers.inside import describe as script


class NoTorchError(UntestableError):
    """The interpreter runs, and finds no torch."""


class Description(msgspec.Struct, frozen=True, omit_defaults=True):
    python: str  # X.Y
    prefix: str
    path: list[str]
    packages: dict[str, str]
    torch: str  # the package's folder
    version: str
    commit: str | None
    free_threaded: bool = False


def describe(
    interpreter: str, variables: Mapping[str, str], *, packages: bool = True
) -> Description:
    """What the interpreter has. Listing its `packages` takes most of the time."""
    # Isolated as a probe is: no PYTHONPATH and no user site.
    words = [interpreter, "-I", script.__file__, *([] if packages else [script.NO_PACKAGES])]
    done = run(words, variables, Path("/"), timeout=120)
    documents = [line for line in done.output.splitlines() if line.startswith('{"python"')]
    if not done.ok or not documents:
        raise UntestableError(f"{interpreter} does not run as Python 3.9 or later:\n{done.tail()}")
    try:
        return msgspec.json.decode(documents[-1], type=Description)
    except msgspec.ValidationError:
        raise NoTorchError(
            f"{interpreter} has no torch. Probes see neither PYTHONPATH nor the user site, so "
            "install torch into that interpreter's own environment."
        ) from None
