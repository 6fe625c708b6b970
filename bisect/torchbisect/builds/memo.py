"""What indexes have said before, as small files in the cache."""

import contextlib
import os
import tempfile
from pathlib import Path
from typing import TypeVar

import msgspec

from torchbisect_workers.types import digest_of

T = TypeVar("T")
Key = tuple[object, ...]


class Memo:
    """A file cache of answers, which processes can share safely.

    Every answer can be asked for again, so a damaged entry counts as absent.
    """

    def __init__(self, cache: Path) -> None:
        self.root = cache / "history"

    def get(self, key: Key, kind: type[T]) -> T | None:
        try:
            return msgspec.json.decode(self._path(key).read_bytes(), type=kind)
        except (OSError, ValueError, msgspec.DecodeError):
            return None

    def put(self, key: Key, value: object) -> None:
        with contextlib.suppress(OSError):
            self.root.mkdir(parents=True, exist_ok=True)
            descriptor, name = tempfile.mkstemp(dir=self.root, prefix=".part-")
            try:
                with os.fdopen(descriptor, "wb") as file:
                    file.write(msgspec.json.encode(value))
                os.replace(name, self._path(key))
            finally:
                Path(name).unlink(missing_ok=True)

    def _path(self, key: Key) -> Path:
        return self.root / f"{key[0]}-{digest_of(*key)[:32]}.json"
