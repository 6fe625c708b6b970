"""Does a commit explain the far end? Undo it there, and see."""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile
from typing import Literal, NamedTuple

from torchbisect.git.commits import Commit, FileChange, uncancelled
from torchbisect.git.patches import FileDiff, Patch, Rewrite, backwards, patched, rewrites
from torchbisect.investigate import messages
from torchbisect.investigate.change import Change
from torchbisect.investigate.explain.case import History, PythonStep, Undone
from torchbisect.investigate.explain.case_lab import CaseLab
from torchbisect.investigate.lab import Trial
from torchbisect.model.builds import Build
from torchbisect.search.delta import smallest

# Later commits that are tested for having mended it: by overlay, and by a build of each
MOST_OVERLAYS, MOST_BUILDS = 12, 3
PROVING_RUNS = 3  # of the undo, in case a failure that looked steady is not


class Anchor(NamedTuple):
    """A build from `after` on, and the commit that it was made from."""

    build: Build
    sha: str


class Onward:
    """The history from the newer side up to the far end. It runs nothing."""

    def __init__(
        self, change: Change, history: History, commit_of: Callable[[Build], str | None]
    ) -> None:
        self.repository, self.route = history
        self._change, self._commit_of = change, commit_of

    @cached_property
    def builds(self) -> list[Build]:
        """`after` and the later builds that can be placed, at least as far as the last is."""
        later = [b for b in self._change.later if (b.wheel or b.revision) and not b.unavailable]
        while later and not self._commit_of(later[-1]):
            later.pop()
        return [self._change.after.build, *later]

    @cached_property
    def end(self) -> Anchor:
        return self.anchor(len(self.builds) - 1)

    def anchor(self, index: int) -> Anchor:
        """That build, or the nearest before it whose commit is known."""
        for build in self.builds[index:0:-1]:
            if sha := self._commit_of(build):
                return Anchor(build, sha)
        return Anchor(self.builds[0], self.route.end)

    def count_without(self, sha: str) -> int:
        """How many of the builds come before this commit."""

        def has(index: int) -> bool:
            return self.repository.descends(self.anchor(index).sha, sha)

        return bisect_left(range(len(self.builds)), True, key=has)

    def first_with(self, sha: str) -> Anchor:
        """The oldest of the builds that has this commit, else the far end."""
        return self.anchor(min(self.count_without(sha), len(self.builds) - 1))

    def after(self, commit: Commit) -> Sequence[Commit]:
        """The commits from this one to the far end."""
        repository, route = self.repository, self.route
        if not commit.dropped and repository.descends(self.end.sha, commit.sha):
            return repository.route(commit.sha, self.end.sha).commits
        shas = [each.sha for each in route.commits]
        rest = route.commits[shas.index(commit.sha) + 1 :] if commit.sha in shas else ()
        if commit.dropped:
            return rest
        # A release branch's commit reaches later releases as its twin on main.
        ahead = repository.route(commit.sha, self.end.sha).commits
        left = replace(commit, dropped=True)
        twin = next((c for c in ahead if not c.dropped and c.undoes(left)), None)
        return self.after(twin) if twin else rest

    def revert(self, step: Commit) -> Commit | None:
        return next((later for later in self.after(step) if later.undoes(step)), None)

    def reland(self, step: Commit) -> Commit | None:
        """The last commit that landed the step again, after a revert."""
        revert, pr = self.revert(step), step.record(None).pr
        if revert is None:
            return None
        later = reversed(self.after(revert))
        return next(
            (c for c in later if c.undoes(revert) or (pr and c.record(None).pr == pr)), None
        )

    def as_landed(self, steps: Sequence[Commit]) -> list[Commit]:
        """The steps as the far end has them: none that was reverted exactly, and each reland."""
        steps = uncancelled(steps)
        kept = (s for s in steps if not ((revert := self.revert(s)) and revert.cancels(s)))
        return [*kept, *filter(None, map(self.reland, steps))] or steps


@dataclass(frozen=True)
class Undo:
    """What undoing showed.

    mends     undoing it alone gives the old result
    holds     it cannot be undone alone, but nothing later took it back
    persists  the change shows without it
    gone      it was taken back, or mended, before the far end
    untried   there is no evidence
    """

    result: Literal["mends", "holds", "persists", "gone", "untried"]
    at: Anchor
    undone: tuple[Undone, ...]
    step: PythonStep | None = None  # the undo that gave the old result, if any did


@dataclass(frozen=True)
class Undoer:
    lab: CaseLab
    onward: Onward
    # What stands for a commit's sources with a patch, given the anchor nearest to it
    make: Callable[[Anchor, str, Patch | None], Trial]
    by_overlay: bool  # so only Python can be undone, and it is cheap to try on several wheels

    def alone(self, commit: Commit) -> Undo:
        """Undo the commit on the far end, or else on the nearest failing wheel where that works."""
        own = [change for change in commit.changes if self._carries(change)]
        later = list(rewrites(self.onward.repository, own, self.onward.after(commit)))
        along = tuple(self._with(commit, rewrite.commit) for rewrite in later)

        def gone(until: str) -> Undo:
            kept = takewhile(lambda rewrite: rewrite.sha != until, along)
            return Undo("gone", self.onward.end, (Undone(commit, tuple(kept), until),))

        # Lines that are no longer there may only have moved, so only a revert needs no test.
        if (
            later
            and later[-1].takes_back
            and (later[-1].commit.reverts or later[-1].commit.cancels(commit))
        ):
            return gone(later[-1].commit.sha)
        until, vouched = self._first_without([rewrite.commit for rewrite in later])
        if until:
            return gone(until)
        undo = self.together([Undone(commit, along)], runs=PROVING_RUNS)
        if undo.result == "persists" or (undo.result == "mends" and not later):
            return undo
        if undo.result == "untried":  # so any later commit may have mended it
            until, vouched = self._first_without(
                [c for c in self.onward.after(commit) if c.files][:-1]
            )
            if until:
                return gone(until)
        if self.by_overlay and (nearer := self._nearer(commit, later)):
            return nearer
        # With only its rewrites undone, the far end is a failing build on which the undo applies.
        if self.by_overlay and undo.step and self._persists_without(along):
            return undo
        return replace(undo, result="holds" if undo.step or vouched else "untried")

    def together(self, undone: Sequence[Undone], at: Anchor | None = None, runs: int = 1) -> Undo:
        """Undo all of these at once. Where their lines have changed since, the old ones win."""
        at = at or self.onward.end
        commits = [commit for each in undone for commit in (each.commit, *each.rewrites)]
        changes = [change for change in backwards(commits) if self._carries(change)]
        patch = patched(self.onward.repository, at.sha, changes)
        # One commit's undo must not overwrite lines that nothing is known to have changed.
        if any(len(commits) == 1 or not change.plain for change in patch.clashes):
            return Undo("untried", at, tuple(undone))
        what = messages.some_commits(commits[0].sha, len(undone))
        trial = self.make(at, at.sha, patch)
        build = replace(self.lab.build(trial), label=messages.without(at.build, what))
        seen = self.lab.behaves_like(Trial(build, as_is=True), cold=True)
        if seen == "before" and runs > 1:
            seen = self.lab.behaves_like(Trial(build, as_is=True), cold=True, runs=runs)
        if seen != "before":
            return Undo("persists" if seen else "untried", at, tuple(undone))
        diffs = tuple(FileDiff(diff.path, diff.new, diff.old) for diff in patch.diffs)
        return Undo("mends", at, tuple(undone), PythonStep(build, diffs, what))

    def fewest(self, undone: Sequence[Undone], at: Anchor) -> tuple[Undone, ...]:
        """The fewest of these that must be undone for the old result. All of them give it."""

        def ask(subsets: list[tuple[Undone, ...]]) -> list[bool | None]:
            results = (self.together(subset, at).result for subset in subsets)
            return [None if result == "untried" else result == "mends" for result in results]

        return smallest(undone, ask).items

    def _carries(self, change: FileChange) -> bool:
        return change.python or not self.by_overlay

    def _with(self, commit: Commit, rewrite: Commit) -> Commit:
        """As much of a rewrite as can be undone along with the commit."""
        if not self.by_overlay or not rewrite.binary:
            return rewrite
        paths = {change.path for change in commit.changes if change.python}
        return replace(rewrite, changes=tuple(c for c in rewrite.changes if c.path in paths))

    def _first_without(self, commits: Sequence[Commit]) -> tuple[str | None, bool]:
        """The first of these, or of a sample, that gives the old result. Else whether none does."""
        most = MOST_OVERLAYS if self.by_overlay else MOST_BUILDS
        vouched = True
        for commit in commits[:: math.ceil(len(commits) / most) or 1]:
            seen = self.lab.behaves_like(
                self.make(self.onward.first_with(commit.sha), commit.sha, None)
            )
            if seen == "before":
                return commit.sha, False
            vouched = vouched and seen == "after"
        return None, vouched

    def _persists_without(self, commits: Sequence[Commit]) -> bool:
        return self.together([Undone(commit) for commit in commits]).result == "persists"

    def _nearer(self, commit: Commit, later: Sequence[Rewrite]) -> Undo | None:
        """The undo on the last wheel before its lines changed, or else on `after`."""
        usable = (
            self.onward.count_without(later[0].commit.sha) if later else len(self.onward.builds) - 1
        )
        if not usable:
            return None
        for at in dict.fromkeys(map(self.onward.anchor, (usable - 1, 0))):
            seen = self.lab.behaves_like(Trial(at.build, as_is=True))
            if seen == "before":
                return Undo("gone", self.onward.end, (Undone(commit, until=at.sha),))
            undo = seen and self.together([Undone(commit)], at, PROVING_RUNS)
            if undo and undo.result != "untried":
                return undo
        return None
