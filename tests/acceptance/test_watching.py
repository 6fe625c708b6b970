"""Dynamo compiles the same graphs, with the same breaks, whether or not a probe is watched."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = """
import json, os, pathlib, torch, torch._dynamo
from torch._dynamo.utils import counters

def variable(x): return x + 1 if os.environ.get("KNOB_A") == "1" else x * 2
def member(x): return x.sin() if "KNOB_B" in os.environ else x.cos()
def getenv(x): return x + int(os.getenv("KNOB_C", "3"))
def exists(x): return (x + 1) * (2 if os.path.exists("flag") else 3) - 1
def is_file(x): return x + 1 if pathlib.Path("flag").is_file() else x - 1
def listed(x): return x + len(os.listdir("/proc/sys/kernel/random"))
def opened(x):
    y = x + 1
    with open(__file__) as file:
        return y * len(file.read(3))
def imported(x):
    import colorsys
    return x * colorsys.ONE_THIRD

seen = []
for function in (variable, member, getenv, exists, is_file, listed, opened, imported):
    for whole in (False, True):
        torch._dynamo.reset(), counters.clear()
        graphs, error = [], None
        keep = lambda graph, _: graphs.append(graph.code) or graph
        compiled = torch.compile(function, backend=keep, fullgraph=whole)
        try:
            compiled(torch.ones(2)), compiled(torch.ones(2))
        except Exception as caught:
            error = type(caught).__name__
        breaks = sum(counters["graph_break"].values())
        seen.append([graphs, counters["frames"].copy(), breaks, error])
print("SEEN", json.dumps(seen))
"""


def output(folder, *words):
    done = subprocess.run(words, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout


def seen(text):
    return json.loads(text.partition("SEEN")[2].partition("\n")[0])


@pytest.mark.parametrize("torch", ["2.4.1", "2.9.0", "2.14.1"])
def test_watching_changes_nothing(tmp_path, torch):
    (tmp_path / "compiled.py").write_text(SCRIPT)
    bisect = (sys.executable, "-m", "torchbisect")
    python = Path(output(tmp_path, *bisect, "env", "path", torch).strip(), "bin/python")
    plain = seen(output(tmp_path, python, "compiled.py"))
    assert any(graphs for graphs, *_ in plain)

    for launcher in ("auto", "torchrun"):
        words = ("run", "compiled.py", "--torch", torch, "--json", "--launcher", launcher)
        [result] = json.loads(output(tmp_path, *bisect, *words))["results"]
        assert seen(Path(result["log"], "rank0.log").read_text()) == plain
