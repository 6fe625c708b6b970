"""What the lab tells whoever shows progress. Calls may come from any thread."""

from typing import Protocol

from torchbisect.plans import Probe
from torchbisect.records import Build, Outcome


class Watcher(Protocol):
    def installing(self, build: Build) -> None: ...

    def installed(self, build: Build, seconds: float | None) -> None:
        """None if it failed."""

    def waiting(self, probes: int) -> None: ...

    def ran(self, probe: Probe, outcome: Outcome) -> None: ...
