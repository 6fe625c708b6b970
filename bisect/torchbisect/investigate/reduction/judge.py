"""Whether a cut script still shows the same finding, and passes wherever the original did."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from torchbisect.failures import signatures
from torchbisect.failures.signatures.identity import identified, is_users, location, traits
from torchbisect.investigate.reduction.running import Runner, Task, recorded
from torchbisect.investigate.reduction.sides import Side
from torchbisect.model.plans import Probe
from torchbisect.model.records import Outcome, Signature
from torchbisect.probes.probe_queue import CANDIDATE
from torchbisect.reduce import numbers
from torchbisect.reduce.numbers import Difference, Gap, Readings
from torchbisect.reduce.script import Script
from torchbisect.reduce.tree import statements_by_line

SAME = 1e-5  # the relative change of a number that is kept
_LINE = re.compile(rf'/{re.escape(CANDIDATE)}", line (\d+)')


@dataclass(frozen=True)
class Shown:
    """A script that shows the finding, and how."""

    script: Script
    seconds: float  # of its slowest run that ended
    signature: Signature | None = None
    difference: Difference | None = None
    readings: Sequence[Readings] = ()  # by side


@dataclass(frozen=True)
class Refused:
    side: Side
    outcome: Outcome


class Overtaken:
    """It showed the finding, but a smaller script was found before its other runs."""


Verdict = Shown | Refused | Overtaken


def is_own_check(signature: Signature) -> bool:
    found = traits(signature)
    is_raised_here = found.place is not None and is_users(found.place) and found.raised_there
    return signature.kind == "exception" and (found.own_check or is_raised_here)


def is_same_failure(seen: Signature, wanted: Signature) -> bool:
    """The same type from the same place in a library. Cuts move the script's own frames."""
    if seen.kind != wanted.kind or seen.type != wanted.type:
        return False
    if is_own_check(wanted):
        return is_own_check(seen)
    ours, theirs = (
        identified(replace(s, frames=tuple(frame for frame in s.frames if not is_users(frame))))
        for s in (seen, wanted)
    )
    places = [place and location(place) for place in (traits(ours).place, traits(theirs).place)]
    is_there = seen.kind != "exception" or places[0] == places[1]
    return is_there and signatures.same(ours, theirs)


def statements_in(signature: Signature, script: Script, text: str) -> list[int]:
    """The script's that the failure went through, also while compiled. The innermost is last."""
    by_line = statements_by_line(script.tree, text)
    lines = [int(line) for line in _LINE.findall(f"{signature.traceback}\n{signature.message}")]
    lines += [frame.line for frame in signature.frames if frame.file == CANDIDATE]
    return [by_line[line] for line in lines if line in by_line]


def runs_for(rate: float | None, confidence: float) -> int:
    """How many runs of a flaky script would show its failure at least once."""
    return math.ceil(math.log(1 - confidence) / math.log(1 - rate)) if rate and rate < 1 else 1


@dataclass
class Judge:
    runner: Runner
    sides: Sequence[Side]  # the bad one first, and then the cheapest of the others
    signature: Signature | None  # None: the script shows a value
    runs: int = 1
    first_gap: Gap | None = None
    # The best so far, if nothing but its numbers tells the bug from one that a cut has made
    kept: Shown | None = field(default=None, repr=False)

    def trial(
        self,
        script: Script,
        *,
        keeps_numbers: bool = False,
        is_likely: bool = False,
        is_overtaken: Callable[[], bool] = lambda: False,
    ) -> Task[Verdict]:
        watched = numbers.watching_check(script) if self.kept else script
        if self.signature is None:
            verdict = yield from self._of_numbers(script, is_likely, is_overtaken)
        else:
            verdict = yield from self.of_failure(
                watched, watched.text, False, is_likely, is_overtaken
            )
        if not isinstance(verdict, Shown):
            return verdict
        if self.kept and keeps_numbers and not _has_same_numbers(verdict, self.kept):
            return Refused(self.sides[0], Outcome("pass", self.sides[0].trial.base))
        return replace(verdict, script=replace(script, path=verdict.script.path))

    def of_failure(
        self,
        script: Script,
        text: str,
        cold: bool,
        is_likely: bool = False,
        is_overtaken: Callable[[], bool] = lambda: False,
    ) -> Task[Verdict]:
        """`text` is the script's, perhaps formatted."""

        def probes(sides: Sequence[Side], attempt: int) -> list[Probe]:
            return [self.runner.probe(text, script.launch, s, attempt, cold=cold) for s in sides]

        bad, *others = self.sides
        stages = [self.sides] if is_likely else [[bad], others]
        last: dict[Side, Outcome] = {}
        for stage in stages:
            if last and is_overtaken():
                return Overtaken()
            waiting = list(stage)
            for attempt in range(self.runs):
                last |= zip(waiting, (yield probes(waiting, attempt)), strict=True)
                if spoiled := [
                    s
                    for s in waiting
                    if last[s].status != "pass" and not self._found(s, last[s], script, text)
                ]:
                    return Refused(spoiled[0], last[spoiled[0]])
                waiting = [side for side in waiting if last[side].status == "pass"]
            if passing := [side for side in waiting if side.fails]:
                return Refused(passing[0], last[passing[0]])
        signature = self._found(bad, last[bad], script, text)
        assert signature
        path = frozenset(statements_in(signature, script, text))
        readings = [numbers.readings_of(recorded(last[side])) for side in self.sides if self.kept]
        return Shown(replace(script, path=path), _slowest(last), signature, None, readings)

    def _found(self, side: Side, outcome: Outcome, script: Script, text: str) -> Signature | None:
        assert self.signature
        for seen in outcome.signatures if side.fails else ():
            is_at_check = script.check is None or statements_in(seen, script, text)[-1:] == [
                script.check
            ]
            if is_at_check and is_same_failure(seen, self.signature):
                return seen
        return None

    def _of_numbers(
        self, script: Script, is_likely: bool, is_overtaken: Callable[[], bool]
    ) -> Task[Verdict]:
        others = self.sides[1:]
        runs = [(side, 0) for side in self.sides]
        if sum(not side.fails for side in others) < 2:  # a second run shows what varies anyway
            runs.append((others[0], 1))
        stages = [runs] if is_likely else [runs[:1], runs[1:2], runs[2:]]
        ran: dict[tuple[Side, int], Outcome] = {}
        difference = None
        for stage in stages:
            if len(ran) > 1 and is_overtaken():
                return Overtaken()
            probes = [self.runner.probe(script.text, script.launch, *run) for run in stage]
            ran |= zip(stage, (yield probes), strict=True)
            if spoiled := [run for run in stage if ran[run].status != "pass"]:
                return Refused(spoiled[0][0], ran[spoiled[0]])
            readings = [numbers.readings_of(recorded(outcome)) for outcome in ran.values()]
            difference = self._difference([side for side, _ in ran], readings)
            if not readings[0] or (len(ran) > 1 and not difference):
                return Refused(stage[-1][0], ran[stage[-1]])
        slowest = _slowest({side: outcome for (side, _), outcome in ran.items()})
        return Shown(script, slowest, None, difference, readings)

    def _difference(self, sides: Sequence[Side], readings: Sequence[Readings]) -> Difference | None:
        """On the first rank where every side that is to fail differs from all the others."""
        values = dict(enumerate(map(numbers.last_readings, readings)))
        for key in sorted(key for key in values[0] if all(key in each for each in values.values())):
            bad = [values[at][key] for at, side in enumerate(sides) if side.fails]
            good = [values[at][key] for at, side in enumerate(sides) if not side.fails]
            gaps = [numbers.apart(each, good) for each in bad] if good else [None]
            if all(gap and numbers.is_like(gap, self.first_gap or gap) for gap in gaps):
                return Difference(key[1], bad[0], good[0])
        return None


def _slowest(outcomes: dict[Side, Outcome]) -> float:
    ended = (o for o in outcomes.values() if all(s.kind != "timeout" for s in o.signatures))
    return max((outcome.seconds for outcome in ended), default=0.0)


def _has_same_numbers(new: Shown, old: Shown) -> bool:
    if new.signature and old.signature and new.signature.message != old.signature.message:
        return False
    for ours, theirs in zip(new.readings, old.readings, strict=False):
        now, before = numbers.last_readings(ours), numbers.last_readings(theirs)
        if any(
            key not in now or numbers.gap(now[key], before[key]).relative > SAME for key in before
        ):
            return False
    return True
