"""The verdict, what changed, and the failures of a whole run."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from torchbisect.failures import changes
from torchbisect.failures.suites import outside
from torchbisect.model.records import LOCATED, Finding, Result, Run, Standing, cell_text
from torchbisect.model.text import duration, headline, one_line, size_of, step
from torchbisect.model.words import count, short
from torchbisect.plumbing.grouping import grouped
from torchbisect.reports import reduction, repeat, suites
from torchbisect.reports.findings import (
    brief_entry,
    claim,
    finding_entry,
    in_notebook,
    traceback_of,
)
from torchbisect.reports.grid import Grid, LetteredFailure, compare, tone_of
from torchbisect.reports.outline import (
    Code,
    Entry,
    Fact,
    Phrase,
    Section,
    Sheet,
    capped,
    fact,
    listed,
)
from torchbisect.reports.upgrade import Upgrade, pins_section

_TITLES = {
    "new": "New failure",
    "changed": "Fails differently",
    "fixed": "Fixed",
    "now_skipped": "Now skipped",
}

MOST_ITEMS = 10
UNRUN_ADVICE: Phrase = (
    "The run is not green until they have run: mend or deselect what stops them, drop `-x`, add"
    " `--continue-on-collection-errors`, or accept a skip with a `known` entry",
)
_STATES = {
    "running": "Not finished",
    "interrupted": "Interrupted",
    "out_of_budget": "Out of time",
    "failed": "Stopped by an error",
}


class _Item(NamedTuple):
    lead: Phrase
    result: Result
    test: str = ""


def _news(grid: Grid) -> dict[str, list[_Item]]:
    """What changed since last time, by kind. A known failure is news only if it now passes."""
    found: dict[str, list[_Item]] = {kind: [] for kind in (*_TITLES, "known")}
    for result in grid.run.results:
        is_other = result.previous and result.previous != result.build.label
        since: Phrase = (" since ", Code(short(result.previous or ""))) if is_other else ()
        for test, letter, standing in _standings(grid, result):
            if standing.known is not None and not standing.expected:
                why = f" ({one_line(standing.known, 160)})" if standing.known else ""
                found["known"].append(_Item((f"Known failure now passes{why}",), result, test))
            elif standing.change in _TITLES and not standing.expected:
                title = _TITLES[standing.change] + (letter and f" ({letter})")
                found[standing.change].append(_Item((title, *since), result, test))
    return found


def _standings(grid: Grid, result: Result) -> Iterator[tuple[str, str, Standing]]:
    for test, signature, standing in changes.failures(result):
        yield test, grid.letters([signature]), standing
    tests = result.outcome.tests
    others = {id: s for id, s in result.tests.items() if not (id in tests and tests[id].signatures)}
    yield from ((id, "", standing) for id, standing in others.items())
    if result.outcome.status != "fail" and (not others or result.known is not None):
        yield "", "", changes.standing_of(result)


class Summary:
    def __init__(self, run: Run, against: Run | None = None) -> None:
        self.comparison = compare(run, against) if against else None
        self.run = self.comparison.run if self.comparison else run
        self.grid = Grid(self.run)
        self.upgrade = Upgrade(self.grid)
        self.findings = sorted(run.findings, key=lambda finding: finding.kind not in LOCATED)
        self.tones = Counter(map(tone_of, run.results))
        self.tested = self.tones["pass"] + self.tones["fail"] + self.tones["known"]
        self.tables = sorted(self.grid.tables.values(), key=lambda table: table.urgency)

    @cached_property
    def verdict(self) -> Phrase:
        """The run's result, in one sentence."""
        run = self.run
        located = [finding for finding in self.findings if finding.kind in LOCATED]
        body = self._matrix_verdict() if run.command == "run" else self._search_verdict(located)
        if run.command == "run" and located:
            body += ("; found ", *_located(located))
        if run.state in _STATES:
            return (f"{_STATES[run.state]}; so far ", *body, ".")
        first = body[0]
        return (first[:1].upper() + first[1:] if isinstance(first, str) else first, *body[1:], ".")

    def _search_verdict(self, located: Sequence[Finding]) -> Phrase:
        if self.run.reduction:
            return reduction.claim(self.run, self.run.reduction)
        if self.run.command == "diverge":
            return self._diverge_verdict(located)
        if located:
            return ("found ", *_located(located))
        if explained := [finding for finding in self.findings if finding.is_explained]:
            return _explained(explained, len(self.findings))
        if len(self.findings) == 1:
            return ("no change was located: ", *claim(self.findings[0]))
        return ("no change was located",)

    def _diverge_verdict(self, located: Sequence[Finding]) -> Phrase:
        if len(self.findings) == 1:
            return claim(self.findings[0])
        total = count(len(self.findings), "cell")
        if located:
            return (f"{len(located)} of {total} differ; in the first, ", *claim(located[0]))
        agreeing = sum(finding.kind == "no_failure" for finding in self.findings)
        return (f"no difference was found; {agreeing} of {total} agree",)

    def _matrix_verdict(self) -> Phrase:
        tones, results = self.tones, self.run.results
        builds = list(dict.fromkeys(b for t in self.grid.tables.values() for b in t.builds))
        where: Phrase = (Code(builds[0]),) if len(builds) == 1 else (f"{len(builds)} builds",)
        noun = "cell" if len(builds) == 1 else "result"
        total = count(len(results), noun)
        others = (
            (sum(result.change == "fixed" for result in results), "fixed"),
            (tones["known"], "failed as expected"),
            (tones["skip"], "skipped"),
            (tones["error"], "not run because of errors"),
        )
        aside = ", ".join(f"{n:,} {what}" for n, what in others if n)
        aside = aside and f" ({aside})"
        if tests := suites.tally(results):
            aside += f"; tests: {tests}"
        if not self.tested:
            return (f"no cell was tested{aside}",)
        if tones["fail"]:
            changes = [result.change for result in results if tone_of(result) == "fail"]
            new = changes.count("new") + changes.count("changed")
            news = f", {f'{new:,}' if new else 'none'} of them new" if any(changes) else ""
            return (f"{tones['fail']:,} of {total} failed on ", *where, news, aside)
        every = tones["pass"] == len(results) > 1
        lead = f"all {total}" if every else f"{tones['pass']:,} of {total}"
        return (f"{lead} passed on ", *where, aside)

    @cached_property
    def changes(self) -> Section:
        items = [*self._status_changes(), *self._metric_changes()]
        if not self.comparison:
            return Section("What changed", items)
        base = self.comparison.base
        for n, side in ((self.comparison.only_here, "this"), (self.comparison.only_there, "that")):
            if n:
                items.append((f"Only in {side} run: {count(n, 'cell')}",))
        if not items and self.run.results:
            items.append(("No cell differs",))
        theirs = [("That run found: ", Code(f.repro), ": ", *claim(f)) for f in base.findings]
        items += capped(theirs, MOST_ITEMS)
        return Section(f"Compared with run {base.id}", items or [("That run found nothing",)])

    def _status_changes(self) -> Iterator[Phrase]:
        for items in _news(self.grid).values():
            yield from self._items(items)

    def sheets(self, most: int) -> list[Sheet]:
        """The tables of tests and of metrics, each with at most so many rows."""
        tests = [suites.sheet(self.grid, table, most) for table in self.tables]
        return list(filter(None, [*tests, self.upgrade.sheet(most)]))

    @cached_property
    def answers(self) -> list[Section]:
        """What is told first, without the empty sections."""
        of_builds = (self.upgrade.patch_section(), self.upgrade.section())
        sections = (*of_builds, pins_section(self.run.pins), self.changes)
        return [section for section in sections if section.items]

    def _metric_changes(self) -> list[Phrase]:
        moves = [(r, name, *pair) for r in self.run.results for name, pair in r.moved.items()]
        moves.sort(key=lambda move: -size_of(move[2], move[3]))
        lines: list[Phrase] = [
            ("Metric ", Code(f"{name} {step(old, new)}"), ": ", *self._where([result]))
            for result, name, old, new in moves[:MOST_ITEMS]
        ]
        more = len(moves) - len(lines)
        return [*lines, (f"and {count(more, 'smaller move')}",)] if more else lines

    @cached_property
    def asides(self) -> list[Section]:
        """Sections for errors, skips, cells left out and notes, without the empty ones."""
        run = self.run
        sections = [
            Section(title, self._items(_reason(r) for r in run.results if r.outcome.status == s))
            for title, s in (("Errors, which are no verdict", "error"), ("Skipped", "skip"))
        ]
        stopped = self._items(
            _Item((Code(one_line(test.reason, 300)),), result, id)
            for result in run.results
            for id, test in result.outcome.tests.items()
            if test.status == "error"
        )
        sections.insert(0, Section("Tests without a verdict", stopped and [*stopped, UNRUN_ADVICE]))
        left_out: list[Phrase] = [
            (
                Code(repro),
                f", {count(len(cells), 'cell')}{' such as' if len(cells) > 1 else ''} ",
                Code(cell_text(cells[0].cell)),
                f": {reason}",
            )
            for (repro, reason), cells in grouped(
                run.left_out, lambda x: (x.repro, x.reason)
            ).items()
        ]
        notes: list[Phrase] = [(note,) for note in run.notes]
        if run.state not in ("finished", "running"):
            notes.append((Code(f"bisect resume {run.id}"), " goes on from here"))
        sections += [Section("Left out", capped(left_out, 5)), Section("Notes", capped(notes, 20))]
        return [section for section in sections if section.items]

    def _items(self, items: Iterable[_Item]) -> list[Phrase]:
        """One line for the items that have the same lead and repro."""
        groups = list(grouped(items, lambda item: (item.lead, item.result.repro)).values())
        lines: list[Phrase] = []
        for alike in groups[:MOST_ITEMS]:
            tests = suites.named(item.test for item in alike if item.test)
            where = self._where(list({id(item.result): item.result for item in alike}.values()))
            subject = (*tests, " of ", *where) if tests else where
            lines.append((*alike[0].lead, ": ", *subject))
        more = sum(map(len, groups[MOST_ITEMS:]))
        return [*lines, (f"and {count(more, 'more result')}",)] if more else lines

    def _where(self, results: Sequence[Result], *, cells: bool = True) -> Phrase:
        repro = results[0].repro
        builds = listed(map(Code, dict.fromkeys(map(self.grid.build_name, results))), 4)
        blocks = self.grid.tables[repro].space.describe((r.cell for r in results), 2)
        phrase: Phrase = (Code(repro), " on ", *builds)
        size = count(sum(block.cells for block in blocks), "cell")
        if not (cells and blocks[0].text):
            return (*phrase, f" ({size})") if results[0].cell else phrase
        some = "among" if blocks[0].among > blocks[0].cells else "with"
        texts = [part for block in blocks for part in (" or ", Code(block.text))][1:]
        return (*phrase, f" ({size} {some} ", *texts, ")")

    def entries(self, most: int, *, brief: bool = False) -> tuple[list[Entry], int]:
        """Findings, then the failures that have none, and how many more there are.

        With `brief`, what fails at both ends does not crowd out a located change.
        """
        if self.run.reduction:
            return reduction.entries(self.run, self.run.reduction), 0
        brief = brief and any(finding.kind in LOCATED for finding in self.findings)
        pairs = [(finding, self.grid.failure_in(finding)) for finding in self.findings]
        searched = {failure.letter for _, failure in pairs if failure}
        others = [failure for failure in self.grid.failures if failure.letter not in searched]
        others.sort(key=_is_old_news)
        entries = [self._finding_entry(*pair, brief) for pair in pairs[:most]]
        entries += map(self._failure_entry, others[: most - len(entries)])
        return entries, len(pairs) + len(others) - len(entries)

    def _finding_entry(
        self, finding: Finding, failure: LetteredFailure | None, brief: bool
    ) -> Entry:
        brief = brief and finding.kind == "always_failing"
        entry = brief_entry(finding) if brief else finding_entry(finding)
        if failure is None:
            return entry
        entry = replace(entry, title=(f"{failure.letter}: ", *entry.title))
        if brief:
            return entry
        # The finding's own rule says where it fails, unless other repros have the failure too.
        is_alone = {result.repro for result in failure.results} == {finding.repro}
        facts = self._failure_facts(failure, places=not (is_alone and finding.fails_when))
        headings = {fact.label for fact in entry.facts}  # no entry has two rows of one name
        more = [fact for fact in facts if fact.label not in headings]
        return replace(entry, facts=[*entry.facts[:1], *more, *entry.facts[1:]])

    def _failure_entry(self, failure: LetteredFailure) -> Entry:
        return Entry(
            title=(f"{failure.letter}: ", Code(headline(failure.signature))),
            facts=list(self._failure_facts(failure)),
            traceback=traceback_of(failure.signature),
            repeat=repeat.one_cell(self.run, failure.shown[0].result, failure.shown[0].test),
        )

    def _failure_facts(self, failure: LetteredFailure, *, places: bool = True) -> Iterator[Fact]:
        yield from in_notebook(failure.signature)
        if failure.tests:
            yield fact("tests", *suites.named(failure.tests, 5))
        by_repro = list(grouped(failure.results, lambda result: result.repro).items())
        rules = self.run.rules
        for repro, results in by_repro[:5]:
            keys = (f"{repro}/{each.signature.id}" for each in failure.shown)
            rule = next((rules[key] for key in keys if rules.get(key)), None)
            if places:
                yield fact("in", *self._where(results, cells=not rule))
            if rule:
                yield fact("fails when", Code(rule))
        if len(by_repro) > 5:
            yield fact("and in", *listed(Code(repro) for repro, _ in by_repro[5:]))
        ranks = sorted({rank for each in failure.shown for rank in each.signature.ranks})
        if ranks and any(len(outside(r.outcome)) > 1 for r in failure.results):
            yield fact("ranks", *listed(map(str, ranks)))
        if whys := dict.fromkeys(filter(None, (each.standing.known for each in failure.shown))):
            yield Fact("known", capped([(why,) for why in whys], 3))

    @property
    def footer(self) -> Phrase:
        run = self.run
        cells = sum(len(table.lines) for table in self.tables)
        reused = sum(result.outcome.cached for result in run.results)
        parts = [count(cells, "cell") if cells else "", f"{count(run.probes, 'probe')} run"]
        parts += [f"{count(reused, 'result')} reused" if reused else ""]
        parts += [duration(run.seconds) if run.seconds else ""]
        return ("Run ", Code(run.id), f": {', '.join(filter(None, parts))}")


def _explained(findings: Sequence[Finding], total: int) -> Phrase:
    """Of failures that no change brought."""
    if total > 1:
        return (f"found a place or a workaround for {len(findings)} of {count(total, 'finding')}",)
    workarounds = findings[0].diagnosis.workarounds
    cheapest: Phrase = ("; it passes with ", Code(workarounds[0].text)) if workarounds else ()
    return ("it ", *claim(findings[0]), *cheapest)


def _located(findings: Sequence[Finding]) -> Phrase:
    claims = list(dict.fromkeys(map(claim, findings)))
    phrase = tuple(span for said in claims[:2] for span in (" and a ", *said))[1:]
    more = f", and {len(claims) - 2} more" if len(claims) > 2 else ""
    return ("a ", *phrase, more)


def _is_old_news(failure: LetteredFailure) -> bool:
    standings = (each.standing for each in failure.shown)
    return not any(s.change in ("new", "changed") and not s.expected for s in standings)


def _reason(result: Result) -> _Item:
    return _Item((Code(one_line(result.outcome.reason, 400) or "no reason given"),), result)
