"""Each probe's own working folder: the user's, as it was, with the probe's writes kept apart.

It is an overlay mount at the same path, which costs nothing whatever the folder holds. Where the
system allows no mounts, it is a copy that serves one probe after another.
"""

import json
import marshal
import os
import re
import shutil
import stat
import subprocess
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from itertools import count, islice
from pathlib import Path

from torchbisect_workers.errors import InfraError
from torchbisect_workers.files import readable, remove, walk
from torchbisect_workers.inside.mounts import mount_points
from torchbisect_workers.inside.protocol import BOOT
from torchbisect_workers.locking import try_locked
from torchbisect_workers.types import digest_of

# A copy of a folder that serves one probe after another, and is set back between them.

# By relative path, parents first: None for a folder, a link's target, or a file's size, time, mode
FolderListing = dict[str, str | tuple[int, int, int] | None]
_ENVIRONMENT_MARKS = {"pyvenv.cfg", "conda-meta"}


@contextmanager
def borrowed_copy(
    sources: Sequence[Path], shared: Collection[Path], hidden: Collection[Path], work: Path
) -> Iterator["FolderCopy"]:
    """A copy that no other probe is using. A new one is made only if all are in use.

    The folder is the last of the sources, and the others' files lie over its own.
    """
    for number in count():
        slot = work / f"copy-{digest_of(ascii(sources[-1]))[:12]}-{number}"
        with try_locked(slot / "lock") as is_free:
            if is_free:
                copy = FolderCopy(sources, slot)
                copy.prepare(shared, hidden)
                yield copy
                copy.set_back()
                return


class FolderCopy:
    def __init__(self, sources: Sequence[Path], slot: Path) -> None:
        self._sources, self._original, self._slot = sources, sources[-1], slot
        self.path = slot / "root" / self._original.relative_to("/")
        self._clean = slot / "clean"  # holds the mark of what the copy equals, if anything
        self._mark = ""
        self._wanted: FolderListing = {}
        self._present: FolderListing | None = None

    def prepare(self, shared: Collection[Path], hidden: Collection[Path]) -> None:
        saved = self._slot / "listing"
        self._mark = ascii((self._sources, sorted(hidden)))
        is_clean = self._clean.exists() and self._clean.read_text() == self._mark
        self._clean.unlink(missing_ok=True)
        if is_clean:
            self._wanted = marshal.loads(saved.read_bytes())
            return
        links, left_out = set(map(str, shared)), set(map(str, hidden))
        for source in reversed(self._sources):
            self._wanted |= _listing(source, links, self.path, left_out)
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
        self._clean.write_text(self._mark)

    def _sync(self, present: FolderListing) -> None:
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


def _listing(
    root: Path, shared: Collection[str] = (), copy: Path | None = None, hidden: Collection[str] = ()
) -> FolderListing:
    """What the folder holds, or with `copy`, what a copy of it there should hold.

    A copy links to what is shared, to Python environments, and to what cannot be copied.
    """
    listing: FolderListing = {}
    pending, start = [str(root)] if root.exists() else [], len(str(root)) + 1
    while pending:
        with os.scandir(pending.pop()) as entries:
            for entry in (entry for entry in entries if entry.path not in hidden):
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


# The folders of one probe

# What an overlay refuses and a real folder allows: to rename a folder that was there before, and
# to change a file of another user or group.
OVERLAY_ERRORS = (b"Invalid cross-device link", b"Value too large for defined data type")
_DOWNLOAD_CACHES = (
    *("XDG_CACHE_HOME", "TORCH_HOME", "HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE"),
    *("HUGGINGFACE_HUB_CACHE", "TRANSFORMERS_CACHE"),
)


def download_caches(variables: Mapping[str, str], workdir: Path) -> list[Path]:
    named = [workdir / variables[name] for name in _DOWNLOAD_CACHES if variables.get(name)]
    return [Path(variables.get("HOME", "/"), ".cache"), *named]


def repository_of(workdir: Path, home: str) -> list[Path]:
    """The checkout that the folder lies in, if any. A script may write anywhere in that."""
    roots = (folder for folder in workdir.parents if (folder / ".git").exists())
    return [root for root in islice(roots, 1) if root != Path(home)]


def linked_from(workdir: Path, shared: Collection[Path]) -> list[Path]:
    """The folders that links such as `outputs` lead to, apart from those that are to be shared."""
    with os.scandir(workdir) as entries:
        targets = [Path(e).resolve() for e in entries if e.is_symlink() and e.is_dir()]
    return [path for path in targets if not any(path.is_relative_to(s.resolve()) for s in shared)]


@dataclass(frozen=True)
class Folders:
    """Real paths. The first private folder holds the working folder."""

    private: tuple[Path, ...]
    shared: tuple[Path, ...]  # inside those, and still common to all probes
    # Files that lie over those, each under its whole path, the topmost first: a revision's, and
    # what this environment's `setup` wrote, which another's may have replaced in the folder itself.
    layers: tuple[Path, ...]
    hidden: tuple[Path, ...] = ()  # what a revision lacks
    is_copied: bool = False

    @classmethod
    def of(
        cls,
        private: Iterable[Path],
        shared: Iterable[Path],
        layers: Iterable[Path],
        hidden: Iterable[Path] = (),
    ) -> "Folders":
        # Nothing can be mounted over the root, nor can it be copied.
        wanted = [path for path in map(Path.resolve, private) if path != path.parent]
        outermost = (next(p for p in sorted(wanted) if path.is_relative_to(p)) for path in wanted)
        own = tuple(dict.fromkeys(outermost))
        # An overlay would hide the file systems that are mounted inside its folder.
        common = {*map(Path.resolve, shared), *map(Path, mount_points())}
        inside = tuple(sorted(path for path in common if set(own).intersection(path.parents)))
        # One that lies in a shared folder, as a notebook's copy may, is private all the same.
        again = [path for path in wanted if set(inside).intersection(path.parents)]
        layers = tuple(layers)
        absent = (p for p in hidden if not any(os.path.lexists(f"{top}{p}") for top in layers))
        return cls(tuple(dict.fromkeys([*own, *again])), inside, layers, tuple(absent))

    def sources(self, folder: Path) -> list[Path]:
        """Where a private folder's files come from, the topmost first."""
        laid = (layer / folder.relative_to("/") for layer in self.layers)
        return [*filter(Path.exists, laid), folder]

    def is_private(self, path: Path) -> bool:
        return any(map(path.is_relative_to, self.private))


@dataclass(frozen=True)
class View:
    """One launch's folders."""

    folders: Folders
    kept: Path  # the probe's log folder
    mounts: dict[str, list[str]] = field(default_factory=dict)  # as inside/mounts.py takes them
    copies: dict[Path, FolderCopy] = field(default_factory=dict)

    def inward(self, text: str) -> str:
        """The text, with each path of a private folder leading to the probe's own."""
        if not self.copies:
            return text
        paths = {str(folder): str(copy.path) for folder, copy in self.copies.items()}
        either = "|".join(map(re.escape, sorted(paths, reverse=True)))
        return re.sub(rf"(?<![\w./-])(?:{either})(?![\w.-])", lambda found: paths[found[0]], text)

    def outward(self, text: str) -> str:
        for folder, copy in self.copies.items():
            text = text.replace(str(copy.path), str(folder))
        return text

    def guarded(self) -> list[str]:
        """Rules for inside/watching.py. A copy leaves the user's own folder within reach."""
        shared = [f"+{path}/" for path in self.folders.shared if self.copies]
        return [*shared, *(f"-{path}/" for path in self.copies)]

    def written(self, path: Path) -> Path:
        """Where the probe's file of that name is, after `keep`."""
        for number, folder in reversed(list(enumerate(self.folders.private))):
            is_shared = any(path.is_relative_to(s) for s in self.folders.shared if s > folder)
            if path.is_relative_to(folder) and not is_shared:
                return self.kept / f"files{number or ''}" / path.relative_to(folder)
        return path

    def command(self, words: Sequence[str | Path]) -> list[str]:
        """The words that run this command with these folders."""
        entering = _entering(self.mounts) if self.mounts else []
        return [*entering, *(self.inward(str(word)) for word in words)]

    def keep(self, place: Callable[[Path], Path] | None = None) -> None:
        """Move what was written in each private folder to the logs, or else to its `place`."""
        for folder in self.folders.private:
            copy = self.copies.get(folder)
            root = copy.path if copy else Path(f"{self.mounts[str(folder)][0]}/upper")
            for name in copy.changed() if copy else _changed_in(root, folder):
                if "__pycache__" not in Path(name).parts:
                    target = (place or self.written)(folder) / name
                    target.parent.mkdir(parents=True, exist_ok=True)
                    shutil.move(root / name, target)


@contextmanager
def opened(folders: Folders, kept: Path, scratch: Path, work: Path) -> Iterator[View]:
    if not folders.is_copied:
        yield View(folders, kept, _mounts(folders, scratch))
        return
    with ExitStack() as stack:
        copies = {
            folder: stack.enter_context(
                borrowed_copy(folders.sources(folder), folders.shared, folders.hidden, work)
            )
            for folder in folders.private
        }
        yield View(folders, kept, copies=copies)


def can_mount(folders: Folders, scratch: Path, work: Path) -> bool:
    """Whether overlays work for these folders. It is tried once for each command."""
    places = [
        layer.parent for layer in folders.layers
    ]  # each probe of a revision has its own layer
    answer = (
        work / f"mounts-{digest_of(ascii((folders.private, places, bool(folders.hidden))))[:16]}"
    )
    with suppress(FileNotFoundError):
        return os.readlink(answer) == "yes"
    works = False
    with suppress(PermissionError):  # where no mark of a hidden file can be made
        tried = subprocess.run(_entering(_mounts(folders, scratch)), capture_output=True)
        works = tried.returncode == 0
    with suppress(FileExistsError):
        answer.symlink_to("yes" if works else "no")  # a link is never read half-written
    return works


def _entering(mounts: dict[str, list[str]]) -> list[str]:
    return [sys.executable, "-I", "-S", BOOT, "mounts", json.dumps(mounts)]


def _mounts(folders: Folders, scratch: Path) -> dict[str, list[str]]:
    mounts: dict[str, list[str]] = {}
    for folder in folders.shared:
        if not folder.exists():
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        mounts[str(folder)] = []
    for number, folder in enumerate(folders.private):
        layer = scratch / f"layer{number}"
        for name in ("upper", "work"):
            (layer / name).mkdir(parents=True, exist_ok=True)
        (layer / "upper").chmod(stat.S_IMODE(folder.stat().st_mode) | stat.S_IRWXU)
        for path in (path for path in folders.hidden if path.is_relative_to(folder)):
            _white_out(layer / "upper" / path.relative_to(folder))
        mounts[str(folder)] = [str(layer), *map(str, folders.sources(folder))]
    return mounts


def _white_out(path: Path) -> None:
    """Make the mark by which an overlay hides what lies under it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with suppress(FileExistsError):
        os.mknod(path, stat.S_IFCHR, 0)


def _changed_in(upper: Path, folder: Path) -> list[str]:
    """The files of an overlay's upper layer, without those that were only opened for writing."""
    names = []
    for path, status in walk(upper):
        name = os.path.relpath(path, upper)
        if stat.S_ISDIR(status.st_mode):
            os.chmod(path, stat.S_IRWXU)  # the probe may have made it read-only
        with suppress(OSError):
            original = os.lstat(folder / name)
            if (original.st_size, original.st_mtime_ns) == (status.st_size, status.st_mtime_ns):
                continue
        if stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode):
            names.append(name)
    return names
