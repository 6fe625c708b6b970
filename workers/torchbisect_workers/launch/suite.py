"""What each test of a probe did, from the pytest plugin's events or from JUnit files."""

import glob
import json
import os
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torchbisect_workers.files import stamp
from torchbisect_workers.inside import pytest_hook, pytest_plugin
from torchbisect_workers.inside.capture import KEPT_BYTES
from torchbisect_workers.inside.pytest_plugin import BEGINS, ENDS
from torchbisect_workers.launch import logs
from torchbisect_workers.orders import PythonCall
from torchbisect_workers.types import UNSEEN_TESTS, RanTest

_MARK = re.compile(rb"(%b|%b\d*\n)" % (BEGINS.encode(), ENDS.encode()))


def settings(folder: Path, wanted: Sequence[str], done: Sequence[str], workdir: str) -> str:
    """The value of the variable that starts the plugin, after making its folder."""
    folder.mkdir()
    pipe = str(folder.with_name("command.pipe"))
    (folder / pytest_plugin.CHOICE).write_text(json.dumps([wanted, done, workdir, pipe]))
    return f"{pytest_hook.__file__}\n{folder}"


def _plugin_path(folder: Path) -> str:
    """A folder for PYTHONPATH that holds the plugin alone, for a Python without the hook."""
    shutil.copyfile(pytest_plugin.__file__, folder / f"{pytest_hook.PLUGIN}.py")
    return str(folder)


def unmark(log: Path) -> tuple[bytes, tuple[int, ...]]:
    """What was printed while no pytest ran, and each one's exit status. It removes their marks."""
    outside, statuses, depth, is_marked = bytearray(), list[int](), 0, False

    def unmarked(block: bytes) -> bytes:
        nonlocal depth, is_marked
        pieces = _MARK.split(block)
        outside.extend(b"" if depth else pieces[0])
        for mark, text in zip(pieces[1::2], pieces[2::2], strict=True):
            depth, is_marked = max(0, depth + (1 if mark == BEGINS.encode() else -1)), True
            statuses.extend(map(int, re.findall(rb"\d+", mark)))
            outside.extend(b"" if depth else b"\n" + text)
        del outside[:-KEPT_BYTES]
        return b"".join(pieces[::2])

    if log.exists():
        logs.rewrite(log, unmarked)
    return bytes(outside) if is_marked else b"", tuple(statuses)


def read(folder: Path, stopped: float) -> list[RanTest] | None:
    """Each process's tests, oldest process first. None if no pytest ran.

    `stopped` is when the probe ended, by the monotonic clock.
    """
    sessions = [list(_events(path)) for path in sorted(folder.glob("*.jsonl"))]
    lost = {event["id"] for events in sessions for event in events if event["event"] == "lost"}
    tests: list[RanTest] = []
    asked = set()
    for events in filter(None, sessions):
        is_retry = events[0].get("retries") or events[0].get("asked") in asked
        asked.add(events[0].get("asked"))
        for test in _tests(events, stopped):
            is_lost = test.state == "cut" and test.id in lost
            tests.append(replace(test, is_retry=bool(is_retry), lost_worker=is_lost))
    # Each of xdist's workers collects every test, and only one runs it.
    begun = {(test.id, test.rank) for test in tests if test.state != "unrun"}
    kept = [test for test in tests if test.state != "unrun" or (test.id, test.rank) not in begun]
    return kept if sessions else None


def _events(path: Path) -> Iterator[dict[str, Any]]:
    # A kill may have cut the last line.
    return map(json.loads, path.read_bytes().split(b"\n")[:-1])


def _tests(events: Sequence[dict[str, Any]], stopped: float) -> Iterator[RanTest]:
    rank: int | None = None
    collected: list[str] = []
    collecting, is_whole = None, True
    ended: dict[str, RanTest] = {}
    running: dict[str, tuple[RanTest, float]] = {}
    raised: dict[str, list[str]] = {}  # by each running test, which may have many subtests
    for event in events:
        kind, id = event["event"], event.get("id", "")
        if kind == "session":
            rank = int(event["rank"]) if event["rank"].isdecimal() else None
        elif kind == "collecting":
            collecting, is_whole = id and (id, event["at"]), False
        elif kind == "collected":
            collected, is_whole = event["ids"], event["whole"]
        elif kind == "start":  # again, if a plugin retries it
            running[id] = RanTest(id, "pass", rank=rank), event["at"]
            raised[id] = []
        elif id in running and kind == "finish":
            test, began = running.pop(id)
            ended[id] = replace(test, seconds=event["at"] - began, tracebacks=tuple(raised[id]))
        elif id in running:
            running[id] = _after(running[id][0], event), running[id][1]
            raised[id] += filter(None, [event.get("traceback")])
    if collecting:
        running[collecting[0]] = RanTest(collecting[0], "pass", rank=rank), collecting[1]
    yield from ended.values()
    for test, began in running.values():
        tracebacks = tuple(raised.get(test.id, ()))
        yield replace(test, state="cut", seconds=stopped - began, tracebacks=tracebacks)
    unrun = [*collected, *([] if is_whole else [UNSEEN_TESTS])]
    yield from (RanTest(id, "unrun", rank=rank) for id in unrun)


def _after(test: RanTest, event: dict[str, Any]) -> RanTest:
    """The test after one phase of it, or one subtest, failed or was skipped."""
    if event["event"] == "skip":
        return test if test.state == "fail" else replace(test, state="skip", said=event["said"])
    return replace(test, state="fail", said=event["said"])


# Reads the JUnit files that a command wrote.


class NoReportError(Exception):
    pass


def junit_stamps(workdir: str, pattern: str) -> dict[str, object]:
    """The files that the path or glob names now, each with its size and time."""
    is_plain = os.path.exists(os.path.join(workdir, pattern))
    names = [pattern] if is_plain else glob.glob(pattern, root_dir=workdir, recursive=True)
    paths = sorted(os.path.join(workdir, name) for name in names)
    return {path: stamp(path) for path in paths if os.path.isfile(path)}


def read_junit(workdir: str, pattern: str, before: Mapping[str, object]) -> list[RanTest]:
    """The tests of the files that were written since `before`. Raises NoReportError."""
    written = [
        path for path, now in junit_stamps(workdir, pattern).items() if before.get(path) != now
    ]
    if not written:
        raise NoReportError(f"the command did not write {pattern}, which `junit` names")
    return [test for path in written for test in _junit_tests(path)]


def _junit_tests(path: str) -> list[RanTest]:
    from junitparser import JUnitXml, JUnitXmlError, TestCase

    try:
        report: Any = JUnitXml.fromfile(path)
        # Node's runner puts cases outside any suite.
        cases = [*report.iterchildren(TestCase), *(case for suite in report for case in suite)]
        return [test for case in cases for test in _junit_runs(case)]
    except (JUnitXmlError, SyntaxError, ValueError, LookupError, OSError) as error:
        raise NoReportError(f"{os.path.basename(path)} is no JUnit file: {error}") from None


def _junit_runs(case: Any) -> list[RanTest]:
    """One for each of its failures, or else one that passed or was skipped."""
    from junitparser import Skipped

    id = "::".join(filter(None, (case.classname, case.name))) or "unnamed"
    test = RanTest(id, "pass", case.time or 0.0)
    if failures := [result for result in case.result if not isinstance(result, Skipped)]:
        return [replace(test, state="fail", said=_account(result)) for result in failures]
    reasons = [result.message or (result.text or "").strip() for result in case.result]
    if (status := case._elem.get("status")) in ("notrun", "disabled"):  # GoogleTest's and CTest's
        reasons.append(status)
    return [replace(test, state="skip", said=reasons[0]) if reasons else test]


def _account(failure: Any) -> str:
    return f"{': '.join(filter(None, (failure.type, failure.message)))}\n\n{failure.text or ''}"


def with_plugin(
    call: PythonCall, words: list[str], variables: dict[str, str], folder: Path
) -> list[str]:
    """pytest's words for a Python without the hook, after putting the plugin on its path."""
    if "PYTHONPATH" in call.variables:
        return words
    path = filter(None, (variables.get("PYTHONPATH"), _plugin_path(folder)))
    variables["PYTHONPATH"] = os.pathsep.join(path)
    at = len(words) - len(call.args)
    return [*words[:at], "-p", pytest_hook.PLUGIN, *words[at:]]
