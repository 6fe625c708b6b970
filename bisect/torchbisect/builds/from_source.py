"""Wheels built from source on a worker, and kept."""

from dataclasses import dataclass, replace
from pathlib import Path

import msgspec
from packaging.utils import parse_wheel_filename

from torchbisect.git.repository import Repository
from torchbisect.model.builds import Build
from torchbisect.model.errors import UntestableError
from torchbisect.model.protocols import Context
from torchbisect.model.words import count
from torchbisect.store import forms
from torchbisect_workers import source
from torchbisect_workers.blobs import Blobs
from torchbisect_workers.types import Wheel, digest_of

# For one command only: the cause may be a missing compiler, which the user then installs.
_failures: dict[Path, str] = {}
_answers: dict[tuple[Path, str], bool] = {}


@dataclass
class SourceBuilder:
    context: Context
    repository: Repository
    like: Build  # gives the Python and the device, and the index and pins that go with torch
    package: str = "torch"

    @property
    def _command(self) -> str | None:
        searched = self.package == (self.context.options.package or "torch")
        return self.context.options.source_command if searched else None

    @property
    def _folder(self) -> Path:
        recipe = digest_of(self.package, self.like.python, self.like.device, self._command)
        return self.context.settings.cache / "built" / recipe[:16]

    def kept(self, sha: str) -> Wheel | None:
        try:
            wheel = forms.decode((self._folder / sha).read_bytes(), Wheel)
        except (OSError, msgspec.DecodeError):
            return None
        return wheel if Blobs(self.context.settings.cache).has(wheel.sha256 or "") else None

    def kept_commits(self) -> list[str]:
        return [path.name for path in sorted(self._folder.glob("*")) if self.kept(path.name)]

    def made(self, build: Build) -> bool:
        return any(self.kept(sha) == build.wheel for sha in self.kept_commits())

    def failure(self, sha: str) -> str | None:
        return _failures.get(self._folder / sha)

    def allowed(self, builds: int, purpose: str) -> bool:
        choice = self.context.options.from_source
        if choice != "ask":
            return choice == "always"
        clean = "30 minutes" if self.like.device == "cpu" else "2.5 hours"
        question = (
            f"Build torch from source {purpose}? That is about {count(builds, 'build')}."
            f" A clean one can take {clean} on a large machine; later ones are incremental."
        )
        key = (self._folder, question)
        if key not in _answers:
            _answers[key] = self.context.progress.confirm(question)
        return _answers[key]

    def wheel(self, sha: str) -> Wheel:
        """Raises UntestableError if the commit does not build."""
        if wheel := self.kept(sha):
            return wheel
        if reason := self.failure(sha):
            raise UntestableError(reason)
        self.context.progress.say(f"building {self.package} at {sha[:12]} from source")
        order = source.BuildOrder(
            self.package,
            self.repository.source,
            sha,
            self.like.python,
            self.like.device,
            self._command,
            self.context.options.source_timeout,
        )
        try:
            wheel = self.context.prober.on_worker(source.build_wheel, order)
        except UntestableError as error:
            _failures[self._folder / sha] = str(error)
            raise
        self._folder.mkdir(parents=True, exist_ok=True)
        (self._folder / sha).write_bytes(forms.encode(wheel, Wheel))
        return wheel

    def torch(self, sha: str) -> Build:
        """The commit as a build, which is unavailable if it does not compile."""
        build = replace(self.like, kind="commit", label=sha, commit=sha, variant=None)
        build = replace(build, wheel=None, overlay=None, interpreter=None, unavailable=None)
        try:
            wheel = self.wheel(sha)
        except UntestableError as error:
            return replace(build, unavailable=str(error))
        return replace(build, wheel=wheel, version=str(parse_wheel_filename(wheel.filename)[1]))
