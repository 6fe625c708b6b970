"""From how a probe ended to pass, fail or skip, for the cell and for each of its tests."""

import re
import signal
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from pathlib import Path

from torchbisect.failures import metrics as measures
from torchbisect.failures.logs import (
    TOO_LONG,
    is_log_whole,
    log_blocks,
    log_text,
    parse_line,
    plain_text,
)
from torchbisect.failures.signatures.compare import distinct, one_for_each_id, same
from torchbisect.failures.signatures.exits import (
    crash_signature,
    hang_signatures,
    is_messenger,
    signal_name,
)
from torchbisect.failures.signatures.identity import digest, identified, is_victim
from torchbisect.failures.signatures.roots import (
    exit_signature,
    own,
    relays,
    roots,
    victims,
)
from torchbisect.failures.signatures.scan import scan
from torchbisect.failures.signatures.sightings import Sightings, from_the_top
from torchbisect.failures.signatures.unwrap import read_exception
from torchbisect.model.plans import Metric
from torchbisect.model.records import MetricValue, Signature, Status, SuiteTest
from torchbisect.plumbing.grouping import grouped
from torchbisect_workers.inside.protocol import SKIP_CODE
from torchbisect_workers.inside.pytest_ids import Patterns
from torchbisect_workers.redact import redact
from torchbisect_workers.types import ProbeEnd, RankEnd, RanTest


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
    blocks = (log_blocks(folder, log) for log in logs)
    printed = measures.read(blocks, metrics, [one.exception for one in ends])
    values = {"seconds": end.seconds, "peak_rss_mib": end.peak_rss_mib, **printed.last}
    is_whole = all(is_log_whole(folder, log) for log in logs)
    if end.ending == "memory":
        return Verdict("fail", (_killed_for_memory(end.peak_rss_mib),), values)
    if end.ending == "exited" and all(one.code == 0 for one in ends):
        failures = tuple(map(measures.nan_failure, sorted(printed.not_numbers)))
        if metrics and not failures and not is_whole:
            return Verdict("error", reason=TOO_LONG)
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
        log = log_text(folder, one.log) if one.log in unread else ""
        whole = log_blocks(folder, one.log) if one.log in unread else ()
        unread.discard(one.log)
        readings.append(_reading(one, log, whole, timed_out, shared))
    if found := [signature for reading in readings for signature in reading.failures]:
        return Verdict("fail", tuple(distinct(found)), values)
    if reasons := [reading.skip for reading in readings if reading.skip is not None]:
        if not is_whole:  # another rank may have failed in what is lost
            return Verdict("error", reason=TOO_LONG)
        return Verdict("skip", (), values, reasons[0] or f"the repro exited with {SKIP_CODE}")
    if end.ending == "timeout":
        return Verdict("fail", tuple(hang_signatures(ends, end.seconds)), values)
    found = distinct(signature for reading in readings for signature in reading.victims)
    return Verdict("fail", tuple(found) or (crash_signature("SIGTERM"),), values)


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
    raised = read_exception(plain_text(end.exception))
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
    name = signal_name(number)
    dumped = [found for found in seen.of("crash") if found.type == name]
    return dumped[-1] if dumped else crash_signature(name)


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
        return _Reading([crash_signature(signal_name(code - 128))])  # as a shell reports it
    ended = codes.items() or [(own_rank, code)]
    return _Reading([exit_signature(code, last_line(log, rank), rank) for rank, code in ended])


def _skip(seen: Sightings, log: str) -> str | None:
    ranks = [rank for rank, code in seen.exits.items() if code == SKIP_CODE]
    return last_line(log, ranks[0]) if ranks else None


# The last thing that a repro itself printed, which names an exit that has no traceback.

# Not the repro's own words: warnings with their source line, and what launchers print.
_NOISE = re.compile(
    r"\S+:\d+: \w*Warning: |\s*warnings\.warn|\*{10,}|\+ |\[INFO\]|\[WARNING\]|\[ERROR\] \[launch"
    r"|Setting OMP_NUM_THREADS|\[Gloo\] |make(?:\[\d+\])?: \*\*\*|srun: "
)
_TRACEBACK_START = re.compile(r"Traceback \(most recent call last\):|Fatal Python error")
# A rule, or a box's edge, which may hold a title.
_BORDER = re.compile(r"[\u2500-\u259f\s=*#~_+|-]+$|[╭╰┌└┏┗╔╚├┡][─━═].*|\+[-=]{2}.*[-=]\+$")
_ROW = re.compile(r"[│┃║|](.*)[│┃║|]$")


def last_line(log: str, rank: int | None = None) -> str:
    """The last line of the repro's own, or the text of its last box."""
    last, after_warning, in_box = "", False, False
    in_traceback: set[str] = set()
    for line in map(parse_line, log[-200_000:].split("\n")):
        text = line.text
        if _TRACEBACK_START.match(text):
            in_traceback.add(line.source)
        elif line.source in in_traceback:
            if text and not text[0].isspace():
                if "ChildFailedError" in text:  # torchrun's summary follows
                    break
                in_traceback.remove(line.source)
        elif text and not line.level and (rank is None or line.rank in (None, rank)):
            noise, bare = bool(_NOISE.match(text)), text.strip()
            if _BORDER.match(bare):
                in_box = in_box and not bare.strip("│┃║| ")
            elif row := _ROW.match(bare):
                last, in_box = f"{last[:1000] if in_box else ''} {row[1].strip()}".strip(), True
            elif not noise and not (after_warning and text[0].isspace()):
                last, in_box = bare, False
            after_warning = noise
    return redact(last)[:1000]


# From what a suite's processes told of their tests to each test's result, and the cell's.

TOLD_IN_FULL = 5  # tests with one signature; the others keep no traceback
# A test that had run for less of the time limit than this was only the last of a slow suite.
HANG_SHARE = 0.1
_MAKE_FAILED = re.compile(r"^g?make\S*: \*\*\*", re.MULTILINE)
_STATED = re.compile(r"(?:([\w.]+): )?(.*?)(?:\n\n|$)", re.DOTALL)


def suite_verdict(
    whole: Verdict, end: ProbeEnd, folder: Path, wanted: Sequence[str] = ()
) -> Verdict:
    """The verdict with its tests. `whole` is what the exit codes and the log alone say."""
    if end.tests is None:
        if whole.status == "pass" and end.no_tests:
            return Verdict("error", reason=end.no_tests)
        if whole.status == "pass" and wanted:
            return Verdict(
                "skip", reason="it reports no tests: run pytest, or name its `junit` file"
            )
        return whole
    log = log_text(folder, end.ranks[0].log)
    cuts = _Cuts(whole, end, log)
    tests = {
        id: _merged(runs, cuts, whole) for id, runs in grouped(end.tests, lambda t: t.id).items()
    }
    outside = _outside(whole, end, tests)
    why = _why_unrun(tests, outside)
    tests = {id: t._replace(reason=why) if t.status == "error" else t for id, t in tests.items()}
    if wanted:  # a command that writes a JUnit file has run them all
        chosen = Patterns(wanted)
        stopped = any(test.status == "error" for test in tests.values())
        tests = {id: t for id, t in tests.items() if stopped or _concerns(id, chosen)}
    return _of_cell(whole, _slimmed(tests), outside, wanted)


def _concerns(id: str, chosen: Patterns) -> bool:
    """Whether it is a chosen test, or a file or folder that holds one."""
    return id in chosen or any(name.startswith((f"{id}::", f"{id}/")) for name in chosen.exact)


def _of_cell(
    whole: Verdict, tests: dict[str, SuiteTest], outside: Sequence[Signature], wanted: Sequence[str]
) -> Verdict:
    found = one_for_each_id([*(s for test in tests.values() for s in test.signatures), *outside])
    if found:
        return Verdict("fail", found, whole.metrics, tests=tests)
    reasons = {test.status: test.reason for test in reversed(tests.values())}
    if whole.status in ("skip", "error"):
        return replace(whole, tests=tests)
    if "error" in reasons:
        return Verdict("error", reason=reasons["error"], tests=tests)
    if "pass" in reasons:
        return Verdict("pass", (), whole.metrics, tests=tests)
    none = f"no test matches {', '.join(wanted[:3])}" if wanted else "it has no tests"
    return Verdict("skip", (), whole.metrics, reasons.get("skip", none), tests)


class _Cuts:
    """What ended the processes whose tests never finished."""

    def __init__(self, whole: Verdict, end: ProbeEnd, log: str) -> None:
        self._whole, self._end, self._log = whole, end, log
        self._used: list[Signature] = []
        self._slowest = max((t.seconds for t in end.tests or () if t.state != "cut"), default=0)

    @cached_property
    def _seen(self) -> Sightings:
        return scan([self._log])

    def of(self, test: RanTest) -> list[Signature]:
        """Nothing if it was only stopped with the rest."""
        end, name = self._end, test.id.partition("[")[0].rpartition("::")[2]

        def in_it(signature: Signature) -> bool:
            return any(name == f.function or name.endswith(f.file) for f in signature.frames)

        if found := list(filter(in_it, self._seen.of("crash"))):
            is_our_abort = end.ending == "timeout" and found[-1].type == "SIGABRT"
            if test.lost_worker or not is_our_abort:
                # Workers that died one after another, in one function, each left a dump.
                unused = [dump for dump in found if dump not in self._used]
                self._used += unused[:1]
                return unused[:1] if unused and test.lost_worker else found[-1:]
        if test.lost_worker:
            return [identified(Signature("", "exit", "Exit", "its xdist worker died"))]
        if end.ending == "timeout":
            if test.seconds < max(HANG_SHARE * end.seconds, min(self._slowest, end.seconds / 2)):
                return []
            hangs = hang_signatures(end.ranks, end.seconds)
            return list(filter(in_it, hangs))[:1] or hangs[:1]
        signals = [s for s in self._whole.signatures if s.kind == "signal"]
        if signals:
            return [
                s for s in signals if test.rank is None or test.rank in (s.ranks or [test.rank])
            ][:1]
        code = next((rank.code for rank in end.ranks if rank.rank == test.rank), None)
        if code is None and test.rank is not None:
            code = self._seen.exits.get(test.rank)
        return [] if code is None or code < 0 else [exit_signature(code, "", test.rank)]


def _merged(runs: Sequence[RanTest], cuts: _Cuts, whole: Verdict) -> SuiteTest:
    """One test's result, from each process that had it."""
    if whole.status == "pass" and runs[-1].state == "pass" and runs[-1].is_retry:
        runs = runs[-1:]
    seconds = round(max(run.seconds for run in runs), 3)
    raised = [s for run in runs for s in _raised(run)]
    stuck = [s for run in runs if run.state == "cut" for s in cuts.of(run)]
    # A rank that waits for one that has failed is its victim.
    ended = [s for s in stuck if s.kind != "timeout" or not own(raised)]
    if found := own([*raised, *ended]) or [*raised, *ended]:
        return SuiteTest("fail", seconds, tuple(distinct(found)))
    states = {run.state: run.said for run in runs}
    if "cut" in states or "unrun" in states:
        return SuiteTest("error", seconds)
    return (
        SuiteTest("pass", seconds)
        if "pass" in states
        else SuiteTest("skip", seconds, (), states["skip"])
    )


def _raised(run: RanTest) -> list[Signature]:
    found = [signature for text in run.tracebacks for signature in read_exception(text)]
    if not found and (run.state == "fail" or run.tracebacks):
        found = _in_words(run.said or "\n".join(run.tracebacks))
    return [replace(s, ranks=s.ranks or (() if run.rank is None else (run.rank,))) for s in found]


def _in_words(text: str) -> list[Signature]:
    """The failure in a runner's own account, which may hold Python's traceback or pytest's."""
    if found := roots(scan([f"=== FAILURES ===\n___ test ___\n{text}\n===\n"])):
        return found
    stated = _STATED.match(text)
    assert stated
    kind = (stated[1] or "Failed").rpartition(".")[2]
    message = stated[2].strip() or text.strip()[:2000]
    return [identified(Signature("", "exception", kind, message, traceback=text.strip()))]


def _outside(whole: Verdict, end: ProbeEnd, tests: dict[str, SuiteTest]) -> list[Signature]:
    """The failures that belong to no test."""
    inside = one_for_each_id(s for test in tests.values() for s in test.signatures)
    if not inside:
        return list(whole.signatures)
    if end.ending == "timeout":
        is_placed = any(t.state == "cut" and tests[t.id].status == "fail" for t in end.tests or ())
        found = [] if is_placed else hang_signatures(end.ranks, end.seconds)
    else:
        found = _of_other_steps(end) if end.test_statuses else []
        is_killed = end.ending == "memory" or any((rank.code or 0) < 0 for rank in end.ranks)
        found += [s for s in whole.signatures if s.kind == "signal" and is_killed]
    return [s for s in distinct(found) if not any(same(s, other) for other in inside)]


def _of_other_steps(end: ProbeEnd) -> list[Signature]:
    """What failed while no pytest ran, or else an exit code that none of them gave."""
    text = plain_text(end.beside_tests)
    seen = scan([text])
    # pytest's own report comes late through a pipe.
    if found := [] if seen.of("test", "test summary") else roots(seen):
        return found
    # make exits 2, and torchrun 1, for every failure.
    explained = {None, 0, 1, *end.test_statuses}
    if _MAKE_FAILED.search(text):
        explained.add(2)
    ranks = (rank for rank in end.ranks if rank.code not in explained and (rank.code or 0) > 0)
    return [exit_signature(rank.code or 0, "", rank.rank) for rank in ranks]


def _why_unrun(tests: dict[str, SuiteTest], outside: Iterable[Signature]) -> str:
    failed = {id: test for id, test in tests.items() if test.status == "fail"}
    for id, test in reversed(failed.items()):
        if kinds := {s.kind for s in test.signatures} - {"exception"}:
            return f"not run, since {id} {'hung' if 'timeout' in kinds else 'ended its process'}"
    if any(signature.kind == "timeout" for signature in outside):
        return "not run, since the suite as a whole ran out of time"
    if files := [id for id in failed if "::" not in id]:
        return f"not run, since {files[0]} could not be collected"
    return (
        f"not run, since it stopped after {[*failed][-1]}"
        if failed
        else "not run, since it stopped early"
    )


def _slimmed(tests: dict[str, SuiteTest]) -> dict[str, SuiteTest]:
    """The tests without most copies of a traceback, of which a broken build gives thousands."""
    times: Counter[str] = Counter()

    def slim(signature: Signature) -> Signature:
        times[signature.id] += 1
        if times[signature.id] <= TOLD_IN_FULL:
            return signature
        message, frames = signature.message[:1000], signature.frames[-6:]
        return replace(
            signature,
            message=message,
            frames=frames,
            traceback="",
            wrappers=tuple(w[:300] for w in signature.wrappers),
        )

    return {
        id: test._replace(signatures=tuple(map(slim, test.signatures))) if test.signatures else test
        for id, test in tests.items()
    }
