"""The edits that several levels make in a build. One that a single level makes stands beside it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from torchbisect.builds.overlays import with_files, with_pins, with_python_of, with_swap
from torchbisect.builds.patching import RefusedError, UserPatch
from torchbisect.git.commits import Commit
from torchbisect.git.patches import FileDiff, backwards, patched
from torchbisect.git.repository import Repository
from torchbisect.investigate.lab import Lab, Setup
from torchbisect.model.errors import UntestableError


@dataclass(frozen=True, eq=False)
class Files:
    """Lays these files over the build. None deletes one."""

    files: Mapping[str, bytes | None]
    steps: Mapping[str, object] | None = None  # by which a warm rank does the same in its memory

    @classmethod
    def in_memory(cls, diffs: Iterable[FileDiff]) -> "Files":
        """The new side of each, for a build that has the old."""
        from torchbisect.lines import swaps  # most searches never parse anything
        from torchbisect.lines.sources import Source

        files, steps = {}, dict[str, object]()
        for diff in diffs:
            old = None if diff.old is None else Source(diff.path, diff.old)
            files[diff.path] = diff.new
            steps[diff.path] = swaps.steps(old, Source(diff.path, diff.new or b""))
        return cls(files, steps if cls.can_swap(files) else None)

    @staticmethod
    def can_swap(paths: Iterable[str]) -> bool:
        """Whether a warm rank can edit these in its memory. It reads data from the disk."""
        return all(path.endswith(".py") for path in paths)

    def apply(self, setup: Setup, lab: Lab) -> Setup:
        base = setup.build
        if not self.files:
            return setup
        edited = with_files(lab.cache, base, base.label, self.files)
        return setup._replace(build=with_swap(base, edited, self.steps) if self.steps else edited)


@dataclass(frozen=True)
class PythonAt:
    """Gives a build whose Python is that of one commit the Python of another."""

    repository: Repository
    old: str
    new: str

    def apply(self, setup: Setup, lab: Lab) -> Setup:
        moved = with_python_of(lab.cache, self.repository, setup.build, self.old, self.new)
        return setup if moved.overlay == setup.build.overlay else setup._replace(build=moved)


@dataclass(frozen=True)
class WithoutCommits:
    """Undoes the Python of these commits, in a build whose Python is that of `sha`."""

    repository: Repository
    sha: str
    commits: tuple[Commit, ...]

    def apply(self, setup: Setup, lab: Lab) -> Setup:
        changes = [change for change in backwards(self.commits) if change.python]
        return Files(patched(self.repository, self.sha, changes).files).apply(setup, lab)


@dataclass(frozen=True)
class Pins:
    """Installs these versions of other packages. `index` has them, if only one does."""

    pins: tuple[str, ...]
    index: str | None

    def apply(self, setup: Setup, lab: Lab) -> Setup:
        if set(self.pins) <= set(setup.build.pins):
            return setup
        return setup._replace(build=with_pins(setup.build, self.pins, self.index))


@dataclass(frozen=True)
class Patched:
    """Applies a diff. A build that cannot take it is an error, so that a run is not green."""

    patch: UserPatch

    def apply(self, setup: Setup, lab: Lab) -> Setup:
        (job, build), patch = setup, self.patch
        if build.interpreter:
            why = "an interpreter is used as it is: patch its files by hand"
            return Setup(job, patch.refused(build, why))
        if objection := patch.objection():
            return Setup(job, patch.refused(build, objection))
        try:
            with lab.site_packages(job, build) as site:
                return Setup(job, patch.over(build, site, lab.cache))
        except (RefusedError, UntestableError) as error:
            return Setup(job, patch.refused(build, str(error)))
