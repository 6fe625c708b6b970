"""The history as one HTML page: each row as a strip of its runs, and each metric over time."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby, islice
from typing import NamedTuple

from torchbisect.history.overview import Overview, Row
from torchbisect.model.plans import BUILT_IN
from torchbisect.model.records import Run, cell_text
from torchbisect.model.text import day, step
from torchbisect.model.words import count
from torchbisect.plumbing.grouping import grouped
from torchbisect.reports.history import summary
from torchbisect.reports.outline import Mark
from torchbisect.reports.page import plots, render_page

MOST_ITEMS = 100
MOST_PLOTS = 48
MOST_DOTS = 40  # runs; more are drawn as a line alone


class Stretch(NamedTuple):
    """Neighbouring runs in which a row did the same."""

    tone: str
    start: int
    size: int
    text: str


class Strip(NamedTuple):
    row: Row
    stretches: Sequence[Stretch]
    mark: Mark
    standing: str


def render_html(overview: Overview) -> str:
    runs = overview.runs
    tables = {
        repro: [_strip(row, runs) for row in rows]
        for repro, rows in grouped(overview.rows, lambda row: row.timeline.repro).items()
    }
    measured = grouped(
        ((row, name) for row in overview.rows for name in row.metrics),
        lambda pair: (pair[0].timeline.repro, pair[1]),
    )
    # Those with a step come first, and then the repro's own.
    order = sorted(
        measured,
        key=lambda key: (not any(_has_step(*pair) for pair in measured[key]), key[1] in BUILT_IN),
    )
    drawn = (_plot([row for row, _ in measured[key]], key[1], runs) for key in order)
    return render_page(
        "history.html",
        "history.js",
        outline=summary.outline(overview, MOST_ITEMS),
        tables=tables,
        days=[day(run) for run in runs],
        plots=list(islice(filter(None, drawn), MOST_PLOTS)),
        has_more_plots=next(filter(None, drawn), None) is not None,
    )


def _strip(row: Row, runs: Sequence[Run]) -> Strip:
    return Strip(row, list(_stretches(row, runs)), Mark(row.state), summary.standing(row, runs))


def _stretches(row: Row, runs: Sequence[Run]) -> Iterator[Stretch]:
    # A point's run less its own place stays the same until a run leaves the cell out.
    places = enumerate(row.timeline.points)
    for (tone, _), alike in groupby(places, lambda each: (each[1].tone, each[1].run - each[0])):
        points = [point for _, point in alike]
        ends = (f"{day(runs[p.run])} on {p.build.name}" for p in (points[0], points[-1]))
        text = (
            f"{Mark(tone)}: {' to '.join(dict.fromkeys(ends))}, from run {runs[points[0].run].id}"
        )
        yield Stretch(tone, points[0].run, len(points), text)


def _has_step(row: Row, name: str) -> bool:
    return any(each.metric == name for each in row.steps)


def _plot(rows: Sequence[Row], name: str, runs: Sequence[Run]) -> plots.Plot | None:
    """The rows with the latest steps, and then the most urgent."""

    def last_step(row: Row) -> int:
        return max((each.point.run for each in row.steps if each.metric == name), default=-1)

    shown = sorted(rows, key=last_step, reverse=True)[: plots.MOST_SERIES]
    lines = []
    for row in shown:
        own = {point.run: plots.finite(point.metrics.get(name)) for point in row.timeline.points}
        title = f"{cell_text(row.timeline.cell)} on {row.channel}".removeprefix(" on ")
        lines.append((title, tuple(map(own.get, range(len(runs))))))
    hidden = len(rows) - len(shown)
    note = f"Not drawn: {count(hidden, 'other cell')}." if hidden else ""
    title = f"{rows[0].timeline.repro}: {name}"
    plot = plots.line_plot(title, [day(run) for run in runs], lines, note)
    if plot is None:
        return None
    series = []
    for row, (_, values), drawn in zip(shown, lines, plot.series, strict=True):
        measured = (at for at, value in enumerate(values) if value is not None)
        spots = dict(zip(measured, drawn.points, strict=True))
        steps = [
            (*spots[each.point.run][:2], f"{day(runs[each.point.run])}: {step(each.old, each.new)}")
            for each in row.steps
            if each.metric == name and each.point.run in spots
        ]
        # One line across the runs that left the cell out, or a weekly cell would have none.
        line = " ".join(f"{x},{y}" for x, y, _ in drawn.points)
        dots = drawn.points if len(spots) <= MOST_DOTS else ()
        series.append(plots.Series(drawn.name, dots, [line], steps))
    return replace(plot, series=series, x_ticks=plot.x_ticks[::2])  # dates are wide on a phone
