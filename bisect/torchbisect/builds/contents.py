"""What a wheel says about itself."""

import email
import re
import zipfile
import zlib
from dataclasses import dataclass

from torchbisect_workers.inside.describe import parse_version

DAMAGED = (zipfile.BadZipFile, zlib.error, EOFError, KeyError, ValueError, NotImplementedError)


@dataclass(frozen=True)
class Identity:
    """The version and commit that a wheel's torch/version.py gives."""

    version: str | None
    commit: str | None


def identity_in(archive: zipfile.ZipFile) -> Identity:
    try:
        return Identity(*parse_version(archive.read("torch/version.py").decode(errors="replace")))
    except KeyError:
        return Identity(None, None)


def dist_info(archive: zipfile.ZipFile, name: str) -> bytes:
    for path in archive.namelist():
        if re.fullmatch(rf"[^/]+\.dist-info/{name}", path):
            return archive.read(path)
    raise zipfile.BadZipFile(f"it has no {name}")


def fields(metadata: bytes, name: str) -> list[str]:
    return [str(value).strip() for value in email.message_from_bytes(metadata).get_all(name, [])]
