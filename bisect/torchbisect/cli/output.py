"""Prints for commands: results go to stdout, and progress and everything else to stderr."""

import os
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from torchbisect.model.builds import Build
from torchbisect.model.plans import Job, Probe
from torchbisect.model.records import Outcome, Run, cell_text
from torchbisect.model.text import duration, headline, one_line, plain
from torchbisect.model.words import count, short
from torchbisect.reports.json_report import dumps
from torchbisect.tensors.probing import watch_of

if TYPE_CHECKING:
    from rich.live import Live
    from rich.spinner import Spinner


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


class StderrProgress:
    """Progress on stderr: plain lines, and on a terminal a live summary below them."""

    def __init__(self) -> None:
        self._began = time.monotonic()
        self._lock = threading.RLock()
        self._installing: list[str] = []
        self._waiting = self._ran = 0
        self.range = ""
        self._ranges: set[str] = set()  # a search that is replayed passes through them again
        self._repro = ""  # named only when it changes
        self._is_terminal = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
        self._is_closed = False
        self._live: Live | None = None
        self._spinner: Spinner | None = None

    def say(self, text: str) -> None:
        with self._lock:
            if self._live:
                self._live.console.print(plain(text), markup=False, emoji=False, soft_wrap=True)
            elif not self._is_closed:
                print(plain(text), file=sys.stderr, flush=True)

    def narrowed(self, job: Job, before: str, after: str, between: int) -> None:
        text = f"{short(before)} to {short(after)}, {count(between, 'build')} between"
        line = one_line(f"{text} {cell_text(job.cell)} {job.test or ''}")
        if text != self.range and line not in self._ranges:
            self._ranges.add(line)
            self.say(f"range    {line}")
        self.range = text

    def confirm(self, question: str) -> bool:
        if not (sys.stdin.isatty() and sys.stderr.isatty()):
            return False
        with self._lock:
            self._stop()
            print(f"{plain(question)} [y/N] ", end="", file=sys.stderr, flush=True)
            return sys.stdin.readline().strip().lower() in ("y", "yes")

    def installing(self, build: Build) -> None:
        self._installing.append(short(build.spec))
        if not self._is_terminal and build.overlay is None:
            self.say(f"install  {short(build.spec)}")
        self._show()

    def installed(self, build: Build, seconds: float | None) -> None:
        self._installing.remove(short(build.spec))
        if seconds is not None and build.overlay is None:
            self.say(f"ready    {short(build.spec)} in {duration(seconds)}")

    def waiting(self, probes: int) -> None:
        self._waiting = probes
        self._show()

    def ran(self, probe: Probe, outcome: Outcome) -> None:
        self._ran += 1
        if probe.job.candidate and not probe.cold:  # there are hundreds, and most are to fail
            return
        how = [duration(outcome.seconds)]
        if probe.cold:
            how.append("cold")
        if watch := watch_of(probe.job):
            how.append("nudged" if watch.nudge else "observed")
        if probe.alone:
            how.append("alone")
        what = headline(outcome.signatures[0], 90) if outcome.signatures else outcome.reason
        if outcome.tests:
            tests = count(len(outcome.tests), "test")
            what = f"{tests}: {what}" if what else tests
        name, cell = probe.repro.name, cell_text(probe.job.cell)
        where = cell if cell and name == self._repro else f"{name} {cell}".strip()
        self._repro = name
        line = f"{short(probe.build.spec)} {where} ({', '.join(how)}) {what}"
        self.say(f"{outcome.status:<9}{one_line(line, 400)}")

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._stop()

    def _show(self) -> None:
        with self._lock:
            if self._is_terminal and not self._live and not self._is_closed:
                from rich.console import Console
                from rich.live import Live
                from rich.spinner import Spinner

                self._spinner = Spinner("dots")
                self._live = Live(
                    console=Console(stderr=True, highlight=False),
                    get_renderable=self._summary,
                    transient=True,
                    redirect_stdout=False,
                )
                self._live.start()

    def _stop(self) -> None:
        if self._live:
            self._live.stop()
            self._live = None

    def _summary(self) -> "Spinner":
        from rich.text import Text

        elapsed = int(time.monotonic() - self._began)
        parts = [
            f"{elapsed // 60}:{elapsed % 60:02}",
            f"{count(self._ran, 'probe')} done, {self._waiting} to go",
            f"installing {', '.join(self._installing)}" if self._installing else "",
            self.range,
        ]
        assert self._spinner
        self._spinner.update(text=Text(one_line(" | ".join(filter(None, parts)))))
        return self._spinner
