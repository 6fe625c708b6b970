"""The runs told to a search, counted: which builds can be tested, and which runs to believe."""

from collections import Counter
from collections.abc import Iterable
from typing import Literal, NamedTuple

from torchbisect.search import order
from torchbisect.search.posterior import Count, Known, total

# Neither of the last two is evidence. `unclear` may be chance, so it gets another try.
Seen = Literal["fail", "pass", "skip", "unclear"]

TRIES = 3  # of each kind, before fast and plain runs are said to disagree


class Ask(NamedTuple):
    build: int
    plain: bool = False  # with no fast path


class Told(NamedTuple):
    build: int
    seen: Seen
    plain: bool = False


class Evidence:
    def __init__(
        self, told: Iterable[Told], unavailable: frozenset[int], known: Known, confidence: float
    ) -> None:
        self._tally = tally = Counter[tuple[int, Seen, bool]](told)
        self.run = sorted({build for build, _, _ in tally})
        self.plain = {b: Count(tally[b, "fail", True], tally[b, "pass", True]) for b in self.run}
        self.fast = {b: Count(tally[b, "fail", False], tally[b, "pass", False]) for b in self.run}
        self.untestable = {*filter(self._is_hopeless, self.run), *unavailable}
        self.dead = self.untestable | order.bands(self.run, self.untestable)
        self.flaky = known.flaky or any(map(all, (*self.plain.values(), *self.fast.values())))
        self._disputed = list(filter(self._is_disputed, self.run))
        self.distrusts_fast = self._is_dispute_beyond_chance(confidence)
        counts = {
            build: plain if self.distrusts_fast else total([plain, self.fast[build]])
            for build, plain in self.plain.items()
            if build not in self.untestable
        }
        self.counts = {build: count for build, count in counts.items() if any(count)}

    def confirmed(self, build: int, seen: Seen) -> bool:
        return self._tally[build, seen, True] > 0

    def deserves_retry(self, build: int) -> bool:
        tries = self._tally[build, "unclear", True] + self._tally[build, "unclear", False]
        return tries == 1 and build in self.untestable

    def arbitration(self) -> Ask | None:
        """The run that tells a flaky failure from a fast path that changes the verdict."""
        if not self._disputed or self.flaky or self.distrusts_fast:
            return None
        build = self._disputed[0]
        return Ask(build, plain=sum(self.plain[build]) < sum(self.fast[build]))

    def _is_hopeless(self, build: int) -> bool:
        """Whether the build's runs give no evidence, which makes it untestable.

        A fast run does not count once plain ones have shown that they give none.
        """
        if any(self.plain[build]):
            return False
        refused = self._tally[build, "skip", True] or self._tally[build, "unclear", True] >= TRIES
        return bool(refused) or not any(self.fast[build])

    def _is_disputed(self, build: int) -> bool:
        plain, fast = self.plain[build], self.fast[build]
        return any(plain) and any(fast) and bool(plain.fails) != bool(fast.fails)

    def _is_dispute_beyond_chance(self, confidence: float) -> bool:
        if not self.flaky:
            runs = ((sum(self.plain[b]), sum(self.fast[b])) for b in self._disputed)
            # The second test is for a prober that stops offering its fast path.
            return any(min(pair) >= TRIES or pair[0] >= 2 * TRIES for pair in runs)
        fast = total([count for count in self.fast.values() if count.fails])
        miss = (fast.passes + 2) / (sum(fast) + 3)
        misses = (self.plain[build].passes for build in self._disputed if self.fast[build].fails)
        return any(miss**count < (1 - confidence) / 10 for count in misses)
