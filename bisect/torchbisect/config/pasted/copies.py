"""Keeps a rewritten script where it finds the same neighbours as its original."""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from torchbisect_workers.types import digest_of


def folder_of(home: Path, original: Path, files: Mapping[str, str], *, linked: bool) -> Path:
    """A folder with these files and, if `linked`, a link to all else that is beside the original.

    Its name says what it holds, so no command changes a file under another.
    """
    folder = home / "scripts" / digest_of(ascii((str(original), sorted(files.items()))))[:16]
    for name, text in files.items():
        path = folder / name
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            part = home / "scripts" / f".{os.getpid()}.part"
            part.write_text(text, encoding="utf-8", errors="replace")
            part.replace(path)
    if linked:
        for inner in {parent for name in files for parent in Path(name).parents}:
            with suppress(FileNotFoundError):
                for name in set(os.listdir(original.parent / inner)) - {"__pycache__"}:
                    with suppress(FileExistsError):
                        (folder / inner / name).symlink_to(original.parent / inner / name)
    return folder
