"""Finds the secrets in a Python script's strings and comments, and errs towards masking."""

import io
import re
import tokenize
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from torchbisect_workers.redact import RANDOM, Span, is_setting, looks_secret, names_credential

_OPENING = re.compile(r"""([A-Za-z]*)("{3}|'{3}|["'])""")
_ESCAPE = re.compile(r"(?s)\\(?:N\{[^}]{,90}\}|x\w\w|u\w{4}|U\w{8}|.)")
_IN_FIELD = re.compile(r"""'([^'"{}\\]*)'|"([^'"{}\\]*)\"""")
_NAME = re.compile(r"[\w.-]{1,80}")
_OPAQUE = re.compile(r"[\w.~+/=|-]{8,}")
# A flag, a variable's name, a prompt, a file or a URL.
_NO_SECRET = re.compile(r"-[\w-]+|[A-Z_]+|.*[:?=] *|[\w/.-]+\.[a-z]{2,11}|\w+://.*")


class Token(NamedTuple):
    kind: int
    start: int
    end: int
    text: str


def statements(source: str) -> list[list[Token]] | None:
    """The tokens of each logical line, with an f-string as one. None if it is no Python."""
    lines = io.StringIO(source, newline="").readlines()
    offsets = [0, *accumulate(map(len, lines)), len(source)]
    found: list[list[Token]] = [[]]
    opened: list[int] = []
    try:
        for token in tokenize.generate_tokens(iter([*lines, ""]).__next__):
            start, end = (offsets[row - 1] + column for row, column in (token.start, token.end))
            kind, name = token.type, tokenize.tok_name[token.type]
            if name.endswith("STRING_START"):  # from Python 3.12 on
                opened.append(start)
            elif name.endswith("STRING_END"):
                kind, start = tokenize.STRING, opened.pop()
            elif kind == tokenize.ERRORTOKEN and token.string in ("'", '"'):
                return None
            if kind == tokenize.NEWLINE:
                found.append([])
            elif not opened and token.string.strip():
                found[-1].append(Token(kind, start, end, source[start:end]))
    except (tokenize.TokenError, SyntaxError):
        return None
    return found


def contents(token: Token) -> list[Span]:
    """The parts of a comment or a string that are free text: not quotes, nor an f-string's code."""
    if token.kind == tokenize.COMMENT:
        return [Span(token.start + 1, token.end)]
    if token.kind != tokenize.STRING or not (opening := _OPENING.match(token.text)):
        return []
    start, end = opening.end(), len(token.text) - len(opening[2])
    parts, depth = [], 0
    has_fields = not set(opening[1].lower()).isdisjoint("ft")
    for brace in re.finditer(r"[{}]", token.text if has_fields else ""):
        if depth:
            inner = _IN_FIELD.finditer(token.text, start, brace.start())
            parts += [found.span(found.lastindex or 0) for found in inner]
        else:
            parts.append((start, brace.start()))
        depth, start = max(0, depth + (1 if brace[0] == "{" else -1)), brace.end()
    parts.append((start, end))
    return [Span(token.start + a, token.start + b) for a, b in parts if a < b]


def clipped(source: str, secret: Span, part: Span) -> Span:
    """What a mask may replace of a secret in this part of a string: never half of an escape."""
    start, end = max(secret.start, part.start), min(secret.end, part.end)
    near = max(part.start, start - 100)
    while near > part.start and source[near - 1] == "\\":
        near -= 1
    for escape in _ESCAPE.finditer(source, near, min(part.end, end + 100)):
        if escape.start() < end and start < escape.end():
            start, end = min(start, escape.start()), max(end, escape.end())
    return Span(start, end)


def suspects(source: str, statement: Sequence[Token]) -> Iterator[Span]:
    """The texts that could be secrets, if the statement names a credential or a login."""
    names = [token.text.strip("\"'") for token in statement]
    fields = [field for name in names for field in re.findall(r"\{([\w.]+)", name)]
    is_named = any(_is_credential(name) for name in (*names, *fields) if _NAME.fullmatch(name))
    words = (word for name in names for word in re.findall(r"\w+", name))
    if not is_named and not any(map(_is_hint, words)):
        return
    for at, token in enumerate(statement):
        for part in contents(token):
            text = source[part.start : part.end]
            is_opaque = _OPAQUE.fullmatch(text) and not is_setting(text) and not _is_label(text)
            is_plain = is_named and token.kind == tokenize.STRING and _may_be_password(text)
            if is_opaque or (is_plain and not _has_other_use(names, at)):
                yield part
            elif not is_setting(text):
                yield from (Span(*run.span()) for run in RANDOM.finditer(source, *part[:2]))


def _is_credential(name: str) -> bool:
    return names_credential(name) or name.lower() in ("login", "auth", "pwd") or name == "TOKEN"


def _is_hint(name: str) -> bool:
    """Whether it may name a credential, though a model has keys and tokens too."""
    return looks_secret(name, "") or name.lower().endswith(("key", "login", "authorization"))


def _is_label(text: str) -> bool:
    """Whether it only names something, as `--api-key`, `HF_TOKEN` and `config.json` do."""
    is_name = re.fullmatch(r"[A-Za-z_ -]+", text) and any(map(_is_hint, re.split("[ -]", text)))
    return bool(is_name or _NO_SECRET.fullmatch(text))


def _may_be_password(text: str) -> bool:
    is_path = "/" in text and is_setting(text)
    return len(text.strip()) >= 4 and "\n" not in text and not is_path and not _is_label(text)


def _has_other_use(names: Sequence[str], at: int) -> bool:
    """Whether the string is a key, a word of a command, or given to a name such as `help`."""
    opener, name, before = ["", "", "", *names[max(0, at - 3) : at]][-3:]
    after = names[at + 1] if at + 1 < len(names) else ""
    is_key = (before, after) == ("[", "]") or (before in ("{", ",") and after == ":")
    is_command = "login" in names[at + 1 : at + 5] and before in ("[", ",")
    is_keyword = before in ("=", ":") and opener in ("(", "{", ",") and names[1:2] != [","]
    is_other = name != "default" and not _is_credential(name) and not _is_hint(name)
    return is_key or is_command or (is_keyword and is_other)
