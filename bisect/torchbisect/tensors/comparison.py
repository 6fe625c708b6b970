"""Goes through two runs' recordings step by step, up to a little past their first difference."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice, zip_longest
from statistics import fmean, median
from typing import NamedTuple

from torchbisect.model.records import MAP_PHASES
from torchbisect.tensors import consistency, recording
from torchbisect.tensors.differences import JUMP, Difference, first_difference
from torchbisect.tensors.matching import MARGIN, QUIET, Cut
from torchbisect.tensors.operators import Origin, origin_of
from torchbisect.tensors.probing import Log
from torchbisect.tensors.readings import EDGES, GRADIENTS, Measurer, Reading, Readings, Why
from torchbisect.tensors.recording import Key, Step
from torchbisect_workers.inside.tensors.protocol import Fact, Record

STEPS_AFTER = 7  # that are still read, to show how a difference grows
BLURRED = 1 / MARGIN  # noise of this share hides even a tensor that is wholly wrong
Heat = dict[tuple[int, str], float]
_ORDER = ("start", "forward", "recompute", "backward", "update")


class Runs(NamedTuple):
    good: Log
    bad: Log
    nudged: Sequence[Log] | None = None  # of the good side. None: every bit must be the same


class Place(NamedTuple):
    difference: Difference
    good: Step  # that shows it
    bad: Step
    origin: Origin | None = None

    @property
    def step(self) -> int:
        return self.difference.step


@dataclass
class Seen:
    """What one side's recording says of itself."""

    steps: int = 0
    epsilon: float = 0.0
    facts: dict[Fact, Record] = field(default_factory=dict)
    losses: list[float | None] = field(default_factory=list)
    gradient_norms: list[float | None] = field(default_factory=list)

    def add(self, step: Step) -> None:
        self.steps, self.epsilon = step.number, max(self.epsilon, step.epsilon)
        of_run: tuple[Fact, ...] = ("seeded", "compiled", "skipped", "stopped", "trouble")
        self.facts.update((name, record) for name in of_run for record in step.facts(name)[:1])
        own = (piece for pieces in step.of_kind("loss").values() for piece in pieces)
        losses = [piece.ordered[0].real if piece.is_finite else math.nan for piece in own]
        self.losses.append(fmean(losses) if losses else None)
        gradients = step.of_kind("applied") or step.of_kind("gradient")
        norms = ({p.bits: p.norm for p in pieces}.values() for pieces in gradients.values())
        self.gradient_norms.append(math.hypot(*chain.from_iterable(norms)) if gradients else None)


@dataclass
class Comparison:
    good: Seen = field(default_factory=Seen)
    bad: Seen = field(default_factory=Seen)
    place: Place | None = None
    clearest: float = 0.0  # the most times its noise that a tensor of that step has moved
    first_bits: Difference | None = None  # where the two stop being equal bit for bit
    steps: int = 0  # that were compared, up to the difference
    tensors: int = 0  # that were computed, since equal weights alone are no agreement
    closest: Reading | None = None  # to differing, among those that agree
    is_blurred: bool = False  # so later steps were not compared
    unmeasured: int = 0  # the step from which the nudged runs give no noise
    passed_over: int = 0  # processes with a model, beside the busiest of each rank
    has_recomputed: bool = False
    left_out: dict[Why, dict[str, None]] = field(default_factory=dict)  # their names
    shards: list[str] = field(default_factory=list)  # parameters that were not taken for replicas
    # For each module, the first to end first: by step and pass, the most times the noise
    heat: dict[str, Heat] = field(default_factory=dict)

    def has(self, fact: Fact) -> bool:
        return fact in self.good.facts or fact in self.bad.facts

    @property
    def epsilon(self) -> float:
        return max(self.good.epsilon, self.bad.epsilon)

    @property
    def goes_on(self) -> bool:
        """Whether both jobs have more steps."""
        return "stopped" in self.good.facts and "stopped" in self.bad.facts

    @property
    def trouble(self) -> str | None:
        """Why tensors were not compared that should have been."""
        if self.unmeasured:
            return f"from step {self.unmeasured} on there is no noise to go by: nudged runs fail"
        fact = self.bad.facts.get("trouble") or self.good.facts.get("trouble")
        return f"some tensors were not recorded: {fact['text']}" if fact else None


def epsilon_of(*logs: Log) -> float:
    """That of the coarsest type in which any of these runs begins."""
    firsts = (step for log in logs for step in islice(recording.steps(log.folder), 1))
    return max((step.epsilon for step in firsts), default=0)


def compare(runs: Runs, *, with_itself: bool = False) -> Comparison:
    """`with_itself`: the two are runs of one job, whose replicas are checked too."""
    found, measurer = Comparison(), Measurer(is_exact=runs.nudged is None)
    replicas = consistency.Replicas() if with_itself else None
    onsets: dict[Key, Place] = {}
    for good, bad, nudged in _side_by_side(runs, found):
        is_past = found.place and good.number > found.place.step + STEPS_AFTER
        if is_past or found.is_blurred or found.unmeasured:
            continue  # the rest is read only for the curves, and for how each side ended
        if nudged is not None and not _reach(nudged, good):
            found.unmeasured = 0 if found.place else good.number
            continue
        readings = measurer.measure(good, bad, nudged or (), _cut(good, bad, runs))
        _add_heat(found, good.number, readings)
        found.is_blurred = not found.place and _is_blurred(readings)
        if found.place or found.is_blurred:
            continue
        _count(found, good.number, readings)
        found.has_recomputed |= any(key.during == "recompute" for key in bad.tensors)
        # A slight rise counts only if it lasts until some tensor is beyond doubt.
        raised = {key for key, reading in readings.by_key.items() if reading.match.times > QUIET}
        onsets = {key: onset for key, onset in onsets.items() if key in raised}
        places = []
        if rise := first_difference(good.number, readings):
            onsets.setdefault(rise.difference.key, Place(rise.difference, good, bad))
            if rise.clearest > MARGIN:
                places.append(next(iter(onsets.values())))
                found.clearest = rise.clearest
        has_error = runs.bad.has_checkpoint_error and not bad.is_complete
        if with_itself or places or has_error:
            own = [consistency.recompute_difference(bad, has_checkpoint_error=has_error)]
            own.append(replicas.difference(bad) if replicas else None)
            # These say more than that two runs differ, so they win a tie.
            places = [*(Place(each, good, bad) for each in own if each), *places]
        found.place = min(places, key=_in_time, default=None)
    found.passed_over = max(recording.other_processes(log.folder) for log in (runs.good, runs.bad))
    found.shards = sorted(replicas.sharded) if replicas else []
    return found


def _in_time(place: Place) -> tuple[int, int]:
    return place.step, _ORDER.index(place.difference.phase)


def closer_look(runs: Runs, known: Difference, *, may_move: bool) -> Place | None:
    """The known difference in runs that recorded more of its step. None if they do not show it.

    With `may_move` they show modules that the earlier runs hid, so it is located afresh.
    """
    measurer, replicas = Measurer(is_exact=runs.nudged is None), consistency.Replicas()
    for good, bad, nudged in _side_by_side(runs, Comparison()):
        readings = measurer.measure(good, bad, nudged or (), _cut(good, bad, runs))
        seen = replicas.difference(bad) if known.reason == "replicas" else None
        if good.number < known.step:
            continue
        if known.reason == "recompute":
            seen = consistency.recompute_difference(
                bad, has_checkpoint_error=runs.bad.has_checkpoint_error
            )
        elif known.reason != "replicas":
            seen = _seen_again(known, readings, may_move)
        if seen is None:
            return None
        origin = origin_of(seen, good, bad, nudged) if seen.has_operator else None
        return Place(seen, good, bad, origin)
    return None


def _seen_again(known: Difference, readings: Readings, may_move: bool) -> Difference | None:
    key, rise = known.key, first_difference(known.step, readings)
    if rise and may_move:
        enough = min(MARGIN, known.match.times / JUMP)
        return rise.difference if rise.clearest > enough else None
    is_same = rise and rise.difference.key == key
    own = rise.difference.reading if rise and is_same else readings.by_key.get(key)
    if own is None or own.match.times <= QUIET:
        return None
    # The earlier figures stand, since more nudged runs were made for them.
    return replace(known, reading=own._replace(match=known.match))


def _side_by_side(
    runs: Runs, found: Comparison
) -> Iterator[tuple[Step, Step, Sequence[Step] | None]]:
    """The steps that both have. Each side's own is noted, also one step beyond the other's end."""
    good, bad = recording.steps(runs.good.folder), recording.steps(runs.bad.folder)
    if first := list(islice(good, 1)):
        good, bad = chain(first, good), recording.renamed_like(first[0], bad)
    others = (recording.steps(log.folder) for log in runs.nudged or ())
    for ours, theirs, *nudged in zip_longest(*map(recording.with_updates, (good, bad, *others))):
        for seen, step in ((found.good, ours), (found.bad, theirs)):
            if step:
                seen.add(step)
        if not (ours and theirs):
            return
        yield ours, theirs, None if runs.nudged is None else list(filter(None, nudged))


def _reach(nudged: Sequence[Step], good: Step) -> bool:
    """Whether a nudged run got as far. A job that checks its own numbers may stop them."""
    whole = [step for step in nudged if not step.facts("trouble") or good.facts("trouble")]
    return any(step.is_complete or not good.is_complete for step in whole)


def _cut(good: Step, bad: Step, runs: Runs) -> Cut:
    if runs.bad.has_failed and not bad.is_complete:
        return "bad"
    return "good" if runs.good.has_failed and not good.is_complete else None


def _is_blurred(readings: Readings) -> bool:
    outputs = [reading.match.noise for reading in readings.of("output")]
    return bool(outputs) and median(outputs) > BLURRED


def _count(found: Comparison, step: int, readings: Readings) -> None:
    learnt = readings.of("applied") or readings.of("gradient")
    counted = [*readings.of(*EDGES), *learnt, *readings.of("update")]
    if not (learnt or readings.of("output", "update")):
        counted = []
    found.tensors += len(counted)
    found.steps = step if counted else found.steps
    agreeing = (r for r in (found.closest, *counted) if r and r.match.times <= MARGIN)
    found.closest = max(agreeing, key=lambda reading: reading.match.times, default=None)
    for key, why in readings.left_out.items():
        if key.kind != "loss" and (key.kind != "gradient" or not readings.of("applied")):
            found.left_out.setdefault(why, {})[key.name] = None


def _add_heat(found: Comparison, step: int, readings: Readings) -> None:
    outputs = sorted(readings.of("output"), key=lambda reading: reading.good[0].time)
    learnt = readings.of("applied") or readings.of(*GRADIENTS)
    for phase, own in zip(MAP_PHASES, (outputs, learnt, readings.of("update")), strict=True):
        for key, each, _, _ in own:
            module = key.name if key.kind == "output" else key.name.rpartition(".")[0]
            row = found.heat.setdefault(module, {})
            row[step, phase] = max(row.get((step, phase), 0.0), each.times)
