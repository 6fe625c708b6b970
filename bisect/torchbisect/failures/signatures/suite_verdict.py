"""From what a suite's processes told of their tests to each test's result, and the cell's."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from torchbisect.failures.logtext import plain
from torchbisect.failures.output import read_text
from torchbisect.failures.signatures import dumps
from torchbisect.failures.signatures.compare import distinct, one_for_each_id, same
from torchbisect.failures.signatures.identity import identified
from torchbisect.failures.signatures.roots import exit_signature, own, roots
from torchbisect.failures.signatures.scan import scan
from torchbisect.failures.signatures.sightings import Sightings
from torchbisect.failures.signatures.unwrap import read_exception
from torchbisect.failures.signatures.verdict import Verdict
from torchbisect.model.records import Signature, SuiteTest
from torchbisect.plumbing.grouping import grouped
from torchbisect_workers.inside.pytest_plugin import Patterns
from torchbisect_workers.types import ProbeEnd, RanTest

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
    log = read_text(folder, end.ranks[0].log)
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
            hangs = dumps.hangs(end.ranks, end.seconds)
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
        found = [] if is_placed else dumps.hangs(end.ranks, end.seconds)
    else:
        found = _of_other_steps(end) if end.test_statuses else []
        is_killed = end.ending == "memory" or any((rank.code or 0) < 0 for rank in end.ranks)
        found += [s for s in whole.signatures if s.kind == "signal" and is_killed]
    return [s for s in distinct(found) if not any(same(s, other) for other in inside)]


def _of_other_steps(end: ProbeEnd) -> list[Signature]:
    """What failed while no pytest ran, or else an exit code that none of them gave."""
    text = plain(end.beside_tests)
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
