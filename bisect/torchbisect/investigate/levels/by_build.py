"""Commits whose binaries matter: exact overlays where they reach, and source builds beyond."""

from dataclasses import replace

from torchbisect.investigate.bracket import SIDES
from torchbisect.investigate.levels.commit_builds import CommitBuilds
from torchbisect.investigate.levels.spans import Span, lasting
from torchbisect.model.builds import Build
from torchbisect.model.records import Stop
from torchbisect.model.words import count


def builds_needed(builds: CommitBuilds, suspects: list[int]) -> int:
    """About how many source builds a search among these steps takes."""
    nearby = {position for step in suspects for position in (step - 1, step)}
    unbuilt = {builds.binaries(position) for position in nearby if builds.needs_build(position)}
    return len(unbuilt).bit_length()


def settle(builds: CommitBuilds, suspects: list[int]) -> tuple[Span, bool]:
    """The shortest span that exact builds show, and whether source builds were allowed."""
    needed = builds_needed(builds, suspects)
    purpose = f"to search {count(len(suspects), 'candidate commit')}"
    may_build = bool(needed) and builds.builder.allowed(needed, purpose)

    def usable(position: int) -> bool:
        failed = builds.builder.failure(builds.binaries(position))
        return not builds.needs_build(position) or (may_build and not failed)

    def make(position: int) -> Build:
        if builds.needs_build(position) and not may_build:
            return replace(builds.ends["after"], unavailable="it needs a source build")
        return builds.exact(position)

    def search(span: Span) -> Span:
        tried: set[int] = set()
        # Suspects first, as each may cost a build. Then their parents, which prove them.
        for wanted in (suspects, [step - 1 for step in suspects], range(builds.last)):
            inner = {k for k in wanted if span.low < k < span.high and usable(k)} - tried
            if inner and not span.trouble:
                span = builds.locate(span, inner, make)
            tried |= inner
        return span

    span = lasting(builds.narrowing, builds.route, Span(0, builds.last), search, make)
    return _like_with_like(builds, span, may_build), may_build


def _like_with_like(builds: CommitBuilds, span: Span, may_build: bool) -> Span:
    """The span, or the whole route if a source build behaves unlike its commit's published wheel.

    The two may differ by their flags alone, and then no source build is evidence against a wheel.
    """
    positions = dict(zip(SIDES, (span.low, span.high), strict=True))
    published = [side for side, k in positions.items() if not builds.builder.made(builds.exact(k))]
    if len(published) != 1 or (span.low, span.high) == (0, builds.last):
        return span
    sha = builds.route.sources(positions[published[0]])
    side = None
    if may_build or builds.builder.kept(sha):
        side = builds.narrowing.side(builds.builder.torch(sha), cold=True)
    if side is None:
        return span.noting("a source build was compared with a published wheel, not with its like")
    if side == published[0]:
        return span
    unlike = (
        f"a source build of {sha[:12]} behaves unlike the published wheel, so these builds"
        " are no evidence; give --source-command the published wheel's build flags"
    )
    return replace(span, low=0, high=builds.last, trouble=Stop("no_evidence", unlike))
