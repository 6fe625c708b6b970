"""Twelve cells on one installed release, against nox and their floor; as a command; stored."""

import json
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
    folder = _as_command(scratch / "command")
    line = ["run", f"--torch={TORCH}", f"--jobs={JOBS}", "--json", "--rerun"]
    bisect(*line, home=home, cwd=folder)

    theirs, ours, lines = [], [], []
    for _ in range(ROUNDS):
        theirs.append(timed([*nox, "--parallel", JOBS], variables))
        ours.append(_passed(bisect(*words, "--rerun", home=home), 12, cached=False))
        lines.append(_passed(bisect(*line, home=home, cwd=folder), 12, cached=False))
    script = median(ours)
    factor = median(theirs).seconds / script.seconds
    floor = sum(result["cpu_seconds"] for result in script.json["results"]) / int(JOBS)
    yield Row(
        f"12 cells on {TORCH}, {JOBS} jobs",
        f"nox: {spread(theirs)}; floor: {floor:.1f} s",
        f"{spread(ours)}, {factor:.1f}x; {script.seconds / floor:.2f} floors",
        "5x, or 1.25 floors",
        factor >= 5 or script.seconds <= 1.25 * floor,
    )
    ratio = median(lines).seconds / script.seconds
    measured = f"{spread(lines)}, {ratio:.2f} times"
    yield Row("the same as a `torchrun` line", "the script", measured, "1.2 times", ratio <= 1.2)
    stored = [_passed(bisect(*words, "--reuse", home=home), 12, cached=True) for _ in range(9)]
    yield Row(
        "the same again, with `--reuse`", "", spread(stored, 2), "1 s", median(stored).seconds < 1
    )


def _as_command(folder: Path) -> Path:
    shutil.copytree(SCRIPT.parent, folder)
    axes = {axis: values.split(",") for axis, _, values in (cell.partition("=") for cell in CELLS)}
    repro = {
        "command": f"torchrun --standalone --nproc-per-node {{world_size}} {SCRIPT.name}",
        "files": [SCRIPT.name],
        "axes": axes,
        "env": {f"BISECT_{axis.upper()}": f"{{{axis}}}" for axis in axes},
    }
    (folder / "matrix.yaml").write_text(json.dumps({"repros": {"line": repro}}))
    return folder


def _passed(run: Timed, count: int, *, cached: bool) -> Timed:
    found = [(result["status"], result["cached"]) for result in run.json["results"]]
    require(found == [("pass", cached)] * count, f"the results were {found}")
    return run
