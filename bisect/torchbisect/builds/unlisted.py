"""Nightly wheels that an index has dropped from its page, but often still serves."""

import platform
import sys
from collections.abc import Iterable
from datetime import date
from urllib.parse import quote

from torchbisect.builds import files
from torchbisect.builds.files import File
from torchbisect.builds.reader import Reader

MANYLINUX_SINCE = date(2024, 11, 15)  # roughly; it only decides which tag is tried first


def find(
    reader: Reader,
    index: str,
    project: str,
    versions: Iterable[str],
    day: date,
    python: str,
    like: File | None,
) -> File | None:
    """The first of `versions` that downloads. `like` is a listed wheel that fits this machine."""
    folder = like.url.rpartition("/")[0] if like and like.url else index
    for version in versions:
        for tag in _tags(day, python, like):
            filename = f"{project.replace('-', '_')}-{version}-{tag}.whl"
            url = f"{folder}/{quote(filename)}"
            if reader.exists(url, index, project, day):
                return File(filename, url, version)
    return None


def _tags(day: date, python: str, like: File | None) -> list[str]:
    abi = "cp" + python.replace(".", "")
    systems = ["manylinux_2_28", "linux"] if sys.platform == "linux" else []
    systems = systems if day >= MANYLINUX_SINCE else systems[::-1]
    tags = [f"{abi.rstrip('t')}-{abi}-{system}_{platform.machine()}" for system in systems]
    tags = [tag for tag in tags if tag in files.supported(python)]
    return list(
        dict.fromkeys([*tags, *(["-".join(files.tag_parts(like.filename))] if like else [])])
    )
