import random

import pytest

from torchbisect.history.steps import level_changes
from torchbisect.model.plans import Metric

NOISES = {
    "normal": lambda chance: chance.gauss(100, 10),
    "skewed": lambda chance: chance.lognormvariate(3, 0.5),
    "disturbed": lambda chance: chance.gauss(150 if chance.random() < 0.05 else 100, 1),
    "rounded": lambda chance: float(round(chance.gauss(10, 0.3))),
}


def places(values, **declared):
    return [at for at, *_ in level_changes(values, Metric("ms", **declared))]


@pytest.mark.parametrize("noise", NOISES)
def test_noise_has_no_step(noise):
    chance = random.Random(0)
    years = ([NOISES[noise](chance) for _ in range(365)] for _ in range(50))
    assert [found for year in years if (found := places(year))] == []


def test_each_step_is_found_on_its_night_with_both_levels():
    chance = random.Random(0)
    levels = [100] * 50 + [130] * 6 + [170] * 40 + [100] * 20
    found = list(level_changes([chance.gauss(level, 1) for level in levels], Metric("ms")))
    assert [(at, round(old, -1), round(new, -1)) for at, old, new in found] == [
        (50, 100, 130),
        (56, 130, 170),
        (96, 170, 100),
    ]


def test_a_move_must_last_and_exceed_the_tolerance_unless_the_metric_is_exact():
    steady = [1.0] * 30
    assert places([*steady, 2.0, 2.0, *steady]) == places(steady + [1.01] * 30) == []
    assert places(steady + [1.01] * 30, rtol=0.001) == [30]
    assert places([*steady, 1.01], compare="exact") == [30]


def test_text_steps_only_if_it_is_otherwise_steady():
    assert places([1.0] * 9 + ["inf"] * 9) == places(["aa"] * 9 + ["bb"] * 9) == [9]
    assert places([f"hash{n}" for n in range(20)], compare="exact") == []
