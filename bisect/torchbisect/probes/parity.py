"""Holds a cell to its baseline: the runs that this takes, and what they make of its outcome."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

from torchbisect.failures.metrics import parity_failure, tensor_failure
from torchbisect.model.plans import Job, Probe
from torchbisect.model.records import Outcome, Signature, Status, cell_text
from torchbisect.tensors import probing
from torchbisect.tensors.probing import Log, log_of


def references(probe: Probe) -> list[Probe]:
    """Its baseline, and for tensors that one's nudged runs: in 32 bits, and then in 16.

    Which of those a cell needs is not known before it has run. All cells and repeats share them.
    """
    if (baseline := probe.job.baseline) is None:
        return []
    runs = [replace(probe, job=baseline)]
    if probe.job.record == "tensors":
        for epsilon in (probing.FLOAT32, probing.BFLOAT16):
            jobs = probing.nudged(baseline, epsilon)
            runs += [Probe(job, probe.build, fresh=probe.fresh) for job in jobs]
    return runs


def judged(job: Job, outcomes: Sequence[Outcome]) -> Outcome:
    """The cell's outcome, given its own run and its references'."""
    own = outcomes[0]
    if job.check:
        return job.check(own)
    if len(outcomes) == 1 or own.status != "pass" or job.baseline is None:
        return own
    baseline, cell = outcomes[1], job.baseline.cell
    missing = [each.metric for each in job.repro.parity if each.metric not in baseline.metrics]
    if missing or baseline.status != "pass":
        what = missing[0] if missing else "result"
        reason = f"its baseline ({cell_text(cell)}) gave no {what} to compare"
        status: Status = "error" if baseline.status in ("error", "pass") else "skip"
        return replace(own, status=status, reason=reason)
    if job.record == "tensors":
        own = held_to(baseline, own, outcomes[2:], f"the baseline cell ({cell_text(cell)})")
    of_metrics = (parity_failure(each, own, baseline, cell) for each in job.repro.parity)
    failures = (*own.signatures, *filter(None, of_metrics))
    return replace(own, status="fail", signatures=failures) if failures else own


def held_to(good: Outcome, own: Outcome, nudged: Sequence[Outcome], whose: str) -> Outcome:
    """The outcome, which fails if its tensors differ. `nudged` are those of `references`."""
    if errors := [each.reason for each in nudged if each.status == "error"]:
        return replace(own, status="error", reason=f"the noise was not measured: {errors[0]}")
    status, said = _verdict(log_of(good), log_of(own), tuple(map(log_of, nudged)), whose)
    if isinstance(said, Signature):
        return replace(own, status=status, signatures=(said,))
    return replace(own, status=status, reason=said)


@lru_cache(maxsize=256)  # the prober asks about each run several times
def _verdict(
    good: Log, own: Log, nudged: tuple[Log, ...], whose: str
) -> tuple[Status, Signature | str]:
    """With its failure, or why there is no verdict, or how far a pass goes."""
    from torchbisect.tensors import comparison, describing  # most commands compare no tensors

    wide, narrow = nudged[: probing.NUDGED_RUNS], nudged[probing.NUDGED_RUNS :]
    is_narrow = probing.is_narrow(comparison.epsilon_of(good, own))
    found = comparison.compare(comparison.Runs(good, own, narrow if is_narrow else wide))
    if found.place:
        parting = describing.parting_of(found.place, (whose, "this cell"))
        assert parting.tensor
        return "fail", tensor_failure(parting.where, parting.tensor, whose)
    if found.trouble or not found.tensors:
        return "error", found.trouble or f"it has no tensor in common with {whose}"
    return "pass", describing.extent(found)
