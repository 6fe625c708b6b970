"""The real program on one NVIDIA GPU. GPU_TORCH names the build, which may be an interpreter."""

import json
import os
import shutil
from pathlib import Path

import pytest

from release import compiler_hooks
from release.test_real_torch import line_with

TORCH = os.environ.get("GPU_TORCH", "2.11.0")
JOBS = Path(__file__).with_name("gpu")
pytestmark = pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="needs an NVIDIA GPU")


@pytest.fixture(autouse=True)
def _jobs(tmp_path):
    shutil.copytree(JOBS, tmp_path, dirs_exist_ok=True)


@pytest.mark.parametrize(("launcher", "launched"), [("auto", "warm"), ("torchrun", "cold")])
def test_each_end_is_read_alike_warm_and_cold(tool, launcher, launched):
    wanted = {
        **dict.fromkeys(("pass", "nccl", "triton", "loader")),
        "memory": "exception",
        "index": "exception",
        "hang": "timeout",
    }
    words = f"run ends.py --torch {TORCH} --ranks 1 --timeout 40 --launcher {launcher}"
    results = tool(f"{words} --set end={','.join(wanted)}", 1)["results"]
    assert {r["cell"]["end"]: r["signature"] and r["signature"]["kind"] for r in results} == wanted
    assert {(r["build"]["device"], r["launcher"]) for r in results} == {("cuda", launched)}
    assert all("NVIDIA" in result["machine"] for result in results)


def test_a_probe_on_the_cpu_sees_no_gpu(tool, tmp_path):
    (tmp_path / "none.py").write_text("import torch\nassert not torch.cuda.is_available()")
    tool(f"run none.py --torch {TORCH} --device cpu", 0)
    tool(f"run none.py --torch {TORCH}", 1)


def diverged(tool, shared, good, bad, code):
    sets = "".join(f" --set {each}" for each in shared.split())
    sides = f" --good {good} --bad {bad}" if good else ""
    [finding] = tool(f"diverge train.py --torch {TORCH}{sides}{sets}", code)["findings"]
    print(json.dumps({key: finding[key] for key in ("parting", "compared", "notes")}))
    assert finding["signature"] is None
    return finding


@pytest.mark.parametrize(
    ("shared", "good", "bad"),
    [
        ("", "compile=none", "compile=default"),
        ("dtype=bf16", "compile=none", "compile=reduce-overhead"),
        ("dropout=0.1 dtype=bf16", "ac=none", "ac=full"),
        ("dtype=fp16", "accumulate=1,adam=none", "accumulate=2,adam=fused"),
        ("dtype=tf32", "accumulate=1,wrap=none", "accumulate=2,wrap=ddp"),
        ("", "wrap=none,ac=none", "wrap=fsdp,ac=reentrant"),
        ("model=convnet", "layout=none,accumulate=1", "layout=channels_last,accumulate=2"),
        ("", "launch=none", "launch=stream"),
        ("dtype=bf16 ac=full dropout=0.1", None, None),
    ],
)
def test_correct_runs_agree(tool, shared, good, bad):
    finding = diverged(tool, shared, good, bad, 1)
    assert finding["kind"] == "no_failure" and finding["compared"]["tensors"] > 50


@pytest.mark.parametrize(
    ("shared", "good", "bad", "phase", "name", "text"),
    [
        ("dtype=bf16", "bug=none", "bug=forward", "forward", "blocks.1", "wrong forward"),
        ("ac=full", "bug=none", "bug=backward", "backward", "blocks.1", "wrong backward"),
        ("ac=full dropout=0.1 bug=recompute", None, None, "recompute", "blocks.2", "draws"),
    ],
)
def test_a_planted_bug_gets_its_line(tool, shared, good, bad, phase, name, text):
    parting = diverged(tool, shared, good, bad, 0)["parting"]
    line = line_with(text, JOBS / "train.py")
    assert (parting["step"], parting["phase"], parting["line"]) == (1, phase, line)
    assert parting["name"].startswith(name)


def test_atomic_adds_are_where_a_run_differs_from_itself(tool):
    parting = diverged(tool, "model=convnet", None, None, 0)["parting"]
    assert parting["phase"] == "backward"


def test_steps_in_a_cuda_graph_are_not_taken_for_a_difference(tool):
    finding = diverged(tool, "adam=fused", "launch=none", "launch=graph", 3)
    assert finding["parting"] is None
    assert finding["compared"]["steps"] == 2


def test_every_stage_and_kind_of_step_can_be_left_out(tool, tmp_path):
    compiler_hooks.check(tool, tmp_path, TORCH, lacks=["codegen"])
