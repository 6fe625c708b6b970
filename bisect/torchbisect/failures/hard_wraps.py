"""Joins the lines that a terminal or a pager broke at its right edge."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice, pairwise

_NARROWEST = 60
_MOST_WIDER = 100  # lines
_USUAL_WIDTHS = (80, 120)  # at which one broken word is proof enough
_NEW_LINE = re.compile(
    r"""\s*(?:\[(?:rank|default) ?\d+\]|Traceback \(|File ["/~]|frame #\d|```|[>|│] |[\^~ ]+$)"""
    r"|[\w.]{,200}[A-Z]\w{,100}(?:Error|Exception)(?::|$)"
    r"|\[?\d{4}-\d\d-\d\d|\[?[IWE]\d{3,4} |\(\w+ pid="
    r"|terminate called|During handling|The above exception|\s*$"
)
_WORD_GOES_ON = re.compile(r"[\w/.]\n[a-z0-9_/]")
_BORDER = re.compile(r"(?:[=*_-]{8}|[│╮╯|^~]|  )$")


def unwrapped(block: str) -> str:
    """The text with its hard-wrapped lines made whole.

    A width counts where no line goes past it, and several that reach it end inside a word.
    """
    lines = block.split("\n")
    whole = _unwrapped(lines)
    if whole is None and " \n" in block:  # the lines may have been padded since
        whole = _unwrapped(list(map(str.rstrip, lines)))
    return block if whole is None else whole


def _unwrapped(lines: list[str]) -> str | None:
    lengths = list(map(len, lines))
    counts = Counter(lengths)
    widths = (n for n in counts if n >= _NARROWEST and (counts[n] > 1 or n in _USUAL_WIDTHS))
    for width in sorted(widths, reverse=True)[:3]:
        if sum(count for n, count in counts.items() if n > width) > _MOST_WIDER:
            break
        # A page's prose may be wider than the log that it quotes.
        stretches = [s for s in _stretches(lengths, width) if _is_wrapped(lines, lengths, s, width)]
        for stretch in reversed(stretches):
            lines[stretch] = _joined(lines[stretch], width)
        if stretches:
            return "\n".join(lines)
    return None


def _stretches(lengths: list[int], width: int) -> Iterator[slice]:
    wider = [at for at, n in enumerate(lengths) if n > width]
    for before, after in pairwise([-1, *wider, len(lengths)]):
        yield slice(before + 1, after)


def _is_wrapped(lines: list[str], lengths: list[int], stretch: slice, width: int) -> bool:
    full = (at for at in range(stretch.start, stretch.stop - 1) if lengths[at] == width)
    if width not in lengths[stretch]:
        return False
    pairs = [(lines[at], lines[at + 1]) for at in islice(full, 40)]
    broken = [(a, b) for a, b in pairs if _goes_on(a, b) and _WORD_GOES_ON.match(f"{a[-1]}\n{b}")]
    rests = {_opening(rest) for _, rest in broken}
    if width in _USUAL_WIDTHS and max(lengths) == width:
        return bool(rests)
    return len(rests) > 1 and 3 * len(broken) >= len(pairs)


def _joined(lines: list[str], width: int) -> list[str]:
    whole = [[line] for line in lines[:1]]
    for previous, line in pairwise(lines):
        # Copying from a terminal drops a space in the last column.
        lost_space = len(previous) == width - 1 and line[:1].islower()
        if (len(previous) == width or lost_space) and _goes_on(previous, line):
            whole[-1].append(f" {line}" if lost_space else line)
        else:
            whole.append([line])
    return ["".join(parts) for parts in whole]


def _goes_on(line: str, following: str) -> bool:
    if _NEW_LINE.match(following) or _BORDER.search(line[-8:]):
        return False
    return _opening(line) != _opening(following)


def _opening(line: str) -> str:
    return re.sub(r"\d+", "0", line[:12])[:4]
