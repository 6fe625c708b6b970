"""What git knows about a folder. Plain git is used here because GitPython is slow to import."""

import os
import re
import subprocess
from pathlib import Path

# A hook or `git bisect run` sets these for its own repository.
_OUTER = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_PREFIX")


def git(folder: Path, *args: str) -> str | None:
    """None outside a repository, or without git."""
    if not any((each / ".git").exists() for each in (folder, *folder.parents)):
        return None
    env = {name: value for name, value in os.environ.items() if name not in _OUTER}
    try:
        done = subprocess.run(
            ["git", *args], cwd=folder, env=env, stdin=subprocess.DEVNULL, capture_output=True
        )
    except OSError:
        return None
    return os.fsdecode(done.stdout).rstrip("\n") if done.returncode == 0 else None


def commit(folder: Path) -> str | None:
    return git(folder, "rev-parse", "--verify", "--quiet", "HEAD")


def listed(folder: Path, *options: str) -> list[str]:
    return [name for name in (git(folder, "ls-files", "-z", *options) or "").split("\0") if name]


def identity(path: Path) -> str:
    """The repository's name and the path in it, which clones and forks share."""
    top = git(path.parent, "rev-parse", "--show-toplevel")
    if top is None or not path.resolve().is_relative_to(top):
        return f"{path.parent.name}/{path.name}"
    origin = git(path.parent, "config", "--get", "remote.origin.url") or top
    name = re.split(r"[/:]", re.sub(r"(\.git|/\.?)*$", "", origin.partition("?")[0]))[-1]
    return f"{name}/{path.resolve().relative_to(top).as_posix()}"
