"""Generated commit histories, against an oracle that knows why each one's last nightly fails."""

from collections.abc import Iterator
from statistics import fmean

from simulations import Spread
from standins.histories import verdict

HISTORIES = 1000
NAMED = 0.9  # of the histories whose one guilty commit is only Python


def table(seed: int, spread: Spread) -> Iterator[str]:
    every = list(spread(verdict, range(seed * HISTORIES, (seed + 1) * HISTORIES)))
    python = [one for one in every if one.python_only]
    kinds = {
        "one commit, only Python": python,
        "one commit, native or mixed, or a build script": [
            one for one in every if one.causes == 1 and not one.python_only
        ],
        "two commits": [one for one in every if one.causes > 1],
    }
    print("| Guilty | Histories | Innocent named | Named | Or a candidate | All of them | Probes |")
    print("|---|---|---|---|---|---|---|")
    for name, rows in kinds.items():
        columns = zip(*((r.named, not r.missed, r.listed) for r in rows), strict=True)
        shares = " | ".join(f"{fmean(column):.1%}" for column in columns)
        innocent, probes = sum(r.innocent for r in rows), fmean(r.probes for r in rows)
        print(f"| {name} | {len(rows)} | {innocent} | {shares} | {probes:.1f} |")
    for at, one in enumerate(every, seed * HISTORIES):
        if one.innocent or one.missed:
            yield f"history {at}: {'an innocent is named' if one.innocent else 'none is listed'}"
    if (share := fmean(one.named for one in python)) < NAMED:
        yield f"{share:.1%} of the Python commits are named, under {NAMED:.0%}"
