"""Files named by their SHA-256: how wheels, overlays and projects travel to nodes."""

import hashlib
import os
import re
import tempfile
from collections.abc import Iterable
from pathlib import Path

CHUNK = 1 << 20


class Blobs:
    def __init__(self, cache: Path) -> None:
        self.root = cache / "blobs"

    def path(self, digest: str) -> Path:
        if not re.fullmatch(r"[0-9a-f]{64}", digest):
            raise ValueError(f"not a SHA-256: {digest!r}")
        return self.root / digest

    def has(self, digest: str) -> bool:
        return self.path(digest).exists()

    def put(self, data: bytes) -> str:
        digest = hashlib.sha256(data).hexdigest()
        return digest if self.has(digest) else self.put_chunks([data])

    def put_file(self, path: Path) -> str:
        with path.open("rb") as file:
            return self.put_chunks(iter(lambda: file.read(CHUNK), b""))

    def put_chunks(self, chunks: Iterable[bytes]) -> str:
        self.root.mkdir(parents=True, exist_ok=True)
        hasher = hashlib.sha256()
        descriptor, name = tempfile.mkstemp(dir=self.root, prefix=".part-")
        try:
            with os.fdopen(descriptor, "wb") as file:
                for chunk in chunks:
                    hasher.update(chunk)
                    file.write(chunk)
            os.replace(name, self.path(hasher.hexdigest()))
        finally:
            Path(name).unlink(missing_ok=True)
        return hasher.hexdigest()
