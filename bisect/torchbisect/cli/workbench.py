"""Puts together the store, the lab and the catalogs that one command works with."""

import threading
from dataclasses import replace

from torchbisect.cli.progress import StderrProgress
from torchbisect.history import IndexCatalog
from torchbisect.interfaces import Context
from torchbisect.lab.lab import RayLab
from torchbisect.plans import Repro
from torchbisect.settings import SearchOptions, Settings, Target
from torchbisect.store import Store


class Workbench:
    def __init__(self, settings: Settings, options: SearchOptions, store: Store, id: str) -> None:
        self._settings, self._options = settings, options
        self.progress = StderrProgress()
        self.lab = RayLab(settings, store, id, self._catalog, self.progress)
        self._catalogs: dict[Target, IndexCatalog] = {}
        self._lock = threading.Lock()

    def context(self, repro: Repro) -> Context:
        return Context(self._settings, self._options, self.lab, self._catalog(repro), self.progress)

    def notes(self) -> list[str]:
        return [note for catalog in self._catalogs.values() for note in catalog.notes]

    def close(self) -> None:
        self.progress.close()
        self.lab.close()

    def _catalog(self, repro: Repro) -> IndexCatalog:
        with self._lock:
            if repro.target not in self._catalogs:
                device = self.lab.station.device(repro.target.device)
                target = replace(repro.target, device=device)
                self._catalogs[repro.target] = IndexCatalog(self._settings, target)
            return self._catalogs[repro.target]
