"""Time and peak memory of triage on huge logs: `python benchmarks/triage.py [MEGABYTES]`.

Each log is made as it is read, and each is read by a fresh process.
"""

import json
import resource
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from itertools import count
from typing import Any

from torchbisect.failures import triage

LIMIT_MB = 200
ROOT = "the last failure of the log"
ENDING = f"""
[rank0]: Traceback (most recent call last):
[rank0]:   File "/job/train.py", line 9, in <module>
[rank0]:     main()
[rank0]: RuntimeError: {ROOT}
""".encode()


def _training() -> Iterator[bytes]:
    line = "[rank{}]:2025-07-21 14:19:24,343 - root - INFO - step: {} loss: 7.12 tps: 6,512\n"
    chunk = "".join(line.format(step % 8, step) for step in range(12_000)).encode()
    while True:
        yield chunk


def _one_line() -> Iterator[bytes]:
    while True:
        yield b"step 12 loss 7.12 " * 58_000


def _tracebacks() -> Iterator[bytes]:
    """No two alike, so that none can be folded into another."""
    frame = (
        '[rank{0}]:   File "/env/site-packages/torch/nn/modules/module.py", line {1}, in f{1}\n'
        "[rank{0}]:     return forward_call(*args, **kwargs)\n"
        "[rank{0}]:            ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^\n"
    )
    stacks = ["".join(frame.format(rank, depth) for depth in range(30)) for rank in range(8)]
    letters = str.maketrans("0123456789", "ghijklmnop")
    for number in count():
        rank, name = number % 8, str(number).translate(letters)
        header = f"[rank{rank}]: Traceback (most recent call last):\n"
        yield f"{header}{stacks[rank]}[rank{rank}]: KeyError: '{name}'\n".encode()


SHAPES: dict[str, Callable[[], Iterator[bytes]]] = {
    "training log": _training,
    "no newlines": _one_line,
    "endless tracebacks": _tracebacks,
}


class _Log:
    def __init__(self, pieces: Iterator[bytes], size: int) -> None:
        self._pieces, self._left, self._ending = pieces, size, ENDING

    def read(self, size: int) -> bytes:
        if self._left <= 0:
            ending, self._ending = self._ending, b""
            return ending
        data = bytearray()
        while len(data) < min(size, self._left):
            data += next(self._pieces)
        self._left -= len(data)
        return bytes(data)


def _peak_mb() -> float:
    try:  # Linux carries the parent's peak over into ru_maxrss
        with open("/proc/self/status") as status:
            return next(int(row.split()[1]) for row in status if row.startswith("VmHWM")) / 976.5625
    except OSError:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def _read(shape: str, megabytes: int) -> dict[str, Any]:
    log: Any = _Log(SHAPES[shape](), megabytes * 10**6)
    started = time.process_time()
    found = triage.triage(log, {}, [], "-").signature
    return {
        "cpu_seconds": round(time.process_time() - started, 1),
        "peak_mb": round(_peak_mb()),
        "found": found is not None and found.message == ROOT,
    }


def measure(megabytes: int = 1000) -> dict[str, dict[str, Any]]:
    """For each shape of log: CPU seconds, peak memory, and whether the root failure was found."""
    return {
        shape: json.loads(
            subprocess.check_output([sys.executable, __file__, str(megabytes), shape])
        )
        for shape in SHAPES
    }


def main(arguments: list[str]) -> int:
    megabytes = int(arguments[0]) if arguments else 1000
    if arguments[1:]:
        print(json.dumps(_read(arguments[1], megabytes)))
        return 0
    results = measure(megabytes)
    print(f"| {megabytes} MB log | CPU seconds | Peak memory, MB | Root failure found |")
    print("|---|---|---|---|")
    for shape, row in results.items():
        print(f"| {shape} | {row['cpu_seconds']} | {row['peak_mb']} | {row['found']} |")
    return 0 if all(row["found"] and row["peak_mb"] < LIMIT_MB for row in results.values()) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
