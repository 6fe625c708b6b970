"""Histories that are not monotonic: fixes, every transition, and a look inside."""

import random

import pytest

from standins.prober import failure, number

P, SKIP = "pass", "skip"
BUG = failure("view size is not compatible with the input")
OTHER = failure("gloo transport refused the connection", "OSError")
NO_API = failure("module 'torch' has no attribute 'accelerator'", "AttributeError")
HANG = failure("no exit within 60 s", "Timeout", kind="timeout")


@pytest.mark.parametrize(
    "ends",
    [
        {},
        {"find": "fix"},
        {"good": "1.15.0", "bad": "1.0.0"},
        {"find": "fix", "good": None, "bad": "1.2.0"},
        {"find": "fix", "good": "1.12.0", "bad": None},
        {"find": "fix", "good": None, "bad": None},
        {"good": None, "bad": None},
    ],
    ids=str,
)
def test_a_fix_is_found_however_it_is_asked_for(bisect, ends):
    found = bisect([BUG] * 6 + [P] * 10, **ends)
    assert found.places == [("fix", 5, 6)]
    assert found[0].signature == BUG and found.exit_code == 0
    assert f"searching for the fix of RuntimeError: {BUG.message}" in found.context.progress.said


@pytest.mark.parametrize(("old_end", "code"), [("error", 3), (SKIP, 1)])
@pytest.mark.parametrize("find", [None, "fix"])
def test_a_failing_end_that_did_not_run_is_not_said_to_pass(bisect, old_end, code, find):
    history = [old_end] + [P] * 7
    ends = {} if find else {"good": "1.7.0", "bad": "1.0.0"}
    found = bisect(history, find=find, prober={"width": 2}, **ends)
    assert [finding.kind for finding in found] == ["inconclusive"]
    assert "1.0.0" in found[0].stop.text and found.exit_code == code


@pytest.mark.parametrize("ends", [{}, {"good": None, "bad": None}], ids=str)
@pytest.mark.parametrize("find", [None, "all"])
@pytest.mark.parametrize("at", [1, 6, 14])
def test_a_bug_of_one_release_is_found_between_passing_ends(bisect, at, find, ends):
    found = bisect([P] * at + [BUG] + [P] * (15 - at), find=find, **ends)
    assert found.places == [("regression", at - 1, at), ("fix", at, at + 1)]


def test_a_look_inside_that_is_stored_runs_nothing(bisect):
    history, store = [P] * 6 + [BUG] + [P] * 9, {}
    first = bisect(history, prober={"store": store})
    second = bisect(history, prober={"store": store})
    assert second.places == first.places and not second.prober.ran


@pytest.mark.parametrize(
    ("size", "announced"), [(6, []), (16, ["looking at up to 14 more builds"])]
)
def test_a_long_look_inside_is_announced(bisect, size, announced):
    said = bisect([P] * size).context.progress.said
    assert [line.partition(",")[0] for line in said if "more builds" in line] == announced


def test_a_pass_is_found_between_failing_ends(bisect):
    found = bisect([BUG] * 4 + [P] * 2 + [BUG] * 10)
    assert found.places == [("fix", 3, 4), ("regression", 5, 6)]


@pytest.mark.parametrize(("did", "kind"), [(P, "no_failure"), (BUG, "always_failing")])
@pytest.mark.parametrize("find", [None, "fix", "all"])
def test_nothing_changed_is_said_only_after_a_look_inside(bisect, did, kind, find):
    found = bisect([did] * 8, find=find)
    assert found.places == [(kind, 0, 7)]
    assert len(found.prober.builds) == 8 and not found[0].untested
    assert found.exit_code == 1


@pytest.mark.parametrize("width", [1, 4])
def test_find_all_gives_every_transition_in_order(bisect, width):
    history = [BUG, P, P, SKIP, P, BUG, BUG, OTHER, OTHER, P, HANG, P]
    found = bisect(history, find="all", prober={"width": width})
    assert found.places == [
        ("fix", 0, 1),
        ("regression", 4, 5),
        ("changed", 6, 7),
        ("fix", 8, 9),
        ("regression", 9, 10),
        ("fix", 10, 11),
    ]
    assert [f.signature for f in found] == [BUG, BUG, OTHER, OTHER, HANG, HANG]
    assert found[2].signature_before == BUG


@pytest.mark.parametrize("find", [None, "fix", "all"])
def test_releases_older_than_the_api_are_shown_but_are_no_regression(bisect, find):
    found = bisect([NO_API] * 6 + [BUG] + [P] * 5, find=find)
    arrival = [] if find else [("changed", 5, 6)]  # asked where it began, that is the answer
    assert found.places == [*arrival, ("fix", 6, 7)]
    assert "no attribute" in found[0].trail[0].note


@pytest.mark.parametrize("seed", range(5))
def test_find_all_does_not_take_a_flaky_stretch_for_many_changes(bisect, seed):
    dice = random.Random(seed)

    def behave(probe):
        return BUG if 4 <= number(probe.build) < 12 and dice.random() < 0.6 else P

    found = bisect(behave, find="all")
    assert found.places == [("regression", 3, 4), ("fix", 11, 12)]
    assert all(finding.failure_rate for finding in found)
