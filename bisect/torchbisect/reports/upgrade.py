"""Is it safe to upgrade? Each build of a run beside its oldest, whatever earlier runs said."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise

from torchbisect.failures import changes, suites
from torchbisect.model.records import LOCATED, Cell, MetricValue, Pin, Result, Standing, cell_text
from torchbisect.model.text import number, percent, size_of
from torchbisect.model.words import count, short
from torchbisect.plumbing.grouping import grouped
from torchbisect.reports.grid import Grid, Occurrence, Table
from torchbisect.reports.outline import Code, Phrase, Section, Sheet, capped, listed

MOST_ITEMS = 10


@dataclass
class UpgradeStep:
    """What one build does that the oldest does not."""

    build: str
    new: list[Occurrence] = field(default_factory=list)  # without those that the config expects
    known: int = 0
    fixed: int = 0
    untested: int = 0  # cells and tests that have a verdict only on the oldest, or did not run

    @property
    def is_safe(self) -> bool:
        return not self.new and not self.untested


@dataclass(frozen=True)
class MetricRow:
    repro: str
    cell: Cell
    name: str
    values: dict[str, MetricValue]  # by build, oldest first


class Upgrade:
    def __init__(self, grid: Grid) -> None:
        self._grid, self._run = grid, grid.run
        self._tables = [t for t in grid.tables.values() if len(t.builds) > 1]
        results = (r for t in self._tables for line in t.lines for r in line.results if r)
        results = (result for result in results if not result.build.is_patched)
        builds = {grid.build_name(result): result.build for result in results}
        names = list(builds)
        self.builds = [names[index] for index in changes.oldest_first(list(builds.values()))]
        self._columns = self.builds
        if any(result.build.is_patched for result in self._run.results):
            self._columns = list(dict.fromkeys(b for table in self._tables for b in table.builds))

    @cached_property
    def steps(self) -> list[UpgradeStep]:
        steps = [UpgradeStep(build) for build in self.builds[1:]]
        for table in self._tables:
            for line in table.lines:
                results = dict(zip(table.builds, line.results, strict=True))
                for step in steps:
                    _compare(results.get(self.builds[0]), results.get(step.build), step)
        return steps

    @property
    def newest_safe(self) -> str | None:
        return next((step.build for step in reversed(self.steps) if step.is_safe), None)

    @cached_property
    def metrics(self) -> list[MetricRow]:
        return [row for table in self._tables for row in self._rows(table) if row.values]

    def _rows(self, table: Table) -> Iterator[MetricRow]:
        for line in table.lines:
            results = dict(zip(table.builds, line.results, strict=True))
            for name in self._run.metrics.get(table.repro, ()):
                found = ((b, r.outcome.metrics) for b in self._columns if (r := results.get(b)))
                values = {build: metrics[name] for build, metrics in found if name in metrics}
                yield MetricRow(table.repro, line.cell, name, values)

    def section(self) -> Section:
        if not self.steps:
            return Section("Upgrade", [])
        base = Code(self.builds[0])
        lead: Phrase = ("Stay on ", base, ": no later build was fully tested with nothing new")
        if self.newest_safe:
            lead = (
                "The newest build with nothing new since ",
                base,
                " is ",
                Code(self.newest_safe),
            )
        items = [lead, *capped([self._told(step) for step in self.steps[::-1]], MOST_ITEMS)]
        return Section("Upgrade", [*items, *capped(list(self._fixes()), MOST_ITEMS)])

    def patch_section(self) -> Section:
        """What `--patch` does to each build."""
        steps: dict[str, UpgradeStep] = {}
        for table in self._tables:
            for line in table.lines:
                pairs = pairwise(zip(table.builds, line.results, strict=True))
                for (_, plain), (name, result) in pairs:
                    if result and result.build.is_patched:
                        _compare(plain, result, steps.setdefault(name, UpgradeStep(name)))
        return Section("Patch", capped(list(map(self._told, steps.values())), MOST_ITEMS))

    def _told(self, step: UpgradeStep) -> Phrase:
        tests = {(cell_text(each.result.cell), each.test) for each in step.new if each.test}
        cells = {id(each.result) for each in step.new if not each.test}
        sizes = (count(len(own), noun) for own, noun in ((tests, "test"), (cells, "cell")) if own)
        letters = self._grid.letters(each.signature for each in step.new)
        nothing = "no new failure" if step.untested else "breaks nothing"
        parts = [
            f"breaks {' and '.join(sizes)} ({letters})" if step.new else nothing,
            f"{step.known:,} known" if step.known else "",
            f"fixes {step.fixed:,}" if step.fixed else "",
            f"{step.untested:,} not tested" if step.untested else "",
        ]
        return (Code(step.build), f": {', '.join(filter(None, parts))}")

    def _fixes(self) -> Iterator[Phrase]:
        for finding in (f for f in self._run.findings if f.kind in LOCATED):
            failure = self._grid.failure_in(finding)
            what: Phrase = (f"Failure {failure.letter}",) if failure else (Code(finding.repro),)
            if finding.metric:
                what = ("The move of ", Code(finding.metric.name))
            if finding.fixed_in:
                yield (*what, " is fixed in ", Code(finding.fixed_in))
            elif finding.still_in:
                yield (
                    *what,
                    " is still there in ",
                    Code(finding.still_in),
                    ", the latest release tested",
                )

    def sheet(self, most: int) -> Sheet | None:
        """Each declared metric on each build, the largest changes first."""
        rows = sorted(self.metrics, key=_largest_change, reverse=True)
        is_one_repro = len({row.repro for row in rows}) == 1
        shown = []
        for row in rows[:most]:
            where = " ".join(filter(None, ("" if is_one_repro else row.repro, cell_text(row.cell))))
            name: Phrase = (Code(row.name), " in ", Code(where)) if where else (Code(row.name),)
            shown.append([name, *(_value(row, build) for build in self._columns)])
        more = (
            f"and {count(len(rows) - most, 'more row')}, which changed less" if rows[most:] else ""
        )
        return Sheet(["metric", *self._columns], shown, more) if rows else None


def _compare(old: Result | None, new: Result | None, step: UpgradeStep) -> None:
    if new is None or new.outcome.status == "error":
        step.untested += max(len(suites.unrun(new.outcome)), 1) if new else 1
        return
    base = old.outcome if old else replace(new.outcome, status="error", signatures=(), tests={})
    compared = changes.with_changes(new, base)
    for test, signature, standing in changes.failures(compared):
        if standing.change != "still" and standing.expected:
            step.known += 1
        elif standing.change != "still":
            step.new.append(Occurrence(new, test, signature, standing))
    if base.tests:
        step.fixed += sum(standing.change == "fixed" for standing in compared.tests.values())
    else:
        step.fixed += compared.change == "fixed"
    step.untested += len(suites.unrun(new.outcome))
    for id in suites.without_verdict(new.outcome, suites.judged(base)):
        if (new.tests.get(id, Standing()) if id else new).expected:
            step.known += 1
        else:
            step.untested += 1


def _largest_change(row: MetricRow) -> float:
    first, *others = row.values.values()
    return max((size_of(first, value) for value in others if value != first), default=0)


def _value(row: MetricRow, build: str) -> Phrase:
    if build not in row.values:
        return ("-",)
    (base, first), value = next(iter(row.values.items())), row.values[build]
    change = percent(first, value) or ("same" if value == first else "differs")
    return (Code(number(value)), *([] if build == base else [f" ({change})"]))


def pins_section(pins: Sequence[Pin]) -> Section:
    """One line for each pin, with all the builds that it does not go with."""
    lines = []
    for own in grouped(pins, lambda p: (p.package, p.asked, p.replaced, p.needs)).values():
        pin, builds = own[0], dict.fromkeys(short(each.torch) for each in own)
        asks: Phrase = (" asks for ", Code(pin.needs)) if pin.needs else ()
        if not pin.replaced:
            name = Code(pin.asked if "==" in pin.asked else f"{pin.package} {pin.installed}")
            lines.append((name, *asks, ", so it must move for ", *listed(map(Code, builds), 4)))
            continue
        used = {each.installed.partition("+")[0]: short(each.torch) for each in own}
        by = (Code(v if pin.package == "torch" else f"{v} on {b}") for v, b in used.items())
        replaced = ", and was replaced by " if asks else " was replaced by "
        lines.append((Code(pin.asked), *asks, replaced, *listed(by, 4)))
    return Section("Pins that must move", capped(lines, MOST_ITEMS))
