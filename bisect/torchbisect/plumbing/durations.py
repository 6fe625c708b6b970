"""Lengths of time as people type them, in flags and in the config."""

import math
import re

_UNITS = {"": 1, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_DIGITS = r"\d+(?:_\d+)*"
_NUMBER = rf"(?:{_DIGITS}(?:\.{_DIGITS}|\.(?!\.))?|\.{_DIGITS})(?:e[+-]?{_DIGITS})?"
_PART = re.compile(rf"({_NUMBER}) *([a-z]*) *")


def parse(text: str) -> float | None:
    """The seconds in `90`, `1e3`, `45m` or `1h30m`. None unless it is a finite time above 0."""
    text = text.strip().lower().removeprefix("+")
    parts = _PART.findall(text)
    if _PART.sub("", text) or any(unit not in _UNITS for _, unit in parts):
        return None
    total = sum(float(number) * _UNITS[unit] for number, unit in parts)
    return total if 0 < total < math.inf else None
