"""Eight small Inductor cells on a build that has been used once, against the same by hand."""

import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

from speed.measuring import Row, bisect, median, require, spread, timed

TORCH = "2.10.0"
JOBS = 2
SCRIPT = Path(__file__).with_name("small_model.py")
ACTIVATIONS = ("GELU", "ReLU", "SiLU", "Tanh")
ROUNDS = 3


def inductor(scratch: Path) -> Iterator[Row]:
    home = scratch / "home"
    words = ["run", str(SCRIPT), f"--torch={TORCH}", f"--jobs={JOBS}", "--json"]
    bisect(*words, "--set=activation=ELU", "--set=width=8", home=home)
    env = Path(bisect("env", "path", TORCH, home=home).output.strip())

    def cells(widths: tuple[int, int]) -> list[str]:
        return [f"--set=activation={','.join(ACTIVATIONS)}", "--set=width={},{}".format(*widths)]

    # A kernel has its sizes in its source, so widths that no earlier run had share none.
    first = 16 + 16 * (int(time.time()) // 60 % 40)
    widths = [(first + 2 * round + 1, first + 2 * round + 2) for round in range(ROUNDS)]
    new = [bisect(*words, *cells(pair), home=home) for pair in widths]
    again = [bisect(*words, *cells(pair), home=home) for pair in widths]
    for run in (*new, *again):
        require([r["status"] for r in run.json["results"]] == ["pass"] * 8, "a cell did not pass")

    python = env / "bin" / "python"
    empty = _by_hand(python, product(ACTIVATIONS, widths[0]), scratch, shares_headers=False)
    _by_hand(python, [("ELU", 8)], scratch, shares_headers=True)
    shared = _by_hand(python, product(ACTIVATIONS, widths[0]), scratch, shares_headers=True)
    for work, runs, baseline, theirs, target in (
        (f"8 Inductor cells on {TORCH}, {JOBS} jobs", new, "with empty caches", empty, "5x"),
        ("the same", new, "with shared headers", shared, ""),
        ("again, so that their kernels are known", again, "with shared headers", shared, ""),
    ):
        factor = theirs / median(runs).seconds
        floor = sum(result["cpu_seconds"] for result in median(runs).json["results"]) / JOBS
        against = f"by hand, {baseline}: {theirs:.1f} s; floor: {floor:.1f} s"
        met = factor >= 5 if target else None
        yield Row(work, against, f"{spread(runs)}, {factor:.1f}x", target, met)


def _by_hand(
    python: Path, cells: Iterable[tuple[str, int]], scratch: Path, *, shares_headers: bool
) -> float:
    """The seconds that the cells take, each with an empty cache of graphs and kernels."""

    def run(cell: tuple[str, int]) -> None:
        with TemporaryDirectory(dir=scratch) as own:
            variables: dict[str, str | Path] = {
                "BISECT_ACTIVATION": cell[0],
                "BISECT_WIDTH": str(cell[1]),
                "TORCHINDUCTOR_CACHE_DIR": own,
                "TMPDIR": scratch if shares_headers else own,  # for the precompiled headers
                "OMP_NUM_THREADS": "1",
            }
            timed([python, SCRIPT], variables)

    began = time.perf_counter()
    with ThreadPoolExecutor(JOBS) as pool:
        list(pool.map(run, cells))
    return time.perf_counter() - began
