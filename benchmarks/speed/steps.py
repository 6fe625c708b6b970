"""What one step of a search adds to the repro's own time, among commits and among packages.

The repro notes when it ends. A step lasts from one such end to the next, with one probe at a time.
"""

import json
import random
import time
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import NamedTuple

from speed.matrix import TORCH
from speed.measuring import BIN, Row, bisect, require, timed
from standins import wheels
from standins.repo import History

COMMITS, FILES, PINS = 500, 1000, 200
SCRIPT = """\
import atexit, json, sys, time
def note():
    print(json.dumps([time.time(), sys.executable]), file=open({log!r}, "a"))
atexit.register(note)
import torch
{check}
"""
WANTED = """
    boto3 celery datasets fastapi[all] flask httpx hydra-core jupyter lightning matplotlib
    scikit-learn sqlalchemy tensorboard transformers
"""
DAYS = {"old.txt": "2025-11-01", "new.txt": "2026-06-01"}


class End(NamedTuple):
    time: float
    python: str


def steps(scratch: Path) -> Iterator[Row]:
    yield _among_commits(scratch / "commits")
    yield _among_packages(scratch / "packages")


def _among_commits(folder: Path) -> Row:
    chance, names = random.Random(0), [f"lib/{n // 50}/{n}.py" for n in range(FILES)]
    files = dict.fromkeys(names, "x = 0\n" * 200) | {"rate.py": "RATE = 1\n"}
    files["train.py"] = _script(folder, "import rate\nassert rate.RATE == 1")
    history = History(folder, files | {"requirements.txt": f"torch=={TORCH}\n"})
    first, shas = history.tips["main"], []
    for number in range(COMMITS):
        change = dict.fromkeys(chance.sample(names, 5), f"x = {number}\n" * 200)
        shas.append(history.commit("Work", change | {"rate.py": f"RATE = {1 + (number >= 333)}\n"}))
    history.check_out()
    finding, ends = _searched(folder, f"--good=rev:{first}", "--bad=rev:main")
    require(finding["culprit"]["commit"] == shas[333], "another commit was named")
    lasted = [b.time - a.time for a, b in pairwise(ends)]
    return _row(f"a step among {COMMITS} commits of {FILES:,} files", folder, ends, lasted, 1)


def _among_packages(folder: Path) -> Row:
    folder.mkdir()
    # A wheel that no environment has yet, so that none is reused from an earlier run
    unique = wheels.package("unique", f"1.{time.time_ns()}").save(folder.with_name("wheels"))
    (folder / "wanted.in").write_text("\n".join([*WANTED.split(), f"torch=={TORCH}", str(unique)]))
    for name, day in DAYS.items():
        words = ["pip", "compile", "-q", "--no-annotate", "--no-header", f"--exclude-newer={day}"]
        timed([BIN / "uv", *words, "wanted.in", "-o", name], cwd=folder)
    old, new = (set((folder / name).read_text().splitlines()) for name in DAYS)
    require(len(old) >= PINS, f"the lock has only {len(old)} pins")
    (folder / "train.py").write_text(_script(folder, "import pkg_resources"))
    finding, ends = _searched(folder, "--good=old.txt", "--bad=new.txt")
    require(finding["package"] == "setuptools", f"{finding['package']} was named")
    firsts = [at for at, end in enumerate(ends) if end.python not in {e.python for e in ends[:at]}]
    lasted = [ends[at].time - ends[at - 1].time for at in firsts[2:]]  # the two ends download
    work = f"a step to a new mix of {len(new)} pins, of which {len(new - old)} differ"
    return _row(work, folder, ends, lasted, 3)


def _script(folder: Path, check: str) -> str:
    return SCRIPT.format(log=str(folder.with_suffix(".ends")), check=check)


def _searched(folder: Path, *sides: str) -> tuple[dict, list[End]]:
    words = ("start", "train.py", *sides, "--jobs=1", "--launcher=torchrun", "--json")
    [finding] = bisect(*words, home=folder.with_suffix(".home"), cwd=folder).json["findings"]
    lines = folder.with_suffix(".ends").read_text().splitlines()
    return finding, [End(*json.loads(line)) for line in lines]


def _row(work: str, folder: Path, ends: list[End], lasted: list[float], target: int) -> Row:
    by_hand = [timed([ends[0].python, "train.py"], cwd=folder, may_fail=True) for _ in range(5)]
    own = median(run.seconds for run in by_hand)
    added = sorted(seconds - own for seconds in lasted)
    measured = f"{median(added):+.2f} s, the median of {len(added)} (at most {added[-1]:+.1f})"
    return Row(work, f"{own:.2f} s by hand", measured, f"{target} s", median(added) < target)
