"""Runs git, through GitPython: with no terminal, and never on an outer checkout."""

import base64
import contextlib
import os
import re
import shutil
import signal
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote, urlsplit

from torchbisect_workers.errors import InfraError
from torchbisect_workers.redact import redact, without_credentials

# A hook or `git bisect run` sets these for its own repository.
OUTER_CHECKOUT = (
    *("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_PREFIX"),
    *("GIT_OBJECT_DIRECTORY", "GIT_ALTERNATE_OBJECT_DIRECTORIES"),
)
# Reading must neither write an index nor start a partial clone's one-by-one downloads.
_READ_ONLY = {"GIT_OPTIONAL_LOCKS": "0", "GIT_NO_LAZY_FETCH": "1", "GIT_ALLOW_PROTOCOL": "none"}
_STALLED_SECONDS = 60
_OLDEST = (2, 30)


class GitError(InfraError):
    """git failed. The text is its own reason."""


@dataclass(frozen=True)
class Remote:
    """How git reaches a repository: no prompt, and no password in a command line or a config."""

    given: str = field(repr=False)  # a path or a URL, perhaps with credentials

    @property
    def url(self) -> str:
        """The address without credentials, safe to store and to show.

        The `git@` of an ssh URL stays: it is no secret, and is needed.
        """
        if not self.given.startswith("ssh://"):
            return without_credentials(self.given)
        user = urlsplit(self.given).username
        return without_credentials(self.given).replace("://", f"://{user}@" if user else "://", 1)

    @property
    def is_local(self) -> bool:
        return self.given.startswith(("/", "file://"))

    def variables(self, **config: str) -> dict[str, str]:
        """What to add to git's environment, after any settings that the user has put there."""
        config = {"http.lowSpeedLimit": "1", "http.lowSpeedTime": str(_STALLED_SECONDS), **config}
        parts = urlsplit(self.given) if self.given.startswith(("http://", "https://")) else None
        if parts and parts.username:
            pair = f"{unquote(parts.username)}:{unquote(parts.password or '')}"
            header = f"Authorization: Basic {base64.b64encode(pair.encode()).decode()}"
            scope = re.sub(r"[^/]*=.*", "", self.url)  # a key cannot hold "="
            config[f"http.{scope}.extraHeader"] = header
        variables = {
            "GIT_TERMINAL_PROMPT": "0",
            "GIT_ASKPASS": "",
            "SSH_ASKPASS_REQUIRE": "never",
            "GCM_INTERACTIVE": "never",
        }
        return variables | config_variables(config, os.environ)


def config_variables(config: Mapping[str, str], shell: Mapping[str, str]) -> dict[str, str]:
    """These settings after the shell's own, as `git -c` passes them to its children.

    GIT_CONFIG_COUNT would do the same, but git ignores it before 2.31. No key may hold "=".
    """
    pairs = (f"{key}={value}".replace("'", r"'\''") for key, value in config.items())
    words = [shell.get("GIT_CONFIG_PARAMETERS", ""), *(f"'{pair}'" for pair in pairs)]
    return {"GIT_CONFIG_PARAMETERS": " ".join(words).strip()}


def require_version() -> None:
    """Raise GitError if git is missing, or too old to keep a partial clone."""
    found = re.search(r"(\d+)\.(\d+)", _output(["version"], {}, None).decode(errors="replace"))
    if found and (int(found[1]), int(found[2])) < _OLDEST:
        needed = ".".join(map(str, _OLDEST))
        raise GitError(f"git {needed} or later is needed, and this is {found[0]}")


@dataclass(frozen=True)
class GitDir:
    """One repository, named by its `.git` folder."""

    path: Path
    settings: Mapping[str, str] = field(default_factory=dict)  # more variables for each command

    def having(self, **settings: str) -> "GitDir":
        return GitDir(self.path, {**self.settings, **settings})

    def run(
        self,
        *args: str,
        stdin: str = "",
        timeout: float | None = None,
        variables: Mapping[str, str] = _READ_ONLY,
    ) -> bytes:
        own = {**variables, **self.settings, "GIT_DIR": str(self.path)}
        return _output(args, own, None, stdin, timeout)

    def text(self, *args: str, stdin: str = "") -> str:
        return self.run(*args, stdin=stdin).decode(errors="replace").strip()

    def maybe(self, *args: str) -> str | None:
        """The output, or None on failure: for questions that git answers with its exit code."""
        try:
            return self.text(*args)
        except GitError:
            return None


def ask(folder: Path, *args: str) -> str | None:
    """What git prints in a checkout's folder. None if it fails, is missing or has no checkout."""
    if not any((each / ".git").exists() for each in (folder, *folder.parents)):
        return None
    try:
        return os.fsdecode(_output(args, _READ_ONLY, folder)).rstrip("\n")
    except GitError:
        return None


@contextlib.contextmanager
def started(
    args: Sequence[str],
    variables: Mapping[str, str],
    folder: Path | None = None,
    *,
    under: Sequence[str] = (),
    holding: Sequence[int] = (),
) -> Iterator[subprocess.Popen[bytes]]:
    """A running git with three pipes, ended on leaving. Raises GitError if it cannot start.

    `variables` add to this process's. `under` is a command that runs git, and `holding` are locks
    for it to inherit.
    """
    program = os.environ.get("GIT_PYTHON_GIT_EXECUTABLE", "git")
    if not shutil.which(program):
        raise GitError("git is not installed")
    # GitPython can add variables, but not remove them.
    unset = [f"-u{name}" for name in OUTER_CHECKOUT if name in os.environ and name not in variables]
    # GitPython would silently replace a working folder that is gone with the current one.
    place = ["-C", str(folder)] if folder else []
    try:
        from git import Git, GitCommandNotFound  # slow, so only when git is needed
    except ImportError as error:  # the import runs `git version`
        raise GitError("git is installed, but `git version` fails") from error
    try:
        handle = Git().execute(
            [*under, *(["env", *unset] if unset else []), program, *place, *args],
            istream=subprocess.PIPE,
            as_process=True,
            env=variables,
            pass_fds=holding,
            start_new_session=True,  # so that ssh finds no terminal, and helpers end with git
        )
    except (GitCommandNotFound, OSError) as error:
        raise GitError(redact(f"git cannot be started: {error}")) from None
    process: subprocess.Popen[bytes] | None = handle.proc
    assert process is not None
    try:
        yield process
    finally:
        if process.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)
            process.wait()


def _output(
    args: Sequence[str],
    variables: Mapping[str, str],
    folder: Path | None,
    stdin: str = "",
    timeout: float | None = None,
) -> bytes:
    with started(args, variables, folder) as process:
        try:
            output, complaint = process.communicate(os.fsencode(stdin), timeout)
        except subprocess.TimeoutExpired:
            raise GitError(f"no answer in {timeout:g} s") from None
    if process.returncode:
        raise GitError(_reason(complaint) or f"git {args[0]} exited {process.returncode}")
    return output


def _reason(complaint: bytes) -> str:
    lines = complaint.decode(errors="replace").splitlines()
    fatal = [line for line in lines if line.startswith("fatal: ")]
    return redact("".join((fatal or lines)[:1]).removeprefix("fatal: "))
