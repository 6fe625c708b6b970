"""The commands and their arguments."""

from dataclasses import replace
from typing import Annotated, Literal

import typer
from typer import Argument

from torchbisect.cli.flags import (
    Budget,
    BuildFlags,
    CellFlags,
    ConfigPath,
    DepthFlags,
    Invocation,
    Jobs,
    Json,
    LockFlags,
    ProbeFlags,
    QuestionFlags,
    Texts,
    flag,
    grouped,
)
from torchbisect.model.errors import UsageError
from torchbisect_workers import __version__

_PLAIN = {"help_option_names": ["-h", "--help"], "max_content_width": 100}
app = typer.Typer(add_completion=False, rich_markup_mode=None, context_settings=_PLAIN)
env = typer.Typer(rich_markup_mode=None, help="Look at and prune the cached environments.")

Repros = Annotated[Texts, Argument(metavar="[REPRO]...", help="Names, or scripts' paths.")]
RunId = Annotated[str | None, Argument(metavar="[ID]", help="Default: the latest run.")]
ProbeOrRun = Annotated[str | None, Argument(metavar="[ID]", help="A run's, or one probe's.")]
Which = Annotated[int | None, flag("N", "Default: the first that is located.", "--finding", min=1)]
Against = Annotated[str | None, flag("ID", "Compare with this run.")]


def dispatch(argv: list[str], resumed: Invocation | None = None) -> int:
    """Run the command that `argv` names, and return its exit code.

    Everything after `--` is the repro's command or its arguments, and never a flag of ours.
    """
    own, command = argv, None
    if "--" in argv and argv[0] in ("start", "run", "list", "shell"):
        own, command = argv[: argv.index("--")], tuple(argv[argv.index("--") + 1 :])
        if not command:
            raise UsageError("`--` must be followed by a command, or by the script's arguments.")
    call = replace(resumed or Invocation(tuple(argv)), command=command or ())
    try:
        parser = typer.main.get_command(app)
        code = parser.main(own or ["--help"], "bisect", standalone_mode=False, obj=call)
    except typer.Abort:
        raise KeyboardInterrupt from None
    except Exception as error:
        if not hasattr(error, "format_message"):  # Click's errors, wherever Typer keeps Click
            raise
        where = getattr(getattr(error, "ctx", None), "command_path", "bisect")
        raise UsageError(f"{error.format_message()} See `{where} --help`.") from None
    return int(code or 0)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"torchbisect {__version__}")
        raise typer.Exit


@app.callback()
def _top(
    version: Annotated[
        bool, flag(None, "Print the version.", "--version", callback=_show_version, is_eager=True)
    ] = False,
) -> None:
    """Find the PyTorch change that broke a job, and the configurations that it broke."""


@app.command()
@grouped
def start(
    context: typer.Context,
    question: QuestionFlags,
    cells: CellFlags,
    depth: DepthFlags,
    probes: ProbeFlags,
    locks: LockFlags,
    builds: BuildFlags,
    repro: Annotated[
        str | None,
        Argument(metavar="REPRO", help="A name, a script, notebook or issue, or -- COMMAND..."),
    ] = None,
    json: Json = False,
) -> int:
    """Find the change that makes a repro fail."""
    from torchbisect.cli import searching

    flags = searching.Flags(cells, depth, probes, locks, builds, json)
    return searching.start(context.obj, repro, question, flags)


@app.command()
@grouped
def run(
    context: typer.Context,
    *,
    repros: Repros = None,
    torch: Annotated[Texts, flag("BUILD,...", "Builds or ranges. Default: the config's.")] = None,
    bisect: Annotated[bool, flag(None, "Bisect each new failure.", "--bisect")] = False,
    patch: Annotated[str | None, flag("FILE|COMMIT", "Run each build with this too.")] = None,
    fail_on: Annotated[
        Literal["any", "new"], flag(None, "Which failures give exit code 1. Default: any.")
    ] = "any",
    cells: CellFlags,
    probes: ProbeFlags,
    locks: LockFlags,
    builds: BuildFlags,
    depth: DepthFlags,
    json: Json = False,
) -> int:
    """Run every cell on some builds."""
    from torchbisect.cli import searching

    flags = searching.Flags(cells, depth, probes, locks, builds, json)
    return searching.run(context.obj, repros or [], torch or [], bisect, patch, fail_on, flags)


@app.command()
def resume(id: RunId = None, budget: Budget = None, jobs: Jobs = None, json: Json = False) -> int:
    """Go on with a run that was interrupted or ran out of time."""
    from torchbisect.cli import resuming

    return resuming.resume(id, {"--budget": budget, "--jobs": jobs}, json, dispatch)


@app.command()
def status(id: RunId = None, json: Json = False) -> int:
    """Say how far a run has come."""
    from torchbisect.cli import show

    return show.status(id, json)


@app.command()
def logs(
    id: ProbeOrRun = None,
    every: Annotated[bool, flag(None, "Print the passing probes' logs too.", "--all")] = False,
    diff: Annotated[bool, flag(None, "The good side's against the bad side's.", "--diff")] = False,
    finding: Which = None,
    prune: Annotated[str | None, flag("AGE", "Remove logs older than this, such as 30d.")] = None,
    json: Json = False,
) -> int:
    """Print the logs of a run's failed probes, or of one probe."""
    from torchbisect.cli import logs

    if prune is not None:
        if id or every or diff or finding:
            raise UsageError("--prune takes only an age. It covers every run.")
        return logs.prune(prune, json)
    return logs.diff(id, finding, json) if diff or finding else logs.show(id, every, json)


@app.command()
def shell(
    context: typer.Context,
    id: ProbeOrRun = None,
    side: Annotated[Literal["good", "bad"] | None, flag(None, "Default: bad.")] = None,
    finding: Which = None,
    rank: Annotated[int, flag("N", "The rank that breakpoint() stops. Default: 0.", min=0)] = 0,
    stops: Annotated[bool, flag(None, "Put a breakpoint at the guilty line.", "--break")] = False,
) -> int:
    """Open a shell in a probe's environment, or run -- COMMAND there."""
    from torchbisect.cli import shell

    return shell.shell(
        id, shell.ShellOptions(side, finding, rank, stops, context.obj.command), dispatch
    )


@app.command()
def show(
    id: RunId = None,
    format: Annotated[
        Literal["table", "markdown", "json", "junit", "html", "issue", "diff"],
        flag(None, "Default: table."),
    ] = "table",
    against: Against = None,
    finding: Which = None,
    json: Json = False,
) -> int:
    """Print a stored run's result."""
    from torchbisect.cli import show

    if format == "issue" or format == "diff":
        if against or json:
            raise UsageError(f"--format {format} goes with neither --against nor --json.")
        return show.issue(id, finding, dispatch) if format == "issue" else show.diff(id, finding)
    if finding:
        raise UsageError("--finding goes with --format issue or diff.")
    return show.show(id, "json" if json else format, against)


@app.command()
def comment(
    pr: Annotated[int, flag("N", "The pull request's number.")],
    id: RunId = None,
    github_repo: Annotated[str | None, flag("OWNER/NAME", "Default: this checkout's.")] = None,
    against: Against = None,
    dry_run: Annotated[bool, flag(None, "Print the comment; post nothing.", "--dry-run")] = False,
    json: Json = False,
) -> int:
    """Keep a run's result in one comment on a pull request."""
    from torchbisect.cli import show

    return show.comment(id, pr, github_repo, against, dry_run, json)


@app.command()
def triage(
    log: Annotated[str, Argument(metavar="LOG", help="A file, or - for standard input.")],
    config: ConfigPath = None,
    json: Json = False,
) -> int:
    """Read a pasted log, and say what failed and what to run next."""
    from torchbisect.cli.triage import triage

    return triage(log, config, json)


@app.command("list")
@grouped
def list_cells(
    context: typer.Context, cells: CellFlags, repros: Repros = None, json: Json = False
) -> int:
    """Show the repros and their cells, without running them."""
    from torchbisect.cli import listing

    return listing.cells(repros or [], context.obj.command, cells, json)


@app.command()
@grouped
def versions(
    builds: BuildFlags,
    specs: Annotated[Texts, Argument(metavar="[BUILD]...", help="Builds or ranges.")] = None,
    nightly: Annotated[bool, flag(None, "List nightlies, not releases.", "--nightly")] = False,
    ray_address: Annotated[str | None, flag("HOST:PORT", "For this cluster's GPUs.")] = None,
    json: Json = False,
) -> int:
    """List the builds of torch that the index has, and the variants that fit."""
    from torchbisect.cli.versions import versions

    return versions(specs or [], nightly, builds, ray_address, json)


app.add_typer(env, name="env")


@env.command("list")
def env_list(json: Json = False) -> int:
    """List this machine's environments, the most recently used first."""
    from torchbisect.cli import environments

    return environments.list_all(json)


@env.command("path")
@grouped
def env_path(
    build: Annotated[str, Argument(metavar="BUILD")],
    locks: LockFlags,
    builds: BuildFlags,
    repro: Annotated[str | None, flag("REPRO", "With this repro's requirements.")] = None,
    config: ConfigPath = None,
    json: Json = False,
) -> int:
    """Print a build's venv, making it first if need be."""
    from torchbisect.cli import environments

    return environments.path(build, repro, config, locks, builds, json)


@env.command("prune")
def env_prune(
    everything: Annotated[bool, flag(None, "All that is not in use.", "--all")] = False,
    json: Json = False,
) -> int:
    """Evict the least recently used environments until the cache fits its budget."""
    from torchbisect.cli import environments

    return environments.prune(everything, json)


@app.command()
def init(
    github: Annotated[bool, flag(None, "Add scheduled and PR workflows.", "--github")] = False,
    json: Json = False,
) -> int:
    """Write a first matrix.yaml and repro here."""
    from torchbisect.cli.init import init

    return init(github, json)


@app.command()
@grouped
def doctor(
    builds: BuildFlags,
    ray_address: Annotated[str | None, flag("HOST:PORT", "Check this cluster's nodes.")] = None,
    json: Json = False,
) -> int:
    """Check the indexes, disk, compiler, git, Ray and each node."""
    from torchbisect.cli import doctor

    return doctor.examine(builds, ray_address, json)
