"""Forks the supervisor of one cold probe after another, which saves starting Python for each.

A guard and its supervisor each clean up when the other is killed: Ray kills the direct children of
a worker that dies.
"""

from __future__ import annotations

import contextlib
import os
import socket

from torchbisect_workers.inside import processes, supervisor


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
                if order := supervisor.receive(lines[0]):
                    supervisor.supervise(lines[0], order, supervisor.Supervisor.next_step)
                os._exit(0)
            os.close(lines[0])
            os.waitpid(pid, 0)
            processes.kill_descendants()
            control.send(b".")
