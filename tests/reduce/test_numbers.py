import ast
import math
import subprocess
import sys

import pytest

from torchbisect.reduce import numbers
from torchbisect.reduce.numbers import Difference, Gap
from torchbisect.reduce.script import Script

FIRST = Gap(0.5, 0.2)


@pytest.mark.parametrize(
    ("bad", "good", "counts"),
    [
        ([1.0, 2.0], [[1.0, 3.0], [1.0, 3.0]], True),
        ([2.0], [[2.000001], [2.000001]], False),  # rounding
        ([3e-8], [[1e-8], [1e-8]], False),  # all that is left after a cancellation
        ([5.0], [[1.0], [2.0]], False),  # a seed was cut
        ([math.nan], [[1.0], [1.0]], False),  # the finding had no NaN
        ([1.0], [[1.0, 1.0], [1.0, 1.0]], False),  # nor another shape
    ],
)
def test_a_difference_counts_only_if_it_is_like_the_first(bad, good, counts):
    assert numbers.is_like(numbers.apart(bad, good), FIRST) == counts


def test_the_value_that_differs_first_is_chosen_and_never_one_that_varies():
    def readings(time, loss, gradient):
        return {
            (0, "0"): [(1, [time]), (4, [time])],
            (1, "0"): [(2, [1.0]), (5, [loss])],
            (2, "0"): [(3, [gradient]), (6, [gradient])],
        }

    good = [readings(0.1, 0.9, 3.0), readings(0.2, 0.9, 3.0)]
    assert numbers.first_to_differ(readings(0.4, 0.5, 2.5), good) == 2
    assert numbers.first_to_differ(readings(0.4, 0.9, 3.0), good) is None


def test_between_cells_no_shard_and_no_ranks_own_batch_is_chosen():
    def readings(rank, loss, own_batch, shard):
        values = ([loss], own_batch, shard)
        return {(index, rank): [(index, value)] for index, value in enumerate(values)}

    good = [readings("0", 2.0, [5.0], [1.0, 1.0])] * 2
    for loss, chosen in ((2.5, 0), (2.0, None)):
        bad = readings("0", loss, [4.0], [1.0]) | readings("1", loss, [6.0], [1.0])
        assert numbers.last_to_differ(bad, good) == chosen


@pytest.mark.parametrize(
    ("bad", "good"),
    [
        (2.5, 3.0),
        (math.nan, 3.0),
        (3.0, math.inf),
        (0.0, -1e-9),
        (2.5000001, 2.50000033),
        ("int", "float"),
    ],
)
def test_the_assertion_holds_for_the_good_value_alone(bad, good):
    difference = Difference("0", *([v] if isinstance(v, float) else v for v in (bad, good)))
    for value, code in ((bad, 1), (good, 0)):
        literal = repr(value) if isinstance(value, str) else f"float('{value}')"
        script = Script(ast.parse(f"actual = {literal}\ncheck()"))
        text = numbers.against_good_value(script, difference).text
        done = subprocess.run([sys.executable, "-c", text], capture_output=True, text=True)
        assert (done.returncode, "AssertionError" in done.stderr) == (code, bool(code)), text
