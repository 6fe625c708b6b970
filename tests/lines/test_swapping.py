"""An edit in a warm process's memory does what the edited file would, or is refused."""

import json
import subprocess
import sys
import textwrap

import pytest

from torchbisect.lines import swaps
from torchbisect.lines.sources import Source
from torchbisect_workers.inside import swapping

RUN = """
import json, runpy, sys
site, plan, swapping = sys.argv[1], json.loads(sys.argv[2]), runpy.run_path(sys.argv[3])
sys.path.insert(0, site)
from ops import answer
swapping["swap"](plan, site)
import late
print(answer(), late.value)
"""
EDITS = {
    "function that was imported by name": "def answer(x={0}):\n    return x\n",
    "decorated": "import functools\n@functools.cache\ndef answer():\n    return {0}\n",
    "closure made at import": """
        def wrap(f):
            def inner():
                return f() * {0}
            return inner
        answer = wrap(lambda: 1)
    """,
    "private name and super": """
        class A:
            def get(self):
                return 1
        class B(A):
            __one = 1
            def get(self):
                return super().get() * self.__one * {0}
        answer = B().get
    """,
    "property under an if": """
        if True:
            class A:
                @property
                def size(self):
                    return {0}
        def answer():
            return A().size
    """,
}
BASES = "class A:\n    def get(self):\n        return {}\nclass B(A):\n    kind = 1\n{}"
CALL = "def answer():\n    return B().get()\n"
PAIRS = {
    **{name: (text.format(1), text.format(42)) for name, text in EDITS.items()},
    "override added": (
        BASES.format(41, CALL),
        BASES.format(41, f"    def get(self):\n        return super().get() + 1\n{CALL}"),
    ),
    "override dropped": (
        BASES.format(42, f"    def get(self):\n        return 1\n{CALL}"),
        BASES.format(42, CALL),
    ),
    "helper and import added": (
        "def answer():\n    return 1\n",
        "import math\ndef root():\n    return math.isqrt(1764)\ndef answer():\n    return root()\n",
    ),
}


def steps(old, new):
    return swaps.steps(*(Source("ops.py", textwrap.dedent(text).encode()) for text in (old, new)))


@pytest.mark.parametrize(("old", "new"), PAIRS.values(), ids=PAIRS)
def test_the_running_process_does_what_the_new_text_says(tmp_path, old, new):
    (tmp_path / "ops.py").write_text(textwrap.dedent(old))
    (tmp_path / "late.py").write_text("value = 'old'\n")
    (tmp_path / "blob").write_text("value = 'new'\n")
    plan = [
        {"path": "ops.py", "steps": steps(old, new)},
        {"path": "late.py", "steps": None, "blob": str(tmp_path / "blob")},
    ]
    command = [sys.executable, "-SBc", RUN, tmp_path, json.dumps(plan), swapping.__file__]
    assert subprocess.check_output(command, text=True) == "42 new\n"


@pytest.mark.parametrize(
    "text",
    [
        "LIMIT = {}\n",
        "register({})\n",
        "@register({})\ndef f():\n    pass\n",
        "class A(B{}):\n    pass\n",
    ],
)
def test_what_had_its_effect_at_import_is_left_to_an_overlay(text):
    assert steps(text.format(1), text.format(2)) is None


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("import a.b\nx = 1\n", "x = 1\n"),
        ("class B(A):\n    pass\nx = 1\n", "x = 1\n"),
        ("class E(Enum):\n    a = 1\n", "class E(Enum):\n    a = 1\n    b = 2\n"),
        (
            "@dataclass\nclass A:\n    a: int\n",
            "@dataclass\nclass A:\n    a: int\n    def f(): 1\n",
        ),
        ("class A:\n    def x(): 1\n    @x.setter\n    def x(): 2\n", "class A:\n    def x(): 1\n"),
    ],
)
def test_so_is_what_an_import_a_base_or_a_decorator_has_seen(old, new):
    assert steps(old, new) is None
