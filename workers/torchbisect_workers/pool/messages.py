"""What passes between the controller and the driver."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from torchbisect_workers.machine import Node
from torchbisect_workers.orders import Host, Needs, ProbeOrder


@dataclass(frozen=True)
class Setup:
    session: str
    cache: Path  # the controller's, where blobs come from and return to
    jobs: int | None
    address: str | None  # of a cluster; without one, Ray is embedded and these two are given:
    host: Host | None = None
    node: Node | None = None


@dataclass(frozen=True)
class Call:
    """Other work for a node, such as a source build."""

    id: str
    function: Callable[..., object]
    args: tuple[object, ...]
    needs: Needs


Work = ProbeOrder | Call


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
class Down:
    reason: str
