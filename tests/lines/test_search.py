"""From two releases to the lines, on small stand-ins for torch that really run."""

import subprocess

import pytest

from standins.running import RunningWorld, run_python

SCRIPT = "import torch.ops\nassert torch.ops.answer() == 42, 'wrong answer'\n"


def harmless(version, count=12):
    """Functions that all run, and that each release writes in its own way."""
    functions = (
        f"def step{n}(x):\n    y = x + {version}\n    return y - {version}\n" for n in range(count)
    )
    calls = "".join(f"    x = step{n}(x)\n" for n in range(count))
    return "\n".join([*functions, f"def steps(x):\n{calls}    return x\n"])


def world_of(tmp_path, old, new, script=SCRIPT):
    """`old` and `new` are torch/ops.py, or several files."""
    old, new = (files if isinstance(files, dict) else {"ops": files} for files in (old, new))
    script = f"import torch.noise\ntorch.noise.steps(1)\n{script}"
    return RunningWorld(tmp_path, script, noise=harmless(1), **old).upgrade(
        noise=harmless(2), **new
    )


def places(finding):
    return [(place.file, place.function) for place in finding.culprit.locations]


def exit_code_when_patched(world, build, diff):
    with world.prober.site_packages(None, build) as site:
        subprocess.run(["patch", "-p1", "--quiet"], input=diff.encode(), cwd=site, check=True)
        return run_python(site, world.script, site)


BRANCH = (
    """
    class Op:
        def call(self, x):
            x += 1
            return x

    def answer():
        return Op().call(41)
    """,
    """
    class Op:
        def call(self, x: int) -> int:
            "Now with a docstring."
            if x > 40:
                return 0
            x = x + 1
            return x

    def answer():
        return Op().call(41)
    """,
)
TWO = """
    def a():
        return {0}

    def b():
        return {0}

    def answer():
        return 42 {1} a() * b()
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


COMPILER = """
    from torch import _C

    class Unsupported(Exception):
        pass

    def supported(op):
        return op in {ops}

    def lower(op):
        return _C.kernel()

    def trace(op):
        if not supported(op):
            raise Unsupported(op)
        return lower(op)

    def answer():
        try:
            return trace(_C.NAME)
        except Unsupported:
            return 42
"""


def with_binaries(world, name, value):
    """Stands in for native code: the repro reads it, and no overlay of Python reaches it."""
    world.history.land("Change a kernel", {"torch/csrc/kernel.cpp": f"{name} {value}"})


BINARIES = """
    import os
    with open(os.path.dirname(__file__) + "/csrc/kernel.cpp") as file:
        NAME, VALUE = file.read().split()

    def kernel():
        return int(VALUE)
"""


def native_change(tmp_path, old, new, name="add", values=(42, 43)):
    world = RunningWorld(tmp_path, SCRIPT, _C=BINARIES, ops=old)
    with_binaries(world, "add", values[0])
    world.published.clear()
    world.old = world.release("2.8.0")
    with_binaries(world, name, values[1])
    return world.upgrade(ops=new)


def test_a_pass_by_a_graph_break_is_no_proof(tmp_path):
    old, new = (COMPILER.format(ops=ops) for ops in (["add"], ["add", "add_"]))
    finding = native_change(tmp_path, old, new, name="add_").search()
    assert (finding.level, finding.culprit) == ("release", None)
    [suspect] = finding.suspects
    assert suspect.function == "supported"
    assert "raises and catches Unsupported" in suspect.why


def test_a_pass_that_skips_the_work_is_no_proof(tmp_path):
    text = harmless(1) + (
        "from torch import _C\ndef answer():\n    if _C.NAME in {}:\n"
        "        return steps(_C.kernel())\n    return 42\n"
    )
    old, new = (text.format(ops) for ops in (["add"], ["add_"]))
    finding = native_change(tmp_path, old, new, name="add_").search()
    assert finding.culprit is None
    assert "it skips 14 of the 15 functions" in finding.suspects[0].why


def test_a_true_undo_is_proven_though_the_run_then_catches_more_than_either_build(tmp_path):
    text = """
        class NotConstant(Exception):
            pass

        def check():
            try:
                raise NotConstant
            except NotConstant:
                return {}

        def walk():
            return {}

        def answer():
            found = walk()
            {}
            return found
    """
    old, new = text.format(1, 42, "abs(1)"), text.format(2, "misspelt", "check()")
    culprit = world_of(tmp_path, old, new).search().culprit
    assert ([place.function for place in culprit.locations], culprit.proof) == (
        ["walk"],
        "undo_and_redo",
    )


def test_half_a_rewrite_that_brings_a_wrong_answer_back_is_not_the_fix(tmp_path):
    text = """
        from torch import _C

        def encode(x):
            return x * {0}

        def shift(x):
            return x + {0}

        def decode(x):
            return x // {0} - 1

        def answer():
            return decode(shift(encode(_C.kernel())))
    """
    finding = native_change(tmp_path, text.format(10), text.format(100), values=(43, 42)).search()
    assert (finding.kind, finding.culprit) == ("fix", None)
    assert "does not mend 2.8.0" in finding.suspects[0].why


def test_an_edit_that_passes_once_by_chance_is_no_proof(tmp_path):
    text = "from torch import _C\ndef answer():\n    return _C.kernel() {}\n"
    world = native_change(tmp_path, text.format("+ 0"), text.format("* 1"))
    lucky = {0, 1}
    world.interfere = lambda p: p.build.overlay and p.attempt in lucky and "pass"
    assert world.search().culprit is None


def test_errors_are_no_verdict_and_are_not_remembered(tmp_path):
    world = world_of(tmp_path, *BRANCH)
    world.interfere = lambda probe: probe.build.overlay and "error"
    assert world.search().stop.code == "errors"
    world.interfere = lambda probe: None
    assert places(world.search()) == [("torch/ops.py", "Op.call")]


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


def test_a_native_change_is_called_so_with_where_the_runs_part(tmp_path):
    text = (
        "from torch import _C\ndef check(x):\n    if x > 42:\n        x += 0\n    return x\n"
        "def answer():\n    return check(_C.kernel() {})\n"
    )
    finding = native_change(tmp_path, text.format("+ 0"), text.format("* 1")).search()
    assert (finding.culprit, finding.suspects, finding.stop.code) == (None, (), "needs_build")
    assert "probably native" in finding.stop.text
    assert finding.parting.where == "torch/ops.py:4 in check"


@pytest.mark.parametrize("depth", ["release", "nightly", "commit"])
def test_the_other_depths_record_nothing(tmp_path, depth):
    world = world_of(tmp_path, *BRANCH)
    assert world.search(depth=depth).level == "release"
    assert not any(probe.job.record or probe.build.overlay for probe in world.prober.ran)


def test_unasked_it_stops_when_its_turn_is_over_and_goes_on_when_asked(tmp_path):
    world = world_of(tmp_path, *BRANCH)
    world.turn = 3
    finding = world.search()
    assert (finding.culprit, finding.stop.code) == (None, "depth")
    assert "--depth line" in finding.stop.text
    assert finding.suspects[0].function == "Op.call"
    assert places(world.search(depth="line")) == [("torch/ops.py", "Op.call")]
    assert not any(probe.job.record and not probe.build.overlay for probe in world.prober.ran)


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
