"""From two releases to the lines, on small stand-ins for torch that really run."""

import subprocess

import pytest

from standins.running import RunningWorld, run_python
from standins.small_torches import BRANCH, harmless, places, world_of
from torchbisect.investigate.explain.lines import LEAST_SECONDS
from torchbisect.lines.candidates import FEW


def exit_code_when_patched(world, build, diff):
    with world.prober.site_packages(None, build) as site:
        subprocess.run(["patch", "-p1", "--quiet"], input=diff.encode(), cwd=site, check=True)
        return run_python(site, world.script, site)


TWO = """
    def a():
        return {0}

    def b():
        return {0}

    def answer():
        return 42 {1} a() * b()
"""
HALF = "def half():\n    return {}\ndef other():\n    pass\n"
IMPORTS = "from torch.{} import half, other\ndef answer():\n    return 2 * half()\n"
GUARDED = """
    try:
        from torch.{} import half
    except ImportError:
        half = None
    def answer():
        return 2 * half()
"""
LATE = "def answer():\n    from torch.{} import half\n    return 2 * half()\n"
TABLE = "def build():\n    return [{}]\nTABLE = build()\ndef answer():\n    return TABLE[0]\n"
RENDERS = """
    TEXT = open(__file__.replace("ops.py", "sum.py.jinja")).read()
    def answer():
        return eval("".join(TEXT.splitlines()[1:]))
"""
CONFIG_MODULE = """
    class ConfigModule(type(__import__("sys"))):
        def __getattr__(self, name):
            return self.values[name]

    def install(module):
        module.values = {"limit": vars(module).pop("limit")}
        module.__class__ = ConfigModule
"""
DEFAULTS = (
    "import sys\nfrom torch.utils._config_module import install\nlimit = {}\n"
    "install(sys.modules[__name__])\n"
)
LOOKS_UP = "from torch import config as c\ndef answer():\n    return getattr(c, 'lim' + 'it')\n"
TRACER = """
    import dis
    class Translator:
        def starts_line(self, lineno):
            self.lineno = lineno

        def run(self, function):
            self.f_code = function.__code__
            for _, line in dis.findlinestarts(self.f_code):
                self.starts_line(line)
            return self.f_code.co_consts[-1]
"""
TRACED = """
    from torch._dynamo.symbolic_convert import Translator
    def never_called():
        return {}
    def answer():
        return Translator().run(never_called)
"""
KINDS = {
    "branch": (*BRANCH, ["Op.call"]),
    "elif": (
        "def answer(k='b'):\n    if k == 'a':\n        return 1\n    else:\n        return 42\n",
        "def answer(k='b'):\n    if k == 'a':\n        return 2 - 1\n    elif k == 'b':\n"
        "        return 3\n    else:\n        return 42\n",
        ["answer"],
    ),
    "value": (
        {
            "config": "limit = 42\nother = 1\n",
            "ops": "from torch import config\ndef answer():\n    return config.limit\n",
        },
        {"config": "limit = 7\nother = 2\n"},
        ["limit"],
    ),
    "registration": (
        """
        TABLE = {}
        def register(*names):
            return lambda f: TABLE.update(dict.fromkeys(names, f))

        @register(
            "add",
            "alias",
        )
        def rule():
            return 42

        def answer():
            return TABLE["alias"]()
        """,
        """
        TABLE = {}
        def register(*names):
            return lambda f: TABLE.update(dict.fromkeys(names, f))

        @register(
            "mul",
            "add",
        )
        def rule():
            return 42

        def answer():
            return TABLE["alias"]()
        """,
        ["rule"],
    ),
    "override": (
        "class A:\n    def size(self):\n        return 42\nclass B(A):\n    kind = 1\n"
        "def answer():\n    return B().size()\n",
        "class A:\n    def size(self):\n        return 42\nclass B(A):\n    kind = 1\n"
        "    def size(self):\n        return 0\ndef answer():\n    return B().size()\n",
        ["B.size"],
    ),
    "helper that is gone": (
        {
            "ops": "from torch.old import double\ndef answer():\n    return double(21)\n",
            "old": "import operator\ndef double(x):\n    return operator.mul(x, 2)\n",
        },
        {"ops": "def answer():\n    return 21\n", "old": None},
        ["answer"],
    ),
    "private name": (
        "class A:\n    def __half(self):\n        return 21\n    def get(self):\n"
        "        return 2 * self.__half()\ndef answer():\n    return A().get()\n",
        "class A:\n    def get(self):\n        return 21\ndef answer():\n    return A().get()\n",
        ["A.get"],
    ),
    "a name from another module": (
        {"ops": IMPORTS.format("exact"), "exact": HALF.format(21), "fast": HALF.format(20)},
        {"ops": IMPORTS.format("fast")},
        ["half"],
    ),
    "the same with a fallback": (
        {"ops": GUARDED.format("exact"), "exact": HALF.format(21), "fast": HALF.format(20)},
        {"ops": GUARDED.format("fast")},
        ["half"],
    ),
    "the same inside a function": (
        {"ops": LATE.format("exact"), "exact": HALF.format(21), "fast": HALF.format(20)},
        {"ops": LATE.format("fast")},
        ["answer"],
    ),
    "a template that is read at import": (
        {"ops": RENDERS, "sum.py.jinja": "{# one #}\n40\n+\n2\n"},
        {"sum.py.jinja": "{# two #}\n40\n-\n2\n"},
        [None],
    ),
    "a function that runs at import": (TABLE.format(42), TABLE.format(7), ["build"]),
    "a default that is read by its name": (
        {"ops": LOOKS_UP, "utils/_config_module": CONFIG_MODULE, "config": DEFAULTS.format(42)},
        {"config": DEFAULTS.format(7)},
        ["limit"],
    ),
    "code that is only traced": (
        {"ops": TRACED.format(42), "_dynamo/symbolic_convert": TRACER},
        {"ops": TRACED.format(7)},
        ["never_called"],
    ),
    "two together": (
        TWO.format(1, "*"),
        TWO.format(0, "*"),
        ["a", "b"],
    ),
}


@pytest.mark.parametrize(("old", "new", "names"), KINDS.values(), ids=KINDS)
def test_each_kind_of_change_is_proven_and_its_diff_is_a_workaround(tmp_path, old, new, names):
    world = world_of(tmp_path, old, new)
    finding = world.search()
    assert (finding.level, finding.stop.code, finding.suspects) == ("line", "answered", ())
    assert sorted(function for _, function in places(finding)) == names
    assert (finding.culprit.proof, finding.culprit.applies_to) == ("undo_and_redo", "2.9.0")
    assert "noise" not in finding.culprit.diff
    assert exit_code_when_patched(world, world.new, finding.culprit.diff) == 0


def test_a_value_that_only_the_repro_reads_is_tried(tmp_path):
    script = "import torch.ops\nassert torch.ops.TABLE == [42]\n"
    finding = world_of(tmp_path, TABLE.format(42), TABLE.format(7), script).search()
    assert places(finding) == [("torch/ops.py", "build")]


def test_a_repro_that_patches_open_is_recorded(tmp_path):
    script = (
        "import torch.ops\nfrom unittest import mock\n"
        "with mock.patch('builtins.open', mock.mock_open()):\n    assert torch.ops.answer() == 42"
    )
    assert places(world_of(tmp_path, *BRANCH, script).search()) == [("torch/ops.py", "Op.call")]


def test_python_that_was_imported_and_not_tried_is_not_cleared(tmp_path):
    old, new = ({f"m{n}": f"X = {x}\n" for n in range(FEW + 1)} for x in (1, 2))
    script = f"for n in range({FEW + 1}): m = __import__(f'torch.m{{n}}')\nassert m.m3.X == 1"
    finding = RunningWorld(tmp_path, script, **old).upgrade(**new).search()
    assert "probably native" not in finding.stop.text
    assert f"differs in {FEW + 1} files" in finding.stop.text


def test_the_answer_has_its_line_with_context_and_a_link(tmp_path):
    world = world_of(tmp_path, *BRANCH)
    culprit = world.search().culprit
    assert [place.line for place in culprit.locations] == [5]
    marked = [line.split(None, 2)[1:] for line in culprit.context.splitlines() if line[0] == ">"]
    assert marked == [["5", "if x > 40:"], ["6", "return 0"]]
    assert culprit.blame_url.endswith(f"/blame/{world.new.commit}/torch/ops.py#L5")
    assert "-        x = x + 1" not in culprit.diff
    undone = [probe for probe in world.prober.ran if probe.build.label.endswith("lines undone")]
    assert undone and all(probe.cold for probe in undone)


def test_the_diff_of_a_fix_is_its_backport(tmp_path):
    world = world_of(tmp_path, *reversed(BRANCH))
    finding = world.search()
    assert (finding.kind, places(finding)) == ("fix", [("torch/ops.py", "Op.call")])
    assert finding.culprit.applies_to == "2.8.0"
    assert exit_code_when_patched(world, world.old, finding.culprit.diff) == 0


def test_what_the_old_lines_merely_need_is_in_the_diff_and_is_not_blamed(tmp_path):
    text = "def sizes():\n    return {}\ndef answer():\n    return sizes(){}\n".format
    world = world_of(tmp_path, text("{'a': 1, 'b': 42}", "['b']"), text("{'a': 1}", "['a']"))
    finding = world.search()
    assert places(finding) == [("torch/ops.py", "answer")]
    assert exit_code_when_patched(world, world.new, finding.culprit.diff) == 0


def test_a_changed_failure(tmp_path):
    raising = "def answer():\n    raise {}\n".format
    world = world_of(tmp_path, raising("KeyError('size')"), raising("OverflowError('too big')"))
    finding = world.search()
    assert (finding.kind, places(finding)) == ("changed", [("torch/ops.py", "answer")])


def test_lines_that_are_needed_but_not_enough(tmp_path):
    finding = world_of(tmp_path, TWO.format(0, "-"), TWO.format(1, "-")).search()
    assert (len(places(finding)), finding.culprit.proof) == (1, "undo")
    assert any("needed, but not enough" in note for note in finding.notes)


def test_more_probes_go_on_from_an_answer_that_was_not_cut_down(tmp_path):
    old = "def answer():\n    a = 1\n    print()\n    b = 42\n    return b * a\n"
    world = world_of(
        tmp_path, old, old.replace("a = 1", "c = 2\n    a = c").replace("b * a", "b * a // c + 1")
    )
    world.search(max_probes=12)
    assert world.search().culprit.proof == "undo_and_redo"


def test_lines_that_a_function_lost_at_its_end_are_placed_in_it(tmp_path):
    text = "X = [41]\ndef grow():\n    abs(1)\n{}\ndef answer():\n    return grow() or X[0]".format
    [place] = world_of(tmp_path, text("    X[0] += 1"), text("")).search().culprit.locations
    assert (place.function, place.line) == ("grow", 3)


@pytest.mark.parametrize("depth", ["release", "nightly", "commit"])
def test_the_other_depths_record_nothing(tmp_path, depth):
    world = world_of(tmp_path, *BRANCH)
    assert world.search(depth=depth).level == "release"
    assert not any(probe.job.record or probe.build.overlay for probe in world.prober.ran)


def slow_to_edit(tmp_path):
    """The first run of edited lines would outlast the share of an unasked search."""
    world = world_of(tmp_path, *BRANCH)
    world.duration = lambda probe: 2 * LEAST_SECONDS if probe.build.overlay else 1
    return world


def test_unasked_it_stops_when_its_turn_is_over_and_goes_on_when_asked(tmp_path):
    world = slow_to_edit(tmp_path)
    world.seconds = 100 * LEAST_SECONDS
    result = world.start()
    assert (result.out_of_budget, result.exit_code) == (False, 0)
    assert LEAST_SECONDS <= world.prober.clock < 2 * LEAST_SECONDS
    edited = [probe for probe in world.prober.ran if probe.build.overlay]
    assert edited[-1] in world.prober.cancelled and not world.prober.pending()
    (finding,) = result.findings
    assert (finding.culprit, finding.stop.code) == (None, "depth")
    assert "--depth line" in finding.stop.text
    assert finding.suspects[0].function == "Op.call"
    assert places(world.search(depth="line")) == [("torch/ops.py", "Op.call")]
    assert not any(probe.job.record and not probe.build.overlay for probe in world.prober.ran)


def test_a_budget_that_ends_within_its_turn_is_called_the_budget(tmp_path):
    world = slow_to_edit(tmp_path)
    world.seconds = LEAST_SECONDS / 2
    result = world.start()
    (finding,) = result.findings
    assert (result.out_of_budget, finding.stop.code) == (True, "budget")
    assert world.prober.clock == world.seconds


def test_a_second_search_runs_nothing(tmp_path):
    world = world_of(tmp_path, *BRANCH)
    first = world.search()
    assert (world.search().culprit, world.prober.ran) == (first.culprit, [])


def test_the_nearest_passing_cell_is_the_control(tmp_path):
    old = "def answer(mode):\n    if mode == 'b':\n        return 42\n    return 42\n"
    script = (
        "import os, torch.ops, torch.many\ntorch.many.steps(1)\n"
        "assert torch.ops.answer(os.environ['BISECT_MODE']) == 42, 'wrong answer'"
    )
    files = (
        {"ops": old, "many": harmless(1, 40)},
        {"ops": old.replace("42", "0", 1), "many": harmless(2, 40)},
    )
    world = world_of(tmp_path, *files, script)
    world.cells = [{"mode": "a"}, {"mode": "b"}]
    assert places(world.search()) == [("torch/ops.py", "answer")]
    recorded = [(p.job.cell, p.build.label) for p in world.prober.ran if p.job.record]
    assert ({"mode": "a"}, "2.9.0") in recorded
    first = next(probe.build for probe in world.prober.ran if probe.build.overlay)
    assert "torch/ops.py" in dict(first.overlay.files)
