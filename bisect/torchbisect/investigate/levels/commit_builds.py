"""The builds that can stand for each position on a route: overlays, and source builds."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from torchbisect.builds.from_source import Files, SourceBuilder
from torchbisect.builds.overlays import with_files, with_python_of
from torchbisect.git.commits import Commit
from torchbisect.git.patches import Patch, backwards, patched
from torchbisect.investigate.bracket import History
from torchbisect.investigate.levels import spans, undoing
from torchbisect.investigate.levels.narrowing import Narrowing
from torchbisect.investigate.levels.proof import Anchor, Undoer
from torchbisect.investigate.levels.spans import Make, Span
from torchbisect.investigate.symptoms import Side
from torchbisect.model.builds import Build


class CommitBuilds:
    """Every build that it makes is without the commits that the search has set aside."""

    def __init__(self, narrowing: Narrowing, history: History) -> None:
        self.narrowing, self.ends = narrowing, narrowing.bracket.ends
        self.history, (self.repository, self.route) = history, history
        self._context = narrowing.trials.context
        self._cache = self._context.settings.cache
        self.last = len(self.route.steps)
        self.python = [k for k in self.route.between(0, self.last) if self.route.step(k).python]
        before, after = self.ends.values()
        self.one_wheel = bool(before.wheel) and before.wheel == after.wheel
        # The steps that can change a published wheel's binaries, and those of a source build
        self.binary = [] if self.one_wheel else self.route.binary(0, self.last)
        runs_scripts = bool(self._context.options.source_command)
        self.compiled = [k for k in self.binary if runs_scripts or self.route.step(k).native]
        shared = self._context.source_builds
        self.builder = SourceBuilder(shared, self.repository, self._like(), may_build=False)
        self.uncompiled: list[str] = []  # the commits whose build was tried, and failed
        self._made: dict[tuple[Build, int], Build] = {}
        self._present: dict[int, list[Commit]] = {}

    def _like(self) -> Build:
        """The newer end with its triton pinned, since a source build declares none."""
        trials, after = self.narrowing.trials, self.ends["after"]
        ran = trials.first_outcome(self.narrowing.bracket.symptom.job, self.narrowing.mended(after))
        packages = trials.packages(ran)
        tritons = [f"{name}=={version}" for name, version in packages.items() if "triton" in name]
        return replace(after, pins=tuple(dict.fromkeys([*after.pins, *tritons])))

    def steps(self, positions: Iterable[int]) -> list[Commit]:
        return [self.route.step(position) for position in sorted(set(positions))]

    def position(self, commit: Commit) -> int:
        """The commit's position, or 0 if it is no step of the route."""
        return next((k for k, s in enumerate(self.route.steps, 1) if s.sha == commit.sha), 0)

    def locate(self, span: Span, inner: Iterable[int], make: Make) -> Span:
        return spans.locate(self.narrowing, self.route, span, inner, make)

    # Overlays

    def over(self, side: Side, position: int) -> Build:
        """This position's Python over the binaries of one end."""
        sha = self.route.start if side == "before" else self.route.end
        python = [commit for commit in self._undone(position) if not commit.binary]
        return self._laid(self.ends[side], sha, position, python)

    def without_python_after(self, position: int) -> tuple[Build, list[int]]:
        """`after` without the later steps that are only Python, and those that had to stay.

        Unlike an overlay of that position, it keeps the Python that goes with its binaries.
        """
        later = [k for k in self.python if k > position and k not in self.binary]
        aside = [commit for commit in self._undone(position) if not commit.binary]
        changes = [c for c in backwards([*aside, *self.steps(later)]) if c.python]
        patch = patched(self.repository, self.route.end, changes, force=False)
        stayed = [k for k in later if patch.clashes.intersection(backwards([self.route.step(k)]))]
        label = self.route.sources(position)
        return self._overlaid(self.ends["after"], label, patch.files), stayed

    def with_only(self, commits: Sequence[Commit]) -> Build | None:
        """`before` with the Python of these commits added, if that applies."""
        aside = [each for each in self._undone(0) if not each.binary]
        own = [change for commit in commits for change in commit.changes if change.python]
        changes = [*(change for change in backwards(aside) if change.python), *own]
        patch, base = patched(self.repository, self.route.start, changes), self.ends["before"]
        what = commits[0].sha[:12] if len(commits) == 1 else f"{len(commits)} commits"
        label = f"{base.name} with {what}"
        return None if patch.clashes.intersection(own) else self._overlaid(base, label, patch.files)

    @cached_property
    def by_overlay(self) -> Undoer:
        def make(at: Anchor, sha: str, patch: Patch | None) -> Build:
            moved = with_python_of(self._cache, self.repository, at.build, at.sha, sha)
            return self._overlaid(moved, sha, patch.files if patch else {})

        return Undoer(self.narrowing, self.history, self.narrowing.sources, make, by_overlay=True)

    def _overlaid(self, base: Build, label: str, files: Mapping[str, bytes | None]) -> Build:
        build = with_files(self._cache, base, label, files)
        if build.interpreter and build.overlay:
            return replace(build, unavailable="an interpreter cannot be overlaid")
        return build

    def _laid(self, base: Build, base_sha: str, position: int, undone: list[Commit]) -> Build:
        if (base, position) not in self._made:
            sha = self.route.sources(position)
            build = with_python_of(self._cache, self.repository, base, base_sha, sha)
            build = undoing.python_undone(self._cache, self.repository, build, sha, undone)
            same = build.overlay == base.overlay
            self._made[base, position] = base if same else self._overlaid(build, sha, {})
        return self._made[base, position]

    def _undone(self, position: int) -> list[Commit]:
        if position not in self._present:
            undone, sha = self.narrowing.bracket.undone, self.route.sources(position)
            self._present[position] = undoing.present(self.repository, undone, sha)
        return self._present[position]

    # Exact builds

    def published(self, position: int) -> Side | None:
        """The end whose binaries are exactly this position's, if either's are."""
        if any(commit.binary for commit in self._undone(position)):
            return None
        if not self.binary:
            return "before" if position < self.last else "after"
        if position < self.binary[0]:
            return "before"
        return "after" if position >= self.binary[-1] else None

    def to_build(self, position: int) -> tuple[str, Files]:
        """The sources that give this position's binaries."""
        latest = max((k for k in self.compiled if k <= position), default=0)
        changes = [c for c in backwards(self._undone(position)) if c.native or not c.python]
        sha = self.route.sources(latest)
        return sha, patched(self.repository, sha, changes).sources

    def exact(self, position: int) -> Build:
        """What a build of this position would be: a published wheel's overlay, if one is exact."""
        side = self.published(position)
        return self.over(side, position) if side else self.own(position)

    def own(self, position: int) -> Build:
        """This position on binaries that are built from source. Only native steps need new ones."""
        sha, files = self.to_build(position)
        built = self.builder.torch(sha, files)
        if built.unavailable:
            if self.builder.may_build:
                self.uncompiled.append(sha)
            return replace(built, label=self.route.sources(position))
        return self._laid(built, sha, position, self._undone(position))

    @cached_property
    def by_build(self) -> Undoer:
        def make(_: Anchor, sha: str, patch: Patch | None) -> Build:
            return self.builder.torch(sha, patch.sources if patch else {})

        return Undoer(self.narrowing, self.history, self.narrowing.sources, make, by_overlay=False)
