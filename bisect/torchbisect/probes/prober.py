"""Takes each probe from the outcome cache, or else through its environment to the pool."""

import os
import queue
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TypeVar, cast

from torchbisect.git.trees import Checkout
from torchbisect.model.builds import Build
from torchbisect.model.errors import InfraError, OutOfBudgetError, UntestableError
from torchbisect.model.options import Settings
from torchbisect.model.plans import Job, Probe, Repro
from torchbisect.model.protocols import Catalog, LocalProject, Unmet, Watcher
from torchbisect.model.records import Outcome, Result
from torchbisect.probes import parity, retry_policy
from torchbisect.probes.cluster import Cluster
from torchbisect.probes.environments import Environments, Prefetcher, Stage, Staged
from torchbisect.probes.outcome_cache import OutcomeCache
from torchbisect.probes.probe_queue import PendingProbe, Slot, WaitingList
from torchbisect.probes.retry_policy import Caution, Retry
from torchbisect.store import Store
from torchbisect_workers.cuda import Gpu
from torchbisect_workers.orders import Done, Down, FunctionCall, Needs, ProbeReply, Remark
from torchbisect_workers.types import EnvSpec

T = TypeVar("T")
MOST_OVERTAKEN = 3  # times that one probe runs again because the checkout changed under it


class PoolProber:
    """The real `Prober`. Other threads only put events in its queue, so it needs no lock."""

    def __init__(
        self,
        settings: Settings,
        store: Store,
        run_id: str,
        catalog_for: Callable[[Repro], Catalog],
        checkout_of: Callable[[Repro], Checkout],
        watcher: Watcher,
        package: str | None = None,
    ) -> None:
        self._events: queue.SimpleQueue[Staged | Done | Remark | Down] = queue.SimpleQueue()
        self.cluster = Cluster(settings, store, self._events.put)
        self.environments = Environments(settings, store, catalog_for, checkout_of, watcher)
        self.cache = OutcomeCache(settings, store, run_id, self.cluster, self.environments, package)
        self.used: dict[Slot, Result] = {}  # for `bisect logs`, stored ones included
        self._catalog_for = catalog_for
        self._watcher, self._home = watcher, settings.home
        self._logs = settings.home / "logs" / run_id
        self._steering: dict[Probe, Outcome] = {}
        self._deadline = time.monotonic() + (settings.budget or float("inf"))
        self._waiting = WaitingList()
        self._prefetcher = Prefetcher(self.environments.stage, self._events.put, self.cluster.room)
        self._staged: dict[Stage, Staged] = {}  # while a run needs it
        self._untestable: dict[Stage, str] = {}
        self._cautions: dict[Repro, Caution] = {}  # which all of a repro's probes now need
        self._untold: dict[Slot, Probe] = {}  # runs that have ended, and wait for their baseline's
        self._returned: dict[str, object] = {}  # by `on_worker`'s calls
        self._lost: str | None = None

    def submit(self, probe: Probe) -> None:
        if self._waiting.has(probe):
            return
        runs, new = self._runs_for(probe), []
        for run in (run for run in runs if not self._waiting.knows(run.slot)):
            if known := self.cache.known(run):
                self._settle(run, known)
            else:
                new.append(run)
        if new:
            self._check_budget()
        self._waiting.add(probe, [run.slot for run in runs], new)
        if self._waiting.is_answered(probe):
            self._compare(probe)
        for run in new:
            self._start(run)

    def wait(self) -> list[tuple[Probe, Outcome]]:
        while self._waiting.is_blocked():
            self._step()
        arrived = [(probe, self._answer(probe)) for probe in self._waiting.answered]
        for probe, _ in arrived:
            self._waiting.remove(probe)
        return arrived

    def pending(self) -> list[Probe]:
        return self._waiting.probes

    def cancel(self, probe: Probe) -> None:
        if self._waiting.has(probe) and (slot := self._waiting.slot_of(probe)) in self._untold:
            self._watcher.ran(self._untold.pop(slot), self._waiting.outcomes[slot])
        for run in self._waiting.remove(probe):
            if run.env:
                self.cluster.pool.cancel(run.id)
            self._release(run.stage)

    def run(self, probes: Sequence[Probe]) -> list[Outcome]:
        try:
            for probe in probes:
                self.submit(probe)
            while not all(map(self._waiting.is_answered, probes)):
                self._step()
            return list(map(self._answer, probes))
        finally:
            for probe in probes:
                self.cancel(probe)

    @contextmanager
    def within(self, seconds: float) -> Iterator[None]:
        whole = self._deadline
        self._deadline = min(whole, time.monotonic() + seconds)
        try:
            yield
        finally:
            self._deadline = whole

    def is_late(self) -> bool:
        return time.monotonic() >= self._deadline

    def stored(self, probe: Probe) -> Outcome | None:
        ended = self._waiting.outcomes
        found = [ended.get(run.slot) or self.cache.known(run) for run in self._runs_for(probe)]
        return self._given(probe, list(filter(None, found))) if all(found) else None

    @contextmanager
    def searching(self, *, steered: bool) -> Iterator[None]:
        self.cache.search = "steered" if steered else "afresh"
        try:
            yield
        finally:
            for probe in self.pending():
                self.cancel(probe)
            ended = self._waiting.outcomes
            for slot in [slot for slot, outcome in ended.items() if outcome.steers]:
                del ended[slot], self.used[slot]
            self.cache.search, self._steering = None, {}

    def steering(self) -> dict[Probe, Outcome]:
        return dict(self._steering)

    def width(self, job: Job) -> int:
        if self._cautions.get(job.repro, Caution()).alone:
            return 1
        needs = self.cluster.needs(job, self._catalog_for(job.repro).target.device)
        placement = self.cluster.place(needs)
        return 1 if isinstance(placement, str) else placement.width

    def is_installed(self, repro: Repro, build: Build) -> bool:
        if self.cluster.is_local:
            return self.environments.is_installed(repro, build)
        spec = self.environments.stored_spec(repro, build)
        keys = (key for node in self.cluster.nodes() for key in node.environments)
        return spec is not None and any(key.startswith(spec.key) for key in keys)

    def prefetch(self, repro: Repro, builds: Iterable[Build]) -> None:
        self._prefetcher.hint((repro, b) for b in builds if b.wheel and not b.unavailable)

    def packages(self, outcome: Outcome) -> dict[str, str]:
        return self.environments.locks.packages(outcome.lock)

    def lock(self, outcome: Outcome) -> str:
        return self.environments.locks.text(outcome.lock)

    def unmet(self, repro: Repro, build: Build) -> list[Unmet]:
        return self.environments.locks.unmet(repro, build, self._catalog_for(repro))

    def dependencies(self, repro: Repro, project: LocalProject) -> list[str]:
        return self.environments.locks.dependencies(repro, project, self._catalog_for(repro))

    def requirements(self, repro: Repro) -> list[str]:
        return self.environments.locks.asked(repro, self._catalog_for(repro))

    @contextmanager
    def site_packages(self, repro: Repro, build: Build) -> Iterator[Path]:
        with self.environments.environment(repro, build) as environment:
            yield environment.site_packages

    def gpu(self, device: str) -> Gpu | None:
        return self.cluster.gpu(device)

    def on_worker(
        self,
        device: str,
        function: Callable[..., T],
        *args: object,
        beside: tuple[Repro, Build] | None = None,
    ) -> T:
        self._check_budget()
        needs = Needs(device=device, machine=self.cluster.machine(device), alone=True)
        if isinstance(placement := self.cluster.place(needs), str):
            raise InfraError(f"nothing can be built for {device}: {placement}")
        env = self.environments.spec(*beside) if beside else None
        call = FunctionCall(os.urandom(4).hex(), function, args, needs, env)
        self.cluster.pool.submit(call)
        while call.id not in self._returned:
            self._step()
        value = self._returned.pop(call.id)
        if isinstance(value, Exception):
            raise value
        return cast("T", value)

    def close(self) -> None:
        if warm := sys.modules.get("torchbisect_workers.launch.warm"):
            warm.release_all()
        self.cluster.close()

    # The way of one run: its environment, the pool, the store

    def _runs_for(self, probe: Probe) -> list[PendingProbe]:
        """The probe's own run, and then those that it is compared with."""
        runs = [self.cache.keyed(each) for each in (probe, *parity.references(probe))]
        return list({run.slot: run for run in runs}.values())

    def _start(self, run: PendingProbe) -> None:
        if run.stage in self._untestable:
            self._settle(run, run.unrun("error", self._untestable[run.stage]))
            return
        self.cluster.pool  # noqa: B018 - Ray starts while the environment is made
        self._watcher.waiting(self._waiting.running)
        if run.stage in self._staged:
            self._dispatch(run, self._staged[run.stage])
        else:
            self._prefetcher.want(run.stage)

    def _step(self) -> None:
        """Wait for one event and act on it. Once the time is spent, drop what runs and raise."""
        if self._lost:
            raise InfraError(self._lost)
        try:
            event = self._events.get(timeout=min(max(self._deadline - time.monotonic(), 0), 1))
        except queue.Empty:
            if self.is_late():
                for probe in self.pending():
                    if not self._waiting.is_answered(probe):
                        self.cancel(probe)
                raise OutOfBudgetError("--budget is spent") from None
            return
        if isinstance(event, Down):
            self._lost = event.reason
        elif isinstance(event, Remark):
            self._watcher.say(event.text)
        elif isinstance(event, Staged):
            self._take_staged(event)
        elif run := self._waiting.by_id(event.id):
            self._take_reply(run, event.value)
        else:
            self._returned[event.id] = event.value

    def _take_staged(self, staged: Staged) -> None:
        runs, result = self._waiting.by_stage(staged.stage), staged.result
        if not runs or staged.stage in self._staged:
            return
        if isinstance(result, UntestableError):
            self._untestable[staged.stage] = str(result)
            for run in runs:
                self._keep(run, run.unrun("error", str(result)))
        elif isinstance(result, Exception):
            for run in runs:
                self._end(run, run.unrun("error", str(result)))
            raise result
        else:
            self._staged[staged.stage] = staged
            for run in runs:
                self._dispatch(run, staged)

    def _dispatch(self, run: PendingProbe, staged: Staged) -> None:
        assert isinstance(staged.result, EnvSpec)
        if known := self.cache.known(run):  # another command may have run it meanwhile
            self._end(run, known)
            return
        cluster, run.env = self.cluster, staged.result
        run.caution = run.caution.plus(self._cautions.get(run.repro, Caution()))
        run.started, places = time.time(), (self._home, self._logs)
        try:
            order = run.order(run.env, cluster.session, *places, same_machine=cluster.is_local)
        except UntestableError as error:
            self._keep(run, run.unrun("error", str(error)))
            return
        if staged.environment:
            cluster.warm_up(order, staged.environment)
        cluster.pool.submit(order)

    def _take_reply(self, run: PendingProbe, reply: object) -> None:
        if not isinstance(reply, ProbeReply):
            self._keep(run, run.unrun("error", str(reply)))
            return
        if self.cluster.is_local:
            run.files.check_unchanged()
        if run.snapshot and run.snapshot is not run.files.snapshot():
            self._run_again(run)
            return
        had = run.caution.plus(Caution(alone=run.probe.alone))
        result = retry_policy.verdict(run.judged(reply, self._logs), had, reply.shared_device)
        if isinstance(result, Retry):
            self._retry(run, result)
        else:
            self._keep(run, result)

    def _run_again(self, run: PendingProbe) -> None:
        """The user's edit may have shown through its revision."""
        run.overtaken += 1
        if run.overtaken > MOST_OVERTAKEN:
            why = f"tracked files of {run.repro.checkout} change whenever it runs"
            self._keep(run, run.unrun("error", why))
        else:
            self._watcher.say(f"retry    {run.repro.name}: the checkout changed while it ran")
            self._waiting.renumber(run)
            self._dispatch(run, self._staged[run.stage])

    def _retry(self, run: PendingProbe, retry: Retry) -> None:
        repro, again = run.repro, [run]
        run.caution = run.caution.plus(retry.caution)
        self._watcher.say(f"retry    {repro.name} runs {retry.caution.words}: {retry.why}")
        if retry.lasting:
            self._cautions[repro] = retry.caution.plus(self._cautions.get(repro, Caution()))
            # Those that ran beside it may have met it in some other way.
            launched = (other for other in self._waiting.of_repro(repro) if other.env)
            again += [o for o in launched if o.caution.plus(retry.caution) != o.caution]
        for each in again:
            self.cluster.pool.cancel(each.id)
            self._waiting.renumber(each)
        for each in again:
            self._dispatch(each, self._staged[each.stage])

    def _keep(self, run: PendingProbe, outcome: Outcome) -> None:
        self.cache.keep(run, outcome)
        if run.job.baseline and any(asker.job is run.job for asker in run.askers):
            self._untold[run.slot] = run.probe
        else:
            check = run.job.check
            self._watcher.ran(run.probe, check(outcome) if check else outcome)
        self._end(run, outcome)

    def _end(self, run: PendingProbe, outcome: Outcome) -> None:
        self._settle(run, outcome)
        self._release(run.stage)

    def _settle(self, run: PendingProbe, outcome: Outcome) -> None:
        job = run.probe.job
        self.used[run.slot] = Result(job.repro.name, job.cell, outcome)
        self._waiting.settle(run.slot, outcome)
        for probe in filter(self._waiting.is_answered, run.askers):
            self._compare(probe)

    def _compare(self, probe: Probe) -> None:
        """Tell what an answered probe's baseline makes of it, if it has one."""
        if probe.job.baseline is None:
            return
        slot, answer = self._waiting.slot_of(probe), self._answer(probe)
        self.used[slot] = replace(self.used[slot], outcome=answer)
        if ran := self._untold.pop(slot, None):
            if answer is not self._waiting.outcomes[slot]:
                self.cache.keep_compared(answer)
            self._watcher.ran(ran, answer)

    def _release(self, stage: Stage) -> None:
        """Let the environment go, if the run that just left was the last to need it."""
        self._watcher.waiting(self._waiting.running)
        if not self._waiting.needs_stage(stage):
            self._staged.pop(stage, None)
            self._prefetcher.release(stage)

    def _answer(self, probe: Probe) -> Outcome:
        return self._given(probe, self._waiting.outcomes_of(probe))

    def _given(self, probe: Probe, outcomes: Sequence[Outcome]) -> Outcome:
        answer = parity.judged(probe.job, outcomes)
        if any(outcome.steers for outcome in outcomes):
            answer = self._steering[probe] = replace(answer, steers=True)
        return answer

    def _check_budget(self) -> None:
        if self.is_late():
            raise OutOfBudgetError("--budget is spent")
