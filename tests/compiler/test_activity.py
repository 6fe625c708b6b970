"""Whether a run that passes has done the failing run's work."""

import pytest

from torchbisect.compiler.activity import activity_of, shortcut
from torchbisect.model.records import Frame, Signature

REFUSED = Signature("1", "exception", "Unsupported", "side effect")


def activity(text):
    return activity_of(event.split() for event in text.split(","))


@pytest.mark.parametrize(
    ("failing", "passing", "how"),
    [
        ("raised f Unsupported", "frame f whole, frame g broken", None),
        ("raised f Unsupported", "raised f Unsupported", "compiles less"),
        ("raised f Unsupported", "frame f broken", "compiles less"),
        ("raised f Unsupported", "", "compiles less"),
        ("frame f broken, raised g SkipFrame", "frame f broken, raised g SkipFrame", None),
        ("frame f broken", "frame f whole", None),
        ("frame f whole", "frame f whole, raised f BackendCompilerFailed", "compiles less"),
        ("program 1 k.py 2 0", "program 1 k.py 0 0", "compiles less"),
    ],
)
def test_compiling_less(failing, passing, how):
    assert shortcut(activity(passing), activity(failing), [REFUSED], is_own_check=False) == how


@pytest.mark.parametrize(
    ("raiser", "is_own_check", "checks", "how"),
    [
        ("k.py", True, 2, "drops a check"),
        ("k.py", True, 3, None),
        ("train.py", True, 2, None),
        ("train.py", False, 2, "drops a check"),
    ],
)
def test_a_program_without_the_check_that_failed_is_no_mend(raiser, is_own_check, checks, how):
    failure = Signature("2", "exception", "AssertionError", "", frames=(Frame(raiser, "call"),))
    failing, passing = activity("program 1 k.py 1 3"), activity(f"program 1 l.py 1 {checks}")
    assert shortcut(passing, failing, [failure], is_own_check=is_own_check) == how


def test_only_a_plain_name_and_a_literal_make_a_line_to_paste():
    events = "setting torch.a True 0 x, setting torch.b;os inf 0 x, setting torch.c f() 0 x"
    assert [each.name for each in activity(events).settings.values()] == ["torch.a"]
