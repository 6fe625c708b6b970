"""A git repository's history, and the clone that stands for a remote one."""

import contextlib
import os
import re
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import date
from functools import cached_property
from pathlib import Path

from torchbisect.git.commits import Commit, FileChange, Route, is_sha, nightly_of
from torchbisect.model.errors import InfraError, UsageError
from torchbisect.model.protocols import Progress
from torchbisect_workers.git import GitDir, GitError, Remote, require_version
from torchbisect_workers.locking import locked
from torchbisect_workers.types import digest_of

# A clone in the cache that has commits and trees, and fetches files only when they are needed.

ANSWER_SECONDS = 8.0
LISTING_SECONDS = 300.0  # for a server that has answered, and has thousands of branches
# Not `v*`, which also holds the thousands of `viable/strict/...`.
_RELEASE_TAGS = tuple(f"refs/tags/v{digit}*" for digit in range(10))
# PyTorch has thousands of other branches. One of those is fetched when a user names it.
_BRANCHES = re.compile(r"refs/heads/(main|master|nightly|release/.*)")
_NOTHING = "refs/torchbisect/none/*:refs/torchbisect/none/*"
_NAME = re.compile(r"\w[\w./+-]*")
# Given only while fetching, so that other commands report a missing file and do not fetch it.
_FETCHING = {
    "remote.origin.promisor": "true",
    "remote.origin.partialclonefilter": "blob:none",
    "gc.auto": "0",
    "maintenance.auto": "false",
}


class Clone:
    def __init__(self, cache: Path, remote: Remote, progress: Progress) -> None:
        self.remote = remote
        self.git = GitDir(cache / "repos" / f"{digest_of(remote.url)[:16]}.git")
        self.trouble: str | None = None  # why it may be out of date
        self._progress = progress
        self._updated = False

    def open(self) -> None:
        """Make the clone if it is still empty. Once it is made, this needs no network."""
        if not self.git.maybe("for-each-ref", "--count=1"):
            self.update()
            if self.trouble:
                raise GitError(self.trouble)

    def borrow(self, *objects: Path) -> None:
        """Read objects from a user's partial clone too.

        The files that it lacks are then fetched into this clone, so that theirs stays as it is.
        """
        with self._locked():
            (self.git.path / "objects/info/alternates").write_text(
                "".join(f"{folder}\n" for folder in objects)
            )

    def update(self) -> None:
        """Fetch the branches and tags, at most once a command. A failure goes in `trouble`."""
        if self._updated:
            return
        self._updated = True
        try:
            with self._locked():
                # The server lists only what a fetch asks for, so asking for nothing is quick.
                self._reach("fetch", "--no-tags", "origin", _NOTHING, timeout=ANSWER_SECONDS)
                listing = self._reach("ls-remote", "--heads", "origin", timeout=LISTING_SECONDS)
                heads = listing.decode(errors="replace").split()[1::2]
                refs = [head for head in heads if _BRANCHES.fullmatch(head)] or heads
                self._progress.say(f"fetching the history of {self.remote.url}")
                self._fetch([f"+{ref}:{ref}" for ref in (*refs, *_RELEASE_TAGS)])
        except GitError as error:
            self.trouble = f"cannot fetch {self.remote.url}: {error}"

    def want(self, revision: str) -> None:
        """Bring in whatever the revision starts from: a SHA, or a branch or tag that may move."""
        self.update()
        name = re.split(r"[~^]", revision)[0].removeprefix("origin/")
        if self.trouble or not _NAME.fullmatch(name):
            return
        moves = self.git.maybe("show-ref", "--verify", f"refs/remotes/origin/{name}")
        if moves or not self.git.maybe("rev-parse", "--verify", "-q", f"{name}^{{commit}}"):
            with self._locked(), contextlib.suppress(GitError):
                self._fetch([f"+{name}:refs/remotes/origin/{name}"])

    def fetch_blobs(self, ids: Sequence[str]) -> None:
        report = self.git.text("cat-file", "--batch-check", stdin="\n".join(ids))
        missing = [line.split()[0] for line in report.splitlines() if line.endswith(" missing")]
        if not missing:
            return
        try:
            with self._locked():
                self._fetch(missing, **{"fetch.negotiationAlgorithm": "noop"})
        except GitError as error:
            raise GitError(f"cannot fetch files from {self.remote.url}: {error}") from None

    def _fetch(self, wanted: Sequence[str], **config: str) -> None:
        flags = ("--quiet", "--no-tags", "--no-write-fetch-head", "--recurse-submodules=no")
        command = ("fetch", *flags, "--filter=blob:none", "--stdin", "origin")
        self._reach(*command, stdin="\n".join(wanted), config=config)

    def _reach(
        self,
        *args: str,
        stdin: str = "",
        timeout: float | None = None,
        config: dict[str, str] | None = None,
    ) -> bytes:
        require_version()
        settings = {"remote.origin.url": self.remote.url, **_FETCHING, **(config or {})}
        variables = self.remote.variables(**settings)
        return self.git.run(*args, stdin=stdin, timeout=timeout, variables=variables)

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        with locked(self.git.path / "torchbisect.lock"):
            if not (self.git.path / "objects").exists():
                self.git.run("init", "--quiet", "--bare", "--template=")
            yield


# Questions to a git history. Only plumbing is used, so the user's settings change no answer.

_DIFF = ("diff-tree", "-r", "-z", "--no-renames", "--ignore-submodules=none")
_BY_REFLOG = re.compile(r"@\{(?!(?:u|upstream|push)\})")
_SUBMODULE_MODE = "160000"
_PLAIN_MODES = {"000000", "100644", "100755"}


@dataclass(eq=False)
class Repository:
    git: GitDir
    name: str  # for messages
    source: Remote  # where a worker fetches from
    web: str | None  # its address on GitHub
    clone: Clone | None = None  # has the files that `git` lacks, and may be `git` itself
    merges_neighbours: bool = False  # so that one pin is undone without those beside it
    _routes: dict[tuple[str, str], Route] = field(default_factory=dict)

    @property
    def _is_kept(self) -> bool:
        return self.clone is not None and self.clone.git == self.git

    def find(self, revision: str) -> str | None:
        """The full SHA of a ref, a SHA or an expression such as main~3."""
        if not revision or revision.startswith(("-", "^")) or re.search(r"[\s\0:]", revision):
            return None
        if _BY_REFLOG.search(revision):
            raise UsageError(
                f"{revision!r} cannot be read: git takes it from one clone's own log, and silently"
                " gives another commit if that is too short. Give a SHA, or a date as YYYY-MM-DD."
            )
        if re.fullmatch(r"[0-9a-f]{7,40}", revision) and (sha := self.held(revision)):
            return sha
        if self.clone and self._is_kept:
            self.clone.want(revision)
            revision = revision.removeprefix("origin/")
        return self.held(revision) or self.held(f"origin/{revision}")

    def require(self, sha: str, owner: str) -> str:
        if found := self.find(sha):
            return found
        advice = "fetch its main, nightly and release branches"
        if self.clone and self._is_kept:
            advice = self.clone.trouble or "the wheel was built from another repository"
        raise InfraError(f"{self.name} lacks commit {sha[:12]} of {owner} ({advice})")

    def held(self, revision: str) -> str | None:
        """Like `find`, for a trusted name and without fetching."""
        sha = self.git.maybe("rev-parse", "--verify", "--quiet", f"{revision}^{{commit}}")
        return sha if sha and is_sha(sha) else None

    def _branches(self, *names: str) -> list[str]:
        roots = ("refs/remotes/upstream", "refs/remotes/origin", "refs/heads")
        refs = [f"{root}/{name}" for name in names for root in roots]
        listing = self.git.text("for-each-ref", "--format=%(refname) %(objectname)", *refs)
        tips = dict(line.split() for line in listing.splitlines())
        return [tips[ref] for ref in refs if ref in tips]

    @property
    def _mains(self) -> list[str]:
        return self._branches("main") or self._branches("master")

    def main(self) -> str | None:
        return self.find("main") or self.find("master") or self.find("HEAD")

    def place(self, sha: str) -> str | None:
        """The commit itself if it is on main, else the one that its branch was cut from."""
        mains = self._mains
        return self.git.maybe("merge-base", sha, *mains) if mains else None

    def descends(self, newer: str, older: str) -> bool:
        return self.git.maybe("merge-base", "--is-ancestor", older, newer) is not None

    def sources_of(self, sha: str, owner: str) -> str:
        """The commit whose sources a wheel's `git_version` stands for.

        That is the commit itself, except that a nightly's names a commit of main.
        """
        sha = self.require(sha, owner)
        nightly = nightly_of(self.commit(sha).subject)
        return self.require(nightly[1], owner) if nightly else sha

    def commit(self, sha: str) -> Commit:
        return self._log("--max-count=1", sha)[0]

    def mentions(self, sha: str, *texts: str) -> list[Commit]:
        """Later commits of main whose message holds the SHA or one of the texts, oldest first."""
        greps = [f"--grep={text}" for text in (sha[:7], *texts)]
        return self._log("--reverse", "--fixed-strings", *greps, *self._mains, f"^{sha}")

    def as_of(self, day: date, tip: str) -> str | None:
        """The last commit of the tip's own line that was made by the end of that day, UTC."""
        until = f"--until={day}T23:59:59Z"
        return self.git.text("rev-list", "--first-parent", "--max-count=1", until, tip) or None

    def oldest(self, tip: str, most: int) -> str:
        """The commit that lies so far back on the tip's own line, or else the first."""
        return self.git.text("rev-list", "--first-parent", f"--max-count={most}", tip).split()[-1]

    def day(self, sha: str) -> str:
        """When it was committed, as YYYY-MM-DD in UTC."""
        seconds = int(self.git.text("rev-list", "--max-count=1", "--timestamp", sha).split()[0])
        return time.strftime("%Y-%m-%d", time.gmtime(seconds))

    @property
    def is_shallow(self) -> bool:
        return self.git.text("rev-parse", "--is-shallow-repository") == "true"

    def root(self, sha: str) -> str:
        return self.git.text("rev-list", "--first-parent", "--max-parents=0", sha)

    @cached_property
    def nightlies(self) -> dict[str, str]:
        """The commit of main for each date, as YYYYMMDD, of the nightly branch."""
        tips = self._branches("nightly")
        subjects = (
            self.git.text("rev-list", "--format=%s", "--grep=nightly release", *tips)
            if tips
            else ""
        )
        return dict(reversed([*filter(None, map(nightly_of, subjects.splitlines()))]))

    @cached_property
    def tags(self) -> dict[str, str]:
        shape = "--format=%(refname:lstrip=2) %(objectname) %(*objectname)"
        rows = map(str.split, self.git.text("for-each-ref", shape, "refs/tags").splitlines())
        return {row[0]: row[-1] for row in rows}

    @cached_property
    def ages(self) -> dict[str, int]:
        """For each commit of main, how many commits before the tip it is."""
        tips = self._mains
        shas = self.git.text("rev-list", "--first-parent", *tips).split() if tips else []
        return {sha: age for age, sha in enumerate(shas)}

    def route(self, start: str, end: str) -> Route:
        if (start, end) not in self._routes:
            back, forward = self._arms(start, end)
            dropped = [replace(commit, dropped=True) for commit in back]
            commits = self._with_changes([*dropped, *reversed(forward)])
            self._routes[start, end] = Route(start, end, commits)
        return self._routes[start, end]

    def merged_by(self, sha: str) -> tuple[Commit, ...]:
        """The own line of the branch that the commit merges, oldest first, if it is a merge."""
        if not (tip := self.held(f"{sha}^2")):
            return ()
        commits = self._log("--first-parent", "--reverse", tip, f"^{sha}^1")
        return self._with_changes([commit for commit in commits if commit.parent])

    def line(self, start: str, end: str) -> list[str]:
        """The sources at each position of that route, without reading what its commits change."""
        back, forward = self._arms(start, end)
        return [start, *(commit.parent for commit in back), *(c.sha for c in reversed(forward))]

    def _arms(self, start: str, end: str) -> tuple[list[Commit], list[Commit]]:
        """The first-parent commits of `start` and of `end`, newest first, to where they meet."""
        fork = self.git.maybe("merge-base", start, end)
        while fork:
            arms = [self._log("--first-parent", tip, f"^{fork}") for tip in (start, end)]
            # A fork on a merged side branch is passed by; the lines then meet further down.
            below = [arm[-1].parent for arm in arms if arm and arm[-1].parent != fork]
            if not below:
                return arms[0], arms[1]
            fork = below[0]
        raise InfraError(
            f"{self.name} has no history that joins {start[:12]} and {end[:12]}"
            " (if it is a shallow clone, run `git fetch --unshallow` there)"
        )

    def _log(self, *revisions: str) -> list[Commit]:
        shape = "--format=%x00%H%x00%P%x00%B%x00"
        fields = self.git.text("rev-list", "--encoding=UTF-8", shape, *revisions, "--").split("\0")
        rows = zip(fields[1::4], fields[2::4], fields[3::4], strict=True)
        return [Commit(sha, parents[:40], message) for sha, parents, message in rows]

    def _with_changes(self, commits: list[Commit]) -> tuple[Commit, ...]:
        pairs = "".join(f"{commit.sha} {commit.parent}\n" for commit in commits)
        found = _changes(self.git.run(*_DIFF, "--stdin", stdin=pairs))

        def along(commit: Commit) -> tuple[FileChange, ...]:
            changes = found.get(commit.sha, ())
            return tuple(change.inverse() if commit.dropped else change for change in changes)

        return tuple(replace(commit, changes=along(commit)) for commit in commits)

    def changes(self, old: str, new: str) -> list[FileChange]:
        return _changes(self.git.run(*_DIFF, old, new, "--")).get("", [])

    def files(self, sha: str, paths: Iterable[str]) -> dict[str, bytes | None]:
        """What each of these files holds in that commit. None if it is absent."""
        wanted = sorted(set(paths))
        if not wanted:
            return {}
        listing = self.git.run("--literal-pathspecs", "ls-tree", "-z", sha, "--", *wanted)
        rows = (row.split(maxsplit=2) for row in os.fsdecode(listing).split("\0") if row)
        named = (rest.partition("\t") for _, kind, rest in rows if kind == "blob")
        ids = {path: blob for blob, _, path in named}
        content = self.blobs(ids.values())
        return {path: content[ids[path]] if path in ids else None for path in wanted}

    def fetch_blobs(self, ids: Iterable[str]) -> None:
        """Fetch the missing blobs in one request, where reading makes one for each call."""
        if self.clone and (wanted := sorted(set(ids))):
            self.clone.fetch_blobs(wanted)

    def blobs(self, ids: Iterable[str]) -> dict[str, bytes]:
        if not (wanted := sorted(set(ids))):
            return {}
        self.fetch_blobs(wanted)
        store = self.clone.git if self.clone else self.git
        output = store.run("cat-file", "--batch", stdin="\n".join(wanted))
        found, at = {}, 0
        for blob in wanted:
            body = output.index(b"\n", at) + 1
            size = output[at:body].split()[-1]
            if not size.isdigit():
                raise GitError(f"{self.name} lacks the file {blob[:12]}")
            found[blob] = output[body : body + int(size)]
            at = body + int(size) + 1
        return found


def _changes(output: bytes) -> dict[str, list[FileChange]]:
    """The changes in the output of `diff-tree -z`, by the commit that heads each part."""
    found: dict[str, list[FileChange]] = {}
    commit = ""
    fields = iter(os.fsdecode(output).split("\0"))
    for head in fields:
        if not head.startswith(":"):
            commit = head
            continue
        old_mode, new_mode, *ids, _ = head[1:].split()
        old, new = (blob if blob.strip("0") else None for blob in ids)
        if old != new:  # else only the mode changed
            plain = {old_mode, new_mode} <= _PLAIN_MODES
            moved = old_mode == new_mode == _SUBMODULE_MODE
            found.setdefault(commit, []).append(FileChange(next(fields), old, new, plain, moved))
        else:
            next(fields)
    return found
