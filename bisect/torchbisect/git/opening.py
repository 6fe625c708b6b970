"""From `--torch-repo`, `--package-repo` and a repro's place to a repository."""

import re
import threading
from pathlib import Path

from torchbisect.git.commits import PYTORCH
from torchbisect.git.repository import Clone, Repository
from torchbisect.git.trees import Checkout
from torchbisect.model.errors import InfraError, SwitchedOffError, UsageError
from torchbisect.model.options import SearchOptions, Settings
from torchbisect.model.plans import Repro
from torchbisect.model.protocols import Progress
from torchbisect_workers.blobs import Blobs
from torchbisect_workers.git import GitDir, Remote

_URL = re.compile(r"(?:https?|ssh|git|file)://[^-\s]\S*|[\w.]+@\w[\w.-]*:\S+")
_GITHUB = re.compile(r"github\.com[:/]([\w.-]+/[\w.-]+?)(?:\.git)?/?$")


class Repositories:
    """Opens each once for a command. One that did not answer is not waited for again."""

    def __init__(self, settings: Settings, options: SearchOptions, progress: Progress) -> None:
        self._cache, self._progress = settings.cache, progress
        self._torch, self._package = settings.torch_repo, options.package_repo
        self._opened: dict[str, Repository | InfraError] = {}
        self._objects = settings.home / "git-objects"
        self._checkouts: dict[Path, Checkout] = {}
        self._lock = threading.Lock()

    def torch(self) -> Repository:
        """PyTorch's repository. Raises InfraError, with the reason, when there is none."""
        if self._torch == "none":
            raise SwitchedOffError("--torch-repo is none")
        spec = f"{PYTORCH}.git" if self._torch == "auto" else self._torch
        repository = self._open(spec, "--torch-repo")
        repository.web = PYTORCH  # a fork's PR numbers are still those of PyTorch
        return repository

    def package(self) -> Repository:
        """The repository of `--package`. Raises InfraError when there is none."""
        if not self._package:
            raise InfraError("there is no --package-repo")
        return self._open(self._package, "--package-repo")

    def project(self, repro: Repro) -> Checkout:
        """The checkout that holds the repro. Raises UsageError if none does."""
        if not (top := repro.checkout):
            raise UsageError(
                "rev: names a revision of the git repository that holds the repro, and"
                f" {repro.place} is in none. Move it into the project, or run this from there."
            )
        with self._lock:
            if top not in self._checkouts:
                repository = self._checkout(str(top), "rev:")
                self._checkouts[top] = Checkout(top, repository, self._objects, Blobs(self._cache))
            return self._checkouts[top]

    def holds_package(self, repro: Repro) -> bool:
        """Whether the repro lies in the very checkout that `--package-repo` names."""
        spec = self._package
        if not spec or _URL.fullmatch(spec):
            return False
        return repro.checkout == _local_folder(spec, "--package-repo")

    def check_paths(self) -> None:
        """Raise UsageError for a mistyped path, so that it is reported before the search."""
        for flag, spec in {"--torch-repo": self._torch, "--package-repo": self._package}.items():
            if spec and spec not in ("none", "auto") and not _URL.fullmatch(spec):
                _local_folder(spec, flag)

    def _open(self, spec: str, flag: str) -> Repository:
        if flag not in self._opened:
            try:
                is_url = _URL.fullmatch(spec)
                self._opened[flag] = self._cloned(spec) if is_url else self._checkout(spec, flag)
            except InfraError as error:
                self._opened[flag] = error
        opened = self._opened[flag]
        if isinstance(opened, InfraError):
            raise opened
        return opened

    def _cloned(self, url: str) -> Repository:
        remote = Remote(url)
        clone = Clone(self._cache, remote, self._progress)
        clone.open()
        return Repository(clone.git, remote.url, remote, _web(remote.url), clone)

    def _checkout(self, spec: str, flag: str) -> Repository:
        folder = _local_folder(spec, flag)
        GitDir(folder).run("--version")  # so that a missing git is not taken for a wrong path
        found = (GitDir(at).maybe("rev-parse", "--absolute-git-dir") for at in _git_dirs(folder))
        if not (path := next(filter(None, found), None)):
            raise UsageError(
                f"{flag}: git cannot read {folder}. Give the top folder of a checkout."
            )
        git = GitDir(Path(path))
        origin = git.maybe("config", "remote.origin.url") or ""
        source, clone = Remote(str(folder)), None
        if git.maybe("config", "--bool", "remote.origin.promisor") == "true":
            source = Remote(origin)
            clone = Clone(self._cache, source, self._progress)
            clone.borrow(Path(git.text("rev-parse", "--git-path", "objects")).resolve())
        return Repository(git, str(folder), source, _web(origin), clone)


def _git_dirs(folder: Path) -> list[Path]:
    return [place for place in (folder / ".git", folder) if place.exists()]


def _local_folder(spec: str, flag: str) -> Path:
    folder = Path(spec).expanduser().resolve()
    if not ((folder / ".git").exists() or (folder / "HEAD").is_file()):
        problem = "is no git repository" if folder.exists() else "does not exist"
        raise UsageError(
            f"{flag}: {Remote(spec).url} {problem}. Give the top folder of a checkout, or a URL."
        )
    return folder


def _web(url: str) -> str | None:
    match = _GITHUB.search(url)
    return f"https://github.com/{match[1]}" if match else None
