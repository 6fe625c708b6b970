"""Whether a run's outcome is spoiled by something other than the build, and what to do. No I/O."""

from dataclasses import replace
from typing import NamedTuple

from torchbisect.failures.machine import ADVICE, trouble_in
from torchbisect.model.records import Outcome


class Caution(NamedTuple):
    """How a run is launched, beyond what its probe asks."""

    alone: bool = False
    cold: bool = False

    def plus(self, other: "Caution") -> "Caution":
        return Caution(self.alone or other.alone, self.cold or other.cold)


class Retry(NamedTuple):
    caution: Caution
    why: str
    lasting: bool  # the repro's other probes would meet the same trouble


def verdict(outcome: Outcome, had: Caution) -> Outcome | Retry:
    """The outcome, an error in its place, or a more careful launch that may avoid the trouble."""
    if not (found := trouble_in(outcome.signatures)):
        return outcome
    trouble, signature = found
    if trouble == "port":
        return (
            outcome if had.alone else Retry(Caution(alone=True), "a port was in use", lasting=True)
        )
    if trouble == "fork" and outcome.launcher == "warm":
        return Retry(Caution(cold=True), ADVICE[trouble], lasting=True)
    if trouble != "fork" and not (had.alone and outcome.launcher == "cold"):
        return Retry(Caution(alone=True, cold=True), ADVICE[trouble], lasting=False)
    said = signature.message.strip().partition("\n")[0][:200]
    return _error(outcome, f"{ADVICE[trouble]}: {signature.type}: {said}")


def _error(outcome: Outcome, reason: str) -> Outcome:
    return replace(outcome, status="error", reason=reason, signatures=(), metrics={}, tests={})
