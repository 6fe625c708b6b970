"""Seeded searches over releases whose runs go by chance, each scored against the truth."""

import random
from typing import NamedTuple

from standins.prober import OnlyTorch, context_of, failure, number, plan_of, releases
from torchbisect.investigate.flow import investigate
from torchbisect.model.records import LOCATED

BUG = failure("view size is not compatible with the input")
DISTURBANCES = {
    "1.2 to 3 times as long": lambda dice: dice.uniform(1.2, 3),
    "just as long as the slowdown": lambda dice: 1.2,
    "0.6 or 10 times as long": lambda dice: dice.choice([0.6, 10]),
}


class Score(NamedTuple):
    right: bool  # the change is located, or none is said to be there when there is none
    wrong: bool  # a change is located where there is none
    probes: int


def by_rates(seed, good, bad, size=64):
    dice, first = random.Random(f"{good} {bad} {seed}"), 1 + seed % (size - 1)

    def behave(probe):
        return BUG if dice.random() < (bad if number(probe.build) >= first else good) else "pass"

    return _scored(behave, size, first if good != bad else None)


def by_disturbed_metric(seed, step, how, size=16):
    dice, first = random.Random(f"{step} {how} {seed}"), 1 + seed % (size - 1)

    def behave(probe):
        time = 100 * (1 + step * (number(probe.build) >= first)) * dice.gauss(1, 0.01)
        return {"step_ms": time * DISTURBANCES[how](dice) if dice.random() < 0.15 else time}

    return _scored(behave, size, first if step else None, metric="step_ms")


def _scored(behave, size, first, **options):
    builds, prober = releases(size), OnlyTorch(behave)
    context = context_of(prober, builds, good=builds[0].label, bad=builds[-1].label, **options)
    found = investigate(context, plan_of()).findings
    located = {(f.kind, f.before, f.after) for f in found if f.kind in LOCATED}
    if first is None:
        unchanged = all(f.kind in ("always_failing", "no_failure") for f in found)
        return Score(unchanged, bool(located), len(prober.ran))
    truth = {("regression", builds[first - 1].label, builds[first].label)}
    return Score(located == truth, bool(located - truth), len(prober.ran))
