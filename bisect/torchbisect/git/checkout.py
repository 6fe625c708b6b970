"""What git knows about a folder."""

import os
import re
from pathlib import Path

from torchbisect_workers import git


def top(folder: Path) -> str | None:
    return git.ask(folder, "rev-parse", "--show-toplevel")


def holding(*folders: Path) -> Path | None:
    """The top of the checkout that holds the first folder, or else a later one."""
    above = (up for folder in map(Path.resolve, folders) for up in (folder, *folder.parents))
    return next((up for up in above if os.path.exists(up / ".git")), None)


def tracked(folder: Path) -> list[str]:
    listing = git.ask(folder, "ls-files", "-z", "--recurse-submodules") or ""
    return list(filter(None, listing.split("\0")))


def commit(folder: Path) -> str | None:
    return git.ask(folder, "rev-parse", "--verify", "--quiet", "HEAD")


def listed(folder: Path) -> tuple[list[str], list[str]]:
    """The tracked files, and the untracked ones that git does not ignore."""
    listing = git.ask(folder, "ls-files", "-z", "-t", "--cached", "--others", "--exclude-standard")
    entries = [(entry[0], entry[2:]) for entry in (listing or "").split("\0") if entry]
    cached = [name for tag, name in entries if tag != "?"]
    return cached, [name for tag, name in entries if tag == "?"]


def identity(path: Path) -> str:
    """The repository's name and the path in it, which clones and forks share."""
    root = top(path.parent)
    if root is None or not path.resolve().is_relative_to(root):
        return f"{path.parent.name}/{path.name}"
    origin = git.ask(path.parent, "config", "--get", "remote.origin.url") or root
    name = re.split(r"[/:]", re.sub(r"(\.git|/\.?)*$", "", origin.partition("?")[0]))[-1]
    return f"{name}/{path.resolve().relative_to(root).as_posix()}"
