"""`bisect doctor`: what a search will need, and how to mend what is missing."""

import os
import shutil
import tempfile
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Literal

from torchbisect.builds import check_indexes, wanted_device
from torchbisect.cli import INFRASTRUCTURE, options, output
from torchbisect.model.errors import InfraError
from torchbisect.model.options import Settings, Target
from torchbisect.model.words import count
from torchbisect.probes.cluster import Cluster
from torchbisect.request import Request
from torchbisect.store import Store
from torchbisect_workers import toolchain
from torchbisect_workers.envs import Cache
from torchbisect_workers.files import readable
from torchbisect_workers.git import GitError, require_version
from torchbisect_workers.machine import Node, require_linux

ONE_ENVIRONMENT = 7 * 10**9
_ROOM = "A release can take 6 GB: run `bisect env prune --all`, or move TORCHBISECT_CACHE."


@dataclass(frozen=True)
class Check:
    name: str
    status: Literal["ok", "warning", "problem"]  # with a warning, most searches still work
    detail: str


def examine(request: Request) -> int:
    settings = options.settings(request)
    require_linux()
    target = options.target(request)
    target = replace(target, device=wanted_device(settings, target))
    store, of_store = _store(settings)
    target, of_nodes = _nodes(settings, store, target) if store else (target, [])
    checks = [Check(*found) for found in check_indexes(settings, target, store)]
    checks += [_disk(settings), _git(), of_store, *of_nodes]
    if request.json:
        output.print_json({"checks": list(map(asdict, checks))})
    else:
        output.print_rows([(check.status, check.name, check.detail) for check in checks])
    return INFRASTRUCTURE if any(check.status == "problem" for check in checks) else 0


def _disk(settings: Settings) -> Check:
    try:
        settings.cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=settings.cache) as folder:
            Path(folder, "a").touch()
            os.link(Path(folder, "a"), Path(folder, "b"))
    except OSError as error:
        fix = "Set TORCHBISECT_CACHE to a writable folder on a disk that has hard links."
        return Check("disk", "problem", f"{settings.cache}: {error.strerror}. {fix}")
    free = shutil.disk_usage(settings.cache).free
    detail = f"{readable(free)} free for {settings.cache}, whose budget is"
    detail += f" {readable(settings.cache_size)}"
    if free >= ONE_ENVIRONMENT:
        return Check("disk", "ok", detail)
    return Check("disk", "warning", f"{detail}. {_ROOM}")


def _git() -> Check:
    try:
        require_version()
    except GitError as error:
        return Check("git", "warning", f"{error}. Commits and projects need it.")
    return Check("git", "ok", shutil.which("git") or "")


def _store(settings: Settings) -> tuple[Store | None, Check]:
    try:
        store = Store(settings.home)
    except InfraError as error:
        return None, Check("store", "problem", str(error))
    return store, Check("store", "ok", str(store.path))


def _nodes(settings: Settings, store: Store, target: Target) -> tuple[Target, list[Check]]:
    """The target as the nodes settle it, and the checks of Ray and of each."""
    try:
        with closing(Cluster(settings, store, lambda _: None)) as cluster:
            cluster.wait_until_ready()
            nodes, target = cluster.nodes(), cluster.settled(target)
    except InfraError as error:
        return target, [Check("ray", "problem", str(error))]
    where = settings.ray_address or "embedded, on loopback"
    ray = Check("ray", "ok", f"{where}: {count(len(nodes), 'node')}")
    if not nodes:
        ray = Check("ray", "problem", f"{where}: no node offers a CPU. Start a worker node.")
    checks = [ray]
    if cluster.notes:
        checks.append(Check("accelerators", "warning", " ".join(cluster.notes)))
    if not settings.ray_address:  # a cluster's nodes have examined themselves
        entries = Cache(settings.cache, settings.cache_size).entries()
        nodes = tuple(toolchain.examined(node, entries) for node in nodes)
    return target, [*checks, *map(_node, nodes), _compiler(nodes)]


def _compiler(nodes: Sequence[Node]) -> Check:
    """Of the compilers, Python's headers, and the ptxas of each build that is installed."""
    lacks = [f"On {node.name} {lack}." for node in nodes for lack in node.lacks]
    if lacks:
        return Check("compiler", "warning", " ".join(lacks))
    return Check("compiler", "ok", "nothing that `torch.compile` needs is missing")


def _node(node: Node) -> Check:
    has = [count(node.cpus, "core"), node.system, f"{readable(node.free_bytes)} free"]
    if node.accelerators:
        capability = node.gpu and node.gpu.capability
        more = ", compute capability {}.{}".format(*capability) if capability else ""
        has.insert(1, f"{node.accelerators} {node.device} ({node.model}{more})")
    if node.free_bytes < ONE_ENVIRONMENT:
        return Check(f"node {node.name}", "warning", f"{', '.join(has)}. {_ROOM}")
    return Check(f"node {node.name}", "ok", f"{', '.join(has)}.")
