"""Watches one probe: its output, its clock, its memory and every process that it starts.

The order comes down a socket and the report goes back up it. If the socket closes, whoever wanted
the probe has died or lost interest, and everything is killed.
"""

from __future__ import annotations

import contextlib
import json
import os
import select
import signal
import socket
import time
from collections.abc import Callable
from typing import Any, cast

from torchbisect_workers.inside import mounts, processes, rank
from torchbisect_workers.inside.capture import Capture, open_pipe
from torchbisect_workers.inside.processes import freeze, stacks_of_command, take_stacks
from torchbisect_workers.inside.protocol import Broken, Ending, Message, Order, Report

LOOK_SECONDS = 0.2
# After a rank fails, the others may go on while they work, and briefly while they only wait.
GRACE_WORKING, GRACE_WAITING = 30, 2
# torchrun gives almost none. But the rank that failed first may end after its victim.
GRACE_COMMAND = 1
GRACE_IMPORTING = 0.5  # for the other ranks to come to the import at which one has stopped
SCARCE = 0.07  # of the node's memory; Ray kills its workers at 0.05
WEIGHING_PAUSE = 10  # times as long as it took, which grows with the heap


class Supervisor:
    def __init__(self, line: int, order: Order) -> None:
        self.line, self.order, self.scratch = line, order, order["scratch"]
        self.ranks = order["ranks"]
        self.logs = {name: Capture(self.scratch, name) for name in self._log_names()}
        self.events = open_pipe(os.path.join(self.scratch, "events"))
        self.steps = list(order["steps"])
        self.step_pid: int | None = None
        self.step_code: int | None = None
        self.pids: dict[int, int] = {}
        self.keepers: dict[int, int] = {}  # by its socket: the parent of a rank that is not ours
        self.codes: dict[int, int] = {}
        self.stacks: list[tuple[int | None, str]] = []
        self.peak_kib = self.cpu_ms = 0
        self.held = 0  # bytes
        self.weigh_after = 0.0
        self.older = processes.everyone()  # so none is the probe's, and none need be read
        self.ending: Ending | None = None
        self.began = self.worked = time.monotonic()
        self.failed: float | None = None
        self.wanting: list[float] = []  # when each rank stopped at an import
        self.satisfied = 0  # processes whose recorder has all that it was asked for
        self.wake, self.alarm = os.pipe()

    def _log_names(self) -> list[str]:
        return list(dict.fromkeys([self.order["log"], *map(self.log_of, self.ranks)]))

    def log_of(self, number: int) -> str:
        """A command's ranks share its log, as they do under its own torchrun."""
        return f"rank{number}" if self.order["script"] else self.order["log"]

    def fork(self) -> int:
        """Fork, as `os.fork` does. In the child, nothing of the supervisor is left open."""
        pid = os.fork()
        if pid == 0:
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            pipes = [log.pipe for log in self.logs.values()]
            for descriptor in (
                self.line,
                self.events,
                self.wake,
                self.alarm,
                *pipes,
                *self.keepers,
            ):
                os.close(descriptor)
            processes.become_repro()
        return pid

    def next_step(self) -> None:
        words = self.steps.pop(0)
        self.step_code, self.step_pid = None, self.fork()
        if self.step_pid == 0:
            try:
                rank.redirect(self.scratch, self.order["log"])
                for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these
                    signal.signal(number, signal.SIG_DFL)
                os.execvpe(words[0], words, self.order["variables"])
            except OSError as error:
                os.write(2, f"cannot run {words[0]}: {error.strerror}\n".encode(errors="replace"))
                rank.tell(self.scratch, "unrunnable", 0)
            finally:
                os._exit(127)

    def watch(self, start: Callable[[Supervisor], None]) -> Report:
        os.set_blocking(self.alarm, False)
        signal.set_wakeup_fd(self.alarm, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        kills = processes.kernel_memory_kills()
        start(self)
        poller, pipes = select.poll(), {log.pipe: log for log in self.logs.values()}
        for descriptor in (self.line, self.events, self.wake, *pipes, *self.keepers):
            poller.register(descriptor, select.POLLIN)
        looked = self.began
        while self.ending is None:
            for descriptor, _ in poller.poll(LOOK_SECONDS * 1000):
                if descriptor in pipes:
                    pipes[descriptor].drain()
                elif descriptor == self.line:
                    self.ending = "exited" if os.read(self.line, 64) else "abandoned"
                elif descriptor in self.keepers:
                    raise OSError("the process that kept a rank was killed")
                else:
                    self._hear()
            if self.ending is None and time.monotonic() - looked >= LOOK_SECONDS:
                looked = time.monotonic()
                self._look(looked)
        killed = {-signal.SIGKILL, 128 + signal.SIGKILL} & {self.step_code, *self.codes.values()}
        if killed and self.ending == "exited" and processes.kernel_memory_kills() > kills:
            self.ending = "memory" if self.held > processes.memory()[0] / 2 else "crowded"
        return self._finish()

    def _hear(self) -> None:
        """Take in exits and events. Exits first: an event is always sent before its exit."""
        if select.select([self.wake], [], [], 0)[0]:
            os.read(self.wake, 4096)
        self._reap()
        while select.select([self.events], [], [], 0)[0]:
            for line in os.read(self.events, 1 << 16).decode().splitlines():
                event, *numbers = line.split()
                self._note(event, *map(int, numbers))
        if self.ending is None and self.step_code == 0 and self.steps:
            self.next_step()
        elif self.ending is None and self._is_over():
            self.ending = "exited"

    def _reap(self) -> None:
        while True:
            try:
                pid, status, usage = os.wait4(-1, os.WNOHANG)
            except ChildProcessError:
                return
            if pid == 0:
                return
            code = os.waitstatus_to_exitcode(status)
            if pid == self.step_pid:
                self.step_code = code
                if not self.ranks:
                    self._count(*rank.used(usage))
            for number in (n for n, known in self.pids.items() if known == pid):
                self._note("ended", number, code, *rank.used(usage))

    def _count(self, peak_kib: int, cpu_ms: int) -> None:
        self.peak_kib, self.cpu_ms = max(self.peak_kib, peak_kib), self.cpu_ms + cpu_ms

    def _note(self, event: str, number: int, *values: int) -> None:
        if event == "started":
            self.pids[number] = values[0]
        elif event == "ended":
            self.codes[number] = values[0]
            self._count(*values[1:])
        elif event == "wants":
            self.wanting.append(time.monotonic())
            if len(self.wanting) >= len(self.ranks):
                self.ending = "wants"
        elif event == "enough":  # `number` processes are to say so
            self.satisfied += 1
            if self.satisfied >= number and self.failed is None:
                self.ending, self.step_code = "exited", 0
                self.codes = dict.fromkeys(self.ranks, 0)
        elif event != "raised":
            self.ending = cast(Ending, event)
        if self.failed is None and (event == "raised" or self.codes.get(number)):
            self.failed = self.worked = time.monotonic()

    def _is_over(self) -> bool:
        if self.step_code is not None:
            return True
        if not self.ranks or len(self.codes) < len(self.ranks):
            return False
        if self.step_pid and not self.order["torchrun"]:
            return False  # it is about to exit, which is quicker than finding and killing it
        # Across nodes this torchrun may hold the store that the other nodes' ranks still use.
        return not self.order["spans"] or self.failed is not None

    def _look(self, now: float) -> None:
        self.older &= processes.everyone()  # the ID of one that has ended may be used again
        pids = processes.descendants(self.older, self.keepers.values())
        total, available = processes.memory()
        limit, is_scarce = self.order["memory"] or total, available < total * SCARCE
        self._weigh(pids, min(limit, total / 10 if is_scarce else total / 2))
        if any(map(processes.is_working, pids)):
            self.worked = now
        if self.held > limit:
            self.ending = "memory"
        elif is_scarce and self.held > total / 10:
            # With less than half of the node, the blame may lie with its neighbours.
            self.ending = "memory" if self.held > total / 2 else "crowded"
        elif self.wanting:
            if now > min(self.wanting[0] + GRACE_WORKING, self.worked + GRACE_IMPORTING):
                self.ending = "wants"
        elif now - self.began > self.order["timeout"]:
            self.ending = "timeout" if self.failed is None else "exited"
        elif self.failed:
            longest = GRACE_WORKING if self.order["script"] else GRACE_COMMAND
            if min(self.failed + longest, self.worked + GRACE_WAITING) < now:
                self.ending = "exited"

    def _weigh(self, pids: list[int], harmless: float) -> None:
        """Note what the probe holds. Resident sizes are quick to read, and never too low."""
        resident, began = sum(map(processes.resident_bytes, pids)), time.monotonic()
        if resident <= harmless:
            self.held, self.weigh_after = resident, 0.0
        elif began >= self.weigh_after:
            self.held = sum(map(processes.proportional_bytes, pids))
            self.weigh_after = began + WEIGHING_PAUSE * (time.monotonic() - began)

    def _finish(self) -> Report:
        assert self.ending
        seconds = time.monotonic() - self.began
        if self.ending == "timeout":
            frozen = freeze(processes.descendants(keepers=self.keepers.values()))
            if not self.ranks:
                self.stacks = stacks_of_command(frozen, self.logs[self.order["log"]].drain)
            for number in sorted(self.pids.keys() - self.codes.keys()):
                stack = take_stacks(self.pids[number], self.logs[self.log_of(number)].drain)
                self.stacks.append((number, stack))
        processes.kill_descendants()
        for keeper in self.keepers:  # each kills its own, and then hangs up
            with contextlib.suppress(OSError):
                os.write(keeper, b".")
                os.read(keeper, 1)
        for log in self.logs.values():
            log.save()
        return {
            "ending": self.ending,
            "seconds": seconds,
            "stopped": self.began + seconds,
            "cpu_ms": self.cpu_ms,
            "failed": self.failed is not None,
            "steps_left": len(self.steps),
            "peak_kib": max(self.peak_kib, self.held >> 10 if self.ending == "memory" else 0),
            "started": sorted(self.pids),
            "codes": list(self.codes.items()),
            "step_code": self.step_code,
            "stacks": self.stacks,
        }


def receive(line: int) -> Any:
    """The next message, or None if the other end has hung up."""
    data = b""
    while not data.endswith(b"\n"):
        chunk = os.read(line, 1 << 16)
        if not chunk:
            return None
        data += chunk
    return json.loads(data)


def answer(line: int, message: Message) -> None:
    data = json.dumps(message).encode() + b"\n"
    while data:
        data = data[os.write(line, data) :]


def supervise(line: int, order: Order, start: Callable[[Supervisor], None]) -> None:
    """Watch one probe, send its report, and end this process.

    Only a rank that `start` forked leaves this function, by its SystemExit.
    """
    me = os.getpid()
    try:
        try:
            processes.become_supervisor()
            if order["mounts"]:
                mounts.enter(order["mounts"])
            os.chdir(order["workdir"])
            report: Report | Broken = Supervisor(line, order).watch(start)
        except OSError as error:
            if os.getpid() != me:
                raise
            report = {"ending": "broken", "reason": str(error)}
        if report["ending"] == "abandoned":
            import shutil

            shutil.rmtree(order["scratch"], ignore_errors=True)
        else:
            answer(line, report)
    finally:
        if os.getpid() == me:
            processes.kill_descendants()
            os._exit(0)


# A guard forks the supervisor of one cold probe after another, and so starts Python only once.
#
# A guard and its supervisor each clean up when the other is killed: Ray kills the direct children
# of a worker that dies.


def main(descriptor: str) -> None:
    """Fork a supervisor for each probe's socket that arrives on the control socket.

    It answers with a byte once no process of that probe is left.
    """
    control = socket.socket(fileno=int(descriptor))
    processes.adopt_orphans()
    with contextlib.suppress(ConnectionError):
        while lines := socket.recv_fds(control, 1, 1)[1]:
            pid = os.fork()
            if pid == 0:
                control.close()
                if order := receive(lines[0]):
                    supervise(lines[0], order, Supervisor.next_step)
                os._exit(0)
            os.close(lines[0])
            os.waitpid(pid, 0)
            processes.kill_descendants()
            control.send(b".")
