"""A run as GitHub's Markdown.

Quoted text goes in code spans and fences, because GitHub finds mentions and issue numbers even
in escaped text, and leaves only code alone.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torchbisect.model.records import Run
from torchbisect.model.text import defuse, excerpt, one_line, plain
from torchbisect.model.words import count
from torchbisect.reports import repeat
from torchbisect.reports.grid import Row, Table
from torchbisect.reports.outline import (
    Code,
    Entry,
    Fact,
    Link,
    Mark,
    Outline,
    Phrase,
    Section,
    Sheet,
    Span,
    capped,
)
from torchbisect.reports.summary import Summary

SHORTENED = "_Shortened to fit. `bisect show --format html` has everything._"
_ICONS = {"pass": "✅", "fail": "❌", "known": "⚠️", "error": "❗", "unrun": "❗", "skip": "⏭️"}
# A word that means nothing to Markdown or GitHub. `GH-1` and `www.` would become links.
_INERT = re.compile(
    r"(?!.*(?:[a-z]-\d|www\.))[(\"']*(?:[^\W_]+(?:[-.,'/][^\W_]+)*%?)?[)\"'.,;:?]*", re.IGNORECASE
)


@dataclass(frozen=True)
class Detail:
    rows: int
    entries: int
    lines: int  # of a traceback, diff or list of commits


DETAILS = (Detail(25, 30, 80), Detail(25, 20, 24), Detail(20, 15, 0), Detail(8, 4, 0))


def render_markdown(run: Run, against: Run | None = None, limit: int | None = None) -> str:
    """The report in at most `limit` bytes, dropping the least useful parts first.

    Empty if nothing fits.
    """
    summary = Summary(run, against)
    for detail in DETAILS:
        blocks = [defuse(block) + "\n" for block in _blocks(summary, detail) if block]
        text = "\n".join(blocks if detail is DETAILS[0] else [*blocks, SHORTENED + "\n"])
        if limit is None or len(text.encode()) <= limit:
            return text
    assert limit is not None
    # Whole blocks only, so that no fence or table is left open.
    room, kept = limit - len(SHORTENED) - 1, []
    for block in blocks:
        if (room := room - len(block.encode()) - 1) < 0:
            break
        kept.append(block)
    return "\n".join([*kept, SHORTENED + "\n"]) if kept else ""


def render_outline(outline: Outline) -> str:
    blocks = [
        f"### {as_markdown(outline.title)}",
        *map(_sheet, outline.sheets),
        *(block for entry in outline.entries for block in _entry(entry, DETAILS[0].lines)),
        *map(_section, outline.sections),
        f"<sub>{as_markdown(outline.footer)}</sub>",
    ]
    return "\n".join(defuse(block) + "\n" for block in blocks if block)


def _blocks(summary: Summary, detail: Detail) -> Iterator[str]:
    yield f"### {as_markdown(summary.verdict)}"
    yield from map(_section, summary.answers)
    entries, more = summary.entries(detail.entries, brief=True)
    tables = [_table(table, detail.rows) for table in summary.tables[: detail.entries]]
    if unshown := len(summary.tables) - len(tables):
        tables.append(f"And {count(unshown, 'more repro')}.")
    tables += map(_sheet, summary.sheets(min(detail.rows, 15))[: detail.entries])
    told = [block for entry in entries for block in _entry(entry, detail.lines)]
    if more:
        told.append(f"And {count(more, 'more failure')}.")
    yield from [*tables, *told] if summary.run.command == "run" else [*told, *tables]
    yield from map(_section, summary.asides)
    command = Code(repeat.line(summary.run.argv))
    yield f"<sub>{as_markdown((*summary.footer, '. ', command))}</sub>"


def _code(text: str) -> str:
    text = one_line(text, 600)
    if not text:
        return ""
    ticks = _ticks(text, 1)
    return f"{ticks} {text} {ticks}" if "`" in text else f"`{text}`"


def _ticks(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def _prose(text: str) -> str:
    """A sentence as Markdown. It may quote anything, so each word that could be markup is code."""
    said = [w if _INERT.fullmatch(w) else _word(w) for w in one_line(text, 1000).split()]
    if not said:
        return " " if text else ""
    start, end = (" " if edge.isspace() else "" for edge in (text[0], text[-1]))
    return start + " ".join(said) + end


def _word(word: str) -> str:
    core = word.rstrip(".,;:")
    return _code(core) + word[len(core) :]


def _spans(phrase: Phrase) -> Iterator[Span]:
    """The phrase's spans, with text in backticks made `Code` so that commands stay whole."""
    for span in phrase:
        if isinstance(span, str):
            parts = re.split("`([^`]+)`", plain(span))
            yield from (Code(part) if i % 2 else part for i, part in enumerate(parts))
        else:
            yield span


def as_markdown(phrase: Phrase) -> str:
    text = ""
    for span in _spans(phrase):
        if isinstance(span, Link):
            part = f"[{_prose(span.text)}]({plain(span.url)})"
        else:
            part = _code(span.text) if isinstance(span, Code) else _prose(span)
        if text.endswith("`") and part.startswith("`"):  # touching spans would read as one
            text += " "
        text += part
    return text


def _section(section: Section) -> str:
    items = "\n".join(f"- {as_markdown(item)}" for item in section.items)
    return items and f"**{_prose(section.title)}**\n\n{items}"


def _entry(entry: Entry, lines: int) -> Iterator[str]:
    yield f"#### {as_markdown(entry.title)}"
    if entry.printed:
        yield fence(excerpt(entry.printed.text, 20), "text")
    yield fact_list(entry.place)
    if entry.context and lines:
        yield fence(excerpt(entry.context.text, lines), entry.context.language)
    yield fact_list(entry.facts)
    for listing in (entry.traceback, entry.diff):
        if listing and lines:
            yield fold(listing.title, fence(excerpt(listing.text, lines), listing.language))
    if entry.commits and lines:
        commits = "\n".join(f"- {as_markdown(commit)}" for commit in capped(entry.commits, lines))
        yield fold(count(len(entry.commits), "commit") + " in the range", commits)
    if entry.repeat:
        yield fence(plain(entry.repeat), "sh")
    if entry.next:
        yield from ("Next:", fence(plain("\n".join(entry.next)), "sh"))


def fact_list(facts: Sequence[Fact]) -> str:
    told = []
    for fact in facts:
        gap = " " if len(fact.lines) == 1 else "\n  - "
        told.append(
            f"- **{fact.label.capitalize()}:**{gap}{gap.join(map(as_markdown, fact.lines))}"
        )
    return "\n".join(told)


def fence(text: str, language: str) -> str:
    ticks = _ticks(text, 3)
    return f"{ticks}{language}\n{text}\n{ticks}"


def fold(title: str, block: str) -> str:
    return f"<details><summary>{title}</summary>\n\n{block}\n\n</details>"


def _table(table: Table, most: int) -> str:
    rows, hidden = table.rows(most)
    head = [_code(table.repro), "cells", *map(_code, table.builds)]
    lines = [head, ["---", "--:", *("---" for _ in table.builds)]]
    lines += [[_name(row), row.block.size, *map(_mark, row.marks)] for row in rows]
    text = table_of(lines)
    return f"{text}\n\nAnd {count(hidden, 'more cell')}." if hidden else text


def _sheet(sheet: Sheet) -> str:
    lines = [list(map(_code, sheet.head)), ["---"] * len(sheet.head)]
    lines += [
        [_mark(c) if isinstance(c, Mark) else as_markdown(c) for c in row] for row in sheet.rows
    ]
    return "\n\n".join(filter(None, (table_of(lines), as_markdown((sheet.more,)))))


def table_of(lines: Sequence[Sequence[str]]) -> str:
    cells = ((cell.replace("|", r"\|") for cell in line) for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


def _name(row: Row) -> str:
    return "all others" if row.rest else _code(row.block.text) or "all"


def _mark(mark: Mark) -> str:
    text = f"**{mark}**" if mark.tone == "fail" else str(mark)
    return f"{_ICONS.get(mark.tone, '')} {text}".strip().replace(" ", "&nbsp;")
