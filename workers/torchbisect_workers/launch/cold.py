"""A plain launch: the command itself, the environment's Python, or its real torchrun."""

import atexit
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from torchbisect_workers.inside.protocol import BOOT, Broken, Order, Report
from torchbisect_workers.launch.channel import Channel
from torchbisect_workers.orders import NodeShare

# Beyond the probe's own limit: time to take stacks and to kill.
CLEAN_UP_SECONDS = 180


def free_port(address: str = "127.0.0.1") -> int:
    with socket.create_server((address, 0)) as listener:
        return int(listener.getsockname()[1])


def script_words(python: Path, order: Order, span: NodeShare | None) -> list[str]:
    assert order["script"]
    rank = [str(python), BOOT, "rank", order["scratch"], order["script"], *order["args"]]
    if not order["torchrun"]:
        return rank
    span = span or NodeShare(nodes=1, position=0, address="127.0.0.1", port=free_port())
    return [
        # As `python -m torch.distributed.run`, but a `torch` or `random.py` in the working
        # folder cannot shadow anything, just as with the `torchrun` script.
        *(str(python), "-c", _TORCHRUN),
        # With underscores, which every release takes.
        *(f"--nnodes={span.nodes}", f"--node_rank={span.position}"),
        *(f"--master_addr={span.address}", f"--master_port={span.port}"),
        *(f"--nproc_per_node={len(order['ranks'])}", "--max_restarts=0"),
        *("--monitor_interval=0.1", "--no_python", *rank),
    ]


_TORCHRUN = "import sys; del sys.path[0]; from torch.distributed.run import main; main()"


def launch(order: Order, stop: Callable[[], bool]) -> Report | Broken | None:
    ours, theirs = socket.socketpair()
    with ours:
        with theirs:
            guard = _guard_for(theirs)
        try:
            line = Channel(ours)
            line.send(order)
            report: Report | Broken | None = line.receive(order["timeout"] + CLEAN_UP_SECONDS, stop)
            return report
        finally:
            ours.close()
            if guard.has_cleaned_up():
                _idle.append(guard)


class _Guard:
    """The parent of each supervisor. It ends when this process does."""

    def __init__(self) -> None:
        self._control, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-S", BOOT, "supervisor", str(theirs.fileno())],
                env={},
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    def take(self, line: socket.socket) -> None:
        socket.send_fds(self._control, [b"."], [line.fileno()])

    def has_cleaned_up(self) -> bool:
        """Wait until no process of the guard's probe is left. False if the guard died."""
        with suppress(ConnectionError):
            if self._control.recv(1):
                return True
        self.close()
        return False

    def close(self) -> None:
        self._control.close()
        self._process.wait()


_idle: list[_Guard] = []


def _guard_for(line: socket.socket) -> _Guard:
    with suppress(IndexError):
        while guard := _idle.pop():
            try:
                guard.take(line)
                return guard
            except ConnectionError:  # it was killed while it was idle
                guard.close()
    guard = _Guard()
    guard.take(line)
    return guard


@atexit.register
def _close_idle() -> None:
    while _idle:
        _idle.pop().close()
