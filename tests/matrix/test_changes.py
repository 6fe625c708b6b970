"""What a run says of each cell, given the runs before it."""

import sqlite3
from contextlib import closing

import pytest

from standins.prober import failure, number, plan_of
from torchbisect.failures.signatures.identity import identified
from torchbisect.matrix import exit_code
from torchbisect.model.plans import Known, Metric
from torchbisect.model.records import Frame, Signature
from torchbisect.store import Store

VIEW, INDEX = failure("view size is not compatible"), failure("no such key", "KeyError")


def one_cell(nights, *story, **fields):
    nights.plan = plan_of({}, **fields)
    nights.behave = lambda probe: story[number(probe.build)]


def changes(report):
    return [result.change for result in report.results]


@pytest.mark.parametrize(
    ("story", "said", "codes"),
    [
        (["pass", VIEW, VIEW, INDEX, "pass"], [None, "new", "still", "changed", "fixed"], "01010"),
        ([VIEW, VIEW], [None, "still"], "10"),
        (["pass", "error", VIEW, "error", VIEW], [None, None, "new", None, "still"], "03130"),
        ([VIEW, "skip", "skip", VIEW], [None, "now_skipped", "now_skipped", "still"], "1330"),
        (["skip", VIEW], [None, "new"], "11"),
    ],
)
def test_one_build_a_night(nights, story, said, codes):
    one_cell(nights, *story)
    reports = [nights.run(night) for night in range(len(story))]
    assert [changes(report)[0] for report in reports] == said
    assert "".join(str(exit_code(report, "new")) for report in reports) == codes


def test_no_new_build_repeats_the_verdict_without_news(nights):
    one_cell(nights, "pass", VIEW)
    nights.run(0)
    nights.run(1)
    again = nights.run(1)
    assert (nights.prober.ran, changes(again)) == ([], ["still"])
    assert (exit_code(again, "any"), exit_code(again, "new")) == (1, 0)
    assert "repeats the previous verdict" in again.notes[0]


def test_several_builds_are_compared_in_historys_order_and_reported_as_given(nights):
    one_cell(nights, "pass", VIEW, "pass")
    nights.installed = ["1.1.0"]
    first = nights.run(2, 0, 1)
    assert [number(probe.build) for probe in nights.prober.ran] == [1, 2, 0]
    assert [(r.change, r.previous) for r in first.results] == [
        ("fixed", "1.1.0"),
        (None, None),
        ("new", "1.0.0"),
    ]
    assert changes(nights.run(2, 0, 1)) == [None, None, "still"]


def test_an_older_build_fixes_nothing_and_does_not_make_a_failure_new_again(nights):
    one_cell(nights, "pass", VIEW, VIEW)
    assert [changes(nights.run(build))[0] for build in (1, 0, 2)] == [None, None, "still"]


def test_another_variant_has_its_own_history(nights):
    one_cell(nights, "pass", VIEW)
    nights.run(0)
    nights.variant = "cu130"
    assert changes(nights.run(1)) == [None]


def test_a_picked_variant_inherits_only_from_the_others_that_were_picked(nights):
    one_cell(nights, "pass", "pass", VIEW, VIEW, VIEW, "pass")

    def night(build, variant, picks=True):
        nights.variant, nights.picks = variant, picks
        return changes(nights.run(build))[0]

    assert [night(1, "cu130"), night(2, "cu126", picks=False)] == [None, None]
    assert [night(2, "cu132"), night(3, "cu134"), night(3, "cu134")] == ["new", "still", "still"]
    assert night(5, "cu136") == "fixed"


def test_the_history_of_an_earlier_release_is_inherited(nights):
    one_cell(nights, VIEW, VIEW)
    nights.variant = "cu130"
    nights.run(0)
    with closing(sqlite3.connect(nights.store.path)) as database, database:
        assert database.execute("DELETE FROM notes WHERE kind = 'picked'").rowcount == 1
        database.execute("PRAGMA user_version = 1")
    Store(nights.store.path.parent).close()  # which migrates it
    nights.variant, nights.picks = "cu132", True
    assert changes(nights.run(1)) == ["still"]


def test_a_metric_that_moved(nights):
    metrics = (Metric("loss", compare="exact"), Metric("bytes", rtol=0.1))
    one_cell(nights, {"loss": 1.0, "bytes": 100.0}, {"loss": 1.5, "bytes": 101.0}, metrics=metrics)
    nights.run(0)
    for _ in range(3):
        assert nights.run(1).results[0].moved == {"loss": (1.0, 1.5)}


def test_known_covers_only_its_cells_builds_and_message(nights):
    known = Known({"ac": ("full",)}, "0..2", "view size", "upstream")
    nights.plan = plan_of({"ac": "none"}, {"ac": "full"}, known=(known,))
    story = ["pass", VIEW, INDEX, VIEW]
    nights.behave = lambda probe: story[number(probe.build)]
    results = nights.run(0, 1, 2, 3).results
    assert [r.expected for r in results] == [False, False, False, True] + [False] * 4
    assert [r.known for r in results[:2]] == [None, "upstream"]  # it passes, and that is reported


def test_a_known_failure_is_green_and_never_searched(nights):
    nights.plan = plan_of({"ac": "none"}, {"ac": "full"}, known=(Known({}, None, "view", "x"),))
    nights.run(0)
    nights.behave = lambda probe: VIEW if probe.job.cell["ac"] == "full" else "pass"
    report = nights.run(5, bisect=True)
    assert (exit_code(report, "any"), report.findings, len(nights.prober.ran)) == (0, (), 2)
    assert [result.known for result in report.results] == [None, "x"]
    assert report.rules == {f"repro/{VIEW.id}": "ac=full"}


def test_a_rule_leaves_out_the_cells_that_fail_in_another_way(nights):
    story = {"none none": "pass", "none on": "pass", "full none": VIEW, "full on": INDEX}
    nights.plan = plan_of(
        *(dict(zip(("ac", "compile"), key.split(), strict=True)) for key in story)
    )
    nights.behave = lambda probe: story[" ".join(probe.job.cell.values())]
    assert nights.run(0).rules == {
        f"repro/{VIEW.id}": "ac=full and compile=none",
        f"repro/{INDEX.id}": "ac=full and compile=on",
    }


def test_under_a_budget_the_cells_left_over_go_first_next_time(nights):
    nights.plan = plan_of(*({"n": str(n)} for n in range(3)))
    first = nights.run(0, budget=2)
    assert (first.out_of_budget, len(first.results)) == (True, 2)
    assert [result.cell["n"] for result in nights.run(1, budget=2).results] == ["0", "2"]
    last = nights.run(1, budget=2)
    assert (last.out_of_budget, len(last.results), len(nights.prober.ran)) == (False, 3, 1)


def test_a_check_that_names_another_thing_has_changed_unless_it_named_that_before(nights):
    frames = (Frame("train.py", "main", "assert close(got, want), name", 7),)
    seen = []
    for build, name in enumerate(["embed", "embed", "head", "embed"]):
        text = f"the gradient of {name} is wrong"
        check = identified(Signature("", "exception", "AssertionError", text, frames=frames))
        nights.behave = lambda probe, check=check: check
        seen.append(nights.run(build).results[0].change)
    assert seen == [None, "still", "changed", "still"]
