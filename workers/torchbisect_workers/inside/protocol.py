"""The messages between a worker and the processes that run its probes. Each is a line of JSON.

A cold launch is an `Order` to a supervisor, which answers with a `Report`. A warm process takes any
`Request`. JSON turns each tuple into a list.
"""

from __future__ import annotations

import os
from typing import Any, Literal, TypedDict, Union

BOOT = os.path.join(os.path.dirname(__file__), "boot.py")  # which starts each of those processes
SKIP_CODE = 125  # with which a repro says that it cannot be tested
IMPORT_SECONDS = 600  # within which a warm process answers, or else ends itself

Ending = Literal[
    "exited",
    "timeout",
    "memory",  # the probe held too much
    "crowded",  # the node ran short, and other programs held most of it
    "abandoned",  # the worker hung up
    "unrunnable",  # a step's program could not be started
    # Only of a warm launch
    "wants",  # the ranks wait at an import, to start again with it preloaded
    "refused",  # a rank did what a fork cannot stand for; the scratch file of that name says what
    "unswappable",  # the edits could not be made in memory
]


class Order(TypedDict):
    """One probe on one node."""

    scratch: str
    workdir: str
    mounts: dict[str, list[str]]  # as `mounts.enter` takes them
    script: str | None  # None for a command
    args: list[str]  # the script's
    steps: list[list[str]]  # to run one after another, while each succeeds
    log: str  # the name of the steps' log
    ranks: list[int]  # none if a command starts its own
    torchrun: bool
    spans: bool  # other nodes have ranks too
    timeout: float
    memory: int  # bytes, or 0 for all
    variables: dict[str, str]
    # The worker keeps these two for when the probe has ended.
    began: int  # the file system's clock, in nanoseconds
    junit: tuple[str, str, dict[str, object]] | None  # a folder, a pattern and its files' stamps


class Call(TypedDict):
    """What a forked rank runs, in place of a new Python."""

    kind: Literal["script", "module", "program"]
    target: str
    args: list[str]
    is_command: bool
    is_pytest: bool
    importers: list[str]  # the files for whose sake libraries were preloaded
    options: tuple[str, ...] | None  # torchrun's, if the command was a torchrun line
    variables: dict[str, str]  # that those options give each rank
    port: int  # that they name, or 0


class Warm(TypedDict):
    """What a warm launch needs beside its order."""

    call: Call
    swap: list[dict[str, Any]]  # the edits to make in memory, as `swapping.swap` takes them
    site: str
    servers: list[str]  # the socket of each local rank's warm process


class Launch(TypedDict):
    """Answered with a `Verdict`. If that has no objection, a `run` goes on to its `Report`."""

    kind: Literal["check", "run"]
    order: Order
    warm: Warm


class KeepRank(TypedDict):
    """A supervisor's request for one of its ranks. Answered with `Kept`."""

    kind: Literal["rank"]
    order: Order
    warm: Warm
    number: int
    log: str
    variables: dict[str, str]
    supervisor: int  # whose mounts the rank joins


class Extend(TypedDict):
    """For a fork that imports one more stage and listens at `path`. Answered with a `Verdict`."""

    kind: Literal["extend"]
    path: str
    stage: tuple[str, str]  # its name, and the module to import first


Request = Union[Launch, KeepRank, Extend]


class Verdict(TypedDict):
    objection: str | None


class Kept(TypedDict):
    keeper: int  # process IDs
    rank: int


class Report(TypedDict):
    ending: Ending
    seconds: float
    stopped: float  # on the monotonic clock
    cpu_ms: int
    peak_kib: int
    failed: bool  # some rank has
    steps_left: int
    step_code: int | None
    started: list[int]  # ranks
    codes: list[tuple[int, int]]  # by rank, of those that ended
    stacks: list[tuple[int | None, str]]  # by rank, after a timeout


class Broken(TypedDict):
    """In place of a report: the probe could not be set up."""

    ending: Literal["broken"]
    reason: str


Message = Union[Order, Request, Verdict, Kept, Report, Broken]
