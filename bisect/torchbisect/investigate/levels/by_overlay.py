"""Commits without a build: cross the two ends, then search on one end's binaries."""

from dataclasses import dataclass, replace
from functools import partial

from torchbisect.investigate.bracket import SIDES, other
from torchbisect.investigate.levels.commit_builds import CommitBuilds
from torchbisect.investigate.levels.spans import Span, lasting
from torchbisect.investigate.symptoms import Side
from torchbisect.search.reach import turn_within_reach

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
        """Whether the newer binaries show the change with the older Python, and not the reverse."""
        return self.stays("after") and not self.flips("before")


@dataclass(frozen=True)
class Flip:
    """Where the result changes on one end's binaries, and the steps that may be why."""

    binaries: Side
    low: int
    high: int
    suspects: list[int]


def cross(builds: CommitBuilds) -> Crossing:
    before, after = builds.ends.values()
    if not builds.python:
        return Crossing({"before": "before", "after": "after"})
    if before.wheel and before.wheel == after.wheel:
        return Crossing({"before": "after", "after": "before"})
    builds.narrowing.say(f"crossing the Python and the binaries of {before.name} and {after.name}")
    if builds.last <= FAR:
        changes = (c for step in builds.route.steps for c in step.changes if c.python)
        builds.repository.fetch_blobs(blob for c in changes for blob in (c.old, c.new) if blob)
    mixes = [builds.over("before", builds.python[-1]), builds.over("after", 0)]
    return Crossing(dict(zip(SIDES, builds.narrowing.sides(mixes), strict=True)))


def find_flip(builds: CommitBuilds, crossing: Crossing) -> tuple[Flip | None, Span]:
    """The shortest flip on either end's binaries, and the last search with what all left open.

    There is no flip when no change of Python alone changes the result.
    """
    best, span = None, Span(0, builds.last)
    for binaries in sorted(SIDES, key=lambda side: not crossing.flips(side)):
        if not (pair := _differing(builds, crossing, binaries)):
            continue
        span = _search(builds, binaries, span.anew(*pair))
        suspects = [k for k in builds.python if span.low < k <= span.high]
        if not span.trouble and (best is None or len(suspects) < len(best.suspects)):
            best = Flip(binaries, span.low, span.high, suspects)
        # Steps that do not import on these binaries may do so on the others.
        if best and (len(best.suspects) == 1 or not builds.native):
            break
    return best, span


def rivals(builds: CommitBuilds, crossing: Crossing, flip: Flip) -> list[int]:
    """Native steps that stay suspect because the other binaries do not flip at the same place.

    If older binaries do not show the change with this Python, it may begin only at a later native
    step. If newer ones show it without this Python, it may have begun at an earlier one.
    """
    others = other(flip.binaries)
    if flip.binaries == "after":
        native, position = builds.route.native(flip.suspects[0], builds.last), flip.high
    else:
        native, position = builds.route.native(0, flip.high - 1), flip.low
    if not native or crossing.flips(others):
        return []
    if crossing.stays(others) or builds.narrowing.side(builds.over(others, position)) == others:
        return native
    return []


def _differing(builds: CommitBuilds, crossing: Crossing, binaries: Side) -> list[int] | None:
    """Two positions, in order, that behave differently on these binaries."""
    positions = [0, *builds.python]
    if crossing.flips(binaries):
        return [0, positions[-1]]
    too_far = builds.last > FAR and builds.narrowing.trials.context.options.depth is None
    if crossing.stays(binaries) or crossing.follows_binaries or too_far:
        return None
    if builds.ends[binaries].interpreter:
        return None
    # The far end gave no evidence. Nearer steps may, so look for the reach of these binaries.
    outward = positions if binaries == "before" else positions[::-1]

    def differs(at: int) -> bool | None:
        side = builds.narrowing.side(builds.over(binaries, outward[at]))
        return side and side != binaries

    turn = turn_within_reach(len(outward), differs)
    return turn and sorted(outward[at] for at in turn)


def _search(builds: CommitBuilds, binaries: Side, whole: Span) -> Span:
    make = partial(builds.over, binaries)

    def search(span: Span) -> Span:
        return builds.locate(replace(span, low=max(span.low, whole.low)), builds.python, make)

    return lasting(builds.narrowing, builds.route, whole, search, make)
