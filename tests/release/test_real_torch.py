"""The built wheel, installed away from the checkout, on real releases from PyPI."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import uv

from release import compiler_hooks

ROOT = Path(__file__).resolve().parents[2]


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The program's path. The environments are removed afterwards: they take gigabytes."""
    root = tmp_path_factory.mktemp("installed")
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", root / "dist"]
    subprocess.run(build, cwd=ROOT, check=True)
    (wheel,) = (root / "dist").glob("*.whl")
    tool = root / "tool"
    subprocess.run([uv.find_uv_bin(), "venv", "-q", "-p", sys.executable, tool], check=True)
    subprocess.run([uv.find_uv_bin(), "pip", "install", "-q", "-p", tool, wheel], check=True)
    yield tool / "bin" / "bisect"
    shutil.rmtree(root)


@pytest.fixture
def variables(installed, tmp_path):
    return {
        "TORCHBISECT_CACHE": str(installed.parents[2] / "cache"),
        **os.environ,
        "TORCHBISECT_HOME": str(tmp_path / "home"),
        "TORCHBISECT_INDEX": "pypi",
        "TORCHBISECT_NIGHTLY_INDEX": "none",
        "TORCHBISECT_TORCH_REPO": "none",
    }


def test_the_installed_wheel_finds_the_regression_of_2_9_from_any_folder(
    installed, variables, tmp_path
):
    folder = tmp_path / "any földer"
    folder.mkdir()
    words = shlex.split(
        "start repro_sac_cp --good 2.8.0 --bad 2.9.0 --depth release --json"
        " --set cp=2 --set ac=full --set compile=aot_eager --set dispatch=mode"
    )
    done = subprocess.run(
        [installed, *words], cwd=folder, env=variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    (regression,) = json.loads(done.stdout)["findings"]
    assert [regression[key] for key in ("kind", "before", "after")] == [
        "regression",
        "2.8.0",
        "2.9.0",
    ]
    assert "differs from the reference" in regression["signature"]["message"]
    commits = {regression[side]["commit"] for side in ("before_build", "after_build")}
    assert [len(commit) for commit in commits] == [40, 40]
    assert not list(folder.iterdir())


@pytest.mark.long
def test_the_tutorials_commands_print_what_it_shows(installed, variables, tmp_path):
    page, folder = (ROOT / "docs/tutorial.md").read_text(), tmp_path / "empty"
    folder.mkdir()
    (folder / "issue.md").write_text(re.search(r"(?s)```markdown\n(.*?)```", page)[1])
    sessions = "".join(re.findall(r"(?s)```console\n(.*?)```", page))
    steps = re.findall(r"(?ms)^\$ bisect (.*?)\n(.*?)(?=^\$ |\Z)", sessions)
    assert len(steps) == 4
    for words, shown in steps:
        command = f"{shlex.quote(str(installed))} {words}"
        done = subprocess.run(
            command, shell=True, cwd=folder, env=variables, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        printed = " ".join((done.stdout + done.stderr).split())  # lines wrap at any width
        for excerpt in shown.split("...\n"):
            assert " ".join(excerpt.split()) in printed


# bisect diverge


@pytest.fixture
def tool(installed, variables, tmp_path):
    """Runs a command beside the trainers, and returns its JSON."""
    for name in ("trainer.py", "jobs.py"):
        shutil.copy(Path(__file__).with_name(name), tmp_path)

    def run(words, code):
        command = [installed, *shlex.split(words), "--json"]
        done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
        assert done.returncode == code, done.stderr
        return json.loads(done.stdout)

    return run


def place_of(finding, *keys):
    return [finding["parting"][key] for key in keys]


def line_with(text, path):
    return next(n for n, line in enumerate(path.read_text().split("\n"), 1) if text in line)


def test_tensor_parallel_agrees_with_one_rank_until_a_line_takes_the_local_width(tool, tmp_path):
    words = "diverge trainer.py --torch 2.9.0 --good tp=1 --bad tp=2 --set job=correct,local_width"
    correct, wrong = tool(words, 0)["findings"]
    assert (correct["kind"], correct["compared"]["left_out"]) == ("no_failure", [])
    assert 0 < correct["compared"]["closest"] < 4 and correct["compared"]["steps"] == 3
    assert place_of(wrong, "step", "phase", "name", "operator") == [1, "forward", "1", "aten.div"]
    line = line_with("the faulty line", tmp_path / "trainer.py")
    assert place_of(wrong, "file", "line", "factor") == ["trainer.py", line, pytest.approx(2**0.5)]


def test_jobs_without_a_seed_an_optimizer_or_an_end(tool):
    words = "diverge trainer.py --torch 2.9.0 --good side=good --bad side=bad"
    run = tool(f"{words} --set job=unseeded,masks,by_hand,crash,miscompiled", 0)
    unseeded, masks, by_hand, crash, miscompiled = run["findings"]
    assert unseeded["kind"] == "no_failure" and "sets no seed" in unseeded["notes"][0]
    assert masks["parting"]["name"] is None and "dropout mask" in masks["parting"]["where"]
    assert place_of(by_hand, "step", "phase", "factor") == [6, "update", pytest.approx(2, 1e-3)]
    assert (crash["kind"], crash["signature"]["type"]) == ("no_failure", "SIGABRT")
    # The backend prints each graph's size, so another graph would be told of in a note.
    assert place_of(miscompiled, "step", "name", "operator") == [1, "1", None]
    assert [note[:22] for note in miscompiled["notes"]] == ["it needs torch.compile"]
    # That job never ends by itself, so each of its runs was stopped.
    endless = [p for p in tool("logs --all", 0)["probes"] if p["cell"]["job"] == "by_hand"]
    assert {probe["status"] for probe in endless} == {"pass"}


def test_jobs_as_people_write_them_get_their_place_and_no_false_alarm(tool):
    wanted = {
        "sign": [1, "forward", "model", "aten.neg"],
        "microbatches": [1, "forward", "model", "aten.mul"],
        "nan": [1, "forward", "model", "aten.sqrt"],
        "closure": [1, "forward", "model", "aten.mul"],
        "evaluation": [3, "forward", "model", "aten.neg"],
        "labels": [1, "forward", None, "aten.roll"],
        "frozen": [1, "backward", "first.weight", "aten.t"],
        **dict.fromkeys(("average", "reload", "traced", "checkpoint"), "no_failure"),
    }
    words = "diverge jobs.py --torch 2.9.0 --good side=good --bad side=bad"
    run = tool(f"{words} --set job={','.join(wanted)}", 0)
    assert not any(finding["signature"] for finding in run["findings"])
    keys = ("step", "phase", "name", "operator")
    found = [place_of(f, *keys) if f["parting"] else f["kind"] for f in run["findings"]]
    assert dict(zip(wanted, found, strict=True)) == wanted
    [alone] = tool("diverge jobs.py --torch 2.9.0 --set job=checkpoint", 1)["findings"]
    assert alone["notes"] == []


def test_a_checkpoint_error_gets_the_line_whose_inputs_differ_in_the_recompute(tool):
    cell = "--set cause=router --set ac=full --set compile=none --set fix=none"
    [finding] = tool(f"start repro_ac_recompute_shape --good 2.8.0 --bad 2.9.0 {cell}", 1)[
        "findings"
    ]
    line = line_with("scores + self.bias", ROOT / "repros/repro_ac_recompute_shape.py")
    assert place_of(finding, "phase", "operator", "line") == ["recompute", "aten.add", line]


def test_parity_of_tensors_shows_fsdp2s_factor_of_two_on_2_8(tool):
    words = "run trainer.py --torch 2.8.0 --set job=correct --set dp_shard=1,2 --parity tensors"
    baseline, sharded = tool(words, 1)["results"]
    assert baseline["status"] == "pass"
    assert sharded["signature"]["message"].startswith("at step 1, in every gradient, it differs")
    assert sharded["signature"]["message"].endswith("(job=correct dp_shard=1) by a factor of 2")


@pytest.mark.long
def test_a_search_follows_a_divergence_that_the_loss_hides(tool, tmp_path):
    shutil.copy(ROOT / "benchmarks/trainers/titan_llama.py", tmp_path)
    words = "start titan_llama.py --good 2.9.0 --bad 2.8.0 --set dp_shard=1,2 --parity tensors"
    [finding] = tool(f"{words} --depth release", 0)["findings"]
    assert (finding["kind"], finding["cell"]) == ("fix", {"dp_shard": "2"})
    failure = finding["signature"] or finding["signature_before"]
    assert failure["message"].startswith("at step 1, in every gradient, it differs from the base")
    assert failure["message"].endswith("(dp_shard=1) by a factor of 2")


# The compiler's levels


def test_every_stage_and_kind_of_step_can_be_left_out(tool, tmp_path):
    compiler_hooks.check(tool, tmp_path, "2.9.0")
