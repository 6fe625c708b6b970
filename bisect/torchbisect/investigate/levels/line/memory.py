"""Keeps an answer beside the recording that it came from, and so for just as long.

Replaying its trials would need both builds' files, and seconds of parsing.
"""

from contextlib import suppress
from pathlib import Path

import msgspec

from torchbisect.investigate.levels.line.answer import Answer
from torchbisect.model.records import Outcome
from torchbisect_workers import __version__
from torchbisect_workers.envs.environment import write_whole
from torchbisect_workers.types import digest_of


def place(old: Outcome, new: Outcome, question: str) -> Path:
    return Path(new.log) / f"lines-{digest_of(__version__, ascii(old.log), question)[:12]}.json"


def recall(path: Path) -> Answer | None:
    try:
        return msgspec.json.decode(path.read_bytes(), type=Answer)
    except (OSError, msgspec.DecodeError):
        return None


def keep(path: Path, answer: Answer) -> None:
    with suppress(OSError):
        write_whole(path, answer)
