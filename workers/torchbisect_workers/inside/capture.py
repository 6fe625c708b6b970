"""One stream of output, of which the head and the tail are kept."""

from __future__ import annotations

import os

KEPT_BYTES = 1 << 20  # at each end


def open_pipe(path: str) -> int:
    os.mkfifo(path, 0o600)
    # Opened for writing too, so that it never reads as closed between two writers.
    return os.open(path, os.O_RDWR | os.O_NONBLOCK)


class Capture:
    def __init__(self, scratch: str, name: str) -> None:
        self.path = os.path.join(scratch, f"{name}.log")
        self.pipe = open_pipe(os.path.join(scratch, f"{name}.pipe"))
        self.head = bytearray()
        self.tail = bytearray()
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
        room = KEPT_BYTES - len(self.head)
        self.head += data[:room]
        self.tail += data[room:]
        del self.tail[:-KEPT_BYTES]
        return data

    def save(self) -> None:
        self.drain()
        head, tail, gap = self.head, self.tail, b""
        if self.size > len(head) + len(tail):
            # Cut at line ends, so that no half of a secret escapes being masked.
            head = head[: head.rfind(b"\n") + 1] or head
            tail = tail[tail.find(b"\n") + 1 :] or tail
            gap = b"\n[torchbisect: %d bytes left out]\n" % (self.size - len(head) - len(tail))
        with open(self.path, "wb") as file:
            file.write(head + gap + tail)
