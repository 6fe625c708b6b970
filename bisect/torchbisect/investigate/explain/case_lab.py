"""The lab as a level uses it: it says which side of the case a trial behaves like."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import lru_cache

from torchbisect.builds.revisions import source_commit
from torchbisect.git.commits import Commit
from torchbisect.git.repository import Repository
from torchbisect.investigate import messages
from torchbisect.investigate.change import Change, End, Located, Side
from torchbisect.investigate.edits import WithoutCommits
from torchbisect.investigate.explain.case import Case, Undone
from torchbisect.investigate.lab import Edit, Lab, OutOfProbesError, Setup, Trial
from torchbisect.investigate.table import Table
from torchbisect.model.builds import Build, Window
from torchbisect.model.errors import InfraError, OutOfBudgetError
from torchbisect.model.options import Level
from torchbisect.model.records import Outcome, Signature, Stop
from torchbisect.plumbing.grouping import grouped

CUTTING_SHORT = (OutOfBudgetError, OutOfProbesError, InfraError)
# A failure that looked steady may not be, and then one of many trials passes by chance.
REPEATS, DOUBTING_REPEATS = 5, 15


class CaseLab(Lab):
    """Every trial is without the commits and packages that the case has set aside."""

    def __init__(self, lab: Lab, case: Case, *, is_asked: bool = False) -> None:
        super().__init__(lab.context, lab.log, lab.queue)
        self.is_asked = is_asked  # whether `--depth` names the level that is running
        self.repositories = lab.context.repositories
        self._change, self._set_aside = case.change, case.set_aside
        self.symptom, self.job = case.change.symptom, case.change.job
        self.searches_torch = not (self.options.package or case.change.is_of_project)
        self.setup = lru_cache(maxsize=16)(self._setup)  # an overlay of commits takes a git diff

    def build(self, trial: Trial) -> Build:
        return self.setup(trial).build

    def behaves_like(self, trial: Trial, *, cold: bool = False, runs: int = 1) -> End | None:
        """The side whose result the trial gives, in at least so many runs. None is no evidence."""
        return self.each_behaves_like([trial], cold=cold, runs=runs)[0]

    def each_behaves_like(
        self, trials: Sequence[Trial], *, cold: bool = False, runs: int = 1
    ) -> list[End | None]:
        """The same for several trials, which run side by side."""
        setups = list(map(self._screened, trials))
        # A build that is used once gains nothing from a warm start, which needs a check.
        is_reused = any(
            job is not self.job or (build.overlay and build.overlay.swap) for job, build in setups
        )
        cold = cold or not (is_reused or runs > 1 or self.symptom.repeats)
        tables = {
            self.symptom.of(job): Table(self, Window(tuple(setup.build for setup in own)))
            for job, own in grouped(dict.fromkeys(setups), lambda setup: setup.job).items()
        }
        while waiting := [
            t for symptom, t in tables.items() if symptom.start_needed(t, cold, runs)
        ]:
            waiting[0].finish()
        seen = {
            Setup(symptom.job, build): end
            for symptom, table in tables.items()
            for build, end in zip(table.window.builds, symptom.ends(table, cold), strict=True)
        }
        return [seen[setup] for setup in setups]

    def is_steadily_good(self, trial: Trial) -> bool:
        """Whether a trial that has behaved like `before` does so again and again."""
        is_doubted = self.symptom.repeats or self.log.has_wavered(self.job.cell)
        most = DOUBTING_REPEATS if is_doubted else REPEATS
        # In two rounds, since one that passed by chance usually shows that at once.
        rounds = (min(1 + self.width(self.job), most), most)
        return all(self.behaves_like(trial, runs=runs) == "before" for runs in rounds)

    def require_no_error(self, trial: Trial) -> None:
        """Raise InfraError if that is all that its runs gave."""
        outcomes = self.outcomes(trial)
        if outcomes and all(outcome.status == "error" for outcome in outcomes):
            raise_if_error(outcomes[-1])

    def outcomes(self, trial: Trial) -> list[Outcome]:
        """Of the runs that the trial has had, the first first."""
        return [run.outcome for run in self.log.trusted(*self.setup(trial))]

    def locate(
        self, builds: Sequence[Build], level: Level, trial_of: Callable[[Build], Trial]
    ) -> Located | Stop:
        """Where among the builds the change lies. Each one's trial is made only if it is probed."""
        if len(builds) < 2:
            return messages.NOT_TWO_BUILDS
        window = Window(tuple(builds), level, prepare=lambda b: self._screened(trial_of(b)).build)
        return self.symptom.locate(Table(self, window))

    def between(self, old: Build, new: Build, later: Sequence[Build]) -> Change:
        """The same change, between two other builds that have run."""
        ran = [self.first_outcome(self.job, self.build(Trial(build))) for build in (old, new)]
        before, after = (
            Side(b.label, b, replace(outcome.build, overlay=b.overlay) if outcome else b)
            for b, outcome in zip((old, new), ran, strict=True)
        )
        change = replace(self._change, before=before, after=after, later=tuple(later), gap=None)
        return replace(change, packages=self.package_changes(*ran))

    def at(
        self, located: Located, builds: Sequence[Build], prepare: Callable[[Build], Build]
    ) -> Change:
        """The same, between the pair that `locate` found among these builds."""
        old, new = prepare(builds[located.before]), prepare(builds[located.after])
        change = self.between(old, new, builds[located.after + 1 :])
        silent = tuple(build.label for build in builds[located.before + 1 : located.after])
        return replace(change, untested=silent).doubted(located.confidence)

    def lock(self, build: Build) -> str:
        """The pinned requirements with which the build has run."""
        outcome = self.first_outcome(self.job, build)
        return self.prober.lock(outcome) if outcome else ""

    def torch_commit(self, build: Build) -> str | None:
        """The commit of PyTorch's repository that the build was made from, if that is known."""
        try:
            return source_commit(self.catalog, self.repositories.torch(), build)
        except InfraError:
            return None

    def stop_for(self, error: Exception) -> Stop:
        if isinstance(error, OutOfBudgetError):
            return messages.CUT_SHORT_BY_BUDGET
        return self.spent() if isinstance(error, OutOfProbesError) else Stop("errors", str(error))

    def _setup(self, trial: Trial) -> Setup:
        first = () if trial.as_is else self._setting_aside(trial.base)
        return self.realise(self.job, replace(trial, edits=(*first, *trial.edits)))

    def _setting_aside(self, build: Build) -> list[Edit]:
        """A published wheel can be had without Python commits, but not without native ones."""
        aside = self._set_aside
        edits: list[Edit] = [aside.pins] if aside.pins else []
        is_of_torch = aside.commits and build.wheel and self.searches_torch
        if is_of_torch and (sha := self.torch_commit(build)):
            repository = self.repositories.torch()
            python = (c for c in present(repository, aside.commits, sha) if not c.binary)
            edits.append(WithoutCommits(repository, sha, tuple(python)))
        return edits

    def _screened(self, trial: Trial) -> Setup:
        """The trial's setup, marked unavailable if it is of our own making and does not import.

        That could pass for a failure that is known only by an exit code or a regex.
        """
        setup, ends = self.setup(trial), self._change.ends.values()
        build = setup.build
        is_vague = self.options.expect or any(map(_says_little, self.symptom.signatures))
        is_edited = replace(build, label=trial.base.label) != trial.base
        is_made = is_edited or build.overlay or build.kind == "commit"
        if not (is_vague and is_made) or build.unavailable or build in ends:
            return setup
        if self.imports_torch(self.job, build):
            return setup
        if not all(self.imports_torch(self.job, end) for end in ends):
            return setup
        return setup._replace(build=replace(build, unavailable=messages.DOES_NOT_IMPORT))


def raise_if_error(outcome: Outcome) -> None:
    if outcome.status == "error":
        raise InfraError(messages.errors(outcome.build.name, outcome.reason).text)


def present(repository: Repository, undone: Iterable[Undone], sha: str) -> list[Commit]:
    """The commits that must be undone in the sources of `sha`, oldest first."""
    return [
        commit
        for each in undone
        if not (each.until and repository.descends(sha, each.until))
        for commit in (each.commit, *each.rewrites)
        if _has(repository, sha, commit)
    ]


def _has(repository: Repository, sha: str, commit: Commit) -> bool:
    if repository.descends(sha, commit.sha):
        return not commit.dropped
    if commit.dropped:
        return True
    # A release branch's commit has its twin on main, and so in later releases.
    return repository.place(commit.sha) != commit.sha and not repository.descends(commit.sha, sha)


def _says_little(signature: Signature) -> bool:
    return signature.kind in ("exit", "signal") or signature.type.endswith("CalledProcessError")
