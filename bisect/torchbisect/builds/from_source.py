"""Wheels built from source on a worker, and kept."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import msgspec

from torchbisect.git.repository import Repository
from torchbisect.model.builds import Build
from torchbisect.model.errors import UntestableError
from torchbisect.model.options import SearchOptions
from torchbisect.model.protocols import Prober, Progress
from torchbisect.model.words import count
from torchbisect.store import forms
from torchbisect_workers.blobs import Blobs
from torchbisect_workers.types import Wheel, digest_of


@dataclass
class SourceBuilds:
    """What one command knows of its source builds.

    A failure is not stored: its cause may be a missing compiler, which the user then installs.
    """

    cache: Path
    options: SearchOptions
    prober: Prober
    progress: Progress
    failures: dict[Path, str] = field(default_factory=dict)  # by where the wheel would be noted
    answers: dict[tuple[Path, str], bool] = field(default_factory=dict)  # the user's


@dataclass
class SourceBuilder:
    """Builds the commits of one repository, for one Python and device."""

    shared: SourceBuilds
    repository: Repository
    like: Build  # gives the Python and the device, and the index and pins that go with torch
    package: str = "torch"

    @property
    def _command(self) -> str | None:
        searched = self.package == (self.shared.options.package or "torch")
        return self.shared.options.source_command if searched else None

    @property
    def _folder(self) -> Path:
        recipe = digest_of(self.package, self.like.python, self.like.device, self._command)
        return self.shared.cache / "built" / recipe[:16]

    def kept(self, sha: str) -> Wheel | None:
        """The wheel that was built from this commit before, if the cache still has it."""
        try:
            wheel = forms.decode((self._folder / sha).read_bytes(), Wheel)
        except (OSError, msgspec.DecodeError):
            return None
        return wheel if Blobs(self.shared.cache).has(wheel.sha256 or "") else None

    def kept_commits(self) -> list[str]:
        return [path.name for path in sorted(self._folder.glob("*")) if self.kept(path.name)]

    def made(self, build: Build) -> bool:
        return any(self.kept(sha) == build.wheel for sha in self.kept_commits())

    def failure(self, sha: str) -> str | None:
        return self.shared.failures.get(self._folder / sha)

    def allowed(self, builds: int, purpose: str) -> bool:
        """Whether `--from-source`, or else the user, allows about this many builds."""
        choice = self.shared.options.from_source
        if choice != "ask":
            return choice == "always"
        clean = "30 minutes" if self.like.device == "cpu" else "2.5 hours"
        question = (
            f"Build torch from source {purpose}? That is about {count(builds, 'build')}."
            f" A clean one can take {clean} on a large machine; later ones are incremental."
        )
        key = (self._folder, question)
        if key not in self.shared.answers:
            self.shared.answers[key] = self.shared.progress.confirm(question)
        return self.shared.answers[key]

    def wheel(self, sha: str) -> Wheel:
        """The commit's wheel, kept or built now. Raises UntestableError if it does not build."""
        from torchbisect_workers import source  # a stored run starts without it

        if wheel := self.kept(sha):
            return wheel
        if reason := self.failure(sha):
            raise UntestableError(reason)
        self.shared.progress.say(f"building {self.package} at {sha[:12]} from source")
        order = source.BuildOrder(
            self.package,
            self.repository.source,
            sha,
            self.like.python,
            self.like.device,
            self._command,
            self.shared.options.source_timeout,
        )
        try:
            wheel = self.shared.prober.on_worker(source.build_wheel, order)
        except UntestableError as error:
            self.shared.failures[self._folder / sha] = str(error)
            raise
        self._folder.mkdir(parents=True, exist_ok=True)
        (self._folder / sha).write_bytes(forms.encode(wheel, Wheel))
        return wheel

    def torch(self, sha: str) -> Build:
        """The commit as a build, which is unavailable if it does not compile."""
        from packaging.utils import parse_wheel_filename

        build = replace(self.like, kind="commit", label=sha, commit=sha, variant=None)
        build = replace(build, wheel=None, overlay=None, interpreter=None, unavailable=None)
        try:
            wheel = self.wheel(sha)
        except UntestableError as error:
            return replace(build, unavailable=str(error))
        return replace(build, wheel=wheel, version=str(parse_wheel_filename(wheel.filename)[1]))

    def with_package(self, sha: str) -> Build:
        """`like` with the package as of this commit, or unavailable if that does not build."""
        pins = tuple(pin for pin in self.like.pins if not pin.startswith(f"{self.package}=="))
        build = replace(self.like, label=sha, pins=pins, extra_wheels=())
        try:
            return replace(build, extra_wheels=(self.wheel(sha),))
        except UntestableError as error:
            return replace(build, unavailable=str(error))
