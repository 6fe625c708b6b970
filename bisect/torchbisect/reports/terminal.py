"""A run on the terminal. Lines are laid out here so that links and commands stay whole."""

import textwrap
from collections.abc import Iterable, Iterator, Sequence

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from torchbisect.model.records import Run
from torchbisect.model.text import defuse, excerpt, one_line, plain
from torchbisect.model.words import count
from torchbisect.reports.grid import Row, Table
from torchbisect.reports.outline import Entry, Mark, Outline, Phrase, Section, Sheet, urls, words
from torchbisect.reports.summary import Summary

MOST_ROWS = 30
MOST_SHEET_ROWS = 15
MOST_ENTRIES = 30
_LABEL = 14
_STYLES = {
    "fail": "bold red",
    "error": "magenta",
    "unrun": "magenta",
    "known": "yellow",
    "pass": "green",
}
_DIFF_STYLES = {"+": "green", "-": "red", "@": "cyan"}


def print_run(run: Run, console: Console, against: Run | None = None) -> None:
    _print(_blocks(Summary(run, against), _width(console)), console)


def print_outline(outline: Outline, console: Console) -> None:
    width = _width(console)
    blocks = [
        _wrap(words(outline.title), width, style="bold"),
        *(_sheet(sheet, width) for sheet in outline.sheets),
        *(_entry(entry, width) for entry in outline.entries),
        *(_section(section, width) for section in outline.sections),
        _wrap(words(outline.footer), width, style="dim"),
    ]
    _print(blocks, console)


def _width(console: Console) -> int:
    return max(40, min(console.width, 120))


def _print(parts: Iterable[Iterator[Text]], console: Console) -> None:
    blocks = [lines for block in parts if (lines := list(block))]
    text = Text("\n\n").join(Text("\n").join(lines) for lines in blocks)
    # A console that is not UTF-8 must not lose the report over one character.
    safe = text.plain.encode(console.encoding, "replace").decode(console.encoding)
    console.print(Text(safe, spans=text.spans), soft_wrap=True)


def _blocks(summary: Summary, width: int) -> Iterator[Iterator[Text]]:
    yield _wrap(words(summary.verdict), width, style="bold")
    yield from (_section(section, width) for section in summary.answers)
    entries, more = summary.entries(MOST_ENTRIES, brief=True)
    tables = [_table(table, width) for table in summary.tables]
    tables += [_sheet(sheet, width) for sheet in summary.sheets(MOST_SHEET_ROWS)]
    told = [_entry(entry, width) for entry in entries]
    if more:
        told.append(_wrap(f"and {count(more, 'more failure')}", width))
    yield from [*tables, *told] if summary.run.command == "run" else [*told, *tables]
    for section in summary.asides:
        yield _section(section, width)
    yield _wrap(words(summary.footer), width, style="dim")


def _wrap(
    text: str, width: int, first: str = "", rest: str = "", style: str = ""
) -> Iterator[Text]:
    lines = textwrap.wrap(
        one_line(text),
        width,
        initial_indent=first,
        subsequent_indent=rest,
        break_long_words=False,
        break_on_hyphens=False,
    )
    for line in lines:
        yield Text(defuse(line), style)


def _section(section: Section, width: int) -> Iterator[Text]:
    if section.items:
        yield from _wrap(section.title, width, style="bold")
    for item in section.items:
        yield from _wrap(words(item), width, "  - ", "    ")


def _entry(entry: Entry, width: int) -> Iterator[Text]:
    yield from _wrap(words(entry.title), width, rest="   ", style="bold")
    if entry.printed:
        shown = excerpt(entry.printed.text, 40).split("\n")
        yield from (Text(), *(Text(f"    {line}") for line in shown), Text())
    for fact in entry.place:
        yield from _fact(fact.label, fact.lines, width)
    if entry.context:
        shown = excerpt(entry.context.text, 40).split("\n")
        lines = (Text(f"  {line}".rstrip(), "" if line[:1] == ">" else "dim") for line in shown)
        yield from (Text(), *lines, Text())
    for fact in entry.facts:
        yield from _fact(fact.label, fact.lines, width)
    if len(entry.commits) <= 10:
        yield from _fact("range", entry.commits, width)
    if entry.repeat:
        yield _labelled("repeat", plain(entry.repeat))
    if entry.diff:
        yield Text()
        for line in excerpt(entry.diff.text, 80).split("\n"):
            yield Text(f"  {line}".rstrip(), _DIFF_STYLES.get(line[:1], ""))
    if entry.diff and entry.next:
        yield Text()
    for at, command in enumerate(entry.next):
        yield _labelled("" if at else "next", plain(command))


def _fact(label: str, phrases: Sequence[Phrase], width: int) -> Iterator[Text]:
    for phrase in phrases:
        text = words(phrase)
        links = urls(phrase)
        lines = [] if links and len(phrase) == 1 else list(_wrap(text, width - _LABEL - 2))
        for line in [*(line.plain for line in lines), *map(plain, links)]:
            yield _labelled(label, line)
            label = ""


def _labelled(label: str, text: str) -> Text:
    return Text.assemble((f"  {label:<{_LABEL}}", "dim"), text)


def _table(table: Table, width: int) -> Iterator[Text]:
    rows, hidden = table.rows(MOST_ROWS)
    columns = [
        [Text(one_line(build), "bold"), *(_mark(row.marks[position]) for row in rows)]
        for position, build in enumerate(table.builds)
    ]
    widths = [max(text.cell_len for text in column) + 2 for column in columns]
    labels = _labels(table, rows, max(width - sum(widths), width // 2) - 2)
    indent = max(cell_len(line) for label in labels for line in label)
    yield from _wrap(table.repro, width, style="bold")
    for chunk in _chunks(widths, width - indent - 2):
        if chunk[0]:
            yield Text()
        for position, (first, *more) in enumerate(labels):
            line = Text.assemble("  ", (_pad(first, indent), "" if position else "dim"))
            for column in chunk:
                text = columns[column][position]
                line += Text.assemble("  ", text, " " * (widths[column] - 2 - text.cell_len))
            line.rstrip()
            yield line
            yield from (Text(f"  {rest}") for rest in more)
    if hidden:
        note = f"and {count(hidden, 'more cell')}; `bisect show --format html` has them all"
        yield from _wrap(note, width, "  ", "  ")


def _sheet(sheet: Sheet, width: int) -> Iterator[Text]:
    def text(cell: Phrase | Mark) -> Text:
        return _mark(cell) if isinstance(cell, Mark) else Text(one_line(words(cell)))

    lines = [[Text(one_line(name), "bold") for name in sheet.head]]
    lines += [[Text("  ") + text(name), *map(text, cells)] for name, *cells in sheet.rows]
    widths = [max(cell.cell_len for cell in column) + 2 for column in zip(*lines, strict=True)]
    indent = min(widths[0], max(width - sum(widths[1:]), width // 3))
    for chunk in _chunks(widths[1:], width - indent):
        for name, *cells in lines:
            if name.cell_len + 2 > indent:  # a long ID stays whole, on a line of its own
                yield name
                name = Text()
            line = name + " " * (indent - name.cell_len)
            for at in chunk:
                line += cells[at] + " " * (widths[at + 1] - cells[at].cell_len)
            line.rstrip()
            yield line
    yield from _wrap(sheet.more, width, "  ", "  ")


def _mark(mark: Mark) -> Text:
    return Text(str(mark), _STYLES.get(mark.tone, "dim"))


def _labels(table: Table, rows: Sequence[Row], room: int) -> list[list[str]]:
    """The lines that name the header and each row: a column per axis, if there is room."""
    axes = table.space.axes
    if not axes:
        return [[""] for _ in range(len(rows) + 1)]
    sizes = ["cells", *(row.block.size for row in rows)]
    lead = [size.rjust(max(map(len, sizes))) + "  " for size in sizes]
    room = max(10, room - len(lead[0]))
    grid = [list(axes), *([] if r.rest else [r.block.axis_text(a) for a in axes] for r in rows)]
    grid = [[one_line(text, 60) for text in line] for line in grid]
    widths = [max(cell_len(line[i]) for line in grid if line) for i in range(len(axes))]
    if sum(widths) + 2 * (len(axes) - 1) <= room:
        labels = [["  ".join(map(_pad, line, widths)) or "all others"] for line in grid]
    else:
        texts = ["with", *("all others" if row.rest else row.block.text or "any" for row in rows)]
        labels = [[line.plain for line in _wrap(text, room)] for text in texts]
    return [
        [size + first, *(" " * len(size) + line for line in more)]
        for size, (first, *more) in zip(lead, labels, strict=True)
    ]


def _pad(text: str, width: int) -> str:
    return text + " " * (width - cell_len(text))


def _chunks(widths: Sequence[int], room: int) -> list[list[int]]:
    """The columns' positions, in groups that each fit the width. Each group is one table."""
    chunks: list[list[int]] = [[]]
    used = 0
    for position, width in enumerate(widths):
        if chunks[-1] and used + width > room:
            chunks.append([])
            used = 0
        chunks[-1].append(position)
        used += width
    return chunks
