"""What the history says, in the words that the terminal, Markdown and the page share."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from torchbisect.history.differences import Differences
from torchbisect.history.onsets import Onset
from torchbisect.history.overview import Overview, Row
from torchbisect.model.builds import Packages
from torchbisect.model.errors import UsageError
from torchbisect.model.records import Finding, Run
from torchbisect.model.text import day, headline, one_line, step
from torchbisect.model.words import count, short
from torchbisect.plumbing.grouping import grouped
from torchbisect.reports import repeat, suites
from torchbisect.reports.findings import claim, packages_phrase
from torchbisect.reports.grid import CellSpace
from torchbisect.reports.outline import (
    Code,
    Entry,
    Fact,
    Mark,
    Outline,
    Phrase,
    Section,
    Sheet,
    capped,
    fact,
)
from torchbisect.request import Request

SHOWN_RUNS = 30  # in a table of text
MOST_ITEMS = 20
SIGNS = {"pass": ".", "fail": "F", "known": "x", "error": "E", "skip": "s"}  # pytest's
KEY = "`.` passed, `F` failed, `x` failed as expected, `E` error, `s` skipped, `-` not run"


def outline(overview: Overview, most: int = MOST_ITEMS, shown: int = SHOWN_RUNS) -> Outline:
    summary, runs = HistorySummary(overview, most), overview.runs
    entries = summary.entries()
    more: list[Phrase] = [(f"{count(len(entries) - most, 'older failure')}; `--json` has all",)]
    sections = [summary.flakes(), summary.unjudged(), summary.steps()]
    if len(entries) > most:
        sections.append(Section("Left out", more))
    span = " to ".join(dict.fromkeys((day(runs[0]), day(runs[-1]))))
    footer = (Code(overview.config), f": {count(len(runs), 'run')}, {span}")
    *sheets, last = summary.sheets(shown)
    sheets.append(replace(last, more=". ".join(filter(None, (last.more, KEY)))))
    return Outline(summary.verdict(), sheets, entries[:most], sections, footer)


def standing(row: Row, runs: Sequence[Run]) -> str:
    """What a row's state does not say by itself."""
    said = []
    if row.onsets:
        said.append(f"since {day(runs[row.onsets[0].point.run])}")
    if row.flakes:
        said.append("flaky")
    if (last := runs[row.timeline.points[-1].run]) is not runs[-1]:
        said.append(f"last run {day(last)}")
    return ", ".join(said)


def changed(found: Differences) -> list[Phrase]:
    lines: list[Phrase] = []
    if found.torch:
        old, new = found.torch
        lines.append(("torch ", Code(f"{old} -> {new}" if old != new else f"{new}, built again")))
    if found.revision:
        lines.append(("the project ", Code(" -> ".join(map(short, found.revision)))))
    if found.files:
        lines.append(("the repro's files",))
    if found.job:
        lines.append(("what the config makes the cell run",))
    if found.packages:
        lines.append(packages_phrase(found.packages))
    if found.unknown_packages:
        lines.append(("the packages",))
    if found.machine:
        lines.append(("the machine ", Code(" -> ".join(found.machine))))
    return lines or [("nothing that is recorded",)]


def start_command(row: Row, onset: Onset, runs: Sequence[Run]) -> str | None:
    """The search between the two builds of an onset that has no finding, or else its revisions."""
    if onset.findings or not onset.before:
        return None
    good, bad = onset.before.build, onset.point.build
    revisions = onset.changed.revision if onset.changed and good.label == bad.label else None
    if revisions:
        good, bad = (replace(bad, label=sha, packages=Packages()) for sha in revisions)
    if good.label == bad.label or bad.kind in ("wheel", "interpreter"):
        return None
    try:
        request = Request.from_argv(runs[onset.point.run].argv)
    except UsageError:  # as when a placeholder stands for a number
        return None
    sought = Finding(
        row.timeline.repro,
        row.timeline.cell,
        "regression",
        before=good.label,
        after=bad.label,
        before_build=good,
        after_build=bad,
        tests=tuple(test for test, _ in onset.failures if test),
    )
    if revisions:
        sought = replace(sought, evidence="revision", torch_is_held=True)
    return repeat.one_finding(sought, request)


class HistorySummary:
    def __init__(self, overview: Overview, most: int) -> None:
        self._runs, self._rows, self._most = overview.runs, overview.rows, most
        self._by_repro = grouped(overview.rows, lambda row: row.timeline.repro)
        self._spaces = {
            repro: CellSpace([row.timeline.cell for row in rows])
            for repro, rows in self._by_repro.items()
        }

    def verdict(self) -> Phrase:
        states = Counter(row.state for row in self._rows)
        total = count(len(self._rows) - states["retired"], "cell")
        others = (
            (sum(bool(row.flakes) for row in self._rows), "flaky"),
            (states["known"], "failing as expected"),
            (states["error"] + states["skip"], "not judged"),
        )
        aside = ", ".join(f"{n:,} {what}" for n, what in others if n)
        aside = aside and f" ({aside})"
        starts = [row.onsets[0].point.run for row in self._rows if row.onsets]
        if not starts:
            return (f"{states['pass']:,} of {total} passed when last run{aside}.",)
        since = f"{', the first' if len(set(starts)) > 1 else ''} since {self._day(min(starts))}"
        verb = "is" if len(starts) == 1 else "are"
        return (f"{len(starts):,} of {total} {verb} red{since}{aside}.",)

    def sheets(self, runs: int) -> list[Sheet]:
        """Each repro's cells by the latest runs. Cells with the same results share a line."""
        shown = range(len(self._runs))[-runs:]

        def line(row: Row) -> tuple[str, str, Mark, str]:
            tones = {point.run: point.tone for point in row.timeline.points[-runs:]}
            signs = "".join(SIGNS[tones[at]] if at in tones else "-" for at in shown)
            return row.channel, signs, Mark(row.state), standing(row, self._runs)

        sheets = []
        for repro, rows in self._by_repro.items():
            lines: list[Sequence[Phrase | Mark]] = []
            alike = list(grouped(rows, line).items())
            for (channel, signs, mark, said), own in alike[: self._most]:
                name = self._cells(own, 1) or ("all",)
                lines.append([name, (Code(channel),), (Code(signs),), mark, (said,)])
            hidden = sum(len(own) for _, own in alike[self._most :])
            more = f"and {count(hidden, 'more cell')}; `--format html` has them all"
            head = [repro, "torch", f"last {count(len(shown), 'run')}", "now", ""]
            sheets.append(Sheet(head, lines, more if hidden else ""))
        return sheets

    def entries(self) -> list[Entry]:
        """One for the cells in which the same failures began in the same run; the latest first."""

        def what(pair: tuple[Row, Onset]) -> object:
            row, onset = pair
            failures = tuple((test, signature.id) for test, signature in onset.failures)
            runs = row.onsets[0].point.run, onset.point.run, onset.before and onset.before.run
            place = row.timeline.repro, row.channel
            return place, runs, failures, onset.is_current, repr(onset.changed)

        pairs = [(row, onset) for row in self._rows for onset in row.onsets]
        pairs.sort(key=lambda pair: (-pair[0].onsets[-1].point.run, pair[1].point.run))
        return [self._entry(alike) for alike in grouped(pairs, what).values()]

    def _entry(self, alike: Sequence[tuple[Row, Onset]]) -> Entry:
        row, onset = alike[0]
        is_first = onset is row.onsets[0]
        title = f"red since {self._day(row.onsets[0].point.run)}"
        if not is_first:
            title += f", with another failure since {self._day(onset.point.run)}"
        facts = []
        if cells := self._cells(each for each, _ in alike):
            facts.append(fact("cells", *cells))
        headlines = dict.fromkeys(headline(signature) for _, signature in onset.failures)
        lines: list[Phrase] = [(Code(text),) for text in headlines]
        facts.append(Fact("failure" if onset.is_current else "began with", capped(lines, 3)))
        if tests := suites.named((test for test, _ in onset.failures if test), 5):
            facts.append(fact("tests", *tests))
        facts += self._night(
            onset, ("last green", "first red") if is_first else ("without", "with")
        )
        found = {id(f.finding): f for _, each in alike for f in each.findings}.values()
        if found:
            facts.append(Fact("finding", capped([claim(each.finding) for each in found], 5)))
        shows = dict.fromkeys(f"bisect show {each.run}" for each in found)
        commands = list(shows) or list(filter(None, [start_command(row, onset, self._runs)]))
        return Entry((*self._place(row), f": {title}"), facts, next=commands)

    def _night(self, onset: Onset, labels: tuple[str, str]) -> Iterator[Fact]:
        for label, point in zip(labels, (onset.before, onset.point), strict=True):
            if point is None:
                yield fact(label, "none among these runs")
            else:
                build, run = point.build, self._runs[point.run]
                yield fact(label, f"{day(run)} on ", Code(build.name), ", run ", Code(run.id))
        if onset.changed is not None:
            yield Fact("changed", changed(onset.changed))

    def flakes(self) -> Section:
        items: list[Phrase] = []
        for row in self._rows:
            alike = grouped(row.flakes, lambda f: (f.signature.id, f.failed, f.is_unprompted))
            for flake, *others in alike.values():
                tests = suites.named(each.test for each in (flake, *others) if each.test)
                how = f"in {count(flake.stretches, 'stretch', 'stretches')}"
                if flake.is_unprompted:
                    how = "coming and going with nothing changed"
                rate = f" failed in {flake.failed} of the last {flake.verdicts} runs, {how}: "
                lead = (*tests, " of ") if tests else ()
                items.append((*lead, *self._where([row]), rate, Code(headline(flake.signature))))
        return Section("Flaky", capped(items, self._most))

    def unjudged(self) -> Section:
        rows = (row for row in self._rows if row.state != "retired")
        stuck = (row for row in rows if row.timeline.points[-1].tone in ("error", "skip"))
        alike = grouped(stuck, lambda r: (self._place(r), r.timeline.points[-1].reason))
        items: list[Phrase] = [
            (*self._where(own), ": ", Code(one_line(reason, 300) or "no reason given"))
            for (_, reason), own in alike.items()
        ]
        return Section("Not judged when last run", capped(items, self._most))

    def steps(self) -> Section:
        """The latest first. Cells in which a metric stepped in the same run share an item."""
        pairs = [(row, each) for row in self._rows for each in row.steps]
        pairs.sort(key=lambda pair: -pair[1].point.run)
        items: list[Phrase] = []
        for alike in grouped(
            pairs, lambda p: (self._place(p[0]), p[1].metric, p[1].point.run)
        ).values():
            first = alike[0][1]
            move = Code(f"{first.metric} {step(first.old, first.new)}")
            lead = ", such as " if len(alike) > 1 else ", "
            why = [span for line in changed(first.changed) for span in ("; ", *line)][1:]
            where = self._where([row for row, _ in alike])
            items.append(
                (f"{self._day(first.point.run)}: ", *where, lead, move, ". Changed: ", *why)
            )
        return Section("Steps of metrics", capped(items, self._most))

    def _day(self, run: int) -> str:
        return day(self._runs[run])

    def _place(self, row: Row) -> Phrase:
        return (Code(row.timeline.repro), " on ", Code(row.channel))

    def _where(self, rows: Sequence[Row]) -> Phrase:
        cells = self._cells(rows)
        return (*self._place(rows[0]), " (", *cells, ")") if cells else self._place(rows[0])

    def _cells(self, rows: Iterable[Row], most: int = 3) -> Phrase:
        """The cells of these rows of one repro. Empty if it has no axes."""
        lines = [row.timeline for row in rows]
        if not any(line.cell for line in lines):
            return ()
        blocks = self._spaces[lines[0].repro].describe((line.cell for line in lines), most)
        texts = [part for block in blocks if block.text for part in (" or ", Code(block.text))][1:]
        if len(lines) == 1:
            return tuple(texts)
        link = " among " if blocks[0].among > blocks[0].cells else " with "
        return (count(len(lines), "cell"), *((link, *texts) if texts else ()))
