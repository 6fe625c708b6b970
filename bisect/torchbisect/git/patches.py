"""Patches: the hunks of one file, and commits' changes made or taken back in another commit."""

import io
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from torchbisect.git.commits import Commit, FileChange
from torchbisect.git.repository import Repository
from torchbisect_workers import temporary

# The difference between two versions of a file, in pieces that can be applied one by one.

CONTEXT = 3
_Edit = tuple[str, int, int, int, int]


@dataclass(frozen=True)
class FileDiff:
    path: str
    old: bytes | None  # None: the file is absent
    new: bytes | None

    @cached_property
    def _lines(self) -> tuple[list[bytes], list[bytes]]:
        return io.BytesIO(self.old or b"").readlines(), io.BytesIO(self.new or b"").readlines()

    @cached_property
    def _binary(self) -> bool:
        return b"\0" in (self.old or b"") or b"\0" in (self.new or b"")

    @cached_property
    def _groups(self) -> list[list[_Edit]]:
        if self._binary:
            return []
        matcher = SequenceMatcher(None, *self._lines)
        return [list(group) for group in matcher.get_grouped_opcodes(CONTEXT)]

    @property
    def hunks(self) -> range:
        """The indices of the hunks. A file that is binary, added or deleted has one hunk."""
        return range(max(len(self._groups), 1))

    def line_of(self, hunk: int) -> int | None:
        """Where the hunk's first change lies in the new file, if that has lines."""
        if not self._groups or not self._lines[1]:
            return None
        first = next(edit for edit in self._groups[hunk] if edit[0] != "equal")
        return min(first[3] + 1, len(self._lines[1]))

    def with_hunks(self, chosen: Collection[int]) -> bytes | None:
        """The old file with only these hunks applied."""
        if not chosen:
            return self.old
        if len(chosen) == len(self.hunks):
            return self.new
        old, new = self._lines
        lines: list[bytes] = []
        at = 0
        for hunk in sorted(chosen):
            first, last = self._groups[hunk][0], self._groups[hunk][-1]
            lines += old[at : first[1]] + new[first[3] : last[4]]
            at = last[2]
        return b"".join(lines + old[at:])

    def text(self, chosen: Collection[int]) -> str:
        """A unified diff, with the line numbers of the two whole files."""
        old = "/dev/null" if self.old is None else f"a/{self.path}"
        new = "/dev/null" if self.new is None else f"b/{self.path}"
        if self._binary:
            return f"Binary files {old} and {new} differ\n"
        groups = (group for hunk, group in enumerate(self._groups) if hunk in chosen)
        body = b"".join(line for group in groups for line in self._printed(group))
        return f"--- {old}\n+++ {new}\n{body.decode(errors='replace')}"

    def _printed(self, group: list[_Edit]) -> Iterator[bytes]:
        old, new = self._lines
        first, last = group[0], group[-1]
        yield f"@@ -{_span(first[1], last[2])} +{_span(first[3], last[4])} @@\n".encode()
        for tag, old_start, old_end, new_start, new_end in group:
            yield from _marked(b" " if tag == "equal" else b"-", old[old_start:old_end])
            if tag != "equal":
                yield from _marked(b"+", new[new_start:new_end])


def _span(start: int, end: int) -> str:
    return f"{start + 1 if end > start else start},{end - start}"


def _marked(mark: bytes, lines: list[bytes]) -> Iterator[bytes]:
    for line in lines:
        yield mark + line + (b"" if line.endswith(b"\n") else b"\n\\ No newline at end of file\n")


# Commits' changes, made or taken back in the files of another commit.

Content = bytes | None  # None: the file is absent
# To git, changes of two neighbouring lines clash. With this between all lines, they do not.
_SPACER = b"\n\x01torchbisect\x01\n"


@dataclass(frozen=True)
class Patch:
    diffs: tuple[FileDiff, ...]  # from the commit's files to the patched ones
    clashes: frozenset[FileChange]  # their lines had been changed by others
    submodules: dict[str, str | None]  # the commit that each is moved to

    @property
    def files(self) -> dict[str, Content]:
        return {diff.path: diff.new for diff in self.diffs}

    @property
    def sources(self) -> dict[str, Content | str]:
        """All that a source build must replace."""
        return {**self.files, **self.submodules}


class Rewrite(NamedTuple):
    commit: Commit
    takes_back: bool  # nothing of the earlier change is left


def backwards(commits: Sequence[Commit]) -> list[FileChange]:
    """The changes that undo these commits, which are given oldest first."""
    return [change.inverse() for commit in reversed(commits) for change in commit.changes]


def patched(
    repository: Repository, sha: str, changes: Iterable[FileChange], *, force: bool = True
) -> Patch:
    """The files of `sha` after these changes in turn. One that clashes wins, or is left out."""
    changes = list(changes)
    clashes = {change for change in changes if not change.plain and not change.submodule}
    submodules = {change.path: change.new for change in changes if change.submodule}
    changes = [change for change in changes if change.plain]
    content = _Texts(repository, changes)
    original = repository.files(sha, (change.path for change in changes))
    files = dict(original)
    for change in changes:
        merged, clean = _merged(repository, files[change.path], *content(change))
        if not clean:
            clashes.add(change)
        if clean or force:
            files[change.path] = merged
    diffs = (FileDiff(p, original[p], new) for p, new in files.items() if new != original[p])
    return Patch(tuple(diffs), frozenset(clashes), submodules)


def rewrites(
    repository: Repository, changes: Sequence[FileChange], later: Iterable[Commit]
) -> Iterator[Rewrite]:
    """The later commits that alter the lines of these changes, up to one that leaves none."""
    own = {change.path: change for change in changes}
    touching = [(k, same) for k in later if (same := [c for c in k.changes if c.path in own])]
    every = [*changes, *(change for _, same in touching for change in same)]
    content = _Texts(repository, [change for change in every if change.plain])

    def left(now: FileChange) -> object:
        """What undoing would alter in a file, which is the same wherever other lines move it."""
        first = own[now.path]
        if not (now.plain and first.plain):
            return now.new != first.old and now.new
        (old, new), present = content(first), content(now)[1]
        undone = _merged(repository, present, new, old)[0]
        here, there = (Counter((text or b"").splitlines()) for text in (present, undone))
        return present != undone and (here - there, there - here)

    state = {path: left(change) for path, change in own.items()} if touching else {}
    for commit, same in touching:
        before, state = state, state | {change.path: left(change) for change in same}
        if state != before:
            gone = all(each is False for each in state.values())
            yield Rewrite(commit, gone)
            if gone:
                return


class _Texts:
    """The old and new text of each change, fetched at once."""

    def __init__(self, repository: Repository, changes: Sequence[FileChange]) -> None:
        self._blobs = repository.blobs(b for c in changes for b in (c.old, c.new) if b)

    def __call__(self, change: FileChange) -> tuple[Content, Content]:
        return self._blobs.get(change.old or ""), self._blobs.get(change.new or "")


def _merged(
    repository: Repository, ours: Content, base: Content, theirs: Content
) -> tuple[Content, bool]:
    """`ours` with the change from `base` to `theirs`, and whether it did not have to be forced."""
    if ours in (base, theirs):
        return theirs, True
    if ours is None or base is None or theirs is None or b"\0" in ours + base + theirs:
        return theirs, False
    merged, is_clean = _merge_file(repository, (ours, base, theirs))
    if is_clean or not repository.merges_neighbours:
        return merged, is_clean
    spaced = [text.replace(b"\n", _SPACER) for text in (ours, base, theirs)]
    finer, is_clean = _merge_file(repository, spaced)
    return finer.replace(_SPACER[1:], b""), is_clean


def _merge_file(repository: Repository, texts: Sequence[bytes]) -> tuple[bytes, bool]:
    with temporary.folder() as folder:
        paths = [Path(folder, name) for name in ("ours", "base", "theirs")]
        for path, text in zip(paths, texts, strict=True):
            path.write_bytes(text)
        # git's exit code counts the clashes, unless it is told which side wins them.
        forced, kept = (
            repository.git.run("merge-file", "--stdout", side, *map(str, paths))
            for side in ("--theirs", "--ours")
        )
    return forced, forced == kept
