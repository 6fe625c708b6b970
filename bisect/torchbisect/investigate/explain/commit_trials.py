"""The trials that stand for each position on a route of commits: overlays, and source builds."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import NamedTuple, Protocol

from torchbisect.builds.from_source import SourceBuilder
from torchbisect.git.commits import Commit
from torchbisect.git.patches import Patch, backwards, patched
from torchbisect.git.trees import Files as Sources
from torchbisect.investigate import messages
from torchbisect.investigate.change import End
from torchbisect.investigate.edits import Files, PythonAt, WithoutCommits
from torchbisect.investigate.explain.case import Case
from torchbisect.investigate.explain.case_lab import CaseLab, present
from torchbisect.investigate.explain.history import package_commit
from torchbisect.investigate.explain.results import Doubt
from torchbisect.investigate.explain.undo import Anchor, Onward, Undoer
from torchbisect.investigate.lab import Trial
from torchbisect.investigate.project_builds import ProjectBuilds
from torchbisect.investigate.windows import package_builder
from torchbisect.model.builds import Build
from torchbisect.model.records import Stop

# Beyond this many steps an overlay reaches so small a part that it is tried only on request.
FAR = 500


class Span(NamedTuple):
    """The change lies in the steps after position `low`, up to and including `high`."""

    low: int
    high: int
    trouble: Stop | None = None  # why a search could not make it shorter
    doubt: Doubt = Doubt(1.0)  # what the searches that led here have left open

    def anew(self, low: int, high: int) -> "Span":
        return Span(low, high, None, self.doubt)


class Builder(Protocol):
    """Turns a commit into a build. See `SourceBuilder`."""

    may_build: bool

    def allowed(self, builds: int, purpose: str) -> bool: ...

    def can_make(self, sha: str, files: Sources) -> bool: ...

    def at(self, sha: str, files: Sources) -> Build: ...


def commit_trials(case: Case, lab: CaseLab) -> "CommitTrials":
    if lab.searches_torch:
        return CommitTrials(case, lab)
    return PackageTrials(case, lab) if lab.options.package else RevisionTrials(case, lab)


class CommitTrials:
    """Of torch. Each trial is without those of the commits set aside that its position has."""

    def __init__(self, case: Case, lab: CaseLab) -> None:
        assert case.history
        self.case, self.lab, self.ends = case, lab, case.change.ends
        self.repository, self.route = case.history
        self.set_aside = case.set_aside
        self.last = len(self.route.steps)
        self.onward = Onward(case.change, case.history, self._commit_of)
        before, after = self.ends.values()
        self.one_wheel = bool(before.wheel) and before.wheel == after.wheel
        # The steps that change Python, a published wheel's binaries, and those of a source build
        self.python, self.binary, self.compiled = self._kinds_of_step()
        self.builder = self._builder()
        self.uncompiled: list[str] = []  # the commits whose build was tried, and failed
        self._undone = cache(self._undone_at)

    def _commit_of(self, build: Build) -> str | None:
        return self.lab.torch_commit(build)

    def _kinds_of_step(self) -> tuple[list[int], list[int], list[int]]:
        route, runs_scripts = self.route, bool(self.lab.options.source_command)
        python = [k for k in route.between(0, self.last) if route.step(k).python]
        binary = [] if self.one_wheel else route.binary(0, self.last)
        return python, binary, [k for k in binary if runs_scripts or route.step(k).native]

    def _builder(self) -> Builder:
        """It pins the newer side's triton, since a source build declares none."""
        lab, after = self.lab, self.ends["after"]
        packages = lab.packages(lab.first_outcome(lab.job, lab.build(Trial(after))))
        tritons = [f"{name}=={version}" for name, version in packages.items() if "triton" in name]
        like = replace(after, pins=tuple(dict.fromkeys([*after.pins, *tritons])))
        return SourceBuilder(lab.context.source_builds, self.repository, like, may_build=False)

    def _undone_at(self, position: int) -> list[Commit]:
        return present(self.repository, self.set_aside.commits, self.route.sources(position))

    def steps(self, positions: Iterable[int]) -> list[Commit]:
        return [self.route.step(position) for position in sorted(set(positions))]

    def position(self, commit: Commit) -> int:
        """The commit's position, or 0 if it is no step of the route."""
        return next((k for k, s in enumerate(self.route.steps, 1) if s.sha == commit.sha), 0)

    def locate(self, span: Span, inner: Iterable[int], make: Callable[[int], Trial]) -> Span:
        """The span, cut down by a search of the `inner` positions. Each is made only if probed."""
        positions = [span.low, *sorted({k for k in inner if span.low < k < span.high}), span.high]
        like = replace(self.ends["after"], kind="commit", wheel=None, overlay=None, commit=None)
        listed = {replace(like, label=self.route.sources(k)): k for k in positions}
        located = self.lab.locate(list(listed), "commit", lambda build: make(listed[build]))
        if isinstance(located, Stop):
            return span._replace(trouble=located)
        silent = map(self.route.sources, positions[located.before + 1 : located.after])
        confidence = min(span.doubt.confidence, located.confidence)
        doubt = Doubt(confidence, (*span.doubt.untested, *silent))
        return Span(positions[located.before], positions[located.after], None, doubt)

    # Overlays

    def over(self, end: End, position: int) -> Trial:
        """This position's Python over the binaries of one side."""
        sha = self.route.start if end == "before" else self.route.end
        python = [commit for commit in self._undone(position) if not commit.binary]
        return self._laid(self.ends[end], sha, position, python)

    def without_python_after(self, position: int) -> tuple[Trial, list[int]]:
        """`after` without the later steps that are only Python, and those that had to stay.

        Unlike an overlay of that position, it keeps the Python that goes with its binaries.
        """
        later = [k for k in self.python if k > position and k not in self.binary]
        aside = [commit for commit in self._undone(position) if not commit.binary]
        changes = [c for c in backwards([*aside, *self.steps(later)]) if c.python]
        patch = patched(self.repository, self.route.end, changes, force=False)
        stayed = [k for k in later if patch.clashes.intersection(backwards([self.route.step(k)]))]
        label = self.route.sources(position)
        return Trial(self.ends["after"], (Files(patch.files),), label, as_is=True), stayed

    def with_only(self, commits: Sequence[Commit]) -> Trial | None:
        """`before` with the Python of these commits added, if that applies."""
        aside = [each for each in self._undone(0) if not each.binary]
        own = [change for commit in commits for change in commit.changes if change.python]
        changes = [*(change for change in backwards(aside) if change.python), *own]
        patch, base = patched(self.repository, self.route.start, changes), self.ends["before"]
        if patch.clashes.intersection(own):
            return None
        what = messages.some_commits(commits[0].sha if commits else "", len(commits))
        return Trial(base, (Files(patch.files),), messages.with_(base, what), as_is=True)

    @cached_property
    def by_overlay(self) -> Undoer:
        def make(at: Anchor, sha: str, patch: Patch | None) -> Trial:
            edits = PythonAt(self.repository, at.sha, sha), Files(patch.files if patch else {})
            return Trial(at.build, edits, sha, as_is=True)

        return Undoer(self.lab, self.onward, make, by_overlay=True)

    def _laid(self, base: Build, base_sha: str, position: int, undone: list[Commit]) -> Trial:
        repository, sha = self.repository, self.route.sources(position)
        edits = PythonAt(repository, base_sha, sha), WithoutCommits(repository, sha, tuple(undone))
        return Trial(base, edits, sha, as_is=True)

    # Exact builds

    def published(self, position: int) -> End | None:
        """The side whose binaries are exactly this position's, if either's are."""
        if any(commit.binary for commit in self._undone(position)):
            return None
        if not self.binary:
            return "before" if position < self.last else "after"
        if position < self.binary[0]:
            return "before"
        return "after" if position >= self.binary[-1] else None

    def to_build(self, position: int) -> tuple[str, Sources]:
        """The sources that give this position's binaries."""
        latest = max((k for k in self.compiled if k <= position), default=0)
        changes = [c for c in backwards(self._undone(position)) if c.native or not c.python]
        sha = self.route.sources(latest)
        return sha, patched(self.repository, sha, changes).sources

    def exact(self, position: int) -> Trial:
        """What a build of this position would be: a published wheel's overlay, if one is exact."""
        end = self.published(position)
        return self.over(end, position) if end else self.own(position)

    def own(self, position: int) -> Trial:
        """This position on binaries that are built from source. Only native steps need new ones."""
        sha, files = self.to_build(position)
        built = self.builder.at(sha, files)
        if built.unavailable:
            if self.builder.may_build:
                self.uncompiled.append(sha)
            return Trial(replace(built, label=self.route.sources(position)), as_is=True)
        return self._laid(built, sha, position, self._undone(position))

    @cached_property
    def by_build(self) -> Undoer:
        def make(_: Anchor, sha: str, patch: Patch | None) -> Trial:
            return Trial(self.builder.at(sha, patch.sources if patch else {}), as_is=True)

        return Undoer(self.lab, self.onward, make, by_overlay=False)


class PackageTrials(CommitTrials):
    """Of another package, with torch held still. It is quick to build, so every step is built."""

    def _commit_of(self, build: Build) -> str | None:
        return package_commit(self.lab, build)

    def _kinds_of_step(self) -> tuple[list[int], list[int], list[int]]:
        every = self.route.between(0, self.last)
        return [], every, every

    def _builder(self) -> Builder:
        return package_builder(self.lab.context, self.lab.job.repro, self.ends["after"])

    def _laid(self, base: Build, base_sha: str, position: int, undone: list[Commit]) -> Trial:
        return Trial(base, as_is=True)

    def published(self, position: int) -> End | None:
        return None

    def to_build(self, position: int) -> tuple[str, Sources]:
        sha = self.route.sources(position)
        return sha, patched(self.repository, sha, backwards(self._undone(position))).sources


class RevisionTrials(PackageTrials):
    """Of the project itself, whose commits need no build at all."""

    def _commit_of(self, build: Build) -> str | None:
        return build.revision.commit if build.revision else None

    def _builder(self) -> Builder:
        return _Revisions(ProjectBuilds(self.lab.context, self.lab.job.repro), self.ends["after"])


@dataclass
class _Revisions:
    builds: ProjectBuilds
    like: Build
    may_build: bool = True

    def allowed(self, builds: int, purpose: str) -> bool:
        return True

    def can_make(self, sha: str, files: Sources) -> bool:
        return True

    def at(self, sha: str, files: Sources) -> Build:
        return self.builds.at(self.like, sha, files)
