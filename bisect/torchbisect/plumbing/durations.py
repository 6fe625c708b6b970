"""Lengths of time as people type them, in flags and in the config."""

import math
import re

_UNITS = {"": 1, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_DIGITS = r"\d+(?:_\d+)*"
_NUMBER = rf"(?:{_DIGITS}(?:\.{_DIGITS}|\.(?!\.))?|\.{_DIGITS})(?:e[+-]?{_DIGITS})?"
_PART = re.compile(rf"({_NUMBER}) *([a-z]*) *")


def parse(text: str, *, strict: bool = False) -> float | None:
    """The seconds in `90`, `1e3`, `45m` or `1h30m`. None unless it is a finite time above 0.

    `strict` refuses what other tools read in other ways: a sign, no unit, and `m`, their month.
    """
    text = text.strip().lower()
    at = 1 if text.startswith("+") and not strict else 0
    parts = []
    while part := _PART.match(text, at):
        parts.append(part.groups())
        at = part.end()
    units = _UNITS.keys() - {"", "m"} if strict else _UNITS.keys()
    if at < len(text) or any(unit not in units for _, unit in parts):
        return None
    total = sum(float(number) * _UNITS[unit] for number, unit in parts)
    return total if 0 < total < math.inf else None
