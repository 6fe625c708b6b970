"""The one redactor, which keeps credentials out of logs, the store and reports.

A secret is found by its value, by its shape, or by the name that it is given to. Each pattern
begins at a fixed word and reads a bounded way past what it accepts, so time is linear.
"""

import os
import re
import string
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import cache, lru_cache
from typing import NamedTuple
from urllib.parse import quote

MASK = "****"
# Stands for a secret in a stored command. A shell fills it too, or stops if the variable is unset.
PLACEHOLDER = re.compile(r"\$\{([A-Za-z_]\w*)\?\}")

_SHORTEST_VALUE = 6  # masking "1" or "true" everywhere would only garble the text
_SHORTEST_PART = 4  # of a value, beside the `...` that shortened it
_REACH = 200  # characters on each side of a name that are read to judge its value

_USERINFO = re.compile(r"(?<=://)[^/\s@]+@")
_ELLIPSIS = re.compile(r"\.{3,}|…")
_NO_WORD = r"(?![A-Za-z][a-z]*\b)"
# Group 1 is the secret. NUL separates the words of a command.
_SHAPES = [
    (name, re.compile(pattern))
    for name, pattern in (
        ("URL_LOGIN", r"://(?!git@)([^/\s@\0]+(?:@[^/\s@\0\"',]+)*)@"),
        (
            "TOKEN",
            r"\b((?:gh[pousr]|hf|npm)_[A-Za-z\d]{30,}|github_pat_\w{30,}|A[KS]IA[A-Z\d]{16}\b"
            r"|(?:glpat-|sk-(?=[\w-]{,40}[A-Z\d])|[rs]k_live_|pypi-AgE|AIza)[\w-]{20,}"
            r"|xox[abposr]-[\w-]{10,}|(?<!-)eyJ[\w-]{10,}\.[\w-]{10,}\.[\w-]*)",
        ),
        ("WEBHOOK", r"(?:hooks\.slack\.com/services|discord\.com/api/webhooks)/([\w/-]{16,})"),
        ("LOGIN_TOKEN", r"login[ \0]([A-Za-z\d]{32,})"),
        ("BEARER_TOKEN", rf"[Bb]earer +{_NO_WORD}([\w.~+/=-]{{8,}})"),
        (
            "AUTHORIZATION",
            rf"(?:uthorization|UTHORIZATION)[\]\\\"':=, ]{{1,8}}(?i:basic|token|key|apikey) +"
            rf"{_NO_WORD}([\w.~+/=-]{{4,}})",
        ),
        (
            "CURL_PASSWORD",
            r"curl\b(?:\\\n|[^\n|]){,200}?[ \0\"'](?:-[a-zA-Z]{,4}u|--(?:proxy-)?user)"
            r"[ =\0\"',]{,4}[\w.@$-]{,80}:([^\s\0\"']+)",
        ),
        ("PASSWORD", r"[Aa]uth=?\([\"'][^\"'\n]{,80}[\"'], *[\"']([^\"'\n\0]+)"),
        (
            "PRIVATE_KEY",
            r"-----BEGIN [A-Z ]{,20}PRIVATE KEY[A-Z ]{,6}-----"
            r"((?:[^-\0]|-(?!----)){16,}(?=-----END)|(?:(?:\s|\\n){,9}[A-Za-z\d+/=]{16,})+)",
        ),
    )
]

# Any of these keeps a variable from probes. Hiding text takes more: see `is_secret`.
_SECRET_NAME = re.compile(
    r"TOKEN(?!IZER|S)|SECRET|PASSW|PASSPHRASE|CREDENTIAL|APIKEY|COOKIE|WEBHOOK|NETRC"
    r"|(?:^|_)(?:KEY|PASS|PAT|AUTH|DSN)(?:_|$)",
    re.IGNORECASE,
)
_CREDENTIAL_NAME = re.compile(
    r"(?i:passw(?:or)?d|passphrase|secret|credentials?|cookie"
    r"|(?:api|access|account|secret|private|license)_?key"
    r"|(?:api|access|auth|refresh|session|hf|hub)_?token|(?:db|admin|user|smtp)_?pass|_pwd)_?\d*$"
)
_INNOCENT_NAME = re.compile(
    r"(?i)(?:^|_)(?:(?:[be]os|pad|unk|mask|sep|cls|image|start|stop|end|next)_token|cache_key|no_)"
)
_NO_VALUE = re.compile(
    r"(?i:none|null|true|false|yes|off|str|bytes|bool)$|\$[A-Z_]+$|\$\(|<.*>$|\{.*\}$|%\(?\w*\)?s$"
    r"|\.\.\.$|--"
)
_TOKEN_VALUE = re.compile(r"(?![\d.e+-]+$)(?![A-Za-z][a-z]*$)[\w.~+/=:%|-]{8,}")
_RANDOM_VALUE = re.compile(r"(?=.*\d)(?=.*[A-Za-z])(?:[A-Za-z\d+=-]{16,}|(?=.*[A-Z])[\w+/=-]{32,})")

# The end of a name, and what joins it to a value: `=`, `: `, `"] = `, `: str = `, `", ` or a space.
_ASSIGNMENT = re.compile(
    r"(?=[ACKPSTackpst][AaEeIiOoRrUuWw])"  # only for speed
    r"(?i:pass(?:word|wd|phrase)?|pwd|secret|credentials?|cookie|token|key|pat|auth(?:orization)?"
    r"|sig(?:nature)?)(?:_?\d{1,3})?"
    r"(?P<joint>(?:\\?[\"']\]?)?(?:(?:: ?[\w\[\]| ]{1,30})? {,40}==?|:(?!:)) {,40}"
    r"|[\"'], ?| {1,9})"
    r"(?:[bfru]?(?P<quote>\\?(?:\"{3}|'{3}|[\"'])))?"
)
_BARE_VALUE = re.compile(r"(?:[^\s\"'`\\\0&;,]|,(?![\w-]{1,40}[=:]))*")
_REST_OF_LINE = re.compile(r"(?:[^\s\0]| (?![ #]))*")
_EXPRESSION = re.compile(r"[\[({*]|[A-Za-z_][\w.]*[\[(]|[A-Za-z_]+(?:\.[A-Za-z_]\w*)+$")
_NAME_CHARACTERS = string.ascii_letters + string.digits + "_-"
# In a command a value is a whole word, spaces and all, unless that word is a shell's `-c` script.
_WORD_ASSIGNMENT = re.compile(r"\0(?=(?:(-[\w-]+)[=\0]|(?<!-c\0)(?<!-\wc\0)([\w.]+)=)([^\0]+))")


class Span(NamedTuple):
    """Where a secret lies in a text, and what to call it."""

    start: int
    end: int
    name: str = "SECRET"


def looks_secret(name: str, value: str) -> bool:
    """Whether a variable might hold a secret, so that probes get it only if it is asked for."""
    return bool(_SECRET_NAME.search(name) or _USERINFO.search(value))


def is_secret(name: str, value: str) -> bool:
    """Whether to hide a value of this name. A model has tokens and keys too, so both count."""
    name = name.replace("-", "_")
    if len(value) < 3 or _NO_VALUE.match(value) or _INNOCENT_NAME.search(name):
        return False
    if re.fullmatch("[A-Z_]+", value) and looks_secret(value, ""):  # the name of a variable
        return False
    if _CREDENTIAL_NAME.search(name):
        return True
    if name.lower().rstrip("_0123456789").endswith("token") or name.endswith("_PASS"):
        return bool(_TOKEN_VALUE.fullmatch(value))
    is_suspect = looks_secret(name, "") or name.lower() == "authorization"
    return is_suspect and bool(_RANDOM_VALUE.fullmatch(value[:_REACH]))


def without_credentials(text: str) -> str:
    """Drop `user:password@` from every URL, which leaves the URLs usable."""
    return _USERINFO.sub("", text)


def redact(text: str, secrets: Iterable[str] = ()) -> str:
    """The text with a mask for each secret: those given, those known, and any that shows."""
    return masked(text, find(text, secrets))


def find(text: str, secrets: Iterable[str] = ()) -> list[Span]:
    """The places that `redact` masks. They may overlap."""
    # A mere word is hidden where it is assigned, and is innocent anywhere else.
    known = (value for value in list(_known()) if not _is_word(value))
    found = [span for value in {*secrets, *known} if value for span in _by_value(text, value)]
    return [*(_recent(text) if len(text) < 4000 else _by_pattern(text)), *found]


def masked(text: str, spans: Iterable[Span], mask: Callable[[Span], str] = lambda _: MASK) -> str:
    """The text with each span replaced. Spans that overlap share one mask."""
    merged: list[Span] = []
    for span in sorted(spans, key=lambda span: (span.start, -span.end)):
        if merged and span.start < merged[-1].end:
            merged[-1] = merged[-1]._replace(end=max(span.end, merged[-1].end))
        else:
            merged.append(span)
    parts, at = [], 0
    for span in merged:
        parts += [text[at : span.start], mask(span)]
        at = span.end
    return "".join([*parts, text[at:]])


def secrets_of(
    variables: Mapping[str, str],
    commands: Iterable[Sequence[str]] = (),
    pass_env: Collection[str] = (),
) -> list[str]:
    """The values to give `redact` for what a process with these variables and commands prints."""
    values = []
    for name, value in variables.items():
        is_passed, is_suspect = name in pass_env, looks_secret(name, "")
        # Either alone may be a mere setting, such as a backend's name or a folder.
        is_setting = _is_word(value) or value.startswith("/")
        is_likely = (is_passed and is_suspect) or ((is_passed or is_suspect) and not is_setting)
        if is_likely or is_secret(name, value):
            values.append(value)
    for words in [*commands, *([f"{name}={value}"] for name, value in variables.items())]:
        text, spans = _in_command(words)
        values += [value for s in spans if not _is_word(value := text[s.start : s.end])]
    return [value for value in dict.fromkeys(values) if len(value) >= _SHORTEST_VALUE]


def remember(value: str, name: str = "SECRET") -> str:
    """Hide this value in all that this process redacts from now on. Returns its variable's name.

    That is `name` in capitals, and numbered if it already means another value.
    """
    known = _known()
    if os.environ.get(name) == value:
        known[value] = name
    elif value not in known:
        name = free = re.sub(r"^(?=\d)|\W", "_", name.lstrip("-_"), flags=re.ASCII).upper()
        number = 1
        while free in known.values() or os.environ.get(free, value) != value:
            number += 1
            free = f"{name}_{number}"
        known[value] = free
    return known[value]


def placeholder(name: str) -> str:
    return f"${{{name}?}}"


def with_placeholders(words: Sequence[str]) -> list[str]:
    """A command to store or show, with `${NAME?}` for each secret. It remembers those secrets."""
    text, spans = _in_command(words)
    text = masked(text, spans, lambda s: placeholder(remember(text[s.start : s.end], s.name)))
    return text.split("\0")[1:]


def redact_words(words: Sequence[str]) -> list[str]:
    """A command to hash: the same whatever its secrets are, and unchanged if it has none."""
    return masked(*_in_command(words)).split("\0")[1:]


def redact_variables(variables: Mapping[str, str]) -> dict[str, str]:
    """As `redact_words`, for variables."""
    return {
        name: MASK if is_secret(name, value) else redact(value) for name, value in variables.items()
    }


@cache
def _known() -> dict[str, str]:
    """The secrets of this process, each with the name of its variable."""
    return {value: name for name, value in os.environ.items() if is_secret(name, value)}


def _is_word(value: str) -> bool:
    """Whether it is so short or plain that innocent text may have it too."""
    return len(value) < 8 or bool(re.fullmatch(r"[a-z_]{,14}", value))


def _in_command(words: Sequence[str]) -> tuple[str, list[Span]]:
    """The words as one text, with a NUL before each, and the secrets in that."""
    text = "".join(f"\0{word}" for word in words)
    whole = [
        Span(*found.span(3), found[1] or found[2])
        for found in _WORD_ASSIGNMENT.finditer(text)
        if is_secret(found[1] or found[2], found[3]) and not _is_hidden(found[3])
    ]
    return text, whole + find(text)


def _is_hidden(value: str) -> bool:
    return MASK in value or "${" in value


def _by_value(text: str, value: str) -> Iterator[Span]:
    """The value as it is, as `repr` or a URL spells it, and its ends on each side of a `...`."""
    for spelling in _spellings(value):
        head, tail = spelling[:_SHORTEST_PART], spelling[-_SHORTEST_PART:]
        if head not in text and tail not in text:
            continue
        yield from (Span(*found.span()) for found in re.finditer(re.escape(spelling), text))
        for dots in _ELLIPSIS.finditer(text):
            start, end = dots.span()
            if size := _overlap(text[max(0, start - len(spelling)) : start], spelling):
                yield Span(start - size, start)
            if size := _overlap(spelling, text[end : end + len(spelling)]):
                yield Span(end, end + size)


@cache
def _spellings(value: str) -> set[str]:
    return {value, repr(value)[1:-1], quote(value, safe="", errors="replace")}


def _overlap(left: str, right: str) -> int:
    """The length of the longest end of `left` that begins `right`, or 0 if it is too short."""
    head = right[:_SHORTEST_PART]
    at = left.find(head) if len(head) == _SHORTEST_PART else -1
    while at >= 0 and not right.startswith(left[at:]):
        at = left.find(head, at + 1)
    return len(left) - at if at >= 0 else 0


def _by_pattern(text: str) -> list[Span]:
    shaped = (Span(*m.span(1), name) for name, shape in _SHAPES for m in shape.finditer(text))
    spans = [span for span in shaped if not _is_hidden(text[span.start : span.end])]
    end = 0
    for found in _ASSIGNMENT.finditer(text):
        if found.start() >= end and (span := _assigned(text, found)):
            spans.append(span)
            end = span.end
    return spans


_recent = lru_cache(maxsize=4096)(_by_pattern)  # a report repeats its texts for every cell


def _assigned(text: str, found: re.Match[str]) -> Span | None:
    """The value after a name that `_ASSIGNMENT` found, if it is a secret."""
    joint, quote, start = found["joint"], found["quote"], found.end()
    line = text[max(0, found.start() - _REACH) : found.start("joint")].rpartition("\n")[2]
    before = line.rstrip(_NAME_CHARACTERS)
    name = line[len(before) :].replace("-", "_")
    is_flag = line.startswith("--", len(before))
    in_test_id = re.fullmatch(r"\w\[", before[-2:])  # which must still select that test
    if in_test_id or (joint.isspace() and not is_flag):
        return None
    is_query = joint == "=" and before.endswith(("?", "&", "&amp;"))
    in_shell = is_flag or is_query or (joint == "=" and name.isupper())
    pattern = _quoted_value(quote) if quote else _BARE_VALUE

    def value_of(pattern: re.Pattern[str], limit: int) -> str:
        value = match[0] if (match := pattern.match(text, start, limit)) else ""
        return value if quote else value.rstrip(",.:)]} ")

    value = value_of(pattern, start + _REACH)  # read whole only once it is accepted
    end = start + len(value)
    is_signed = is_query and len(value) >= 8 and not _NO_VALUE.match(value)
    if _is_hidden(value) or not (is_signed or is_secret(name, value)):
        return None
    if quote:
        closes_a_string = (line + joint).count(quote) % 2 and not value[0].isalnum()
        in_a_list = "," in joint and not is_flag and _is_name(value, name)
        if closes_a_string or in_a_list:
            return None
    elif value[0] == "{" or (not in_shell and _is_code(name, value, text[end : end + 1])):
        return None
    elif not in_shell and joint.endswith(" ") and not before.strip(" \t+-"):  # ini and YAML
        pattern = _REST_OF_LINE
    elif ":" in joint and value.isalpha():  # "wrong password: try again"
        return None
    return Span(start, start + len(value_of(pattern, len(text))), name)


@cache
def _quoted_value(quote: str) -> re.Pattern[str]:
    line_end = "" if len(quote) >= 3 else r"\n"
    return re.compile(rf"(?:(?!{re.escape(quote)})(?:\\.|[^\0{line_end}]))*")


def _is_name(value: str, earlier: str) -> bool:
    """Whether it only goes on a list of names, as in `("user", "password", "host")`."""
    return bool(re.fullmatch(r"[A-Z_]+" if earlier.isupper() else r"[A-Za-z_-]+", value))


def _is_code(name: str, value: str, following: str) -> bool:
    """Whether an unquoted value reads as Python: a call, an attribute or another variable."""
    if _EXPRESSION.match(value):
        return True
    if not re.fullmatch(r"[A-Za-z_]{,24}|[a-z]+_[a-z_]*\d{1,3}", value):
        return False
    is_namesake = value.strip("_").lower() == name.strip("_").lower()
    return is_namesake or following in (",", ")") or not _CREDENTIAL_NAME.search(name)
