"""A time with 1% of noise, of whose runs 15% are disturbed."""

from collections.abc import Iterator
from functools import partial
from statistics import fmean

from simulations import Spread
from standins.noisy import DISTURBANCES, by_disturbed_metric

SEARCHES = 150  # of each row: ten at each position
FOUND = 0.95


def table(seed: int, spread: Spread) -> Iterator[str]:
    print("| A disturbed run takes | Slowdown | Found | Steps invented | Probes |")
    print("|---|---|---|---|---|")
    for how, step in ((how, step) for how in DISTURBANCES for step in (0.2, 0)):
        search = partial(by_disturbed_metric, step=step, how=how)
        rows = list(spread(search, range(seed * SEARCHES, (seed + 1) * SEARCHES)))
        found, invented = fmean(row.right for row in rows), sum(row.wrong for row in rows)
        share, probes = f"{found:.1%}" if step else "", fmean(row.probes for row in rows)
        print(f"| {how} | {step:.0%} | {share} | {invented} | {probes:.0f} |", flush=True)
        if invented:
            yield f"{how}: {invented} steps invented"
        if step and found < FOUND:
            yield f"{how}: {found:.1%} found, under {FOUND:.0%}"
