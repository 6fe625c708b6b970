"""From the demo's finding to a debugger, a patch and an issue, on real releases."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest

from standins.terminal import Terminal

BISECT = (sys.executable, "-m", "torchbisect")


def bisect(*words, code=0):
    done = subprocess.run([*BISECT, *words], stdout=subprocess.PIPE, text=True)
    assert done.returncode == code, done.stdout
    return done.stdout


@pytest.fixture(scope="module")
def run():
    words = ("--good=2.8.0", "--bad=2.9.0", "--set=compile=aot_eager", "--depth=line", "--json")
    return json.loads(bisect("start", "repro_sac_cp", "--device=cpu", *words))["id"]


def test_a_debugger_stops_in_the_guilty_function(run):
    words = [*BISECT, "shell", run, "--break", "--rank=1"]
    with Terminal(words, env={**os.environ, "SHELL": "bash"}) as terminal:
        print(terminal.until(r"\(torch 2.9.0\) \$ ", 600))
        terminal.type("repro")
        print(stopped := terminal.until(r"\(Pdb\) "))
        assert re.search(r"higher_order_ops.py\(\d+\)call_function\(\)", stopped)
        terminal.type("p torch.distributed.get_rank() + 100, type(self).__name__")
        print(terminal.until(r"\(101, '\w+'\)"))
        terminal.type("quit")
        terminal.until(r"\(torch 2.9.0\) \$ ")
        terminal.type("exit 0")
        assert terminal.process.wait(120) == 0


def test_its_own_diff_mends_the_two_cells(run, tmp_path):
    (tmp_path / "undo.diff").write_text(bisect("show", run, "--format=diff"))
    words = ("--torch=2.9.0", "--device=cpu", f"--patch={tmp_path}/undo.diff", "--json")
    results = json.loads(bisect("run", "repro_sac_cp", *words))["results"]
    changed = [r for r in results if "+patch" in r["torch"] and r["change"] not in (None, "still")]
    assert [(r["cell"]["ac"], r["change"]) for r in changed] == [
        ("full", "fixed"),
        ("selective", "fixed"),
    ]


def test_the_issues_command_shows_the_failure_without_torchbisect(run, tmp_path, pytestconfig):
    text = bisect("show", run, "--format=issue")
    for name, source in re.findall(r"(?s)Save as `(.*?)`:\n\n```python\n(.*?)```", text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(source)
    assert "_common.py" in text  # which is only listed, for its author to attach
    shutil.copy(pytestconfig.rootpath / "repros/_common.py", (tmp_path / name).parent)
    commands = re.search(r"(?s)```sh\n(.*?)```", text)[1]
    try:
        ran = subprocess.run(
            ["bash", "-ec", commands], cwd=tmp_path, capture_output=True, text=True
        )
    finally:
        subprocess.run(["rm", "-rf", tmp_path / "venv"], check=True)
    assert "differs from the reference" in ran.stderr
