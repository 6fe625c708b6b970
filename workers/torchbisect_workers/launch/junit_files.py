"""Reads the JUnit files that a command wrote."""

import glob
import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torchbisect_workers.envs.files import stamp
from torchbisect_workers.types import RanTest


class NoReportError(Exception):
    pass


def stamps(workdir: str, pattern: str) -> dict[str, object]:
    """The files that the path or glob names now, each with its size and time."""
    is_plain = os.path.exists(os.path.join(workdir, pattern))
    names = [pattern] if is_plain else glob.glob(pattern, root_dir=workdir, recursive=True)
    paths = sorted(os.path.join(workdir, name) for name in names)
    return {path: stamp(path) for path in paths if os.path.isfile(path)}


def read(workdir: str, pattern: str, before: Mapping[str, object]) -> list[RanTest]:
    """The tests of the files that were written since `before`. Raises NoReportError."""
    written = [path for path, now in stamps(workdir, pattern).items() if before.get(path) != now]
    if not written:
        raise NoReportError(f"the command did not write {pattern}, which `junit` names")
    return [test for path in written for test in _tests(path)]


def _tests(path: str) -> list[RanTest]:
    from junitparser import JUnitXml, JUnitXmlError, TestCase

    try:
        report: Any = JUnitXml.fromfile(path)
        # Node's runner puts cases outside any suite.
        cases = [*report.iterchildren(TestCase), *(case for suite in report for case in suite)]
        return [test for case in cases for test in _runs(case)]
    except (JUnitXmlError, SyntaxError, ValueError, LookupError, OSError) as error:
        raise NoReportError(f"{os.path.basename(path)} is no JUnit file: {error}") from None


def _runs(case: Any) -> list[RanTest]:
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
