"""Commits without a build: cross the two ends, then search on one end's binaries."""

from dataclasses import dataclass
from functools import partial

from torchbisect.investigate.levels.blame import lasting
from torchbisect.investigate.levels.commit_builds import CommitBuilds, Span
from torchbisect.investigate.levels.narrowing import SIDES, name, other
from torchbisect.model.protocols import Side

# Beyond this many steps an overlay reaches so small a part that it is tried only on request.
FAR = 500


@dataclass(frozen=True)
class Crossing:
    """How each end's binaries behave under the other end's Python."""

    sides: dict[Side, Side | None]

    def flips(self, binaries: Side) -> bool:
        return self.sides[binaries] == other(binaries)

    def stays(self, binaries: Side) -> bool:
        return self.sides[binaries] == binaries

    @property
    def follows_binaries(self) -> bool:
        """The newer binaries show the change with no newer Python, and the reverse does not."""
        return self.stays("after") and not self.flips("before")


@dataclass(frozen=True)
class Flip:
    """Where the result changes on one end's binaries, and the steps that may be why."""

    binaries: Side
    span: Span
    suspects: list[int]


def cross(bench: CommitBuilds) -> Crossing:
    before, after = bench.inquiry.ends.values()
    if not _python(bench):
        return Crossing({"before": "before", "after": "after"})
    if before.wheel and before.wheel == after.wheel:
        return Crossing({"before": "after", "after": "before"})
    bench.inquiry.say(f"crossing the Python and the binaries of {name(before)} and {name(after)}")
    if bench.last <= FAR:
        changes = (c for step in bench.route.steps for c in step.changes if c.python)
        bench.repository.fetch_blobs(blob for c in changes for blob in (c.old, c.new) if blob)
    mixes = [bench.over("before", _python(bench)[-1]), bench.over("after", 0)]
    return Crossing(dict(zip(SIDES, bench.inquiry.sides(mixes), strict=True)))


def find_flip(bench: CommitBuilds, crossing: Crossing) -> Flip | None:
    """None when no change of Python alone changes the result."""
    best: Flip | None = None
    for binaries in sorted(SIDES, key=lambda side: not crossing.flips(side)):
        if not (span := _bracket(bench, crossing, binaries)):
            continue
        flip = _search(bench, binaries, span)
        if not flip.span.trouble and (best is None or len(flip.suspects) < len(best.suspects)):
            best = flip
        # Steps that do not import on these binaries may do so on the others.
        if best and (len(best.suspects) == 1 or not bench.route.native(0, bench.last)):
            break
    return best


def rivals(bench: CommitBuilds, crossing: Crossing, flip: Flip) -> list[int]:
    """Native steps that stay suspect because the other binaries do not flip at the same place.

    If older binaries do not show the change with this Python, it may begin only at a later native
    step. If newer ones show it without this Python, it may have begun at an earlier one.
    """
    others = other(flip.binaries)
    if flip.binaries == "after":
        native, position = bench.route.native(flip.suspects[0], bench.last), flip.span.high
    else:
        native, position = bench.route.native(0, flip.span.high - 1), flip.span.low
    if not native or crossing.flips(others):
        return []
    disagrees = crossing.stays(others) or bench.inquiry.side(bench.over(others, position)) == others
    return native if disagrees else []


def _python(bench: CommitBuilds) -> list[int]:
    return [k for k in bench.route.between(0, bench.last) if bench.route.step(k).python]


def _bracket(bench: CommitBuilds, crossing: Crossing, binaries: Side) -> Span | None:
    """Two positions that behave differently on these binaries."""
    positions = [0, *_python(bench)]
    if crossing.flips(binaries):
        return Span(0, positions[-1])
    asked = bench.inquiry.context.options.depth is not None
    if crossing.stays(binaries) or crossing.follows_binaries or (bench.last > FAR and not asked):
        return None
    if not bench.can_overlay(binaries):
        return None
    # The far end gave no evidence. Nearer steps may, so look for the reach of these binaries.
    outward = positions if binaries == "before" else positions[::-1]
    near, far = 0, len(outward) - 1
    while far - near > 1:
        middle = (near + far) // 2
        side = bench.inquiry.side(bench.over(binaries, outward[middle]))
        if side == other(binaries):
            return Span(*sorted((outward[near], outward[middle])))  # type: ignore[arg-type]
        near, far = (middle, far) if side else (near, middle)
    return None


def _search(bench: CommitBuilds, binaries: Side, bracket: Span) -> Flip:
    python, make = _python(bench), partial(bench.over, binaries)

    def search(start: int) -> Span:
        return bench.locate(Span(max(start, bracket.low), bracket.high), python, make)

    span = lasting(bench.inquiry, bench.route, bracket.high, search, make)
    return Flip(binaries, span, [k for k in python if span.low < k <= span.high])
