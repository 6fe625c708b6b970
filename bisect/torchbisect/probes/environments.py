"""From a repro and a build to its lock and its environment, made in the background."""

import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace

from torchbisect.git.trees import Checkout
from torchbisect.model.builds import Build
from torchbisect.model.errors import InfraError, UsageError
from torchbisect.model.options import Settings
from torchbisect.model.plans import Repro
from torchbisect.model.protocols import Catalog, Watcher
from torchbisect.probes.locks import Locks
from torchbisect.store import Store
from torchbisect_workers.envs import Cache, Environment
from torchbisect_workers.locking import cores
from torchbisect_workers.types import EnvSpec, RevisionFiles, public_version

Stage = tuple[Repro, Build]
THREADS = 2


@dataclass(frozen=True)
class Staged:
    stage: Stage
    result: EnvSpec | Exception
    environment: Environment | None = None  # on a cluster, each node makes its own


# Makes it, and holds it on the stack. With `only_if_room`, it evicts nothing and may give None.
Make = Callable[[Stage, ExitStack, bool], Staged | None]


class Prefetcher:
    """Gets environments ready: those that probes wait for, then likely next ones.

    It holds at most `room()` at once, so that none is evicted before its turn.
    """

    def __init__(self, make: Make, tell: Callable[[Staged], None], room: Callable[[], int]) -> None:
        self._make, self._tell, self._room = make, tell, room
        self._limit = 0  # until the first `want`
        self._changed = threading.Condition()
        self._wanted: dict[Stage, None] = {}
        self._likely: list[Stage] = []  # the latest hint, whole
        self._hints: list[Stage] = []  # what is left of it to try
        self._failed_hints: set[Stage] = set()
        self._making: dict[Stage, bool] = {}  # True for a hint
        self._held: dict[Stage, ExitStack] = {}

    def want(self, stage: Stage) -> None:
        """Make the environment, tell of it once, and hold it until it is released."""
        is_first = not self._limit
        self._limit = self._limit or self._room()
        with self._changed:
            self._wanted[stage] = None
            self._changed.notify_all()
        for _ in range(THREADS if is_first else 0):
            threading.Thread(target=self._work, daemon=True).start()

    def release(self, stage: Stage) -> None:
        with self._changed:
            self._wanted.pop(stage, None)
            if held := self._held.pop(stage, None):
                held.close()
            self._changed.notify_all()

    def hint(self, stages: Iterable[Stage]) -> None:
        """Make these when idle, but only after a `want`: a stored search installs nothing."""
        with self._changed:
            self._likely = list(stages)
            self._hints = list(self._likely) if self._limit else []
            self._changed.notify_all()

    def _next(self) -> tuple[Stage, bool] | None:
        busy = self._held.keys() | self._making.keys()
        waiting = next((stage for stage in self._wanted if stage not in busy), None)
        if waiting:
            taken = len(self._held) + list(self._making.values()).count(False)
            return (waiting, False) if taken < self._limit else None
        self._hints = [stage for stage in self._hints if stage not in busy | self._failed_hints]
        # A guess must not slow an install that someone waits for.
        return (self._hints.pop(0), True) if self._hints and not self._making else None

    def _work(self) -> None:
        while True:
            with self._changed:
                while (found := self._next()) is None:
                    self._changed.wait()
                stage, is_hint = found
                self._making[stage] = is_hint
            stack = ExitStack()
            try:
                staged = self._make(stage, stack, is_hint)
            except Exception as error:
                # A hint's trouble is met again, and reported, if the build is ever wanted.
                staged = Staged(stage, error)
            with self._changed:
                del self._making[stage]
                if is_hint and staged and isinstance(staged.result, Exception):
                    self._failed_hints.add(stage)
                if staged and stage in self._wanted:
                    self._held[stage] = stack
                    self._tell(staged)
                    if not isinstance(staged.result, Exception):
                        self._hints = list(self._likely)  # there may be room for them by now
                else:
                    with suppress(InfraError, UsageError, OSError):
                        stack.close()
                self._changed.notify_all()


class Environments:
    def __init__(
        self,
        settings: Settings,
        store: Store,
        catalog_for: Callable[[Repro], Catalog],
        checkout_of: Callable[[Repro], Checkout],
        watcher: Watcher,
    ) -> None:
        self._checkout_of = checkout_of
        self.locks = Locks(settings, store)
        self._cache = Cache(settings.cache, settings.cache_size)
        self._settings, self._catalog_for, self._watcher = settings, catalog_for, watcher

    def checkout(self, repro: Repro, build: Build) -> Checkout | None:
        """The one whose revision the build runs, if it runs any."""
        return self._checkout_of(repro) if build.revision or repro.revision else None

    def revision_files(self, repro: Repro, build: Build) -> RevisionFiles | None:
        """How that revision differs from the checkout as it is now."""
        checkout, revision = self.checkout(repro, build), build.revision or repro.revision
        if not (checkout and revision):
            return None
        return checkout.differences(checkout.snapshot().files, revision.tree, repro.workdir)

    def stored_spec(self, repro: Repro, build: Build) -> EnvSpec | None:
        return self.locks.stored_spec(repro, build, self._catalog_for(repro))

    def spec(self, repro: Repro, build: Build) -> EnvSpec:
        return self.locks.spec(repro, build, self._catalog_for(repro))

    def is_installed(self, repro: Repro, build: Build) -> bool:
        spec = self.stored_spec(repro, build)
        return spec is not None and self._cache.has(spec, repro.workdir)

    def stage(self, stage: Stage, stack: ExitStack, only_if_room: bool) -> Staged | None:
        spec = self.spec(*stage)
        if self._settings.ray_address:
            return Staged(stage, spec)
        if only_if_room and not self._cache.has_room_for(spec):
            return None
        repro, build = stage
        if swap := build.overlay and build.overlay.swap:  # the worker makes it, if it is needed
            build = replace(build, label=public_version(build.version), overlay=swap.under)
        return Staged(stage, spec, stack.enter_context(self.environment(repro, build)))

    @contextmanager
    def environment(self, repro: Repro, build: Build) -> Iterator[Environment]:
        spec = self.spec(repro, build)
        if spec.project:  # which is installed and set up among the revision's files
            spec = replace(spec, revision=self.revision_files(repro, build))
        use = self._cache.use(spec, repro.workdir, dict(os.environ))
        with ExitStack() as stack:
            if self._cache.has(spec, repro.workdir):
                environment = stack.enter_context(use)
            else:
                with cores(self._settings.cache), self._announced(build):
                    environment = stack.enter_context(use)
            yield environment

    @contextmanager
    def _announced(self, build: Build) -> Iterator[None]:
        began, seconds = time.monotonic(), None
        self._watcher.installing(build)
        try:
            yield
            seconds = time.monotonic() - began
        finally:
            self._watcher.installed(build, seconds)
