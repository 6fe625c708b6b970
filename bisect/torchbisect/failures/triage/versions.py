"""The good and the bad version of a report, where it leaves no doubt which is which."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from packaging.version import InvalidVersion, Version

from torchbisect.failures.triage.claims import Claim

_MOST_CLAIMS = 100  # they are compared in pairs
_PUBLISHED = re.compile(r"(\d+\.\d+(?:\.\d+)?(?:\.dev\d{8})?)(?:\+(?:cpu|xpu|cu\d+|rocm[\d.]+))?")


class Versions(NamedTuple):
    failing: str | None  # as written, so perhaps a source build's
    good: str | None = None  # these two as the flags take them
    bad: str | None = None


def settle(claims: Iterable[Claim], installed: str | None, is_sure: bool) -> Versions:
    """The versions to search between.

    `installed` is the one that the text names as its own, and `is_sure` says that a tool printed
    it. It counts as bad if the text calls no other so.
    """
    said = [claim for claim in dict.fromkeys(claims) if _number(claim.version)][:_MOST_CLAIMS]
    goods = [claim.version for claim in said if claim.verdict != "bad"]
    bads = [claim.version for claim in said if claim.verdict == "bad"]
    is_good = installed and any(_overlap(installed, good) for good in goods if _number(installed))
    if installed and (not _number(installed) or (is_good and not is_sure)):
        installed = None
    if installed and not bads:
        bads = [installed]
    if any(_overlap(good, bad) for good in goods for bad in bads):
        return Versions(installed if is_sure else None)
    fixes = [claim.version for claim in said if claim.verdict == "fixed"]
    good, bad = _pair(goods, bads, fixes)
    if installed and bad and _overlap(installed, bad) and len(installed) > len(bad):
        bad = installed  # 2.9 in the prose, and 2.9.0 in collect_env
    failing = installed if is_sure else bad or next(iter(bads), None)
    return Versions(failing, _published(good), _published(bad))


def _pair(goods: list[str], bads: list[str], fixes: list[str]) -> tuple[str | None, str | None]:
    """The closest good and bad: those of the latest regression, or else of a stated fix."""
    if not goods:
        return None, min(bads, key=_order, default=None)
    if not bads:
        return None if fixes else max(goods, key=_order), None
    if older := [good for good in goods if _order(good) < max(map(_order, bads))]:
        good = max(older, key=_order)
        return good, min((bad for bad in bads if _order(bad) > _order(good)), key=_order)
    if fixes:
        return min(goods, key=_order), max(bads, key=_order)
    return None, None


def _number(version: str) -> Version | None:
    try:
        return Version(version.partition("+")[0])
    except InvalidVersion:
        return None


def _order(version: str) -> Version:
    return Version(version.partition("+")[0])


def _overlap(a: str, b: str) -> bool:
    """Whether they may be one build. 2.9 may be any 2.9.x."""
    first, second = _order(a), _order(b)
    if min(len(first.release), len(second.release)) == 2:
        return first.release[:2] == second.release[:2]
    return first == second


def _published(version: str | None) -> str | None:
    found = _PUBLISHED.fullmatch(version or "")
    return found[1] if found else None
