"""The page's plots and each search's trail of builds, as coordinates for its template to draw."""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, islice, pairwise, zip_longest

from torchbisect.model.records import (
    LOCATED,
    Cell,
    Compared,
    Finding,
    MetricValue,
    Result,
    Run,
    Step,
    cell_text,
)
from torchbisect.model.text import day, number
from torchbisect.model.words import count, short
from torchbisect.reports.grid import TONES, CellKey, CellSpace, Table, cell_key, tone_of

WIDTH, HEIGHT = 520, 190
LEFT, RIGHT, TOP, BOTTOM = 76, 40, 12, 28
MOST_PLOTS, MOST_SERIES, MOST_RUNS, MOST_LABELS = 12, 5, 30, 6
BUILT_IN = ("seconds", "peak_rss_mib")
HEAT_LEVELS = (0, 2, 8, 100, 10_000)  # times the noise, up to which each colour goes
Values = tuple[float | None, ...]

_TONES = {"pass": "pass", "target": "fail", "other": "known", "skip": "skip", "error": "error"}
_SIGNS = {"pass": "✓", "target": "✕", "other": "?", "skip": "–", "error": "!"}
MOST_PROBES = 6  # drawn one by one; more are counted


@dataclass(frozen=True)
class Series:
    name: str
    points: Sequence[tuple[float, float, str]]  # x, y and what to say of it
    lines: Sequence[str]  # broken where a value is missing
    steps: Sequence[tuple[float, float, str]] = ()  # the points at which its level changes


@dataclass(frozen=True)
class Plot:
    title: str
    series: Sequence[Series]
    x_ticks: Sequence[tuple[float, str]]
    y_ticks: Sequence[tuple[float, str]]
    note: str = ""
    frame = WIDTH, HEIGHT, LEFT


@dataclass(frozen=True)
class Bar:
    label: str
    run: str
    parts: Sequence[tuple[str, int, float, float]]  # tone, results, start and size in percent


def timeline(run: Run, history: Sequence[Run]) -> list[Run]:
    """The runs to plot, oldest first and ending with this one. Empty if there is none earlier."""
    earlier = [r for r in history if r.id != run.id and r.results and r.command == run.command]
    return [*reversed(earlier[: MOST_RUNS - 1]), run] if earlier and run.results else []


def history_bars(runs: Sequence[Run]) -> list[Bar]:
    bars = []
    for run in reversed(runs):
        tones, start, parts = Counter(map(tone_of, run.results)), 0.0, []
        for tone in filter(tones.get, TONES):
            size = tones[tone] / len(run.results) * 100
            parts.append((tone, tones[tone], round(start, 2), round(size, 2)))
            start += size
        labels = list(dict.fromkeys(short(r.build.label) for r in run.results))
        builds = labels[0] if len(labels) == 1 else f"{labels[0]} to {labels[-1]}"
        bars.append(Bar(builds, f"{day(run)} {run.id}", parts))
    return bars


def history_plots(runs: Sequence[Run]) -> list[Plot]:
    """A plot of each metric from run to run, on each run's last build."""
    if not runs:
        return []
    last = [{cell_key(result): result for result in run.results} for run in runs]
    by_repro: dict[str, list[CellKey]] = {}
    for key in last[-1]:
        by_repro.setdefault(key[0], []).append(key)
    labels = [day(run)[5:] for run in runs]
    plots = (
        plot
        for repro, keys in by_repro.items()
        for plot in _plots(
            repro, labels, [(last[-1][k].cell, [r.get(k) for r in last]) for k in keys]
        )
    )
    return list(islice(plots, MOST_PLOTS))


def metric_plots(tables: Sequence[Table]) -> list[Plot]:
    plots = (
        plot
        for table in tables
        if len(table.builds) > 1
        for plot in _plots(table.repro, table.builds, [(x.cell, x.results) for x in table.lines])
    )
    return list(islice(plots, MOST_PLOTS))


def search_plot(finding: Finding) -> Plot | None:
    """A plot of every reading of the metric, on the finest level that measured it."""
    measured = [step for step in finding.trail if step.values]
    steps = [step for step in measured if step.level == measured[-1].level]
    rows = [
        tuple(finite(step.values[i]) if i < len(step.values) else None for step in steps)
        for i in range(max((len(step.values) for step in steps), default=0))
    ]
    title = finding.metric.name if finding.metric else "metric"
    plot = line_plot(title, [short(step.label) for step in steps], [("", row) for row in rows])
    if plot is None:
        return None
    dots = Series("", [point for series in plot.series for point in series.points], ())
    return Plot(title, [dots], plot.x_ticks, plot.y_ticks, "One dot for each probe.")


def curve_plots(compared: Compared) -> list[Plot]:
    """Both sides' loss and gradient norm, by step."""
    good, bad = compared.sides if any(compared.sides) else ("first run", "second run")
    plots = []
    for curve in compared.curves:
        ours, theirs = zip(*zip_longest(curve.good, curve.bad), strict=True)
        labels = [f"step {number}" for number in range(1, len(ours) + 1)]
        plots.append(line_plot(curve.title, labels, [(good, ours), (bad, theirs)]))
    return list(filter(None, plots))


def heat_level(times: float | None) -> str:
    """The class that colours a difference of so many times its noise."""
    return "unseen" if times is None else f"heat{bisect_left(HEAT_LEVELS, times)}"


def heat_text(times: float | None) -> str:
    if times is None:
        return "–"
    return f"{times:,g}" if times < 1e6 else "≠"


def _plots(
    repro: str, labels: Sequence[str], lines: Sequence[tuple[Cell, Sequence[Result | None]]]
) -> Iterator[Plot]:
    space = CellSpace([cell for cell, _ in lines])
    names = dict.fromkeys(
        n for _, results in lines for r in results if r for n in r.outcome.metrics
    )
    for name in sorted(names, key=BUILT_IN.__contains__):  # the repro's own come first
        alike: dict[Values, list[Cell]] = {}
        for cell, results in lines:
            values = tuple(finite(r.outcome.metrics.get(name)) if r else None for r in results)
            if any(value is not None for value in values):
                alike.setdefault(values, []).append(cell)
        shown = sorted(alike, key=_spread, reverse=True)[:MOST_SERIES]
        hidden = sum(map(len, alike.values())) - sum(len(alike[values]) for values in shown)
        note = f"These moved most; not drawn: {count(hidden, 'other cell')}." if hidden else ""
        rows = [(_name(space, alike[values]), values) for values in shown]
        if plot := line_plot(f"{repro}: {name}", labels, rows, note):
            yield plot


def _name(space: CellSpace, cells: Sequence[Cell]) -> str:
    (block,) = space.describe(cells, 1)
    if block.among > block.cells:
        return f"{cell_text(cells[0])} and {count(len(cells) - 1, 'other cell')}"
    return block.text or ("every cell" if cells[0] else "")


def line_plot(
    title: str, labels: Sequence[str], rows: Sequence[tuple[str, Values]], note: str = ""
) -> Plot | None:
    every = [value for _, values in rows for value in values if value is not None]
    if not every:
        return None
    low, high = min(every), max(every)
    gap = (WIDTH - LEFT - RIGHT - 30) / max(len(labels) - 1, 1)
    xs = [round(LEFT + 20 + position * gap, 1) for position in range(len(labels))]

    def y(value: float) -> float:
        share = (value - low) / (high - low) if high > low else 0.5
        return round(HEIGHT - BOTTOM - 6 - share * (HEIGHT - TOP - BOTTOM - 6), 1)

    series = []
    for name, values in rows:
        spots = [
            None if value is None else (x, y(value), f"{label}: {number(value, 10)}")
            for x, label, value in zip(xs, labels, values, strict=True)
        ]
        stretches = [list(filter(None, group)) for _, group in groupby(spots, bool)]
        lines = [" ".join(f"{x},{y}" for x, y, _ in s) for s in stretches if len(s) > 1]
        series.append(Series(name, list(filter(None, spots)), lines))
    marks = sorted({low, (low + high) / 2, high})
    digits = next((n for n in range(4, 10) if len({number(m, n) for m in marks}) == len(marks)), 9)
    room = min(MOST_LABELS, max(2, 56 // max(1, *map(len, labels))))
    x_ticks = list(zip(xs, labels, strict=True))[:: -math.ceil(len(labels) / room)]
    return Plot(title, series, x_ticks, [(y(m), number(m, digits)) for m in marks], note)


def finite(value: MetricValue | None) -> float | None:
    return None if value is None or isinstance(value, str) or not math.isfinite(value) else value


def _spread(values: Values) -> float:
    known = [value for value in values if value is not None]
    return max(known) - min(known)


@dataclass(frozen=True)
class Marker:
    label: str
    probes: Sequence[tuple[str, str]]  # tone and sign
    note: str = ""
    inside: bool = False  # between the two sides of the boundary
    boundary: bool = False  # the first build of the later side


@dataclass(frozen=True)
class Track:
    level: str
    stops: Sequence[Marker]


def tracks(finding: Finding) -> list[Track]:
    return [
        Track(level, _stops(steps := list(alike), _boundary(finding, steps)))
        for level, alike in groupby(finding.trail, lambda step: step.level)
    ]


def _boundary(finding: Finding, steps: Sequence[Step]) -> tuple[int, int] | None:
    """The positions of the two steps between which the behaviour changes, or None.

    They are the finding's own ends if this level has them, else the level's one change of side.
    """
    if finding.kind not in LOCATED:
        return None
    positions = {step.label: position for position, step in enumerate(steps)}
    for before, after in (finding.commit_range or ("", ""), (finding.before, finding.after)):
        if before in positions and after in positions and positions[before] < positions[after]:
            return positions[before], positions[after]
    sides = [
        (position, "target" in step.probes)
        for position, step in enumerate(steps)
        if {"pass", "target"} & set(step.probes)
    ]
    flips = [(a[0], b[0]) for a, b in pairwise(sides) if a[1] != b[1]]
    return flips[0] if len(flips) == 1 else None


def _stops(steps: Sequence[Step], boundary: tuple[int, int] | None) -> list[Marker]:
    before, after = boundary or (-1, -1)
    stops = []
    for tried, group in groupby(enumerate(steps), lambda item: bool(item[1].probes)):
        alike = list(group)
        if not tried and len(alike) > 2:
            span = f"{short(alike[0][1].label)} to {short(alike[-1][1].label)}"
            stops.append(
                Marker(f"{len(alike):,} not tried", (), span, before < alike[0][0] < after)
            )
            continue
        stops += [
            Marker(short(step.label), _probes(step), step.note, before < at < after, at == after)
            for at, step in alike
        ]
    return stops


def _probes(step: Step) -> list[tuple[str, str]]:
    if len(step.probes) <= MOST_PROBES:
        return [(_TONES[probe], _SIGNS[probe]) for probe in step.probes]
    kinds = dict.fromkeys(step.probes)
    return [(_TONES[kind], f"{_SIGNS[kind]} {step.probes.count(kind)}") for kind in kinds]
