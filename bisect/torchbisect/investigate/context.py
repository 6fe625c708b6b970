"""What a command works with, for one repro."""

import time
from dataclasses import dataclass, field

from torchbisect.builds.from_source import SourceBuilds
from torchbisect.git.opening import Repositories
from torchbisect.model.builds import Build
from torchbisect.model.options import SearchOptions, Settings
from torchbisect.model.protocols import Catalog, Prober, Progress


@dataclass(frozen=True)
class Context:
    """Only the catalog is the repro's own. A command's repros share the rest."""

    settings: Settings
    options: SearchOptions
    prober: Prober
    catalog: Catalog
    progress: Progress
    repositories: Repositories
    source_builds: SourceBuilds
    began: float = field(default_factory=time.monotonic)

    def runnable(self, build: Build, *, may_build: bool = True) -> Build:
        """The same build with something to install, or marked unavailable."""
        if build.kind != "commit" or build.wheel or build.unavailable:
            return self.catalog.prepare(build)
        from torchbisect.builds.revisions import runnable_commit  # a stored run starts without it

        parts = (self.catalog, self.repositories, self.source_builds)
        return runnable_commit(build, *parts, may_build=may_build)
