"""A copy of a folder that serves one probe after another, and is set back between them."""

import marshal
import os
import shutil
import stat
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from torchbisect_workers.envs.files import readable, remove
from torchbisect_workers.errors import InfraError
from torchbisect_workers.locking import try_locked
from torchbisect_workers.types import digest_of

# By relative path, parents first: None for a folder, a link's target, or a file's size, time, mode
Listing = dict[str, str | tuple[int, int, int] | None]
_ENVIRONMENT_MARKS = {"pyvenv.cfg", "conda-meta"}


@contextmanager
def borrowed(
    sources: Sequence[Path], shared: Collection[Path], work: Path
) -> Iterator["FolderCopy"]:
    """A copy that no other probe is using. A new one is made only if all are in use.

    The folder is the last of the sources, and the others' files lie over its own.
    """
    for number in count():
        slot = work / f"copy-{digest_of(ascii(sources[-1]))[:12]}-{number}"
        with try_locked(slot / "lock") as is_free:
            if is_free:
                copy = FolderCopy(sources, slot)
                copy.prepare(shared)
                yield copy
                copy.set_back()
                return


class FolderCopy:
    def __init__(self, sources: Sequence[Path], slot: Path) -> None:
        self._sources, self._original, self._slot = sources, sources[-1], slot
        self.path = slot / "root" / self._original.relative_to("/")
        self._clean = slot / "clean"  # names the sources that the copy equals, if it equals any
        self._wanted: Listing = {}
        self._present: Listing | None = None

    def prepare(self, shared: Collection[Path]) -> None:
        saved = self._slot / "listing"
        is_clean = self._clean.exists() and self._clean.read_text() == ascii(self._sources)
        self._clean.unlink(missing_ok=True)
        if is_clean:
            self._wanted = marshal.loads(saved.read_bytes())
            return
        for source in reversed(self._sources):
            self._wanted |= _listing(source, set(map(str, shared)), self.path)
        saved.write_bytes(marshal.dumps(self._wanted))
        if not self.path.exists():
            self._require_room()
            self._link_surroundings()
        self._sync(_listing(self.path))

    def changed(self) -> list[str]:
        """The files and links that the probe wrote. The caller may take them away."""
        self._present = _listing(self.path)
        items = self._present.items()
        return [name for name, state in items if state and state != self._wanted.get(name)]

    def set_back(self) -> None:
        self._sync(self._present or _listing(self.path))
        self._clean.write_text(ascii(self._sources))

    def _sync(self, present: Listing) -> None:
        if present == self._wanted:
            return
        for name, state in reversed(present.items()):
            if self._wanted.get(name, "") != state:
                remove(self.path / name)
        self.path.mkdir(exist_ok=True)
        for name, state in self._wanted.items():
            if present.get(name, "") == state:
                continue
            if state is None:
                os.mkdir(f"{self.path}/{name}")
            elif isinstance(state, str):
                os.symlink(state, f"{self.path}/{name}")
            else:
                for source in filter(os.path.exists, (f"{s}/{name}" for s in self._sources)):
                    shutil.copy2(source, f"{self.path}/{name}")
                    break

    def _link_surroundings(self) -> None:
        """Link to all that lies beside the folder and its parents, so that `../data` is found."""
        self.path.mkdir(parents=True)
        for parent, own in zip(self._original.parents, self.path.parents, strict=False):
            if os.access(parent, os.R_OK):
                for name in set(os.listdir(parent)) - set(os.listdir(own)):
                    os.symlink(parent / name, own / name)

    def _require_room(self) -> None:
        size = sum(state[0] for state in self._wanted.values() if isinstance(state, tuple))
        if size > shutil.disk_usage(self._slot).free / 2:
            raise InfraError(
                f"this system allows no overlay mounts, so probes work in copies of"
                f" {self._original}, and the cache's disk has no room for its {readable(size)}."
                " Move the data out of that folder, and leave a link to it"
            )


def _listing(root: Path, shared: Collection[str] = (), copy: Path | None = None) -> Listing:
    """What the folder holds, or with `copy`, what a copy of it there should hold.

    A copy links to what is shared, to Python environments, and to what cannot be copied.
    """
    listing: Listing = {}
    pending, start = [str(root)] if root.exists() else [], len(str(root)) + 1
    while pending:
        with os.scandir(pending.pop()) as entries:
            for entry in entries:
                name, status = entry.path[start:], entry.stat(follow_symlinks=False)
                if stat.S_ISLNK(status.st_mode):
                    target = os.readlink(entry.path)
                    if copy and Path(target).is_relative_to(root):
                        target = str(copy / Path(target).relative_to(root))
                    listing[name] = target
                elif copy and (entry.path in shared or not _is_copied(entry)):
                    listing[name] = entry.path
                elif stat.S_ISDIR(status.st_mode):
                    if not copy and ~status.st_mode & stat.S_IRWXU:  # a probe made it read-only
                        os.chmod(entry, stat.S_IRWXU)
                    listing[name] = None
                    pending.append(entry.path)
                else:
                    listing[name] = (status.st_size, status.st_mtime_ns, status.st_mode)
    return listing


def _is_copied(entry: os.DirEntry[str]) -> bool:
    if not os.access(entry, os.R_OK):
        return False
    return entry.is_file() or (entry.is_dir() and _ENVIRONMENT_MARKS.isdisjoint(os.listdir(entry)))
