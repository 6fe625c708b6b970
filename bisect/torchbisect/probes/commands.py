"""A job's commands: which of them only start Python, and how a person would launch them."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import replace

from torchbisect.model.plans import Job
from torchbisect_workers.files import shortest_path
from torchbisect_workers.orders import PythonCall, Torchrun
from torchbisect_workers.types import OUT_MARK, Words

# Recognises the commands that only start Python: `torchrun`, `python` and `pytest`.
#
# One option that is not understood makes a command unknown, and it is then launched as it is.

_LOOPBACK = r"127\.0\.0\.1|localhost"
_PORT = r"[0-5]?\d{1,4}"
# The values with which an option changes nothing but the ranks' number and variables
_TORCHRUN_VALUES = {
    "nproc-per-node": r"[1-9]\d{0,2}",
    "nnodes": r"1|1:1",
    "node-rank": r"0",
    "max-restarts": r"0",
    "monitor-interval": r"0?\.\d+|[1-5]",
    "master-addr": _LOOPBACK,
    "local-addr": _LOOPBACK,
    "master-port": _PORT,
    "rdzv-backend": r"c10d|static",
    "rdzv-endpoint": rf"(?:{_LOOPBACK})(?::{_PORT})?",
    "rdzv-id": r"[\w.-]+",
    "role": r"[\w.-]+",
}
_PYTEST_SWITCH = re.compile(
    r"-[qvxsl]+|-r\w+|-pno:\w+|--(?:quiet|verbose|exitfirst|showlocals|no-header|no-summary"
    r"|disable-warnings|strict-markers|strict-config|continue-on-collection-errors|runxfail)"
)
_PYTEST_VALUED = re.compile(
    r"-[kmrWcpo]|--(?:tb|maxfail|durations|durations-min|junit-?xml|deselect|ignore|ignore-glob"
    r"|color|rootdir|import-mode|capture|show-capture|log-level|log-cli-level|basetemp)"
)


def python_call(commands: Sequence[Words]) -> PythonCall | None:
    """The one Python call that the commands amount to, if they do."""
    if len(commands) != 1:
        return None
    words, variables = list(commands[0]), {}
    if words[0] == "env":
        words.pop(0)
        while words and (found := re.fullmatch(r"([A-Za-z_]\w*)=(.*)", words[0], re.DOTALL)):
            variables[found[1]] = found[2]
            words.pop(0)
    call = _call(words) if words and "PATH" not in variables else None
    return call and replace(call, variables=variables)


def pytest_paths(call: PythonCall) -> list[str] | None:
    """The files and folders that pytest is given. None if one of its options is unknown."""
    paths, words = [], iter(call.args)
    for word in words:
        if not word.startswith("-"):
            paths.append(word.partition("::")[0])
        elif not _PYTEST_SWITCH.fullmatch(word):
            option, equals, value = word.partition("=")
            value = value if equals else next(words, "")
            if not _PYTEST_VALUED.fullmatch(option) or (option == "-p" and "no:" not in value):
                return None
    return paths


def may_start_warm(call: PythonCall) -> bool:
    return not call.is_pytest or pytest_paths(call) is not None


def _call(words: list[str]) -> PythonCall | None:
    program, *rest = words
    if program == "torchrun":
        return _under_torchrun(rest)
    if program == "pytest":
        return PythonCall("program", program, tuple(rest), {})
    if program not in ("python", "python3"):
        return None
    rest = rest[1:] if rest[:1] == ["-u"] else rest  # every probe's output is unbuffered
    if rest[:2] == ["-m", "torch.distributed.run"]:
        return _under_torchrun(rest[2:])
    return _target(rest[1:], is_module=True) if rest[:1] == ["-m"] else _target(rest)


def _target(words: Sequence[str], *, is_module: bool = False) -> PythonCall | None:
    if not words or words[0].startswith("-") or not (is_module or words[0].endswith(".py")):
        return None
    return PythonCall("module" if is_module else "script", words[0], tuple(words[1:]), {})


def _under_torchrun(words: list[str]) -> PythonCall | None:
    given: dict[str, str] = {}
    spelled = []
    while words and words[0].startswith("-"):
        option, equals, value = words.pop(0).partition("=")
        name = "module" if option == "-m" else option.removeprefix("--").replace("_", "-")
        if name in _TORCHRUN_VALUES:
            value = value if equals or not words else words.pop(0)
            if not re.fullmatch(_TORCHRUN_VALUES[name], value, re.ASCII):
                return None
        elif name not in ("module", "standalone") or equals:
            return None
        given[name] = value
        spelled += [option] if option != "-m" else []
    call = _target(words, is_module="module" in given)
    torchrun = _torchrun(given, tuple(spelled))
    return replace(call, torchrun=torchrun) if call and torchrun else None


def _torchrun(given: dict[str, str], spelled: tuple[str, ...]) -> Torchrun | None:
    address, port = given.get("master-addr"), given.get("master-port", "0")
    if "standalone" in given or given.get("rdzv-backend") == "c10d":
        address, port = given.get("local-addr"), "0"
    elif "rdzv-endpoint" in given or not int(given.get("master-port", 1)):
        return None  # a static rendezvous has rules of its own for these
    variables = {
        "MASTER_ADDR": address,
        "ROLE_NAME": given.get("role"),
        "TORCHELASTIC_RUN_ID": given.get("rdzv-id"),
    }
    named = {name: value for name, value in variables.items() if value}
    return Torchrun(int(given.get("nproc-per-node", 1)), spelled, named, int(port))


# How a person would launch a job: its variables, and the line that a shell can run.


def launch_steps(
    job: Job, script: str, test: str = "", port: int | None = None
) -> list[Sequence[str]]:
    """The commands, as a cold launch runs them. `script` is what to call the job's script."""
    if job.repro.script is None:
        call = python_call(job.commands)
        if test and call and call.is_pytest and (paths := pytest_paths(call)) is not None:
            chosen = [word for word in call.args if word.partition("::")[0] not in paths]
            return [(*job.commands[0][: -len(call.args) or None], *chosen, test)]
        return list(job.commands)
    return [(*script_launch(script, job.ranks, port), *next(iter(job.commands), ()))]


def script_launch(script: str, ranks: int | None, port: int | None = None) -> Words:
    if ranks is None:
        return "python", script
    # With underscores, which every release takes
    meeting = ["--master_addr=127.0.0.1"]
    if port:
        meeting.append(f"--master_port={port}")
    return "torchrun", f"--nproc_per_node={ranks}", *meeting, script


def shell_line(commands: Sequence[Sequence[str]]) -> str:
    return " && ".join(" ".join(map(shell_quoted, words)) for words in commands)


def shell_quoted(word: str) -> str:
    """For a shell in which BISECT_OUT is set."""
    parts = word.split(OUT_MARK)
    return '"$BISECT_OUT"'.join(shlex.quote(part) if part or not word else "" for part in parts)


def script_from_workdir(job: Job) -> str:
    script = job.repro.script
    return shortest_path(script, job.repro.workdir) if script else ""
