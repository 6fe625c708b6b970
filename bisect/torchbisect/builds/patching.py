"""`--patch`: a diff or a commit, laid over a build's Python files."""

import os
import re
import shutil
import subprocess
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from torchbisect.builds.overlays import with_files
from torchbisect.git import paths
from torchbisect.git.opening import Repositories
from torchbisect.git.patches import FileDiff
from torchbisect.model.builds import Build
from torchbisect.model.errors import InfraError, UsageError
from torchbisect.plumbing.decoding import decode
from torchbisect_workers import temporary
from torchbisect_workers.git import started
from torchbisect_workers.types import digest_of

_PACKAGE = rf"(?:{'|'.join(paths.PACKAGES)})/"
# As a `diff -u` in site-packages names a file
_HEADER = re.compile(rf"^(---|\+\+\+) (?:\S*/(?:site|dist)-packages/)?(?={_PACKAGE})", re.MULTILINE)
_FILE_LINE = re.compile(r"^(---|\+\+\+) (.+)", re.MULTILINE)
_NO_PREFIX = re.compile(r"^diff --git (?![ab]/)(\S+) \1$", re.MULTILINE)
_PADDED = re.compile(r"^((?:diff --git|---|\+\+\+) [ab]/.*\S) +$", re.MULTILINE)
_MOVED = re.compile(r"^(?:rename|copy) from (.+)", re.MULTILINE)
_FAILED = re.compile(r"patch failed: (.*):(\d+)")
MOST_NAMED = 3


class RefusedError(Exception):
    pass


@dataclass(frozen=True)
class UserPatch:
    text: str
    files: tuple[str, ...]  # that it changes

    @classmethod
    def of(cls, given: str, repositories: Repositories) -> "UserPatch":
        """The diff in that file, or of that commit."""
        path = Path(os.path.expanduser(given))
        try:
            text = decode(path.read_bytes()) if path.exists() else _of_commit(given, repositories)
        except OSError as error:
            raise UsageError(f"--patch: cannot read {given}: {error.strerror}.") from None
        text = re.sub(r"(?<!\r)\r+\n|\r", "\n", text).removeprefix("\ufeff")
        text = _with_prefixes(re.sub(r"\x1b\[[\d;]*m", "", f"{text}\n"))
        with temporary.folder() as empty:
            listed = _apply(text, empty, "--numstat", "-z")
        if listed.returncode or not listed.stdout:
            why = listed.stderr.strip().removeprefix("error: ").partition(" (allow")[0]
            raise UsageError(f"--patch: {given} is no diff that git can read: {why}.")
        names = [entry.split("\t", 2)[-1] for entry in listed.stdout.split("\0")]
        patch = cls(text, tuple(filter(None, dict.fromkeys([*names, *_MOVED.findall(text)]))))
        if not patch.needed:
            raise UsageError(f"--patch: {given} changes only tests and docs, which no wheel has.")
        return patch

    @cached_property
    def needed(self) -> list[str]:
        """Its files without the tests, the docs and CI's."""
        inside = (name for name in self.files if ".." not in name.split("/"))
        idle = {name for name in inside if not paths.is_python(name) and not paths.is_native(name)}
        idle |= {name for name in self.files if name.startswith(".ci/") and ".." not in name}
        return [name for name in self.files if name not in idle]

    def refused(self, build: Build, why: str) -> Build:
        """The patched build, which is an error so that the run cannot be green."""
        return replace(self._labelled(build), unavailable=why, unreachable=True)

    def objection(self) -> str | None:
        """Why no build can take it."""
        outside = [n for n in self.needed if ".." in n.split("/") or not _is_in_wheel(n)]
        if native := [n for n in self.needed if n not in outside and paths.is_native(n)]:
            return f"the patch changes native code, which needs a build: {_listed(native)}"
        return f"the patch leaves torch's packages: {_listed(outside)}" if outside else None

    def over(self, build: Build, site: Path, cache: Path) -> Build:
        """`site` has the build's files. Raises RefusedError."""
        with temporary.folder() as folder:
            for name in (name for name in self.needed if (site / name).is_file()):
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(site / name, folder / name)
            # With less than all its context, a hunk could land in a similar function.
            how = [f"--include={_literal(name)}" for name in self.needed]
            if (done := _apply(self.text, folder, *how)).returncode:
                is_in = not _apply(self.text, folder, *how, "--reverse", "--check").returncode
                raise RefusedError("it has the patch already" if is_in else _why(done.stderr))
            made = {name: folder / name for name in self.needed}
            if links := [name for name, path in made.items() if path.is_symlink()]:
                raise RefusedError(f"the patch makes a link: {_listed(links)}")
            files = {n: path.read_bytes() if path.exists() else None for n, path in made.items()}
        patched = self._labelled(build)
        return with_files(cache, patched, patched.label, files)

    def _labelled(self, build: Build) -> Build:
        return replace(build.with_patch(f"patch.p{digest_of(self.text)[:6]}"), is_patched=True)


def _with_prefixes(text: str) -> str:
    """The diff with a/ and b/ before its paths, as git writes it by default."""
    text = _PADDED.sub(r"\1", text)
    bare = set(_NO_PREFIX.findall(text))
    text = _FILE_LINE.sub(lambda m: _prefixed(m) + m[2] if m[2] in bare else m[0], text)
    text = _NO_PREFIX.sub(r"diff --git a/\1 b/\1", text)
    return _HEADER.sub(_prefixed, text)


def _prefixed(header: re.Match[str]) -> str:
    return "--- a/" if header[1] == "---" else "+++ b/"


def _is_in_wheel(name: str) -> bool:
    """Whether it is in torch's packages, or is compiled into them."""
    return name.partition("/")[0] in (*paths.PACKAGES, "aten", "c10", "caffe2", "third_party")


def _of_commit(revision: str, repositories: Repositories) -> str:
    try:
        repository = repositories.torch()
    except InfraError as error:
        raise UsageError(f"--patch: there is no file {revision}, and no commit: {error}.") from None
    if not (sha := repository.find(revision)):
        raise UsageError(f"--patch: {revision} is no file, and no commit of {repository.name}.")
    changes = repository.changes(repository.commit(sha).parent, sha)
    blobs = repository.blobs(b for c in changes if c.python for b in (c.old, c.new) if b)
    # Of any other file only the name matters.
    diffs = (
        FileDiff(c.path, blobs.get(c.old or ""), blobs.get(c.new or ""))
        if c.python
        else FileDiff(c.path, b"old\n", b"new\n")
        for c in changes
    )
    return "".join(
        diff.text(diff.hunks) for diff in diffs if (diff.old or b"") != (diff.new or b"")
    )


def _apply(text: str, folder: Path, *words: str) -> subprocess.CompletedProcess[str]:
    """`git apply` on plain files, whatever repository the folder may lie in."""
    args = ["-c", "core.autocrlf=false", "apply", "--whitespace=nowarn", *words]
    variables = {"GIT_CEILING_DIRECTORIES": str(folder.parent), "LC_ALL": "C"}
    with started(args, variables, folder) as git:
        out, err = (data.decode(errors="replace") for data in git.communicate(text.encode()))
        return subprocess.CompletedProcess(args, git.returncode, out, err)


def _why(complaint: str) -> str:
    hunks = [f"{name} at line {line}" for name, line in _FAILED.findall(complaint)]
    if hunks:
        return f"a hunk does not apply: {_listed(hunks)}"
    return f"the patch does not apply: {_listed(re.findall('error: (.*)', complaint))}"


def _literal(name: str) -> str:
    return re.sub(r"[*?[\\]", r"\\\g<0>", name)


def _listed(names: list[str]) -> str:
    more = len(names) - MOST_NAMED
    return ", ".join(names[:MOST_NAMED]) + (f" and {more} more" if more > 0 else "")
