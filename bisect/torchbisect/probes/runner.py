"""Takes tickets through staging and the pool, and stores each outcome as it arrives."""

import os
import queue
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from torchbisect.model.errors import InfraError, OutOfBudgetError, UntestableError
from torchbisect.model.options import Settings
from torchbisect.model.protocols import Watcher
from torchbisect.model.records import Outcome
from torchbisect.probes.cluster import Cluster
from torchbisect.probes.environments import Environments
from torchbisect.probes.outcome_cache import OutcomeCache
from torchbisect.probes.pending import PendingProbe
from torchbisect.probes.prefetcher import Prefetcher, Stage, Staged
from torchbisect_workers.envs import Environment
from torchbisect_workers.orders import Needs, ProbeOrder, ProbeReply
from torchbisect_workers.pool.messages import Call, Done, Down
from torchbisect_workers.types import EnvSpec

Event = Staged | Done | Down
ENVIRONMENT_BYTES = 6 * 10**9


class Runner:
    def __init__(
        self,
        settings: Settings,
        logs: Path,
        events: "queue.SimpleQueue[Event]",
        parts: tuple[Cluster, Environments, OutcomeCache, Watcher],
        finished: Callable[[PendingProbe, Outcome], None],
    ) -> None:
        self._settings, self._logs, self._events, self._finished = settings, logs, events, finished
        self._cluster, self._environments, self._cache, self._watcher = parts
        self._deadline = time.monotonic() + (settings.budget or float("inf"))
        self._stager: Prefetcher | None = None
        self._hints: list[Stage] = []
        self._tickets: dict[str, PendingProbe] = {}
        self._by_stage: dict[Stage, dict[str, PendingProbe]] = {}
        self._staged: dict[Stage, Staged] = {}
        self._untestable: dict[Stage, str] = {}
        self._returned: dict[str, object] = {}
        self._lost: str | None = None

    def start(self, ticket: PendingProbe) -> None:
        stage = _stage_of(ticket)
        if stage in self._untestable:
            self._finished(ticket, ticket.unrun("error", self._untestable[stage]))
            return
        self.check_budget()
        self._cluster.pool  # noqa: B018 - Ray starts while the environment is made
        self._tickets[ticket.id] = ticket
        self._by_stage.setdefault(stage, {})[ticket.id] = ticket
        self._watcher.waiting(len(self._tickets))
        if stage in self._staged:
            self._dispatch(ticket, self._staged[stage])
        else:
            self._staging().want(stage)

    def drop(self, ticket: PendingProbe) -> None:
        if ticket.env:
            self._cluster.pool.cancel(ticket.id)
        self._forget(ticket)

    def hint(self, stages: Iterable[Stage]) -> None:
        """Kept back until a probe must really run, so that a stored search installs nothing."""
        self._hints = list(stages)
        if self._stager:
            self._stager.hint(self._hints)

    def call(self, function: Callable[..., object], args: tuple[object, ...]) -> object:
        self.check_budget()
        call = Call(os.urandom(4).hex(), function, args, Needs(alone=True))
        self._cluster.pool.submit(call)
        while call.id not in self._returned:
            self.step()
        value = self._returned.pop(call.id)
        if isinstance(value, Exception):
            raise value
        return value

    def check_budget(self) -> None:
        if time.monotonic() >= self._deadline:
            raise OutOfBudgetError("--budget is spent")

    def step(self) -> None:
        """Wait for one thing to happen."""
        if self._lost:
            raise InfraError(self._lost)
        try:
            event = self._events.get(timeout=min(max(self._deadline - time.monotonic(), 0), 1))
        except queue.Empty:
            self.check_budget()
            return
        if isinstance(event, Down):
            self._lost = event.reason
        elif isinstance(event, Staged):
            self._take_staged(event)
        elif ticket := self._tickets.get(event.id):
            self._take_reply(ticket, event.value)
        else:
            self._returned[event.id] = event.value

    def _staging(self) -> Prefetcher:
        if self._stager is None:
            cpus = sum(node.cpus for node in self._cluster.nodes())
            room = (
                self._settings.cache_size // ENVIRONMENT_BYTES if self._cluster.is_local else cpus
            )
            limit = max(2, min(cpus, room))
            self._stager = Prefetcher(self._environments.stage, self._events.put, limit)
        return self._stager

    def _take_staged(self, staged: Staged) -> None:
        tickets = list(self._by_stage.get(staged.stage, {}).values())
        if not tickets or staged.stage in self._staged:
            return
        if isinstance(staged.result, UntestableError):
            self._untestable[staged.stage] = str(staged.result)
            for ticket in tickets:
                self._finish(ticket, ticket.unrun("error", str(staged.result)))
        elif isinstance(staged.result, Exception):
            for ticket in tickets:
                self._forget(ticket)
                self._finished(ticket, ticket.unrun("error", str(staged.result)))
            raise staged.result
        else:
            self._staged[staged.stage] = staged
            for ticket in tickets:
                self._dispatch(ticket, staged)
            self._staging().hint(self._hints)

    def _dispatch(self, ticket: PendingProbe, staged: Staged) -> None:
        assert isinstance(staged.result, EnvSpec)
        if known := self._cache.known(ticket):  # another command may have run it meanwhile
            self._forget(ticket)
            self._finished(ticket, known)
            return
        cluster, ticket.env = self._cluster, staged.result
        order = ticket.order(ticket.env, cluster.session, self._logs, same_machine=cluster.is_local)
        if staged.environment and not cluster.ready.is_set():
            self._warm_up(order, staged.environment)
        cluster.pool.submit(order)

    def _warm_up(self, order: ProbeOrder, environment: Environment) -> None:
        """Import torch while Ray starts. Which accelerators a probe gets is not yet known."""
        from torchbisect_workers.launch.probe import ProbeLaunch

        if order.root and order.folder and order.needs.device == "cpu":
            ProbeLaunch(order, self._cluster.host, environment, order.root, order.folder).warm_up()

    def _take_reply(self, ticket: PendingProbe, reply: object) -> None:
        if not isinstance(reply, ProbeReply):
            self._finish(ticket, ticket.unrun("error", str(reply)))
            return
        if self._cluster.is_local:
            ticket.sources.check_unchanged()
        self._finish(ticket, ticket.judged(reply, self._logs))

    def _finish(self, ticket: PendingProbe, outcome: Outcome) -> None:
        self._cache.keep(ticket, outcome)
        self._forget(ticket)
        self._watcher.ran(ticket.probe, outcome)
        self._finished(ticket, outcome)

    def _forget(self, ticket: PendingProbe) -> None:
        stage = _stage_of(ticket)
        del self._tickets[ticket.id], self._by_stage[stage][ticket.id]
        self._watcher.waiting(len(self._tickets))
        if not self._by_stage[stage]:
            del self._by_stage[stage]
            self._staged.pop(stage, None)
            self._staging().release(stage)


def _stage_of(ticket: PendingProbe) -> Stage:
    return ticket.probe.job.repro, ticket.probe.build
