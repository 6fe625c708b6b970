"""Writes commit ranges, culprits and candidates into a finding."""

from collections.abc import Callable, Sequence

from torchbisect.git.commits import Commit, Route, compare_url, uncancelled
from torchbisect.git.repository import Repository
from torchbisect.investigate.levels.commit_builds import Make, Span
from torchbisect.investigate.levels.narrowing import Narrowing, name
from torchbisect.model.words import count


def set_range(inquiry: Narrowing, repository: Repository, old: str, new: str) -> None:
    commits = [commit for commit in repository.route(old, new).commits if not commit.dropped]
    inquiry.update(
        commit_range=(old, new),
        compare_url=compare_url(repository.web, old, new),
        commits=tuple(commit.record(repository.web) for commit in commits),
    )


def set_range_on_main(inquiry: Narrowing, repository: Repository, route: Route) -> None:
    """Two branches are compared where they left main, and two ends of one branch on it."""
    old, new = repository.place(route.start), repository.place(route.end)
    if not old or not new or old == new or not repository.descends(new, old):
        dropped = [commit for commit in route.commits if commit.dropped]
        set_range(inquiry, repository, dropped[-1].parent if dropped else route.start, route.end)
        return
    set_range(inquiry, repository, old, new)
    for end, sha, place in zip(
        inquiry.ends.values(), (route.start, route.end), (old, new), strict=True
    ):
        if own := len(repository.route(place, sha).commits):
            inquiry.note(
                f"{name(end)} has {count(own, 'commit')} of its own since it left main at"
                f" {place[:12]}, so it may behave unlike that commit"
            )


def lasting(
    inquiry: Narrowing, route: Route, last: int, search: Callable[[int], Span], make: Make
) -> Span:
    """A change that was taken back cannot be why the ends differ, so search again after that."""
    span = search(0)
    while not span.trouble and (revert := route.undone_at(span.high)) and revert < last:
        if inquiry.side(make(revert)) != "before":
            break
        first, second = (route.step(position).sha[:12] for position in (span.high, revert))
        inquiry.note(f"the same change showed earlier, from {first} until {second}")
        span = search(revert)
    return span


def conclude(
    inquiry: Narrowing, repository: Repository, steps: Sequence[Commit], *, proven: bool
) -> Commit | None:
    """One proven step is the culprit, and is returned. Otherwise they are all candidates."""
    steps = uncancelled(steps)
    inquiry.update(level="commit", culprit=None, candidates=())
    _tighten(inquiry, repository, steps)
    if len(steps) > 1 or not proven:
        inquiry.update(candidates=tuple(commit.sha for commit in steps))
        return None
    commit = steps[0]
    if not commit.dropped:
        files = commit.files or [change.path for change in commit.changes]
        inquiry.update(culprit=commit.record(repository.web, files))
        _tell_its_fate(inquiry, repository, commit)
    return commit


def reason_for(inquiry: Narrowing, commit: Commit) -> str:
    if not commit.dropped:
        return "the commit is proven against its parent"
    before, after = (name(end) for end in inquiry.ends.values())
    return (
        f"{before} differs from {after} by {commit.sha[:12]} ({commit.subject}), which only the"
        f" branch of {before} has; no commit of main between them is to blame"
    )


def _tighten(inquiry: Narrowing, repository: Repository, steps: Sequence[Commit]) -> None:
    """Steps that lie partly on main and partly on a release branch make no single range."""
    listed = {commit.commit for commit in inquiry.finding.commits}
    inside = {commit.sha in listed for commit in steps}
    if len(inside) == 1 and not any(commit.dropped for commit in steps):
        set_range(inquiry, repository, steps[0].parent, steps[-1].sha)


def _tell_its_fate(inquiry: Narrowing, repository: Repository, commit: Commit) -> None:
    if commit.reverts:
        inquiry.note(f"{commit.sha[:12]} is a revert of {commit.reverts[:12]}")
    if commit.picked_from:
        inquiry.note(f"{commit.sha[:12]} is a cherry-pick of {commit.picked_from[:12]}")
    pr = commit.record(None).pr
    for later in repository.mentions(commit.sha, *([f"(#{pr})"] if pr else [])):
        if later.reverts and commit.sha.startswith(later.reverts):
            inquiry.note(f"{commit.sha[:12]} was reverted on main by {later.sha[:12]}")
        elif pr and later.record(None).pr == pr:
            inquiry.note(f"PR {pr} landed on main again as {later.sha[:12]}")
