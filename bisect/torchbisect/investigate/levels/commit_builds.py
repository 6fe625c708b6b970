"""The builds that can stand for each position on a route: overlays, and source builds."""

from collections.abc import Iterable
from dataclasses import replace

from torchbisect.builds.from_source import SourceBuilder
from torchbisect.builds.overlays import with_python_of
from torchbisect.investigate.bracket import History
from torchbisect.investigate.levels import spans
from torchbisect.investigate.levels.narrowing import Narrowing
from torchbisect.investigate.levels.spans import Make, Span
from torchbisect.investigate.symptoms import Side
from torchbisect.model.builds import Build


class CommitBuilds:
    def __init__(self, narrowing: Narrowing, history: History) -> None:
        self.narrowing, self.ends = narrowing, narrowing.bracket.ends
        self.repository, self.route = history
        self.last = len(self.route.steps)
        self.python = [k for k in self.route.between(0, self.last) if self.route.step(k).python]
        self.native = self.route.native(0, self.last)
        self.uncompiled: list[str] = []  # the commits whose build was tried, and failed
        self._context = narrowing.trials.context
        self.builder = SourceBuilder(self._context.source_builds, self.repository, self._like())
        self._made: dict[tuple[Build, int], Build] = {}

    def _like(self) -> Build:
        """The newer end with its triton pinned, since a source build declares none."""
        trials, after = self.narrowing.trials, self.ends["after"]
        packages = trials.packages(trials.first_outcome(self.narrowing.bracket.symptom.job, after))
        tritons = [f"{name}=={version}" for name, version in packages.items() if "triton" in name]
        return replace(after, pins=tuple(dict.fromkeys([*after.pins, *tritons])))

    def over(self, side: Side, position: int) -> Build:
        """This position's Python over the binaries of one end."""
        sha = self.route.start if side == "before" else self.route.end
        return self._laid(self.ends[side], sha, position)

    def _laid(self, base: Build, base_sha: str, position: int) -> Build:
        if (base, position) not in self._made:
            cache, sha = self._context.settings.cache, self.route.sources(position)
            build = with_python_of(cache, self.repository, base, base_sha, sha)
            if build.overlay == base.overlay:
                build = base
            elif base.interpreter:
                build = replace(build, unavailable="an interpreter cannot be overlaid")
            self._made[base, position] = build
        return self._made[base, position]

    def binaries(self, position: int) -> Side | str:
        """The end whose binaries are exactly this position's, else the commit to build for them."""
        latest = max((k for k in self.native if k <= position), default=0)
        if not latest:
            return "before" if self.native or position < self.last else "after"
        return "after" if latest == self.native[-1] else self.route.sources(latest)

    def needs_build(self, position: int) -> bool:
        sha = self.binaries(position)
        return sha not in self.ends and not self.builder.kept(sha)

    def exact(self, position: int) -> Build:
        """What a build of this position would be. Steps that are only Python need none."""
        sha = self.binaries(position)
        if sha in ("before", "after"):
            return self.over("before" if sha == "before" else "after", position)
        built = self.builder.torch(sha)
        if built.unavailable:
            self.uncompiled.append(sha)
            return replace(built, label=self.route.sources(position))
        return self._laid(built, sha, position)

    def locate(self, span: Span, inner: Iterable[int], make: Make) -> Span:
        found = spans.locate(self.narrowing, self.route, replace(span, untested=()), inner, make)
        return replace(found, untested=(*span.untested, *self.uncompiled, *found.untested))
