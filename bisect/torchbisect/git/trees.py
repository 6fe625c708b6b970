"""The user's repository as a source of revisions: any set of its files is a git tree.

The working tree becomes a commit, and a trial a tree, in an object store of our own. So nothing is
written to the user's checkout, index or repository. Git only renews the times of objects that it
finds there, and git-lfs keeps what it downloads.
"""

import json
import os
import shutil
import threading
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache
from itertools import chain
from pathlib import Path, PurePosixPath

from torchbisect.git.patches import FileDiff
from torchbisect.git.repository import Repository
from torchbisect.model.builds import Entry, Revision
from torchbisect.model.errors import UntestableError, UsageError
from torchbisect_workers import temporary
from torchbisect_workers.blobs import Blobs
from torchbisect_workers.files import stamp
from torchbisect_workers.git import GitDir, GitError
from torchbisect_workers.revisions import EXECUTABLE, LINK
from torchbisect_workers.types import RevisionFiles

Listing = dict[str, Entry]
# In place of a commit's own: a file's content, a submodule's commit, or None to delete
Files = Mapping[str, bytes | str | None]

PLAIN, SUBMODULE = "100644", "160000"
UNCOMMITTED = "Uncommitted changes"
MOST_LINKS = 10  # in a row
# With these, writing an index of ours would run the user's programs, or write beside theirs.
_QUIET = (
    *("-c", f"core.hooksPath={os.devnull}", "-c", "core.fsmonitor="),
    *("-c", "core.splitIndex=false", "-c", "core.safecrlf=false"),
)
# The same files then give the same commit, and stored outcomes still answer.
_AUTHOR = {
    f"GIT_{role}_{key}": value
    for role in ("AUTHOR", "COMMITTER")
    for key, value in {"NAME": "torchbisect", "EMAIL": "", "DATE": "@4000000000 +0000"}.items()
}


@dataclass(frozen=True)
class Snapshot:
    """The checkout's tracked files, as they were at one time."""

    commit: str  # HEAD, if they are its own
    files: Listing
    stamps: dict[str, tuple[int, int] | None]


class Checkout:
    """Any thread may call it."""

    def __init__(self, top: Path, repository: Repository, objects: Path, blobs: Blobs) -> None:
        self.top, self.repository, self._blobs = top, repository, blobs
        self._cloned = list(_submodules(top))
        theirs = [_path_in(GitDir(folder / ".git"), "objects") for folder in (top, *self._cloned)]
        theirs += _kept_submodules(_path_in(repository.git, "modules"))
        objects.mkdir(parents=True, exist_ok=True)
        if clone := repository.clone:
            clone.borrow(objects, *theirs)
            theirs.append(clone.git.path / "objects")
        quoted = (json.dumps(str(folder), ensure_ascii=False) for folder in dict.fromkeys(theirs))
        self._store = {
            "GIT_OBJECT_DIRECTORY": str(objects),
            "GIT_ALTERNATE_OBJECT_DIRECTORIES": os.pathsep.join(quoted),
        }
        self._index = _path_in(repository.git, "index")
        self._git = repository.git = repository.git.having(**self._store)
        repository.merges_neighbours = True
        self.uncloned: set[str] = set()  # submodules that were left empty
        self.uncommitted: set[str] = set()  # the commits that stand for the working tree
        self.files = lru_cache(maxsize=32)(self._files)
        self.content = lru_cache(maxsize=256)(self._content)
        self._exported: dict[tuple[str, Entry], str] = {}
        self._latest: tuple[object, Snapshot] | None = None  # with the index's stamp
        self._lock = threading.RLock()

    # The working tree

    @cached_property
    def working_commit(self) -> str:
        """What `rev:.` means for as long as the command runs."""
        return self.snapshot().commit

    def snapshot(self) -> Snapshot:
        """The same one, until the user changes a file."""
        with self._lock:
            index, last = self._latest or (None, None)
            if last and index == stamp(self._index) and last.stamps == self._stamps(last.files):
                return last
            # Taken first, so that an edit made meanwhile shows next time.
            index, before = stamp(self._index), self._stamps(last.files if last else ())
            commit = self._committed(self.top)
            files = self._flattened(self.files(commit))
            stamps = self._stamps(files) | {name: before[name] for name in before.keys() & files}
            now = Snapshot(commit, files, stamps)
            self._latest = index, last if last == now else now
            return self._latest[1]

    def _stamps(self, names: Iterable[str]) -> dict[str, tuple[int, int] | None]:
        return {name: stamp(f"{self.top}/{name}") for name in names}

    def _committed(self, folder: Path) -> str:
        """A commit with the tracked files of this checkout or submodule, as they are now."""
        git = GitDir(folder / ".git", self._store)
        if not (head := git.maybe("rev-parse", "--verify", "--quiet", "HEAD")):
            raise UsageError(f"the repository in {folder} has no commit yet.")
        inner = (sub for sub in self._cloned if _owner(sub, self._cloned, self.top) == folder)
        links = {str(sub.relative_to(folder)): (SUBMODULE, self._committed(sub)) for sub in inner}
        with _Index.of(git, folder) as index:
            with suppress(FileNotFoundError):
                shutil.copy2(_path_in(git, "index"), index.file)
            index.update()
            tree = index.tree_with(links)
        if tree == git.text("rev-parse", f"{head}^{{tree}}"):
            return head
        words = ("commit-tree", "--no-gpg-sign", "-p", head, "-m", UNCOMMITTED, tree)
        commit = git.having(**_AUTHOR).text(*words)
        self.uncommitted.add(commit)
        return commit

    # Trees

    def revision(self, like: Revision, sha: str, files: Files) -> Revision:
        """That commit with these files in place of its own. Raises UntestableError."""
        own = self.files(sha)
        links = {path: content for path, content in files.items() if isinstance(content, str)}
        listing = self._flattened(own | {path: (SUBMODULE, to) for path, to in links.items()})
        listing = self._edited(listing, {p: c for p, c in files.items() if not isinstance(c, str)})
        listing |= dict(like.laid)
        if listing == own:
            return replace(like, commit=sha, tree=self._git.text("rev-parse", f"{sha}^{{tree}}"))
        return replace(like, commit=sha, tree=self._tree(listing))

    def edited(self, revision: Revision, files: Mapping[str, bytes | None]) -> Revision:
        return replace(revision, tree=self._tree(self._edited(self.files(revision.tree), files)))

    def diffs(self, old: str, new: str) -> list[FileDiff]:
        """The files whose content differs between two trees."""
        sides = self.files(old), self.files(new)
        ids = {
            name: [side[name][1] if name in side else "" for side in sides]
            for name in sorted({name for name, _ in sides[0].items() ^ sides[1].items()})
        }
        texts = self.repository.blobs(filter(None, chain(*ids.values())))
        return [
            FileDiff(name, texts.get(a), texts.get(b)) for name, (a, b) in ids.items() if a != b
        ]

    def entry_of(self, name: str) -> Entry:
        """A file of the working tree, which git need not track."""
        path = self.top / name
        return EXECUTABLE if os.access(path, os.X_OK) else PLAIN, self._stored(path.read_bytes())

    def read(self, tree: str, name: str) -> bytes | None:
        """A file of the tree, or what it links to there."""
        listing = self.files(tree)
        for _ in range(MOST_LINKS):
            if name not in listing:
                return None
            mode, blob = listing[name]
            if mode != LINK:
                return self.content(blob)
            target = os.fsdecode(self.content(blob))
            name = os.path.normpath(os.path.join(os.path.dirname(name), target))
        return None

    def _content(self, blob: str) -> bytes:
        return self.repository.blobs([blob])[blob]

    def _files(self, tree: str) -> Listing:
        rows = os.fsdecode(self._git.run("ls-tree", "-r", "-z", "--full-tree", tree)).split("\0")
        split = (row.partition("\t") for row in rows if row)
        return {name: (head[:6], head.rpartition(" ")[2]) for head, _, name in split}

    def _flattened(self, listing: Listing, above: str = "") -> Listing:
        """With each submodule's files in its place."""
        flat = {}
        for name, (mode, sha) in listing.items():
            if mode != SUBMODULE:
                flat[name] = mode, sha
                continue
            try:
                inner = self._flattened(self.files(sha), f"{above}{name}/")
            except GitError:
                if self.top / above / name in self._cloned:
                    raise UntestableError(
                        f"the submodule {above}{name} lacks commit {sha[:12]}; `git fetch` there"
                    ) from None
                self.uncloned.add(f"{above}{name}")
            else:
                flat |= {f"{name}/{path}": entry for path, entry in inner.items()}
        return flat

    def _edited(self, listing: Listing, files: Mapping[str, bytes | None]) -> Listing:
        edited = {name: entry for name, entry in listing.items() if name not in files}
        for name, content in files.items():
            if content is not None:
                edited[name] = listing.get(name, (PLAIN,))[0], self._stored(content)
        return edited

    def _stored(self, content: bytes) -> str:
        words = ("hash-object", "-w", "--no-filters", "--stdin")
        return self._git.text(*words, stdin=os.fsdecode(content))

    def _tree(self, listing: Listing) -> str:
        with _Index.of(self._git, self.top) as index:
            return index.tree_with(listing)

    # Their files

    def export(self, listing: Listing, folder: Path, *, with_large_files: bool = True) -> None:
        """Write the files as a checkout would, so through the user's filters."""
        self.repository.fetch_blobs(blob for _, blob in listing.values())
        git = self._git if with_large_files else self._git.having(GIT_LFS_SKIP_SMUDGE="1")
        with _Index.of(git, self.top) as index:
            index.add(listing)
            index.run("checkout-index", "--all", f"--prefix={folder}/")

    def differences(self, base: Listing, tree: str, workdir: Path) -> RevisionFiles:
        """What turns a folder with the files of `base` into the tree. Raises UntestableError."""
        wanted = self.files(tree)
        changed = {name: entry for name, entry in wanted.items() if base.get(name) != entry}
        with self._lock:
            self._export_blobs(changed)
            laid = [
                (name, entry[0], self._exported[name, entry]) for name, entry in changed.items()
            ]
        workdir = workdir.resolve()
        kept = [*wanted, os.path.relpath(workdir / "-", self.top)]
        hidden = _hidden(self.top, base.keys() - wanted, kept, base)
        return RevisionFiles(tree, os.path.relpath(self.top, workdir), tuple(laid), tuple(hidden))

    def _export_blobs(self, listing: Listing) -> None:
        new = {
            name: entry for name, entry in listing.items() if (name, entry) not in self._exported
        }
        if not new:
            return
        with temporary.folder() as folder:
            try:
                self.export(new, folder)
            except GitError as error:
                raise UntestableError(f"its files cannot be checked out: {error}") from None
            for name, entry in new.items():
                is_link = entry[0] == LINK
                blob = (
                    self._blobs.put(self.content(entry[1]))
                    if is_link
                    else self._blobs.put_file(folder / name)
                )
                self._exported[name, entry] = blob


@dataclass(frozen=True)
class _Index:
    """An index of our own, over one of the user's working trees."""

    git: GitDir
    top: Path
    file: Path

    @staticmethod
    @contextmanager
    def of(git: GitDir, top: Path) -> Iterator["_Index"]:
        with temporary.folder() as folder:
            own = git.having(GIT_INDEX_FILE=str(folder / "index"), GIT_WORK_TREE=str(top))
            yield _Index(own, top, folder / "index")

    def run(self, *words: str, stdin: str = "") -> str:
        return self.git.text("-C", str(self.top), *_QUIET, *words, stdin=stdin)

    def update(self) -> None:
        """Take each file as it is now, also one that git was told not to look at."""
        rows = self.run("ls-files", "-z", "-v").split("\0")
        marked = (row[2:] for row in rows if row[:1] in ("h", "s", "S"))
        if names := "".join(f"{name}\0" for name in marked if os.path.lexists(self.top / name)):
            for flag in ("--no-assume-unchanged", "--no-skip-worktree"):
                self.run("update-index", flag, "-z", "--stdin", stdin=names)
        self.run("add", "--update")

    def add(self, listing: Listing) -> None:
        if rows := "".join(f"{mode} {id}\t{name}\0" for name, (mode, id) in listing.items()):
            self.run("update-index", "-z", "--index-info", stdin=rows)

    def tree_with(self, listing: Listing) -> str:
        self.add(listing)
        return self.run("write-tree", "--missing-ok")


def _path_in(git: GitDir, name: str) -> Path:
    return Path(os.fsdecode(git.run("rev-parse", "--git-path", name)).rstrip("\n")).resolve()


def _submodules(folder: Path) -> Iterator[Path]:
    """Those that are checked out, at any depth."""
    words = ("-C", str(folder), *_QUIET, "ls-files", "-z", "--stage")
    rows = GitDir(folder / ".git").run(*words).split(b"\0")
    for row in (row for row in map(os.fsdecode, rows) if row.startswith(SUBMODULE)):
        if ((inner := folder / row.partition("\t")[2]) / ".git").exists():
            yield inner
            yield from _submodules(inner)


def _owner(submodule: Path, others: Collection[Path], top: Path) -> Path:
    return next((up for up in submodule.parents if up in others), top)


def _kept_submodules(modules: Path) -> Iterator[Path]:
    """The objects of all that were ever checked out, which git keeps after they are removed."""
    for parent, folders, files in os.walk(modules):
        if "HEAD" in files and "objects" in folders:
            yield Path(parent, "objects")
            folders[:] = {"modules"} & {*folders}


def _hidden(top: Path, gone: Iterable[str], kept: Collection[str], tracked: Listing) -> list[str]:
    """The files to hide, or their whole folder, which would else import as an empty package."""
    staying = {str(up) for name in kept for up in PurePosixPath(name).parents}
    files = set(kept)

    @cache
    def can_go(folder: str) -> bool:
        for parent, folders, names in os.walk(top / folder):
            folders[:] = set(folders) - {"__pycache__", ".git"}
            here = os.path.relpath(parent, top)
            if any(f"{here}/{name}" not in tracked and name != ".git" for name in names):
                return False
        return True

    hidden = set()
    for name in gone:
        above = [str(up) for up in PurePosixPath(name).parents if str(up) not in staying][::-1]
        if files.isdisjoint(above):  # else a file lies over its folder
            hidden.add(next(filter(can_go, above), name))
    return sorted(hidden)
