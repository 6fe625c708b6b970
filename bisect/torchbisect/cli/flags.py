"""The flags that several commands share, in groups that a command takes as one argument."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, is_dataclass
from typing import Annotated, Any, Literal

from typer import Option

from torchbisect.model.options import Find, Level
from torchbisect_workers.types import Installer

Device = Literal["auto", "cpu", "cuda", "rocm", "xpu", "hpu"]
Texts = list[str] | None


def flag(metavar: str | None, help: str, *names: str, **more: Any) -> Any:
    return Option(*names, metavar=metavar, help=help, show_default=False, **more)


Json = Annotated[bool, flag(None, "Print one JSON document on stdout.", "--json")]
ConfigPath = Annotated[
    str | None,
    flag("PATH", "The config. Default: ./matrix.yaml, else the bundled one.", "--config"),
]
Budget = Annotated[str | None, flag("DURATION", "Stop after this long, such as 45m or 2h.")]
Jobs = Annotated[int | None, flag("N", "Probes at once. Default: a core for each rank.", min=1)]


@dataclass(frozen=True)
class Invocation:
    """How the program was called."""

    argv: tuple[str, ...]
    command: tuple[str, ...] = ()  # the words after `--`
    resumes: str | None = None  # the ID of the run that it goes on with
    instead: Callable[[Any], int] | None = None  # is given its plans, and nothing is run


Dispatch = Callable[[list[str], Invocation], int]


@dataclass(frozen=True)
class BuildFlags:
    python: Annotated[str | None, flag("X.Y", "The environments' Python. Default: this one.")] = (
        None
    )
    device: Annotated[Device | None, flag(None, "What the ranks run on. Default: auto.")] = None
    variant: Annotated[str | None, flag("NAME", "The wheels' variant: cpu, cu130...")] = None
    index: Annotated[str | None, flag("URL", "Where releases come from; or pypi, or auto.")] = None
    nightly_index: Annotated[
        str | None, flag("URL", "Where nightlies come from; or none, or auto.")
    ] = None


@dataclass(frozen=True)
class LockFlags:
    requirements: Annotated[Texts, flag("REQUIREMENT", "Also install this.", "--with")] = None
    as_of: Annotated[str | None, flag("DATE", "Resolve requirements as of this day.")] = None
    installer: Annotated[Installer, flag(None, "Default: uv.")] = "uv"
    relock: Annotated[bool, flag(None, "Resolve requirements afresh.", "--relock")] = False


@dataclass(frozen=True)
class CellFlags:
    config: ConfigPath = None
    sets: Annotated[Texts, flag("AXIS=VALUE[,VALUE]", "Replace an axis's values.", "--set")] = None
    cases: Annotated[Texts, flag("NAME", "Only this case.", "--case")] = None
    ranks: Annotated[int | None, flag("N", "Launch this many ranks.")] = None
    sample: Annotated[
        Literal["pairwise", "all"] | None, flag(None, "Cover every pair of values, or every cell.")
    ] = None
    tests: Annotated[Texts, flag("ID", "Only this test of a suite, or this file.", "--test")] = None
    blocks: Annotated[str | None, flag("N[,N]", "The Python to take from an issue.", "--block")] = (
        None
    )
    on_cpu: Annotated[bool, flag(None, "Run a copy without CUDA and NCCL.", "--on-cpu")] = False


@dataclass(frozen=True)
class ProbeFlags:
    timeout: Annotated[str | None, flag("SECONDS", "A probe that takes longer has hung.")] = None
    budget: Budget = None
    jobs: Jobs = None
    reuse: Annotated[
        bool, flag(None, "Count earlier outcomes with the same declared inputs.", "--reuse")
    ] = False
    rerun: Annotated[bool, flag(None, "Let no earlier outcome steer or count.", "--rerun")] = False
    launcher: Annotated[
        Literal["auto", "torchrun"], flag(None, "auto forks from a warm process where it is safe.")
    ] = "auto"
    ray_address: Annotated[str | None, flag("HOST:PORT", "Run on this Ray cluster.")] = None


@dataclass(frozen=True)
class DepthFlags:
    depth: Annotated[Level | None, flag(None, "Default: as deep as it can go by itself.")] = None
    confidence: Annotated[float, flag("P", "How sure an answer must be. Default: 0.99.")] = 0.99
    max_probes: Annotated[int, flag("N", "For each cell. Default: 200.", min=2)] = 200
    torch_repo: Annotated[
        str | None, flag("PATH_OR_URL", "PyTorch's git repository; or none, or auto.")
    ] = None
    from_source: Annotated[
        Literal["never", "ask", "always"], flag(None, "Whether to build commits. Default: ask.")
    ] = "ask"
    source_command: Annotated[str | None, flag("CMD", "Builds a wheel in a checkout.")] = None
    source_timeout: Annotated[str, flag("DURATION", "For each build. Default: 4h.")] = "4h"


@dataclass(frozen=True)
class QuestionFlags:
    good: Annotated[str | None, flag("BUILD", "Where it worked. Default: step back.")] = None
    bad: Annotated[str | None, flag("BUILD", "Where it fails. Default: latest.")] = None
    find: Annotated[Find | None, flag(None, "Default: regression.")] = None
    expect: Annotated[str | None, flag("REGEX", "Only the failure that matches.")] = None
    like: Annotated[str | None, flag("LOG", "Only the failure in this log.")] = None
    metric: Annotated[str | None, flag("NAME", "Bisect this number, not a failure.")] = None
    package: Annotated[str | None, flag("NAME", "Search this package, not torch.")] = None
    package_repo: Annotated[str | None, flag("PATH_OR_URL", "Search its commits.")] = None
    torch: Annotated[str | None, flag("BUILD", "The torch that --package runs on.")] = None


def grouped(command: Callable[..., int]) -> Callable[..., int]:
    """Show Typer each group's fields as flags, and hand the command the groups."""
    groups: dict[str, Any] = {}
    shown: list[inspect.Parameter] = []
    for name, parameter in inspect.signature(command).parameters.items():
        if is_dataclass(parameter.annotation):
            groups[name] = parameter.annotation
            shown += inspect.signature(groups[name]).parameters.values()
        else:
            shown.append(parameter)

    @functools.wraps(command)
    def call(**values: Any) -> int:
        made = {
            name: group(**{field: values.pop(field) for field in group.__dataclass_fields__})
            for name, group in groups.items()
        }
        return command(**values, **made)

    keywords = [parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY) for parameter in shown]
    call.__dict__["__signature__"] = inspect.Signature(keywords)
    call.__annotations__ = {parameter.name: parameter.annotation for parameter in shown}
    return call
