"""Puts together the store, the prober and the catalogs that one command works with."""

import threading
from dataclasses import replace

from torchbisect.builds import IndexCatalog
from torchbisect.builds.from_source import SourceBuilds
from torchbisect.cli.progress import StderrProgress
from torchbisect.git.open_repository import Repositories
from torchbisect.investigate.context import Context
from torchbisect.model.options import SearchOptions, Settings, Target
from torchbisect.model.plans import Repro
from torchbisect.probes.prober import PoolProber
from torchbisect.store import Store


class Wiring:
    def __init__(self, settings: Settings, options: SearchOptions, store: Store, id: str) -> None:
        self._settings, self._options = settings, options
        self.progress = StderrProgress()
        self.prober = PoolProber(settings, store, id, self._catalog, self.progress, options.package)
        self._repositories = Repositories(settings, options, self.progress)
        self._source_builds = SourceBuilds(settings.cache, options, self.prober, self.progress)
        self._catalogs: dict[Target, IndexCatalog] = {}
        self._lock = threading.Lock()

    def context(self, repro: Repro) -> Context:
        catalog, shared = self._catalog(repro), (self._repositories, self._source_builds)
        return Context(self._settings, self._options, self.prober, catalog, self.progress, *shared)

    def notes(self) -> list[str]:
        return [note for catalog in self._catalogs.values() for note in catalog.notes]

    def close(self) -> None:
        self.progress.close()
        self.prober.close()

    def _catalog(self, repro: Repro) -> IndexCatalog:
        with self._lock:
            if repro.target not in self._catalogs:
                device = self.prober.cluster.device(repro.target.device)
                target = replace(repro.target, device=device)
                self._catalogs[repro.target] = IndexCatalog(self._settings, target)
            return self._catalogs[repro.target]
