"""The socket to a probe's supervisor. Closing it kills the probe."""

import json
import socket
import time
from collections.abc import Callable
from typing import Any

from torchbisect_workers.inside.protocol import Message


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._received = b""

    def send(self, message: Message) -> None:
        self._connection.settimeout(None)
        self._connection.sendall(json.dumps(message).encode() + b"\n")

    def receive(self, seconds: float, stop: Callable[[], bool] = lambda: False) -> Any:
        """The next message. None if the other end died, or said nothing in time."""
        deadline = time.monotonic() + seconds
        self._connection.settimeout(0.1)  # Ray's cancel gets through only between system calls
        while b"\n" not in self._received:
            try:
                chunk = self._connection.recv(1 << 16)
            except TimeoutError:
                if time.monotonic() > deadline:
                    return None
                if stop():
                    self._connection.sendall(b"stop")
                    stop = lambda: False  # noqa: E731
                continue
            except ConnectionError:
                return None
            if not chunk:
                return None
            self._received += chunk
        text, _, self._received = self._received.partition(b"\n")
        return json.loads(text)
