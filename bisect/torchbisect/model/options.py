"""What the flags and variables of one command say."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from torchbisect.model.sides import Side, project_sides
from torchbisect_workers.cuda import Gpu
from torchbisect_workers.types import Installer

Level = Literal["release", "nightly", "commit", "file", "line"]
Find = Literal["regression", "fix", "all"]


@dataclass(frozen=True)
class Settings:
    home: Path
    cache: Path
    cache_size: int = 25 * 10**9
    index: str = "auto"  # these three may hold credentials
    nightly_index: str = "auto"
    torch_repo: str = "auto"
    installer: Installer = "uv"
    launcher: Literal["auto", "torchrun"] = "auto"
    ray_address: str | None = None
    jobs: int | None = None
    budget: float | None = None  # seconds
    reuse: bool = False  # outcomes of earlier commands count
    rerun: bool = False  # they do not even steer
    relock: bool = False  # resolve the requirements afresh
    metric: str | None = None  # that the command searches


@dataclass(frozen=True)
class Target:
    """What a build must run on."""

    python: str  # X.Y, or X.Yt for a free-threaded one
    device: str = "cpu"
    variant: str | None = None
    gpu: Gpu | None = None  # it rules variants out, unless one is asked for by name


@dataclass(frozen=True)
class Selection:
    """The repros and cells that were asked for, and what the flags change in them."""

    repros: tuple[str, ...] = ()  # names or scripts' paths; none means all of the config's
    command: tuple[str, ...] = ()  # the words after `--`: a command, or a repro's arguments
    sets: tuple[str, ...] = ()  # each `AXIS=VALUE[,VALUE]`, as typed
    cases: tuple[str, ...] = ()
    ranks: int | None = None
    timeout: float | None = None
    requirements: tuple[str, ...] = ()
    as_of: str | None = None
    python: str | None = None
    device: str | None = None
    variant: str | None = None
    sample: Literal["pairwise", "all"] | None = None
    tests: tuple[str, ...] = ()
    blocks: tuple[int, ...] = ()  # of an issue's text
    on_cpu: bool = False
    parity: tuple[str, ...] = ()  # names of metrics, or `tensors`
    by_revision: bool = False  # each side has its own of the files that git tracks


@dataclass(frozen=True)
class SearchOptions:
    good: str | None = None
    bad: str | None = None
    find: Find | None = None  # None: a regression, or a fix when `good` is newer than `bad`
    depth: Level | None = None  # None: as deep as it can go by itself
    expect: str | None = None
    like: str | None = field(default=None, repr=False)  # the log's path
    metric: str | None = None
    confidence: float = 0.99
    max_probes: int = 200  # for one cell, at all levels together
    from_source: Literal["never", "ask", "always"] = "ask"
    source_command: str | None = None
    source_timeout: float = 4 * 3600
    package: str | None = None
    package_repo: str | None = None
    torch: str | None = None  # held still

    @property
    def project_sides(self) -> tuple[Side, Side] | None:
        """The good and the bad side, if they are revisions or locks."""
        return project_sides(self.good, self.bad, self.torch)

    @property
    def is_of_one_build(self) -> bool:
        """Whether there is no range to search, and only a failure to explain."""
        return self.torch is not None and not (self.package or self.good or self.bad)
