"""Searches along a route of commits, whatever builds stand for its positions."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from torchbisect.git.commits import Route
from torchbisect.investigate.bracket import Bracket
from torchbisect.investigate.levels.narrowing import Narrowing
from torchbisect.model.builds import Build
from torchbisect.model.records import Stop

Make = Callable[[int], Build]


@dataclass(frozen=True)
class Span:
    """The change lies in the steps after position `low`, up to and including `high`."""

    low: int
    high: int
    trouble: Stop | None = None  # why a search could not make it shorter
    # From the searches that led here
    confidence: float = 1.0
    untested: tuple[str, ...] = ()

    def anew(self, low: int, high: int) -> "Span":
        """Another span to search, which keeps what the searches so far have left open."""
        return replace(self, low=low, high=high, trouble=None)

    def qualify(self, bracket: Bracket) -> Bracket:
        """The bracket, with what the searches that led here have left open."""
        return bracket.qualified(self.confidence, self.untested)


def locate(
    narrowing: Narrowing, route: Route, span: Span, inner: Iterable[int], make: Make
) -> Span:
    """The span, cut down by a search of the `inner` positions. Each is made only if probed."""
    positions = [span.low, *sorted({k for k in inner if span.low < k < span.high}), span.high]
    labels = {route.sources(position): position for position in positions}
    newer = narrowing.bracket.after.build
    like = replace(newer, kind="commit", wheel=None, overlay=None, commit=None)
    builds = [replace(like, label=label) for label in labels]
    located = narrowing.locate(builds, "commit", lambda build: make(labels[build.label]))
    if isinstance(located, Stop):
        return replace(span, trouble=located)
    silent = (build.label for build in builds[located.before + 1 : located.after])
    return replace(
        span.anew(positions[located.before], positions[located.after]),
        confidence=min(span.confidence, located.confidence),
        untested=(*span.untested, *silent),
    )
