"""`--metric`: steps in a number, its noise, exact comparison and NaN."""

import random

import pytest

from standins.prober import failure, number, plan_of
from torchbisect.model.errors import UsageError
from torchbisect.model.plans import Metric
from torchbisect.model.records import Outcome


def printing(name, levels, noise=0.0, seed=0):
    dice = random.Random(seed)

    def behave(probe):
        level = levels[number(probe.build)]
        if level is None:
            return "skip"
        return {name: level + dice.gauss(0, noise) if noise else level}

    return behave


def steps(found):
    return [(finding.metric.before, finding.metric.after) for finding in found]


def declaring(name, compare):
    return plan_of(metrics=(Metric(name, compare=compare),))


@pytest.mark.parametrize(
    ("name", "compare", "options", "kind"),
    [
        ("saved_bytes", None, {}, "regression"),
        ("wait_per_sample", None, {}, "regression"),
        ("error", None, {"good": "1.15.0", "bad": "1.0.0"}, "fix"),
        ("throughput", None, {"good": None}, "changed"),
        ("loss", None, {"bad": None}, "changed"),
        ("throughput", None, {"find": "fix"}, "changed"),
        ("score", "higher", {}, "fix"),
        ("speed", "lower", {"good": None}, "regression"),
        ("peak_rss_mib", None, {"good": None}, "regression"),
    ],
)
def test_a_step_has_its_size_and_direction(bisect, name, compare, options, kind):
    behave = printing(name, [10.0] * 6 + [25.0] * 10)
    found = bisect(behave, plan=declaring(name, compare), metric=name, **options)
    assert found.places == [(kind, 5, 6)] and steps(found) == [(10, 25)]
    assert {5, 6} <= {number(probe.build) for probe in found.prober.ran if probe.cold}


def test_the_ends_tell_which_of_several_steps_is_the_regression(bisect):
    found = bisect(printing("cost", [50.0] * 4 + [90.0] * 6 + [20.0] * 6), metric="cost")
    assert found.places == [("regression", 9, 10)]


def test_cells_that_move_in_opposite_ways_tell_no_direction(bisect):
    def behave(probe):
        return {"cost": float(probe.job.cell["to"]) if number(probe.build) >= 6 else 50.0}

    found = bisect(behave, plan=plan_of({"to": "10"}, {"to": "90"}), metric="cost")
    assert found.places == [("changed", 5, 6)]


def test_find_all_reports_each_step(bisect):
    levels = [400.0] + [9.0] * 7 + [140.0] * 2 + [9.0] * 6
    found = bisect(
        printing("bytes", levels), plan=declaring("bytes", "lower"), metric="bytes", find="all"
    )
    assert found.places == [("fix", 0, 1), ("regression", 7, 8), ("fix", 9, 10)]
    assert steps(found) == [(400, 9), (9, 140), (140, 9)]


def test_a_step_between_equal_ends_is_found(bisect):
    found = bisect(printing("bytes", [9.0] * 9 + [140.0] + [9.0] * 6), metric="bytes")
    assert found.places == [("changed", 8, 9), ("changed", 9, 10)]


def test_the_number_counts_whatever_the_exit_code(bisect):
    def behave(probe):
        if number(probe.build) < 6:
            return {"bytes": 9.0}
        shown = (failure("too many bytes", "AssertionError"),)
        return Outcome("fail", probe.build, signatures=shown, metrics={"bytes": 140.0})

    assert bisect(behave, metric="bytes").places == [("regression", 5, 6)]


def test_builds_without_a_reading_give_a_range(bisect):
    found = bisect(printing("bytes", [9.0] * 6 + [None] * 2 + [20.0] * 8), metric="bytes")
    assert found.places == [("regression", 5, 8)] and found[0].untested == ("1.6.0", "1.7.0")


@pytest.mark.parametrize("seed", range(6))
def test_a_noisy_time_is_repeated_alone_until_the_sides_separate(bisect, seed):
    behave = printing("step_ms", [100.0] * 6 + [120.0] * 10, noise=4, seed=seed)
    found = bisect(behave, metric="step_ms", prober={"width": 4})
    assert found.places == [("regression", 5, 6)]
    step = found[0].metric
    assert step.after - step.before == pytest.approx(20, abs=8) and 2 < step.noise < 8
    assert all(probe.alone for probe in found.prober.ran)
    assert min(found.prober.builds["1.5.0"], found.prober.builds["1.6.0"]) >= 3


@pytest.mark.parametrize("seed", range(6))
def test_noise_alone_is_no_change(bisect, seed):
    found = bisect(printing("step_ms", [100.0] * 16, noise=4, seed=seed), metric="step_ms")
    assert found.places == [("no_failure", 0, 15)] and found.exit_code == 1
    assert "within the noise" in found[0].stop.text


@pytest.mark.parametrize(
    ("name", "timed"),
    [
        *((name, True) for name in ("step", "layernorm_ms", "memcpy_time", "bytes_per_s", "mfu")),
        *((name, False) for name in ("loss", "grad_norm", "saved_bytes", "growth_mib", "accuracy")),
    ],
)
def test_whatever_may_be_a_time_is_measured_alone(bisect, name, timed):
    found = bisect(printing(name, [10.0, 20.0]), size=2, metric=name, prober={"width": 4})
    assert {probe.alone for probe in found.prober.ran} == {timed}


def test_the_first_run_of_a_build_is_not_timed(bisect):
    def behave(probe):
        return {"seconds": 30.0 if probe.attempt == 0 else 10.0 + 5 * (number(probe.build) >= 6)}

    found = bisect(behave, metric="seconds")
    assert found.places == [("regression", 5, 6)] and steps(found) == [(10, 15)]
    assert all(probe.cold and probe.alone for probe in found.prober.ran)


@pytest.mark.parametrize("metric", ["loss", None])
@pytest.mark.parametrize("levels", [(2.5, 2.5000001), ("9f8e7d", "0a1b2c")])
def test_any_drift_of_an_exact_metric_is_a_change(bisect, levels, metric):
    plan = plan_of(metrics=(Metric("loss", compare="exact"),))
    found = bisect(printing("loss", [levels[0]] * 6 + [levels[1]] * 10), plan=plan, metric=metric)
    assert found.places == [("changed", 5, 6)] and steps(found) == [levels]


def test_a_hash_that_differs_between_runs_blames_no_build(bisect):
    plan = plan_of(metrics=(Metric("hash", compare="exact"),))
    found = bisect(lambda probe: {"hash": f"abc{probe.attempt}"}, plan=plan, metric="hash")
    assert found[0].kind == "inconclusive" and "between runs" in found[0].stop.text


def test_nan_is_a_failure(bisect):
    found = bisect(printing("loss", [2.5] * 6 + ["nan"] * 10), metric="loss")
    assert found.places == [("regression", 5, 6)]
    assert found[0].signature.message == "loss is NaN"


def test_a_step_of_warm_launches_alone_is_no_change(bisect):
    def behave(probe):
        return {"bytes": 20.0 if number(probe.build) >= 6 and not probe.cold else 9.0}

    found = bisect(behave, metric="bytes")
    assert [finding.kind for finding in found] == ["no_failure"]
    assert "Warm and cold" in found[0].notes[0]


def test_a_metric_that_is_not_printed_is_refused_with_near_names(bisect):
    with pytest.raises(UsageError, match="try saved_bytes"):
        bisect(printing("saved_bytes", [9.0] * 16), metric="saved_byte")
