"""The commands and their arguments."""

from dataclasses import replace
from typing import Annotated, Literal

import typer
from typer import Argument

from torchbisect.model.errors import UsageError
from torchbisect.request import (
    Budget,
    BuildFlags,
    CellFlags,
    ConfigPath,
    DivergeRequest,
    Jobs,
    Json,
    LockFlags,
    ReduceRequest,
    Repros,
    Request,
    RunId,
    RunRequest,
    StartRequest,
    Texts,
    Which,
    WithCommand,
    flag,
    grouped,
    usage_errors,
)
from torchbisect_workers import __version__

_PLAIN = {"help_option_names": ["-h", "--help"], "max_content_width": 100}
app = typer.Typer(add_completion=False, rich_markup_mode=None, context_settings=_PLAIN)
env = typer.Typer(rich_markup_mode=None, help="Look at and prune the cached environments.")

ProbeOrRun = Annotated[str | None, Argument(metavar="ID", help="A run's, or one probe's.")]
Against = Annotated[str | None, flag("ID", "Compare with this run.")]


def dispatch(argv: list[str]) -> int:
    """Run the command that `argv` names, and return its exit code."""
    parser = typer.main.get_command(app)
    try:
        with usage_errors():
            # A run stores its words as they were typed, so each command has them as `obj`.
            code = parser.main(argv or ["--help"], "bisect", standalone_mode=False, obj=tuple(argv))
    except typer.Abort:
        raise KeyboardInterrupt from None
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


@app.command(cls=WithCommand)
@grouped
def start(context: typer.Context, request: StartRequest) -> int:
    """Find the change that makes a repro fail."""
    from torchbisect.cli.start import start

    return start(replace(request, command=tuple(context.args)), context.obj)


@app.command(cls=WithCommand)
@grouped
def run(context: typer.Context, request: RunRequest) -> int:
    """Run every cell on some builds."""
    from torchbisect.cli.run import run

    return run(replace(request, command=tuple(context.args)), context.obj)


@app.command(cls=WithCommand)
@grouped
def diverge(context: typer.Context, request: DivergeRequest) -> int:
    """Find where in the model two runs first differ."""
    from torchbisect.cli.diverge import diverge

    return diverge(replace(request, command=tuple(context.args)), context.obj)


@app.command()
@grouped
def reduce(context: typer.Context, request: ReduceRequest) -> int:
    """Cut a finding down to one small script that shows it."""
    from torchbisect.cli.reduce import reduce

    return reduce(request, context.obj)


@app.command()
def resume(
    id: RunId = None,
    budget: Budget = None,
    jobs: Jobs = None,
    ray_address: Annotated[str | None, flag("HOST:PORT", "Go on with this cluster.")] = None,
    json: Json = False,
) -> int:
    """Go on with a run that was interrupted or ran out of time."""
    from torchbisect.cli.resume import resume

    return resume(id, budget, jobs, ray_address, json)


@app.command()
def status(id: RunId = None, json: Json = False) -> int:
    """Say how far a run has come."""
    from torchbisect.cli.status import status

    return status(id, json)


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


@app.command(cls=WithCommand)
def shell(
    context: typer.Context,
    id: ProbeOrRun = None,
    side: Annotated[
        Literal["good", "bad"] | None, flag(None, "Whose environment. Default: bad.")
    ] = None,
    finding: Which = None,
    rank: Annotated[int, flag("N", "The rank that breakpoint() stops. Default: 0.", min=0)] = 0,
    stops: Annotated[bool, flag(None, "Put a breakpoint at the guilty line.", "--break")] = False,
) -> int:
    """Open a shell in a probe's environment, or run -- COMMAND there."""
    from torchbisect.cli import shell

    return shell.shell(id, shell.ShellOptions(side, finding, rank, stops, context.args))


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
        return show.issue(id, finding) if format == "issue" else show.diff(id, finding)
    if finding:
        raise UsageError("--finding goes with --format issue or diff.")
    return show.show(id, "json" if json else format, against)


@app.command(cls=WithCommand)
def history(
    context: typer.Context,
    repros: Repros = None,
    config: ConfigPath = None,
    since: Annotated[
        str | None, flag("AGE|DATE", "Only runs since then, such as 30d. Default: all.")
    ] = None,
    format: Annotated[
        Literal["table", "markdown", "json", "html"], flag(None, "Default: table.")
    ] = "table",
    json: Json = False,
) -> int:
    """Show cells by runs: since when each is red and why, and which flake."""
    from torchbisect.cli.history import history

    request = RunRequest(repros=repros, command=tuple(context.args), config=config)
    return history(request, since, "json" if json else format)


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


@app.command("list", cls=WithCommand)
@grouped
def list_cells(
    context: typer.Context, cells: CellFlags, repros: Repros = None, json: Json = False
) -> int:
    """Show the repros and their cells, without running them."""
    from torchbisect.cli import listing

    return listing.cells(
        RunRequest(repros=repros, command=tuple(context.args), json=json, **vars(cells))
    )


@app.command()
@grouped
def versions(
    builds: BuildFlags,
    specs: Annotated[Texts, Argument(metavar="BUILD", help="Builds or ranges.")] = None,
    nightly: Annotated[bool, flag(None, "List nightlies, not releases.", "--nightly")] = False,
    ray_address: Annotated[str | None, flag("HOST:PORT", "For this cluster's GPUs.")] = None,
    json: Json = False,
) -> int:
    """List the builds of torch that the index has, and the variants that fit."""
    from torchbisect.cli.versions import versions

    return versions(
        specs or [], nightly, Request(ray_address=ray_address, json=json, **vars(builds))
    )


app.add_typer(env, name="env")


@env.command("list")
def env_list(json: Json = False) -> int:
    """List this machine's environments, the most recently used first."""
    from torchbisect.cli.env import list_all

    return list_all(json)


@env.command("path")
@grouped
def env_path(
    build: Annotated[str, Argument(metavar="BUILD", help="The torch that it holds.")],
    locks: LockFlags,
    builds: BuildFlags,
    repro: Annotated[str | None, flag("REPRO", "With this repro's requirements.")] = None,
    config: ConfigPath = None,
    json: Json = False,
) -> int:
    """Print a build's venv, making it first if need be."""
    from torchbisect.cli.env import path

    return path(build, repro, RunRequest(config=config, json=json, **vars(locks), **vars(builds)))


@env.command("prune")
def env_prune(
    everything: Annotated[bool, flag(None, "All that is not in use.", "--all")] = False,
    json: Json = False,
) -> int:
    """Evict the least recently used environments until the cache fits its budget."""
    from torchbisect.cli.env import prune

    return prune(everything, json)


@app.command()
def init(
    github: Annotated[bool, flag(None, "Add scheduled and PR workflows.", "--github")] = False,
    slurm: Annotated[bool, flag(None, "Add a script for sbatch.", "--slurm")] = False,
    json: Json = False,
) -> int:
    """Write a first matrix.yaml and repro here."""
    from torchbisect.cli.init import init

    return init(github, slurm, json)


@app.command()
@grouped
def doctor(
    builds: BuildFlags,
    ray_address: Annotated[str | None, flag("HOST:PORT", "Check this cluster's nodes.")] = None,
    json: Json = False,
) -> int:
    """Check the indexes, disk, compiler, git, Ray and each node."""
    from torchbisect.cli import doctor

    return doctor.examine(Request(ray_address=ray_address, json=json, **vars(builds)))
