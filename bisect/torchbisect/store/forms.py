"""The JSON that is stored, apart from the records that the code works with.

A key here is in users' stores for ever. When a record's field is renamed, keep the key with
`field(name="old")`. A new field needs a default. Words such as a status are checked by the record.
"""

from typing import Literal, TypeVar

import msgspec
from msgspec import Struct

from torchbisect.model import records
from torchbisect_workers import types

T = TypeVar("T")
Cell = dict[str, str]
Value = float | str

NoteKind = Literal[
    "probes used",  # by run ID: UsedProbe's
    "searched",  # by a digest of the scope, repro and channel: PastSearch's
    "variables",  # by run ID: those of the user's that its probes may depend on
    "key",  # by run ID and probe: the key of its outcome, which another terminal would not find
    "parity",  # by run ID and log folder: the outcome of a run that its baseline made fail
    "machine",  # by cluster and device: the kind of machine in use
    "choice",  # by what it is for: the index that `auto` means, or the variant of `nightly`
    "picked",  # by a digest of the scope and repro: the channels whose variant was picked
    "lock",  # by its digest: the text
    "held",  # by a digest of a repro's needs: the pins that all its builds share
    "build-lock",  # by a digest of the needs and the build: the lock's digest
    "project-needs",  # by the project's digest: its dependencies
    "interpreter",  # by its path: what it has installed
]


class Wheel(Struct):
    filename: str
    url: str | None = None
    sha256: str | None = None
    size: int | None = None


class Overlay(Struct):
    files: tuple[tuple[str, str | None], ...]


class Build(Struct):
    kind: str
    label: str
    version: str
    python: str
    device: str = "cpu"
    variant: str | None = None
    commit: str | None = None
    wheel: Wheel | None = None
    index: str | None = None
    interpreter: str | None = None
    overlay: Overlay | None = None
    pins: tuple[str, ...] = ()
    extra_wheels: tuple[Wheel, ...] = ()
    unavailable: str | None = None
    pins_index: str | None = None
    unreachable: bool = False
    patch: str | None = None


class Frame(Struct):
    file: str
    function: str
    code: str = ""
    line: int = 0


class Signature(Struct):
    id: str
    kind: str
    type: str
    message: str
    ranks: tuple[int, ...] = ()
    frames: tuple[Frame, ...] = ()
    traceback: str = ""
    wrappers: tuple[str, ...] = ()
    module: str = ""
    notebook_cell: int | None = None


class SuiteTest(Struct, array_like=True, omit_defaults=True):
    status: str
    seconds: float = 0.0
    signatures: tuple[Signature, ...] = ()
    reason: str = ""


class Outcome(Struct):
    status: str
    build: Build
    signatures: tuple[Signature, ...] = ()
    metrics: dict[str, Value] = {}
    reason: str = ""
    seconds: float = 0.0
    log: str = ""
    launcher: str = "cold"
    timeout: float = 0.0
    node: str = ""
    machine: str = ""
    lock: str = ""
    inputs: str = ""
    project_commit: str | None = None
    finished: float = 0.0
    cached: bool = False
    started: float = 0.0
    read_outside: str = ""
    left_outside: str = ""
    tests: dict[str, SuiteTest] = {}
    torch_needs: dict[str, str] = {}
    cpu_seconds: float = 0.0
    series: dict[str, bytes] = {}
    units: dict[str, str] = {}


class Standing(Struct):
    expected: bool = False
    known: str | None = None
    change: str | None = None


class Result(Struct):
    repro: str
    cell: Cell
    outcome: Outcome
    expected: bool = False
    known: str | None = None
    change: str | None = None
    previous: str | None = None
    moved: dict[str, tuple[Value, Value]] = {}
    job: str = ""
    tests: dict[str, Standing] = {}
    others: dict[str, Standing] = {}
    sources: dict[str, str] = {}


class Step(Struct):
    label: str
    level: str
    probes: tuple[str, ...] = ()
    values: tuple[Value, ...] = ()
    note: str = ""


class MetricStep(Struct):
    name: str
    before: Value
    after: Value
    noise: float = 0.0


class Location(Struct):
    file: str
    function: str | None = None
    line: int | None = None
    why: str = ""


class Parting(Struct):
    kind: str
    where: str
    before: str
    after: str


class Culprit(Struct):
    commit: str | None = None
    subject: str | None = None
    pr: int | None = None
    files: tuple[str, ...] = ()
    url: str | None = None
    diff: str | None = None
    proof: str | None = None
    locations: tuple[Location, ...] = ()
    context: str | None = None
    applies_to: str | None = None
    blame_url: str | None = None


class Finding(Struct):
    repro: str
    cell: Cell
    kind: str
    signature: Signature | None = None
    signature_before: Signature | None = None
    cause: str = "unknown"
    level: str = "release"
    before: str | None = None
    after: str | None = None
    before_build: Build | None = None
    after_build: Build | None = None
    package_changes: dict[str, tuple[str | None, str | None]] = {}
    untested: tuple[str, ...] = ()
    commit_range: tuple[str, str] | None = None
    culprit: Culprit | None = None
    candidates: tuple[str, ...] = ()
    fails_when: str | None = None
    confidence: float | None = None
    stopped_because: str = ""
    cells: tuple[Cell, ...] = ()
    workaround: Cell | None = None
    layer: str | None = None
    package: str | None = None
    evidence: str = "published wheel"
    compare_url: str | None = None
    commits: tuple[Culprit, ...] = ()
    metric: MetricStep | None = None
    failure_rate: float | None = None
    trail: tuple[Step, ...] = ()
    notes: tuple[str, ...] = ()
    repeat: str = ""
    stop_code: str = "unrecorded"
    suspects: tuple[Location, ...] = ()
    parting: Parting | None = None
    tests: tuple[str, ...] = ()
    fixed_in: str | None = None
    still_in: str | None = None
    printed: tuple[tuple[str, str], ...] = ()
    remedy: tuple[str, ...] = ()
    next: tuple[str, ...] = ()
    searched_to: str | None = None
    run: str = ""

    @property
    def stop(self) -> dict[str, str]:
        """The record's one field, which is stored as two keys."""
        return {"code": self.stop_code, "text": self.stopped_because}


class Pin(Struct):
    repro: str
    torch: str
    package: str
    asked: str
    installed: str
    needs: str = ""
    replaced: bool = False


class LeftOut(Struct):
    repro: str
    cell: Cell
    reason: str


class Run(Struct):
    id: str
    command: str
    argv: tuple[str, ...]
    cwd: str
    started: float
    config: str = ""
    state: str = "running"
    seconds: float = 0.0
    exit_code: int | None = None
    probes: int = 0
    results: tuple[Result, ...] = ()
    findings: tuple[Finding, ...] = ()
    left_out: tuple[LeftOut, ...] = ()
    rules: dict[str, str] = {}
    notes: tuple[str, ...] = ()
    variables: dict[str, str] = {}
    pid: int | None = None
    metrics: dict[str, tuple[str, ...]] = {}
    pins: tuple[Pin, ...] = ()


class UsedProbe(Struct):
    id: str
    repro: str
    torch: str
    cell: Cell
    status: str
    reason: str
    log: str


class PastSearch(Struct):
    signature: Signature
    last_passes: frozenset[str]
    answer: str


_FORM_OF: dict[object, object] = {
    records.Run: Run,
    records.Outcome: Outcome,
    records.Result: Result,
    records.Cell: Cell,
    list[records.UsedProbe]: list[UsedProbe],
    list[records.PastSearch]: list[PastSearch],
    types.Wheel: Wheel,
}


def encode(record: T, kind: type[T]) -> bytes:
    form = msgspec.convert(record, _FORM_OF[kind], from_attributes=True)
    if isinstance(record, records.Run):
        for stored, finding in zip(form.findings, record.findings, strict=True):
            stored.stop_code, stored.stopped_because = finding.stop.code, finding.stop.text
    return msgspec.json.encode(form)


def decode(data: bytes | str, kind: type[T]) -> T:
    """The record. Raises msgspec's errors, or UnicodeError, if the data is damaged."""
    form = msgspec.json.decode(data, type=_FORM_OF[kind])
    return msgspec.convert(form, kind, from_attributes=True)
