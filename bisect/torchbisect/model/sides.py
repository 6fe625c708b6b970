"""How a side of `bisect diverge` is spelled: a build, a cell, or both."""

import re
from typing import NamedTuple

from torchbisect.model.errors import UsageError
from torchbisect.model.records import Cell

_SETTING = re.compile(r"\s*([\w.-]+)\s*=(?!=)\s*(.*?)\s*")  # `torch==2.8` is a build
_FORMS = "Write a build, a cell or both, such as 2.9.0, tp=2,ac=full or 2.9.0,tp=2."


class Side(NamedTuple):
    build: str | None
    cell: Cell


def parse_sides(good: str | None, bad: str | None, torch: str | None) -> tuple[Side, Side]:
    sides = _side(good, "--good"), _side(bad, "--bad")
    named = [side.build for side in sides if side.build]
    if len(named) == 2 and torch:
        raise UsageError(
            "--torch is for sides that name no build, and both name one. Leave it out."
        )
    if len(named) == 1 and not torch:
        raise UsageError(
            "only one side names a build. Name the other's too, or give it as --torch."
        )
    return sides


def _side(text: str | None, flag: str) -> Side:
    if text is None:
        return Side(None, {})
    builds, cell = list[str](), dict[str, str]()
    for part in re.split(r",|\s+(?=[\w.-]+=)", text.strip()):  # reports write `tp=2 ac=full`
        if not (setting := _SETTING.fullmatch(part)):
            builds += filter(None, [part.strip()])
        elif setting[1] in cell or not setting[2]:
            raise UsageError(f"{flag} {text!r}: give {setting[1]} one value. {_FORMS}")
        else:
            cell[setting[1]] = setting[2]
    if len(builds) > 1 or not (builds or cell) or (cell and builds and builds[0].isdecimal()):
        raise UsageError(f"{flag} {text!r} is not one side. {_FORMS}")
    return Side(next(iter(builds), None), cell)
