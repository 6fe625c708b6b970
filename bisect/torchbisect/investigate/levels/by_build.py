"""Commits whose binaries matter: exact overlays where they reach, and source builds beyond."""

from torchbisect.investigate.bracket import SIDES
from torchbisect.investigate.levels.commit_builds import CommitBuilds
from torchbisect.investigate.levels.spans import Span
from torchbisect.model.records import Stop
from torchbisect.model.words import count


def builds_needed(builds: CommitBuilds, suspects: list[int]) -> int:
    """About how many source builds it takes to prove one of these steps."""
    if not any(k in builds.compiled or not builds.published(k) for k in suspects):
        return 0
    nearby = {builds.to_build(k)[0] for step in suspects for k in (step - 1, step)}
    # A search among them, the other side of its answer, and the far end without that.
    return (len(nearby) - 1).bit_length() + 2


def ask_to_build(builds: CommitBuilds, suspects: list[int]) -> None:
    """Let the builder build, if that could tell the suspects apart and the user allows it."""
    needed = builds_needed(builds, suspects)
    purpose = f"to search {count(len(suspects), 'candidate commit')}"
    builds.builder.may_build = bool(needed) and builds.builder.allowed(needed, purpose)


def settle(builds: CommitBuilds, suspects: list[int], likely: list[int]) -> Span:
    """The shortest span that exact builds show. Those that are not allowed are stepped around.

    The `likely` steps and their parents are tried before the rest.
    """

    def usable(position: int) -> bool:
        return bool(builds.published(position)) or builds.builder.can_make(
            *builds.to_build(position)
        )

    span, tried = Span(0, builds.last), set[int]()
    # Suspects first, as each may cost a build. Then their parents, which prove them.
    hinted = [k for step in likely for k in (step - 1, step)]
    for wanted in (hinted, suspects, [step - 1 for step in suspects], range(builds.last)):
        inner = {k for k in wanted if span.low < k < span.high and usable(k)} - tried
        if inner and not span.trouble:
            span = builds.locate(span, inner, builds.exact)
        tried |= inner
    return span


def why_not_comparable(builds: CommitBuilds, span: Span) -> Stop | None:
    """Why the span's two sides are not shown to differ on binaries that were built alike.

    Published wheels may differ from each other, and from a source build, by their flags alone.
    """
    for side, position in zip(SIDES, (span.low, span.high), strict=True):
        sha, own = builds.route.sources(position), builds.own(position)
        seen = builds.narrowing.side(own, cold=True)
        if seen is None:
            return Stop("no_evidence", own.unavailable or f"a build of {sha[:12]} gave no evidence")
        if seen != side:
            unlike = (
                f"a source build of {sha[:12]} behaves unlike the published wheel, so these builds"
                " are no evidence; give --source-command the published wheel's build flags"
            )
            return Stop("no_evidence", unlike)
    return None
