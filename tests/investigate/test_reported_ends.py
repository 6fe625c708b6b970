"""The versions that an issue's text gives say where a search starts, and never where it ends."""

from pathlib import Path

import pytest

from standins.prober import failure, plan_of
from torchbisect.model.plans import Origin

VIEW = failure("view size is wrong")
BREAKS_IN_5 = ["pass"] * 5 + [VIEW] * 5


def of_issue(good, bad):
    return plan_of(origin=Origin(Path("issue.md"), good=good, bad=bad, is_issue=True))


@pytest.mark.parametrize(
    ("good", "bad"), [("1.6.0", "1.8.0"), ("1.1.0", "1.3.0"), ("1.8.0", "1.2.0"), ("1.7.0", None)]
)
def test_an_end_that_is_wrong_does_not_end_the_search(bisect, good, bad):
    found = bisect(BREAKS_IN_5, plan=of_issue(good, bad), good=None, bad=None)
    assert found.places == [("regression", 4, 5)]


def test_an_end_from_a_flag_is_kept(bisect):
    [finding] = bisect(BREAKS_IN_5, plan=of_issue("1.1.0", "1.8.0"), good="1.6.0", bad=None)
    assert (finding.kind, finding.before) == ("always_failing", "1.6.0")


@pytest.mark.parametrize(("find", "place"), [(None, ("regression", 1, 2)), ("fix", ("fix", 4, 5))])
def test_only_a_flag_asks_for_a_fix(bisect, find, place):
    history = ["pass"] * 2 + [VIEW] * 3 + ["pass"] * 2
    found = bisect(history, plan=of_issue("1.6.0", "1.3.0"), good=None, bad=None, find=find)
    assert found.places == [place]
