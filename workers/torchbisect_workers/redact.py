"""Keeps credentials out of logs, the store and reports."""

import re
from collections.abc import Iterable

MASK = "****"
_USERINFO = re.compile(r"(?<=://)[^/\s@]+@")
_TOKEN = re.compile(
    r"\b(?:gh[pousr]_[A-Za-z0-9]{30,}|github_pat_\w{30,}|hf_[A-Za-z0-9]{30,}|glpat-[\w-]{20,})"
)
_SECRET_NAME = re.compile(
    r"TOKEN(?!IZER|S)|SECRET|PASSW|PASSPHRASE|CREDENTIAL|APIKEY|COOKIE|WEBHOOK|NETRC"
    r"|(?:^|_)(?:KEY|PASS|PAT|AUTH|DSN)(?:_|$)",
    re.IGNORECASE,
)


def looks_secret(name: str, value: str) -> bool:
    return bool(_SECRET_NAME.search(name) or _USERINFO.search(value))


def without_credentials(text: str) -> str:
    """Drop `user:password@` from every URL, which leaves the URLs usable."""
    return _USERINFO.sub("", text)


def redact(text: str, secrets: Iterable[str] = ()) -> str:
    for secret in secrets:
        text = text.replace(secret, MASK)
    return _TOKEN.sub(MASK, _USERINFO.sub(f"{MASK}@", text))
