"""Asks a probe's Pythons to record, and keeps what they wrote as one file of its folder."""

import gzip
from pathlib import Path

from torchbisect_workers.inside import recorders
from torchbisect_workers.types import RECORDING, Recorded

_RECORDERS: dict[Recorded, str] = {"lines": "recording.py", "operators": "operators.py"}


def settings(what: Recorded, scratch: Path, site_packages: Path) -> str:
    """The value of the variable that starts the recorder."""
    starter = Path(recorders.__file__)
    return "\n".join(
        map(str, (starter, starter.with_name(_RECORDERS[what]), scratch, site_packages))
    )


def keep(scratch: Path, folder: Path, node: int) -> None:
    """Each process's events follow a line `process RANK KIND`."""

    def in_order(path: Path) -> list[int]:
        return [int(word) if word.isdecimal() else 0 for word in path.name.split(".")]

    with gzip.open(folder / RECORDING.replace("*", str(node)), "wb", compresslevel=1) as file:
        for path in sorted(scratch.glob("*.ran"), key=in_order):
            rank, *_, kind, _ = path.name.split(".")
            events = path.read_bytes()
            whole = events[: events.rfind(b"\n") + 1]  # a kill may have cut the last one
            file.write(f"process\t{rank}\t{kind}\n".encode(errors="replace") + whole)
