"""Where two runs' tensors first differ: the step, then the module, then the operator.

A run is stopped after a few steps. Only if those agree is it run again for more.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import NamedTuple

from torchbisect.failures.printed import Difference, differences_between, output_of
from torchbisect.investigate import messages
from torchbisect.investigate.lab import Lab, Setup
from torchbisect.investigate.targets import is_cost
from torchbisect.model.plans import Probe
from torchbisect.model.records import Finding, FindingKind, Outcome, Stop
from torchbisect.tensors import describing, probing
from torchbisect.tensors.comparison import Comparison, Place, Runs, closer_look, compare
from torchbisect.tensors.probing import log_of
from torchbisect_workers.inside.tensors.protocol import COMPILED, Watch

FIRST_STEPS, GROWTH = 4, 8
# Under so many times the noise, more nudged runs are made, in case a router flipped by chance.
DOUBTFUL = 100


class Pair(NamedTuple):
    """Two sides. If they are one, that run is checked against itself."""

    good: Setup
    bad: Setup
    names: tuple[str, str] = ("the first run", "the second run")

    @property
    def is_one(self) -> bool:
        return self.good == self.bad


class UntestedError(Exception):
    """A run gave no evidence."""

    def __init__(self, stop: Stop) -> None:
        super().__init__(stop.text)
        self.stop = stop


def diverge(lab: Lab, pair: Pair, most_steps: int | None = None) -> Finding:
    """Raises OutOfBudgetError."""
    job = pair.bad.job
    finding = Finding(job.repro.name, job.cell, "inconclusive")
    try:
        return Divergence(lab, pair).finding(finding, most_steps)
    except UntestedError as error:
        return replace(finding, stop=error.stop)


@dataclass
class Divergence:
    lab: Lab
    pair: Pair

    def finding(self, blank: Finding, most_steps: int | None) -> Finding:
        pair, notes = self.pair, list[str]()
        for steps in _horizons(most_steps):
            watch = self._watch(steps)
            good, bad = self._observe(pair, watch)
            found = self._compare(good, bad, watch)
            if found.place or found.is_blurred or found.trouble or not found.goes_on:
                break
        sides = ("", "") if pair.is_one else pair.names
        failure = next(iter((*bad.signatures, *good.signatures)), None)
        good_job = pair.good.job
        finding = replace(
            blank,
            signature=failure,
            before=good.build.label,
            after=bad.build.label,
            before_build=good.build,
            after_build=bad.build,
            compared=describing.compared_of(found, sides, good_job.cell),
        )
        if not found.tensors and not found.place:
            told = self._disturbed(found, watch, (good, bad)) if failure else []
            return replace(
                finding, stop=messages.nothing_compared(failure, found.trouble), notes=tuple(told)
            )
        disturbed = self._disturbed(found, watch, (good, bad))
        place = found.place and self._look_closer(found, found.place, notes)
        notes += messages.of_comparison(found, pair.names, (good, bad), is_one=pair.is_one)
        if place:
            parting = describing.parting_of(place, pair.names)
            return replace(finding, kind="changed", parting=parting, notes=(*notes, *disturbed))
        doubts = [*disturbed, *filter(None, [found.trouble])]
        kind: FindingKind = "inconclusive" if doubts else "no_failure"
        stop = Stop("no_evidence", doubts[0]) if doubts else finding.stop
        return replace(finding, kind=kind, stop=stop, notes=tuple(notes))

    def _watch(self, steps: int) -> Watch:
        """Unseeded ranks draw apart. But other numbers of them could then never be compared."""
        good, bad, _ = self.pair
        return Watch(steps, seeds_by_rank=good.job.ranks == bad.job.ranks)

    # The step and the module

    def _compare(self, good: Outcome, bad: Outcome, watch: Watch) -> Comparison:
        """Bit for bit first. Only two sides that differ in their bits need their noise measured."""
        runs = Runs(log_of(good), log_of(bad))
        found = compare(runs, with_itself=self.pair.is_one)
        if self.pair.is_one or not found.place:
            return found
        epsilon, nudged, first_bits = found.epsilon, list[Outcome](), found.place
        self.lab.say(messages.MEASURING_NOISE)
        for _ in range(2):
            nudged += self._nudge(self.pair.good, watch, epsilon, first=len(nudged) + 1)
            found = compare(runs._replace(nudged=list(map(log_of, nudged))))
            if not found.place or found.clearest > DOUBTFUL:
                break
        return replace(found, first_bits=first_bits.difference)

    # The operator

    def _look_closer(self, found: Comparison, place: Place, notes: list[str]) -> Place:
        """The place with its operator. In compiled code, as fine as the difference still shows."""
        difference, is_compiled = place.difference, found.has("compiled")
        if not difference.has_operator:
            return place
        self.lab.say(messages.RECORDING_OPERATORS)
        is_inside = difference.phase == "forward" and not place.bad.is_renamed
        module = difference.name if is_inside and difference.name != COMPILED else None
        watch = self._watch(difference.step)
        eager = watch._replace(operators=module or "", compiler="off")
        if closer := self._again(eager, found, place):
            if is_compiled:
                notes.append(messages.SHOWS_WITHOUT_COMPILER)
            return closer
        if not is_compiled:
            notes.append(messages.HIDDEN_BY_OPERATORS)
            return place
        split = self._again(watch._replace(compiler="split"), found, place)
        notes.append(messages.NEEDS_COMPILER_SPLIT if split else messages.NEEDS_WHOLE_GRAPH)
        return split or place

    def _again(self, watch: Watch, found: Comparison, place: Place) -> Place | None:
        """Where these runs show the difference, if they do."""
        pair = self.pair
        needs_good = place.difference.reason not in ("recompute", "replicas")
        setups = [_observed(pair.bad, watch)]
        if needs_good:
            setups.append(_observed(pair.good, watch))
        if needs_good and not pair.is_one:
            [job] = probing.nudged(setups[-1].job, found.epsilon, runs=1)
            setups.append(pair.good._replace(job=job))
        bad, *others = map(log_of, self._run(setups, is_repeat=pair.is_one))
        runs = Runs(others[0] if others else bad, bad, others[1:] or None)
        return closer_look(runs, place.difference, may_move=found.has("compiled"))

    # Whether observing changed the run

    def _disturbed(self, found: Comparison, watch: Watch, ran: Sequence[Outcome]) -> list[str]:
        """A sentence for each side that fails or prints otherwise when it is not observed."""
        sides = list(zip(self.pair[:2], self.pair.names, ran, strict=True))
        if self.pair.is_one:
            del sides[1]
        # A job that is stopped early, or given seeds, needs that much of the recorder.
        is_helped = found.has("stopped") or found.has("seeded")
        bare = watch._replace(fingerprints=False)
        setups = [_observed(setup, bare) if is_helped else setup for setup, _, _ in sides]
        told = []
        for (_, name, seen), setup, plain in zip(sides, setups, self._run(setups), strict=True):
            if [s.id for s in seen.signatures] != [s.id for s in plain.signatures]:
                told.append(messages.fails_otherwise(name, plain))
            elif _changed_lines([plain], seen):  # a second run tells what varies anyway
                [again] = self.lab.run([Probe(*setup, attempt=1)])
                lines = _changed_lines([plain, again], seen)
                told += [messages.prints_otherwise(name, each.line.text) for each in lines[:1]]
        return told

    # Running

    def _observe(self, pair: Pair, watch: Watch) -> list[Outcome]:
        return self._run([_observed(side, watch) for side in pair[:2]], is_repeat=pair.is_one)

    def _nudge(self, side: Setup, watch: Watch, epsilon: float, first: int) -> list[Outcome]:
        jobs = probing.nudged(_observed(side, watch).job, epsilon, first=first)
        return self._run([side._replace(job=job) for job in jobs])

    def _run(self, setups: Sequence[Setup], *, is_repeat: bool = False) -> list[Outcome]:
        """Raises UntestedError. With `is_repeat`, they are runs of one setup."""
        probes = [Probe(*setup, attempt=at if is_repeat else 0) for at, setup in enumerate(setups)]
        outcomes = self.lab.run(probes)
        for setup, outcome in zip(setups, outcomes, strict=True):
            if outcome.status in ("skip", "error"):
                raise UntestedError(messages.side_untested(setup.job.cell, outcome))
        return outcomes


def _horizons(most: int | None) -> Iterator[int]:
    steps = FIRST_STEPS
    while most is None or steps < most:
        yield steps
        steps *= GROWTH
    yield most


def _observed(setup: Setup, watch: Watch) -> Setup:
    return setup._replace(job=probing.observed(probing.alone(setup.job), watch))


def _changed_lines(plain: Sequence[Outcome], observed: Outcome) -> list[Difference]:
    """Those that both print, since a run that is stopped may get a little further."""
    found = differences_between(list(map(output_of, plain)), [output_of(observed)])
    return [each for each in found if each.size == "real" and _changes_result(each)]


def _changes_result(difference: Difference) -> bool:
    """Observing costs time and memory, so the numbers that follow such a name may change."""
    if not difference.lines:
        return False
    (old, new), name = difference.lines, ""
    for ours, theirs in zip_longest(old.tokens, new.tokens, fillvalue=""):
        if ours != theirs and not is_cost(name):
            return True
        name = ours if ours[:1].isalpha() else name
    return False
