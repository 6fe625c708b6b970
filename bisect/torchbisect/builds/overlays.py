"""Builds that are another build with some of its files or packages changed."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from torchbisect.git.repository import Repository
from torchbisect.model.builds import Build
from torchbisect_workers.blobs import Blobs
from torchbisect_workers.types import Overlay, Swap


def with_files(cache: Path, base: Build, label: str, files: Mapping[str, bytes | None]) -> Build:
    """`base` under a new label, with these files laid over it. None deletes a file."""
    blobs = Blobs(cache)
    laid = dict(base.overlay.files) if base.overlay else {}
    laid |= {path: None if data is None else blobs.put(data) for path, data in files.items()}
    for blob in filter(None, map(laid.get, files)):
        os.utime(blobs.path(blob))  # the cache sweeps blobs that look unused
    overlay = Overlay(tuple(sorted(laid.items()))) if laid else None
    return replace(base, label=label, overlay=overlay)


def with_swap(base: Build, edited: Build, steps: Mapping[str, object]) -> Build:
    """`edited`, with the steps for each file by which a warm rank of `base` can do without it."""
    if edited.overlay is None or not all(path.endswith(".py") for path in steps):
        return edited
    blobs = dict(edited.overlay.files)
    if not all(map(blobs.get, steps)):  # a file is deleted
        return edited
    plan = json.dumps([{"path": p, "blob": blobs[p], "steps": each} for p, each in steps.items()])
    return replace(edited, overlay=replace(edited.overlay, swap=Swap(base.overlay, plan)))


def with_pins(base: Build, pins: Sequence[str], index: str | None) -> Build:
    """`base` with these versions in place of its own. `index` has them, if only one does."""
    names = {canonicalize_name(Requirement(pin).name) for pin in pins}
    kept = [pin for pin in base.pins if canonicalize_name(Requirement(pin).name) not in names]
    return replace(base, pins=(*kept, *pins), pins_index=index)


def with_python_of(
    cache: Path, repository: Repository, base: Build, base_sha: str, sha: str
) -> Build:
    """A build that lays the Python files of commit `sha` over the binaries of `base`.

    `base_sha` is the commit whose Python files `base` has.
    """
    changes = [change for change in repository.changes(base_sha, sha) if change.python]
    content = repository.blobs(change.new for change in changes if change.new)
    files = {change.path: content[change.new] if change.new else None for change in changes}
    return replace(with_files(cache, base, sha, files), kind="commit")
