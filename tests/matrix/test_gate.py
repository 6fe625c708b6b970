"""`gate: true`, and metrics beside an older build of the same run."""

import random
from dataclasses import replace

import pytest

from standins.prober import failure as raised
from standins.prober import number, outcome_of, plan_of
from torchbisect.matrix import exit_code
from torchbisect.model.plans import Known, Metric

GATED = (Metric("saved_bytes", compare="lower", gate=True),)


def measuring(nights, level, metrics=GATED, **fields):
    nights.plan = plan_of({}, metrics=metrics, **fields)
    nights.behave = lambda probe: {"saved_bytes": level(number(probe.build))}


def statuses(report):
    return [result.outcome.status for result in report.results]


def test_a_move_between_a_runs_builds_is_told_every_time_and_fails_nothing(nights):
    measuring(nights, lambda n: 140.0 if n else 9.0, (Metric("saved_bytes"),))
    for _ in range(2):
        report = nights.run(0, 1)
        assert (report.results[1].moved, exit_code(report)) == ({"saved_bytes": (9.0, 140.0)}, 0)


@pytest.mark.parametrize(
    ("compare", "level", "code"),
    [("lower", 20, 1), ("lower", 5, 0), ("lower", 10.2, 0), ("higher", 5, 1), ("exact", 9.9, 1)],
)
def test_only_a_move_for_the_worse_fails(nights, compare, level, code):
    measuring(
        nights, lambda n: level if n else 10.0, (Metric("saved_bytes", None, compare, gate=True),)
    )
    assert exit_code(nights.run(0, 1)) == code


def test_a_worse_level_fails_until_it_is_mended_or_known(nights):
    measuring(nights, lambda n: 140.0 if n >= 2 else 9.0)
    assert statuses(nights.run(0, 1, 2, 3)) == ["pass", "pass", "fail", "fail"]
    later = nights.run(4)
    assert (exit_code(later), exit_code(later, "new")) == (1, 0)
    assert (
        later.results[0].outcome.signatures[0].message == "saved_bytes is 140, against 9 on 1.1.0"
    )
    measuring(nights, lambda n: 140.0, known=(Known({}, None, "saved_bytes", "accepted"),))
    assert nights.run(5).results[0].expected
    assert statuses(nights.run(6)) == ["pass"]


def test_a_metric_that_is_no_longer_printed_does_not_pass(nights):
    nights.plan = plan_of({}, metrics=GATED)
    nights.behave = lambda probe: {} if number(probe.build) else {"saved_bytes": 9.0}
    assert statuses(nights.run(0, 1)) == ["pass", "fail"]


def failure(report):
    [signature] = report.results[-1].outcome.signatures
    return signature.type, signature.message


@pytest.mark.parametrize("level", [3.0, 30.0])
def test_with_no_direction_a_move_either_way_fails(nights, level):
    measuring(nights, lambda n: level if n else 10.0, (Metric("saved_bytes", gate=True),))
    assert failure(nights.run(0, 1)) == (
        "MetricRegression",
        f"saved_bytes is {level:g}, against 10 on 1.0.0. If that is better, declare `compare`",
    )


def test_a_metric_that_was_never_printed_fails_even_where_its_level_is_known(nights):
    known = (Known({}, None, "MetricRegression: saved_bytes", "accepted"),)
    nights.plan = plan_of({}, metrics=GATED, known=known)
    report = nights.run(0)
    assert (exit_code(report), failure(report)[0]) == (1, "MetricNotPrinted")


def repeating(nights, old, new, compare="lower"):
    """Each build prints its values in turn, run after run."""

    def behave(probe):
        values = new if number(probe.build) else old
        return {"m": values[probe.attempt % len(values)]}

    nights.plan, nights.behave = (
        plan_of({}, metrics=(Metric("m", None, compare, gate=True),)),
        behave,
    )
    return nights.run(0, 1)


@pytest.mark.parametrize(
    ("old", "new", "compare"),
    [
        (["c0ffee"], ["facade", "decade"], "exact"),
        ([2.0], [2.01, 1.99], "exact"),
        ([100.0], [60.0, 140.0], "lower"),
    ],
)
def test_a_value_that_is_no_longer_steady_fails(nights, old, new, compare):
    assert failure(repeating(nights, old, new, compare))[0] == "UnsteadyMetric"


@pytest.mark.parametrize(
    ("old", "new"),
    [([50.0, 100.0, 150.0], [60.0, 110.0, 160.0]), (["abcdef", "fedcba"], ["bbbbbb"])],
)
def test_what_repeats_cannot_settle_is_an_error(nights, old, new):
    report = repeating(nights, old, new)
    assert (statuses(report), exit_code(report)) == (["pass", "error"], 3)


def test_chosen_tests_are_gated_among_the_runs_builds_and_never_by_the_whole_suite(nights):
    measuring(nights, lambda n: 140.0 if n == 2 else 9.0)
    nights.run(0)
    nights.plan = replace(nights.plan, jobs=(replace(nights.plan.jobs[0], tests=("t.py",)),))
    assert statuses(nights.run(1, 2)) == ["pass", "fail"]
    alone = nights.run(2)
    assert statuses(alone) == ["pass"] and "saved_bytes was not gated" in alone.notes[-1]


def test_noise_fails_nothing_and_a_real_move_shows_through_it(nights):
    dice, red = random.Random(1), {1: 0, 2: 0}
    for night in range(20):
        for factor in red:
            nights.setting["inputs"] = f"{night} {factor}"
            measuring(nights, lambda n, by=factor: dice.gauss(100, 10) * (by if n else 1))
            nights.plan = plan_of({}, metrics=GATED, name=nights.setting["inputs"])
            red[factor] += exit_code(nights.run(0, 1))
    assert red == {1: 0, 2: 20}


def test_a_gated_move_is_searched_and_so_is_its_fix(nights):
    measuring(nights, lambda n: 140.0 if 3 <= n < 9 else 9.0)
    for _ in range(2):
        [finding] = nights.run(0, 6, bisect=True).findings
        assert (finding.after, finding.metric.after, finding.fixed_in) == ("1.3.0", 140.0, "1.9.0")


def test_torch_is_not_blamed_for_a_move_that_an_edit_made(nights):
    measuring(nights, lambda n: 9.0)
    nights.run(0)
    nights.setting["inputs"] = "edited"
    measuring(nights, lambda n: 140.0)
    assert [finding.cause for finding in nights.run(4, bisect=True).findings] == ["project"]


def test_small_steps_add_up(nights):
    measuring(nights, lambda n: 100 * 1.03**n)
    assert statuses(nights.run(0, 1, 2)) == ["pass", "pass", "fail"]
    nights.plan = plan_of({}, metrics=GATED, name="nightly")
    assert [exit_code(nights.run(night)) for night in range(3)] == [0, 0, 1]


def test_a_failed_gate_does_not_hide_a_worse_one(nights):
    measuring(nights, lambda n: (9.0, 10.0, 10.0, 14_000.0)[n])
    assert [exit_code(nights.run(night), "new") for night in range(4)] == [0, 1, 0, 1]


def test_a_known_failure_does_not_excuse_its_cells_gate(nights):
    nights.plan = plan_of({}, metrics=GATED, known=(Known({}, None, "cannot save", "reported"),))
    nights.behave = lambda probe: replace(
        outcome_of(probe, raised("cannot save")),
        metrics={"saved_bytes": 50.0 if number(probe.build) else 5.0},
    )
    assert [exit_code(nights.run(*builds)) for builds in ((0,), (0, 1))] == [0, 1]


def test_a_level_in_another_unit_is_not_taken_for_a_better_one(nights):
    nights.plan = plan_of({}, metrics=GATED)
    levels = [(800.0, "KiB"), (3.0, "MiB")]

    def behave(probe):
        value, unit = levels[number(probe.build)]
        return replace(outcome_of(probe, {"saved_bytes": value}), units={"saved_bytes": unit})

    nights.behave = behave
    report = nights.run(0, 1)
    assert exit_code(report) == 3 and "one unit" in report.results[1].outcome.reason


def test_a_cell_whose_parity_baseline_is_known_to_fail_is_not_green(site):
    site.release("2.8.0")
    site.write("r.py", "import os\nassert os.environ['BISECT_FUSED'] == 'on'\nprint('loss=2')")
    parity, known = "{metric: loss, baseline: {fused: off}}", "[{cell: {fused: off}}]"
    repro = f"{{script: r.py, axes: {{fused: [off, on]}}, parity: {parity}, known: {known}}}"
    site.write("matrix.yaml", f"repros: {{r: {repro}}}")
    assert "gave no loss to compare" in site.json("run", code=3)["results"][1]["reason"]
