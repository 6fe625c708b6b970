"""Answers and probes on simulated histories: `python benchmarks/search.py [SEED] [TABLE...]`.

The tables are methods, commits, projects, rates and metric. Exits with 1 if a target is missed.
"""

import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from simulations import commits, methods, metric, projects, rates

TABLES = {
    "methods": methods,
    "commits": commits,
    "projects": projects,
    "rates": rates,
    "metric": metric,
}


def main(arguments: list[str]) -> int:
    seed = next((int(word) for word in arguments if word.isdigit()), 0)
    names = [word for word in arguments if not word.isdigit()] or list(TABLES)
    if unknown := set(names) - set(TABLES):
        print(f"no table {unknown.pop()!r}: choose from {', '.join(TABLES)}", file=sys.stderr)
        return 2
    missed: list[str] = []
    with ProcessPoolExecutor() as pool:
        for name in names:
            missed += TABLES[name].table(seed, partial(pool.map, chunksize=4))
            print(flush=True)
    for miss in missed:
        print(f"missed: {miss}", file=sys.stderr)
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
