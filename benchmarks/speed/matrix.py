"""Twelve cells on one installed release, against nox; the same again; and as a command."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from speed.measuring import BIN, ROOT, Row, Timed, bisect, median, require, spread, timed

TORCH = "2.9.0"
JOBS = str(len(os.sched_getaffinity(0)))
SCRIPT = ROOT / "repros" / "repro_sac_cp.py"
CELLS = ("cp=1,2,4", "compile=none,aot_eager", "ac=none,full", "dispatch=patch")
ROUNDS = 3


def matrix(scratch: Path) -> Iterator[Row]:
    home = scratch / "home"
    words = ["run", "repro_sac_cp", f"--torch={TORCH}", f"--jobs={JOBS}", "--json"]
    words += [f"--set={values}" for values in CELLS]
    variables = {"BENCH_SCRIPT": SCRIPT, "BENCH_TORCH": TORCH, "BENCH_ENVDIR": scratch / "nox"}
    variables["UV_CACHE_DIR"] = scratch / "uv"
    nox = [BIN / "nox", "-f", Path(__file__).with_name("noxfile.py"), "--envdir", scratch / "nox"]

    # Untimed: both sides install, and write their bytecode.
    timed([*nox, "-s", "install"], variables)
    timed([*nox, "-k", "4 and aot_eager and full"], variables)
    bisect(*words, home=home)
    theirs, ours = [], []
    for _ in range(ROUNDS):
        theirs.append(timed([*nox, "--parallel", JOBS], variables))
        ours.append(_passed(bisect(*words, "--rerun", home=home), 12, cached=False))
    factor = median(theirs).seconds / median(ours).seconds
    yield Row(
        f"12 cells on {TORCH}, {JOBS} jobs",
        f"nox: {spread(theirs)}",
        f"{spread(ours)}, {factor:.1f}x",
        "4x",
        factor >= 4,
    )
    stored = [_passed(bisect(*words, home=home), 12, cached=True) for _ in range(9)]
    yield Row(
        "the same again, all stored", "", spread(stored, 2), "1 s", median(stored).seconds < 1
    )
    yield from _command(scratch, scratch / "nox" / "install")


def _command(scratch: Path, theirs: Path) -> Iterator[Row]:
    """A command launches cold. The baseline has no bytecode, as after `uv pip install`."""
    folder = scratch / "command"
    shutil.copytree(SCRIPT.parent, folder)
    line = f"torchrun --nproc-per-node=2 --master-addr=127.0.0.1 --master-port=29731 {SCRIPT.name}"
    settings = {"BISECT_DISPATCH": "patch", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    (folder / "matrix.yaml").write_text(
        f"repros:\n  line:\n    command: {line}\n    files: [{SCRIPT.name}, _common.py]\n"
        f"    env: {settings}\n"
    )
    for cached in list(theirs.rglob("__pycache__")):
        shutil.rmtree(cached)
    by_hand = ["env", "PYTHONDONTWRITEBYTECODE=1", *f"{theirs}/bin/{line}".split()]
    words = ("run", f"--torch={TORCH}", "--json")
    bare, ours = [], []
    for _ in range(ROUNDS):
        bare.append(timed(by_hand, settings, folder))
        ours.append(bisect(*words, "--rerun", home=scratch / "home", cwd=folder))
    again = _passed(bisect(*words, home=scratch / "home", cwd=folder), 1, cached=True)
    yield Row(
        "one `torchrun` line as a command",
        f"by hand, no bytecode: {spread(bare)}",
        f"{spread(ours)}; stored {again.seconds:.2f} s",
    )


def _passed(run: Timed, count: int, *, cached: bool) -> Timed:
    found = [(result["status"], result["cached"]) for result in run.json["results"]]
    require(found == [("pass", cached)] * count, f"the results were {found}")
    return run
