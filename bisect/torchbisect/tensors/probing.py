"""The jobs that record tensors, and how much their weights are nudged to measure the noise."""

import json
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from torchbisect.model.plans import Job
from torchbisect.model.records import Outcome, Signature
from torchbisect_workers.inside.tensors.protocol import VARIABLE, Watch
from torchbisect_workers.types import TENSOR_RECORDING

BFLOAT16, FLOAT32, FLOAT64 = 2.0**-7, 2.0**-23, 2.0**-52  # their epsilons
NUDGED_RUNS = 2
# Sums in 32 bits or more are made in that type, and collect several steps of rounding. In 16 bits
# they are made in a wider one, and rounded once.
WIDE_STEPS, NARROW_STEPS = 8, 0.75


class Log(NamedTuple):
    """Where a run's recording is, and how the run ended."""

    folder: str
    has_failed: bool = False
    has_checkpoint_error: bool = False


def log_of(outcome: Outcome) -> Log:
    return Log(
        outcome.log, outcome.status == "fail", any(map(is_checkpoint_error, outcome.signatures))
    )


def is_checkpoint_error(signature: Signature) -> bool:
    return signature.type.rpartition(".")[2] == "CheckpointError"


def has_tensors(folder: str) -> bool:
    return bool(folder) and any(Path(folder).glob(TENSOR_RECORDING))


def observed(job: Job, watch: Watch) -> Job:
    """The job under the recorder. It may already be so."""
    env = job.env | {VARIABLE: json.dumps(watch._asdict())}
    return replace(job, record="tensors", env=env)


def alone(job: Job) -> Job:
    """The job as it runs by itself: not observed, and held to no baseline or check."""
    env = {name: value for name, value in job.env.items() if name != VARIABLE}
    return replace(job, record=None, env=env, baseline=None, check=None)


def watch_of(job: Job) -> Watch | None:
    return Watch(**json.loads(job.env[VARIABLE])) if job.record == "tensors" else None


def nudged(job: Job, epsilon: float, runs: int = NUDGED_RUNS, first: int = 1) -> list[Job]:
    """An observed job's runs from weights that differ by the rounding of that precision."""
    watch, plain = watch_of(job) or Watch(), alone(job)
    share = epsilon * (NARROW_STEPS if is_narrow(epsilon) else WIDE_STEPS)
    seeds = range(first, first + runs)
    return [observed(plain, watch._replace(nudge=share, nudge_seed=seed)) for seed in seeds]


def is_narrow(epsilon: float) -> bool:
    return epsilon > FLOAT32
