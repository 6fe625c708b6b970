"""Whether installed packages still have the files that they came with."""

import csv
import os
from collections.abc import Container, Iterator
from pathlib import Path


def recorded_files(info: Path) -> dict[str, str]:
    """The size of each file that a `.dist-info` folder lists, or "". Raises OSError."""
    with open(info / "RECORD", encoding="utf-8", errors="surrogateescape", newline="") as record:
        return {row[0]: row[-1] for row in csv.reader(record) if row}


def flaws(site: Path, replaced: Container[str] = ()) -> Iterator[str]:
    """The files that are missing, or of another size than their package says."""
    for info in sorted(site.glob("*.dist-info")):
        try:
            files = recorded_files(info)
        except OSError:
            yield f"{info.name}/RECORD"
            continue
        for name, size in files.items():
            if name in replaced or name.endswith(".pyc"):
                continue
            try:
                actual = os.stat(f"{site}/{name}").st_size
            except OSError:
                yield name
            else:
                if size and size != str(actual):
                    yield name
