"""Whether a cut script still shows the same finding, and passes wherever the original did."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

from torchbisect.failures import signatures
from torchbisect.failures.signatures.identity import identified, is_users, location, traits
from torchbisect.investigate.reduction.running import Runner, Task, recorded
from torchbisect.investigate.reduction.sides import Side
from torchbisect.model.records import Finding, Frame, Outcome, Signature
from torchbisect.probes.probe_queue import CANDIDATE
from torchbisect.reduce import numbers
from torchbisect.reduce.numbers import Difference, Gap, Readings
from torchbisect.reduce.script import Script
from torchbisect.reduce.tree import statements_by_line
from torchbisect.search.bisection import runs_to_clear
from torchbisect.search.posterior import Count

SAME = 1e-5  # the relative change of a number that is kept
_ASSERTION = Signature("", "exception", "AssertionError", "", frames=(Frame(CANDIDATE, ""),))
_LINE = re.compile(rf'/{re.escape(CANDIDATE)}", line (\d+)')


Ran = dict[tuple[Side, int], Outcome]  # by side and attempt


@dataclass(frozen=True)
class Shown:
    """A script that shows the finding, on the sides that it has run on."""

    script: Script
    ran: Ran
    signature: Signature | None = None
    difference: Difference | None = None

    @property
    def seconds(self) -> float:
        """Of its slowest run that ended."""
        ended = (o for o in self.ran.values() if all(s.kind != "timeout" for s in o.signatures))
        return max((outcome.seconds for outcome in ended), default=0.0)


@dataclass(frozen=True)
class Refused:
    side: Side
    outcome: Outcome


Verdict = Shown | Refused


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
    ours, theirs = _in_the_library(seen), _in_the_library(wanted)
    places = [place and location(place) for place in (traits(ours).place, traits(theirs).place)]
    is_there = seen.kind != "exception" or places[0] == places[1]
    return is_there and signatures.same(ours, theirs)


def _in_the_library(signature: Signature) -> Signature:
    """With only the frames below the script's last. One above, as a decorator's, may be cut."""
    below = takewhile(lambda frame: not is_users(frame), reversed(signature.frames))
    return identified(replace(signature, frames=tuple(below)[::-1]))


def statements_in(signature: Signature, script: Script, text: str) -> list[int]:
    """The script's that the failure went through, also while compiled. The innermost is last."""
    by_line = statements_by_line(script.tree, text)
    lines = [int(line) for line in _LINE.findall(f"{signature.traceback}\n{signature.message}")]
    lines += [frame.line for frame in signature.frames if frame.file == CANDIDATE]
    return [by_line[line] for line in lines if line in by_line]


def runs_for(finding: Finding | None, confidence: float) -> int:
    """How many passes clear a side. A flaky failure needs as many as in its search."""
    if not (finding and finding.failure_rate):
        return 1
    seen = [probe for step in finding.trail if "target" in step.probes for probe in step.probes]
    return runs_to_clear(Count(seen.count("target"), seen.count("pass")), confidence)


@dataclass(frozen=True)
class Judge:
    runner: Runner
    sides: Sequence[Side]  # the bad one first, and then the cheapest of the others
    signature: Signature | None  # None: the script shows a value
    runs: int = 1  # of a side, before a flaky failure counts as absent
    first_gap: Gap | None = None
    # If the good side is another cell, only its numbers tell the bug from one that a cut has made.
    keeps_numbers: bool = False

    def screen(self, script: Script) -> Task[Verdict]:
        """On the fewest sides that can show the finding. Most cuts that fail do so here."""
        if self.keeps_numbers:
            return (yield from self.whole(script))
        verdict = yield from self._on(self.sides[:1], Shown(script, {}))
        if isinstance(verdict, Shown) and not self.signature:
            return (yield from self._on(self.sides[1:2], verdict))
        return verdict

    def verify(self, shown: Shown) -> Task[Verdict]:
        """On the rest."""
        return self._on(self.sides, shown)

    def whole(self, script: Script) -> Task[Verdict]:
        return self._on(self.sides, Shown(script, {}))

    def cold(self, script: Script, text: str) -> Task[Verdict]:
        """`text` is the script as it is handed over, which ends in a failure of some kind."""
        judge = replace(self, signature=self.signature or _ASSERTION)
        return judge._of_failure(self.sides, Shown(script, {}), script, text, cold=True)

    def _on(self, sides: Sequence[Side], shown: Shown) -> Task[Verdict]:
        if self.signature is None:
            return self._of_numbers(sides, shown)
        script = numbers.watching_check(shown.script) if self.keeps_numbers else shown.script
        return self._of_failure(sides, shown, script, script.text, cold=False)

    def _of_failure(
        self, sides: Sequence[Side], shown: Shown, script: Script, text: str, *, cold: bool
    ) -> Task[Verdict]:
        ran, signature = dict(shown.ran), shown.signature
        waiting = [side for side in sides if (side, 0) not in ran]
        for attempt in range(self.runs):
            probes = [
                self.runner.probe(text, script.launch, s, attempt, cold=cold) for s in waiting
            ]
            for side, outcome in zip(waiting, (yield probes), strict=True):
                ran[side, attempt] = outcome
                found = self._found(outcome, script, text) if side.fails else None
                if outcome.status != "pass" and not found:
                    return Refused(side, outcome)
                if side is self.sides[0]:
                    signature = found
            waiting = [side for side in waiting if ran[side, attempt].status == "pass"]
        if passing := [side for side in waiting if side.fails]:
            return Refused(passing[0], ran[passing[0], 0])
        assert signature
        if shown.signature:
            return replace(shown, ran=ran)
        path = frozenset(statements_in(signature, script, text))
        return Shown(replace(shown.script, path=path), ran, signature)

    def _found(self, outcome: Outcome, script: Script, text: str) -> Signature | None:
        assert self.signature
        for seen in (each for each in outcome.signatures if is_same_failure(each, self.signature)):
            if script.check is None or script.check in statements_in(seen, script, text)[-1:]:
                return seen
        return None

    def _of_numbers(self, sides: Sequence[Side], shown: Shown) -> Task[Verdict]:
        script, runs = shown.script, [(side, 0) for side in sides]
        if sides is self.sides and sum(not side.fails for side in sides) < 2:
            runs.append((sides[1], 1))  # a second run shows what varies anyway
        runs = [run for run in runs if run not in shown.ran]
        outcomes = yield [self.runner.probe(script.text, script.launch, *run) for run in runs]
        ran = shown.ran | dict(zip(runs, outcomes, strict=True))
        readings = [numbers.readings_of(recorded(outcome)) for outcome in ran.values()]
        for (side, _), outcome, read in zip(ran, ran.values(), readings, strict=True):
            if outcome.status != "pass" or not read:
                return Refused(side, outcome)
        difference = self._difference([side for side, _ in ran], readings)
        if len(ran) > 1 and not difference:
            return Refused(self.sides[0], ran[self.sides[0], 0])
        return Shown(script, ran, None, difference)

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


def has_same_numbers(new: Shown, old: Shown) -> bool:
    if new.signature and old.signature and new.signature.message != old.signature.message:
        return False
    for run in old.ran.keys() & new.ran.keys():
        now, before = (
            numbers.last_readings(numbers.readings_of(recorded(each.ran[run])))
            for each in (new, old)
        )
        if any(
            key not in now or numbers.gap(now[key], before[key]).relative > SAME for key in before
        ):
            return False
    return True
