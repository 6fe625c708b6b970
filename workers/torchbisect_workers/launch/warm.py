"""A warm launch: finds or starts an environment's warm processes, and tells them what to call."""

import json
import os
import re
import socket
import subprocess
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

from torchbisect_workers import temporary
from torchbisect_workers.envs import Environment
from torchbisect_workers.inside.processes import memory
from torchbisect_workers.inside.protocol import BOOT, IMPORT_SECONDS, Call, Order
from torchbisect_workers.launch.channel import Channel
from torchbisect_workers.locking import locked_private_folder
from torchbisect_workers.orders import ProbeOrder, PythonCall, WarmPlan
from torchbisect_workers.types import digest_of
from torchbisect_workers.variables import cache_variables

BYTES_EACH = 200 << 20  # a third of what torch, Dynamo and Inductor hold, which take one each
SHARE = 0.3  # of the memory that is available
_LEAK_REPORT = re.compile(
    rb"^nanobind: leaked .*\n(?:(?:nanobind:| - ) ?.*\n)*(?:See \S+/refleaks\.html\n?)?",
    re.MULTILINE,
)

# Idle connections, which keep each warm process alive for as long as this process lives.
_leases: dict[Path, socket.socket] = {}


def connect(
    order: ProbeOrder, plan: WarmPlan, env: Environment, variables: Mapping[str, str], work: Path
) -> dict[Path, socket.socket]:
    """A connection to the warm process of each local rank, which is started if need be.

    It is answered when the imports are done. Raises OSError.
    """
    folder, imports = temporary.sockets_of(order.session), [name for name, _ in plan.imports]
    name = digest_of(str(env.path), env.key, imports, dict(variables), plan.stages)[:16]
    torchrun = order.call and order.call.torchrun
    ranks = (torchrun.ranks if torchrun else 1) if order.call else order.needs.ranks
    is_seed_fixed = variables.get("PYTHONHASHSEED", "").isdigit()  # then one serves every rank
    paths = [folder / f"{name}-{number}" for number in range(1 if is_seed_fixed else ranks)]
    with ExitStack() as stack:
        parents: list[socket.socket] = []
        if plan.stages:
            earlier = connect(order, replace(plan, stages=plan.stages[:-1]), env, variables, work)
            parents = [stack.enter_context(each) for each in earlier.values()]
        stack.enter_context(locked_private_folder(folder))
        connections = {}
        for number, path in enumerate(paths):
            try:
                connections[path] = _dial(path)
                os.utime(path)
            except (FileNotFoundError, ConnectionRefusedError):
                path.unlink(missing_ok=True)
                _make_room(folder, paths)
                if parents:
                    connections[path] = _fork(parents[number], path, plan.stages[-1])
                else:
                    scratch = work / f"warm-{os.urandom(4).hex()}"
                    connections[path] = _start(path, imports, env, variables, scratch)
            _renew_lease(path)
        return connections


def without_leak_reports(log: bytes) -> bytes:
    """The log without the leaks that Triton's bindings report at exit.

    They are false: a forked rank never frees what it inherited.
    """
    return _LEAK_REPORT.sub(b"", log)


def release_all() -> None:
    while _leases:
        _leases.popitem()[1].close()


def _dial(path: Path) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.connect(str(path))
    except OSError:
        connection.close()
        raise
    return connection


def _renew_lease(path: Path) -> None:
    for held in [held for held in list(_leases) if held == path or not held.exists()]:
        _leases.pop(held).close()
    _leases[path] = _dial(path)


def _make_room(folder: Path, wanted: Sequence[Path]) -> None:
    """Retire the least recently used warm processes, so that the wanted ones fit in memory.

    A warm process whose socket is removed ends as soon as its probes have.
    """
    with suppress(FileNotFoundError):
        running = sorted(folder.iterdir(), key=lambda path: -path.stat().st_mtime)
        allowed = int((memory()[1] + len(running) * BYTES_EACH) * SHARE / BYTES_EACH)
        others = [path for path in running if path not in wanted]
        for path in others[max(allowed - len(wanted), 0) :]:
            path.unlink()


def _fork(parent: socket.socket, path: Path, stage: tuple[str, str]) -> socket.socket:
    line = Channel(parent)
    line.send({"kind": "extend", "path": str(path), "stage": stage})
    line.receive(IMPORT_SECONDS)
    return _dial(path)


def _start(
    path: Path, imports: list[str], env: Environment, variables: Mapping[str, str], scratch: Path
) -> socket.socket:
    scratch.mkdir(parents=True)
    settings = {"imports": imports, "ready": str(env.ready), "scratch": str(scratch)}
    with socket.socket(socket.AF_UNIX) as listener, (scratch / "log").open("wb") as log:
        listener.bind(str(path))
        listener.listen(256)
        connection = _dial(path)
        subprocess.run(
            [env.python, BOOT, "server", str(listener.fileno()), json.dumps(settings)],
            env={**variables, **cache_variables(scratch)},
            cwd=scratch,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=[listener.fileno()],
            start_new_session=True,
            check=False,
        )
    return connection


# A probe's script or command, as the Python call that a warm process forks.


def forked_call(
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
