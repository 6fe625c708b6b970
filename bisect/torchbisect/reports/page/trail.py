"""A search, laid out along its builds."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise

from torchbisect.model.records import LOCATED, Finding, Step
from torchbisect.model.words import short

_TONES = {"pass": "pass", "target": "fail", "other": "known", "skip": "skip", "error": "error"}
_SIGNS = {"pass": "✓", "target": "✕", "other": "?", "skip": "–", "error": "!"}
MOST_PROBES = 6  # drawn one by one; more are counted


@dataclass(frozen=True)
class Marker:
    label: str
    probes: Sequence[tuple[str, str]]  # tone and sign
    note: str = ""
    inside: bool = False  # between the two sides of the boundary
    boundary: bool = False  # the first build of the later side


@dataclass(frozen=True)
class Track:
    level: str
    stops: Sequence[Marker]


def tracks(finding: Finding) -> list[Track]:
    return [
        Track(level, _stops(steps := list(alike), _boundary(finding, steps)))
        for level, alike in groupby(finding.trail, lambda step: step.level)
    ]


def _boundary(finding: Finding, steps: Sequence[Step]) -> tuple[int, int] | None:
    """The positions of the two steps between which the behaviour changes, or None.

    They are the finding's own ends if this level has them, else the level's one change of side.
    """
    if finding.kind not in LOCATED:
        return None
    positions = {step.label: position for position, step in enumerate(steps)}
    for before, after in (finding.commit_range or ("", ""), (finding.before, finding.after)):
        if before in positions and after in positions and positions[before] < positions[after]:
            return positions[before], positions[after]
    sides = [
        (position, "target" in step.probes)
        for position, step in enumerate(steps)
        if {"pass", "target"} & set(step.probes)
    ]
    flips = [(a[0], b[0]) for a, b in pairwise(sides) if a[1] != b[1]]
    return flips[0] if len(flips) == 1 else None


def _stops(steps: Sequence[Step], boundary: tuple[int, int] | None) -> list[Marker]:
    before, after = boundary or (-1, -1)
    stops = []
    for tried, group in groupby(enumerate(steps), lambda item: bool(item[1].probes)):
        alike = list(group)
        if not tried and len(alike) > 2:
            span = f"{short(alike[0][1].label)} to {short(alike[-1][1].label)}"
            stops.append(
                Marker(f"{len(alike):,} not tried", (), span, before < alike[0][0] < after)
            )
            continue
        stops += [
            Marker(short(step.label), _probes(step), step.note, before < at < after, at == after)
            for at, step in alike
        ]
    return stops


def _probes(step: Step) -> list[tuple[str, str]]:
    if len(step.probes) <= MOST_PROBES:
        return [(_TONES[probe], _SIGNS[probe]) for probe in step.probes]
    kinds = dict.fromkeys(step.probes)
    return [(_TONES[kind], f"{_SIGNS[kind]} {step.probes.count(kind)}") for kind in kinds]
