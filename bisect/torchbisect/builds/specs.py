"""The spellings of BUILD, and lists and ranges of them."""

import difflib
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import date

from packaging.version import InvalidVersion, Version

from torchbisect.model.errors import UsageError
from torchbisect_workers.redact import redact

LONGEST = 4096
FORMS = "2.8.0, 2025-07-01, latest, nightly, a git SHA or ref, or a wheel's or interpreter's path"
_NEWEST = re.compile(r"(latest|nightly)(?:~(\d{1,6}))?", re.IGNORECASE)
_DATE = re.compile(r"(20\d\d)(-?)(\d\d)\2(\d\d)")
_SOURCE = re.compile(r"v?(\d+\.\d+\.\d+a0\+(?:git)?([0-9a-f]{7,40})(?:\.[\w.]+)?)")
_SHA = re.compile(r"[0-9a-f]{7,40}", re.IGNORECASE)
_TAG = re.compile(r"v\d+\.\d+\.\d+-rc\d+(?:[~^]\d*)*|v\d+\.\d+\.\d+(?:[~^]\d*)+")
_LIKE_VERSION = re.compile(r"(?:(?:py)?torch[-=]*|[<>=~]+|v)?\d+(?:[.,+_-].*)?", re.IGNORECASE)
# git's own rules for a ref's name, less every character that a shell or an option could use.
_REF = re.compile(r"(?!.*(?:\.\.|\.lock\b|\.(?:[~^]|$)))\w[\w.+@-]*(?:/\w[\w.+@-]*)*(?:[~^]\d*)*")


@dataclass(frozen=True)
class Release:
    version: Version  # without its local part
    variant: str | None = None


@dataclass(frozen=True)
class Nightly:
    day: date
    base: Version | None = None
    variant: str | None = None


@dataclass(frozen=True)
class Newest:
    nightly: bool
    back: int = 0
    variant: None = None


@dataclass(frozen=True)
class Revision:
    ref: str
    version: str | None = None


@dataclass(frozen=True)
class Local:
    path: str

    @property
    def is_wheel(self) -> bool:
        return self.path.lower().endswith(".whl")


Published = Release | Nightly | Newest
Spec = Published | Revision | Local


@dataclass(frozen=True)
class Range:
    text: str
    first: Published | None
    last: Published | None


class MistypedError(UsageError):
    """A BUILD that looks like a version but is none. The catalog suggests published ones."""

    def __init__(self, text: str) -> None:
        super().__init__(f"{shown(text)} is not a torch version. Write {FORMS}.")
        self.text = text


def shown(text: str) -> str:
    text = redact(text)
    return repr(text if len(text) <= 200 else f"{text[:200]}...")


def is_nightly(spec: Spec | None) -> bool:
    return isinstance(spec, Nightly) or (isinstance(spec, Newest) and spec.nightly)


def version_of(text: str) -> Version | None:
    try:
        return Version(text)
    except (InvalidVersion, ValueError):  # int() refuses very long numbers
        return None


def day_of(version: Version | None) -> date | None:
    """The date in a nightly's version."""
    match = _DATE.fullmatch(str(version.dev)) if version else None
    try:
        return date(int(match[1]), int(match[3]), int(match[4])) if match else None
    except ValueError:
        return None


def parse(text: str) -> Spec:
    text = text.strip()
    if not text or len(text) > LONGEST or not text.isprintable():
        raise UsageError(f"{shown(text)} is not a build. Write {FORMS}.")
    if newest := _NEWEST.fullmatch(text):
        return Newest(newest[1].lower() == "nightly", int(newest[2] or 0))
    if source := _SOURCE.fullmatch(text):
        return Revision(source[2], source[1])
    if _TAG.fullmatch(text):
        return Revision(text)
    if re.fullmatch(r"20\d{6}|20\d\d[-/.]\d\d?[-/.]\d\d?", text):
        return Nightly(_day(text))
    if "." in text and (version := version_of(text)):
        return _published(text, version)
    if _SHA.fullmatch(text):
        return Revision(text.lower())
    return Local(text) if _is_path(text) else _ref(text)


def parse_list(texts: Iterable[str]) -> list[Spec | Range]:
    items = []
    for text in texts:
        whole = "," in text and os.path.exists(text)
        parts = [text] if whole else [part.strip() for part in text.split(",")]
        items += [_item(part) for part in [part for part in parts if part] or [""]]
    return items


def near(text: str, labels: list[str]) -> str:
    """A sentence that suggests the labels most like `text`, the newest among equals."""

    def likeness(label: str) -> float:
        shared = sum(label.startswith(text[:end]) for end in range(1, len(text[:40]) + 1))
        return shared + difflib.SequenceMatcher(None, text[:40], label).ratio()

    text = re.sub(r"^\D+", "", text)
    best = sorted(labels, key=likeness)[:-4:-1]
    return f"Did you mean {' or '.join(best)}?" if best else ""


def _item(text: str) -> Spec | Range:
    if ".." not in text or "/" in text or text.endswith(".whl"):
        return parse(text)
    first, _, last = text.partition("..")
    if ".." in last or last.startswith("."):
        raise UsageError(f"{shown(text)} is not a range. Write two dots, as in 2.7..latest.")
    return Range(text, _end(first, text), _end(last, text))


def _end(text: str, whole: str) -> Published | None:
    spec = parse(text) if text.strip() else None
    if isinstance(spec, Revision | Local):
        raise UsageError(
            f"The range {shown(whole)} must run between releases or nightlies. To search between "
            "other builds, use `bisect start --good BUILD --bad BUILD`."
        )
    return spec


def _day(text: str) -> date:
    parts = re.split(r"\D", text) if not text.isdigit() else [text[:4], text[4:6], text[6:]]
    try:
        return date(*map(int, parts))
    except ValueError:
        raise UsageError(f"{shown(text)} is not a date. Write YYYY-MM-DD.") from None


def _published(text: str, version: Version) -> Release | Nightly:
    if version.dev is None:
        return Release(Version(version.public), version.local)
    day = day_of(version)
    if day is None:
        raise UsageError(f"{shown(text)} is not a nightly. Write it as 2.9.0.dev20250701.")
    base = Version(f"{version.major}.{version.minor}.{version.micro}")
    return Nightly(day, base, version.local)


def _is_path(text: str) -> bool:
    return (
        text.startswith(("/", "./", "../", "~"))
        or text.lower().endswith(".whl")
        or bool(re.fullmatch(r"(?:.*/bin/)?python[\d.]*t?", text))
        or ("/" in text and os.path.isfile(text))
        or os.path.exists(os.path.join(text, "bin", "python"))
    )


def _ref(text: str) -> Revision:
    if ".." in text or "," in text:
        raise UsageError(f"{shown(text)} is a range or a list, and one build is needed here.")
    if _LIKE_VERSION.fullmatch(text):
        raise MistypedError(text)
    if words := difflib.get_close_matches(
        re.split("[~^]", text)[0], ["latest", "nightly"], 1, 0.82
    ):
        raise UsageError(
            f"{shown(text)} is not a build. Did you mean {words[0]}, or {words[0]}~3 for an "
            "earlier one? A git branch of that name is written refs/heads/NAME."
        )
    if not _REF.fullmatch(text):
        raise UsageError(f"{shown(text)} is neither a build nor a git ref. Write {FORMS}.")
    return Revision(text)
