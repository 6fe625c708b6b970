"""Quick versions of the benchmark's rows: good builds that fail too, and disturbed timings."""

import random

import pytest

from standins.noisy import BUG, DISTURBANCES, by_disturbed_metric, by_rates
from standins.prober import number
from torchbisect.search.posterior import Count, Known, is_bad


@pytest.mark.parametrize(("good", "bad"), [(0.05, 0.6), (0.2, 1), (0.5, 1), (0.5, 0.5), (0.1, 0.1)])
def test_no_wrong_release_is_named_when_good_builds_fail_too(good, bad):
    scores = [by_rates(seed, good, bad, size=8) for seed in range(7)]
    assert not any(score.wrong for score in scores)
    assert sum(score.right for score in scores) >= (6 if good < bad else 3)


@pytest.mark.parametrize("seed", [1, 6, 7])
def test_a_rare_failure_of_every_build_that_first_shows_inside_is_no_change(seed):
    assert by_rates(seed, 0.05, 0.05).right


def test_the_finding_says_how_often_good_builds_fail(bisect):
    dice = random.Random(0)
    found = bisect(lambda p: BUG if number(p.build) >= 5 or dice.random() < 0.4 else "pass")
    assert found.places == [("regression", 4, 5)] and found[0].failure_rate == 1
    assert "Good builds fail in the same way too" in found[0].notes[0]


def test_one_failure_does_not_make_a_build_bad_where_good_ones_fail():
    known = Known(bad=Count(20, 0), good=Count(8, 22))
    verdicts = [is_bad(runs, known, 0.99) for runs in (Count(1, 0), Count(6, 0), Count(1, 2))]
    assert verdicts == [None, True, False]


@pytest.mark.parametrize("how", DISTURBANCES)
@pytest.mark.parametrize("step", [0.2, 0])
def test_disturbed_runs_neither_hide_a_step_nor_make_one(how, step):
    scores = [by_disturbed_metric(seed, step, how, size=8) for seed in range(7)]
    assert [(score.right, score.wrong) for score in scores] == [(True, False)] * 7


def test_a_slowdown_is_a_regression_though_an_end_was_disturbed_as_much():
    assert by_disturbed_metric(32, 0.2, "just as long as the slowdown").right
