"""Which of the user's own variables can change a repro's outcome."""

import os
import re
from collections.abc import Collection, Iterable, Mapping, MutableMapping

from torchbisect_workers.inside import tuning
from torchbisect_workers.redact import looks_secret, redact
from torchbisect_workers.variables import is_incidental, is_inherited

_TUNING = (*tuning.PREFIXES, "GLOO_")  # gloo reads its own late, so they allow a warm launch
# These describe one machine, so they count there and are never sent to another.
_OF_THE_MACHINE = re.compile(r"LD_.*|MALLOC_.*|CC|CXX|.*_HOME|.*_SOCKET_IFNAME")
_OF_A_JOB = ("SLURM_", "PBS_", "LSB_", "GITHUB_", "RUNNER_")
_MENTION = re.compile(rb"""["'$]\{?([A-Z][A-Z0-9_]+)\b""")


def mentioned(texts: Iterable[bytes]) -> set[str]:
    return {name.decode() for text in texts for name in _MENTION.findall(text)}


def passed_on(
    shell: Mapping[str, str], pass_env: Iterable[str], named: set[str], *, same_machine: bool
) -> dict[str, str]:
    """The shell's variables that a probe is given.

    They are those that `pass_env` names, that tune torch, or that the repro's own files mention.
    """
    passed = {name: shell[name] for name in pass_env if name in shell}
    for name, value in shell.items():
        if is_inherited(name, value) and not is_incidental(name):
            local = _OF_THE_MACHINE.fullmatch(name)
            if same_machine if local else name.startswith(_TUNING) or name in named:
                passed[name] = value
    return passed


def for_resuming(
    shell: Mapping[str, str], pass_env: Collection[str], named: set[str]
) -> dict[str, str | None]:
    """What a run notes of the variables, to give its later probes the same. None is unset."""
    names = named.union(name for name in shell if name.startswith(_TUNING)).difference(pass_env)
    return {name: shell.get(name) for name in sorted(names) if _travels(name, shell.get(name, ""))}


def restore(
    shell: MutableMapping[str, str], noted: Mapping[str, str | None], pass_env: Collection[str]
) -> None:
    """Set the variables as they were noted."""
    tuning = (n for n, value in shell.items() if n.startswith(_TUNING) and _travels(n, value))
    for name in {*tuning, *noted}.difference(pass_env):
        was = noted.get(name)
        if was is None:
            shell.pop(name, None)
        # A folder that is gone, such as a job's own, is better replaced by today's.
        elif name not in shell or not os.path.isabs(was) or os.path.exists(was):
            shell[name] = was


def _travels(name: str, value: str) -> bool:
    """Whether it is no secret, and means the same in another terminal, job or machine."""
    is_local = is_incidental(name) or _OF_THE_MACHINE.fullmatch(name) or name.startswith(_OF_A_JOB)
    return is_inherited(name, value) and not is_local and redact(value) == value


def without_secrets(variables: Mapping[str, str]) -> dict[str, str]:
    """The variables with their secret values emptied, for use in keys.

    A token may be renewed without changing an outcome, and must not be stored.
    """
    return {name: "" if looks_secret(name, value) else value for name, value in variables.items()}
