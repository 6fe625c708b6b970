"""One try at one piece of work, on one node or spanning several."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import ray
from ray.util.scheduling_strategies import (
    NodeAffinitySchedulingStrategy,
    PlacementGroupSchedulingStrategy,
)

from torchbisect_workers.orders import Host, NodeShare, ProbeOrder, ProbeReply
from torchbisect_workers.pool import tasks
from torchbisect_workers.pool.connect import resource_of
from torchbisect_workers.pool.messages import Work
from torchbisect_workers.pool.placement import Placement
from torchbisect_workers.pool.tasks import Offered, TaskResult

# Ray would retry without limit after a kill for memory, and end the worker after each GPU task.
_remote = ray.remote(max_retries=0, max_calls=0)
_perform, _get_ready, _stop = map(_remote, (tasks.perform, tasks.get_ready, tasks.stop))
GRACE_SECONDS = 10  # for the other nodes' ranks, after one node's have failed


class AbandonedError(Exception):
    pass


class Attempt:
    def __init__(self, work: Work, placement: Placement, preferred: str) -> None:
        self.work, self.placement, self.preferred = work, placement, preferred
        self.cancelled = False
        self._abandoned = threading.Event()
        self._references: list[Any] = []

    def start(
        self, host: Host | None, offered: Offered, report: Callable[[TaskResult | Exception], None]
    ) -> None:
        def perform() -> None:
            try:
                if isinstance(self.work, ProbeOrder) and self.placement.parts > 1:
                    report(self._span(self.work, offered))
                else:
                    report(self._single(host, offered))
            except Exception as error:
                for reference in self._references:
                    with suppress(Exception):
                        ray.cancel(reference)  # not forced, so that the task cleans up
                report(error)

        threading.Thread(target=perform, daemon=True).start()

    def cancel(self) -> None:
        """Abandon it, with no report to the controller and no further try."""
        self.cancelled = True
        self.abandon()

    def abandon(self) -> None:
        self._abandoned.set()

    def _single(self, host: Host | None, offered: Offered) -> TaskResult:
        options = self._resources()
        if host is None:
            options["label_selector"] = self._selector()
            options["scheduling_strategy"] = _preferring(self.preferred)
        return self._all([_perform.options(**options).remote(self.work, host, offered)])[0]

    def _span(self, order: ProbeOrder, offered: Offered) -> TaskResult:
        count = self.placement.parts
        shape = {"CPU": self.placement.cpus}
        shape[resource_of(order.needs.device)] = self.placement.accelerators
        group = ray.util.placement_group(
            [shape] * count, "STRICT_SPREAD", bundle_label_selector=[self._selector()] * count
        )
        try:
            strategies = [PlacementGroupSchedulingStrategy(group, part) for part in range(count)]
            options = [{**self._resources(), "scheduling_strategy": s} for s in strategies]
            ready = self._all([_get_ready.options(**o).remote(order, offered) for o in options])
            for answer in ready:
                if isinstance(answer.value, Exception):
                    return answer
            assert isinstance(ready[0].value, tuple)
            spans = [NodeShare(count, part, *ready[0].value) for part in range(count)]
            parts = [
                _perform.options(**option).remote(order, None, {}, span)
                for option, span in zip(options, spans, strict=True)
            ]
            return _merged(self._all(parts, lambda part: _stop_on(ready[part].node_id, order)))
        finally:
            ray.util.remove_placement_group(group)

    def _all(
        self, references: list[Any], stop: Callable[[int], None] | None = None
    ) -> list[TaskResult]:
        """Each task's result. Raises once one is lost, as its peers then fail through no fault."""
        self._references = references
        answers: dict[Any, TaskResult] = {}
        failed_at = None
        while waiting := [reference for reference in references if reference not in answers]:
            if self._abandoned.is_set():
                raise AbandonedError("its nodes left the cluster")
            for reference in ray.wait(waiting, timeout=0.1)[0]:
                answers[reference] = ray.get(reference)
                if stop and failed_at is None and _has_failed(answers[reference]):
                    failed_at = time.monotonic()
            if stop and failed_at and time.monotonic() - failed_at > GRACE_SECONDS:
                for reference in waiting:
                    stop(references.index(reference))
                stop = None
        return [answers[reference] for reference in references]

    def _resources(self) -> dict[str, Any]:
        options: dict[str, Any] = {"num_cpus": self.placement.cpus}
        if count := self.placement.accelerators:
            resource = resource_of(self.work.needs.device)
            options |= (
                {"num_gpus": count} if resource == "GPU" else {"resources": {resource: count}}
            )
        return options

    def _selector(self) -> dict[str, str]:
        return {"ray.io/node-id": f"in({','.join(self.placement.nodes)})"}


def _preferring(node_id: str) -> object:
    """A strategy that takes this node if it has room, or Ray's default if Ray cannot say that.

    Plain soft affinity is no fallback: it would wait for a busy node while others idle.
    """
    try:
        return NodeAffinitySchedulingStrategy(node_id, soft=True, _spill_on_unavailable=True)
    except TypeError:
        return "DEFAULT"


def _stop_on(node_id: str, order: ProbeOrder) -> None:
    _stop.options(num_cpus=0, label_selector={"ray.io/node-id": node_id}).remote(order)


def _has_failed(answer: TaskResult) -> bool:
    reply = answer.value
    return not isinstance(reply, ProbeReply) or any(rank.code != 0 for rank in reply.end.ranks)


def _merged(answers: list[TaskResult]) -> TaskResult:
    replies = [answer.value for answer in answers if isinstance(answer.value, ProbeReply)]
    for answer in answers:
        if not isinstance(answer.value, ProbeReply):
            return answer
    ends = [reply.end for reply in replies]
    end = replace(
        max(ends, key=lambda end: ("exited", "timeout", "memory").index(end.ending)),
        ranks=tuple(rank for end in ends for rank in end.ranks),
        seconds=max(end.seconds for end in ends),
        peak_rss_mib=max(end.peak_rss_mib for end in ends),
        cpu_seconds=sum(end.cpu_seconds for end in ends),
        read_outside=max(end.read_outside for end in ends),
        left_outside=max(end.left_outside for end in ends),
    )
    node = ",".join(reply.node for reply in replies)
    archives = tuple(archive for reply in replies for archive in reply.archives)
    return TaskResult(
        answers[0].node_id, replace(replies[0], end=end, node=node, archives=archives)
    )
