"""Failures that say more about the machine than about torch. No I/O."""

import re
from collections.abc import Iterable
from typing import Literal

from torchbisect.model.records import Signature

Trouble = Literal["disk", "files", "fork", "port"]

# The system's own words, and torch's where it drops those.
_SIGNS: dict[Trouble, re.Pattern[str]] = {
    "disk": re.compile(
        r"No space left on device|Disk quota exceeded|Stale file handle|Input/output error"
        r"|PytorchStreamWriter failed writing file|inline_container\S* \. unexpected pos"
        r"|insufficient shared memory \(shm\)|workers are out of shared memory"
    ),
    "files": re.compile(r"Too many open files"),
    "fork": re.compile(r"Cannot re-initialize \w+ in forked subprocess"),
    "port": re.compile(r"address already in use|EADDRINUSE", re.IGNORECASE),
}
ADVICE: dict[Trouble, str] = {
    "disk": "a disk is full or failing",
    "files": "too many files are open, and `ulimit -n` allows more",
    "fork": "the accelerator was initialised before a fork",
}


def trouble_in(signatures: Iterable[Signature]) -> tuple[Trouble, Signature] | None:
    """The first of these failures that the machine may have caused, and how."""
    for signature in signatures:
        text = "\n".join([signature.message, *signature.wrappers])
        for trouble, sign in _SIGNS.items():
            if sign.search(text):
                return trouble, signature
    return None
