"""What the tool itself costs: for each probe, and to start."""

import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

from speed.matrix import TORCH
from speed.measuring import Row, bisect, median, require, spread

PROBES = 500


def overhead(scratch: Path) -> Iterator[Row]:
    home, script = scratch / "home", scratch / "nothing.py"
    script.write_text("pass\n")
    words = ("run", script, f"--torch={TORCH}", "--jobs=1", "--rerun", "--json")
    bisect(*words, home=home)
    python = Path(bisect("env", "path", TORCH, home=home).output.strip(), "bin", "python")
    began = time.perf_counter()
    for _ in range(PROBES):
        subprocess.run([python, script], check=True)
    bare = time.perf_counter() - began
    ours = bisect(*words, f"--set=n={','.join(map(str, range(PROBES)))}", home=home)
    statuses = [result["status"] for result in ours.json["results"]]
    require(statuses == ["pass"] * PROBES, "not every trivial probe passed")
    each = (ours.seconds - bare) / PROBES * 1000
    yield Row(
        f"{PROBES} trivial probes, one at a time",
        f"a loop: {bare:.1f} s",
        f"{ours.seconds:.1f} s: {each:.0f} ms more for each",
        "50 ms",
        each < 50,
    )
    helps = [bisect("--help", home=home) for _ in range(9)]
    yield Row("`bisect --help`", "", spread(helps, 2), "0.3 s", median(helps).seconds < 0.3)
