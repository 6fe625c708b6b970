"""Which of the user's own variables can change a repro's outcome."""

import re
from collections.abc import Iterable, Mapping

from torchbisect_workers.inside import tuning
from torchbisect_workers.redact import looks_secret
from torchbisect_workers.variables import is_incidental, is_inherited

_TUNING = (*tuning.PREFIXES, "GLOO_")  # gloo reads its own late, so they allow a warm launch
# These describe one machine, so they count there and are never sent to another.
_OF_THE_MACHINE = re.compile(r"LD_.*|MALLOC_.*|CC|CXX|.*_HOME|.*_SOCKET_IFNAME")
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


def without_secrets(variables: Mapping[str, str]) -> dict[str, str]:
    """The variables with their secret values emptied, for use in keys.

    A token may be renewed without changing an outcome, and must not be stored.
    """
    return {name: "" if looks_secret(name, value) else value for name, value in variables.items()}
