import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from torchbisect.failures.signatures import judge
from torchbisect_workers.types import ProbeEnd, RankEnd


@pytest.fixture
def logs():
    """What real torch releases printed, named by failure and release."""
    return Path(__file__).with_name("logs")


@pytest.fixture
def judged(tmp_path):
    """Judge ranks given as dicts of `code`, `log`, `exception` and `stack`."""

    def run(*ranks, ending="exited", metrics=()):
        ends = []
        for number, rank in enumerate(ranks):
            (tmp_path / f"{number}.log").write_text(rank.get("log", ""))
            texts = rank.get("exception", ""), rank.get("stack", "")
            ends.append(RankEnd(rank.get("rank", number), rank["code"], f"{number}.log", *texts))
        return judge(ProbeEnd(ending, tuple(ends), 30.0, 512.0), tmp_path, metrics)

    return run


@pytest.fixture
def command(tmp_path, judged):
    """Really run a Python file, and judge it as a command, of which only the output is known."""

    def run(source, *before, name="job.py", metrics=()):
        (tmp_path / name).write_text(textwrap.dedent(source))
        variables = {"PYTHONFAULTHANDLER": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        done = subprocess.run(
            [sys.executable, "-uB", *before, name],
            cwd=tmp_path,
            env={**os.environ, **variables},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        return judged({"rank": None, "code": done.returncode, "log": done.stdout}, metrics=metrics)

    return run
