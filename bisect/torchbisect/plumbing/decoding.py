"""Bytes to text, for configs, scripts and logs alike.

The standard library tells Unicode's encodings by their first bytes, as JSON and YAML prescribe.
Statistical detectors take short, coloured or damaged UTF-8 for something else.
"""

import json

_STRAY_NULS = 4


def encoding_of(head: bytes) -> str:
    """The codec for a file that starts with `head`, which may end inside a character."""
    found = json.detect_encoding(head)
    # A rotated or damaged log starts with NULs too: a run looks like UTF-32, and one like UTF-16.
    stray = found in ("utf-16-le", "utf-16-be") and head.count(0) <= _STRAY_NULS
    return "utf-8" if stray or found in ("utf-32-le", "utf-32-be") else found


def decode(data: bytes) -> str:
    """A whole file's text. What is not Unicode is Windows-1252, which editors there call ANSI."""
    try:
        return data.decode(encoding_of(data))
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")
