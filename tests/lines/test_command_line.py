"""`bisect start` down to the lines, with stand-in wheels and real uv, Ray and warm launches."""

import subprocess
import textwrap

from standins.running import in_torch

OLD = """
    class Base:
        def size(self):
            return 21

    class Op(Base):
        __by = 2

        def size(self):
            return super().size() * self.__by

    def answer():
        return Op().size()
"""
NEW = OLD.replace(
    "            return super()",
    "            if self.__by:\n                return 0\n            return super()",
)
ANSWER = "import torch\nassert torch.ops.answer() == 42, 'wrong answer'\n"


def releases(site, old=OLD, new=NEW):
    for version, ops in (("2.8.0", old), ("2.9.0", new)):
        site.release(version, in_torch({"__init__": "from torch import ops\n", "ops": ops}))


def start(site, repro="repro.py", *flags):
    return site.json("start", repro, "--good", "2.8.0", "--bad", "2.9.0", *flags, code=0)


def functions(finding):
    return [place["function"] for place in finding["culprit"]["locations"]]


def test_what_only_the_second_rank_runs_is_found_warm_and_told_in_each_format(site):
    releases(site)
    site.write(
        "repro.py", f"import os, sys, torch\nint(os.environ['RANK']) or sys.exit()\n{ANSWER}"
    )
    flags = ("start", "repro.py", "--good", "2.8.0", "--bad", "2.9.0", "--ranks", 2)
    done = site.bisect(*flags, code=0)
    assert done.stdout.startswith("Found a regression in Op.size, between 2.8.0 and 2.9.0.")
    trials = [line for line in done.stderr.splitlines() if "piece of 2.8.0" in line]
    assert trials and not any("cold" in line for line in trials)
    assert any("lines undone" in line and "cold" in line for line in done.stderr.splitlines())
    for form in ("markdown", "html", "junit"):
        assert "torch/ops.py:10" in site.here("show", "--format", form)

    # The pair runs again, and so do the cold runs that the proof rests on.
    again = start(site, "repro.py", "--ranks", 2)
    (finding,) = again["findings"]
    assert (again["probes"], finding["level"], finding["suspects"]) == (6, "line", [])
    culprit = finding["culprit"]
    assert culprit["locations"] == [{"file": "torch/ops.py", "function": "Op.size", "line": 10}]
    patched = site.write("packages/torch/ops.py", NEW)
    subprocess.run(
        ["patch", "-p1"], input=culprit["diff"].encode(), cwd=patched.parents[1], check=True
    )
    assert patched.read_text() == textwrap.dedent(OLD)


def test_a_command_whose_child_python_has_a_metric_that_moves_with_a_value(site):
    text = "LIMIT = {}\nSIZES = [LIMIT]\ndef answer():\n    return min(LIMIT, SIZES[0])\n".format
    releases(site, text(42), text(7))
    site.write("child.py", "import torch\nprint('size', torch.ops.answer())\n")
    site.write("repro.py", "import subprocess, sys\nsubprocess.run([sys.executable, 'child.py'])\n")
    site.write(
        "matrix.yaml",
        """
        repros:
          job:
            command: python repro.py
            files: [child.py]
            metrics: {size: {regex: 'size (\\d+)', compare: exact}}
        """,
    )
    (finding,) = start(site, "job", "--metric", "size")["findings"]
    assert functions(finding) == ["LIMIT"]


def test_a_function_that_had_its_effect_during_the_import(site):
    text = "def size():\n    return {}\nSIZE = size()\ndef answer():\n    size()\n    return SIZE\n"
    releases(site, text.format(42), text.format(7))
    site.write("repro.py", ANSWER)
    assert functions(start(site)["findings"][0]) == ["size"]
