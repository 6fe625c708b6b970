"""All that a probe's process printed, read back from its folder."""

import re
from collections.abc import Iterator
from pathlib import Path

from torchbisect.failures import logtext
from torchbisect_workers.inside.capture import GAP, MOST_BYTES

TOO_LONG = f"its output could not be judged, as a log over {MOST_BYTES >> 20} MiB is not kept whole"
_GAP = re.compile(re.escape(GAP).replace("%d", r"\d+"))


def read_text(folder: Path, name: str) -> str:
    """The log as people see it, so only the ends of a long one."""
    try:
        return logtext.plain((folder / name).read_bytes().decode(errors="replace"))
    except OSError:  # a process that never started has no log
        return ""


def blocks(folder: Path, name: str) -> Iterator[str]:
    """The whole log, in pieces of bounded size."""
    try:
        with (folder / f"{name}.gz").open("rb") as whole:
            yield from logtext.blocks(whole)
    except FileNotFoundError:
        yield read_text(folder, name)


def is_whole(folder: Path, name: str) -> bool:
    return (folder / f"{name}.gz").exists() or not _GAP.search(read_text(folder, name))
