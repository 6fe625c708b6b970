"""What a report says, before it has a format. The terminal, Markdown and HTML all draw this."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from torchbisect_workers.redact import without_credentials

_WORDS = {"fail": "FAIL", "error": "ERROR", "unrun": "not run", "none": "-"}


@dataclass(frozen=True)
class Code:
    """A name or message that is quoted as it is."""

    text: str


@dataclass(frozen=True)
class Link:
    text: str
    url: str


Span = str | Code | Link
Phrase = tuple[Span, ...]
# What a fact is about. A bug report tells the first two, each in its own section.
Topic = Literal["bug", "cause", "search"]


@dataclass(frozen=True)
class Fact:
    label: str
    lines: Sequence[Phrase]
    topic: Topic = "search"


@dataclass(frozen=True)
class CodeBlock:
    title: str
    text: str
    language: str = "text"


@dataclass(frozen=True)
class Entry:
    """One item of a report: a finding or a failure."""

    title: Phrase
    facts: Sequence[Fact]
    place: Sequence[Fact] = ()  # told first
    context: CodeBlock | None = None
    traceback: CodeBlock | None = None
    diff: CodeBlock | None = None
    commits: Sequence[Phrase] = ()
    repeat: str = ""
    printed: CodeBlock | None = None
    next: Sequence[str] = ()


@dataclass(frozen=True)
class Section:
    title: str
    items: Sequence[Phrase]


@dataclass(frozen=True)
class Mark:
    tone: str
    letter: str = ""

    def __str__(self) -> str:
        return f"{_WORDS.get(self.tone, self.tone)} {self.letter}".rstrip()


@dataclass(frozen=True)
class Sheet:
    """A small table, whose first column names each row."""

    head: Sequence[str]
    rows: Sequence[Sequence[Phrase | Mark]]
    more: str = ""  # what is left out


@dataclass(frozen=True)
class Outline:
    """A whole report that is not one run's, in the order of its parts."""

    title: Phrase
    sheets: Sequence[Sheet]
    entries: Sequence[Entry]
    sections: Sequence[Section]
    footer: Phrase


def fact(label: str, *spans: Span, topic: Topic = "search") -> Fact:
    return Fact(label, [spans], topic)


def link(text: str, url: str | None) -> Span:
    """A link if the address is a web page that every format can hold, else just the text."""
    url = without_credentials(url or "")
    return Link(text, url) if re.fullmatch(r"https?://[\w./%+=?&:~#-]+", url, re.A) else Code(text)


def listed(spans: Iterable[Span], most: int = 8) -> Phrase:
    every = list(spans)
    shown = every if len(every) <= most + 1 else every[:most]
    phrase = tuple(part for span in shown for part in (", ", span))[1:]
    return phrase if shown is every else (*phrase, f" and {len(every) - most:,} more")


def capped(lines: Sequence[Phrase], most: int) -> list[Phrase]:
    if len(lines) <= most + 1:
        return list(lines)
    return [*lines[:most], (f"and {len(lines) - most:,} more",)]


def words(phrase: Phrase) -> str:
    return "".join(span if isinstance(span, str) else span.text for span in phrase)


def urls(phrase: Phrase) -> list[str]:
    return [span.url for span in phrase if isinstance(span, Link)]
