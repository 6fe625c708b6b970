"""Runs a command and times it, and words a row of the table."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
BIN = Path(sys.executable).parent
Words = Sequence[str | Path]


@dataclass(frozen=True)
class Timed:
    seconds: float
    peak_mb: float  # of the largest process that was waited for
    output: str
    failed: bool

    @property
    def json(self) -> Any:
        return json.loads(self.output)


@dataclass(frozen=True)
class Row:
    work: str
    baseline: str
    measured: str
    target: str = ""
    met: bool | None = None

    def __str__(self) -> str:
        verdict = {True: ": met", False: ": **missed**", None: ""}[self.met]
        return f"| {self.work} | {self.baseline} | {self.measured} | {self.target}{verdict} |"


def timed(
    words: Words,
    variables: Mapping[str, str | Path] | None = None,
    cwd: Path = ROOT,
    may_fail: bool = False,
) -> Timed:
    env = {**os.environ, **{name: str(value) for name, value in (variables or {}).items()}}
    env["PATH"] = f"{BIN}{os.pathsep}{env['PATH']}"
    env.pop("PYTHONDONTWRITEBYTECODE", None)
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        began = time.perf_counter()
        process = subprocess.Popen(words, env=env, cwd=cwd, stdout=output, stderr=errors)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - began
        process.returncode = os.waitstatus_to_exitcode(status)
        output.seek(0)
        errors.seek(0)
        if process.returncode and not may_fail:
            sys.exit(f"{words} exited {process.returncode}\n{output.read()}\n{errors.read()}")
        return Timed(seconds, usage.ru_maxrss * 1024 / 1e6, output.read(), bool(process.returncode))


def bisect(*words: str | Path, home: Path, cache: Path | None = None, cwd: Path = ROOT) -> Timed:
    variables = {"TORCHBISECT_HOME": home, **({"TORCHBISECT_CACHE": cache} if cache else {})}
    return timed([BIN / "bisect", *words], variables, cwd)


def median(runs: Sequence[Timed]) -> Timed:
    return sorted(runs, key=lambda run: run.seconds)[len(runs) // 2]


def spread(runs: Sequence[Timed], digits: int = 1) -> str:
    seconds = [run.seconds for run in runs]
    ends = f"{min(seconds):.{digits}f} to {max(seconds):.{digits}f}"
    return f"{median(runs).seconds:.{digits}f} s ({ends})"


def require(condition: object, problem: str) -> None:
    if not condition:
        sys.exit(f"the benchmark is void: {problem}")
