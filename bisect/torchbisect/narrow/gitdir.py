"""Runs git on one repository, through GitPython, with a time limit and no terminal."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from torchbisect.errors import InfraError
from torchbisect_workers.redact import redact

# Reading must neither write an index nor start a partial clone's one-by-one downloads.
_READ_ONLY = {"GIT_OPTIONAL_LOCKS": "0", "GIT_NO_LAZY_FETCH": "1", "GIT_ALLOW_PROTOCOL": "none"}


class GitError(InfraError):
    """git failed. The text is its own reason."""


@dataclass(frozen=True)
class GitDir:
    path: Path

    def run(
        self,
        *args: str,
        stdin: str = "",
        timeout: float | None = None,
        variables: Mapping[str, str] = _READ_ONLY,
    ) -> bytes:
        try:
            from git import Git
        except ImportError as error:
            raise GitError("git is not installed") from error
        handle = Git().execute(
            [Git.GIT_PYTHON_GIT_EXECUTABLE, *args],
            istream=subprocess.PIPE,
            as_process=True,
            env={**variables, "GIT_DIR": str(self.path)},
            start_new_session=True,  # so that ssh finds no terminal, and helpers end with git
        )
        process: subprocess.Popen[bytes] | None = handle.proc
        assert process is not None
        try:
            output, complaint = process.communicate(os.fsencode(stdin), timeout)
        except subprocess.TimeoutExpired:
            raise GitError(f"no answer in {timeout:g} s") from None
        finally:
            if process.poll() is None:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGTERM)
                process.wait()
        if process.returncode:
            raise GitError(_reason(complaint) or f"git {args[0]} exited {process.returncode}")
        return output

    def text(self, *args: str, stdin: str = "") -> str:
        return self.run(*args, stdin=stdin).decode(errors="replace").strip()

    def maybe(self, *args: str) -> str | None:
        """For questions that git answers with its exit code."""
        try:
            return self.text(*args)
        except GitError:
            return None


def _reason(complaint: bytes) -> str:
    lines = complaint.decode(errors="replace").splitlines()
    fatal = [line for line in lines if line.startswith("fatal: ")]
    return redact("".join((fatal or lines)[:1]).removeprefix("fatal: "))
