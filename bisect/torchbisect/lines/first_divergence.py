"""Where two runs first do different things."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from difflib import SequenceMatcher
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from torchbisect.lines.evidence import Evidence
from torchbisect.lines.recordings import processes
from torchbisect.lines.sources import first_line, lines_of
from torchbisect.model.records import Parting

ROUNDING = 1e-4


class Operator(NamedTuple):
    name: str
    sums: tuple[float, ...] = ()  # two for each tensor that it touched


Operators = dict[str, list[Operator]]  # by rank


def read_operators(folder: Path) -> Operators:
    """As the workers' `inside/operators.py` wrote them: each rank's busiest process."""
    found: Operators = {}
    for rank, _, events in processes(folder):
        ran: list[Operator] = []
        for event in events:
            match event:
                case ["op", name]:
                    ran.append(Operator(name))
                case ["values", sums] if ran:
                    ran[-1] = ran[-1]._replace(sums=tuple(map(float, sums.split())))
        # Autograd's own detaching under a dispatch mode changes with most releases.
        ran = [each for each in ran if not each.name.startswith("aten.detach")]
        found[rank] = max(found.get(rank, []), ran, key=len)
    return found


def first_operator(old: Operators, again: Operators, new: Operators) -> Parting | None:
    """The first whose values differ, or else the first that only one build runs.

    Releases often reach the same values by other operators, so those say less. `again` is a second
    run of `old`, to show what varies anyway.
    """
    ranks = [rank for rank in old if old[rank] and new.get(rank)]
    found = (
        (parting.kind != "values", at, rank, parting)
        for rank in ranks
        for at, parting in _differing(old[rank], again.get(rank, []), new[rank])
    )
    if not (first := min(found, key=lambda each: each[:3], default=None)):
        return None
    *_, rank, parting = first
    return replace(parting, where=f"{parting.where} of rank {rank}") if len(ranks) > 1 else parting


def _differing(
    olds: Sequence[Operator], agains: Sequence[Operator], news: Sequence[Operator]
) -> Iterator[tuple[int, Parting]]:
    """Each with its number in the newer run, for as long as the older build repeats itself."""
    twice = list(takewhile(lambda two: two[0].name == two[1].name, zip(olds, agains, strict=False)))
    names = [[each.name for each in run] for run in (olds, news)]
    for tag, i, j, k, m in SequenceMatcher(None, names[0], names[1]).get_opcodes():
        if tag != "equal" and (i < len(twice) or len(twice) == len(olds)):
            before, after = (next(iter(some), "nothing") for some in (names[0][i:j], names[1][k:m]))
            yield k + 1, Parting("operator", f"operator {k + 1}", before, after)
        for at, (old, again) in enumerate(twice[i:j] if tag == "equal" else (), k + 1):
            is_steady = "empty" not in old.name and not _first_unlike(old.sums, again.sums)
            if is_steady and (pair := _first_unlike(old.sums, news[at - 1].sums)):
                before, after = (f"a tensor's checksum is {value:.6g}" for value in pair)
                yield at, Parting("values", f"{old.name}, operator {at}", before, after)
                return


def _first_unlike(olds: Sequence[float], news: Sequence[float]) -> tuple[float, float] | None:
    for at, (old, new) in enumerate(zip(olds, news, strict=False)):
        scale = abs(olds[at - at % 2])  # the sum of its magnitudes, beside which rounding is small
        close = math.isclose(old, new, abs_tol=ROUNDING * scale if math.isfinite(scale) else 0)
        if not close and not (math.isnan(old) and math.isnan(new)):
            return old, new
    return None


def first_line_apart(evidence: Evidence) -> Parting | None:
    """The first line that only one build runs, in a function that is the same in both."""
    if not (first := min(_lone_lines(evidence), default=None)):
        return None
    _, side, where = first
    before, after = ("does not", "runs it") if side else ("runs it", "does not")
    return Parting("line", where, before, after)


def _lone_lines(evidence: Evidence) -> Iterator[tuple[float, int, str]]:
    for path in evidence.comparison.paths:
        old, new = (read(path) for read in evidence.comparison.sources)
        if not old or not new:
            continue
        ran = [run.lines.get(path, {}) for run in evidence.runs]
        for name in filter(None, set(map(new.function_at, ran[1]))):
            one, other = old.functions.get(name), new.functions[name]
            if not one or old.of(lines_of(one)) != new.of(lines_of(other)):
                continue
            shift = first_line(other) - first_line(one)
            seen = {n + shift: ran[0][n] for n in lines_of(one) if n in ran[0]}, ran[1]
            if seen[0]:
                for line in lines_of(other):
                    if (line in seen[0]) != (line in seen[1]):
                        side = int(line in seen[1])
                        yield seen[side][line], side, f"{path}:{line} in {name}"
