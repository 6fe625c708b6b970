"""The ask/tell core for a number. What it asks is a function of the set of readings told."""

import math
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise, product, takewhile
from typing import NamedTuple

from torchbisect.model.records import MetricValue
from torchbisect.search import order
from torchbisect.search.samples import (
    NEAR,
    Sample,
    difference,
    lead_needed,
    pooled,
    reach,
    sample,
    score,
    threshold,
)

NOISE_RUNS = 3  # on a build, before its level is believed
END_RUNS = 15  # on each end, before they are said to be within the noise
PAIR_RUNS = 30  # on each side of a step
SHARE = 0.05  # of the whole range of values, under which a step is not worth a search
MINOR = 0.25  # of that range, under which it needs twice the evidence


class Reading(NamedTuple):
    build: int
    value: MetricValue | None  # None is no evidence


class Jump(NamedTuple):
    before: int
    after: int
    old: MetricValue
    new: MetricValue
    noise: float
    reach: float  # beyond which a reading was disturbed
    lead: int  # by which a build's other readings must outnumber those

    @property
    def size(self) -> float:
        return difference(self.old, self.new)


@dataclass(frozen=True)
class StepFinder:
    gaps: tuple[float, ...]  # how much changed between each two neighbours
    confidence: float = 0.99
    budget: int = 200
    rtol: float = 0.0  # a step must be larger than this share of the earlier value
    exact: bool = False
    direction: int = 0  # the sign of the steps that are wanted; others only if there is none
    open_ended: bool = False
    unavailable: frozenset[int] = frozenset()
    told: tuple[Reading, ...] = ()

    def ask(self, width: int = 1, cheap: Collection[int] = ()) -> list[int]:
        """The builds to run next, repeats included. Empty when it is settled or out of probes."""
        return self._wanted(width, cheap)[: max(0, self.budget - len(self.told))]

    @property
    def settled(self) -> bool:
        return not self._wanted(1, ())

    @cached_property
    def jumps(self) -> list[Jump]:
        """Each step, between the nearest two builds whose own readings separate."""
        jumps = []
        if self.unsteady is None:
            for older, newer in self._cuts:
                apart = [pair for pair in product(older, newer) if self._separate(*pair)]
                if apart:
                    a, b = min(apart, key=lambda pair: pair[1] - pair[0])
                    old, new = self.samples[a], self.samples[b]
                    noise = max(self.noise, pooled([old, new]).noise)
                    lead = self._lead if self._everything.strays else 1
                    jumps.append(Jump(a, b, old.level, new.level, noise, self._reach, lead))
        return jumps

    @property
    def trend(self) -> int:
        """The sign of the move from the first build to the last, or 0 if none is proven."""
        first, last = self.samples.get(0), self.samples.get(self.size - 1)
        if not first or not last:
            return 0
        if self._cuts and not self._separate(0, self.size - 1):
            # An end's own runs may be disturbed, so the builds at its level speak for it too.
            older, newer = self._cuts[0][0], self._cuts[-1][1]
            if older[0] == 0 and newer[-1] == self.size - 1:
                first, last = (pooled(self.samples[b] for b in own) for own in (older, newer))
        if self._strength(first, last) <= 1:
            return 0
        return 1 if difference(first.level, last.level) > 0 else -1

    def level_until(self, jump: Jump) -> int:
        """The last measured build up to which the level stays as this step leaves it."""

        def stays(build: int) -> bool:
            gap = abs(difference(jump.new, self.samples[build].level))
            return (
                gap <= (0 if self.exact and not jump.noise else abs(jump.size) / 3)
                and gap < math.inf
            )

        return max(takewhile(stays, (b for b in self.samples if b >= jump.after)))

    @cached_property
    def samples(self) -> dict[int, Sample]:
        return {build: sample(values, self._reach) for build, values in self._values.items()}

    @property
    def noise(self) -> float:
        return self._everything.noise

    @cached_property
    def unsteady(self) -> int | None:
        """A build whose hash differs from run to run, so that no difference means anything."""
        mixed = ((b, set(values)) for b, values in self._values.items() if len(set(values)) > 1)
        return next((b for b, values in mixed if any(isinstance(v, str) for v in values)), None)

    @property
    def size(self) -> int:
        return len(self.gaps) + 1

    @cached_property
    def _values(self) -> dict[int, list[MetricValue]]:
        values: dict[int, list[MetricValue]] = {}
        for build, value in sorted(self.told, key=lambda reading: reading.build):
            if value is not None:
                values.setdefault(build, []).append(value)
        return values

    @cached_property
    def _reach(self) -> float:
        return reach(self._values.values())

    @cached_property
    def _lead(self) -> int:
        if not self.noise and not self._everything.strays:
            return 2
        readings = sum(map(len, self._values.values()))
        return max(NOISE_RUNS, lead_needed(self._everything.strays, readings, self.confidence))

    def _in_doubt(self, builds: Iterable[int], most: int) -> list[int]:
        """The runs that these builds lack before their levels cannot be a disturbance's."""
        leads = {b: len(self._values[b]) - 2 * self.samples[b].strays for b in builds}
        return [b for b, lead in leads.items() if lead < self._lead and self._runs[b] < most]

    @cached_property
    def _runs(self) -> Counter[int]:
        return Counter(reading.build for reading in self.told)

    @cached_property
    def _everything(self) -> Sample:
        return pooled(self.samples.values())

    @cached_property
    def _untestable(self) -> set[int]:
        return {*self._runs, *self.unavailable} - set(self._values)

    @cached_property
    def _untried(self) -> list[int]:
        dead = {*self._runs, *self.unavailable, *order.bands(sorted(self._runs), self._untestable)}
        return [build for build in range(self.size) if build not in dead]

    @cached_property
    def _floor(self) -> float:
        levels = [s.level for s in self.samples.values() if not isinstance(s.level, str)]
        return 0.0 if self.exact or not levels else SHARE * (max(levels) - min(levels))

    def _strength(self, old: Sample, new: Sample) -> float:
        """How clearly two samples differ: above 1 if by enough to matter and beyond the noise."""
        gap = abs(difference(old.level, new.level))
        scale = 0.0 if isinstance(old.level, str) else abs(old.level)
        least = max(self._floor, self.rtol * scale)
        # Each look at a growing sample is one more chance to be fooled.
        needed = threshold(self.confidence, 2 + len(self.samples))
        # A small step beside a large one is met by the way, where there is more room for luck.
        needed *= 2 if gap < MINOR * self._floor / SHARE else 1
        sure = score(old, new, self._everything) / needed
        return min(sure, gap / least) if least else sure

    def _separate(self, before: int, after: int) -> bool:
        return self._strength(self.samples[before], self.samples[after]) > 1

    @cached_property
    def _cuts(self) -> list[tuple[list[int], list[int]]]:
        """Neighbouring stretches of builds at different levels, by joining the closest first."""
        stretches = [([build], one) for build, one in self.samples.items()]
        while len(stretches) > 1:
            strengths = [self._strength(a, b) for (_, a), (_, b) in pairwise(stretches)]
            if min(strengths) > 1:
                break
            at = strengths.index(min(strengths))
            (older, a), (newer, b) = stretches[at : at + 2]
            stretches[at : at + 2] = [(older + newer, pooled([a, b]))]
        cuts = [(a, b, difference(x.level, y.level)) for (a, x), (b, y) in pairwise(stretches)]
        wanted = [(a, b) for a, b, size in cuts if size * self.direction > 0]
        return wanted or [(a, b) for a, b, _ in cuts]

    def _wanted(self, width: int, cheap: Collection[int]) -> list[int]:
        if self.unsteady is not None:
            return []
        if asks := self._ends() or self._top_up(self._outermost, 2 if self.exact else NOISE_RUNS):
            return asks
        if asks := self._step_back(cheap):
            return asks
        if not self._cuts:
            if self._may_differ:
                return self._top_up(self._outermost, END_RUNS, once=True)
            return self._in_doubt(self._outermost, END_RUNS) if self._everything.strays else []
        share = max(1, width // len(self._cuts))
        return [b for old, new in self._cuts for b in self._refine(old[-1], new[0], share, cheap)]

    @property
    def _outermost(self) -> list[int]:
        """The newest and oldest measured builds. Only the newest while the old end is sought."""
        measured = list(self._values)
        stepping = self.open_ended and bool(self._untried) and self._untried[0] < min(self._runs)
        return measured[-1:] if stepping else list(dict.fromkeys(measured[-1:] + measured[:1]))

    def _ends(self) -> list[int]:
        """Each end, or the first that can be measured among ever sparser builds from it."""
        every = [build for build in range(self.size) if build not in self.unavailable]
        ends = []
        for builds in [every[::-1]] if self.open_ended else [every[::-1], every]:
            end = next((b for b in order.sparse(builds) if b not in self._untestable), None)
            if end is not None and end not in self._runs:
                ends.append(end)
        return list(dict.fromkeys(ends))

    def _top_up(self, builds: Iterable[int], runs: int, *, once: bool = False) -> list[int]:
        """The runs that these builds lack, in turns, so a slowing machine affects all alike."""
        short = {build: runs - self._runs[build] for build in builds}
        rounds = range(1 if once else runs)
        return [build for turn in rounds for build, count in short.items() if turn < count]

    def _step_back(self, cheap: Collection[int]) -> list[int]:
        if not self.open_ended or not self._values:
            return []
        for older, newer in self._cuts:
            size = difference(self.samples[older[-1]].level, self.samples[newer[0]].level)
            if not self.direction or size * self.direction > 0:
                return []
        if sum(build < min(self._values) for build in self._runs) >= 2:
            return []  # the repro does not run that far back
        build = order.stride(self.size, self._runs, self._untried, cheap)
        return [] if build is None else [build]

    @property
    def _may_differ(self) -> bool:
        if len(self._outermost) < 2 or not self.noise:
            return False
        new, old = (self.samples[build] for build in self._outermost)
        if isinstance(old.level, str):
            return False
        # So many runs may have been disturbed that they pass for noise, until there are more.
        readings = (value for build in self._outermost for value in self._values[build])
        near = max(NEAR, self.rtol) * min(abs(v) for v in readings if not isinstance(v, str))
        tight = (sample(self._values[build], near).level for build in self._outermost)
        if abs(difference(*tight)) > near:
            return True
        if abs(difference(old.level, new.level)) + 3 * self.noise < self.rtol * abs(old.level):
            return False
        early = min(self._runs[build] for build in self._outermost) < 2 * NOISE_RUNS
        return early or score(old, new, self._everything) > 1

    def _refine(self, before: int, after: int, width: int, cheap: Collection[int]) -> list[int]:
        """The next runs for one step: its two sides first, since a repeat needs no install."""
        if not self._separate(before, after):
            fewest = min(self._runs[before], self._runs[after])
            varies = self.noise or self._everything.strays
            return self._top_up((before, after), min(fewest + 1, PAIR_RUNS)) if varies else []
        if between := [build for build in self._untried if before < build < after]:
            return self._middles(before, after, between, width, cheap)
        return self._in_doubt((before, after), PAIR_RUNS)

    def _middles(
        self, before: int, after: int, between: list[int], count: int, cheap: Collection[int]
    ) -> list[int]:
        place = [0.0, *accumulate(self.gaps)]
        tried, cuts = sorted(self._runs), [before, after]

        def worth(build: int) -> float:
            low = max(cut for cut in cuts if cut < build)
            high = min(cut for cut in cuts if cut > build)
            even = (place[build] - place[low]) * (place[high] - place[build])
            cost = 1 if build in cheap else order.INSTALL
            chance = order.chance_testable(build, tried, self._untestable)
            return even / (place[high] - place[low]) * chance / cost

        for _ in range(min(count, len(between))):
            cuts.append(max((build for build in between if build not in cuts), key=worth))
        return cuts[2:]
