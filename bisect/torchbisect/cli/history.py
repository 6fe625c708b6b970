"""`bisect history`: reads the stored runs of a config, and prints what they say over time."""

import gc
import json
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import date, datetime, timezone
from functools import cache
from typing import Literal

from torchbisect import config
from torchbisect.cli import options
from torchbisect.config.selecting import select
from torchbisect.history.overview import Overview, overview
from torchbisect.model.errors import UsageError
from torchbisect.model.plans import Metric
from torchbisect.model.records import Run
from torchbisect.plumbing import durations
from torchbisect.reports.history import summary
from torchbisect.request import Request
from torchbisect.store import Store
from torchbisect.store.briefs import Brief
from torchbisect_workers.envs import lockfile
from torchbisect_workers.types import digest_of

Format = Literal["table", "markdown", "json", "html"]


def history(request: Request, since: str | None, format: Format) -> int:
    start = 0.0 if since is None else _start(since)
    loaded, selection = config.load(request.config), options.selection(request)
    entries = select(loaded, selection, {})
    store = Store(options.settings().home)
    scopes = {entry.name: entry.scope for entry in entries}
    declared = {
        entry.name: {
            n: Metric(n, None, m.compare, m.rtol) for n, m in entry.section.metrics.items()
        }
        for entry in entries
    }
    picked = {
        name: json.loads(store.recall("picked", digest_of(scope, name)) or "[]")
        for name, scope in scopes.items()
    }
    packages_of = cache(lambda lock: lockfile.versions(store.recall("lock", lock) or ""))
    runs = _runs(store, loaded.name, scopes, selection.command, start)
    gc.disable()  # millions of objects with no cycle among them, which it would walk repeatedly
    try:
        found = overview(loaded.name, runs, declared, picked, packages_of)
        if not found.rows:
            what = ", ".join(scopes) if selection.repros or selection.command else loaded.path
            when = "is stored" if since is None else f"is within --since {since}"
            advice = "Name the repros and --config that it had, as in `bisect history train.py`."
            raise UsageError(f"no `bisect run` of {what} {when}. {advice}")
        _print(found, format)
    finally:
        gc.enable()
    return 0


def _start(since: str) -> float:
    with suppress(ValueError):
        day = date.fromisoformat(since)
        return datetime(day.year, day.month, day.day, tzinfo=timezone.utc).timestamp()
    if (age := durations.parse(since, strict=True)) is None:
        raise UsageError(f"--since {since!r}: give an age or a date, such as 30d or 2025-07-01.")
    return time.time() - age


def _runs(
    store: Store, name: str, scopes: Mapping[str, str], command: Sequence[str], start: float
) -> Iterator[tuple[Run, list[Brief]]]:
    """The config's runs, oldest first, each with only the results of these repros."""
    filed = store.scopes_of_runs()
    for run, results in store.runs_since(name, start):
        if run.command != "run":
            continue
        # A run that only erred, repeated itself or was cut off has filed nothing under a scope.
        own = {
            repro
            for repro in {result.repro for result in results} & scopes.keys()
            if filed.get((run.id, repro), scopes[repro]) == scopes[repro]
            if (run.id, repro) in filed or _is_whole(run.argv, tuple(command))
        }
        yield run, [result for result in results if result.repro in own]


@cache
def _is_whole(argv: tuple[str, ...], command: tuple[str, ...]) -> bool:
    """Whether that run had these words after `--`, and no `--test`."""
    try:
        request = Request.from_argv(argv)
    except UsageError:  # as when a placeholder stands for a number
        return False
    return request.command == command and not request.tests


def _print(found: Overview, format: Format) -> None:
    if format == "json":
        from torchbisect.reports.history.document import render_json

        print(render_json(found), end="")
    elif format == "html":
        from torchbisect.reports.history.page import render_html

        print(render_html(found), end="")
    elif format == "markdown":
        from torchbisect.reports.markdown import render_outline

        print(render_outline(summary.outline(found)), end="")
    else:
        from rich.console import Console

        from torchbisect.reports.terminal import print_outline

        console = Console()
        shown = summary.SHOWN_RUNS if console.width >= 110 else 14  # so that a row keeps to a line
        print_outline(summary.outline(found, shown=shown), console)
