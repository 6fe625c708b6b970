"""From one step's readings to the place that is to blame. No I/O."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from torchbisect.model.records import Phase
from torchbisect.tensors.matching import (
    MARGIN,
    QUIET,
    Gap,
    Match,
    is_laid_alike,
    is_same_factor,
    match,
)
from torchbisect.tensors.readings import EDGES, Reading, Readings
from torchbisect.tensors.recording import Key, is_within

JUMP = 3  # times all that came before it, for a slight difference to be where a clear one began

Reason = Literal[
    # The runs were not given the same, so no module is to blame.
    "weights",
    "data",
    "dice",
    # In the forward
    "output",
    "input",  # so it is the caller's own code
    "loss",  # the model's outputs agree, so it is the labels or the code of the loss
    "wiring",  # a module is handed another module's output than on the good side
    "unreduced",  # an output that is only this rank's term of a sum
    "recompute",
    # After it
    "gradient",
    "unreduced_gradient",
    "no_gradient",  # on one side
    "adjusted",  # a gradient that agreed when the backward ended, and not at the step
    "update",
    "replicas",
]
PHASES: dict[Reason, Phase] = {
    "weights": "start",
    "data": "start",
    "recompute": "recompute",
    "gradient": "backward",
    "unreduced_gradient": "backward",
    "no_gradient": "backward",
    "adjusted": "update",
    "update": "update",
}


@dataclass(frozen=True)
class Difference:
    step: int
    reason: Reason
    name: str | None  # None if it is every parameter's, or no module's
    reading: Reading
    count: int = 1  # of the parameters that differ in the same phase
    among: int = 1
    sources: tuple[str, ...] = ()  # of `wiring`: the module that feeds it on each side

    @property
    def key(self) -> Key:
        return self.reading.key

    @property
    def match(self) -> Match:
        return self.reading.match

    @property
    def phase(self) -> Phase:
        if self.reason == "replicas":
            by_kind: dict[str, Phase] = {
                "start": "start",
                "applied": "backward",
                "weight": "update",
            }
            return by_kind.get(self.reading.key.kind, "forward")
        return PHASES.get(self.reason, "forward")

    @property
    def has_operator(self) -> bool:
        """Whether one of the model's operators may be to blame."""
        if self.reason in ("dice", "wiring", "update") or self.phase == "start":
            return False
        return self.name is not None or self.phase != "backward"


class Rise(NamedTuple):
    difference: Difference
    clearest: float  # the most times its noise that any tensor of the step has moved


def first_difference(step: int, found: Readings) -> Rise | None:
    """Where the step's readings first rise.

    In 16 bits an error may be only a few times the noise where it is made, and clear further on.
    """
    forward = sorted(found.of(*EDGES), key=lambda reading: reading.match.time)
    gradients, updates = _gradients(found), found.of("update")
    ordered = [*found.of("start"), *forward, *gradients, *updates]
    earlier = 0.0
    for first in ordered:
        if first.match.times > min(MARGIN, max(QUIET, JUMP * earlier)):
            break
        earlier = max(earlier, first.match.times)
    else:
        return None
    if first.key.kind in EDGES:
        difference = _in_forward(step, first, forward)
    elif first.key.kind == "start":
        difference = _of_parameters(step, "weights", found.of("start"))
    elif first.key.kind == "update":
        difference = _of_parameters(step, "update", updates)
    elif loss := _wrong_loss(found):
        difference = Difference(step, "loss", None, loss)
    else:
        difference = _in_backward(step, gradients, found)
    return Rise(difference, max(reading.match.times for reading in ordered))


def _in_forward(step: int, first: Reading, forward: Sequence[Reading]) -> Difference:
    key, record = first.key, first.good[0].record
    if key.kind == "input" and record["caller"] is None and not record["computed"]:
        return Difference(step, "data", None, first)
    ours, theirs = (
        {p.record.get("drew") for p in side} - {None} for side in (first.good, first.bad)
    )
    if ours and theirs and ours != theirs:
        return Difference(step, "dice", None, first)
    before = list(forward[: forward.index(first)])
    terms: list[Reading] = []
    while before and before[-1].match.layout == "summed":
        terms.insert(0, before.pop())
    # One term is no fault if its caller reduces it. It is if the caller hands it on, or uses it.
    if terms and (len(terms) > 1 or key.kind == "input") and terms[0].key.kind == "output":
        return Difference(
            step, "unreduced", terms[0].key.name, terms[0]._replace(match=first.match)
        )
    if key.kind == "input":
        sources = _source(first, forward, "good"), _source(first, forward, "bad")
        if sources[0] and sources[1] and sources[0] != sources[1]:
            return Difference(step, "wiring", key.name, first, sources=(sources[0], sources[1]))
        return Difference(step, "input", record["caller"], first)
    return Difference(step, "output", key.name, first)


def _wrong_loss(found: Readings) -> Reading | None:
    """Ranks and microbatches may each weigh theirs differently, so it only explains a gradient."""
    losses = (loss for loss in found.of("loss") if is_laid_alike(loss.good, loss.bad))
    is_scaled = _usual_factor(_gradients(found)) is not None
    return next((loss for loss in losses if loss.match.times > MARGIN and not is_scaled), None)


def _source(given: Reading, forward: Sequence[Reading], side: Literal["good", "bad"]) -> str | None:
    """The other module that returned this very tensor on that side."""
    bits = getattr(given, side)[0].bits
    for reading in forward:
        is_other = reading.key.kind == "output" and not is_within(reading.key.name, given.key.name)
        if is_other and any(piece.bits == bits for piece in getattr(reading, side)):
            return reading.key.name
    return None


def _gradients(found: Readings) -> list[Reading]:
    """One for each parameter, in the order in which the backward makes them.

    What the optimizer is given decides. When the backward ends, a job may yet reduce or scale them.
    """
    chosen = {reading.key.name: reading for reading in found.of("applied")}
    updates = {reading.key.name: reading.match.times for reading in found.of("update")}
    for reading in found.of("gradient"):
        if updates.get(reading.key.name, MARGIN) > QUIET:
            chosen.setdefault(reading.key.name, reading)
    began = {reading.key.name: reading.match.time for reading in reversed(found.of("input"))}

    def first_use(reading: Reading) -> float:
        name = reading.key.name
        while name and name not in began:
            name = name.rpartition(".")[0]
        return began.get(name, 0)

    return sorted(chosen.values(), key=first_use, reverse=True)


def _in_backward(step: int, gradients: Sequence[Reading], found: Readings) -> Difference:
    differing = _differing(gradients)
    at_end = {reading.key.name: reading.match for reading in found.of("gradient")}
    limit, usual = _limit(gradients), _usual_factor(gradients)

    def was_right(reading: Reading) -> bool:
        return reading.key.name in at_end and at_end[reading.key.name].times <= limit

    if len(set(map(was_right, gradients))) > 1:  # so a shared factor was there before any clipping
        usual = None
    # Clipping spreads one wrong gradient to all the others, as a factor that they share.
    first = min(differing, key=lambda r: (was_right(r), is_same_factor(usual, r.match.factor)))
    terms = [reading for reading in differing if _is_unreduced(reading)]
    is_general = len(terms) == len(gradients) or is_same_factor(usual, first.match.factor)
    reason: Reason = "gradient"
    if not all(any(piece.norm for piece in side) for side in (first.good, first.bad)):
        reason = "no_gradient"
    elif first in terms:
        reason = "unreduced_gradient"
    elif was_right(first) and at_end[first.key.name].layout != "summed":
        reason = "adjusted"
    unclipped = found.by_key.get(first.key._replace(kind="gradient"))
    if reason == "gradient" and first.match.factor and unclipped and unclipped.match.factor:
        first = unclipped  # its factor is the fault's own
    name = None if is_general and len(gradients) > 1 else first.key.name
    return Difference(step, reason, name, first, len(differing), len(gradients))


def _usual_factor(gradients: Sequence[Reading]) -> float | None:
    """The factor that most gradients have, if none of them is right."""
    factors = [reading.match.factor for reading in gradients]
    for factor in filter(None, factors):
        if 2 * sum(is_same_factor(factor, other) for other in factors) > len(factors):
            half = abs(factor - 1) / 2
            is_any_right = any(max(m.relative, MARGIN * m.noise) < half for _, m, _, _ in gradients)
            return None if is_any_right else factor
    return None


def _is_unreduced(reading: Reading) -> bool:
    noise = reading.match.noise
    as_terms = match(reading.good, reading.bad, Gap(noise, noise, noise), terms="ranks")
    return as_terms is not None and as_terms.layout == "summed"


def _of_parameters(step: int, reason: Reason, readings: Sequence[Reading]) -> Difference:
    differing = _differing(readings)
    first = differing[0] if reason == "weights" else max(differing, key=lambda r: r.match.times)
    found = Difference(step, reason, first.key.name, first, len(differing), len(readings))
    if reason == "weights":  # vectors often start as ones or zeros, which agree under any seed
        matrices = [reading for reading in readings if reading.good[0].rows > 1]
        is_general = 2 * sum(r.match.times > MARGIN for r in matrices) > max(len(matrices), 2)
    else:
        is_general = 2 * len(differing) > max(len(readings), 2)
    return replace(found, name=None) if is_general else found


def limit_for(clearest: float) -> float:
    """Beyond which the other tensors of a known difference count: the margin, or less."""
    return min(MARGIN, max(QUIET, clearest / JUMP))


def _limit(readings: Sequence[Reading]) -> float:
    return limit_for(max(reading.match.times for reading in readings))


def _differing(readings: Sequence[Reading]) -> list[Reading]:
    limit = _limit(readings)
    return [reading for reading in readings if reading.match.times > limit]
