"""What is stored and reported.

Each is stored as its JSON. So a new field needs a default, and any other change to the fields a
step in `store/migrations.py`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from torchbisect.model.builds import Build
from torchbisect.model.options import Level

Cell = dict[str, str]
Status = Literal["pass", "fail", "skip", "error"]
MetricValue = float | str  # text for a hash, and for "nan", "inf" and "-inf", which JSON lacks
News = Literal["new", "fixed", "still", "changed", "now_skipped"]
FindingKind = Literal[
    "regression", "fix", "changed", "always_failing", "no_failure", "inconclusive"
]
PackageChanges = dict[str, tuple[str | None, str | None]]  # None: the package is absent
LOCATED: tuple[FindingKind, ...] = ("regression", "fix", "changed")
MOST_SUSPECTS = 10
EvidenceKind = Literal["published wheel", "overlay", "build", "revision"]
Proof = Literal[
    "build",  # real builds of it and its parent differ
    "undo",  # undoing it alone restores the old result
    "undo_and_redo",  # and adding it to the old build brings the new result
]
StopCode = Literal[
    "answered",  # there is nothing more to find
    "depth",  # `--depth` allows no more, as given or by default
    "not_torch",  # the cause lies outside torch's history
    "needs_build",  # source builds would settle it
    "no_evidence",  # the builds that would settle it cannot be tested, or do not repeat the change
    "unavailable",  # an index, a repository or a tag is missing
    "no_start",  # the repro lacks something that it needs to reach its bug
    "max_probes",
    "budget",  # `bisect resume` goes on
    "errors",  # of the infrastructure
    "unrecorded",  # the finding was stored with a sentence alone
]
UNFINISHED: tuple[StopCode, ...] = ("budget", "errors", "max_probes")  # ended before its answer
Command = Literal["start", "run", "diverge", "reduce"]
Phase = Literal["start", "forward", "recompute", "backward", "update"]
MAP_PHASES: tuple[Phase, ...] = ("forward", "backward", "update")  # of each step, in a map
WorkaroundKind = Literal["setting", "cell", "release", "revert"]  # the cheapest first
Cause = Literal["torch", "package", "variant", "project", "machine", "unknown"]


def cell_text(cell: Cell) -> str:
    return " ".join(f"{axis}={value}" for axis, value in cell.items())


def package_changes(old: Mapping[str, str], new: Mapping[str, str]) -> PackageChanges:
    """Both versions of each package that differs, by name."""
    names = sorted({*old, *new})
    return {n: (old.get(n), new.get(n)) for n in names if old.get(n) != new.get(n)}


@dataclass(frozen=True)
class Frame:
    file: str  # from its package on, such as torch/_dynamo/eval_frame.py, else the file's name
    function: str
    code: str = ""
    line: int = field(default=0, compare=False)


@dataclass(frozen=True)
class Signature:
    id: str
    kind: Literal["exception", "exit", "signal", "timeout", "mismatch"]
    type: str
    message: str
    ranks: tuple[int, ...] = ()
    frames: tuple[Frame, ...] = ()  # innermost last
    traceback: str = ""  # as printed, for people
    wrappers: tuple[str, ...] = ()  # "Type: message" of what it was wrapped in, outermost first
    module: str = ""  # of `type`, where the traceback names one
    notebook_cell: int | None = None  # among the code cells, from 1


class SuiteTest(NamedTuple):  # stored as an array, since a suite has thousands
    """What one test did, or one file that could not be collected. `error`: it was not run."""

    status: Status
    seconds: float = 0.0
    signatures: tuple[Signature, ...] = ()
    reason: str = ""


@dataclass(frozen=True)
class Outcome:
    status: Status
    build: Build  # with the version, variant and commit that the environment really had
    signatures: tuple[Signature, ...] = ()  # distinct failures, by lowest rank, without victims
    metrics: dict[str, MetricValue] = field(default_factory=dict)
    reason: str = ""  # of a skip or an error
    seconds: float = 0.0
    log: str = ""  # the probe's folder
    launcher: Literal["warm", "cold"] = "cold"
    timeout: float = 0.0  # the limit that it ran under
    node: str = ""
    machine: str = ""  # device model, driver and OS
    lock: str = ""  # the lock's digest
    inputs: str = ""  # the digest of the repro's files
    project_commit: str | None = None
    finished: float = 0.0  # Unix time
    cached: bool = False  # stored by an earlier command
    steers: bool = False  # it is not of this run, so no answer may rest on it unconfirmed
    started: float = 0.0  # Unix time, at the earliest
    # Outside its own folder: a file of an earlier probe that it read, and one that it left
    read_outside: str = ""
    left_outside: str = ""
    tests: dict[str, SuiteTest] = field(default_factory=dict)  # by ID, in the order of running
    torch_needs: dict[str, str] = field(default_factory=dict)  # what each package asks of torch
    cpu_seconds: float = 0.0  # of the ranks, or of a command as a whole
    # Every value of each declared metric, as gzipped JSON lines: there may be millions.
    series: dict[str, bytes] = field(default_factory=dict)
    units: dict[str, str] = field(default_factory=dict)  # in which each was printed, if in any


@dataclass(frozen=True)
class Standing:
    """One test or failure beside its past and the config, as `Result` tells that of a cell."""

    expected: bool = False
    known: str | None = None
    change: News | None = None


@dataclass(frozen=True)
class Result:
    """One cell on one build, as a run reports it."""

    repro: str
    cell: Cell
    outcome: Outcome
    expected: bool = False
    known: str | None = None  # `why` of the entry that covers it; set too if it now passes
    change: News | None = None
    previous: str | None = None  # the label of the build that `change` compares with
    moved: dict[str, tuple[MetricValue, MetricValue]] = field(default_factory=dict)
    job: str = ""  # the digest of what the config made this cell run
    tests: dict[str, Standing] = field(default_factory=dict)  # of those that have any to tell
    others: dict[str, Standing] = field(default_factory=dict)  # of failures outside tests, by ID
    sources: dict[str, str] = field(default_factory=dict)  # the digest of each file of tests

    @property
    def build(self) -> Build:
        return self.outcome.build


@dataclass(frozen=True)
class Step:
    """What one build of a search showed. A build that was never tried has no probes."""

    label: str
    level: Level
    # target: the failure searched for. other: another failure, which is no evidence.
    probes: tuple[Literal["pass", "target", "other", "skip", "error"], ...] = ()
    values: tuple[MetricValue, ...] = ()  # under `--metric`
    note: str = ""  # the other failure, or the reason of a skip or error


@dataclass(frozen=True)
class MetricStep:
    name: str
    before: MetricValue
    after: MetricValue
    noise: float = 0.0  # standard deviation between repeats


@dataclass(frozen=True)
class Location:
    """A place in the `after` build's Python."""

    file: str
    function: str | None = None  # or a value's name; None for the file, or its top level
    line: int | None = None
    why: str = ""  # of a suspect
    blame_url: str | None = field(default=None, compare=False)


@dataclass(frozen=True)
class TensorPlace:
    """The first tensor that differs, and what made it."""

    step: int  # from 1
    phase: Phase
    name: str | None  # of the module or parameter; None if there is no one to blame
    relative: float
    noise: float  # what rounding alone gives; 0 where every bit should be the same
    factor: float | None = None
    operator: str | None = None
    why: str = ""  # that operator is named
    frames: tuple[Frame, ...] = ()  # the user's, innermost first
    remark: str = ""


@dataclass(frozen=True)
class Parting:
    """Where two runs first do different things."""

    kind: Literal["operator", "values", "line"]
    where: str
    before: str
    after: str
    tensor: TensorPlace | None = None  # if it was found among the job's own modules


@dataclass(frozen=True)
class Curve:
    title: str
    good: tuple[float | None, ...]  # by step
    bad: tuple[float | None, ...]


@dataclass(frozen=True)
class Compared:
    """What `bisect diverge` went through."""

    sides: tuple[str, str]  # as people call them; one run's against itself are both ""
    good_cell: Cell
    steps: int
    tensors: int
    closest: float  # the most times its noise that a tensor which agrees has moved
    left_out: tuple[tuple[str, tuple[str, ...]], ...] = ()  # a reason, and the names
    curves: tuple[Curve, ...] = ()
    columns: tuple[int, ...] = ()  # of the map: the first step of each
    # By module: times the noise, for each of those columns and then each of MAP_PHASES
    heat: dict[str, tuple[float | None, ...]] = field(default_factory=dict)


@dataclass(frozen=True)
class Culprit:
    commit: str | None = None
    subject: str | None = None
    pr: int | None = None
    files: tuple[str, ...] = ()
    url: str | None = None  # of the PR, else the commit
    diff: str | None = None  # cut to the hunks that matter
    proof: Proof | None = None  # of `commit`, or else of `locations`
    locations: tuple[Location, ...] = ()
    context: str | None = None  # their lines, numbered, among those around them
    applies_to: str | None = None  # the label of the build that `diff` patches, at the line level

    @property
    def blame_url(self) -> str | None:
        return self.locations[0].blame_url if self.locations else None


@dataclass(frozen=True)
class CompilerStep:
    name: str  # its kind, and what it works on, such as `lowering aten.div.Tensor`
    place: Location | None = None  # in torch's source
    frames: tuple[Frame, ...] = ()  # the job's lines that it worked on


@dataclass(frozen=True)
class InCompiler:
    """Where in `torch.compile` a failure begins."""

    stage: str  # the first that fails
    steps: tuple[CompilerStep, ...] = ()  # it passes without them, and with any one of them fails
    other_steps: tuple[CompilerStep, ...] = ()  # a second such set, which has none of the first
    by_fusion: tuple[CompilerStep, ...] = ()  # these mend it only by changing what is fused


@dataclass(frozen=True)
class Workaround:
    kind: WorkaroundKind
    text: str  # a line of Python, the axes to change, requirements, or a git command
    cells: tuple[Cell, ...] = ()  # the failing ones that it was seen to mend, launched cold
    replaces: str | None = None  # the job's own line, which sets the same
    slowdown: float | None = None  # how many times as long the run takes, if that is many
    axes: Cell = field(default_factory=dict, hash=False)  # of a cell: the values that it changes


@dataclass(frozen=True)
class Diagnosis:
    """What moves a failure, on a build that has it."""

    least_cell: Cell | None = None  # with the first value of every axis that can have it
    needed_axes: tuple[str, ...] = ()  # each has a value with which that cell passes
    compiler: InCompiler | None = None
    workarounds: tuple[Workaround, ...] = ()
    fixed_in: str | None = None
    still_in: str | None = None
    backport: Culprit | None = None  # the lines of that fix
    ruled_out: tuple[str, ...] = ()


@dataclass(frozen=True)
class Stop:
    """Why a search went no further. Decisions read the code; the text is only for people."""

    code: StopCode
    text: str = ""

    def after(self, reason: str, joiner: str = "; ") -> "Stop":
        """The same stop, with the reason that led up to it told first."""
        return Stop(self.code, f"{reason}{joiner}{self.text}")


@dataclass(frozen=True)
class Related:
    """Another finding of the same failure."""

    # moves: this commit only brings that package or torch; moved_by is the reverse.
    # together: it takes both. also: either alone brings the failure.
    how: Literal["moves", "moved_by", "together", "also"]
    name: str | None  # of the package or torch; None for the project
    at: str | None  # the first bad version, or the commit if one is proven


@dataclass(frozen=True)
class Finding:
    repro: str
    cell: Cell  # the one that was searched
    kind: FindingKind
    signature: Signature | None = None
    signature_before: Signature | None = None
    cause: Cause = "unknown"
    level: Level = "release"
    before: str | None = None
    after: str | None = None
    before_build: Build | None = None
    after_build: Build | None = None
    package_changes: PackageChanges = field(default_factory=dict)
    untested: tuple[str, ...] = ()
    commit_range: tuple[str, str] | None = None
    culprit: Culprit | None = None
    candidates: tuple[str, ...] = ()
    fails_when: str | None = None
    confidence: float | None = None
    stop: Stop = Stop("answered")
    cells: tuple[Cell, ...] = ()  # every cell of the group
    workaround: Cell | None = None  # the nearest passing cell, whose change no other cell disproves
    layer: str | None = None  # the first of eager, aot_eager and inductor that shows it
    package: str | None = None  # the package that was searched, or that the failure follows
    torch_is_held: bool = False  # so `before` and `after` are a package's, revisions or locks
    evidence: EvidenceKind = "published wheel"
    compare_url: str | None = None
    commits: tuple[Culprit, ...] = ()  # the range's, oldest first
    metric: MetricStep | None = None
    failure_rate: float | None = None  # when it is flaky
    trail: tuple[Step, ...] = ()  # each level's builds, in history's order
    notes: tuple[str, ...] = ()
    repeat: str = ""  # the command that repeats the result
    suspects: tuple[Location, ...] = ()  # the likeliest first, when no line is proven
    parting: Parting | None = None  # in the job's tensors, or else if no Python edit matters
    compared: Compared | None = None
    tests: tuple[str, ...] = ()  # that it is about, the one that was searched first
    fixed_in: str | None = None  # the first later release without it, if that was looked for
    still_in: str | None = None  # else the latest release that was seen to have it
    printed: tuple[tuple[str, str], ...] = ()  # the lines that differ, before and after
    remedy: tuple[str, ...] = ()  # the flags with which the command may get further
    next: tuple[str, ...] = ()  # the commands that make sense now
    searched_to: Build | None = None  # the new end of the range, if that was widened past `after`
    run: str = ""  # the ID of the run that searched it; a later one may tell it again
    diagnosis: Diagnosis = Diagnosis()
    related: tuple[Related, ...] = ()

    @property
    def is_explained(self) -> bool:
        """Whether it has a place or a workaround, even if no change was located."""
        compiler = self.diagnosis.compiler
        return bool(self.diagnosis.workarounds or self.parting or (compiler and compiler.steps))

    @property
    def is_unfinished(self) -> bool:
        return self.stop.code in UNFINISHED

    @property
    def located_in(self) -> str | None:
        """The label of the build whose lines the culprit and the suspects are."""
        return self.searched_to.label if self.searched_to else self.after


@dataclass(frozen=True)
class Pin:
    """A requirement of a repro or its project that does not go with one build."""

    repro: str
    torch: str  # the build's label
    package: str
    asked: str  # the requirement; empty if the package is only a dependency's
    installed: str
    needs: str = ""  # the torch that the version which was asked for requires, if that is known
    replaced: bool = False  # else it is installed beside a torch that it does not ask for


@dataclass(frozen=True)
class LeftOut:
    repro: str
    cell: Cell
    reason: str


@dataclass(frozen=True)
class Reduced:
    """A script that shows a finding."""

    script: str
    command: str
    seen: str
    fails: tuple[str, ...]  # each a side, such as `on torch 2.9.0`
    passes: tuple[str, ...]
    is_alone: bool  # it needs no file of the repro's
    is_confirmed: bool  # cold, on every side
    reads: tuple[str, ...] = ()  # the files that it needs otherwise
    requires: tuple[str, ...] = ()
    ranks: int | None = None
    signature: Signature | None = None  # of its cold run


@dataclass(frozen=True)
class Reduction:
    run: str  # whose finding it is
    finding: int | None  # from 1. None: that run's most urgent failure
    output: str
    reduced: Reduced | None = None  # the best so far
    lines_before: int = 0
    lines: int = 0  # without blank ones and comments
    next: tuple[str, ...] = ()


@dataclass(frozen=True)
class Run:
    """One `bisect start`, `run`, `diverge` or `reduce`."""

    id: str
    command: Command
    argv: tuple[str, ...]  # without credentials
    cwd: str
    started: float
    config: str = ""  # names the config, the same in every checkout of it
    state: Literal["running", "finished", "interrupted", "out_of_budget", "failed"] = "running"
    seconds: float = 0.0
    exit_code: int | None = None
    probes: int = 0  # really run, not read from the store
    results: tuple[Result, ...] = ()
    findings: tuple[Finding, ...] = ()
    left_out: tuple[LeftOut, ...] = ()
    rules: dict[str, str] = field(default_factory=dict)  # `fails_when`, by "repro/signature id"
    notes: tuple[str, ...] = ()
    variables: dict[str, str] = field(default_factory=dict)  # the TORCHBISECT_ ones, for `resume`
    pid: int | None = None
    metrics: dict[str, tuple[str, ...]] = field(default_factory=dict)  # each repro's declared ones
    pins: tuple[Pin, ...] = ()
    reduction: Reduction | None = None


@dataclass(frozen=True)
class UsedProbe:
    """A probe that a run ran or took from the store, as `bisect logs` lists it."""

    id: str
    repro: str
    torch: str
    cell: Cell
    status: str
    reason: str
    log: str


@dataclass(frozen=True)
class PastSearch:
    """A search that `--bisect` finished. It covers a cell until that passes again."""

    signature: Signature
    last_passes: frozenset[str]
    answer: str
