"""Files that `setup` or an install wrote into a project. They are output, until edited."""

import contextlib
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from torchbisect.config import inputs
from torchbisect.model.plans import Plan
from torchbisect_workers.types import digest_of

# The user may add one of these while a long run goes on, and it must not be overlooked.
_CODE = (".py", ".sh", ".c", ".cc", ".cpp", ".cu", ".h")


def _note(home: Path, folder: Path) -> Path:
    return home / "leftovers" / f"{digest_of(ascii(str(folder)))[:20]}.json"


def _state(file: str) -> list[int] | None:
    try:
        status = os.stat(file)
    except OSError:
        return None
    return [status.st_size, status.st_mtime_ns]


def untouched(home: Path | None, folder: Path) -> set[str]:
    try:
        noted = json.loads(_note(home, folder).read_bytes()) if home else {}
    except (OSError, ValueError):
        return set()
    return {file for file, state in noted.items() if _state(file) == state}


@contextlib.contextmanager
def noting_leftovers(home: Path, plans: Iterable[Plan]) -> Iterator[None]:
    """Wraps a command's work, and notes what appears in its projects meanwhile."""
    folders = {plan.repro.workdir for plan in plans if plan.repro.project}
    before = {f: set(inputs.project_files(f, untouched(home, f))) for f in folders}
    try:
        yield
    finally:
        for folder, known in before.items():
            new = set(inputs.project_files(folder)) - known
            states = {file: _state(file) for file in new if not file.endswith(_CODE)}
            note = _note(home, folder)
            with contextlib.suppress(OSError):  # losing the note only costs a rerun
                note.parent.mkdir(parents=True, exist_ok=True)
                partial = note.with_suffix(f".{os.getpid()}")
                partial.write_text(json.dumps(states))
                partial.replace(note)
