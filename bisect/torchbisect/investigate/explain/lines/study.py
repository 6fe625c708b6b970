"""What the two sides of a case run, recorded, and how their Python differs there."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple, TypeVar

from torchbisect.git import paths
from torchbisect.investigate import messages
from torchbisect.investigate.change import ENDS, Change, Symptom
from torchbisect.investigate.explain.case import Case
from torchbisect.investigate.explain.case_lab import CaseLab
from torchbisect.investigate.lab import IMPORT_SECONDS
from torchbisect.investigate.run_log import rounded_limit, timed_out
from torchbisect.lines import recordings
from torchbisect.lines.comparison import Comparison
from torchbisect.lines.differences import Pair
from torchbisect.lines.evidence import Evidence
from torchbisect.lines.recordings import Recording
from torchbisect.lines.sources import Sources
from torchbisect.model.builds import Build
from torchbisect.model.plans import Job, Probe
from torchbisect.model.records import Outcome, Stop
from torchbisect_workers.types import Recorded as RecordedKind

T = TypeVar("T")
SLOWER = 5  # a recording than a plain run, at most
CONTROL_CELLS = 2
FEW_DIFFERENCES = 30  # under which trying them all is quicker than running a control
# A trial that takes this much longer than the ends has hung. The proof allows the full limit.
PATIENCE = 3
COLD_START = 10  # seconds


class Recorded(NamedTuple):
    outcome: Outcome
    recording: Recording | None  # None: it wrote nothing


@dataclass(frozen=True)
class Study:
    change: Change
    ends: Pair[Build]  # to edit: the sides, or the newer one without and with a commit
    evidence: Evidence
    outcomes: Pair[Outcome]  # of the recordings
    recorded_jobs: Pair[Job]  # for a run that behaves like each end
    short_timeout: Symptom  # with a time limit that suits trials
    trial_seconds: float  # of a warm trial, at most


class Pace(NamedTuple):
    """How long the plain runs of the two ends take."""

    quick: float  # the quicker one's seconds
    longest: float  # of those that ended
    slow: int | None  # the side that takes so much longer that its time alone tells it
    hangs: bool

    @property
    def limit(self) -> float:
        """After this long, a trial is not like the quick side, even if it was launched cold."""
        return rounded_limit(PATIENCE * self.quick + COLD_START)


def _pace(lab: CaseLab, ends: Pair[Build]) -> Pace:
    plain = [lab.first_outcome(lab.job, end) for end in ends]
    ended = [outcome.seconds for outcome in plain if outcome and not timed_out(outcome)]
    pace = Pace(min(ended, default=lab.job.timeout), max(ended, default=0), None, hangs=False)
    for side, outcome in enumerate(plain):
        if outcome and (timed_out(outcome) or outcome.seconds > 2 * pace.limit):
            return pace._replace(slow=side, hangs=timed_out(outcome))
    return pace


class RecordedEnds(NamedTuple):
    jobs: Pair[Job]  # that recorded each
    runs: Pair[Recorded]
    pace: Pace


def record_ends(lab: CaseLab, ends: Pair[Build]) -> RecordedEnds | Stop:
    job, pace = lab.job, _pace(lab, ends)
    limits = [SLOWER * job.timeout] * 2
    if pace.slow is not None:  # it has shown what it does long before it ends
        enough = rounded_limit(SLOWER * pace.quick) if pace.hangs else SLOWER * pace.limit
        limits[pace.slow] = min(enough, job.timeout if pace.hangs else SLOWER * job.timeout)
    old, new = (recorded(job, limit) for limit in limits)
    runs = record(lab, [(old, ends[0]), (new, ends[1])])
    for end, run in zip(ends, runs, strict=True):
        if run.outcome.status == "error":
            return messages.errors(end.name, run.outcome.reason)
        if run.recording is None:
            return messages.not_recorded(end)
    return RecordedEnds((old, new), (runs[0], runs[1]), pace)


def study_of(
    case: Case,
    lab: CaseLab,
    ends: Pair[Build],
    recorded_ends: RecordedEnds,
    stack: ExitStack,
) -> Study:
    """It can read the builds' files until the stack closes."""
    job, (jobs, runs, pace) = lab.job, recorded_ends
    sites = (stack.enter_context(lab.site_packages(job, end)) for end in ends)
    old, new = (Sources(partial(read_python, site)) for site in sites)
    ran = runs[0].recording or Recording(), runs[1].recording or Recording()
    loaded = {path for run in ran for path in run.modules | run.data}
    comparison = Comparison((old, new), (ran[0].lines, ran[1].lines), loaded)
    parts = (each.parts[1] for each in comparison.that_ran)
    is_easy = sum(bool(ran[1].ran(part.path, part.reach)) for part in parts) < FEW_DIFFERENCES
    controls = ([], []) if is_easy else _controls(lab, case.cells.passing, ends, comparison.paths)
    outcomes = runs[0].outcome, runs[1].outcome
    slowest = max((outcome.seconds for outcome in outcomes if not timed_out(outcome)), default=0)
    limit = min(rounded_limit(PATIENCE * slowest), job.timeout) if slowest else job.timeout
    outlasting = None
    if pace.slow is not None:
        limit = min(pace.limit, limit if pace.hangs else job.timeout)
        outlasting = None if pace.hangs else ENDS[pace.slow]
    short_timeout = lab.symptom.of(lab.log.alike(job, replace(job, timeout=limit)))
    short_timeout.outlasting = outlasting
    is_slower = lab.symptom.is_timed or outlasting
    failures = outcomes[0].signatures, outcomes[1].signatures
    profiles = _profiles(lab, jobs, ends) if is_slower and not is_easy else None
    evidence = Evidence(comparison, ran, controls, failures, profiles)
    each = min(pace.longest, limit)
    return Study(case.change, ends, evidence, outcomes, jobs, short_timeout, each)


def _profiles(lab: CaseLab, jobs: Pair[Job], ends: Pair[Build]) -> Pair[Recording] | None:
    wanted = [
        (recorded(job, job.timeout, "time"), end) for job, end in zip(jobs, ends, strict=True)
    ]
    old, new = (run.recording for run in record(lab, wanted))
    return (old, new) if old and new else None


def read_python(site: Path, path: str) -> bytes | None:
    try:
        return (site / path).read_bytes() if paths.is_python(path) else None
    except OSError:
        return None


def _controls(
    lab: CaseLab, cells: Sequence[Job], ends: Pair[Build], ran: Sequence[str]
) -> Pair[list[Recording]]:
    """The nearest passing cells on the newer build, or else the built-in program on both."""
    wanted = [(recorded(cell, SLOWER * cell.timeout), 1) for cell in cells[:CONTROL_CELLS]]
    if not wanted:
        control = built_in_control(lab.job, ran)
        wanted = [(control, 0), (control, 1)]
    runs = record(lab, [(each, ends[side]) for each, side in wanted])
    found: Pair[list[Recording]] = [], []
    for (_, side), run in zip(wanted, runs, strict=True):
        found[side].extend(filter(None, [run.recording]))
    return found


# Runs that write down what they do


def recorded(job: Job, limit: float, what: RecordedKind = "lines") -> Job:
    return replace(job, record=what, timeout=limit, baseline=None)


def record(lab: CaseLab, wanted: Sequence[tuple[Job, Build]]) -> list[Recorded]:
    """The lines that each job runs on its build. The probes count against the case's cell."""
    return [Recorded(*pair) for pair in read_runs(lab, wanted, recordings.read)]


def read_runs(
    lab: CaseLab,
    wanted: Sequence[tuple[Job, Build]],
    read: Callable[[Path], T],
    attempt: int = 0,
) -> list[tuple[Outcome, T | None]]:
    """Each outcome with its recording, if it wrote one."""

    def of(outcome: Outcome) -> T | None:
        try:
            return read(Path(outcome.log)) if outcome.log else None
        except OSError:
            return None

    cold = lab.job in lab.log.cold_only
    probes = [Probe(job, build, attempt, cold) for job, build in wanted]
    return [(outcome, of(outcome)) for outcome in lab.run(probes, lab.job)]


def built_in_control(job: Job, paths: Sequence[str]) -> Job:
    """An ordinary program that uses the same parts of torch as these files belong to."""
    source = files("torchbisect.lines").joinpath("control.py.in").read_text(encoding="utf-8")
    parts = sorted({path.split("/")[1] for path in paths if path.count("/") > 1})
    if "torch/_inductor/scheduler.py" in paths:  # other backends use some of Inductor too
        parts.append("codegen")
    repro = replace(job.repro, script=None, metrics=(), parity=())
    command = ("python", "-c", source, *parts)
    return Job(repro, {"control": "built-in"}, IMPORT_SECONDS, commands=(command,), record="lines")
