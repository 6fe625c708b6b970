"""A change that is being explained: what is known of it so far, and the finding that says so."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from torchbisect.git.commits import Commit, Route
from torchbisect.git.patches import FileDiff
from torchbisect.git.repository import Repository
from torchbisect.investigate import messages
from torchbisect.investigate.change import Change, End, Side
from torchbisect.investigate.edits import Pins
from torchbisect.model.builds import Build
from torchbisect.model.options import Level
from torchbisect.model.plans import Job, Plan
from torchbisect.model.records import (
    UNFINISHED,
    Cause,
    Culprit,
    Diagnosis,
    EvidenceKind,
    Finding,
    InCompiler,
    Location,
    Parting,
    Stop,
)

# Gigabytes to install, and idle on a CPU.
_GPU_RUNTIMES = ("nvidia-", "cuda-", "rocm-")


class Cells(NamedTuple):
    """The jobs beside the one that is searched."""

    failing: tuple[Job, ...] = ()  # one for each cell of the finding, its own first
    passing: tuple[Job, ...] = ()  # on the bad build, the nearest first
    plan: Plan | None = None  # for any other


class History(NamedTuple):
    """The commits from one side's sources to the other's."""

    repository: Repository
    route: Route


class CommitRange(NamedTuple):
    ends: tuple[str, str]
    url: str | None
    commits: tuple[Culprit, ...] = ()  # oldest first; none without a repository


class Undone(NamedTuple):
    """A commit at which the change shows, but which does not explain the far end."""

    commit: Commit
    rewrites: tuple[Commit, ...] = ()  # later ones that altered its lines, and must go with it
    until: str | None = None  # the commit by which it had stopped mattering
    alone: bool = True  # the result flipped at this commit, and not just somewhere near it


@dataclass(frozen=True)
class SetAside:
    """What the search goes on without, since it is not what the far end shows."""

    commits: tuple[Undone, ...] = ()
    pins: Pins | None = None  # they keep a package at its old version
    episodes: tuple[str, ...] = ()  # notes on where the change showed, and then went away
    first_seen: Side | None = None  # the first side to show the change, if `after` moved past it

    @property
    def standing(self) -> list[Undone]:
        """The commits that the far end still has, so that each may be one of several causes."""
        return [each for each in self.commits if not each.until]


class Lead(NamedTuple):
    """Another change of the same symptom, which gets a finding of its own."""

    change: Change
    how: Literal["moves", "together", "also", "instead"]  # instead: that finding is this one's


@dataclass(frozen=True)
class Attribution:
    """What the change follows, of all that differs between the sides."""

    cause: Cause = "torch"
    package: str | None = None
    cleared: tuple[str, ...] = ()  # the packages that an experiment has ruled out
    variant_cleared: bool = False
    leads: tuple[Lead, ...] = ()


@dataclass(frozen=True)
class Suspects:
    """The steps of the route that are left, none of them proven."""

    steps: tuple[int, ...]
    why: str = ""
    is_evidence: bool = True  # else nothing has ruled any step out
    may_be_python: bool = False
    likely: tuple[int, ...] = ()  # they wrote the lines that the line search found


class PythonStep(NamedTuple):
    """A build that behaves like one side until these differences are made or undone in it."""

    base: Build
    diffs: tuple[FileDiff, ...]
    donor: str  # where they come from
    end: End = "before"


@dataclass(frozen=True)
class Answer:
    """Where between the sides the change lies."""

    level: Level | None = None  # None: no closer than the sides themselves
    evidence: EvidenceKind = "published wheel"
    range: CommitRange | None = None  # if it is less than the sides' own
    candidates: tuple[str, ...] = ()
    culprit: Culprit | None = None
    suspects: tuple[Location, ...] = ()
    parting: Parting | None = None
    python_step: PythonStep | None = None
    witness: Build | None = None  # the far end without the culprit, which gave the old result
    diagnosis: Diagnosis = field(default_factory=Diagnosis)

    @property
    def has_lines(self) -> bool:
        return bool(self.culprit and self.culprit.locations)

    @property
    def compiler(self) -> InCompiler | None:
        return self.diagnosis.compiler


@dataclass(frozen=True)
class Case:
    change: Change
    cells: Cells = field(default_factory=Cells)
    set_aside: SetAside = SetAside()
    attribution: Attribution = Attribution()
    history: History | None = None
    range: CommitRange | None = None
    suspects: Suspects | None = None  # while a commit level has more to do
    answer: Answer = Answer()
    notes: tuple[str, ...] = ()
    stops: dict[Level, Stop] = field(default_factory=dict)  # why each went no further, in turn

    @property
    def before(self) -> Build:
        return self.change.before.build

    @property
    def after(self) -> Build:
        return self.change.after.build

    @property
    def is_closed(self) -> bool:
        """Whether no level may follow."""
        if any(lead.how == "instead" for lead in self.attribution.leads):
            return True
        return any(stop.code in (*UNFINISHED, "not_torch") for stop in self.stops.values())

    @property
    def has_good_side(self) -> bool:
        return self.change.before != self.change.after

    @property
    def uncrossed(self) -> tuple[str, ...]:
        """The packages that changed too, and may be the cause."""
        build, cleared = self.after, self.attribution.cleared
        # One variant's torch never loads another's runtimes, so swapping them would prove nothing.
        idle = _GPU_RUNTIMES if build.device == "cpu" or self.variants else ()
        changed = sorted(self.change.packages)
        return tuple(name for name in changed if not name.startswith(idle) and name not in cleared)

    @property
    def variants(self) -> tuple[str, str] | None:
        """The sides' variants, if they differ and that may be the cause."""
        old, new = self.change.before.seen, self.change.after.seen
        # PyPI's CUDA moves with the release, and lies idle on a CPU.
        matters = new.device != "cpu" or (old.names_variant and new.names_variant)
        if old.variant and new.variant and old.variant != new.variant and matters:
            return None if self.attribution.variant_cleared else (old.variant, new.variant)
        return None

    def in_source(self, evidence: EvidenceKind) -> "Case":
        """The case after an experiment that changed nothing but the code that is searched."""
        known = self.attribution
        cause: Cause = known.cause if known.cause in ("package", "project") else "torch"
        evidence = "revision" if cause == "project" else evidence
        cleared = Attribution(cause, known.package, tuple(self.change.packages), True, known.leads)
        return replace(self, attribution=cleared, answer=replace(self.answer, evidence=evidence))

    def noting(self, *notes: str) -> "Case":
        return replace(self, notes=(*self.notes, *filter(None, notes)))

    def diagnosed(self, diagnosis: Diagnosis) -> "Case":
        return replace(self, answer=replace(self.answer, diagnosis=diagnosis))

    def stopped(self, level: Level, stop: Stop) -> "Case":
        earlier = {name: each for name, each in self.stops.items() if name != level}
        return replace(self, suspects=None, stops={**earlier, level: stop})

    def placed(self, finding: Finding) -> Finding:
        """The finding that says what changed, with where it changed filled in."""
        change, answer, attribution = self.change, self.answer, self.attribution
        first_seen, commits = self.set_aside.first_seen, answer.range or self.range
        first, (stop, reasons) = first_seen or change.after, self._why_it_stopped()
        in_doubt = attribution.cause == "torch" and (self.uncrossed or self.variants)
        notes = (*finding.notes, *self.notes, *reasons, *self._doubts())
        return replace(
            finding,
            level="line" if answer.has_lines else answer.level or change.level,
            before=change.before.label,
            after=first.label,
            searched_to=change.after.seen if first_seen else None,
            before_build=change.before.seen,
            after_build=first.seen,
            confidence=change.confidence,
            evidence=answer.evidence,
            untested=change.untested,
            notes=tuple(dict.fromkeys(notes)),
            stop=stop or finding.stop,
            cause="unknown" if in_doubt else attribution.cause,
            package=attribution.package,
            package_changes=change.packages,
            commit_range=commits and commits.ends,
            compare_url=commits and commits.url,
            commits=commits.commits if commits else (),
            candidates=answer.candidates,
            culprit=answer.culprit,
            suspects=answer.suspects,
            parting=answer.parting,
            torch_is_held=change.is_of_project,
            diagnosis=answer.diagnosis,
        )

    def _why_it_stopped(self) -> tuple[Stop | None, list[str]]:
        """The last level's stop, after the reasons that led up to it. Other reasons are notes."""
        if not self.stops:
            return self.change.gap, []
        *earlier, (last, stop) = self.stops.items()
        # The stop of lines is one sentence, with the next step.
        stands_alone = last == "line" or stop.code in ("budget", "errors")
        is_coarse, notes = (self.answer.level or self.change.level) == "release", list[str]()
        for level, reason in reversed(earlier):
            is_overtaken = level == "file" or (level == "commit" and last == "release")
            if is_overtaken or reason.code == "answered":
                continue
            if stands_alone or (level == "nightly" and not is_coarse):
                notes.insert(0, reason.text)
            else:
                stop = stop.after(reason.text)
        return stop, notes

    def _doubts(self) -> Iterator[str]:
        """Notes on what was not shown, and on what was set aside."""
        change, answer, aside = self.change, self.answer, self.set_aside
        is_bridged = answer.evidence == "revision" and answer.culprit
        if change.gap and answer.level in (None, change.level) and not is_bridged:
            yield change.gap.text
        if self.variants and self.attribution.cause == "torch":
            yield messages.variant_may_matter(*self.variants)
        is_of_torch = not change.is_of_project
        if answer.level == "file" and change.later and not answer.python_step and is_of_torch:
            yield messages.files_not_tried_on(change.after.build, change.later[-1])
        for each in aside.commits:
            if each.alone:
                yield messages.set_aside(each.commit, each.until)
        yield from aside.episodes
        if aside.first_seen:
            yield messages.widened(aside.first_seen.label, change.after.label)
