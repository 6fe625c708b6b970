"""What someone has edited by hand in an installed torch, apart from `--break`'s breakpoints."""

import ast
import base64
import csv
import filecmp
import hashlib
import os
import re
import shutil
import stat
from pathlib import Path

from torchbisect.git.paths import PACKAGES
from torchbisect.model.errors import InfraError
from torchbisect.plumbing.imports import parse_python
from torchbisect_workers import temporary
from torchbisect_workers.files import walk
from torchbisect_workers.git import started
from torchbisect_workers.types import digest_of

_RECORD = "torch-*.dist-info/RECORD"


def mark_of_edits(site: Path) -> str | None:
    """What tells this torch from the one that was installed. None if its Python is the same."""
    listed = [(record, row) for record in site.glob(_RECORD) for row in _rows(record)]
    sources = [(record, row) for record, row in listed if row[0].endswith(".py")]
    edits = [(row[0], now) for record, row in sources if (now := _edit(record, row)) is not None]
    return f"edited.e{digest_of(sorted(edits))[:6]}" if edits else None


def diff_of_edits(original: Path | None, copy: Path, copied_ns: int = 0) -> bytes:
    """Every edit of torch's packages from one site-packages to its copy, for `git apply`.

    If the original is unknown, or another torch was installed since, each edited file is whole.
    A tool may restore a file's mtime, so one whose ctime is not before `copied_ns` is read.
    """
    new = _files(copy)
    if original and _records(original) == _records(copy):
        old = _files(original)
        names = {name for name in {*old, *new} if old.get(name) != new.get(name)}
        names |= {n for n in new.keys() - names if _is_rewritten(original / n, copy / n, copied_ns)}
        sides = {"a": (original, names & old.keys()), "b": (copy, names & new.keys())}
    else:
        listed = ((record, row) for record in copy.glob(_RECORD) for row in _rows(record))
        intact = {row[0] for record, row in listed if _edit(record, row, copied_ns) is None}
        names = new.keys() - intact
        sides = {"a": (copy, set()), "b": (copy, names)}
    if not names:
        return b""
    with temporary.folder(copy) as folder:
        for side, (site, own) in sides.items():
            (folder / side).mkdir()
            for name in own:
                _copy(site / name, folder / side / name)
        return _git_diff(folder)


def _is_rewritten(old: Path, new: Path, copied_ns: int) -> bool:
    if new.lstat().st_ctime_ns < copied_ns:
        return False
    if new.is_symlink():
        return old.readlink() != new.readlink()
    filecmp.clear_cache()  # which goes by size and mtime
    return not filecmp.cmp(old, new, shallow=False)


def _records(site: Path) -> list[bytes]:
    return [record.read_bytes() for record in sorted(site.glob(_RECORD))]


def _files(site: Path) -> dict[str, tuple[int, int, int]]:
    """The size, time and mode of each file and link in torch's packages, apart from bytecode."""
    return {
        os.path.relpath(path, site): (status.st_size, status.st_mtime_ns, status.st_mode)
        for package in PACKAGES
        for path, status in walk(site / package)
        if stat.S_IFMT(status.st_mode) in (stat.S_IFREG, stat.S_IFLNK)
        and not ("/__pycache__/" in path and path.endswith(".pyc"))
    }


def _copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(source, target, follow_symlinks=False)
    if target.suffix == ".py" and not target.is_symlink():
        target.write_bytes(without_breakpoints(target.read_bytes()))


def _git_diff(folder: Path) -> bytes:
    """From its `a` to its `b`, whatever the user's own settings of git."""
    flags = ["--no-index", "--binary", "--no-prefix", "--no-renames", "--no-ext-diff", "--no-color"]
    variables = {
        "GIT_CEILING_DIRECTORIES": str(folder.parent),
        "GIT_CONFIG_NOSYSTEM": "1",
        # git knows the first of these only from 2.32.
        **dict.fromkeys(("GIT_CONFIG_GLOBAL", "HOME", "XDG_CONFIG_HOME"), os.devnull),
    }
    with started(["diff", *flags, "a", "b"], variables, folder) as git:
        diff, complaint = git.communicate()
    if git.returncode not in (0, 1) or (git.returncode and not diff):
        raise InfraError(f"git diff failed: {complaint.decode(errors='replace').strip()}")
    return diff


def _rows(record: Path) -> list[list[str]]:
    """The path, hash and size of each file that was installed."""
    with record.open(encoding="utf-8", errors="replace", newline="") as file:
        rows = [row for row in csv.reader(file) if len(row) == 3 and row[1].startswith("sha256=")]
    return [row for row in rows if not row[0].startswith("..")]


def _edit(record: Path, row: list[str], copied_ns: int | None = None) -> str | None:
    """The file's hash now, or "" if it is gone. None if it is as it was installed."""
    name, listed, size = row
    path = record.parents[1] / name
    try:
        status = path.stat()
        is_old = status.st_mtime_ns < record.stat().st_mtime_ns
        is_touched = copied_ns is not None and status.st_ctime_ns >= copied_ns
        if str(status.st_size) == size and is_old and not is_touched:
            return None
        found = base64.urlsafe_b64encode(hashlib.sha256(path.read_bytes()).digest()).decode()
    except OSError:
        return ""
    return None if found.rstrip("=") == listed.removeprefix("sha256=") else found


# The breakpoints of `bisect shell --break`

_BREAKPOINT = b"breakpoint()  # bisect shell --break\n"


def with_breakpoint(source: bytes, line: int) -> bytes:
    """Before the innermost statement that holds the line; in a definition, before its body."""
    lines = source.splitlines(keepends=True)

    def starts_its_line(node: ast.stmt) -> bool:
        text = lines[node.lineno - 1]
        return not text[: node.col_offset].strip() and not text.lstrip().startswith(b"elif")

    statements = [n for n in ast.walk(parse_python(source)) if isinstance(n, ast.stmt)]
    usable = [node for node in statements if starts_its_line(node) and not hasattr(node, "name")]
    holding = [node for node in usable if node.lineno <= line <= (node.end_lineno or 0)]
    later = [node for node in usable if node.lineno > line]
    node = max(holding, key=lambda n: n.lineno, default=None)
    node = node or min(later, key=lambda n: n.lineno, default=None)
    if node:
        lines.insert(node.lineno - 1, lines[node.lineno - 1][: node.col_offset] + _BREAKPOINT)
    return b"".join(lines)


def without_breakpoints(source: bytes) -> bytes:
    return re.sub(rb"(?m)^[ \t]*" + re.escape(_BREAKPOINT), b"", source)
