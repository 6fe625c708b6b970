"""A run as one HTML page that needs no network."""

import base64
import hashlib
from collections.abc import Sequence
from datetime import datetime, timezone
from importlib.resources import files
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from torchbisect.model.records import MAP_PHASES, Result, Run, Standing, cell_text
from torchbisect.model.text import (
    defuse,
    duration,
    excerpt,
    headline,
    number,
    one_line,
    plain,
    step,
)
from torchbisect.model.words import count, short
from torchbisect.reports import repeat, suites
from torchbisect.reports.grid import TONES, tone_of
from torchbisect.reports.outline import Code, Link, Mark, words
from torchbisect.reports.page import plots
from torchbisect.reports.page.plots import BUILT_IN, tracks
from torchbisect.reports.sides import log_files
from torchbisect.reports.summary import Summary

MOST_ENTRIES = 100
MOST_MAPS = 8  # of modules by steps
ROWS_AT_ONCE = 200

FILE_BYTES = 32_000
FILES_PER_PROBE = 16
MOST_FAILURES = 50  # of one probe
PAGE_BYTES = 5_000_000  # of logs; failures are served first
NO_ROOM = "Left out to keep this page small; `bisect logs` has them."


def render_html(
    run: Run,
    against: Run | None = None,
    history: Sequence[Run] = (),
    log_diffs: Sequence[tuple[str, str]] = (),
) -> str:
    summary = Summary(run, against)
    entries, more = summary.entries(MOST_ENTRIES)
    runs = plots.timeline(run, history)
    return render_page(
        "page.html",
        "page.js",
        summary=summary,
        entries=entries,
        more=more,
        log_diffs=log_diffs,
        searches=[(tracks(f), plots.search_plot(f)) for f in summary.findings[:MOST_ENTRIES]],
        compared=[f for f in summary.findings[:MOST_MAPS] if f.compared and f.compared.heat],
        phases=MAP_PHASES,
        details=Details(summary),
        metric_plots=plots.metric_plots(summary.tables),
        history_bars=plots.history_bars(runs),
        history_plots=plots.history_plots(runs),
        command=repeat.line(run.argv),
        started=f"{datetime.fromtimestamp(run.started, timezone.utc):%Y-%m-%d %H:%M} UTC",
        rows_at_once=ROWS_AT_ONCE,
    )


def render_page(template: str, script_name: str, **values: object) -> str:
    """A template of this folder, with its style and script inside and nothing else allowed."""
    style, script = (
        files(__name__).joinpath(name).read_text("utf-8") for name in ("page.css", script_name)
    )
    policy = (
        f"default-src 'none'; style-src {_hash(style)}; script-src {_hash(script)}; "
        "base-uri 'none'; form-action 'none'"
    )
    page = _environment().get_template(template)
    return defuse(page.render(values, style=Markup(style), script=Markup(script), policy=policy))


def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader(__name__, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        finalize=lambda value: plain(value) if type(value) is str else value,
    )
    environment.filters.update(words=words, excerpt=excerpt, cell_text=cell_text, counted=count)
    environment.filters.update(
        curve_plots=plots.curve_plots, heat_level=plots.heat_level, heat_text=plots.heat_text
    )
    environment.tests.update(
        mark=lambda cell: isinstance(cell, Mark),
        code=lambda span: isinstance(span, Code),
        link=lambda span: isinstance(span, Link),
    )
    return environment


def _hash(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


class Details:
    """What each square of the heat map opens: its facts, tracebacks and logs."""

    def __init__(self, summary: Summary) -> None:
        self._summary = summary
        self._room = PAGE_BYTES
        self._texts: dict[str, int] = {}  # many cells share a traceback
        results = sorted(summary.run.results, key=lambda r: TONES.index(tone_of(r)))
        self._positions = {id(result): position for position, result in enumerate(results)}
        squares = [self._square(result) for result in results]
        self.document = {"squares": squares, "texts": [excerpt(t, 600, 2000) for t in self._texts]}

    def position(self, result: Result) -> int:
        return self._positions[id(result)]

    def _square(self, result: Result) -> dict[str, object]:
        outcome, grid = result.outcome, self._summary.grid
        since = f" since {short(result.previous)}" if result.previous else ""
        sized = isinstance(outcome.metrics.get("peak_rss_mib"), float)
        shown = outcome.signatures[:MOST_FAILURES]
        facts = [
            ("cell", cell_text(result.cell)),
            ("build", f"{outcome.build.version}, Python {outcome.build.python}"),
            ("device", outcome.build.device),
            ("tests", suites.tally([result])),
            *(("failure", headline(signature)) for signature in shown),
            ("reason", outcome.reason),
            ("known", result.known),
            ("change", result.change and result.change.replace("_", " ") + since),
            *(
                (name, step(*result.moved[name]) if name in result.moved else number(value, 10))
                for name, value in outcome.metrics.items()
                if name not in BUILT_IN or name in result.moved
            ),
            ("memory", f"{outcome.metrics['peak_rss_mib']:,.0f} MiB at its peak" if sized else ""),
            ("time", duration(outcome.seconds) + (", in an earlier run" if outcome.cached else "")),
            ("repeat", repeat.one_cell(self._summary.run, result)),
        ]
        texts = [
            (_whose(signature.ranks), signature.traceback or signature.message)
            for signature in shown
        ]
        if outcome.tests:
            texts.append(("Tests", self._tests(result)))
        return {
            "title": one_line(f"{grid.mark(result)}: {result.repro} on {grid.build_name(result)}"),
            "words": " ".join([one_line(outcome.reason), *map(headline, shown)]),
            "facts": [(one_line(name), plain(value)) for name, value in facts if value],
            "texts": [
                (one_line(name), self._texts.setdefault(text, len(self._texts)))
                for name, text in [*texts, *self._logs(outcome.log)]
            ],
        }

    def _tests(self, result: Result) -> str:
        """A line for each test that did not simply pass."""
        lines = []
        for id, test in result.outcome.tests.items():
            standing, grid = suites.standing(result, id), self._summary.grid
            if test.status != "pass" or standing != Standing():
                mark = Mark(suites.tone_of(result, id), grid.letters(test.signatures))
                said = filter(None, (standing.change, standing.known, test.reason))
                lines.append("  ".join([f"{mark!s:<8}", id, *said]))
        return "\n".join(lines) or "All passed."

    def _logs(self, folder: str) -> list[tuple[str, str]]:
        if not folder:
            return []
        if self._room <= 0:
            return [("Logs", NO_ROOM)]
        paths = log_files(Path(folder))
        logs = [(path.name, text) for path in paths[:FILES_PER_PROBE] if (text := _read(path))]
        self._room -= sum(len(text) for _, text in logs)
        return [*logs, ("More logs", NO_ROOM)] if len(paths) > FILES_PER_PROBE else logs


def _whose(ranks: tuple[int, ...]) -> str:
    if not ranks:
        return "Failure"
    return f"{'Ranks' if len(ranks) > 1 else 'Rank'} {', '.join(map(str, ranks))}"


def _read(path: Path) -> str:
    """A log's start and end, in whole lines: half of a token would escape redaction."""
    try:
        # A link could bring any file of this machine into a page that is then shared.
        if path.is_symlink() or not path.is_file():
            return ""
        size = path.stat().st_size
        with path.open("rb") as file:
            if size <= FILE_BYTES:
                return file.read(FILE_BYTES).decode(errors="replace")
            head = file.read(FILE_BYTES // 4).replace(b"\r\n", b"\n").replace(b"\r", b"\n")
            file.seek(size - FILE_BYTES * 3 // 4)
            tail = file.read(FILE_BYTES).replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    except OSError:
        return ""
    gap = f"\n[the middle of {size:,} bytes is left out]\n".encode()
    return (head.rpartition(b"\n")[0] + gap + tail.partition(b"\n")[2]).decode(errors="replace")
