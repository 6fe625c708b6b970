"""Each test has its own history and `known` entry, and no failure hides another."""

import pytest

from standins.prober import failure, number, plan_of
from standins.suites import CRASH, Suite, between, suite_plan
from torchbisect.matrix import exit_code
from torchbisect.model.plans import Known

OLD, VIEW = failure("an old bug"), failure("view size is wrong")
KEY = failure("no key", "KeyError", rank=1)


def with_tests(nights, story, **fields):
    nights.behave, nights.plan = Suite(story, passing=2), suite_plan(**fields)
    return nights.behave


def changes(report):
    [result] = report.results
    return result.change, {id: s.change for id, s in result.tests.items() if s.change}


def test_each_test_has_its_history(nights):
    tests = {"old": between(0, 2, OLD), "same": between(1, 3, OLD), "off": between(2, 2, "skip")}
    with_tests(nights, tests)
    reports = [nights.run(night) for night in range(5)]
    assert list(map(changes, reports)) == [
        (None, {}),
        ("new", {"old": "still", "same": "new"}),
        ("still", {"old": "still", "same": "still", "off": "now_skipped"}),
        ("still", {"old": "fixed", "same": "still"}),
        ("fixed", {"same": "fixed"}),
    ]
    assert [exit_code(report, "new") for report in reports] == [1, 1, 3, 0, 0]


def test_a_test_that_was_kept_from_running_is_no_pass_and_keeps_its_past(nights):
    with_tests(nights, {"crash": between(1, 2, CRASH), "old": between(0, 9, OLD)})
    reports = [nights.run(night) for night in range(4)]
    assert [exit_code(report, "new") for report in reports] == [1, 1, 3, 0]
    assert changes(reports[3]) == ("still", {"crash": "fixed", "old": "still"})


def test_history_from_before_there_were_tests_still_counts(nights):
    nights.behave, nights.plan = (lambda probe: OLD), suite_plan()
    nights.run(0)
    with_tests(nights, {"old": between(0, 9, OLD), "a": between(1, 9, VIEW)})
    assert changes(nights.run(1)) == ("new", {"old": "still", "a": "new"})


def test_a_run_of_one_test_leaves_the_history_alone(nights):
    tests = {"a": between(1, 9, VIEW), "b": between(0, 9, OLD)}
    with_tests(nights, tests)
    nights.run(0)
    with_tests(nights, tests, tests=("a",))
    assert changes(nights.run(1)) == ("new", {"a": "new"})
    with_tests(nights, tests)
    assert changes(nights.run(1)) == ("new", {"a": "new", "b": "still"})


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        ({"match": "old bug"}, {"a.py::x[1]"}),
        ({"tests": ("a.py::x[1]",)}, {"a.py::x[1]"}),
        ({"tests": ("a.py::x",)}, {"a.py::x[1]", "a.py::x[2]"}),
        ({"tests": ("*[2]", "b.py")}, {"a.py::x[2]", "b.py::y"}),
        ({"tests": ("a.py",), "match": "view"}, {"a.py::x[2]"}),
        ({}, {"a.py::x[1]", "a.py::x[2]", "b.py::y"}),
    ],
)
def test_a_cell_is_expected_only_if_every_failure_is(nights, entry, expected):
    did = {"a.py::x[1]": OLD, "a.py::x[2]": VIEW, "b.py::y": VIEW}
    known = Known(**{"cell": {}, "torch": None, "match": None, "why": "why", **entry})
    with_tests(nights, {id: between(0, 9, how) for id, how in did.items()}, known=(known,))
    report = nights.run(0)
    [result] = report.results
    assert {id for id, standing in result.tests.items() if standing.expected} == expected
    assert (result.expected, exit_code(report)) == ((True, 0) if not entry else (False, 1))


def test_a_known_failure_that_begins_is_no_news_beside_an_old_one(nights):
    tests = {"old": between(0, 9, OLD), "a": between(1, 1, VIEW)}
    with_tests(nights, tests, known=(Known({}, None, None, "why", ("a",)),))
    reports = [nights.run(night) for night in range(3)]
    assert exit_code(reports[1], "new") == 0
    assert reports[2].results[0].tests["a"].known == "why"


def test_ranks_hide_nothing_either(nights):
    nights.behave = lambda probe: [OLD, KEY] if number(probe.build) >= 4 else OLD
    nights.plan = plan_of(known=(Known({}, None, "old bug", "why"),))
    assert exit_code(nights.run(0), "new") == 0
    report = nights.run(6, bisect=True)
    assert (report.results[0].change, exit_code(report, "new")) == ("new", 1)
    assert [(f.after, f.signature.id) for f in report.findings if f.kind == "regression"] == [
        ("1.4.0", KEY.id)
    ]


def test_new_failures_are_bisected_once_and_share_their_probes(nights):
    tests = {"old": between(0, 19, OLD), "a": between(3, 19, VIEW), "b": between(3, 19, KEY)}
    suite = with_tests(nights, {**tests, "c": between(11, 19, VIEW)})
    nights.run(0)
    report = nights.run(8, bisect=True)
    assert [(f.after, f.tests) for f in report.findings] == [("1.3.0", ("a",)), ("1.3.0", ("b",))]
    assert {tuple(ids) for ids in suite.runs if len(ids) < 6} == {("a", "b")}
    assert nights.run(9, bisect=True).findings == ()
    assert [(f.after, f.tests) for f in nights.run(12, bisect=True).findings] == [
        ("1.11.0", ("c",))
    ]


def test_an_upgrade_says_whether_a_later_release_has_the_fix_each_time(nights):
    with_tests(nights, {"a": between(3, 11, VIEW), "b": between(2, 19, KEY)})
    for _ in range(2):
        report = nights.run(0, 5, bisect=True)
        assert [(f.tests, f.after, f.fixed_in, f.still_in) for f in report.findings] == [
            (("a",), "1.3.0", "1.12.0", None),
            (("b",), "1.2.0", None, "1.19.0"),
        ]
    assert {probe.build.label for probe in nights.prober.ran} == {"1.0.0"}  # where they last passed


def test_many_distinct_failures_share_their_probes(nights):
    story = {f"t{n}": between(3, 99, failure("broken", f"Error{n}")) for n in range(52)}
    suite = with_tests(nights, story)
    report = nights.run(0, 6, bisect=True)
    assert [finding.after for finding in report.findings] == ["1.3.0"] * 50
    assert "2 more failures" in report.notes[-1]
    assert len([ids for ids in suite.runs if len(ids) < 54]) < 30


def test_a_fix_is_that_of_all_the_findings_tests(nights):
    with_tests(nights, {"a": between(3, 6, VIEW), "b": between(3, 8, VIEW)})
    [finding] = nights.run(0, 4, bisect=True).findings
    assert (finding.tests, finding.fixed_in) == (("a", "b"), "1.9.0")


def test_a_test_that_passes_only_by_itself_is_not_fixed(nights):
    story = {"a": lambda *_: None, "b": lambda _, earlier, __: VIEW if earlier else None}
    with_tests(nights, story)
    nights.run(0)
    with_tests(nights, story, tests=("b",))
    report = nights.run(0)
    assert (changes(report), "whole suite" in report.notes[-1]) == ((None, {}), True)
