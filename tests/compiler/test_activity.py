"""Whether a run that passes has done the failing run's work."""

import pytest

from torchbisect.compiler.activity import activity_of, shortcut
from torchbisect.model.records import Frame, Signature

REFUSED = Signature("1", "exception", "Unsupported", "side effect")
CHECKED = Signature("2", "exception", "AssertionError", "stride", frames=(Frame("k.py", "call"),))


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
        ("program k.py a 2", "program k.py b 0", "compiles less"),
    ],
)
def test_compiling_less(failing, passing, how):
    assert shortcut(activity(passing), activity(failing), [REFUSED]) == how


@pytest.mark.parametrize(("digest", "how"), [("same", "drops a check"), ("other", None)])
def test_the_same_program_without_its_check_is_no_mend(digest, how):
    failing, passing = activity("program k.py same 1"), activity(f"program l.py {digest} 1")
    assert shortcut(passing, failing, [CHECKED]) == how


def test_only_a_plain_name_and_a_literal_make_a_line_to_paste():
    events = "setting torch.a True 0 x, setting torch.b;os inf 0 x, setting torch.c f() 0 x"
    assert [each.name for each in activity(events).settings.values()] == ["torch.a"]
