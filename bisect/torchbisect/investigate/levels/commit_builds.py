"""The builds that can stand for each position on a route, and searches among them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from torchbisect.builds.from_source import SourceBuilder
from torchbisect.builds.overlays import with_python_of
from torchbisect.git.commits import Route
from torchbisect.git.repository import Repository
from torchbisect.investigate.levels.narrowing import Narrowing
from torchbisect.model.builds import Build
from torchbisect.model.protocols import Side

Make = Callable[[int], Build]


@dataclass(frozen=True)
class Span:
    """The change lies in the steps after position `low`, up to and including `high`."""

    low: int
    high: int
    trouble: str = ""  # why a search could not make it shorter


def locate(inquiry: Narrowing, route: Route, span: Span, inner: Iterable[int], make: Make) -> Span:
    """Search those of the positions that lie inside the span. Each is made only if it is probed."""
    positions = [span.low, *sorted({k for k in inner if span.low < k < span.high}), span.high]
    labels = {route.sources(position): position for position in positions}
    like = replace(inquiry.ends["after"], kind="commit", wheel=None, overlay=None, commit=None)
    builds = [replace(like, label=label) for label in labels]
    located = inquiry.locate(builds, "commit", lambda build: make(labels[build.label]))
    if located.before is None or located.after is None:
        return replace(span, trouble=located.stopped_because or "the ends did not repeat")
    inquiry.add_untested(build.label for build in builds[located.before + 1 : located.after])
    return Span(positions[located.before], positions[located.after])


class CommitBuilds:
    def __init__(
        self, inquiry: Narrowing, repository: Repository, route: Route, builder: SourceBuilder
    ) -> None:
        self.inquiry, self.repository, self.route = inquiry, repository, route
        self.builder = builder
        self.last = len(route.steps)
        self._native = route.native(0, self.last)
        self._made: dict[tuple[Build, int], Build] = {}

    def can_overlay(self, side: Side) -> bool:
        return self.inquiry.ends[side].interpreter is None

    def over(self, side: Side, position: int) -> Build:
        """This position's Python over the binaries of one end."""
        end = self.inquiry.ends[side]
        return self._laid(end, self.route.start if side == "before" else self.route.end, position)

    def _laid(self, base: Build, base_sha: str, position: int) -> Build:
        if (base, position) not in self._made:
            cache, sha = self.inquiry.context.settings.cache, self.route.sources(position)
            build = with_python_of(cache, self.repository, base, base_sha, sha)
            if build.overlay == base.overlay:
                build = base
            elif base.interpreter:
                build = replace(build, unavailable="an interpreter cannot be overlaid")
            self._made[base, position] = build
        return self._made[base, position]

    def binaries(self, position: int) -> Side | str:
        """The end whose binaries are exactly this position's, else the commit to build for them."""
        latest = max((k for k in self._native if k <= position), default=0)
        if not latest:
            return "before" if self._native or position < self.last else "after"
        return "after" if latest == self._native[-1] else self.route.sources(latest)

    def needs_build(self, position: int) -> bool:
        sha = self.binaries(position)
        return sha not in self.inquiry.ends and not self.builder.kept(sha)

    def exact(self, position: int) -> Build:
        """What a build of this position would be. Steps that are only Python need none."""
        sha = self.binaries(position)
        if sha in ("before", "after"):
            return self.over("before" if sha == "before" else "after", position)
        built = self.builder.torch(sha)
        if built.unavailable:
            self.inquiry.add_untested([sha])
            return replace(built, label=self.route.sources(position))
        return self._laid(built, sha, position)

    def locate(self, span: Span, inner: Iterable[int], make: Make) -> Span:
        return locate(self.inquiry, self.route, span, inner, make)
