"""The cluster's live nodes, each asked once what it is."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import ray

from torchbisect_workers.errors import InfraError
from torchbisect_workers.machine import Node, installed_version
from torchbisect_workers.pool.connect import resource_of

ANSWER_SECONDS = 90


class Nodes:
    def __init__(self, own: Node | None) -> None:
        self._own = own
        self._known: dict[str, Node] = {}
        self._asked: dict[str, Any] = {}
        self._version = "" if own else installed_version()
        self._describe = ray.remote(num_cpus=0, max_retries=0)(_self_contained_question())

    def live(self, wait: bool = False) -> list[Node]:
        """The live nodes that offer a CPU. One that just joined is left out until it answers."""
        listed = {n["NodeID"]: n for n in ray.nodes() if n["Alive"] and n["Resources"].get("CPU")}
        for id in listed.keys() - self._known.keys() - self._asked.keys():
            if self._own:
                self._known[id] = _with_resources(self._own, listed[id])
            else:
                task = self._describe.options(label_selector={"ray.io/node-id": id})
                self._asked[id] = task.remote(self._version)
        if self._asked:
            questions = list(self._asked.values())
            seconds = ANSWER_SECONDS if wait else 0
            answered = ray.wait(questions, num_returns=len(questions), timeout=seconds)[0]
            for id in [id for id, question in self._asked.items() if question in answered]:
                self._take(self._asked.pop(id), listed.get(id))
        return [node for id, node in self._known.items() if id in listed]

    def _take(self, question: Any, entry: dict[str, Any] | None) -> None:
        try:
            answer = ray.get(question)
        except ray.exceptions.RayError:
            return  # it is asked again if it still lives
        if entry and isinstance(answer, str):
            raise InfraError(
                f"node {entry['NodeManagerHostname']} ({entry['NodeManagerAddress']}) has {answer},"
                f" and this machine has torchbisect {self._version}. Install the same torchbisect"
                " in the Python that runs Ray on every node."
            )
        if entry:
            self._known[entry["NodeID"]] = _with_resources(answer, entry)


def _with_resources(node: Node, entry: dict[str, Any]) -> Node:
    """The node with the CPUs and accelerators that Ray was told to offer, not the hardware's."""
    resources = entry["Resources"]
    device = node.device if node.accelerators else "hpu" if "HPU" in resources else "cuda"
    count = int(resources.get(resource_of(device), 0))
    declared = entry.get("Labels", {}).get("ray.io/accelerator-type", f"undescribed {device}")
    return replace(
        node,
        id=entry["NodeID"],
        cpus=int(resources["CPU"]),
        device=device if count else "cpu",
        accelerators=count,
        model=node.model or (declared if count else ""),
    )


def _self_contained_question() -> Callable[[str], object]:
    # A nested function is sent as code, so it also runs on a node that lacks this package.
    def describe(wanted: str) -> object:
        try:
            from torchbisect_workers import machine
        except ImportError:
            return "no torchbisect"
        if machine.installed_version() != wanted:
            return f"torchbisect {machine.installed_version()}"
        from torchbisect_workers.pool import tasks

        return tasks.describe()

    return describe
