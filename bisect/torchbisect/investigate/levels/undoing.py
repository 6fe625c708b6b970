"""Builds without the commits that a search has set aside."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from torchbisect.builds.overlays import with_files
from torchbisect.git.commits import Commit
from torchbisect.git.patches import backwards, patched
from torchbisect.git.repository import Repository
from torchbisect.investigate.bracket import Undone
from torchbisect.model.builds import Build


def present(repository: Repository, undone: Iterable[Undone], sha: str) -> list[Commit]:
    """The commits that must be undone in the sources of `sha`, oldest first."""
    return [
        commit
        for each in undone
        if not (each.until and repository.descends(sha, each.until))
        for commit in (each.commit, *each.rewrites)
        if _has(repository, sha, commit)
    ]


def python_undone(
    cache: Path, repository: Repository, build: Build, sha: str, commits: Sequence[Commit]
) -> Build:
    """The build, whose Python is that of `sha`, without the Python of these commits."""
    changes = [change for change in backwards(commits) if change.python]
    files = patched(repository, sha, changes).files
    return with_files(cache, build, build.label, files) if files else build


def _has(repository: Repository, sha: str, commit: Commit) -> bool:
    if repository.descends(sha, commit.sha):
        return not commit.dropped
    if commit.dropped:
        return True
    # A release branch's commit has its twin on main, and so in later releases.
    return repository.place(commit.sha) != commit.sha and not repository.descends(commit.sha, sha)
