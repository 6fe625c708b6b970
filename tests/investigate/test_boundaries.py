"""Failures that turn into others, and hangs that are only slow runs."""

import random
from dataclasses import replace

import pytest

from standins.prober import failure, number, plan_of
from torchbisect.failures.signatures.identity import identified
from torchbisect.model.plans import Metric
from torchbisect.model.records import Frame, Outcome, Signature

P = "pass"
BUG = failure("view size is not compatible with the input")
OTHER = failure("gloo transport refused the connection", "OSError")
THIRD = failure("the mesh has no such dimension", "KeyError")
HANG = failure("no exit within 60 s", "Timeout", kind="timeout")


def check_of(name):
    frames = (Frame("train.py", "main", "assert close(got, want), f'{name} has drifted'", 7),)
    message = f"the optimizer state of {name} has drifted"
    return identified(Signature("", "exception", "AssertionError", message, frames=frames))


EMBED, HEAD = check_of("embed"), check_of("head")


@pytest.mark.parametrize("find", [None, "all"])
def test_each_way_of_failing_has_its_own_boundary(bisect, find):
    found = bisect([P] * 4 + [OTHER] * 3 + [THIRD] * 3 + [BUG] * 6, find=find)
    assert found.places == [("regression", 3, 4), ("changed", 6, 7), ("changed", 9, 10)]
    assert [finding.signature for finding in found] == [OTHER, THIRD, BUG]


def test_a_failure_that_another_may_have_hidden_says_so(bisect):
    found = bisect([P] * 4 + [OTHER] * 3 + [BUG] * 3)
    assert ["hidden" in " ".join(finding.notes) for finding in found] == [False, True]


@pytest.mark.parametrize("find", [None, "all"])
@pytest.mark.parametrize("passing", [3, 0])
def test_one_check_about_two_things_is_two_bugs_if_history_parts_them(bisect, find, passing):
    found = bisect([P] * passing + [EMBED] * (8 - passing) + [HEAD] * 4, find=find)
    assert found.places == [("regression", 2, 3)] * bool(passing) + [("changed", 7, 8)]
    assert (found[-1].signature_before, found[-1].signature) == (EMBED, HEAD)


@pytest.mark.parametrize("seed", range(4))
def test_a_check_that_names_something_else_each_time_is_one_bug(bisect, seed):
    dice, checks = random.Random(seed), [check_of(name) for name in ("embed", "head", "norm")]
    found = bisect(lambda probe: dice.choice(checks) if number(probe.build) >= 5 else P)
    assert found.places == [("regression", 4, 5)] and len(found.prober.ran) < 20


def test_a_cell_whose_check_later_names_another_thing_is_searched_too(bisect):
    def behave(probe):
        late = number(probe.build) >= 11 and probe.job.cell["tp"] == "2"
        return HEAD if late else EMBED if number(probe.build) >= 4 else P

    found = bisect(behave, plan=plan_of({"tp": "1"}, {"tp": "2"}))
    assert ("changed", 10, 11) in found.places and found[-1].cells == ({"tp": "2"},)


def test_expect_finds_a_short_stretch_where_passing_turns_into_another_failure(bisect):
    found = bisect([P] * 301 + [BUG] * 2 + [OTHER] * 197, expect="view size", max_probes=60)
    assert ("regression", 300, 301) in found.places


def taking(seconds):
    def behave(probe):
        needed, limit = seconds[number(probe.build)], probe.job.timeout
        if needed > limit:
            return Outcome("fail", probe.build, (HANG,), seconds=limit)
        return Outcome("pass", probe.build, seconds=needed)

    return behave


def test_a_slow_build_is_not_blamed_for_a_later_hang(bisect):
    found = bisect(taking([50] * 4 + [70] * 6 + [1e6] * 6))
    assert found.places == [("regression", 9, 10)]
    assert "limit of 60 s" in found[0].notes[0] and "slowdown" in found[0].notes[1]


def test_a_slowdown_past_the_limit_is_no_hang(bisect):
    (finding,) = bisect(taking([50] * 4 + [70] * 12))
    assert finding.kind == "no_failure" and "1.4.0 passes in 70 s" in finding.notes[-1]


def test_a_hang_far_from_the_passing_time_gets_no_more_time(bisect):
    found = bisect(taking([5] * 4 + [1e6] * 12))
    assert found.places == [("regression", 3, 4)]
    assert {probe.job.timeout for probe in found.prober.ran} == {60}


@pytest.mark.parametrize("most", [12, 200])
def test_an_exact_metric_is_read_from_cold_runs_once_warm_ones_are_distrusted(bisect, most):
    def behave(probe):
        passed = Outcome("pass", probe.build, metrics={"loss": 1.0 + (number(probe.build) >= 3)})
        return (
            passed
            if probe.cold
            else replace(passed, status="fail", signatures=(BUG,), launcher="warm")
        )

    plan = plan_of(metrics=(Metric("loss", compare="exact"),))
    found = bisect(behave, size=6, plan=plan, max_probes=most)
    assert len(found.prober.ran) <= min(most, 40)
    assert most == 12 or found.places == [("changed", 2, 3)]
