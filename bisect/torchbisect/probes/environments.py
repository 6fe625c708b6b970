"""From a repro and a build to its lock and, on this machine, its environment."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from torchbisect.model.builds import Build
from torchbisect.model.options import Settings
from torchbisect.model.plans import Repro
from torchbisect.model.protocols import Catalog, Watcher
from torchbisect.probes.prefetcher import Stage, Staged
from torchbisect.probes.requirements import Locks
from torchbisect.store import Store
from torchbisect_workers.cores import cores
from torchbisect_workers.envs import Cache, Environment
from torchbisect_workers.types import EnvSpec


class Environments:
    def __init__(
        self,
        settings: Settings,
        store: Store,
        catalog_for: Callable[[Repro], Catalog],
        watcher: Watcher,
    ) -> None:
        self.locks = Locks(settings, store)
        self._cache = Cache(settings.cache, settings.cache_size)
        self._settings, self._catalog_for, self._watcher = settings, catalog_for, watcher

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
            build = replace(build, label=build.version.partition("+")[0], overlay=swap.under)
        return Staged(stage, spec, stack.enter_context(self.environment(repro, build)))

    @contextmanager
    def environment(self, repro: Repro, build: Build) -> Iterator[Environment]:
        spec = self.spec(repro, build)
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
