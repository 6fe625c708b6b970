"""What is red and since when, what changed then, and what flakes."""

import json
from dataclasses import replace

import pytest

from standins.nights import DAY, FIRST, label, on_nightly
from standins.runs import VIEW, WRONG, regression, result
from torchbisect.model.records import Standing, SuiteTest
from torchbisect_workers.types import Wheel, digest_of


def onsets(row):
    return [
        (each["before"] and each["before"]["run"], each["first"]["run"], each["current"])
        for each in row["onsets"]
    ]


def suite(night, **signs):
    """`F` and `V` fail, `x` fails as the config expects, and `E` was not run."""
    kinds = {
        ".": SuiteTest("pass"),
        "F": SuiteTest("fail", 0, (WRONG,)),
        "V": SuiteTest("fail", 0, (VIEW,)),
        "x": SuiteTest("fail", 0, (WRONG,)),
        "E": SuiteTest("error", reason="the run crashed"),
    }
    tests = {f"t.py::{name}": kinds[sign] for name, sign in signs.items()}
    known = {f"t.py::{name}": Standing(True) for name, sign in signs.items() if sign == "x"}
    sign = next((sign for sign in "FVx" if sign in signs.values()), ".")
    return on_nightly(night, sign, outcome={"tests": tests}, repro="unit", tests=known)


@pytest.mark.parametrize(
    ("signs", "state", "expected"),
    [
        (".F..FF", "fail", [("n3", "n4", True)]),
        (".E-FEs-FE", "fail", [("n0", "n3", True)]),
        ("FF", "fail", [(None, "n0", True)]),
        ("xxF", "fail", [("n1", "n2", True)]),
        (".FFVV", "fail", [("n0", "n1", False), ("n2", "n3", True)]),
        ("FF.", "pass", []),
        (".Fx", "known", []),
        ("..E", "error", []),
        ("..s", "skip", []),
    ],
)
def test_only_a_verdict_begins_or_ends_a_red_stretch(nights, signs, state, expected):
    nights.play(signs)
    row = nights.row()
    assert (row["state"], onsets(row)) == (state, expected)
    assert [status is None for status in row["statuses"]] == [sign == "-" for sign in signs]
    assert row["red_since"] == (row["onsets"][0]["first"] if expected else None)


def test_each_test_of_a_suite_is_red_since_its_own_night(nights):
    for night, (a, b, c) in enumerate(["..x", "F.x", "FVx", "FEx", "FVx"]):
        nights.add(suite(night, a=a, b=b, c=c))
    row = nights.row("unit")
    assert onsets(row) == [("n0", "n1", True), ("n1", "n2", True)]
    assert [[f["test"] for f in o["failures"]] for o in row["onsets"]] == [["t.py::a"], ["t.py::b"]]
    assert row["onsets"][1]["start"].endswith(f"--bad {label(2)} --test t.py::b")


def test_a_known_failure_that_keeps_tests_from_running_is_not_green(nights):
    nights.add(suite(0, a="x", b="E"))
    row = nights.row("unit")
    assert (row["state"], row["reason"]) == ("error", "the run crashed")


def test_all_that_changed_on_the_night_is_told(nights):
    with nights.store() as store:
        store.remember("lock", "l0", "numpy==1.26.4\ntorch==1\ntriton==3.4.0\n")
        store.remember("lock", "l1", "numpy==2.2.6\ntorch==2\ntriton==3.4.0\n")
    for night, sign in enumerate(".F"):
        names = ("lock", "inputs", "machine", "project_commit")
        nights.play(sign, outcome={name: f"{name[0]}{night}" for name in names}, job=f"j{night}")
    assert nights.row()["onsets"][0]["changed"] == {
        "torch": [f"{label(0)}+cu128", f"{label(1)}+cu128"],
        "revision": ["p0", "p1"],
        "files": True,
        "job": True,
        "package_changes": {"numpy": ["1.26.4", "2.2.6"]},
        "machine": ["m0", "m1"],
    }
    told = ("project p0 -> p1", "repro's files", "the config", "numpy 1.26.4 -> 2.2.6", "m0 -> m1")
    assert [words for words in told if words not in nights.show()] == []


def test_what_an_older_release_did_not_record_is_no_change(nights):
    nights.add(on_nightly(0))
    nights.add(on_nightly(0, "F", outcome={"project_commit": "p", "machine": "m"}, job="j"))
    assert "nothing that is recorded" in nights.show()
    assert nights.row()["onsets"][0]["start"] is None


def test_a_finding_belongs_to_its_failure_cell_channel_and_stretch(nights):
    def found(night, **fields):
        ends = {"before": label(night - 1), "after": label(night), "run": f"n{night}"}
        return regression(**{"cell": {}, "cells": ()} | ends | fields)

    nights.play(".")
    nights.add(on_nightly(1, "F"), findings=(found(1),))
    nights.play(".")
    others = found(3, signature=VIEW), found(3, cell={"a": "b"}), found(3, after="2.9.0")
    nights.add(on_nightly(3, "F"), findings=others)
    assert nights.row()["onsets"][0]["findings"] == []
    assert f"bisect start train --good {label(2)} --bad {label(3)}" in nights.show()
    nights.add(on_nightly(4, "F"), findings=(found(3, run="n4"),))
    nights.add(on_nightly(5, "F"), findings=(found(5, kind="inconclusive"),))
    assert [finding["run"] for finding in nights.row()["onsets"][0]["findings"]] == ["n4"]
    assert f"regression between {label(2)} and {label(3)}" in nights.show()
    assert "bisect show n4" in nights.show()


def test_a_finding_that_clears_torch_names_only_the_build_that_passed(nights):
    found = regression(cell={}, cause="project", before=label(0), after=label(0))
    nights.play(".")
    nights.add(on_nightly(1, "F"), findings=(found,))
    assert "regression caused by the project" in nights.show()


@pytest.mark.parametrize(
    ("signs", "stretches"),
    [(".F..F.EF.", [3]), (".F..F.", []), (".F.V.F.V", []), ("FEFEF", []), ("F.F.F" + "." * 56, [])],
)
def test_a_failure_that_comes_again_and_again_flakes(nights, signs, stretches):
    nights.play(signs)
    assert [flake["stretches"] for flake in nights.row()["flakes"]] == stretches


def test_a_failure_that_comes_and_goes_with_nothing_changed_flakes(nights):
    for sign in ".F":
        nights.add(on_nightly(0, sign), on_nightly(0, sign, repro="unit"))
    assert nights.row()["flakes"] == []
    nights.add(on_nightly(0), on_nightly(1, repro="unit"))
    assert [flake["nothing_changed"] for flake in nights.row()["flakes"]] == [True]
    assert nights.row("unit")["flakes"] == []


def test_a_test_flakes_in_a_suite_that_another_keeps_red(nights):
    for night, sign in enumerate("V.V.V"):
        nights.add(suite(night, a="F", b=sign))
    assert [(f["test"], f["failed"]) for f in nights.row("unit")["flakes"]] == [("t.py::b", 3)]


def test_an_older_build_has_a_row_of_its_own(nights):
    for latest in ("2.9.0", "2.9.0", "2.10.0"):
        nights.add(result({}, latest, WRONG), result({}, "2.8.0"), on_nightly(nights.count))
    nights.add(result({}, "2.5.0"))
    assert {row["channel"]: row["statuses"] for row in nights.rows()} == {
        "release": ["fail", "fail", "fail", None],
        "2.8.0": ["pass", "pass", "pass", None],
        "2.5.0": [None, None, None, "pass"],
        "nightly": ["pass", "pass", "pass", None],
    }
    assert [row["flakes"] for row in nights.rows()] == [[]] * 4


def test_variants_share_a_row_if_they_were_picked_in_turn(nights):
    nights.play(".F", build={"variant": "cu126"})
    nights.play("F", build={"variant": "cu130"})
    assert [row["channel"] for row in nights.rows()] == ["nightly cu126", "nightly cu130"]
    with nights.store() as store:
        channels = [f"nightly {variant} cpu py3.11" for variant in ("cu126", "cu130")]
        store.remember("picked", digest_of("nights", "train"), json.dumps(channels))
    assert onsets(nights.row()) == [("n0", "n1", True)]


def test_the_cuda_of_a_pypi_release_makes_no_new_row(nights):
    for night, variant in enumerate(("cu126", "cu128")):
        wheel = Wheel(f"torch-{label(night)}-cp311-none-any.whl")
        nights.play(".", build={"variant": variant, "wheel": wheel})
    assert nights.row()["statuses"] == ["pass", "pass"]


def test_what_says_nothing_of_a_cell_does_not_end_its_stretch(nights):
    nights.play(".F")
    passed = on_nightly(1)
    nights.add(on_nightly(1, "F"), on_nightly(1, build={"is_patched": True, "patch": "patch.1"}))
    nights.add(on_nightly(1, "F"), state="interrupted")
    nights.add(passed, state="interrupted")
    nights.add(passed, argv=("run", "--test", "t.py::a"))
    nights.add(passed, argv=("run", "train", "--", "--quick"))
    nights.add(passed, command="start")
    nights.add(passed, config="another")
    nights.add(passed, id="namesake")
    with nights.store() as store:
        store.add_results("namesake", "elsewhere/train.py", "nightly", [passed])
    assert nights.row()["statuses"] == ["pass", "fail", "fail", "fail"]
    assert [row["statuses"] for row in nights.rows("train", "--", "--quick")] == [["pass"]]


def test_a_cell_that_is_no_longer_run_retires(nights):
    nights.add(on_nightly(0, "F", {"ac": "old"}), on_nightly(0, cell={"ac": "new"}))
    nights.add(on_nightly(1, cell={"ac": "new"}))
    assert "since 2025-07-01, last run 2025-07-01" in nights.show()
    nights.add(on_nightly(2, cell={"ac": "new"}), started=FIRST + 31 * DAY)
    assert [row["state"] for row in nights.rows()] == ["pass", "retired"]
    assert nights.show().startswith("1 of 1 cell passed")


def test_a_step_is_told_with_what_changed_and_a_broken_run_gives_no_reading(nights):
    for night in range(14):
        level = 100.0 + night % 3 if night < 7 else 130.0 + night % 2
        metrics = {"ms": level, "coarse": level, "hash": "bb" if night > 11 else "aa"}
        nights.play(".", outcome={"metrics": metrics})
    nights.play("F", outcome={"metrics": {"hash": "cc"}})
    reused = on_nightly(15, outcome={"metrics": {"hash": "dd"}})
    nights.add(replace(reused, outcome=replace(reused.outcome, cached=True)))
    steps = nights.row()["steps"]
    assert [(step["metric"], step["first"]["run"]) for step in steps] == [
        ("ms", "n7"),
        ("hash", "n12"),
    ]
    assert steps[0]["changed"]["torch"][1] == f"{label(7)}+cu128"
    assert "2025-07-13: train on nightly, hash aa -> bb" in nights.show()


def test_with_torch_unchanged_the_next_step_searches_the_revisions(nights):
    for sign, sha in ((".", "a" * 40), ("F", "b" * 40)):
        nights.add(on_nightly(0, sign, outcome={"project_commit": sha}))
    start = nights.row()["onsets"][0]["start"]
    assert start.endswith(f"--good rev:{'a' * 12} --bad rev:{'b' * 12} --torch {label(0)}")
