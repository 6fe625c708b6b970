"""A probe's script or command, as the Python call that a warm process forks."""

import os
from collections.abc import Callable
from pathlib import Path

from torchbisect_workers.inside import pytest_hook
from torchbisect_workers.inside.protocol import Call, Order
from torchbisect_workers.launch import suite
from torchbisect_workers.orders import ProbeOrder, PythonCall, WarmPlan


def forked(
    order: ProbeOrder, plan: WarmPlan, message: Order, bin: Path, filled: Callable[[str], str]
) -> tuple[Order, Call]:
    """The message of a cold launch as that of a warm one, and what each rank is to call."""
    call = order.call or PythonCall("script", message["script"] or "", tuple(message["args"]), {})
    torchrun, workdir = call.torchrun, message["workdir"]
    described: Call = {
        "kind": call.kind,
        "target": str(bin / call.target) if call.kind == "program" else filled(call.target),
        "args": list(map(filled, call.args)),
        "is_command": order.call is not None,
        "is_pytest": call.is_pytest,
        "importers": [os.path.realpath(os.path.join(workdir, file)) for _, file in plan.imports],
        "options": torchrun.options if torchrun else None,
        "variables": torchrun.variables if torchrun else {},
        "port": torchrun.port if torchrun else 0,
    }
    if order.call is None:
        return message, described
    own = {name: filled(text) for name, text in call.variables.items()}
    warm: Order = {
        **message,
        "steps": [],
        "ranks": list(range(torchrun.ranks if torchrun else 0)),
        "torchrun": torchrun is not None,
        "variables": {**message["variables"], **own},
    }
    return warm, described


def with_plugin(
    call: PythonCall, words: list[str], variables: dict[str, str], folder: Path
) -> list[str]:
    """pytest's words for a Python without the hook, after putting the plugin on its path."""
    if "PYTHONPATH" in call.variables:
        return words
    path = filter(None, (variables.get("PYTHONPATH"), suite.plugin_path(folder)))
    variables["PYTHONPATH"] = os.pathsep.join(path)
    at = len(words) - len(call.args)
    return [*words[:at], "-p", pytest_hook.PLUGIN, *words[at:]]
