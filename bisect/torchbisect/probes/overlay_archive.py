"""A probe's overlay is kept with its logs, so that its environment can be made again.

Its list is in the probe's folder. Its files are in the home, since the cache sweeps its own.
"""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import msgspec

from torchbisect.model.builds import Build
from torchbisect.model.errors import InfraError
from torchbisect.model.options import Settings
from torchbisect.model.records import Outcome
from torchbisect_workers.blobs import Blobs
from torchbisect_workers.files import children
from torchbisect_workers.types import Overlay

NAME = "overlay.json"


def kept(home: Path) -> Blobs:
    """In a folder of their own, or pruning would reach a cache that shares the home's."""
    return Blobs(home / "overlays")


def keep(outcome: Outcome, settings: Settings) -> None:
    if outcome.log and (overlay := outcome.build.overlay):
        with suppress(OSError):
            Path(outcome.log, NAME).write_bytes(msgspec.json.encode(overlay.files))
            _copy(overlay, Blobs(settings.cache), kept(settings.home))


def prune(home: Path, before: float) -> int:
    """The bytes freed by removing the files that no probe has used since then."""
    freed = 0
    for blob in children(kept(home).root):
        with suppress(FileNotFoundError):
            if (status := blob.stat()).st_mtime < before:
                blob.unlink()
                freed += status.st_size
    return freed


def build_of(outcome: Outcome, settings: Settings) -> Build:
    """A stored outcome's build, whole. Raises InfraError if its overlay is no longer known."""
    build = outcome.build
    if not build.overlay:
        return build
    try:
        listed = Path(outcome.log, NAME).read_bytes()
        overlay = Overlay(msgspec.json.decode(listed, type=tuple[tuple[str, str | None], ...]))
        _copy(overlay, kept(settings.home), Blobs(settings.cache))
    except (OSError, msgspec.DecodeError):
        raise InfraError(
            f"the edits that made {build.name} are no longer on record. Run its command again with"
            " --rerun."
        ) from None
    return replace(build, overlay=overlay)


def _copy(overlay: Overlay, source: Blobs, target: Blobs) -> None:
    for blob in filter(None, dict(overlay.files).values()):
        if not target.has(blob):
            target.put_file(source.path(blob))
        os.utime(target.path(blob))  # both places remove what looks unused
