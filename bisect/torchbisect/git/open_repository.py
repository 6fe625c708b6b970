"""From `--torch-repo` and `--package-repo` to a repository."""

import re
from pathlib import Path

from torchbisect.git.clone import Clone
from torchbisect.git.commits import PYTORCH
from torchbisect.git.repository import Repository
from torchbisect.model.errors import InfraError, UsageError
from torchbisect.model.protocols import Context
from torchbisect_workers.git import GitDir, Remote

_URL = re.compile(r"(?:https?|ssh|git|file)://[^-\s]\S*|[\w.]+@\w[\w.-]*:\S+")
_GITHUB = re.compile(r"github\.com[:/]([\w.-]+/[\w.-]+?)(?:\.git)?/?$")

# A repository that did not answer is not waited for again by the command's next finding.
_opened: dict[tuple[Path, str, str], Repository | InfraError] = {}


def torch_repository(context: Context) -> Repository:
    """Raises InfraError, with the reason, when there is none."""
    spec = context.settings.torch_repo
    if spec == "none":
        raise InfraError("--torch-repo is none")
    repository = _open(context, f"{PYTORCH}.git" if spec == "auto" else spec, "--torch-repo")
    repository.web = PYTORCH  # a fork's PR numbers are still those of PyTorch
    return repository


def package_repository(context: Context) -> Repository:
    if not context.options.package_repo:
        raise InfraError("there is no --package-repo")
    return _open(context, context.options.package_repo, "--package-repo")


def _open(context: Context, spec: str, flag: str) -> Repository:
    key = (context.settings.cache, spec, flag)
    if key not in _opened:
        try:
            _opened[key] = (_kept if _URL.fullmatch(spec) else _checkout)(context, spec, flag)
        except InfraError as error:
            _opened[key] = error
    opened = _opened[key]
    if isinstance(opened, InfraError):
        raise opened
    return opened


def _kept(context: Context, url: str, flag: str) -> Repository:
    remote = Remote(url)
    clone = Clone(context.settings.cache, remote, context.progress)
    clone.open()
    return Repository(clone.git, remote.url, remote, _web(remote.url), clone)


def _checkout(context: Context, spec: str, flag: str) -> Repository:
    folder = local_folder(spec, flag)
    GitDir(folder).run("--version")  # so that a missing git is not taken for a wrong path
    found = (GitDir(place).maybe("rev-parse", "--absolute-git-dir") for place in _git_dirs(folder))
    if not (path := next(filter(None, found), None)):
        raise UsageError(f"{flag}: git cannot read {folder}. Give the top folder of a checkout.")
    git = GitDir(Path(path))
    origin = git.maybe("config", "remote.origin.url") or ""
    source, clone = Remote(str(folder)), None
    if git.maybe("config", "--bool", "remote.origin.promisor") == "true":
        source = Remote(origin)
        clone = Clone(context.settings.cache, source, context.progress)
        clone.borrow(Path(git.text("rev-parse", "--git-path", "objects")).resolve())
    return Repository(git, str(folder), source, _web(origin), clone)


def _git_dirs(folder: Path) -> list[Path]:
    return [place for place in (folder / ".git", folder) if place.exists()]


def local_folder(spec: str, flag: str) -> Path:
    folder = Path(spec).expanduser().resolve()
    if not ((folder / ".git").exists() or (folder / "HEAD").is_file()):
        problem = "is no git repository" if folder.exists() else "does not exist"
        raise UsageError(
            f"{flag}: {Remote(spec).url} {problem}. Give the top folder of a checkout, or a URL."
        )
    return folder


def check_flags(context: Context) -> None:
    """A mistyped path is reported before the search, not after it."""
    if context.options.package_repo and not context.options.package:
        raise UsageError("--package-repo needs --package NAME, the package that it holds.")
    given = {
        "--torch-repo": context.settings.torch_repo,
        "--package-repo": context.options.package_repo or "none",
    }
    for flag, spec in given.items():
        if spec not in ("none", "auto") and not _URL.fullmatch(spec):
            local_folder(spec, flag)


def _web(url: str) -> str | None:
    match = _GITHUB.search(url)
    return f"https://github.com/{match[1]}" if match else None
