"""From how a probe's processes ended to pass, fail or skip."""

import signal
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path

from torchbisect.failures import metrics as measures
from torchbisect.failures import output
from torchbisect.failures.logtext import plain
from torchbisect.failures.signatures import dumps
from torchbisect.failures.signatures.compare import distinct
from torchbisect.failures.signatures.identity import digest
from torchbisect.failures.signatures.last_line import last_line
from torchbisect.failures.signatures.launchers import is_messenger
from torchbisect.failures.signatures.roots import (
    SKIP_CODE,
    exit_signature,
    own,
    relays,
    roots,
    victims,
)
from torchbisect.failures.signatures.scan import scan
from torchbisect.failures.signatures.sightings import Sightings, from_the_top
from torchbisect.failures.signatures.unwrap import read_exception
from torchbisect.failures.signatures.victims import is_victim
from torchbisect.model.plans import Metric
from torchbisect.model.records import MetricValue, Signature, Status, SuiteTest
from torchbisect_workers.types import ProbeEnd, RankEnd


@dataclass(frozen=True)
class Verdict:
    status: Status
    signatures: tuple[Signature, ...] = ()
    metrics: dict[str, MetricValue] = field(default_factory=dict)
    reason: str = ""  # of a skip or an error
    tests: dict[str, SuiteTest] = field(default_factory=dict)
    series: dict[str, bytes] = field(default_factory=dict)
    units: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class _Reading:
    """What one process's end says."""

    failures: Sequence[Signature] = ()
    victims: Sequence[Signature] = ()
    skip: str | None = None


def judge(end: ProbeEnd, folder: Path, metrics: Sequence[Metric] = ()) -> Verdict:
    ends = sorted(end.ranks, key=lambda one: -1 if one.rank is None else one.rank)
    logs = list(dict.fromkeys(one.log for one in ends))
    blocks = (output.blocks(folder, log) for log in logs)
    printed = measures.read(blocks, metrics, [one.exception for one in ends])
    values = {"seconds": end.seconds, "peak_rss_mib": end.peak_rss_mib, **printed.last}
    is_whole = all(output.is_whole(folder, log) for log in logs)
    if end.ending == "memory":
        return Verdict("fail", (_killed_for_memory(end.peak_rss_mib),), values)
    if end.ending == "exited" and all(one.code == 0 for one in ends):
        failures = tuple(map(measures.nan_failure, sorted(printed.not_numbers)))
        if metrics and not failures and not is_whole:
            return Verdict("error", reason=output.TOO_LONG)
        return Verdict(
            "fail" if failures else "pass",
            failures,
            values,
            series=printed.series,
            units=printed.units,
        )

    # The processes of a command share its log, which is read once.
    timed_out, shared = end.ending == "timeout", len(logs) < len(ends)
    readings, unread = [], set(logs)
    for one in sorted((one for one in ends if one.code != 0), key=_needs_no_log):
        log = output.read_text(folder, one.log) if one.log in unread else ""
        whole = output.blocks(folder, one.log) if one.log in unread else ()
        unread.discard(one.log)
        readings.append(_reading(one, log, whole, timed_out, shared))
    if found := [signature for reading in readings for signature in reading.failures]:
        return Verdict("fail", tuple(distinct(found)), values)
    if reasons := [reading.skip for reading in readings if reading.skip is not None]:
        if not is_whole:  # another rank may have failed in what is lost
            return Verdict("error", reason=output.TOO_LONG)
        return Verdict("skip", (), values, reasons[0] or f"the repro exited with {SKIP_CODE}")
    if end.ending == "timeout":
        return Verdict("fail", tuple(dumps.hangs(ends, end.seconds)), values)
    found = distinct(signature for reading in readings for signature in reading.victims)
    return Verdict("fail", tuple(found) or (dumps.crash("SIGTERM"),), values)


def _needs_no_log(end: RankEnd) -> bool:
    return bool(end.exception) or (end.code is None and end.rank is not None)


def _killed_for_memory(peak: float) -> Signature:
    message = f"killed for memory: it had reached {peak:.0f} MiB, and the node was running out"
    return Signature(digest("signal", "memory"), "signal", "KilledForMemory", message)


def _reading(
    end: RankEnd, log: str, whole: Iterable[str], timed_out: bool, shared: bool
) -> _Reading:
    """`log` gives its last words, and `whole` its failures, which may be in a long one's middle."""
    if end.code == SKIP_CODE:
        return _Reading(skip=last_line(log))
    raised = read_exception(plain(end.exception))
    if raised and not any(map(is_messenger, raised)):
        reading = _sorted(raised)
    elif end.code is None or (timed_out and end.stack):
        reading = _still_running(scan(whole), log) if timed_out else _Reading()
    elif end.code < 0:
        crash = _crash(-end.code, scan(whole))
        # NCCL may number the process within one of its groups.
        reading = _sorted([crash if end.rank is None else replace(crash, ranks=())])
    else:
        seen = scan(chain(whole, [end.exception]))
        reading = _exited(end.code, seen, log, end.rank if shared else None)
    return replace(
        reading,
        failures=[_of_rank(signature, end.rank) for signature in reading.failures],
        victims=[_of_rank(signature, end.rank) for signature in reading.victims],
    )


def _of_rank(signature: Signature, rank: int | None) -> Signature:
    return signature if signature.ranks or rank is None else replace(signature, ranks=(rank,))


def _sorted(signatures: Sequence[Signature]) -> _Reading:
    return _Reading(own(signatures), list(filter(is_victim, signatures)))


def _crash(number: int, seen: Sightings) -> Signature:
    name = dumps.signal_name(number)
    dumped = [found for found in seen.of("crash") if found.type == name]
    return dumped[-1] if dumped else dumps.crash(name)


def _still_running(seen: Sightings, log: str) -> _Reading:
    """The failures or skip of the children of a process that was stopped at the time limit."""
    found = [
        signature
        for signature in roots(seen)
        # The abort is our own, and a traceback that was printed by hand ended nothing.
        if signature.type != "SIGABRT"
        and (signature.ranks or signature.kind == "signal" or _ended_a_child(signature, seen))
    ]
    return _Reading(found, skip=_skip(seen, log))


def _ended_a_child(signature: Signature, seen: Sightings) -> bool:
    if not from_the_top(signature):
        return False
    return bool(seen.exits) or signature.frames[0].function == "_bootstrap"


def _exited(code: int, seen: Sightings, log: str, own_rank: int | None) -> _Reading:
    """Why a process failed or skipped, read from its log because it gave only an exit code.

    With `own_rank`, other ranks wrote there too, and their loss of a peer does not explain it.
    """
    if found := roots(seen):
        return _Reading(found)
    codes = {rank: code for rank, code in seen.exits.items() if code > 0 and code != SKIP_CODE}
    lost = [v for v in victims(seen) if own_rank is None or own_rank in (v.ranks or [own_rank])]
    for rank in {rank for signature in lost for rank in signature.ranks}:
        codes.pop(rank, None)
    if (skip := _skip(seen, log)) is not None and (lost or not codes):
        return _Reading(skip=skip)
    if found := own(seen.of("logged"))[-1:] or own(seen.of("mention"))[-1:]:
        return _Reading(found)
    if lost and not any(rank is not None or reported != 1 for rank, reported in codes.items()):
        return _Reading(victims=lost)
    if found := relays(seen)[-1:]:
        return _Reading(found)
    if code - 128 in (signal.SIGSEGV, signal.SIGABRT, signal.SIGKILL, signal.SIGBUS, signal.SIGILL):
        return _Reading([dumps.crash(dumps.signal_name(code - 128))])  # as a shell reports it
    ended = codes.items() or [(own_rank, code)]
    return _Reading([exit_signature(code, last_line(log, rank), rank) for rank, code in ended])


def _skip(seen: Sightings, log: str) -> str | None:
    ranks = [rank for rank, code in seen.exits.items() if code == SKIP_CODE]
    return last_line(log, ranks[0]) if ranks else None
