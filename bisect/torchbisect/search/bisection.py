"""The ask/tell core for a failure. What it asks is a function of the set of outcomes told.

Builds are numbered towards the end that fails, so a search for a fix numbers them backwards.
"""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Literal, NamedTuple

from torchbisect.search import order
from torchbisect.search.posterior import Count, Posterior, total

# Neither of the last two is evidence. `unclear` may be chance, so it gets another try.
Seen = Literal["shown", "absent", "skip", "unclear"]

OUTSIDE = 0.25  # the prior of "every build fails" and of "none does", beside 1 for a change
PLAIN_TRIES = 3


class Ask(NamedTuple):
    build: int
    plain: bool = False  # with no fast path


class Told(NamedTuple):
    build: int
    seen: Seen
    plain: bool = False


@dataclass(frozen=True)
class Answer:
    """`before` is None if every testable build fails, and `after` is None if the last does not."""

    before: int | None
    after: int | None
    confidence: float
    settled: bool  # if not, the two only bound the range that is still possible


@dataclass(frozen=True)
class Bisection:
    gaps: tuple[float, ...]  # how much changed between each two neighbours
    confidence: float = 0.99
    budget: int = 200
    open_ended: bool = False  # nothing says that the first build is sound: step back towards it
    unavailable: frozenset[int] = frozenset()
    known: Count = Count()  # noqa: RUF009 (immutable) runs of broken builds that are not among these
    told: tuple[Told, ...] = ()

    def tell(self, outcomes: Iterable[Told]) -> "Bisection":
        return replace(self, told=(*self.told, *outcomes))

    def ask(
        self, width: int = 1, pending: Sequence[Ask] = (), cheap: Collection[int] = ()
    ) -> list[Ask]:
        """What to start beside `pending`, for `width` workers. `cheap` builds are installed."""
        room = min(width, self.budget - len(self.told)) - len(pending)
        if room <= 0 or self.answer.settled:
            return []
        if forced := self._forced:
            return [ask for ask in forced if ask.build not in {p.build for p in pending}][:room]
        if self._pair_mass > 0.5 and self._pair_probed and not self._stepping_back:
            wanted = Counter(self._closing(width)) - Counter(pending)
            if wanted or pending:
                return list(wanted.elements())[:room]
        return self._splitting(room, [ask.build for ask in pending], cheap)

    def matters(self, ask: Ask) -> bool:
        """Whether a probe that is still running is worth its worker."""
        if self.answer.settled:
            return False
        if ask.build in self._pair or any(ask.build == forced.build for forced in self._forced):
            return True
        return self._posterior.gain(ask.build, -1, self.size) > 0.1 * self._best_gain

    @property
    def size(self) -> int:
        return len(self.gaps) + 1

    @cached_property
    def answer(self) -> Answer:
        if self._forced or not self._certain or self._unconfirmed:
            low, high = self._credible()
            return self._answer(low, high, settled=False)
        return self._answer(*self._pair, settled=True)

    @property
    def bracket(self) -> tuple[int, int] | None:
        """The first build that showed the failure, and the last one before it that did not."""
        first = next((build for build, count in self._counts.items() if count.shown), 0)
        sound = [build for build in self._counts if build < first]
        return (sound[-1], first) if sound else None

    @cached_property
    def distrusts_fast(self) -> bool:
        """Plain runs contradict the fast ones more than chance explains, so only they count."""
        if not self._flaky:
            return any(sum(self._count(b, True)) >= PLAIN_TRIES for b in self._conflicts)
        fast = total([c for b in self._tried if (c := self._count(b, False)).shown])
        miss = (fast.absent + 1) / (sum(fast) + 2)
        return any(
            absent >= PLAIN_TRIES and miss**absent < (1 - self.confidence) / 5
            for absent in (self._count(build, True).absent for build in self._conflicts)
        )

    @cached_property
    def broken_runs(self) -> Count:
        """The runs from which the failure's rate is estimated."""
        first = self._pair[1]
        counts = [count for build, count in self._counts.items() if build >= first and count.shown]
        if any(all(count) for count in counts) or self.known.absent:
            counts = [count for build, count in self._counts.items() if build >= first]
        return total([self.known, *counts])

    # What was told

    @cached_property
    def _tally(self) -> Counter[Told]:
        return Counter(self.told)

    @cached_property
    def _tried(self) -> list[int]:
        return sorted({told.build for told in self.told} | self.unavailable)

    def _count(self, build: int, plain: bool) -> Count:
        return Count(*(self._tally[Told(build, seen, plain)] for seen in ("shown", "absent")))

    @cached_property
    def _flaky(self) -> bool:
        counts = (self._count(build, plain) for build in self._tried for plain in (True, False))
        return bool(self.known.absent) or any(all(count) for count in counts)

    @cached_property
    def _conflicts(self) -> list[int]:
        """Builds on which all plain runs went one way and all fast runs the other."""
        pairs = ((b, self._count(b, True), self._count(b, False)) for b in self._tried)
        return [
            build
            for build, plain, fast in pairs
            if any(plain)
            and any(fast)
            and not (plain.shown and fast.shown)
            and not (plain.absent and fast.absent and not fast.shown)
            and not all(plain)
        ]

    @cached_property
    def _untestable(self) -> set[int]:
        def hopeless(build: int) -> bool:
            if any(self._count(build, True)):
                return False
            unclear, skips = (self._tally[Told(build, seen, True)] for seen in ("unclear", "skip"))
            return not any(self._count(build, False)) or skips > 0 or unclear >= PLAIN_TRIES

        return set(filter(hopeless, self._tried))

    @cached_property
    def _counts(self) -> dict[int, Count]:
        kinds = (True,) if self.distrusts_fast else (True, False)
        testable = (build for build in self._tried if build not in self._untestable)
        counts = {b: total([self._count(b, plain) for plain in kinds]) for b in testable}
        return {build: count for build, count in counts.items() if any(count)}

    @cached_property
    def _live(self) -> list[int]:
        dead = self._untestable | order.bands(self._tried, self._untestable, self.unavailable)
        return [build for build in range(self.size) if build not in dead]

    # What follows from it. In a pair, -1 and `size` stand for "no such build".

    @cached_property
    def _posterior(self) -> Posterior:
        outside = OUTSIDE * (sum(self.gaps) or 1)
        return Posterior([outside, *self.gaps, outside], self._counts, self.known)

    @cached_property
    def _pair(self) -> tuple[int, int]:
        if self._never_shown:
            return self._live[-1], self.size
        pairs = pairwise([-1, *self._live, self.size])
        return max(pairs, key=lambda pair: self._posterior.between(*pair))

    @property
    def _pair_mass(self) -> float:
        return self._posterior.between(*self._pair)

    @property
    def _pair_probed(self) -> bool:
        return all(b in self._counts for b in self._pair if 0 <= b < self.size)

    @cached_property
    def _never_shown(self) -> bool:
        """Passes can never rule out a rare failure, so they only have to rule out a common one."""
        if not self._live or any(count.shown for count in self._counts.values()):
            return False
        last = self._counts.get(self._live[-1], Count())
        return last.absent >= runs_to_clear(self.known, self.confidence)

    @property
    def _certain(self) -> bool:
        return self._never_shown or self._pair_mass >= self.confidence

    @cached_property
    def _unconfirmed(self) -> list[Ask]:
        low, high = self._pair
        before = [low] if low >= 0 and not self._count(low, True).absent else []
        after = [high] if high < self.size and not self._count(high, True).shown else []
        return [Ask(build, True) for build in after + before]

    def _credible(self) -> tuple[int, int]:
        """The narrowest range between builds with evidence that holds the stated confidence."""
        lows = [-1, *(b for b, count in self._counts.items() if count.absent)]
        highs = [*(b for b, count in self._counts.items() if count.shown), self.size]
        enough = min(self.confidence, 0.9)
        ranges = [(low, high) for low in lows for high in highs if low < high]
        sure = [pair for pair in ranges if self._posterior.between(*pair) >= enough]
        return min(sure, key=lambda pair: pair[1] - pair[0])

    def _answer(self, low: int, high: int, *, settled: bool) -> Answer:
        confidence = min(1.0, self._posterior.between(low, high))
        before, after = (low if low >= 0 else None), (high if high < self.size else None)
        return Answer(before, after, confidence, settled)

    # What to ask

    @cached_property
    def _forced(self) -> list[Ask]:
        """The ends, then any build that fast and plain runs dispute, then second chances."""
        ends = (self.size - 1,) if self.open_ended else dict.fromkeys((self.size - 1, 0))
        if unseen := [b for b in ends if b not in self._counts and b in self._live]:
            return [Ask(build, self.distrusts_fast or build == 0) for build in unseen]
        if self._conflicts and not self._flaky and not self.distrusts_fast:
            return [Ask(build, True) for build in self._conflicts[:1]]
        if not self._certain:
            return []
        low, high = self._pair
        return [
            Ask(build, True)
            for build in dict.fromkeys((low + 1, high - 1))
            if low < build < high and self._deserves_retry(build)
        ]

    def _deserves_retry(self, build: int) -> bool:
        return [told.seen for told in self.told if told.build == build] == ["unclear"]

    @property
    def _stepping_back(self) -> bool:
        shown = [build for build, count in self._counts.items() if count.shown]
        if not self.open_ended or not shown or self._live[0] >= self._tried_oldest:
            return False
        return not any(not count.shown and b < shown[-1] for b, count in self._counts.items())

    @property
    def _tried_oldest(self) -> int:
        return min(told.build for told in self.told)

    @cached_property
    def _best_gain(self) -> float:
        return max((self._posterior.gain(b, -1, self.size) for b in self._live), default=0.0)

    def _closing(self, width: int) -> list[Ask]:
        """The runs that settle the likeliest pair, if they all go as expected."""
        asks: list[Ask] = []
        state = self
        while len(asks) < width and state._pair == self._pair:
            if state._certain and not state._unconfirmed:
                break
            ask = state._unconfirmed[0] if state._certain else state._best([], ())
            if ask is None or (asks and ask.build not in self._pair):
                break
            if ask.build not in self._pair:
                return []
            asks.append(ask)
            seen: Seen = "shown" if ask.build == self._pair[1] else "absent"
            state = state.tell([Told(ask.build, seen, ask.plain)])
        return asks

    def _splitting(self, room: int, taken: list[int], cheap: Collection[int]) -> list[Ask]:
        asks: list[Ask] = []
        while len(asks) < room:
            ask = self._step_back(taken, cheap) if self._stepping_back else self._best(taken, cheap)
            if ask is None:
                break
            asks.append(ask)
            taken = [*taken, ask.build]
        return asks

    def _step_back(self, taken: list[int], cheap: Collection[int]) -> Ask | None:
        build = order.stride(self.size, [self._tried_oldest, *taken], self._live, cheap)
        return None if build is None else Ask(build, self.distrusts_fast)

    def _best(self, taken: list[int], cheap: Collection[int]) -> Ask | None:
        """The most information for its cost, given that `taken` builds will be known anyway."""
        cuts = sorted({-1, *taken, self.size})
        tried = [build for build in self._tried if build not in self.unavailable]

        def worth(build: int) -> float:
            at = bisect_left(cuts, build)
            gain = self._posterior.gain(build, cuts[at - 1], cuts[at])
            if taken and gain < 0.05 * self._best_gain:
                return 0.0
            cost = 1 if build in self._counts or build in cheap else order.INSTALL
            return gain * order.chance_testable(build, tried, self._untestable) / cost

        score, best = max(((worth(b), b) for b in self._live if b not in taken), default=(0, 0))
        if score <= 0:
            return self._unconfirmed[0] if self._unconfirmed and not taken else None
        return Ask(best, self.distrusts_fast or self._ends_pair(best))

    def _ends_pair(self, build: int) -> bool:
        """It will probably need a plain run in the end, so this run may as well be that one."""
        live = [-1, *self._live, self.size]
        at = live.index(build)
        plain = self._count(build, True)
        confirmed = plain.shown if self._counts.get(build, Count()).shown else plain.absent
        return not confirmed and self._posterior.between(live[at - 1], live[at + 1]) > 0.7


def runs_to_clear(broken: Count, confidence: float) -> int:
    """How many passes clear a build, given how the runs of broken builds went."""
    if broken.shown >= 2 and not broken.absent:
        return 2
    rate = broken.shown / (sum(broken) + 1) if broken.shown else 0.5
    return math.ceil(math.log(1 - confidence) / math.log(1 - rate))
