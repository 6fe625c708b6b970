"""Each probe's own working folder: the user's, as it was, with the probe's writes kept apart.

It is an overlay mount at the same path, which costs nothing whatever the folder holds. Where the
system allows no mounts, it is a copy that serves one probe after another.
"""

import json
import os
import re
import shutil
import stat
import subprocess
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from torchbisect_workers.envs.files import walk
from torchbisect_workers.launch.channel import BOOT
from torchbisect_workers.launch.folder_copy import FolderCopy, borrowed
from torchbisect_workers.types import digest_of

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
    # What this environment's `setup` wrote, each file under its whole path, the topmost first.
    # Another environment's may have replaced it in the folder itself.
    layers: tuple[Path, ...]
    is_copied: bool = False

    @classmethod
    def of(
        cls, private: Iterable[Path], shared: Iterable[Path], layers: Iterable[Path]
    ) -> "Folders":
        # Nothing can be mounted over the root, nor can it be copied.
        wanted = [path for path in map(Path.resolve, private) if path != path.parent]
        outermost = (next(p for p in sorted(wanted) if path.is_relative_to(p)) for path in wanted)
        own = tuple(dict.fromkeys(outermost))
        common = {*map(Path.resolve, shared), *_mount_points()}
        inside = tuple(sorted(path for path in common if set(own).intersection(path.parents)))
        # One that lies in a shared folder, as a notebook's copy may, is private all the same.
        again = [path for path in wanted if set(inside).intersection(path.parents)]
        return cls(tuple(dict.fromkeys([*own, *again])), inside, tuple(layers))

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

    def keep(self) -> None:
        """Move what the probe wrote to its logs."""
        for folder in self.folders.private:
            copy = self.copies.get(folder)
            root = copy.path if copy else Path(f"{self.mounts[str(folder)][0]}/upper")
            for name in copy.changed() if copy else _changed_in(root, folder):
                if "__pycache__" not in Path(name).parts:
                    target = self.written(folder) / name
                    target.parent.mkdir(parents=True, exist_ok=True)
                    shutil.move(root / name, target)


@contextmanager
def opened(folders: Folders, kept: Path, scratch: Path, work: Path) -> Iterator[View]:
    if not folders.is_copied:
        yield View(folders, kept, _mounts(folders, scratch))
        return
    with ExitStack() as stack:
        copies = {
            folder: stack.enter_context(borrowed(folders.sources(folder), folders.shared, work))
            for folder in folders.private
        }
        yield View(folders, kept, copies=copies)


def can_mount(folders: Folders, scratch: Path, work: Path) -> bool:
    """Whether overlays work for these folders. It is tried once for each command."""
    answer = work / f"mounts-{digest_of(ascii((folders.private, folders.layers)))[:16]}"
    with suppress(FileNotFoundError):
        return os.readlink(answer) == "yes"
    words = [sys.executable, "-I", "-S", BOOT, "mounts", json.dumps(_mounts(folders, scratch))]
    works = subprocess.run(words, capture_output=True).returncode == 0
    with suppress(FileExistsError):
        answer.symlink_to("yes" if works else "no")  # a link is never read half-written
    return works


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
        mounts[str(folder)] = [str(layer), *map(str, folders.sources(folder))]
    return mounts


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


def _mount_points() -> Iterator[Path]:
    """An overlay would hide the file systems that are mounted inside its folder."""
    for line in Path("/proc/self/mounts").read_bytes().splitlines():
        path = re.sub(rb"\\(\d{3})", lambda octal: bytes([int(octal[1], 8)]), line.split()[1])
        yield Path(os.fsdecode(path))
