import pytest

from standins.logs import traceback
from torchbisect.failures.metrics import MOST_METRICS, moved, parity_failure, read
from torchbisect.failures.signatures import same
from torchbisect.model.plans import Metric, Parity
from torchbisect.model.records import Outcome

PARITY = Parity("loss", 1e-3)


def values(log, *declared):
    return read([[log]], declared).last


@pytest.mark.parametrize(
    ("log", "expected"),
    [
        ("loss=3\nloss=2.5 lr=1e-4\n", {"loss": 2.5, "lr": 1e-4}),
        ("growth_mib=-22", {"growth_mib": -22}),
        ("50%|##| 1/2 [00:01<00:01, val/loss=.25]", {"val/loss": 0.25}),
        ("step=12ms, mem=3.5GiB, acc=90%.", {"step": 12, "mem": 3.5, "acc": 90}),
        ("loss=tensor(0.5, grad_fn=<Mean>)", {"loss": 0.5}),
        ("loss=NaN top=-inf", {"loss": "nan", "top": "-inf"}),
        ("torch=2.9.0 sha=12ab34 --lr=0.1 host=1.2.3.4 day=2026-01-02 mode=info", {}),
        ("DB_PASSWORD=1234 max_tokens=5", {"max_tokens": 5}),
        ("\x1b[32mloss=\x1b[0m1\r\n", {"loss": 1}),
    ],
)
def test_printed_numbers(judged, log, expected):
    found = judged({"code": 0, "log": log}).metrics
    assert found == {"seconds": 30, "peak_rss_mib": 512, **expected}


def test_the_repro_may_print_its_own_seconds(judged):
    assert judged({"code": 0, "log": "seconds=0.25"}).metrics["seconds"] == 0.25


def test_the_lowest_rank_that_prints_it_wins(judged):
    verdict = judged({"rank": 1, "code": 0, "log": "a=1 b=1"}, {"rank": 0, "code": 0, "log": "a=0"})
    assert (verdict.metrics["a"], verdict.metrics["b"]) == (0, 1)
    assert values("[rank0]:a=5\n[rank0]:a=0\n[rank1]:a=1\n") == {"a": 0}


def test_a_failed_run_has_metrics_but_not_from_its_traceback(command):
    source = """
        import warnings
        print("dim=7")
        def f(dim): raise ValueError("bad: dim=9")
        warnings.warn("old", stacklevel=1); f(dim=8)
    """
    verdict = command(source)
    assert verdict.status == "fail"
    assert verdict.metrics == {"seconds": 30, "peak_rss_mib": 512, "dim": 7}


def test_nor_from_later_lines_of_its_message(judged):
    text = traceback("ValueError: mismatch\nloss=9")
    assert judged({"code": 1, "log": "loss=1\n" + text, "exception": text}).metrics["loss"] == 1


def test_the_count_is_bounded_and_declared_ones_are_kept():
    found = values("loss=1\n" + "".join(f"m{n}=1\n" for n in range(5000)), Metric("loss"))
    assert len(found) == MOST_METRICS + 1
    assert {"loss", "m4999"} <= set(found)


@pytest.mark.parametrize(
    ("metric", "log", "expected"),
    [
        (Metric("loss", r"loss:\s+(\S+)"), "loss: 8.1\nloss:  7.5 tps: 3\nloss=1", 7.5),
        (Metric("tps", r"tps: (\S+)"), "tps: 6,512", 6512),
        (Metric("t", r"^\d+\.\d+$"), "x\n1.5\n", 1.5),
        (Metric("sum", r"sha (\w+)", "exact"), "sha 9f86d081", "9f86d081"),
        (Metric("sum", None, "exact"), "sum=9f86d081, done", "9f86d081"),
        (Metric("sum"), "sum=12345678901234567890", "12345678901234567890"),
        (Metric("sum"), "sum=1234e567", "1234e567"),
        (Metric("loss"), "loss=2\nloss=unknown val_loss=3", 2),
        (Metric("loss", r"loss: (\S+)"), "loss=2", None),
    ],
)
def test_declared_metrics(metric, log, expected):
    assert values(log, metric).get(metric.name) == expected


def test_nan_fails_only_where_it_is_declared(judged):
    ranks = {"code": 0, "log": "loss=1"}, {"code": 0, "log": "loss=-nan"}
    assert judged(*ranks).status == "pass"
    verdict = judged(*ranks, metrics=[Metric("loss")])
    assert verdict.status == "fail"
    assert [(found.kind, found.message) for found in verdict.signatures] == [
        ("mismatch", "loss is NaN")
    ]


def test_a_nan_that_later_values_hide_still_fails(judged):
    verdict = judged({"code": 0, "log": "norm=3\nnorm=nan\nnorm=2"}, metrics=[Metric("norm")])
    assert (verdict.signatures[0].message, verdict.metrics["norm"]) == ("norm is NaN", "nan")


def test_blocks_are_read_as_one_text():
    blocks = ["a=1 b=1 c=1\n=== FAILURES ===\n", "    f(a=9)\n=== end ===\n", "b=2\n"]
    assert read([blocks], [Metric("c")]).last == {"a": 1, "b": 2, "c": 1}


def outcome(**metrics):
    """One from a store that has only each metric's last value."""
    return Outcome("pass", None, metrics=metrics)


def printing(*losses):
    found = read([[f"[rank0]:loss={loss}\n[rank1]:loss=0\n" for loss in losses]], [Metric("loss")])
    return Outcome("pass", None, metrics=found.last, series=found.series)


@pytest.mark.parametrize(
    ("losses", "said"),
    [
        ((9, 5.001, 2), None),
        ((8, 6, 2), "loss is 8 at step 1, against 9"),
        ((9, "inf", 2), "loss is inf at step 2, against 5"),
        ((9, 5), "loss is not printed at step 3, against 2"),
        ((9, 5, 2, 2), "loss is 2 at step 4, against not printed"),
    ],
)
def test_parity_compares_every_step(losses, said):
    failure = parity_failure(PARITY, printing(*losses), printing(9, 5, 2), {})
    assert (failure and failure.message.partition(" in the baseline")[0]) == said


def test_parity_with_an_old_outcome_compares_the_last_values():
    assert parity_failure(PARITY, printing(9, 2), outcome(loss=2.0), {}) is None
    assert parity_failure(PARITY, printing(2, 9), outcome(loss=2.0), {}).type == "ParityMismatch"


def test_parity():
    def check(value, reference=556.238, parity=PARITY):
        own, baseline = (outcome(**{parity.metric: each}) for each in (value, reference))
        return parity_failure(parity, own, baseline, {"tp": "1"})

    assert check(556.5) is None
    assert check("ab12", "ab12") is None
    assert check(1.0, "nan") is None
    wrong = check(558.809)
    assert wrong.kind == "mismatch"
    assert all(part in wrong.message for part in ("558.809", "556.238", "tp=1"))
    assert wrong.id == check(1.0, 0.0).id == check("inf").id
    assert not same(wrong, check(1.0, parity=Parity("norm", 0.1)))
    assert not same(wrong, check("nan"))


def test_parity_does_not_pass_a_cell_that_printed_nothing():
    assert parity_failure(PARITY, outcome(), outcome(loss=1.0), {}).type == "MissingMetric"
    assert parity_failure(PARITY, outcome(loss=1.0), outcome(), {}) is None


@pytest.mark.parametrize(
    ("metric", "old", "new", "expected"),
    [
        (Metric("m", compare="exact"), 1.0, 1.0 + 1e-12, True),
        (Metric("m", compare="exact", rtol=1e-6), 1.0, 1.0 + 1e-12, False),
        (Metric("m", compare="exact"), "ab", "ab", False),
        (Metric("m", compare="exact"), "ab", "ac", True),
        (Metric("m"), 100.0, 104.0, False),
        (Metric("m"), 100.0, 80.0, True),
        (Metric("m", compare="higher", rtol=0.01), 100.0, 98.0, True),
        (Metric("m"), 1.0, "nan", True),
    ],
)
def test_moved(metric, old, new, expected):
    assert moved(metric, old, new) is expected
