"""A command line that makes a run, as a record that turns back into its words.

A flag is one field here. Its parser, its help, the command reference and the commands that reports
suggest all come from that field.
"""

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields, is_dataclass, replace
from enum import Enum, auto
from typing import Annotated, Any, ClassVar, Literal, TypeVar

import typer
from typer import Argument, Option
from typer.core import TyperCommand

from torchbisect.model.errors import UsageError
from torchbisect.model.options import Find, Level
from torchbisect.model.records import Command
from torchbisect.model.sides import Side, parse_sides, project_sides
from torchbisect_workers.types import Installer


class Scope(Enum):
    """What a flag bears on. A suggested command keeps the flags of the scopes that it repeats.

    A flag with no scope only says how fast to work or how to report.
    """

    PROBE = auto()  # what one cell does on one build
    CELLS = auto()  # which cells and tests run
    SEARCH = auto()  # what a search finds


PROBE, CELLS, SEARCH = Scope.PROBE, Scope.CELLS, Scope.SEARCH


def flag(metavar: str | None, help: str, *names: str, **more: Any) -> Any:
    return Option(*names, metavar=metavar, help=help, show_default=False, **more)


Device = Literal["auto", "cpu", "cuda", "rocm", "xpu", "hpu"]
Texts = list[str] | None
Repros = Annotated[Texts, Argument(metavar="REPRO", help="Names, or scripts' paths.")]
OneRepro = Annotated[
    str | None,
    Argument(metavar="REPRO", help="A name, a script, notebook or issue, or -- COMMAND..."),
]
RunId = Annotated[str | None, Argument(metavar="ID", help="Default: the latest run.")]
Which = Annotated[
    int | None, flag("N", "Which finding. Default: the first that is located.", "--finding", min=1)
]
Json = Annotated[bool, flag(None, "Print one JSON document on stdout.", "--json")]
ConfigPath = Annotated[
    str | None,
    flag("PATH", "The config. Default: ./matrix.yaml, else the bundled one.", "--config"),
    PROBE,
]
Budget = Annotated[str | None, flag("DURATION", "Stop after this long, such as 45m or 2h.")]
Jobs = Annotated[int | None, flag("N", "Probes at once. Default: a core for each rank.", min=1)]


@dataclass(frozen=True, kw_only=True)
class CellFlags:
    config: ConfigPath = None
    cases: Annotated[Texts, flag("NAME", "Only this case.", "--case"), CELLS] = None
    sets: Annotated[
        Texts, flag("AXIS=VALUE[,VALUE]", "Replace an axis's values.", "--set"), CELLS
    ] = None
    ranks: Annotated[int | None, flag("N", "Launch this many ranks."), PROBE] = None
    sample: Annotated[
        Literal["pairwise", "all"] | None,
        flag(None, "Cover every pair of values, or every cell."),
        CELLS,
    ] = None
    tests: Annotated[
        Texts, flag("ID", "Only this test of a suite, or this file.", "--test"), CELLS
    ] = None
    blocks: Annotated[
        str | None, flag("N[,N]", "The Python to take from an issue.", "--block"), PROBE
    ] = None
    on_cpu: Annotated[bool, flag(None, "Run a copy without CUDA and NCCL.", "--on-cpu"), PROBE] = (
        False
    )


@dataclass(frozen=True, kw_only=True)
class ParityFlags:
    parity: Annotated[
        str | None,
        flag("NAME[,NAME]", "Hold each cell to the baseline in these values, or in its tensors."),
        PROBE,
    ] = None


@dataclass(frozen=True, kw_only=True)
class DepthFlags:
    depth: Annotated[
        Level | None, flag(None, "Where to stop. Default: as deep as it can go by itself."), SEARCH
    ] = None
    confidence: Annotated[float, flag("P", "How sure an answer must be. Default: 0.99.")] = 0.99
    max_probes: Annotated[int, flag("N", "The most probes for each cell. Default: 200.", min=2)] = (
        200
    )
    torch_repo: Annotated[
        str | None, flag("PATH_OR_URL", "PyTorch's git repository; or none, or auto."), SEARCH
    ] = None
    from_source: Annotated[
        Literal["never", "ask", "always"],
        flag(None, "Whether to build commits. Default: ask."),
        SEARCH,
    ] = "ask"
    source_command: Annotated[str | None, flag("CMD", "Builds a wheel in a checkout."), SEARCH] = (
        None
    )
    source_timeout: Annotated[str, flag("DURATION", "The limit for each build. Default: 4h.")] = (
        "4h"
    )


@dataclass(frozen=True, kw_only=True)
class ProbeFlags:
    timeout: Annotated[
        str | None, flag("SECONDS", "A probe that takes longer has hung."), PROBE
    ] = None
    budget: Budget = None
    jobs: Jobs = None
    reuse: Annotated[
        bool, flag(None, "Count earlier outcomes with the same declared inputs.", "--reuse")
    ] = False
    rerun: Annotated[bool, flag(None, "Let no earlier outcome steer or count.", "--rerun")] = False
    launcher: Annotated[
        Literal["auto", "torchrun"],
        flag(None, "auto forks from a warm process where it is safe."),
        PROBE,
    ] = "auto"
    ray_address: Annotated[str | None, flag("HOST:PORT", "Run on this Ray cluster.")] = None


@dataclass(frozen=True, kw_only=True)
class LockFlags:
    requirements: Annotated[Texts, flag("REQUIREMENT", "Also install this.", "--with"), PROBE] = (
        None
    )
    as_of: Annotated[str | None, flag("DATE", "Resolve requirements as of this day."), PROBE] = None
    installer: Annotated[
        Installer, flag(None, "What resolves and installs. Default: uv."), PROBE
    ] = "uv"
    relock: Annotated[bool, flag(None, "Resolve requirements afresh.", "--relock")] = False


@dataclass(frozen=True, kw_only=True)
class BuildFlags:
    python: Annotated[
        str | None, flag("X.Y", "The environments' Python. Default: this one."), PROBE
    ] = None
    device: Annotated[Device | None, flag(None, "What the ranks run on. Default: auto."), PROBE] = (
        None
    )
    variant: Annotated[str | None, flag("NAME", "The wheels' variant: cpu, cu130..."), PROBE] = None
    index: Annotated[
        str | None, flag("URL", "Where releases come from; or pypi, or auto."), PROBE
    ] = None
    nightly_index: Annotated[
        str | None, flag("URL", "Where nightlies come from; or none, or auto."), PROBE
    ] = None


@dataclass(frozen=True, kw_only=True)
class OutputFlags:
    json: Json = False


AnyRequest = TypeVar("AnyRequest", bound="Request")


@dataclass(frozen=True, kw_only=True)
class Request(CellFlags, ParityFlags, DepthFlags, ProbeFlags, LockFlags, BuildFlags, OutputFlags):
    """What every command that makes a run takes. Each of them adds its own in a subclass."""

    name: ClassVar[Command]  # the subclass's command
    unused: ClassVar[tuple[str, ...]] = ()  # the flags of its bases that it does not take
    command: tuple[str, ...] = ()  # the words after `--`: a command, or the repro's arguments

    @property
    def operands(self) -> list[str]:
        """The repros, as they were typed."""
        return []

    @property
    def builds(self) -> list[str]:
        """The builds and ranges that it names."""
        return []

    @property
    def project_sides(self) -> tuple[Side, Side] | None:
        """The good and the bad side, if they are revisions or locks."""
        return None

    @staticmethod
    def from_argv(argv: Sequence[str]) -> "Request":
        """Raises UsageError, as typing it would. `argv` starts with the command's name."""
        parser = _parser(argv[0])
        with usage_errors(), parser.make_context(f"bisect {argv[0]}", list(argv[1:])) as context:
            request: Request = parser.invoke(context)
        return replace(request, command=tuple(context.args))

    def to_argv(self) -> list[str]:
        """The words that parse to this request, without the flags that have their defaults."""
        words = [self.name, *self.operands]
        for parameter in _parser(self.name).params:
            value = getattr(self, parameter.name)
            if parameter.param_type_name == "argument" or value == parameter.default:
                continue
            name = parameter.opts[0]
            if parameter.is_flag:
                words.append(name)
                continue
            for text in map(str, value if parameter.multiple else [value]):
                # As a word of its own, a value of `--` would end our flags.
                words += [f"{name}={text}"] if text.startswith("-") else [name, text]
        return [*words, "--", *self.command] if self.command else words

    def with_flags(self, words: Sequence[str]) -> "Request":
        """As if these flags had been typed last: they overrule, or add to one that repeats."""
        own, _ = split_at_dashes(self.to_argv())
        return replace(Request.from_argv([*own, *words]), command=self.command)

    def keeping(self, kind: type[AnyRequest], *scopes: Scope) -> AnyRequest:
        """A request of that kind, with this one's flags of those scopes and its `-- COMMAND`."""
        own, theirs = _scopes(self.name), _scopes(kind.name)
        kept = {name: getattr(self, name) for name in own if own[name] in scopes and name in theirs}
        return kind(command=self.command, **kept)


@dataclass(frozen=True, kw_only=True)
class StartRequest(Request):
    name = "start"

    repro: OneRepro = None
    good: Annotated[
        str | None,
        flag("SIDE", "Where it worked: a build, rev:REF or a lock. Default: step back."),
        SEARCH,
    ] = None
    bad: Annotated[
        str | None, flag("SIDE", "Where it fails. Default: latest, or the working tree."), SEARCH
    ] = None
    find: Annotated[Find | None, flag(None, "What to look for. Default: regression."), SEARCH] = (
        None
    )
    expect: Annotated[str | None, flag("REGEX", "Only the failure that matches."), SEARCH] = None
    like: Annotated[str | None, flag("LOG", "Only the failure in this log."), SEARCH] = None
    metric: Annotated[str | None, flag("NAME", "Bisect this number, not a failure."), SEARCH] = None
    package: Annotated[str | None, flag("NAME", "Search this package, not torch."), SEARCH] = None
    package_repo: Annotated[
        str | None, flag("PATH_OR_URL", "Search the commits of --package here."), SEARCH
    ] = None
    torch: Annotated[
        str | None,
        flag("BUILD", "Explain the failure on this build, or search other sides on it."),
        SEARCH,
    ] = None

    @property
    def operands(self) -> list[str]:
        return [] if self.repro is None else [self.repro]

    @property
    def builds(self) -> list[str]:
        sides = self.project_sides
        ends = [side.build for side in sides] if sides else [self.good, self.bad]
        return [end for end in (*ends, self.torch) if end]

    @property
    def project_sides(self) -> tuple[Side, Side] | None:
        return project_sides(self.good, self.bad, self.torch)


@dataclass(frozen=True, kw_only=True)
class RunRequest(Request):
    name = "run"

    repros: Repros = None
    torch: Annotated[Texts, flag("BUILD,...", "Builds or ranges. Default: the config's.")] = None
    bisect: Annotated[bool, flag(None, "Bisect each new failure.", "--bisect")] = False
    patch: Annotated[str | None, flag("FILE|COMMIT", "Run each build with this too.")] = None
    fail_on: Annotated[
        Literal["any", "new"], flag(None, "Which failures give exit code 1. Default: any.")
    ] = "any"

    @property
    def operands(self) -> list[str]:
        return self.repros or []

    @property
    def builds(self) -> list[str]:
        return [spec for specs in self.torch or () for spec in specs.split(",")]


@dataclass(frozen=True, kw_only=True)
class DivergeRequest(Request):
    name = "diverge"
    unused = ("tests", "parity", "depth", "confidence", "max_probes")

    repro: OneRepro = None
    good: Annotated[
        str | None, flag("SIDE", "A build, a cell such as tp=1, rev:REF, a lock, or one of each.")
    ] = None
    bad: Annotated[str | None, flag("SIDE", "The other. With neither, one run checks itself.")] = (
        None
    )
    torch: Annotated[str | None, flag("BUILD", "For a side with none. Default: the config's.")] = (
        None
    )
    steps: Annotated[int | None, flag("N", "Compare at most so many. Default: all.", min=1)] = None

    @property
    def operands(self) -> list[str]:
        return [] if self.repro is None else [self.repro]

    @property
    def builds(self) -> list[str]:
        sides = parse_sides(self.good, self.bad, self.torch)
        return [spec for spec in (*(side.build for side in sides), self.torch) if spec]

    @property
    def project_sides(self) -> tuple[Side, Side] | None:
        sides = parse_sides(self.good, self.bad, self.torch)
        return sides if any(side.is_of_project for side in sides) else None


@dataclass(frozen=True, kw_only=True)
class ReduceRequest(Request):
    """The rest comes from the command that made the finding."""

    name = "reduce"
    unused = tuple(
        each.name
        for each in fields(Request)
        if each.name not in ("budget", "jobs", "ray_address", "json")
    )

    id: RunId = None
    finding: Which = None
    output: Annotated[str | None, flag("FILE", "Where to write it. Default: reduced.py.")] = None
    force: Annotated[bool, flag(None, "Replace that file if it exists.", "--force")] = False

    @property
    def operands(self) -> list[str]:
        return [] if self.id is None else [self.id]


def split_at_dashes(argv: Sequence[str]) -> tuple[list[str], list[str]]:
    """Our words, and those from the first `--` on, which are never flags of ours."""
    end = argv.index("--") if "--" in argv else len(argv)
    return list(argv[:end]), list(argv[end:])


class WithCommand(TyperCommand):
    """Leaves the words after `--` in the context's `args`. Click would take them for operands."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        own, rest = split_at_dashes(args)
        if rest == ["--"]:
            raise UsageError("`--` must be followed by a command, or by the script's arguments.")
        super().parse_args(ctx, own)
        ctx.args = rest[1:]
        return rest[1:]


@contextmanager
def usage_errors() -> Iterator[None]:
    """Turn the parser's complaints into ours."""
    try:
        yield
    except Exception as error:
        if not hasattr(error, "format_message"):  # Click's errors, wherever Typer keeps Click
            raise
        where = getattr(getattr(error, "ctx", None), "command_path", "bisect")
        raise UsageError(f"{error.format_message()} See `{where} --help`.") from None


def flags_of(group: type) -> tuple[inspect.Parameter, ...]:
    """The fields that the parser fills: the class's own, and then those of its bases."""
    return tuple(
        inspect.Parameter(
            name, inspect.Parameter.KEYWORD_ONLY, default=getattr(group, name), annotation=hint
        )
        for base in group.__mro__
        for name, hint in inspect.get_annotations(base).items()
        if hasattr(hint, "__metadata__")  # it is Annotated
        and name not in getattr(group, "unused", ())
    )


def grouped(command: Callable[..., Any]) -> Callable[..., Any]:
    """Show Typer each group's fields as flags, and hand the command the groups."""
    groups: dict[str, Any] = {}
    shown: list[inspect.Parameter] = []
    for name, parameter in inspect.signature(command).parameters.items():
        if is_dataclass(parameter.annotation):
            groups[name] = parameter.annotation
            shown += flags_of(groups[name])
        else:
            shown.append(parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY))

    @functools.wraps(command)
    def call(**values: Any) -> Any:
        made = {
            name: group(**{field.name: values.pop(field.name) for field in flags_of(group)})
            for name, group in groups.items()
        }
        return command(**values, **made)

    call.__dict__["__signature__"] = inspect.Signature(shown)
    call.__annotations__ = {parameter.name: parameter.annotation for parameter in shown}
    return call


def _kind(name: str) -> type[Request]:
    for kind in Request.__subclasses__():
        if kind.name == name:
            return kind
    raise UsageError(f"`bisect {name}` is no command that makes a run.")


@functools.cache
def _scopes(name: str) -> dict[str, Scope]:
    """The scope of each flag of this command that has one, by its field."""
    return {
        field.name: mark
        for field in flags_of(_kind(name))
        for mark in field.annotation.__metadata__
        if isinstance(mark, Scope)
    }


@functools.cache
def _parser(name: str) -> Any:
    """A Click command with the flags of this one, which only returns the request."""

    def parsed(request: Request) -> Request:
        return request

    parsed.__annotations__["request"] = _kind(name)
    app = typer.Typer(add_completion=False)
    app.command(name, cls=WithCommand, add_help_option=False)(grouped(parsed))
    return typer.main.get_command(app)
