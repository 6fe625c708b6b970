"""Two builds that a change lies between, and what is known of the way from one to the other."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from torchbisect.git.commits import Route
from torchbisect.git.repository import Repository
from torchbisect.investigate.symptoms import Side, Symptom
from torchbisect.model.builds import Build
from torchbisect.model.options import Level
from torchbisect.model.records import Cause, Culprit, EvidenceKind, Finding, PackageChanges, Stop

SIDES: tuple[Side, Side] = ("before", "after")


def other(side: Side) -> Side:
    return "after" if side == "before" else "before"


class End(NamedTuple):
    label: str  # as the window listed it
    build: Build  # to run
    seen: Build  # with the version, variant and commit that its environment had


class History(NamedTuple):
    """The commits from one end's sources to the other's."""

    repository: Repository
    route: Route


class PythonStep(NamedTuple):
    """A build that behaves like `before` until the Python of commit `old` becomes that of `new`."""

    base: Build
    old: str
    new: str


@dataclass(frozen=True)
class Bracket:
    symptom: Symptom
    before: End
    after: End
    level: Level
    confidence: float = 1.0
    evidence: EvidenceKind = "published wheel"
    untested: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    stop: Stop | None = None  # set once no level may follow
    # What the change follows
    cause: Cause = "torch"
    package: str | None = None
    package_changes: PackageChanges = field(default_factory=dict)
    uncrossed: tuple[str, ...] = ()  # packages that changed too, and could not be ruled out
    # Where in torch
    commit_range: tuple[str, str] | None = None
    compare_url: str | None = None
    commits: tuple[Culprit, ...] = ()
    candidates: tuple[str, ...] = ()
    culprit: Culprit | None = None
    # What one level leaves for the next
    history: History | Stop | None = None  # a Stop says why there is none
    python_step: PythonStep | None = None
    passed_over: dict[Level, str] = field(default_factory=dict)  # why a level gave no answer

    @property
    def ends(self) -> dict[Side, Build]:
        return {"before": self.before.build, "after": self.after.build}

    def stopped(self, stop: Stop) -> "Bracket":
        return replace(self, stop=stop)

    def noting(self, *notes: str) -> "Bracket":
        return replace(self, notes=_joined(self.notes, filter(None, notes)))

    def qualified(self, confidence: float, untested: Iterable[str] = ()) -> "Bracket":
        """The bracket after one more search: no surer than that, and with what it left untested."""
        least = min(self.confidence, confidence)
        return replace(self, confidence=least, untested=_joined(self.untested, untested))

    def passing_over(self, level: Level, reason: str) -> "Bracket":
        return replace(self, passed_over={**self.passed_over, level: reason})

    def placed(self, finding: Finding) -> Finding:
        """The finding that says what changed, with where it changed filled in."""
        return replace(
            finding,
            level=self.level,
            before=self.before.label,
            after=self.after.label,
            before_build=self.before.seen,
            after_build=self.after.seen,
            confidence=self.confidence,
            evidence=self.evidence,
            untested=self.untested,
            notes=self.notes,
            stop=self.stop or finding.stop,
            cause=self.cause,
            package=self.package,
            package_changes=self.package_changes,
            commit_range=self.commit_range,
            compare_url=self.compare_url,
            commits=self.commits,
            candidates=self.candidates,
            culprit=self.culprit,
        )


def _joined(old: Iterable[str], new: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys([*old, *new]))
