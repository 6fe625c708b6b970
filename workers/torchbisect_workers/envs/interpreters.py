"""Interpreters that already have torch, which are described and never changed."""

from collections.abc import Mapping
from pathlib import Path

import msgspec

from torchbisect_workers.envs.commands import run
from torchbisect_workers.errors import UntestableError
from torchbisect_workers.inside import describe as script


class Description(msgspec.Struct, frozen=True):
    python: str
    prefix: str
    path: list[str]
    packages: dict[str, str]
    torch: str  # the package's folder
    version: str
    commit: str | None


def describe(interpreter: str, variables: Mapping[str, str]) -> Description:
    # Isolated as a probe is: no PYTHONPATH and no user site.
    done = run([interpreter, "-I", script.__file__], variables, Path("/"), timeout=120)
    documents = [line for line in done.output.splitlines() if line.startswith('{"python"')]
    if not done.ok or not documents:
        raise UntestableError(f"{interpreter} does not run as Python 3.9 or later:\n{done.tail()}")
    try:
        return msgspec.json.decode(documents[-1], type=Description)
    except msgspec.ValidationError:
        raise UntestableError(
            f"{interpreter} has no torch. Probes see neither PYTHONPATH nor the user site, so "
            "install torch into that interpreter's own environment."
        ) from None
