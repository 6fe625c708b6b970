"""A config, made concrete: what each cell of each repro runs."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from torchbisect.model.builds import Build, Packages, Revision
from torchbisect.model.options import Target
from torchbisect.model.records import Cell, Outcome, Signature
from torchbisect_workers.orders import Candidate
from torchbisect_workers.types import ProjectSpec, Recorded, Words

BUILT_IN = ("seconds", "peak_rss_mib")  # the metrics that no repro has to print


# Each release of these is compiled against one torch, so a pin on one is a pin on torch.
COMPILED_AGAINST_TORCH = ("torchvision", "torchaudio")


@dataclass(frozen=True)
class Requirement:
    name: str  # normalised
    spec: str  # PEP 508, name included
    index: str | None = field(default=None, repr=False)
    follows_torch: bool = False
    of_script: bool = False  # from its PEP 723 block, which each revision has for itself


@dataclass(frozen=True)
class Metric:
    name: str
    regex: str | None = None  # None: the last `NAME=number` printed
    compare: Literal["exact", "lower", "higher"] | None = None  # `lower` says that it is better
    rtol: float | None = None
    gate: bool = False  # a move fails a run, unless it is known to be for the better

    @property
    def worse(self) -> int:
        """The sign of a move for the worse, or 0 if no way is known to be the better."""
        compare = self.compare or ("lower" if self.name in BUILT_IN else "exact")
        return {"lower": 1, "higher": -1, "exact": 0}[compare]


@dataclass(frozen=True)
class Parity:
    metric: str
    rtol: float


@dataclass(frozen=True)
class Known:
    cell: dict[str, tuple[str, ...]]
    torch: str | None  # a list of BUILD ranges
    match: str | None  # a regex, searched in "Type: message"
    why: str
    tests: tuple[str, ...] = ()  # globs of the tests that it is about; none means the whole cell

    def covers(self, cell: Cell) -> bool:
        return all(cell.get(axis) in values for axis, values in self.cell.items())


@dataclass(frozen=True)
class Inputs:
    """The local files that a repro depends on. They are hashed, and sent to other nodes."""

    root: Path  # holds the working folder, the script and every file
    files: tuple[str, ...]  # relative to root
    digest: str  # of names and content; the same wherever the files lie
    of_revisions: frozenset[str] = frozenset()  # those that each side has its own of; not hashed


@dataclass(frozen=True)
class Origin:
    """What a script is a copy of: a notebook, an issue's text, or a script for a GPU."""

    path: Path
    told: tuple[str, ...] = ()  # what was taken from it
    cells: tuple[int, ...] = ()  # of a notebook: the copy's line before each code cell
    good: str | None = None  # these three are what an issue says
    bad: str | None = None
    errors: tuple[Signature, ...] = ()
    is_issue: bool = False
    on_cpu: str = ""  # what a reader must know, if it was rewritten
    modules: tuple[str, ...] = ()  # every file that was written for the copy
    requires: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class Repro:
    name: str
    scope: str  # tells two configs' repros of one name apart, wherever they are checked out
    target: Target  # its device may still be "auto"
    workdir: Path
    inputs: Inputs
    script: Path | None = None
    axes: dict[str, tuple[str, ...]] = field(default_factory=dict)
    project: ProjectSpec | None = None  # its folder is `workdir`
    checkout: Path | None = None  # the top of the git repository that holds it
    project_commit: str | None = None  # its HEAD
    setup: tuple[Words, ...] = ()
    requires: tuple[Requirement, ...] = ()
    as_of: str | None = None  # YYYY-MM-DD
    pass_env: tuple[str, ...] = ()
    metrics: tuple[Metric, ...] = ()
    parity: tuple[Parity, ...] = ()  # of metrics. That of tensors is each job's `record`
    known: tuple[Known, ...] = ()
    good: str | None = None
    origin: Origin | None = None
    reuse: bool = False  # outcomes of earlier commands count
    # For the builds that have none of their own, as when a search of a project goes on in torch
    revision: Revision | None = None
    packages: Packages | None = None

    @property
    def place(self) -> Path:
        """The folder in which the user keeps it."""
        script = self.origin.path if self.origin else self.script
        return script.parent if script and not self.project else self.workdir

    def tied_to_torch(self) -> set[str]:
        """The packages whose version follows that of torch."""
        return {need.name for need in self.requires if need.follows_torch}

    def beside(self, build: Build) -> Build:
        """The build with the revision and the packages that it runs with."""
        if not (self.revision or self.packages):
            return build
        revision, packages = build.revision or self.revision, build.packages or self.packages
        return replace(build, revision=revision, packages=packages)


@dataclass(frozen=True, eq=False)
class Job:
    """One repro in one cell."""

    repro: Repro
    cell: Cell
    timeout: float
    ranks: int | None = None  # None: a script runs as plain Python, and a command is one process
    commands: tuple[Words, ...] = ()  # empty for a script; `{out}` has become OUT_MARK
    env: dict[str, str] = field(default_factory=dict)  # the config's `env` and each BISECT_<AXIS>
    baseline: "Job | None" = None  # the cell that `parity` compares this one with
    record: Recorded | None = None  # what its probes write down as they run
    junit: str | None = None  # where its command writes a JUnit file
    tests: tuple[str, ...] = ()  # the patterns of those to run; none means all
    tests_done: tuple[str, ...] = ()  # the IDs of those to leave out
    # In a suite's search: the one test that this job stands for, or "" for all that is no test.
    test: str | None = None
    # Gives a run its verdict by what it printed. What is stored is the run's own.
    check: Callable[[Outcome], Outcome] | None = None
    candidate: Candidate | None = None  # runs in place of the repro's script or commands


@dataclass(frozen=True)
class Plan:
    repro: Repro
    jobs: tuple[Job, ...]
    left_out: tuple[tuple[Cell, str], ...] = ()  # with the reason
    # The job of any cell that the config allows, also if a sample left it out
    job_in: Callable[[Cell], Job | None] = field(default=lambda cell: None, compare=False)


@dataclass(frozen=True)
class Probe:
    job: Job
    build: Build
    attempt: int = 0  # each number is a separate real run, which is stored and may be reused
    cold: bool = False  # a plain launch; warm and cold attempts are numbered apart
    alone: bool = False  # with nothing else on the node's cores; numbered apart too
    fresh: bool = False  # never answered by what an earlier command stored

    @property
    def repro(self) -> Repro:
        return self.job.repro
