"""Wheels built from source on a worker, and kept."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from types import MappingProxyType

import msgspec

from torchbisect.git.repository import Repository
from torchbisect.git.trees import Checkout, Files
from torchbisect.model.builds import Build
from torchbisect.model.errors import UntestableError
from torchbisect.model.options import SearchOptions
from torchbisect.model.plans import Repro
from torchbisect.model.protocols import Prober, Progress
from torchbisect.model.words import count
from torchbisect_workers.blobs import Blobs
from torchbisect_workers.errors import SetupError
from torchbisect_workers.types import Wheel, digest_of, public_version

UNCHANGED: Files = MappingProxyType({})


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
    refusals: dict[Path, SetupError] = field(default_factory=dict)  # of every commit, by folder
    answers: dict[tuple[Path, str], bool] = field(default_factory=dict)  # the user's


@dataclass
class SourceBuilder:
    """Builds the commits of one repository, for one Python and device."""

    shared: SourceBuilds
    repository: Repository
    like: Build  # gives the Python and the device, and the index and pins that go with torch
    package: str = "torch"
    repro: Repro | None = None  # for another package, which is built against this repro's torch
    may_build: bool = True  # if not, only kept wheels are used
    checkout: Checkout | None = None  # if it holds the repro too, so each commit runs its own files

    @property
    def _command(self) -> str | None:
        searched = self.package == (self.shared.options.package or "torch")
        return self.shared.options.source_command if searched else None

    @property
    def _folder(self) -> Path:
        device = self.like.device
        # A build makes kernels only for the GPU that it sees.
        gpu = self.shared.prober.gpu(device) if device == "cuda" else None
        kernels = [gpu.capability] if gpu else []
        # Any package's build may import torch, and compile against it.
        torch = [] if self.package == "torch" else [self.like.wheel, self.like.overlay]
        recipe = digest_of(self.package, self.like.python, device, self._command, *kernels, *torch)
        return self.shared.cache / "built" / recipe[:16]

    @cached_property
    def _bare_torch(self) -> tuple[Repro, Build] | None:
        """The torch under test, without the package or anything else of the repro's."""
        if self.repro is None:
            return None
        repro = replace(self.repro, requires=(), project=None, setup=())
        return repro, self.unbuilt(public_version(self.like.version))

    def _note(self, sha: str, files: Files) -> Path:
        """The file that names the wheel of this commit, with these files in place of its own."""
        patch = digest_of(sorted((ascii(p), c) for p, c in files.items()))[:16]
        return self._folder / (f"{sha}-{patch}" if files else sha)

    def kept(self, sha: str, files: Files = UNCHANGED) -> Wheel | None:
        """The wheel that was built from this commit before, if the cache still has it."""
        try:
            wheel = msgspec.json.decode(self._note(sha, files).read_bytes(), type=Wheel)
        except (OSError, msgspec.DecodeError):
            return None
        return wheel if Blobs(self.shared.cache).has(wheel.sha256 or "") else None

    def kept_commits(self) -> list[str]:
        return [p.name for p in sorted(self._folder.glob("?" * 40)) if self.kept(p.name)]

    def can_make(self, sha: str, files: Files = UNCHANGED) -> bool:
        """Whether the wheel is kept, or worth an attempt."""
        return bool(self.kept(sha, files)) or not self._obstacle(sha, files)

    def _obstacle(self, sha: str, files: Files) -> str | None:
        if not self.may_build:
            return f"{sha[:12]} needs a source build"
        return self.shared.failures.get(self._note(sha, files))

    def allowed(self, builds: int, purpose: str) -> bool:
        """Whether `--from-source`, or else the user, allows about this many builds."""
        if self.package != "torch":  # it takes seconds, and `--package-repo` has asked for it
            return True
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

    def wheel(self, sha: str, files: Files = UNCHANGED) -> Wheel:
        """The commit's wheel, kept or built now. Raises UntestableError if it does not build."""
        from torchbisect_workers import source  # a stored run starts without it

        if wheel := self.kept(sha, files):
            return wheel
        if reason := self._obstacle(sha, files):
            raise UntestableError(reason)
        if refusal := self.shared.refusals.get(self._folder):
            raise refusal
        undone = ", with a change undone" if files else ""
        self.shared.progress.say(f"building {self.package} at {sha[:12]} from source{undone}")
        order = source.BuildOrder(
            self.package,
            self.repository.source,
            sha,
            self.like.python,
            self.like.device,
            self._command,
            self.shared.options.source_timeout,
            tuple(files.items()),
        )
        try:
            wheel = self.shared.prober.on_worker(
                self.like.device, source.build_wheel, order, beside=self._bare_torch
            )
        except SetupError as error:
            self.shared.refusals[self._folder] = error
            raise
        except UntestableError as error:
            self.shared.failures[self._note(sha, files)] = str(error)
            raise
        self._folder.mkdir(parents=True, exist_ok=True)
        self._note(sha, files).write_bytes(msgspec.json.encode(wheel))
        return wheel

    def at(self, sha: str, files: Files = UNCHANGED) -> Build:
        """The commit as a build, which is unavailable if it does not compile."""
        from packaging.utils import parse_wheel_filename

        build = self.unbuilt(sha)
        try:
            if self.checkout and self.like.revision:
                revision = self.checkout.revision(self.like.revision, sha, files)
                build = replace(build, revision=revision)
            wheel = self.wheel(sha, files)
        except UntestableError as error:
            return replace(build, unavailable=str(error))
        if self.package != "torch":
            return replace(build, extra_wheels=(wheel,))
        return replace(build, wheel=wheel, version=str(parse_wheel_filename(wheel.filename)[1]))

    def unbuilt(self, sha: str) -> Build:
        """`like`, standing for this commit, and without what a build of it would replace."""
        if self.package != "torch":
            pins = tuple(pin for pin in self.like.pins if not pin.startswith(f"{self.package}=="))
            build = replace(self.like, label=sha, package_commit=sha, revision=None)
            return replace(build, pins=pins, extra_wheels=())
        build = replace(self.like, kind="commit", label=sha, commit=sha, variant=None)
        return replace(build, wheel=None, overlay=None, interpreter=None, unavailable=None)
