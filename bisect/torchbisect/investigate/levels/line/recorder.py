"""Runs that write down what they do."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple, TypeVar

from torchbisect.investigate.trials import IMPORT_SECONDS, Trials
from torchbisect.lines import recordings
from torchbisect.lines.recordings import Recording
from torchbisect.model.builds import Build
from torchbisect.model.plans import Job
from torchbisect.model.records import Outcome
from torchbisect_workers.types import Recorded

T = TypeVar("T")
SLOWER = 5  # than a plain run, at most


class Run(NamedTuple):
    outcome: Outcome
    recording: Recording | None  # None: it wrote nothing


def recorded(job: Job, limit: float, what: Recorded = "lines") -> Job:
    return replace(job, record=what, timeout=limit, baseline=None)


def record(trials: Trials, payer: Job, wanted: Sequence[tuple[Job, Build]]) -> list[Run]:
    """The lines that each job runs on its build. The probes count against the payer's cell."""
    return [Run(*pair) for pair in read_runs(trials, payer, wanted, recordings.read)]


def read_runs(
    trials: Trials,
    payer: Job,
    wanted: Sequence[tuple[Job, Build]],
    read: Callable[[Path], T],
    attempt: int = 0,
) -> list[tuple[Outcome, T | None]]:
    """Each outcome with its recording, if it wrote one."""

    def of(outcome: Outcome) -> T | None:
        try:
            return read(Path(outcome.log)) if outcome.log else None
        except OSError:
            return None

    return [(outcome, of(outcome)) for outcome in trials.aside(payer, wanted, attempt)]


def built_in_control(job: Job, paths: Sequence[str]) -> Job:
    """An ordinary program that uses the same parts of torch as these files belong to."""
    source = files("torchbisect.lines").joinpath("control.py.in").read_text(encoding="utf-8")
    parts = sorted({path.split("/")[1] for path in paths if path.count("/") > 1})
    repro = replace(job.repro, script=None, metrics=(), parity=None)
    command = ("python", "-c", source, *parts)
    return Job(repro, {"control": "built-in"}, IMPORT_SECONDS, commands=(command,), record="lines")
