"""One resolution, by uv or by pip-compile."""

import datetime
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from torchbisect.model.errors import UntestableError
from torchbisect.probes.requirements.needs import LOGIN
from torchbisect.probes.requirements.wanted import Request, without
from torchbisect_workers.envs import lockfile
from torchbisect_workers.envs.commands import Completed
from torchbisect_workers.envs.installers import NETWORK, Workbench, workbench
from torchbisect_workers.envs.pythons import find_python, uv
from torchbisect_workers.types import Installer

_NO_SOLUTION = (
    r"No solution found|ResolutionImpossible|DistributionNotFound|No matching distribution"
    r"|does not provide upload-time|requires a different Python|conflicting URLs"
    r"|Failed to build|subprocess-exited-with-error|Distribution not found at"
)


class UnsolvableError(Exception):
    """The indexes answered, and nothing in them fits."""


@dataclass(frozen=True)
class Resolver:
    cache: Path
    installer: Installer
    python: str
    variables: Mapping[str, str]
    indexes: Sequence[str]

    def resolve(self, request: Request) -> dict[str, str]:
        """Each package's line of the lock."""
        lines = [*without(request.requirements, request.overrides), *request.forced()]
        if not lines:
            return {}
        with workbench(self.cache, self.variables, self.indexes) as bench:
            self._write(bench, "requirements.in", lines)
            preferred = lockfile.pins(request.preferred)
            output = bench.write(
                "requirements.txt",
                "".join(
                    f"{line}\n"
                    for name, line in preferred.items()
                    if " @ " not in line and name not in request.overrides
                ),
            )
            done = (self._uv if self.installer == "uv" else self._pip_tools)(bench, request)
            found = lockfile.pins_in(LOGIN.sub("", output.read_text(encoding="utf-8")))
        if not done.ok:
            unsolvable = done.says(_NO_SOLUTION) and not done.says(NETWORK)
            raise (UnsolvableError if unsolvable else UntestableError)(_gist(done))
        # Wheels keep the URL and hash that they were asked for by.
        given = lockfile.pins_in(LOGIN.sub("", "\n".join(lines)))
        wheels = {name: line for name, line in given.items() if re.search(r"\.whl(#|$)", line)}
        return {name: wheels.get(name, line) for name, line in found.items()}

    def _write(self, bench: Workbench, name: str, lines: Sequence[str]) -> Path:
        text = LOGIN.sub("", "".join(f"{line}\n" for line in lines))
        return bench.write(name, lockfile.for_this_machine(text, self.cache))

    def _uv(self, bench: Workbench, request: Request) -> Completed:
        left_out = [name for name, line in request.overrides.items() if not line]
        lines = [*request.forced(), *(f"{name} ; python_version<'0'" for name in left_out)]
        words: list[str | Path] = [uv(), "pip", "compile", "requirements.in", "--quiet"]
        words += ["--output-file=requirements.txt", "--no-header", "--no-annotate", "--no-sources"]
        if self.python.endswith("t"):  # only a real free-threaded Python gives its wheel tags
            words += ["--python", find_python(self.python, bench.variables)]
        else:
            words += ["--python", sys.executable, f"--python-version={self.python}"]
        words += ["--overrides", self._write(bench, "overrides.txt", lines).name]
        if request.as_of:
            words.append(f"--exclude-newer={_end_of(request.as_of)}")
        return bench.fetch(words, afresh=["--refresh"])

    def _pip_tools(self, bench: Workbench, request: Request) -> Completed:
        python = find_python(self.python, bench.variables)
        script = bench.write("compile.py", Path(__file__).with_name("pip_compile.py").read_text())
        words: list[str | Path] = [python, script, ",".join(request.overrides)]
        words += ["requirements.in", "--output-file=requirements.txt", "--no-config", "--quiet"]
        words += ["--allow-unsafe", "--strip-extras", "--no-header", "--no-annotate"]
        words += ["--no-emit-options", *bench.pip_indexes()]
        if request.as_of:
            words.append(f"--uploaded-prior-to={_end_of(request.as_of)}")
        return bench.fetch(words, ["--pip-args=--no-cache-dir"], **bench.pip_tools(python))


def _end_of(day: str) -> str:
    return f"{datetime.date.fromisoformat(day) + datetime.timedelta(days=1)}T00:00:00Z"


def _gist(done: Completed) -> str:
    """The end of a resolver's output, without the frames of pip-compile's traceback.

    Only a traceback's last line says anything.
    """
    output = re.sub(r"(?m)^Traceback .*\n(?: .*\n)*", "", done.output)
    return Completed(done.code, output).tail()
