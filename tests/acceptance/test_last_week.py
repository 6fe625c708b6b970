"""Real breaking commits, and real pairs of locks. `CLONES` may name a folder with the projects."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from standins.repo import git
from torchbisect_workers.envs.pythons import uv

SCRIPTS = Path(__file__).with_name("last_week")
COMMITS = {
    "integer_keys": ("huggingface/accelerate", "175fe915", "6997855a", "3db9fb69"),
    "batch_size": ("huggingface/accelerate", "9b2d6eaf", "08e212a3", "3b13453b"),
    "deepseek_layers": ("pytorch/torchtitan", "25413d224", "44e921841", "a6f0cfc39"),
    "tokenizer_file": ("pytorch/torchtitan", "6b0fd6667", "4e5265ed6", "681df506a"),
}
# The lock's name, its two days, what it is asked for, and the answer
LOCKS = {
    "chat_template": (
        "requirements.txt",
        ("2025-10-20", "2026-06-01"),
        "torch==2.9.0 transformers accelerate datasets peft",
        ("transformers, huggingface-hub", "5.0.0"),
    ),
    "redirect": (
        "requirements.txt",
        ("2024-06-01", "2025-06-01"),
        "fastapi[all] sqlalchemy alembic celery redis pytest boto3",
        ("starlette", "0.43.0"),
    ),
    "filtered_data": (
        "pylock.toml",
        ("2024-06-01", "2025-11-01"),
        "datasets==2.14.4 evaluate scikit-learn matplotlib typer",
        ("pyarrow", "21.0.0"),
    ),
    "board": (
        "uv.lock",
        ("2025-10-20", "2026-06-01"),
        "torch==2.9.0 lightning tensorboard librosa matplotlib pandas scikit-learn",
        ("setuptools", "82.0.0"),
    ),
}


@pytest.mark.parametrize("name", COMMITS)
def test_a_breaking_commit(tool, tmp_path, name):
    project, good, bad, culprit = COMMITS[name]
    source = f"https://github.com/{project}"
    if clones := os.environ.get("CLONES"):
        source = Path(clones, project.partition("/")[2])
    git(tmp_path, "clone", source, "project")
    shutil.copy(SCRIPTS / f"{name}.py", tmp_path / "project")
    words = f"start {name}.py --good rev:{good} --bad rev:{bad} --torch 2.9.0"
    (finding,) = tool(words, 0, tmp_path / "project")["findings"]
    assert finding["culprit"]["commit"].startswith(culprit)


@pytest.mark.parametrize("name", LOCKS)
def test_a_breaking_release(tool, tmp_path, name):
    lock, days, wanted, answer = LOCKS[name]
    project = "[project]\nname = 'job'\nversion = '1'\nrequires-python = '==3.11.*'\n"
    for day in days:
        (tmp_path / day).mkdir()
        (tmp_path / day / "pyproject.toml").write_text(f"{project}dependencies = {wanted.split()}")
        words = ["lock"] if lock == "uv.lock" else ["export", "--output-file", lock]
        subprocess.run([uv(), "-q", *words, "--exclude-newer", day], cwd=tmp_path / day, check=True)
    shutil.copy(SCRIPTS / f"{name}.py", tmp_path)
    words = f"start {name}.py --good {days[0]}/{lock} --bad {days[1]}/{lock} --torch 2.9.0"
    (finding,) = tool(words, 0)["findings"]
    assert (finding["package"], finding["after"]) == answer
