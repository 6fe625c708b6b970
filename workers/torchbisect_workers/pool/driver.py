"""The process that speaks to Ray. When its socket to the controller closes, everything ends."""

import os
import queue
import sys
import threading
import time
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

from torchbisect_workers import temporary
from torchbisect_workers.errors import InfraError
from torchbisect_workers.inside import processes
from torchbisect_workers.orders import Down, Setup
from torchbisect_workers.pool import connect

LEAVE_SECONDS = 3


class Driver:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._setup: Setup = connection.recv()
        self._inbox: queue.Queue[Any] = queue.Queue()
        self._leaving = threading.Lock()
        # Ray's sockets live here, and a socket's path holds only 107 bytes.
        self._folders = ExitStack()
        self._private = self._folders.enter_context(
            temporary.folder(Path("/tmp"), temporary.SHORT_PREFIX)
        )
        with suppress(OSError):  # a probe will say what is wrong with the cache
            work = self._setup.cache / "work" / self._setup.session
            self._folders.enter_context(temporary.owned(work))

    def run(self) -> NoReturn:
        os.chdir(self._private)
        processes.adopt_orphans()
        threading.Thread(target=self._listen, daemon=True).start()
        try:
            if self._setup.node:
                connect.start_embedded(self._private, self._setup.node)
            else:
                connect.join_cluster(str(self._setup.address))
            import ray

            from torchbisect_workers.pool.scheduler import Scheduler

            Scheduler(self._setup, self._inbox, self._connection.send).run()
            ray.shutdown()
        except Exception as error:
            reason = str(error) if isinstance(error, InfraError) else f"Ray failed: {error!r}"
            with suppress(OSError):
                self._connection.send(Down(reason))
        self._leave()

    def _listen(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                self._inbox.put(self._connection.recv())
        if self._setup.address:
            self._inbox.put(None)
            time.sleep(LEAVE_SECONDS)
        self._leave()

    def _leave(self) -> NoReturn:
        # An embedded Ray holds nothing of value, and its orderly shutdown would take a second.
        self._leaving.acquire()
        processes.kill_descendants()
        temporary.remove_sockets(self._setup.session)
        self._folders.close()
        os._exit(0)


if __name__ == "__main__":
    os.set_inheritable(int(sys.argv[1]), False)
    Driver(Connection(int(sys.argv[1]))).run()
