"""Each recipe in examples/ on real torch: as it is, and with a bug planted in a copy."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"


class Recipe:
    def __init__(self, folder):
        self.folder = folder

    @classmethod
    def copy(cls, name, parent):
        return cls(shutil.copytree(EXAMPLES / name, parent / "my recipes" / name))

    def run(self, *words, code=0):
        command = [sys.executable, "-m", "torchbisect", "run", "--device", "cpu", "--json", *words]
        done = subprocess.run(command, cwd=self.folder, capture_output=True, text=True)
        assert done.returncode == code, f"{done.stderr[-4000:]}\n{done.stdout[-4000:]}"
        results = json.loads(done.stdout)["results"]
        assert {result["torch"] for result in results} == {"2.10.0"}
        return results

    def edit(self, name, old, new):
        path = self.folder / name
        assert path.read_text().count(old) == 1
        path.write_text(path.read_text().replace(old, new))


def statuses(results):
    return [result["status"] for result in results]


def check_one_loss(results, cells):
    assert statuses(results) == ["pass"] * cells
    losses = [result["metrics"]["loss"] for result in results]
    assert losses == pytest.approx(losses[:1] * cells, rel=1e-4) and losses[0] > 0


def failure(result):
    return result["signature"]["type"], result["signature"]["ranks"]


def test_what_init_writes_works(tmp_path):
    subprocess.run([sys.executable, "-m", "torchbisect", "init"], cwd=tmp_path, check=True)
    check_one_loss(Recipe(tmp_path).run("--torch", "2.10.0"), 4)


def test_a_torchrun_line(tmp_path):
    recipe = Recipe.copy("torchrun", tmp_path)
    check_one_loss(recipe.run(), 4)

    recipe.edit("train.py", "loss.backward()", "{0: loss}[dist.get_rank()].backward()")
    one, two = recipe.run("--set", "ac=none", code=1)
    assert (one["status"], failure(two)) == ("pass", ("KeyError", [1]))


def test_a_project_whose_shell_script_launches_the_ranks(tmp_path):
    recipe = Recipe.copy("shell", tmp_path)
    check_one_loss(recipe.run(), 3)
    assert [result["cached"] for result in recipe.run("--reuse")] == [True] * 3

    # A checkpoint that loses the optimizer's state raises nothing.
    rest = "}, checkpoint_id=args.load"
    recipe.edit("trainer/train.py", f', "optimizer": moments{rest}', rest)
    [resumed] = recipe.run("--case", "resume", code=1)
    assert resumed["signature"]["type"] == "ParityMismatch"


def test_a_pytest_test(tmp_path):
    recipe = Recipe.copy("pytest", tmp_path)
    results = recipe.run()
    assert statuses(results) == ["pass", "pass", "skip"]
    assert results[2]["reason"] == "Skipped: needs a GPU"

    recipe.edit("test_gradients.py", "grad(model(x).sum(), x)", "grad(model(x).mean(), x)")
    [result] = recipe.run("--set", "compile=none", code=1)
    assert result["signature"]["type"] == "AssertionError"
    assert "Tensor-likes are not close" in result["signature"]["message"]


def test_the_deepspeed_launcher(tmp_path):
    recipe = Recipe.copy("deepspeed", tmp_path)
    check_one_loss(recipe.run(), 2)

    recipe.edit("train.py", "engine.backward(loss)", "engine.backward({0: loss}[rank])")
    [result] = recipe.run("--set", "stage=0", code=1)
    assert failure(result) == ("KeyError", [1])


def test_the_upgrade_of_a_hugging_face_project(tmp_path):
    folder = Recipe.copy("huggingface", tmp_path).folder
    command = [sys.executable, "-m", "torchbisect", "run", "--device=cpu", "--json"]
    (tmp_path / "tmp").mkdir()  # or the probes' pytest would share this one's folder
    own = {**os.environ, "TMPDIR": str(tmp_path / "tmp")}
    first, second = (
        json.loads(subprocess.run(words, cwd=folder, env=own, stdout=subprocess.PIPE).stdout)
        for words in (command, [*command, "--reuse"])
    )
    assert (first["exit_code"], first["upgrade"]["newest_safe"]) == (1, "2.9.1")
    [broken] = first["upgrade"]["builds"][-1]["new"]
    assert broken["test"].endswith("test_the_backbone_can_be_frozen_midway")
    pins = {
        (p["asked"], p["installed"], p["needs"]) for p in first["pins"] if p["torch"] == "2.10.0"
    }
    assert pins == {
        ("torch==2.8.0", "2.10.0", None),
        ("torchvision==0.23.0", "0.25.0", "torch==2.8.0"),
    }
    assert {result["launcher"] for result in first["results"]} == {"warm"}
    assert (second["probes"], second["upgrade"], second["pins"]) == (
        0,
        first["upgrade"],
        first["pins"],
    )
