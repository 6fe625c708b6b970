"""What a level can find. Each result says what it makes of the case; the loop does the rest."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

from torchbisect.git.commits import Commit
from torchbisect.investigate.change import Change, Side
from torchbisect.investigate.explain.case import (
    Answer,
    Case,
    CommitRange,
    History,
    Lead,
    PythonStep,
    SetAside,
    Suspects,
    Undone,
)
from torchbisect.model.builds import Build
from torchbisect.model.options import Level
from torchbisect.model.plans import Job
from torchbisect.model.records import (
    Cause,
    Culprit,
    EvidenceKind,
    InCompiler,
    Location,
    Parting,
    Stop,
    Workaround,
)


@dataclass(frozen=True, kw_only=True)
class Result(ABC):
    stop: Stop | None = None  # why the level goes no further

    @abstractmethod
    def onto(self, case: Case) -> Case: ...


@dataclass(frozen=True)
class NoAnswer(Result):
    """The level has nothing more to tell, and its stop says why."""

    def onto(self, case: Case) -> Case:
        return case


@dataclass(frozen=True)
class Note(Result):
    text: str

    def onto(self, case: Case) -> Case:
        return case.noting(self.text)


@dataclass(frozen=True)
class Doubt(Result):
    """What a further search has left open."""

    confidence: float
    untested: tuple[str, ...] = ()

    def onto(self, case: Case) -> Case:
        return replace(case, change=case.change.doubted(self.confidence, self.untested))


# Other sides


@dataclass(frozen=True)
class Narrower(Result):
    """The change lies between two closer sides, of which nothing else is known yet."""

    change: Change

    def onto(self, case: Case) -> Case:
        attribution = replace(case.attribution, cleared=(), variant_cleared=False)
        return replace(case, change=self.change, attribution=attribution)


@dataclass(frozen=True)
class SearchAgain(Result):
    """What was located is not what `end` shows. All levels run again, without what is set aside."""

    set_aside: SetAside
    end: Build  # it still shows the change
    start: Build | None = None  # an earlier one that is known not to
    widen: bool = False  # every build up to `end` shows it, so only commits can tell

    def onto(self, case: Case) -> Case:
        return replace(case, set_aside=self.set_aside, suspects=None, answer=Answer(), stops={})


@dataclass(frozen=True)
class MovedOn(Result):
    """The sides between which the change begins next. All but what is set aside is forgotten."""

    change: Change
    first_seen: Side | None = None

    def onto(self, case: Case) -> Case:
        return Case(self.change, case.cells, replace(case.set_aside, first_seen=self.first_seen))


# What the change follows


@dataclass(frozen=True)
class Cleared(Result):
    """These other packages are not the cause."""

    packages: tuple[str, ...]

    def onto(self, case: Case) -> Case:
        return replace(case, attribution=replace(case.attribution, cleared=self.packages))


@dataclass(frozen=True)
class InSource(Result):
    """An experiment that changed only the code that is searched has flipped the result."""

    evidence: EvidenceKind

    def onto(self, case: Case) -> Case:
        return case.in_source(self.evidence)


@dataclass(frozen=True)
class Follows(Result):
    """The change follows something other than torch's code, or that too."""

    cause: Cause
    package: str | None = None

    def onto(self, case: Case) -> Case:
        known = case.attribution
        attribution = replace(known, cause=self.cause, package=self.package or known.package)
        if self.cause == "variant":  # so no version lies between the sides
            case = replace(case, change=replace(case.change, untested=()), range=None)
        return replace(case, attribution=attribution)


@dataclass(frozen=True)
class Leads(Result):
    lead: Lead

    def onto(self, case: Case) -> Case:
        known = case.attribution
        return replace(case, attribution=replace(known, leads=(*known.leads, self.lead)))


# Where


@dataclass(frozen=True)
class InRange(Result):
    """The commits between the sides."""

    range: CommitRange
    history: History | None = None

    def onto(self, case: Case) -> Case:
        return replace(case, range=self.range, history=self.history)


@dataclass(frozen=True)
class Suspected(Result):
    """These steps are left for a later commit level."""

    suspects: Suspects
    evidence: EvidenceKind | None = None
    python_step: PythonStep | None = None  # an undo of them all, which gave the old result

    def onto(self, case: Case) -> Case:
        known = case.answer
        answer = replace(
            known,
            evidence=self.evidence or known.evidence,
            python_step=self.python_step or known.python_step,
        )
        return replace(case, suspects=self.suspects, answer=answer)


@dataclass(frozen=True)
class Candidates(Result):
    """The commits that may be the cause, the likeliest first."""

    commits: tuple[str, ...]
    range: CommitRange | None
    level: Level | None = "commit"  # None: they are all there are
    causes: tuple[Undone, ...] = ()  # they were set aside, and are now shown to be needed together
    evidence: EvidenceKind | None = None  # of the undo that has shown that
    witness: Build | None = None  # the far end without...
    undone: tuple[Commit, ...] = ()  # ...these, which gave the old result

    def onto(self, case: Case) -> Case:
        if self.evidence:
            case = case.in_source(self.evidence)
        answer = replace(case.answer, level=self.level, range=self.range, candidates=self.commits)
        answer = replace(answer, witness=self.witness or answer.witness)
        rest = tuple(each for each in case.set_aside.commits if each not in self.causes)
        return replace(case, answer=answer, set_aside=replace(case.set_aside, commits=rest))


@dataclass(frozen=True)
class ProvenCommit(Result):
    culprit: Culprit | None  # None: it is a commit that only the older side's branch has
    evidence: EvidenceKind
    range: CommitRange | None
    python_step: PythonStep | None = None
    witness: Build | None = None
    notes: tuple[str, ...] = ()
    undone: tuple[Commit, ...] = ()  # in the witness: it, and then the rewrites of its lines
    kept: tuple[str, ...] = ()  # files that the witness has as the far end does

    def onto(self, case: Case) -> Case:
        answer = Answer(
            "commit",
            range=self.range,
            culprit=self.culprit,
            parting=case.answer.parting,
            python_step=self.python_step,
            witness=self.witness,
        )
        return replace(case, answer=answer).in_source(self.evidence).noting(*self.notes)


@dataclass(frozen=True)
class InFiles(Result):
    """The change follows these differences in the project's own files."""

    step: PythonStep

    def onto(self, case: Case) -> Case:
        return replace(case, answer=replace(case.answer, python_step=self.step))


@dataclass(frozen=True)
class Proven(Result):
    """Undoing these files or lines restores the old result. A commit that is proven stays named."""

    culprit: Culprit
    level: Level | None = None  # None: lines, which a finding tells by their places

    def onto(self, case: Case) -> Case:
        known, culprit = case.answer, self.culprit
        if known.culprit and known.culprit.commit:
            culprit = under_commit(culprit, known.culprit)
        evidence = known.evidence if culprit.commit and not self.level else "overlay"
        answer = replace(known, level=self.level or known.level, culprit=culprit, suspects=())
        return replace(case, answer=answer).in_source(evidence)


def under_commit(part: Culprit, commit: Culprit) -> Culprit:
    """The files or lines under the commit's name and proof."""
    return replace(
        part,
        commit=commit.commit,
        subject=commit.subject,
        pr=commit.pr,
        url=commit.url,
        proof=commit.proof,
        files=commit.files if part.locations else part.files,
    )


@dataclass(frozen=True)
class Places(Result):
    """No line is proven. These are the likeliest, and this is where the two runs part."""

    suspects: tuple[Location, ...] = ()
    parting: Parting | None = None

    def onto(self, case: Case) -> Case:
        known = case.answer
        commit = known.culprit if known.culprit and known.culprit.commit else None
        answer = replace(known, culprit=commit, suspects=self.suspects, parting=self.parting)
        return replace(case, answer=answer)


# What moves a failure, on one build that has it


@dataclass(frozen=True)
class LeastCell(Result):
    """It shows in this job too, and later levels use that."""

    job: Job
    needed_axes: tuple[str, ...]
    passing: tuple[Job, ...]  # its neighbours that do

    def onto(self, case: Case) -> Case:
        known, cells = case.answer.diagnosis, case.cells
        change = replace(case.change, symptom=case.change.symptom.of(self.job))
        cells = cells._replace(passing=tuple(dict.fromkeys([*self.passing, *cells.passing])))
        least = replace(known, least_cell=self.job.cell, needed_axes=self.needed_axes)
        return replace(case, change=change, cells=cells).diagnosed(least)


@dataclass(frozen=True)
class Compiles(Result):
    found: InCompiler

    def onto(self, case: Case) -> Case:
        return case.diagnosed(replace(case.answer.diagnosis, compiler=self.found))


@dataclass(frozen=True)
class Mends(Result):
    """It takes the place of an earlier result for the same workaround, in fewer cells."""

    workaround: Workaround
    instead_of: str = ""  # the text of one that it makes needless

    def onto(self, case: Case) -> Case:
        known, replaced = case.answer.diagnosis, (self.workaround.text, self.instead_of)
        kept = (old for old in known.workarounds if old.text not in replaced)
        return case.diagnosed(replace(known, workarounds=(*kept, self.workaround)))


@dataclass(frozen=True)
class RuledOut(Result):
    what: str

    def onto(self, case: Case) -> Case:
        known = case.answer.diagnosis
        return case.diagnosed(replace(known, ruled_out=(*known.ruled_out, self.what)))


@dataclass(frozen=True)
class StillIn(Result):
    label: str

    def onto(self, case: Case) -> Case:
        return case.diagnosed(replace(case.answer.diagnosis, still_in=self.label))


@dataclass(frozen=True)
class FixedIn(Result):
    label: str
    backport: Culprit | None = None

    def onto(self, case: Case) -> Case:
        known = case.answer.diagnosis
        return case.diagnosed(replace(known, fixed_in=self.label, backport=self.backport))
