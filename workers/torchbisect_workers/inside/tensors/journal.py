"""Writes a process's records as the job goes, without ever making the job wait for one."""

from __future__ import annotations

import contextlib
import json
import linecache
import os
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from .fingerprints import Sums, sums_of
from .protocol import SUFFIX, Fact, Record
from .shards import OpaqueError, Shard, is_in_flight, shard_of

MOST_UNREAD = 4096  # fingerprints on a device, which are otherwise fetched when the step ends
MOST_FRAMES = 3
_TORCH = os.path.dirname(torch.__file__) + os.sep
_SITE = os.path.dirname(os.path.dirname(torch.__file__)) + os.sep
_STANDARD = os.path.dirname(os.__file__) + os.sep
_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_BACKWARD = os.path.join(_TORCH, "autograd", "__init__.py")


class Journal:
    def __init__(self, folder: str) -> None:
        self.folder, self.step = folder, 1
        self._rank = int(os.environ["RANK"]) if os.environ.get("RANK", "").isdigit() else 0
        self._file: int | None = None
        self._in_flight: list[tuple[Record, Any, int]] = []  # each with the tensor's version
        self._unread: list[tuple[Record, Sums]] = []
        self._told: set[tuple[Fact, str]] = set()
        os.register_at_fork(after_in_child=self._start_afresh)

    def _start_afresh(self) -> None:
        self._file, self._in_flight, self._unread, self._told = None, [], [], set()

    def tensor(self, record: Record, tensor: Any, find: Callable[[Any], Shard] = shard_of) -> None:
        """Write the record with the tensor's fingerprint, now or once the job has waited for it."""
        record = self._stamped(record)
        if find is shard_of and is_in_flight(tensor):
            self._in_flight.append((record, tensor, _version(tensor)))
        else:
            self._measure(record, tensor, find)

    def write(self, record: Record) -> None:
        self._write(self._stamped(record))

    def fact(self, name: Fact, text: str = "") -> None:
        """Write what holds for the whole run, once."""
        if (name, text) not in self._told:
            self._told.add((name, text))
            self.write({"kind": "fact", "name": name, "text": text})

    def catch_up(self) -> None:
        """Measure the collectives' results that have arrived."""
        waiting, self._in_flight = self._in_flight, []
        for record, tensor, version in waiting:
            if _version(tensor) != version:
                self._write({**record, "text": "a collective's result that was overwritten"})
            elif is_in_flight(tensor):
                self._in_flight.append((record, tensor, version))
            else:
                self._measure(record, tensor, shard_of)

    def flush(self) -> None:
        self.catch_up()
        for record, _, _ in self._in_flight:
            self._write({**record, "text": "a collective's result that was never waited for"})
        self._in_flight = []
        self._read()

    def _measure(self, record: Record, tensor: Any, find: Callable[[Any], Shard]) -> None:
        try:
            sums = sums_of(find(tensor))
        except OpaqueError as error:
            self._write({**record, "text": str(error)})
            return
        self._unread.append((record, sums))
        if (sums.is_ready and len(self._unread) == 1) or len(self._unread) >= MOST_UNREAD:
            self._read()

    def _read(self) -> None:
        unread, self._unread = self._unread, []
        for record, sums in unread:
            self._write({**record, "fingerprint": sums.read()})

    def _stamped(self, record: Record) -> Record:
        if dist.is_available() and dist.is_initialized():
            self._rank = dist.get_rank()
        return {"step": self.step, "rank": self._rank, "time": time.time(), **record}

    def _write(self, record: Record) -> None:
        if self._file is None:
            name = os.path.join(self.folder, f"{os.getpid()}{SUFFIX}")
            self._file = os.open(name, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        os.write(self._file, json.dumps(record).encode() + b"\n")


def _version(tensor: Any) -> int:
    return 0 if tensor.is_inference() else int(tensor._version)


def user_frames(frame: Any = None) -> list[tuple[str, int, str]]:
    """The innermost frames that are not torch's. In a backward, only those that it has called."""
    frame, found = frame or sys._getframe(1), list[tuple[str, int, str]]()
    while frame is not None and len(found) < MOST_FRAMES:
        code, path = frame.f_code, frame.f_code.co_filename
        if path == _BACKWARD:
            break
        is_standard = path.startswith(_STANDARD) and not path.startswith(_SITE)
        is_plumbing = code.co_name in ("__torch_function__", "__torch_dispatch__")
        if not (path.startswith((_TORCH, _OURS, "<")) or is_standard or is_plumbing):
            line = frame.f_lineno or 0
            found.append((_short(path), line, linecache.getline(path, line).strip()[:200]))
        frame = frame.f_back
    return found


def _short(path: str) -> str:
    """The same on every build and in every probe's copy of the folder."""
    for folder in (_SITE, os.path.join(os.environ.get("PWD", "/"), "")):
        if path.startswith(folder):
            return path[len(folder) :]
    return os.path.basename(path) if os.path.isabs(path) else path


@contextlib.contextmanager
def unseen() -> Iterator[None]:
    """Keeps the recorder's own operators from autograd, autocast and the job's modes."""
    native = torch._C
    with native.DisableTorchFunction(), native._DisableTorchDispatch():
        was_enabled = torch.is_grad_enabled()
        native._set_grad_enabled(False)
        try:
            with native._DisableAutocast():
                yield
        finally:
            native._set_grad_enabled(was_enabled)
