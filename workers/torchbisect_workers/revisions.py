"""Shows a revision's files in place of the checkout's own, which stay as they are.

They lie at the same paths, among the files that git does not track.
"""

import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from torchbisect_workers import temporary
from torchbisect_workers.blobs import Blobs
from torchbisect_workers.errors import UntestableError
from torchbisect_workers.files import link_or_copy
from torchbisect_workers.folders import Folders, View, can_mount, download_caches, opened
from torchbisect_workers.types import RevisionFiles

LINK, EXECUTABLE = "120000", "100755"  # git's modes


class Laid(NamedTuple):
    """What `Folders` needs to show a revision. Empty, it shows the checkout as it is."""

    private: tuple[Path, ...] = ()
    layers: tuple[Path, ...] = ()
    hidden: tuple[Path, ...] = ()


def lay(revision: RevisionFiles | None, workdir: Path, cache: Path, layer: Path) -> Laid:
    """Put the revision's own files in the folder `layer`, each under its whole path."""
    if revision is None:
        return Laid()
    top, blobs = (workdir / revision.top).resolve(), Blobs(cache)
    for name, mode, digest in revision.laid:
        path, blob = Path(f"{layer}{top}", name), blobs.path(digest)
        if not blob.exists():
            raise UntestableError(f"The revision's {name} is no longer in the cache; run again.")
        path.parent.mkdir(parents=True, exist_ok=True)
        if mode == LINK:
            path.symlink_to(os.fsdecode(blob.read_bytes()))
        elif mode == EXECUTABLE:
            shutil.copyfile(blob, path)
            path.chmod(0o755)
        else:
            link_or_copy(str(blob), str(path))
    return Laid((top,), (layer,), tuple(top / name for name in revision.hidden))


@contextmanager
def entered(
    revision: RevisionFiles,
    workdir: Path,
    cache: Path,
    variables: Mapping[str, str],
    outputs: Sequence[Path],
    written: Path,
) -> Iterator[View]:
    """The revision's folders for commands that are no probe, with `outputs` laid over them.

    What the commands write there ends in `written`, each file under its whole path.
    """
    (cache / "work").mkdir(parents=True, exist_ok=True)
    with temporary.folder(cache / "work") as work:
        laid = lay(revision, workdir.resolve(), cache, work / "revision")
        shared = [cache, *download_caches(variables, workdir)]
        folders = Folders.of(
            [workdir, *laid.private], shared, [*outputs, *laid.layers], laid.hidden
        )
        folders = replace(folders, is_copied=not can_mount(folders, work / "trial", work))
        with opened(folders, work, work / "scratch", work) as view:
            try:
                yield view
            finally:
                view.keep(lambda folder: Path(f"{written}{folder}"))
