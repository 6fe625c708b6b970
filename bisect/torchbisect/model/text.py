"""Makes text from repros, logs and commit messages safe to show, and spells numbers and times."""

import re
from datetime import datetime, timezone

from torchbisect.model.records import MetricValue, Run, Signature
from torchbisect_workers.redact import redact

_ESCAPES = re.compile(
    r"\x1b\[[0-?]*[ -/]*[@-~]"  # colours and cursor moves
    r"|\x1b[\]PX^_][^\x07\x1b\n]*(?:\x07|\x1b\\)"  # titles, links and the clipboard
)
_LINE_END = re.compile(r"\r+\n?|[\x85\u2028\u2029]")
_UNUSUAL = re.compile(r"[^\t\n -~]")
# The Actions runner trims a line before it looks for `::`, and finds `##[` anywhere.
_COMMAND_START = re.compile(r"^([^\S\n]*):(?=:)", re.MULTILINE)
_COMMAND_ANYWHERE = re.compile(r"##(?=[a-z]*\[)")
_RULE = re.compile(r"[\W_]*")


def plain(text: str) -> str:
    """Text with no terminal escapes, invisible characters, credentials or workflow commands."""
    text = _LINE_END.sub("\n", _ESCAPES.sub("", text))
    return defuse(redact(_UNUSUAL.sub(_visible, text)))


def defuse(text: str) -> str:
    """Break CI log commands. Needed again after wrapping or joining, which can form new ones."""
    return _COMMAND_ANYWHERE.sub("## ", _COMMAND_START.sub(r"\1: ", text))


def _visible(match: re.Match[str]) -> str:
    char = match[0]
    if char.isprintable():
        return char
    return " " if char.isspace() else char.encode("unicode_escape").decode()


def one_line(text: str, limit: int | None = None) -> str:
    text = " ".join(plain(text).split())
    return text if limit is None or len(text) <= limit else text[: limit - 3] + "..."


def excerpt(text: str, lines: int, width: int = 400) -> str:
    """A long text's start and, mostly, its end, where a traceback or log says what happened."""
    every = plain(text).strip("\n").split("\n")
    if len(every) > lines + 1:
        head = lines // 4
        gap = f"[{len(every) - lines} lines left out]"
        every = [*every[:head], gap, *every[head - lines :]]
    return "\n".join(line if len(line) <= width else line[: width - 3] + "..." for line in every)


def headline(signature: Signature, limit: int = 200) -> str:
    """`Type: message`, with the first line of the message that says something."""
    lines = [line for line in plain(signature.message).split("\n") if not _RULE.fullmatch(line)]
    first = lines[0].strip() if lines else ""
    if len(lines) > 1 and _runs_on(first, lines[1].strip()):
        first += " " + lines[1]
    if signature.type and not first.startswith(signature.type):
        first = f"{signature.type}: {first}" if first else signature.type
    return one_line(first or signature.kind, limit)


def _runs_on(line: str, following: str) -> bool:
    wrapped = len(line) >= 60 and line[-1].isalpha() and following[:1].islower()
    return wrapped or line.endswith(":")


def number(value: MetricValue, digits: int = 6) -> str:
    return value if isinstance(value, str) else f"{value:.{digits}g}"


def step(before: MetricValue, after: MetricValue) -> str:
    """Two values, with as many digits as it takes to tell them apart."""
    digits = next((n for n in range(6, 18) if number(before, n) != number(after, n)), 6)
    text = f"{number(before, digits)} -> {number(after, digits)}"
    return f"{text} ({change})" if (change := percent(before, after)) else text


def percent(before: MetricValue, after: MetricValue) -> str:
    """The change with its sign. Empty if it has no size, or is too small to show."""
    if isinstance(before, str) or isinstance(after, str) or not before:
        return ""
    change = (after - before) / abs(before) * 100
    return f"{change:+.{1 if abs(change) < 100 else 0}f}%" if abs(change) >= 0.1 else ""


def size_of(old: MetricValue, new: MetricValue) -> float:
    """How large a move is, for telling the largest first."""
    if isinstance(old, str) or isinstance(new, str) or not old:
        return float("inf")
    return abs((new - old) / old)


def timestamp(run: Run) -> str:
    return f"{datetime.fromtimestamp(run.started, timezone.utc):%Y-%m-%dT%H:%M:%SZ}"


def day(run: Run) -> str:
    return timestamp(run).partition("T")[0]


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"
