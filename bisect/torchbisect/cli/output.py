"""Prints for commands: results go to stdout, and everything else to stderr."""

import sys
from collections.abc import Mapping, Sequence

from torchbisect.model.records import Run
from torchbisect.reports.json_text import dumps
from torchbisect.reports.text import one_line, plain


def print_json(document: Mapping[str, object]) -> None:
    print(dumps(document), end="")


def print_rows(rows: Sequence[Sequence[str]], indent: str = "") -> None:
    rows = [[one_line(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (cell.ljust(width) for cell, width in zip(row, widths, strict=True))
        print(f"{indent}{'  '.join(cells)}".rstrip())


def remark(text: str) -> None:
    print(plain(text), file=sys.stderr, flush=True)


def print_run(run: Run, as_json: bool, against: Run | None = None) -> None:
    if as_json:
        from torchbisect.reports import render

        print(render(run, "json", against).rstrip("\n"))
    else:
        from rich.console import Console

        from torchbisect.reports import terminal

        terminal.print_run(run, Console(), against)
