"""From the steps that a search has left to a culprit or candidates."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from torchbisect.git.commits import Commit, uncancelled
from torchbisect.git.repository import Repository
from torchbisect.investigate.bracket import Bracket
from torchbisect.investigate.levels.history import with_range
from torchbisect.model.errors import InfraError
from torchbisect.model.records import Stop


def conclude(
    bracket: Bracket, repository: Repository, steps: Sequence[Commit], *, proven: bool
) -> Bracket:
    """The bracket of these steps: stopped if one proven step is left, else with candidates."""
    steps = uncancelled(steps)
    bracket = replace(_tightened(bracket, repository, steps), level="commit")
    if len(steps) > 1 or not proven:
        return replace(bracket, candidates=tuple(commit.sha for commit in steps))
    (commit,) = steps
    if commit.dropped:
        before, after = (end.name for end in bracket.ends.values())
        why = (
            f"{before} differs from {after} by {commit.sha[:12]} ({commit.subject}), which only the"
            f" branch of {before} has; no commit of main between them is to blame"
        )
        return bracket.stopped(Stop("answered", why))
    files = commit.files or [change.path for change in commit.changes]
    return replace(
        bracket,
        culprit=commit.record(repository.web, files),
        stop=Stop("answered", "the commit is proven against its parent"),
    ).noting(*_fate(repository, commit))


def _tightened(bracket: Bracket, repository: Repository, steps: Sequence[Commit]) -> Bracket:
    """The bracket with the steps' range, unless they lie partly on main and partly off it."""
    listed = {commit.commit for commit in bracket.commits}
    inside = {commit.sha in listed for commit in steps}
    if len(inside) == 1 and not any(commit.dropped for commit in steps):
        return with_range(bracket, repository, steps[0].parent, steps[-1].sha)
    return bracket


def _fate(repository: Repository, commit: Commit) -> Iterator[str]:
    """Notes on where the commit came from, and what became of it."""
    if commit.reverts:
        yield f"{commit.sha[:12]} is a revert of {commit.reverts[:12]}"
    if commit.picked_from:
        yield f"{commit.sha[:12]} is a cherry-pick of {commit.picked_from[:12]}"
    pr = commit.record(None).pr
    try:
        mentions = list(repository.mentions(commit.sha, *([f"(#{pr})"] if pr else [])))
    except InfraError as error:  # the proof stands without them
        yield f"later commits could not be searched for a revert: {error}"
        return
    for later in mentions:
        if later.reverts and commit.sha.startswith(later.reverts):
            yield f"{commit.sha[:12]} was reverted on main by {later.sha[:12]}"
        elif pr and later.record(None).pr == pr:
            yield f"PR {pr} landed on main again as {later.sha[:12]}"
