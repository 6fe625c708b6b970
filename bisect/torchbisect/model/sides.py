"""How a side is spelled: any of a build, a cell, a revision and a lock."""

import os
import re
from datetime import date
from typing import NamedTuple

from torchbisect.model.errors import UsageError

REVISION, WORKING_TREE = "rev:", "."
_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_SETTING = re.compile(r"\s*([\w.-]+)\s*=(?!=)\s*(.*?)\s*")  # `torch==2.8` is a build
_OF_LOCKS = (".txt", ".toml", ".lock", ".in")
_SURELY_A_BUILD = re.compile(r"v?\d[\w.+-]*|latest|nightly|main|.*\.whl", re.IGNORECASE)
_FORMS = (
    "Write a build, a cell, a revision or a lock, or one of each, such as 2.9.0, tp=2,ac=full,"
    " rev:v1.4 or rev:main,new.txt."
)


class Side(NamedTuple):
    build: str | None
    cell: dict[str, str]
    revision: str | None = None  # what follows `rev:`
    lock: str | None = None  # its path

    @property
    def is_of_project(self) -> bool:
        return bool(self.revision or self.lock)


def parse_sides(good: str | None, bad: str | None, torch: str | None) -> tuple[Side, Side]:
    sides = _side(good, "--good"), _side(bad, "--bad")
    if any(side.revision for side in sides):  # beside a revision, a date is one too
        sides = _dated(sides[0]), _dated(sides[1])
    named = [side.build for side in sides if side.build]
    if len(named) == 2 and torch:
        raise UsageError(
            "--torch is for sides that name no build, and both name one. Leave it out."
        )
    if not any(side.is_of_project for side in sides):
        if len(named) == 1 and not torch:
            raise UsageError(
                "only one side names a build. Name the other's too, or give it as --torch."
            )
        return sides
    for side, flag in zip(sides, ("--good", "--bad"), strict=True):
        if side.build and not side.is_of_project:
            raise UsageError(
                f"{flag} {side.build} is a torch build, and the other side is a revision or a lock."
                f" Write {flag} rev:REF or a lock's path, and add a build after a comma."
            )
    return sides


def project_sides(good: str | None, bad: str | None, torch: str | None) -> tuple[Side, Side] | None:
    """The ends of a search, if either is a revision or a lock."""
    parts = (part for text in (good, bad) if text for part in _parts(text))
    if not any(part.startswith(REVISION) or _is_lock(part) for part in parts):
        return None
    sides = parse_sides(good, bad, torch)
    if any(side.cell for side in sides):
        raise UsageError("a search runs the same cells on both sides. Choose them with --set.")
    return sides


def day_in(spec: str | None) -> date | None:
    """The day, if the spec is written as one."""
    if not spec or not _DATE.fullmatch(spec):
        return None
    try:
        return date.fromisoformat(spec)
    except ValueError as error:
        raise UsageError(f"{spec} is not a date: {error}.") from None


def _side(text: str | None, flag: str) -> Side:
    if text is None:
        return Side(None, {})
    builds, revisions, locks, cell = list[str](), list[str](), list[str](), dict[str, str]()
    for part in _parts(text):
        if part.startswith(REVISION):
            revisions.append(part.removeprefix(REVISION))
        elif _is_lock(part):
            locks.append(part)
        elif not (setting := _SETTING.fullmatch(part)):
            builds.append(part)
        elif setting[1] in cell or not setting[2]:
            raise UsageError(f"{flag} {text!r}: give {setting[1]} one value. {_FORMS}")
        else:
            cell[setting[1]] = setting[2]
    build, revision, lock = (next(iter(each), None) for each in (builds, revisions, locks))
    is_one = max(map(len, (builds, revisions, locks))) < 2 and revision != ""
    if (
        not is_one
        or not (build or cell or revision or lock)
        or (cell and (build or "").isdecimal())
    ):
        raise UsageError(f"{flag} {text!r} is not one side. {_FORMS}")
    return Side(build, cell, revision, lock)


def _parts(text: str) -> list[str]:
    if os.path.exists(text):  # a path may hold commas
        return [text]
    parts = re.split(r",|\s+(?=[\w.-]+=)", text.strip())  # reports write `tp=2 ac=full`
    return [part.strip() for part in parts if part.strip()]


def _is_lock(part: str) -> bool:
    """By its suffix, or as a file or pipe that can be no wheel and no interpreter."""
    path = os.path.expanduser(part)
    if not os.path.exists(path):
        return part.lower().endswith(_OF_LOCKS) and not _SETTING.fullmatch(part)
    is_plain = not (os.access(path, os.X_OK) or _SURELY_A_BUILD.fullmatch(part))
    return not os.path.isdir(path) and (is_plain or part.lower().endswith(_OF_LOCKS))


def _dated(side: Side) -> Side:
    if side.build and not side.revision and _DATE.fullmatch(side.build):
        return side._replace(build=None, revision=side.build)
    return side
