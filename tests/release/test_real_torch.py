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
