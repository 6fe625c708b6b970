"""Searches in which good builds fail too, or nothing changes at all."""

from collections.abc import Iterator
from functools import partial
from statistics import fmean

from simulations import Spread
from standins.noisy import by_rates

SEARCHES = 630  # of each pair: ten at each position
WRONG = 0.02
ANSWERED = 0.9  # where the rates are 50 points apart
# Of 100 runs, on good builds and on bad ones
PAIRS = {0: (0, 20, 50, 100), 5: (5, 20, 55, 100), 20: (20, 50, 70, 100), 50: (50, 75, 100)}


def table(seed: int, spread: Spread) -> Iterator[str]:
    print("| Good builds fail | Bad builds fail | Right | Wrong | No answer | Probes |")
    print("|---|---|---|---|---|---|")
    for good, bad in ((good, bad) for good, rates in PAIRS.items() for bad in rates):
        search = partial(by_rates, good=good / 100, bad=bad / 100)
        rows = list(spread(search, range(seed * SEARCHES, (seed + 1) * SEARCHES)))
        right, wrong, probes = map(fmean, zip(*rows, strict=True))
        shares = f"{right:.1%} | {wrong:.1%} | {max(0, 1 - right - wrong):.1%}"
        print(f"| {good}% | {bad}% | {shares} | {probes:.0f} |", flush=True)
        if wrong > WRONG:
            yield f"{good}% and {bad}%: {wrong:.1%} wrong, over {WRONG:.0%}"
        if bad - good >= 50 and right < ANSWERED:
            yield f"{good}% and {bad}%: {right:.1%} answered, under {ANSWERED:.0%}"
