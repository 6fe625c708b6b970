"""Finds or starts the warm processes for an environment, and bounds their number by memory."""

import json
import os
import re
import socket
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from torchbisect_workers import temporary
from torchbisect_workers.envs import Environment
from torchbisect_workers.inside.processes import memory
from torchbisect_workers.launch.channel import BOOT
from torchbisect_workers.locking import locked_private_folder
from torchbisect_workers.orders import ProbeOrder, WarmPlan
from torchbisect_workers.types import digest_of
from torchbisect_workers.variables import cache_variables

BYTES_EACH = 600 << 20  # about what an imported torch with Dynamo and Inductor holds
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

    Each is made at once, and answered when the imports are done.
    """
    folder = temporary.sockets_of(order.session)
    name = digest_of(str(env.path), env.key, _to_import(plan), dict(variables))[:16]
    torchrun = order.call and order.call.torchrun
    ranks = (torchrun.ranks if torchrun else 1) if order.call else order.needs.ranks
    is_seed_fixed = variables.get("PYTHONHASHSEED", "").isdigit()  # then one serves every rank
    paths = [folder / f"{name}-{number}" for number in range(1 if is_seed_fixed else ranks)]
    connections = {}
    with locked_private_folder(folder):
        for path in paths:
            try:
                connections[path] = _dial(path)
                os.utime(path)
            except (FileNotFoundError, ConnectionRefusedError):
                path.unlink(missing_ok=True)
                _make_room(folder, paths)
                settings = {**_to_import(plan), "tries_later": path == paths[0]}
                scratch = work / f"warm-{os.urandom(4).hex()}"
                connections[path] = _start(path, settings, env, variables, scratch)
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


def _to_import(plan: WarmPlan) -> dict[str, object]:
    return {"imports": [n for n, _ in plan.imports], "later": plan.later, "groups": plan.groups}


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


def _start(
    path: Path,
    plan: Mapping[str, object],
    env: Environment,
    variables: Mapping[str, str],
    scratch: Path,
) -> socket.socket:
    scratch.mkdir(parents=True)
    settings = {**plan, "ready": str(env.ready), "scratch": str(scratch)}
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
