"""One stream of output, which is saved whole unless it is a flood."""

from __future__ import annotations

import os

MOST_BYTES = 256 << 20
KEPT_BYTES = 1 << 20  # at each end of a log that is cut
GAP = "\n[torchbisect: %d bytes left out]\n"


def open_pipe(path: str) -> int:
    os.mkfifo(path, 0o600)
    # Opened for writing too, so that it never reads as closed between two writers.
    return os.open(path, os.O_RDWR | os.O_NONBLOCK)


def shortened(head: bytes, tail: bytes, size: int) -> bytes:
    """The two ends of a log of `size` bytes, around a line that says how much is left out."""
    # Cut at line ends, so that no half of a secret escapes being masked.
    head = head[: head.rfind(b"\n") + 1] or head
    tail = tail[tail.find(b"\n") + 1 :] or tail
    return head + (GAP % (size - len(head) - len(tail))).encode() + tail


class Capture:
    def __init__(self, scratch: str, name: str) -> None:
        self.path = os.path.join(scratch, f"{name}.log")
        self.pipe = open_pipe(os.path.join(scratch, f"{name}.pipe"))
        self.unsaved = bytearray()  # of a flood, its tail
        self.size = 0

    def drain(self) -> bytes:
        """Read and return what waits in the pipe.

        It reads only once, so that the clock is still watched during a flood.
        """
        try:
            data = os.read(self.pipe, 1 << 20)
        except BlockingIOError:
            return b""
        self.size += len(data)
        self.unsaved += data
        if self.size > MOST_BYTES:
            del self.unsaved[:-KEPT_BYTES]
        elif len(self.unsaved) > 2 * KEPT_BYTES:
            with open(self.path, "ab") as file:
                file.write(self.unsaved[:-KEPT_BYTES])
            del self.unsaved[:-KEPT_BYTES]
        return data

    def save(self) -> None:
        self.drain()
        rest = bytes(self.unsaved)
        with open(self.path, "a+b") as file:
            if self.size > MOST_BYTES:
                file.seek(0)
                rest = shortened(file.read(KEPT_BYTES), rest, self.size)
                file.truncate(0)
            file.write(rest)
