"""From what the experiments showed to a culprit, to candidates, or to a search that goes on."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from torchbisect.git.commits import Commit
from torchbisect.git.repository import Repository
from torchbisect.investigate.bracket import Bracket, Undone, Unexplained
from torchbisect.investigate.levels.history import with_range
from torchbisect.investigate.levels.proof import Undo, Undoer
from torchbisect.model.errors import InfraError
from torchbisect.model.records import Proof, Stop

MOST_UNDONE = 16  # after which no more leads are set aside


def name(
    bracket: Bracket, repository: Repository, commit: Commit, proof: Proof, undo: Undo
) -> Bracket:
    """The bracket of a commit that the experiments have proven."""
    bracket = replace(_tightened(bracket, repository, [commit]), level="commit")
    bracket = bracket.noting(*episodes(bracket.undone))
    if commit.dropped:
        before, after = (end.name for end in bracket.ends.values())
        why = (
            f"{before} differs from {after} by {commit.sha[:12]} ({commit.subject}), which only the"
            f" branch of {before} has; no commit of main between them is to blame"
        )
        return bracket.stopped(Stop("answered", why))
    why = f"undoing it alone on {undo.at.build.name} restores the old result"
    if rewrites := " and ".join(later.sha[:12] for later in undo.undone[0].rewrites):
        why = f"{why}, once the changes of {rewrites} to its lines are undone too"
    if proof == "build":
        why = f"it is proven against its parent, and {undo.at.build.name} still has its change"
    files = commit.files or [change.path for change in commit.changes]
    culprit = replace(commit.record(repository.web, files), proof=proof)
    named = replace(bracket, culprit=culprit, candidates=(), witness=undo.step and undo.step.base)
    return named.stopped(Stop("answered", why)).noting(*_fate(repository, commit))


def leave_open(bracket: Bracket, repository: Repository, steps: Sequence[Commit]) -> Bracket:
    """The bracket with these candidates, and those set aside that may still be a second cause."""
    gone = {each.commit.sha for each in bracket.undone if each.until}
    steps = [step for step in steps if step.sha not in gone] or steps
    standing = [each.commit for each in bracket.undone if not each.until]
    return _with_candidates(bracket, repository, [*standing, *steps]).noting(
        *episodes(bracket.undone)
    )


def set_aside(bracket: Bracket, undoer: Undoer, undo: Undo) -> Bracket | None:
    """The bracket once an undo mended nothing: to be searched again, or with several causes.

    None if there is no point in another search.
    """
    known = {each.commit.sha for each in bracket.undone}
    new = [each for each in undo.undone if each.commit.sha not in known]
    if not new or len(known) >= MOST_UNDONE:
        return None
    bracket = replace(bracket, undone=(*bracket.undone, *new))
    standing = [each for each in bracket.undone if not each.until]
    if len(standing) > 1 and undoer.together(standing, undo.at).result == "mends":
        needed = undoer.fewest(standing, undo.at)
        return _several(bracket, undoer, undo, needed) if len(needed) > 1 else None
    return replace(bracket, unexplained=Unexplained(undo.at.build))


def _several(bracket: Bracket, undoer: Undoer, undo: Undo, needed: Sequence[Undone]) -> Bracket:
    commits = [commit for each in needed for commit in (each.commit, *each.rewrites)]
    why = (
        f"there is more than one cause: {undo.at.build.name} gives the old result only once"
        f" {' and '.join(commit.sha[:12] for commit in commits)} are undone together"
    )
    found = _with_candidates(bracket, undoer.history.repository, commits)
    others = [each for each in bracket.undone if each not in needed]
    return found.noting(*episodes(others)).stopped(Stop("answered", why))


def _with_candidates(bracket: Bracket, repository: Repository, steps: Sequence[Commit]) -> Bracket:
    steps = list({step.sha: step for step in steps}.values())
    bracket = replace(_tightened(bracket, repository, steps), level="commit")
    listed = {commit.commit for commit in bracket.commits}
    # Reports look a candidate's subject up among the range's commits.
    outside = (step.record(repository.web) for step in steps if step.sha not in listed)
    return replace(
        bracket,
        commits=(*bracket.commits, *(outside if bracket.undone else ())),
        candidates=tuple(step.sha for step in steps),
    )


def _tightened(bracket: Bracket, repository: Repository, steps: Sequence[Commit]) -> Bracket:
    """The bracket with the steps' range, unless only some of them lie in its own."""
    order = {commit.commit: at for at, commit in enumerate(bracket.commits)}
    if len({step.sha in order for step in steps}) != 1 or any(step.dropped for step in steps):
        return bracket
    first, *_, last = sorted([*steps, *steps], key=lambda step: order.get(step.sha, 0))
    return with_range(bracket, repository, first.parent, last.sha)


def episodes(undone: Sequence[Undone]) -> Iterator[str]:
    """Notes on the earlier episodes."""
    for each in (each for each in undone if each.alone):
        what = f"{each.commit.sha[:12]} ({each.commit.subject})"
        if each.until:
            yield f"the same change showed earlier, from {what} until {each.until[:12]}"
        else:
            yield f"the search also led to {what}, but undoing that alone mends nothing"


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
