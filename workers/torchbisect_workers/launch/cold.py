"""A plain launch: the command itself, the environment's Python, or its real torchrun."""

import socket
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from torchbisect_workers.launch.line import BOOT, Line, Message
from torchbisect_workers.orders import Span

# Beyond the probe's own limit: time to take stacks and to kill.
CLEAN_UP_SECONDS = 180


def free_port(address: str = "127.0.0.1") -> int:
    with socket.create_server((address, 0)) as listener:
        return int(listener.getsockname()[1])


def script_words(python: Path, order: Message, span: Span | None) -> list[str]:
    rank = [str(python), BOOT, "rank", order["scratch"], order["script"], *order["args"]]
    if not order["torchrun"]:
        return rank
    span = span or Span(nodes=1, position=0, address="127.0.0.1", port=free_port())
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


def launch(order: Message, stop: Callable[[], bool]) -> Message | None:
    ours, theirs = socket.socketpair()
    with theirs:
        keeper = subprocess.Popen(
            [sys.executable, "-I", "-S", BOOT, "keeper", str(theirs.fileno())],
            env={},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            start_new_session=True,
        )
    try:
        with ours:
            line = Line(ours)
            line.send(order)
            return line.receive(order["timeout"] + CLEAN_UP_SECONDS, stop)
    finally:
        keeper.wait()
