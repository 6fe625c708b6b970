"""Leads without a build: where a change of Python flips the result, on one end's binaries."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial

from torchbisect.investigate.bracket import SIDES, other
from torchbisect.investigate.levels.commit_builds import CommitBuilds
from torchbisect.investigate.levels.spans import Span
from torchbisect.investigate.symptoms import Side
from torchbisect.model.builds import Build
from torchbisect.search.order import turn_within_reach

# Beyond this many steps an overlay reaches so small a part that it is tried only on request.
FAR = 500


@dataclass(frozen=True)
class Flip:
    """Where the result changes. It is only a lead, unless both sides of it are exact builds."""

    span: Span
    suspects: list[int]
    binaries: Side
    exact: bool


class Overlays:
    def __init__(self, builds: CommitBuilds) -> None:
        self.builds, self.narrowing = builds, builds.narrowing

    def flips(self) -> Iterator[Flip]:
        """Each lead, the most trustworthy first. The next is searched for only if it is wanted."""
        builds = self.builds
        if whole := self._differing("after"):
            yield from self._on("after", whole)
        if self._pure_python == "before":
            pure = [k for k in builds.python if k not in builds.binary]
            span = builds.locate(Span(0, builds.last), pure, self._without_python_after)
            stayed = builds.without_python_after(span.low)[1]
            if suspects := [k for k in pure if span.low < k <= span.high and k not in stayed]:
                yield from () if span.trouble else [Flip(span, suspects, "after", exact=False)]
        if whole := self._differing("before"):
            for flip in self._on("before", whole):
                # Python that needs newer binaries fails only on the older ones.
                if self.narrowing.side(builds.over("after", flip.span.high)) == "before":
                    yield from self._on("after", flip.span.anew(flip.span.high, builds.last))
                else:
                    yield flip

    def binary_suspects(self) -> list[int] | None:
        """The steps that are left, if the newer binaries show the change with the older Python."""
        builds = self.builds
        if self._has_mixed_steps:
            stayed = builds.without_python_after(0)[1] if self._pure_python == "after" else None
            return None if stayed is None else sorted([*builds.binary, *stayed])
        return builds.binary if self._crossed["after"] == "after" else None

    def shows_on_older_binaries(self, flip: Flip) -> bool:
        """Whether the older binaries flip there too, so that no later native step is needed."""
        if flip.binaries == "before":
            return True
        builds, pair = self.builds, (flip.suspects[0] - 1, flip.suspects[-1])
        if self.narrowing.sides([builds.over("before", k) for k in pair]) == list(SIDES):
            return True
        if not self._has_mixed_steps:
            return False
        pure = [k for k in builds.python if k not in builds.binary]
        tries = [builds.with_only(builds.steps(k for k in pure if k <= at)) for at in pair]
        return self.narrowing.sides(list(filter(None, tries))) == list(SIDES)

    @cached_property
    def _crossed(self) -> dict[Side, Side | None]:
        """How each end's binaries behave under the other end's Python."""
        builds = self.builds
        if not builds.python:
            return {"before": "before", "after": "after"}
        if builds.one_wheel:
            return {"before": "after", "after": "before"}
        names = " and ".join(end.name for end in builds.ends.values())
        self.narrowing.say(f"crossing the Python and the binaries of {names}")
        if builds.last <= FAR:
            changes = (c for step in builds.route.steps for c in step.changes if c.python)
            builds.repository.fetch_blobs(blob for c in changes for blob in (c.old, c.new) if blob)
        mixes = [builds.over("before", builds.python[-1]), builds.over("after", 0)]
        return dict(zip(SIDES, self.narrowing.sides(mixes), strict=True))

    @property
    def _has_mixed_steps(self) -> bool:
        return self.builds.last <= FAR and any(k in self.builds.binary for k in self.builds.python)

    @cached_property
    def _pure_python(self) -> Side | None:
        """How `after` behaves without the steps that are only Python, if some others are mixed.

        A mixed step's old Python may fail on its new binaries, just as the bug does.
        """
        return self.narrowing.side(self._without_python_after(0)) if self._has_mixed_steps else None

    def _without_python_after(self, position: int) -> Build:
        return self.builds.without_python_after(position)[0]

    def _differing(self, binaries: Side) -> Span | None:
        """Two positions that behave differently on these binaries."""
        builds, crossed = self.builds, self._crossed
        positions = [0, *builds.python]
        if crossed[binaries] == other(binaries):
            return Span(0, positions[-1])
        depth = self.narrowing.trials.context.options.depth
        too_far = builds.last > FAR and depth in (None, "line")  # lines are the quicker way
        if crossed[binaries] or too_far or builds.ends[binaries].interpreter:
            return None
        # The far end gave no evidence. Nearer steps may, so look for the reach of these binaries.
        outward = positions if binaries == "before" else positions[::-1]

        def differs(at: int) -> bool | None:
            side = self.narrowing.side(builds.over(binaries, outward[at]))
            return side and side != binaries

        turn = turn_within_reach(len(outward), differs)
        return turn and Span(min(outward[at] for at in turn), max(outward[at] for at in turn))

    def _on(self, binaries: Side, whole: Span) -> Iterator[Flip]:
        builds = self.builds
        span = builds.locate(whole, builds.python, partial(builds.over, binaries))
        suspects = [k for k in builds.python if span.low < k <= span.high]
        if suspects and not span.trouble:
            # Other steps leave the Python as it is, so the flip is that of the suspects alone.
            pair = (suspects[0] - 1, suspects[-1])
            exact = not builds.binary or all(builds.published(k) == binaries for k in pair)
            yield Flip(span, suspects, binaries, exact)
