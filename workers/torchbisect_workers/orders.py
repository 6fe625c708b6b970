"""The work that the controller sends to a node, by way of Ray's driver, and what comes back."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import takewhile
from pathlib import Path
from typing import Literal

from torchbisect_workers.machine import Node
from torchbisect_workers.types import EnvSpec, ProbeEnd, Recorded, Words


@dataclass(frozen=True)
class Torchrun:
    """What a torchrun line asks for on one node."""

    ranks: int
    options: tuple[str, ...]  # as they were spelled, which an old release may not know
    variables: dict[str, str]  # that its options give each rank
    port: int = 0  # if it names one


@dataclass(frozen=True)
class PythonCall:
    """A command that does nothing but start Python, once or under torchrun."""

    kind: Literal["script", "module", "program"]  # a program is a script in the environment's bin
    target: str
    args: Words
    variables: dict[str, str]  # that `env` sets before it
    torchrun: Torchrun | None = None

    @property
    def is_pytest(self) -> bool:
        return self.kind != "script" and self.target == "pytest"


@dataclass(frozen=True)
class WarmPlan:
    # What it imports before it does anything else, in order. Each is a module or `module:name`,
    # with the file that imports it.
    imports: tuple[tuple[str, str], ...] = ()
    # Torch's lazy imports that come next: a stage of inside/preload.py, and its first module
    stages: tuple[tuple[str, str], ...] = ()

    def without_libraries(self) -> "WarmPlan | None":
        """The plan that imports only torch ahead. None if something else comes before that."""
        own = takewhile(lambda each: re.match(r"torch\b", each[0]), self.imports)
        return replace(self, imports=imports) if (imports := tuple(own)) else None


@dataclass(frozen=True)
class Host:
    """A node's own settings. The controller gives them when the node is its own machine."""

    cache: Path
    cache_size: int
    variables: dict[str, str] = field(repr=False)


@dataclass(frozen=True)
class Needs:
    ranks: int = 1
    device: str = "cpu"
    machine: str | None = None  # only nodes of this kind; None is any
    alone: bool = False
    may_span: bool = False  # a command launches its own ranks, so it cannot
    free_device: bool = False  # no other program may be using its accelerators


@dataclass(frozen=True)
class Candidate:
    """A text that runs in place of the repro's own program, as `bisect reduce` made it."""

    text: str = field(repr=False)
    # From the working folder: the one whose files lie beside it. None: it runs in an empty one.
    among: str | None
    warm: WarmPlan | None = None
    # The commands that it may start. None: it is the original, uncut, and so is not confined.
    programs: tuple[str, ...] | None = ()
    data: tuple[str, ...] = ()  # from the working folder: what it may not read, once it is alone


@dataclass(frozen=True)
class Script:
    """A Python script, which the node launches on every rank."""

    path: str  # relative to the root of the repro's files; of a candidate, only its name
    args: Words = ()
    torchrun: bool = False
    candidate: Candidate | None = None

    @property
    def words(self) -> tuple[Words, ...]:
        """The user's own, in which a secret may stand."""
        return (self.args,)


@dataclass(frozen=True)
class Commands:
    """Commands that run one after another, and start any ranks themselves."""

    words: tuple[Words, ...]
    call: PythonCall | None = None  # what they amount to, if that is known
    tests: tuple[str, ...] = ()  # the patterns of those to run; none means all
    tests_done: tuple[str, ...] = ()  # the IDs of those to leave out
    junit: str | None = None


# Which of the compiler's earlier work may serve a probe. Each takes in the one before.
Reuse = Literal["nothing", "toolchain", "kernels"]


@dataclass(frozen=True)
class ProbeOrder:
    id: str
    session: str  # warm processes serve one command only
    env: EnvSpec
    needs: Needs
    timeout: float
    workdir: str  # relative to the root of the repro's files
    program: Script | Commands
    variables: dict[str, str]  # the cell's
    passed: dict[str, str] = field(repr=False)  # from the user's shell; may hold secrets
    warm: WarmPlan | None = None
    package: str | None = None  # the one under test, which the repro must import from its install
    root: Path | None = None  # on the controller's own machine: the files in place...
    folder: Path | None = None  # ...and where logs go
    bundle: str | None = None  # elsewhere: the blob that holds the files
    record: Recorded | None = None
    reuse: Reuse = "kernels"
    swap: str | None = None  # the plan of edits that each rank makes in its memory
    pass_env: tuple[str, ...] = ()  # those of `passed` that the config asked for
    private: tuple[Path, ...] = ()  # in place: folders of its own, beside the working folder...
    shared: tuple[Path, ...] = ()  # ...and what may lie inside those without being its own
    import_folders: tuple[str, ...] = ()  # for PYTHONPATH, from the working folder

    @property
    def call(self) -> PythonCall | None:
        """The one Python call that its commands amount to, if they do."""
        return self.program.call if isinstance(self.program, Commands) else None

    @property
    def candidate(self) -> Candidate | None:
        return self.program.candidate if isinstance(self.program, Script) else None

    @property
    def in_memory(self) -> "ProbeOrder | None":
        """The same probe without making its overlay, if a warm rank may be able to do without."""
        swap = self.env.overlay and self.env.overlay.swap
        if not swap or not self.warm or not isinstance(self.program, Script):
            return None
        return replace(self, env=replace(self.env, overlay=swap.under), swap=swap.plan)

    @property
    def blobs(self) -> tuple[str, ...]:
        return (*self.env.all_blobs, self.bundle) if self.bundle else self.env.all_blobs


@dataclass(frozen=True)
class NodeShare:
    """One node's share of a cell that no node holds alone."""

    nodes: int
    position: int
    address: str
    port: int


@dataclass(frozen=True)
class ProbeReply:
    end: ProbeEnd
    torch_version: str
    commit: str | None
    variant: str | None
    node: str
    archives: tuple[bytes, ...] = field(default=(), repr=False)  # the folder, from other machines
    torch_needs: dict[str, str] = field(default_factory=dict)  # what each package asks of torch
    shared_device: bool | None = None  # whether others were on its GPUs; None if that is unknown


# What passes between the controller and the driver.


@dataclass(frozen=True)
class Setup:
    session: str
    cache: Path  # the controller's, where blobs come from and return to
    jobs: int | None
    address: str | None  # of a cluster; without one, Ray is embedded and these two are given:
    host: Host | None = None
    node: Node | None = None


@dataclass(frozen=True)
class FunctionCall:
    """Other work for a node, such as a source build."""

    id: str
    function: Callable[..., object]
    args: tuple[object, ...]
    needs: Needs
    env: EnvSpec | None = None  # the node makes it, and passes it as a last argument

    @property
    def blobs(self) -> tuple[str, ...]:
        return self.env.blobs if self.env else ()


Work = ProbeOrder | FunctionCall


@dataclass(frozen=True)
class Cancel:
    id: str


@dataclass(frozen=True)
class Ready:
    nodes: tuple[Node, ...]


@dataclass(frozen=True)
class Done:
    id: str
    value: object  # an InfraError if the work could not be done


@dataclass(frozen=True)
class Remark:
    text: str  # for the user, at once


@dataclass(frozen=True)
class Down:
    reason: str
