"""The one redactor, which keeps credentials out of logs, the store and reports.

A secret is found by its value, by its shape, or by the name that it is given to. Logs are compared
after they are masked, so only strong evidence counts. Each pattern begins at a fixed word and
reads a bounded way past what it accepts, so time is linear.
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

_SHORTEST_PART = 4  # of a value, beside the `...` that shortened it
_REACH = 200  # characters on each side of a name that are read to judge its value

# A password may hold a slash, but `host:8080/repo@v1` has a port.
_LOGIN = r"(?:[\w.%+-]{1,80}:(?!\d*/|\$)[^\s@\0\"',]{1,200}|[^/\s@\0]+)(?:@[^/\s@\0\"',]+)*"
_USERINFO = re.compile(rf"(?<=://){_LOGIN}@")
_ELLIPSIS = re.compile(r"\.{3,}|…")
_NO_WORD = r"(?![A-Za-z][a-z]*\b)"
# Group 1 is the secret. NUL separates the words of a command.
_SHAPES = [
    (name, re.compile(pattern))
    for name, pattern in (
        ("URL_LOGIN", rf"://(?!git@)({_LOGIN})@"),
        (
            "TOKEN",
            r"\b((?:gh[pousr]|hf|npm)_[A-Za-z\d]{30,}|github_pat_\w{30,}|A[KS]IA[A-Z\d]{16}\b"
            r"|(?:glpat-|sk-(?=[\w-]{,40}[A-Z\d])|[rs]k_live_|pypi-AgE|AIza)[\w-]{20,}"
            r"|xox[abposr]-[\w-]{10,}|(?<!-)eyJ[\w-]{10,}\.[\w-]{10,}\.[\w-]*)",
        ),
        ("WEBHOOK", r"(?:hooks\.slack\.com/services|discord\.com/api/webhooks)/([\w/-]{16,})"),
        ("LOGIN_TOKEN", r"login[ \0(\"',]{1,4}(?:key=[\"'])?([A-Za-z\d]{32,})"),
        (
            "PASSWORD",  # `login` as a subcommand, unlike in `pytest -k login -p xdist`
            r"login(?<=\w\w[ \0]login)(?:[ \0][^\n|;&]{,200}?)??[ \0]-p[ \0=][\"']?"
            r"(?!\$|\d{1,5}\b)((?<=[\"'])[^\"'\n\0]+|(?<=\0)[^\0]+|[^\s\0\"';]+)",
        ),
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
# A UUID, or a long unbroken run of letters and digits, as no name of a model or a data set has.
RANDOM = re.compile(
    r"(?<![A-Za-z\d])(?:(?=[A-Za-z]*\d+[A-Za-z]+\d)[A-Za-z\d]{16,}"
    r"|[\da-f]{8}(?:-[\da-f]{4}){3}-[\da-f]{12})"
)
# So short or plain that innocent text may have it too.
_WORD = re.compile(r"(?s).{,5}|[A-Za-z][a-z_]{,11}|[A-Z]{,8}|[\d.]{,8}")
_PART_OF_SETTING = re.compile(r"\w{,6}|\d+|[A-Z]?[a-z]{,14}(?:[A-Z][a-z]{2,9}){,2}[A-Z]{,9}\d{,4}")

# The end of a name, and what joins it to a value: `=`, `: `, `"] = `, `: str = `, `", ` or a space.
_ASSIGNMENT = re.compile(
    r"(?=[ACKPSTackpst][AaEeIiOoRrUuWw])"  # only for speed
    r"(?i:pass(?:word|wd|phrase)?|pwd|secret|credentials?|cookie|token|key|pat|auth(?:orization)?"
    r"|sig(?:nature)?)(?:_?\d{1,3})?"
    r"(?P<joint>(?:\\?[\"']\]?)?(?:(?:: ?[\w\[\]| ]{1,30})? {,40}==?|:(?!:)) {,40}"
    r"|[\"'], ?(?=[\"'])| {1,9})"
    r"(?:[bfru]?(?P<quote>\\?(?:\"{3}|'{3}|[\"'])))?"
)
_BARE_VALUE = re.compile(r"(?:[^\s\"'`\\\0&;,]|,(?![\w-]{1,40}[=:]))*")
_REST_OF_LINE = re.compile(r"(?:[^\s\0]| (?![ #]))*")
# A traceback quotes source, where a bare value is a call, an attribute or another variable.
_CODE = re.compile(r"\*|.*[\[({]|[A-Za-z_]+(?:\.[A-Za-z_]\w*)+$|[a-z]*_[a-z_]*\d{,3}$")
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


def names_credential(name: str) -> bool:
    """Whether the name alone says so, as `db_password` does and `key` does not."""
    name = name.replace("-", "_")
    return bool(_CREDENTIAL_NAME.search(name)) and not _INNOCENT_NAME.search(name)


def is_secret(name: str, value: str) -> bool:
    """Whether to hide a variable's or a flag's value. A model has tokens and keys too."""
    name = name.replace("-", "_")
    if len(value) < 3 or _NO_VALUE.match(value) or _INNOCENT_NAME.search(name):
        return False
    if re.fullmatch("[A-Z_]+", value) and looks_secret(value, ""):  # the name of a variable
        return False
    if names_credential(name):
        return True
    if name.lower().rstrip("_0123456789").endswith("token") or name.endswith("_PASS"):
        return bool(_TOKEN_VALUE.fullmatch(value))
    is_suspect = looks_secret(name, "") or name.lower().endswith(("key", "authorization"))
    return is_suspect and not is_setting(value) and bool(RANDOM.search(value))


def is_setting(value: str) -> bool:
    """Whether it is plainly a number, a word, a path or a name such as `org/Llama-3.1-8B`."""
    if _WORD.fullmatch(value) or value.startswith(("/", "./", "../", "~/")):
        return True
    is_readable = re.search(r"[A-Za-z]{3}|^[\d.,e+-]+$", value)
    parts = re.split(r"[-_./:,= ]", value)
    return bool(is_readable) and all(map(_PART_OF_SETTING.fullmatch, parts))


def without_credentials(text: str) -> str:
    """Drop `user:password@` from every URL, which leaves the URLs usable."""
    return _USERINFO.sub("", text)


def redact(text: str, secrets: Iterable[str] = ()) -> str:
    """The text with a mask for each secret: those given, those known, and any that shows."""
    return masked(text, find(text, secrets))


def find(text: str, secrets: Iterable[str] = ()) -> list[Span]:
    """The places that `redact` masks. They may overlap."""
    # A mere word is hidden where it is assigned, and is innocent anywhere else.
    values = (value for value in {*secrets, *_known()} if not _WORD.fullmatch(value))
    found = [span for value in values for span in _by_value(text, value)]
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
        may_be_secret = looks_secret(name, "") or not is_setting(value)
        if is_secret(name, value) or (name in pass_env and may_be_secret):
            values.append(value)
    for words in [*commands, *([f"{name}={value}"] for name, value in variables.items())]:
        text, spans = _in_command(words)
        values += [text[span.start : span.end] for span in spans]
    return list(dict.fromkeys(values))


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
    spans, end = [span for span in shaped if not _is_hidden(text[span.start : span.end])], 0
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
    is_query = joint == "=" and before.endswith(("?", "&", "&amp;"))
    in_shell = is_flag or is_query or (joint == "=" and name.isupper())
    in_test_id = re.fullmatch(r"\w\[", before[-2:])  # which must still select that test
    # Outside a command, `key: <hash>` is a program's ordinary output.
    is_named = names_credential(name) or re.search(r"(?i)token|authorization", name)
    if in_test_id or (joint.isspace() and not is_flag) or not (in_shell or is_named):
        return None
    in_config = not in_shell and joint.endswith(" ") and not before.strip(" \t+-")  # ini and YAML
    pattern = _REST_OF_LINE if in_config else _BARE_VALUE
    if quote:
        line_end = "" if len(quote) >= 3 else r"\n"
        pattern = re.compile(rf"(?:(?!{re.escape(quote)})(?:\\.|[^\0{line_end}]))*")

    def value_up_to(limit: int) -> str:
        value = match[0] if (match := pattern.match(text, start, limit)) else ""
        return value if quote else value.rstrip(",.:)]} ")

    value = value_up_to(start + _REACH)  # read whole only once it is accepted
    is_signed = is_query and len(value) >= 8 and not _NO_VALUE.match(value)
    if _is_hidden(value) or not (is_signed or is_secret(name, value)):
        return None
    if quote:
        closes_a_string = (line + joint).count(quote) % 2 and not value[0].isalnum()
        is_name = re.fullmatch(r"[A-Z_]+" if name.isupper() else r"[A-Za-z_-]+", value)
        is_innocent = closes_a_string or ("," in joint and not is_flag and is_name)  # in a list
    else:
        is_prose = value.isalpha() and not in_config  # "wrong password: try again"
        is_innocent = value[0] == "{" or (not in_shell and (is_prose or _CODE.match(value)))
    return None if is_innocent else Span(start, start + len(value_up_to(len(text))), name)
