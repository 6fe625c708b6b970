"""Generated projects whose commits, pins and torch all move, against an oracle."""

from collections.abc import Iterator
from statistics import fmean

from simulations import Spread
from standins.projects import verdict

HISTORIES = 500
ANSWERED = 0.95
KINDS = {
    "code": "a commit's code",
    "merge": "a commit on a merged branch",
    "pin": "a release of a package or torch",
    "code and pin": "either, in a commit that changes both",
    "together": "a call and a release, in two commits",
    "both": "a call and a release, in one commit",
}


def table(seed: int, spread: Spread) -> Iterator[str]:
    every = list(spread(verdict, range(seed * HISTORIES, (seed + 1) * HISTORIES)))
    rows = {name: [one for one in every if one.kinds == (kind,)] for kind, name in KINDS.items()}
    rows |= {"two of those": [one for one in every if len(one.kinds) > 1], "all": every}
    print("| Guilty | Histories | Innocent named | Answered | A revert or pin mends it | Probes |")
    print("|---|---|---|---|---|---|")
    for name, own in rows.items():
        answered, mended = fmean(one.answered for one in own), fmean(one.mended for one in own)
        innocent, probes = sum(bool(one.innocent) for one in own), fmean(one.probes for one in own)
        print(
            f"| {name} | {len(own)} | {innocent} | {answered:.1%} | {mended:.1%} | {probes:.1f} |"
        )
    for at, one in enumerate(every, seed * HISTORIES):
        if one.innocent:
            yield f"project {at}: an innocent is named"
        if one.unfit_mixes:
            yield f"project {at}: packages that object to each other were run together"
    if (share := fmean(one.answered for one in every)) < ANSWERED:
        yield f"{share:.1%} of the projects are answered, under {ANSWERED:.0%}"
