"""`bisect show` and `comment`: stored runs, with nothing run."""

import os
from collections.abc import Iterator
from contextlib import suppress
from typing import Literal

from torchbisect.cli import INFRASTRUCTURE, options, output
from torchbisect.cli.status import load_run
from torchbisect.model.errors import UsageError
from torchbisect.model.records import LOCATED, Run, cell_text
from torchbisect.model.text import plain
from torchbisect.reports import Format, render, sides
from torchbisect.store import Store

HISTORY = 30  # earlier runs in the page's plots
MOST_LOG_DIFFS = 10


def show(id: str | None, format: Format | Literal["table"], against_id: str | None) -> int:
    store = Store(options.settings().home)
    run = load_run(store, id)
    against = None if against_id is None else load_run(store, against_id)
    if format == "table":
        output.print_run(run, False, against)
        return 0
    if format == "html":
        earlier = store.runs(run.config, HISTORY + 1)
        history = [other for other in earlier if other.started < run.started]
        text = render(run, format, against, history, list(_log_diffs(store, run)))
    else:
        text = render(run, format, against)
    print(text.rstrip("\n"))
    return 0


def _log_diffs(store: Store, run: Run) -> Iterator[tuple[str, str]]:
    located = [finding for finding in run.findings if finding.kind in LOCATED][:MOST_LOG_DIFFS]
    pairs = []
    if located:
        used = sides.used(store, run)
        pairs = [sides.of_finding(run, finding, used) for finding in located]
    elif not (run.findings or run.reduction):  # its page must not show the uncut program
        pairs = [sides.sides(store, run)]
    for both in pairs:
        if both.good and both.bad:
            with suppress(UsageError):  # its logs were removed
                title = f"{both.bad.repro} {cell_text(both.bad.cell)} {both.test}".strip()
                yield title, sides.log_diff(both.good, both.bad)


def diff(id: str | None, number: int | None) -> int:
    store = Store(options.settings().home)
    run, finding = sides.chosen(store, load_run(store, id), number)
    culprit = finding and (finding.culprit or finding.diagnosis.backport)
    if not (culprit and culprit.diff):
        raise UsageError(f"run {run.id} has no finding with a diff.")
    print(culprit.diff.removesuffix("\n"))
    return 0


def issue(id: str | None, number: int | None) -> int:
    from torchbisect.cli.issue import print_issue

    store = Store(options.settings().home)
    both = sides.sides(store, load_run(store, id), number)
    reducing = store.recall("reduced", both.name)
    return print_issue(both, store.load_run(reducing).reduction if reducing else None)


def comment(
    id: str | None,
    pr: int,
    repository: str | None,
    against_id: str | None,
    dry_run: bool,
    as_json: bool,
) -> int:
    from torchbisect.reports import github

    store = Store(options.settings().home)
    posted = github.comment(
        load_run(store, id),
        pr=pr,
        repository=repository,
        against=None if against_id is None else load_run(store, against_id),
        dry_run=dry_run,
        variables=os.environ,
        say=output.remark,
    )
    if as_json:
        output.print_json(vars(posted))
    elif posted.action in ("dry_run", "failed"):
        print(posted.body)
    else:
        print(plain(f"{posted.action}: {posted.url or f'pull request {pr}'}"))
    if posted.problem:
        output.remark(f"error: {posted.problem}")
    return INFRASTRUCTURE if posted.action == "failed" else 0
