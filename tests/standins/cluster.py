"""A real Ray cluster on loopback, whose nodes each have their own cache and working folder."""

import contextlib
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from torchbisect_workers.launch.cold import free_port
from torchbisect_workers.pool.connect import loopback_variables

_FOREIGN = ("UV_", "PIP_", "RAY_", "TORCHBISECT_", "PYTHONDONTWRITEBYTECODE")
# As text, so that this folder does not reach the nodes' import path.
_NODE = Path(__file__).with_name("node.py").read_text()


class Cluster:
    def __init__(self, folder):
        self.folder = folder
        self.private = Path(tempfile.mkdtemp(prefix="tb-", dir="/tmp"))
        self.port = free_port()
        self.nodes = []
        self._ray = {
            **loopback_variables(self.private),
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(16),
        }

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for node in reversed(self.nodes):
            self.kill(node)
        shutil.rmtree(self.private, ignore_errors=True)

    @property
    def variables(self):
        """What a user of this cluster has set. HOME stays the user's own."""
        own = {name: value for name, value in self._ray.items() if name != "HOME"}
        return {**own, "TORCHBISECT_RAY_ADDRESS": f"127.0.0.1:{self.port}"}

    def add_node(self, cpus=2, gpus=0, env=None):
        """The first is the head. Its GPUs are only declared."""
        folder = self.folder / f"node{len(self.nodes)}"
        folder.mkdir(parents=True)
        role = "worker" if self.nodes else "head"
        words = [sys.executable, "-c", _NODE, self.port, role, cpus, gpus, self.private]
        variables = {
            **{name: value for name, value in os.environ.items() if not name.startswith(_FOREIGN)},
            **self._ray,
            "TORCHBISECT_CACHE": str(folder / "cache"),
            "UV_NO_CONFIG": "1",
            "UV_PYTHON_DOWNLOADS": "never",
            "PIP_CONFIG_FILE": os.devnull,
            "GLOO_SOCKET_IFNAME": "lo",
            "PYTHONUNBUFFERED": "1",
            **(env or {}),
        }
        with (folder / "log").open("wb") as log:
            node = subprocess.Popen(
                list(map(str, words)),
                cwd=folder,
                env=variables,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        node.folder = folder
        self.nodes.append(node)
        self._await(node)
        return node

    def kill(self, node):
        """As a power cut would, but for what has left the node's process tree."""
        if node.poll() is None:
            for process in [psutil.Process(node.pid), *psutil.Process(node.pid).children(True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
        node.wait()
        node.stdin.close()

    def _await(self, node):
        deadline, log = time.monotonic() + 180, node.folder / "log"
        while "The node is up." not in log.read_text(errors="replace"):
            assert node.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.1)
        socket.create_connection(("127.0.0.1", self.port)).close()
