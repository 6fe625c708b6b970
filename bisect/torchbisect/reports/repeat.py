"""Commands for a reader to paste."""

import shlex
from collections.abc import Iterator, Sequence
from pathlib import PurePath

from torchbisect.records import Result, Run

# Flags that shape a probe. The others choose cells and builds, or say how to report.
_KEPT = (
    "--config",
    "--ranks",
    "--timeout",
    "--with",
    "--as-of",
    "--python",
    "--device",
    "--variant",
    "--index",
    "--nightly-index",
    "--installer",
    "--launcher",
)


def typed(run: Run) -> str:
    return shlex.join(["bisect", *run.argv])


def one_cell(run: Run, result: Result) -> str:
    """The run's command, narrowed to one cell on one build."""
    split = run.argv.index("--") if "--" in run.argv else len(run.argv)
    flags, command = run.argv[:split], run.argv[split:]
    scripts = [word for word in flags if word.endswith(".py") and _names(word, result.repro)]
    words = ["bisect", "run", *(() if command else scripts[:1] or [result.repro])]
    for axis, value in result.cell.items():
        words += ["--case", value] if axis == "case" else ["--set", f"{axis}={value}"]
    build = result.outcome.build
    wheels = [
        spec
        for word in flags
        for spec in word.removeprefix("--torch=").split(",")
        if build.kind == "wheel" and build.wheel and PurePath(spec).name == build.wheel.filename
    ]
    words += ["--torch", build.interpreter or (wheels[0] if wheels else build.label)]
    return shlex.join([*words, *_kept(flags), *command])


def _names(path: str, repro: str) -> bool:
    return repro in (path, PurePath(path).name, PurePath(path).stem)


def _kept(flags: Sequence[str]) -> Iterator[str]:
    for position, word in enumerate(flags):
        if word in _KEPT:
            yield from flags[position : position + 2]
        elif word.partition("=")[0] in _KEPT:
            yield word
