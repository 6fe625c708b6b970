"""How a person would launch a job: its variables, and the line that a shell can run."""

import os
import shlex
from collections.abc import Sequence

from torchbisect.model.plans import Job
from torchbisect.probes.command_forms import pytest_paths, python_call
from torchbisect_workers.types import OUT_MARK


def steps(job: Job, script: str, test: str = "", port: int | None = None) -> list[Sequence[str]]:
    """The commands, as a cold launch runs them. `script` is what to call the job's script."""
    if job.repro.script is None:
        call = python_call(job.commands)
        if test and call and call.is_pytest and (paths := pytest_paths(call)) is not None:
            chosen = [word for word in call.args if word.partition("::")[0] not in paths]
            return [(*job.commands[0][: -len(call.args) or None], *chosen, test)]
        return list(job.commands)
    args = job.commands[0] if job.commands else ()
    if job.ranks is None:
        return [("python", script, *args)]
    # With underscores, which every release takes
    meeting = ["--master_addr=127.0.0.1"]
    if port:
        meeting.append(f"--master_port={port}")
    return [("torchrun", f"--nproc_per_node={job.ranks}", *meeting, script, *args)]


def line(commands: Sequence[Sequence[str]]) -> str:
    return " && ".join(" ".join(map(quoted, words)) for words in commands)


def quoted(word: str) -> str:
    """For a shell in which BISECT_OUT is set."""
    parts = word.split(OUT_MARK)
    return '"$BISECT_OUT"'.join(shlex.quote(part) if part or not word else "" for part in parts)


def script_from_workdir(job: Job) -> str:
    script = job.repro.script
    return min(os.path.relpath(script, job.repro.workdir), str(script), key=len) if script else ""
