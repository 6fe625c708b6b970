"""A probe's logs, from its scratch folder to the one that is kept, in bounded memory."""

import gzip
from collections.abc import Callable, Iterator
from pathlib import Path

from torchbisect_workers.inside.capture import KEPT_BYTES, shortened

BLOCK = 1 << 20
LONGEST_SECRET = 1 << 15
LONG = 2 * KEPT_BYTES + 100  # more than a log that has been cut already


def rewrite(log: Path, change: Callable[[bytes], bytes]) -> None:
    """Put the log through `change`, in blocks that end where lines do."""
    changed = log.with_suffix(".changed")
    with log.open("rb") as source, changed.open("wb") as target:
        while block := source.read(BLOCK) + source.readline(BLOCK):
            target.write(change(block))
    changed.replace(log)


def keep(log: Path, folder: Path, mask: Callable[[str], str]) -> None:
    """Copy it without secrets. A long one is cut for people, and is whole in `NAME.log.gz`."""
    if log.stat().st_size <= LONG:
        (folder / log.name).write_bytes(mask(log.read_bytes().decode(errors="replace")).encode())
        return
    head, tail, size = b"", b"", 0
    with gzip.open(folder / f"{log.name}.gz", "wb", compresslevel=1) as whole:
        for block in map(str.encode, _masked(log, mask)):
            size += whole.write(block)
            room = KEPT_BYTES - len(head)
            head, tail = head + block[:room], (tail + block[room:])[-KEPT_BYTES:]
    (folder / log.name).write_bytes(shortened(head, tail, size))


def _masked(log: Path, mask: Callable[[str], str]) -> Iterator[str]:
    text = ""
    with log.open(encoding="utf-8", errors="replace", newline="") as file:
        while block := file.read(BLOCK):
            text += block
            # The end may be the start of a secret, so it waits for the next block.
            held = text[-LONGEST_SECRET:]
            masked, end = mask(text), mask(held)
            # If the two disagree, the cut itself is inside a secret.
            if masked.endswith(end) or len(text) > 16 * BLOCK:
                yield masked.removesuffix(end)
                text = held
    yield mask(text)
