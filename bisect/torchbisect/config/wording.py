"""Pieces of error messages."""

import difflib
from collections.abc import Iterable

from torchbisect_workers.redact import redact


def shown(text: object) -> str:
    """A user's text, quoted on one short line."""
    plain = redact(str(text)[:400])
    return repr(plain if len(plain) <= 80 else plain[:77] + "...")


def nearest(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str | None:
    folded = {choice[:80].lower(): choice for choice in list(choices)[:2000]}
    matches = difflib.get_close_matches(word[:80].lower(), folded, n=1, cutoff=cutoff)
    return folded[matches[0]] if matches else None


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence with the nearest choice, or else all of them."""
    names = list(dict.fromkeys(choices))
    if near := nearest(word, names):
        return f"Did you mean {shown(near)}?"
    if not names:
        return "There are none."
    return f"Choose from: {', '.join(names[:30])}{', ...' if len(names) > 30 else ''}."
