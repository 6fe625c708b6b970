"""Commits whose binaries matter: exact overlays where they reach, and source builds beyond."""

from dataclasses import replace

from torchbisect.investigate.levels.blame import lasting
from torchbisect.investigate.levels.commit_builds import CommitBuilds, Span
from torchbisect.investigate.levels.narrowing import SIDES
from torchbisect.model.builds import Build
from torchbisect.model.words import count


def builds_needed(bench: CommitBuilds, suspects: list[int]) -> int:
    """About how many a search among these steps takes."""
    nearby = {position for step in suspects for position in (step - 1, step)}
    unbuilt = {bench.binaries(position) for position in nearby if bench.needs_build(position)}
    return len(unbuilt).bit_length()


def settle(bench: CommitBuilds, suspects: list[int]) -> tuple[Span, bool]:
    """The shortest span that exact builds show, and whether source builds were allowed."""
    needed = builds_needed(bench, suspects)
    purpose = f"to search {count(len(suspects), 'candidate commit')}"
    may_build = bool(needed) and bench.builder.allowed(needed, purpose)

    def usable(position: int) -> bool:
        broken = bench.builder.failure(bench.binaries(position))
        return not bench.needs_build(position) or (may_build and not broken)

    def make(position: int) -> Build:
        if bench.needs_build(position) and not may_build:
            return replace(bench.inquiry.ends["after"], unavailable="it needs a source build")
        return bench.exact(position)

    def search(start: int) -> Span:
        span = Span(start, bench.last)
        tried: set[int] = set()
        # Suspects first, as each may cost a build. Then their parents, which prove them.
        for wanted in (suspects, [step - 1 for step in suspects], range(bench.last)):
            inner = {k for k in wanted if span.low < k < span.high and usable(k)} - tried
            if inner and not span.trouble:
                span = bench.locate(span, inner, make)
            tried |= inner
        return span

    span = lasting(bench.inquiry, bench.route, bench.last, search, make)
    return _like_with_like(bench, span, may_build), may_build


def _like_with_like(bench: CommitBuilds, span: Span, may_build: bool) -> Span:
    """A source build may differ from a published wheel by its flags alone, whatever the commit."""
    positions = dict(zip(SIDES, (span.low, span.high), strict=True))
    published = [side for side, k in positions.items() if not bench.builder.made(bench.exact(k))]
    if len(published) != 1 or span == Span(0, bench.last, span.trouble):
        return span
    sha = bench.route.sources(positions[published[0]])
    side = None
    if may_build or bench.builder.kept(sha):
        side = bench.inquiry.side(bench.builder.torch(sha), cold=True)
    if side is None:
        bench.inquiry.note("a source build was compared with a published wheel, not with its like")
    elif side != published[0]:
        trouble = (
            f"a source build of {sha[:12]} behaves unlike the published wheel, so these builds"
            " are no evidence; give --source-command the published wheel's build flags"
        )
        return Span(0, bench.last, trouble)
    return span
