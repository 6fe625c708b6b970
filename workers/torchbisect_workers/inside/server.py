"""A warm process: it holds an imported torch, and forks one rank of each probe.

A fork shares its parent's hash seed, so each local rank has a warm process of its own. That of the
first forks the probe's supervisor too. Each other forks a keeper, which stands in for the
supervisor as its rank's parent. A warm process also forks those that have imported more.

It lives while a client is connected, its socket is in place and its environment exists.
"""

from __future__ import annotations

import contextlib
import json
import os
import select
import shutil
import signal
import socket
import sys
from typing import Any

from torchbisect_workers.inside import mounts, processes, rank, supervisor, swapping, warm_safety
from torchbisect_workers.inside.preload import Preloaded
from torchbisect_workers.inside.protocol import (
    IMPORT_SECONDS,
    Extend,
    KeepRank,
    Kept,
    Launch,
    Request,
    Warm,
)
from torchbisect_workers.inside.warm_safety import install_tripwire

_STORES: list[object] = []  # a store serves for as long as it is referenced


def rank_variables(number: int, size: int, port: int, hosted: bool) -> dict[str, str]:
    """The variables that torchrun sets for a rank on one node."""
    values = {
        **dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK"), number),
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), size),
        "GROUP_RANK": 0,
        "GROUP_WORLD_SIZE": 1,
        "ROLE_NAME": "default",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": port,
        "TORCHELASTIC_RESTART_COUNT": 0,
        "TORCHELASTIC_MAX_RESTARTS": 0,
        "TORCHELASTIC_RUN_ID": "none",
        "TORCHELASTIC_USE_AGENT_STORE": hosted,
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", 1),
    }
    return {name: str(value) for name, value in values.items()}


def _store_class() -> Any:
    """torch's TCPStore, if it can serve on a socket that is already open."""
    store: Any = getattr(sys.modules.get("torch.distributed"), "TCPStore", None)
    return store if "master_listen_fd" in (store.__init__.__doc__ or "") else None


def _host_store(listener: socket.socket) -> None:
    """Serve the rendezvous as torchrun's agent does, so that no rank waits to retry."""
    address = listener.getsockname()
    options = {"is_master": True, "wait_for_workers": False, "master_listen_fd": listener.detach()}
    if "use_libuv" in _store_class().__init__.__doc__:
        options["use_libuv"] = False  # some releases' libuv server takes no open socket
    _STORES.append(_store_class()(*address, **options))


def _start(watcher: supervisor.Supervisor, launch: Launch, torch: Preloaded) -> None:
    """Start the probe's ranks, or else the one process of its command."""
    if watcher.ranks:
        _start_ranks(watcher, launch, torch)
    elif pid := watcher.fork():
        watcher.step_pid = pid
    else:
        _become(launch, torch, None, watcher.order["log"], {})


def _start_ranks(watcher: supervisor.Supervisor, launch: Launch, torch: Preloaded) -> None:
    order, call, size = launch["order"], launch["warm"]["call"], len(watcher.ranks)
    hosted = order["torchrun"] and _store_class() is not None
    listener = _listener(call["port"])
    port = listener.getsockname()[1]
    if not hosted:
        listener.close()
    for number in watcher.ranks:
        variables = rank_variables(number, size, port, hosted) if order["torchrun"] else {}
        variables.update(call["variables"])
        if number:
            _ask_for_rank(watcher, launch["warm"], number, variables)
        elif pid := watcher.fork():
            watcher.pids[number] = pid
        else:
            listener.close()
            _become(launch, torch, number, watcher.log_of(number), variables)
    if hosted:
        _host_store(listener)


def _ask_for_rank(
    watcher: supervisor.Supervisor, warm: Warm, number: int, variables: dict[str, str]
) -> None:
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(warm["servers"][number % len(warm["servers"])])
        line = connection.detach()
    request: KeepRank = {
        "kind": "rank",
        "order": watcher.order,
        "warm": warm,
        "number": number,
        "log": watcher.log_of(number),
        "variables": variables,
        "supervisor": os.getpid(),
    }
    supervisor.answer(line, request)
    kept: Kept | None = supervisor.receive(line)
    if kept is None:
        raise OSError("a warm process could not fork its rank")
    watcher.keepers[line], watcher.pids[number] = kept["keeper"], kept["rank"]


def _keep_rank(line: int, request: KeepRank, torch: Preloaded) -> None:
    """Fork a rank and tell of its end. At a word from the supervisor, kill all that is left.

    Only the rank leaves this function, by its SystemExit.
    """
    me, order, number = os.getpid(), request["order"], request["number"]

    def reap(*_: object) -> None:
        with contextlib.suppress(OSError):
            while (ended := os.wait4(-1, os.WNOHANG))[0]:
                if ended[0] == pid:
                    code, used = os.waitstatus_to_exitcode(ended[1]), rank.used(ended[2])
                    rank.tell(order["scratch"], "ended", number, code, *used)

    try:
        processes.become_supervisor()
        if order["mounts"]:
            mounts.join(request["supervisor"])
        os.chdir(order["workdir"])
        pid = os.fork()
        if pid == 0:
            os.close(line)
            processes.become_repro()
            _become(request, torch, number, request["log"], request["variables"])
        supervisor.answer(line, {"keeper": me, "rank": pid})
        signal.signal(signal.SIGCHLD, reap)
        reap()
        os.read(line, 1)
    finally:
        if os.getpid() == me:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            processes.kill_descendants()
            os._exit(0)


def _listener(port: int) -> socket.socket:
    """A socket on the port that was asked for, or on a free one if another probe has that."""
    try:
        return socket.create_server(("127.0.0.1", port), backlog=1024)
    except OSError:
        return socket.create_server(("127.0.0.1", 0), backlog=1024)


def _become(
    request: Launch | KeepRank,
    torch: Preloaded,
    number: int | None,
    log: str,
    variables: dict[str, str],
) -> None:
    order, warm = request["order"], request["warm"]
    scratch, call = order["scratch"], warm["call"]

    def give_up(why: str) -> None:
        with open(os.path.join(scratch, "refused"), "w", errors="replace") as file:
            file.write(why)
        rank.tell(scratch, "refused", 0)
        os._exit(1)

    rank.redirect(scratch, log)
    torch.become({**order["variables"], **variables})
    rank.confine(scratch)
    warm_safety.watch(torch, call, give_up)
    if warm["swap"]:
        _swap(warm, scratch)
    install_tripwire(torch.stages, scratch)
    rank.run(scratch, number, call["kind"], call["target"], call["args"])


def _swap(warm: Warm, scratch: str) -> None:
    try:
        swapping.swap(warm["swap"], warm["site"])
    except Exception:  # a real overlay will show whether the edits or the swap are at fault
        rank.tell(scratch, "unswappable", 0)
        os._exit(1)


class Server:
    def __init__(self, listener: socket.socket, torch: Preloaded, ready: str) -> None:
        self.listener, self.torch, self.ready = listener, torch, ready
        self.needed = {path: _identity(path) for path in (listener.getsockname(), ready)}
        self.clients: list[socket.socket] = []
        self.supervisors: set[int] = set()

    def serve(self) -> None:
        while True:
            for ready in select.select([self.listener, *self.clients], [], [], 0.5)[0]:
                if ready is self.listener:
                    self.clients.append(self.listener.accept()[0])
                else:
                    self._take(ready)
            self._reap()
            if self.supervisors or select.select([self.listener, *self.clients], [], [], 0)[0]:
                continue
            is_retired = any(was is None or _identity(p) != was for p, was in self.needed.items())
            if not self.clients or is_retired:
                return

    def _take(self, client: socket.socket) -> None:
        self.clients.remove(client)
        line = client.detach()
        try:
            request = self._accepted(line)
        except OSError:
            request = None
        if request:
            if request["warm"]["swap"]:
                swapping.live_functions()
            pid = os.fork()
            if pid == 0:
                for other in (self.listener, *self.clients):
                    other.close()
                self._carry_out(line, request)
            self.supervisors.add(pid)
        os.close(line)

    def _accepted(self, line: int) -> Launch | KeepRank | None:
        """The client's request, if it needs a supervisor or a keeper. Others are answered here."""
        request: Request | None = supervisor.receive(line)
        if request is None or request["kind"] == "rank":
            return request
        if request["kind"] == "extend":
            self._extend(line, request)
            return None
        objection = self._objection(request)
        supervisor.answer(line, {"objection": objection})
        return request if request["kind"] == "run" and not objection else None

    def _carry_out(self, line: int, request: Launch | KeepRank) -> None:
        if request["kind"] == "rank":
            _keep_rank(line, request, self.torch)
        else:
            supervisor.supervise(
                line, request["order"], lambda watcher: _start(watcher, request, self.torch)
            )

    def _extend(self, line: int, request: Extend) -> None:
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(request["path"])
            listener.listen(256)
            pid = os.fork()
            if pid == 0:
                for other in (self.listener, *self.clients):
                    other.close()
                os.close(line)
                processes.adopt_orphans()
                signal.alarm(IMPORT_SECONDS)
                self.torch.add(*request["stage"])
                _serve(socket.socket(fileno=listener.detach()), self.torch, self.ready)
                os._exit(0)
        self.supervisors.add(pid)
        supervisor.answer(line, {"objection": None})

    def _objection(self, launch: Launch) -> str | None:
        order, warm = launch["order"], launch["warm"]
        of_ranks = rank_variables(0, 1, 0, False) if order["torchrun"] else ()
        differs = warm_safety.objection(self.torch, order, warm["call"], of_ranks)
        return differs or swapping.objection(warm["swap"])

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while True:
                pid, status = os.waitpid(-1, os.WNOHANG)
                if pid == 0:
                    return
                self.supervisors.discard(pid)
                if status:  # it was killed, and its ranks have passed to this process
                    for orphan in processes.descendants(spared=frozenset(self.supervisors)):
                        processes.send(orphan, signal.SIGKILL)


def _identity(path: str) -> int | None:
    try:
        return os.stat(path).st_ino
    except OSError:
        return None


def _serve(listener: socket.socket, torch: Preloaded, ready: str) -> None:
    signal.alarm(0)
    swapping.live_functions.cache_clear()
    server, path = Server(listener, torch, ready), listener.getsockname()
    server.serve()
    processes.kill_descendants()
    with contextlib.suppress(OSError):
        if _identity(path) == server.needed[path]:
            os.unlink(path)
        os.rmdir(os.path.dirname(path))


def main(descriptor: str, plan_json: str) -> None:
    if os.fork():  # the worker that started this may end while others still need it
        os._exit(0)
    plan = json.loads(plan_json)
    listener = socket.socket(fileno=int(descriptor))
    listener.set_inheritable(False)
    processes.adopt_orphans()
    signal.alarm(IMPORT_SECONDS)
    torch = Preloaded(plan["imports"])
    _serve(listener, torch, plan["ready"])
    shutil.rmtree(plan["scratch"], ignore_errors=True)
    os._exit(0)
