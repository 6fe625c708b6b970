"""`bisect history` on a year of nights, which are made up and stored as `bisect run` would."""

import itertools
import random
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from datetime import datetime, timezone
from pathlib import Path

from speed.measuring import Row, bisect, median, require, spread
from standins.runs import RECOMPUTE, VIEW, WRONG, cells, regression, sha
from torchbisect.history.channels import channel_of
from torchbisect.model.builds import Build
from torchbisect.model.records import Cell, Outcome, Result, Run, Standing, SuiteTest
from torchbisect.store import Store
from torchbisect_workers.types import Wheel

NIGHTS, TESTS, DAY = 365, 500, 86400
BREAKS, SLOWS, TEST_BREAKS = 350, 200, 360  # the nights on which the nightlies do
CELLS = cells(
    tp="124", cp="12", ac=("none", "full"), compile=("none", "eager", "aot", "inductor", "max")
)
CONFIG = """
name: year
repros:
  train: {script: train.py, metrics: {loss: {compare: exact}, tokens: {}, mfu: {}}}
  unit: {command: pytest}
"""
MACHINE = "NVIDIA H100 80GB HBM3; driver 580.65; Linux 6.8 x86_64"


def history(scratch: Path) -> Iterator[Row]:
    home = scratch / "home"
    (scratch / "matrix.yaml").write_text(CONFIG)
    (scratch / "train.py").write_text("")
    _store_a_year(home)
    rows = bisect("history", "--json", home=home, cwd=scratch).json["rows"]
    stepped = {(step["metric"], row["channel"]) for row in rows for step in row["steps"]}
    require(sum(row["state"] == "fail" for row in rows) == 7, "not 7 rows are red")
    require(sum(bool(row["flakes"]) for row in rows) == 3, "not 3 rows flake")
    require(stepped == {("tokens", "nightly")}, f"the steps are {stepped}")
    size = (home / "store.sqlite").stat().st_size / 1e6
    work = f"{NIGHTS} nights of {len(CELLS)} cells and {TESTS} tests on 3 builds ({size:.0f} MB)"
    for format in ("table", "markdown", "json", "html"):
        runs = [bisect("history", f"--format={format}", home=home, cwd=scratch) for _ in range(5)]
        one = median(runs)
        cost = f"{spread(runs)}, {one.peak_mb:.0f} MB; prints {len(one.output) / 1e3:,.0f} kB"
        yield Row(f"`bisect history --format {format}`: {work}", "", cost, "3 s", one.seconds < 3)


def _store_a_year(home: Path) -> None:
    chance = random.Random(0)
    with closing(Store(home)) as store:
        for night in range(NIGHTS):
            started = time.time() - (NIGHTS - night) * DAY
            day = f"{datetime.fromtimestamp(started, timezone.utc):%Y%m%d}"
            id, results = f"{day}-020000-{night:04x}", []
            labels = ("2.8.0", f"2.{9 + night // 100}.0", f"2.13.0.dev{day}")
            for build in map(_build, labels):
                lock = f"torch=={build.version}\ntriton==3.{night // 50}.0\n"
                store.remember("lock", sha(build.label), lock)
                own = [_train(cell, build, night, chance) for cell in CELLS]
                own.append(_unit(build, night, chance))
                store.add_results(id, "year", channel_of(build), own)
                results += own
            ends = {"before": f"2.13.0.dev{int(day) - 1}", "after": labels[-1]}
            broken = tuple(r.cell for r in results if WRONG in r.outcome.signatures)
            findings = (regression(cells=broken, run=id, **ends),) if night == BREAKS else ()
            record = {"state": "finished", "results": tuple(results), "findings": findings}
            store.save_run(Run(id, "run", ("run", "--bisect"), ".", started, "year", **record))


def _build(label: str) -> Build:
    name = f"torch-{label}+cu128-cp311-cp311-manylinux_2_28_x86_64.whl"
    index = "https://download.pytorch.org/whl/cu128"
    wheel = Wheel(name, f"{index}/{name}", sha(name) + sha(label)[:24], 900_000_000)
    kind = "nightly" if "dev" in label else "release"
    return Build(kind, label, f"{label}+cu128", "3.11", "cuda", "cu128", sha(label), wheel, index)


def _train(cell: Cell, build: Build, night: int, chance: random.Random) -> Result:
    is_nightly, signatures = build.kind == "nightly", ()
    if is_nightly and night >= BREAKS and (cell["cp"], cell["compile"]) == ("2", "inductor"):
        signatures = (WRONG,)
    elif cell == CELLS[7] and night % 9 == 0:
        signatures = (VIEW,)
    speed = 0.8 if is_nightly and night >= SLOWS and cell["tp"] == "4" else 1.0
    metrics = {
        "seconds": chance.lognormvariate(3, 0.1),
        "peak_rss_mib": chance.gauss(2000, 10),
        "loss": 2.5,
        "tokens": chance.gauss(9000, 150) * speed,
        "mfu": chance.gauss(0.4, 0.02),
    }
    details = {"signatures": signatures, "metrics": metrics}
    return _result("train", cell, build, night, details)


def _unit(build: Build, night: int, chance: random.Random) -> Result:
    names = itertools.product(range(TESTS // 20), range(20))
    ids = [f"tests/unit/test_module_{file}.py::test_behaviour[case-{n}]" for file, n in names]
    tests = {id: SuiteTest("pass", round(chance.random(), 3)) for id in ids}
    signatures = (VIEW,) if build.kind == "nightly" and night >= TEST_BREAKS else ()
    if signatures:
        tests |= dict.fromkeys(ids[40:44], SuiteTest("fail", 0.1, signatures))
    tests[ids[0]] = SuiteTest("fail", 0.1, (RECOMPUTE,))  # most large suites have a known failure
    result = _result(
        "unit", {}, build, night, {"signatures": (RECOMPUTE, *signatures), "tests": tests}
    )
    return replace(result, expected=not signatures, tests={ids[0]: Standing(True, "by design")})


def _result(repro: str, cell: Cell, build: Build, night: int, details: dict) -> Result:
    outcome = Outcome(
        "fail" if details["signatures"] else "pass",
        build,
        log=f"/data/torchbisect/logs/20260101-020000-0000/00000000-{build.label}",
        node="node-17:62ee29",
        machine=MACHINE,
        lock=sha(build.label),
        inputs=sha(night // 7),
        project_commit=sha(night),
        finished=float(night),
        **details,
    )
    return Result(repro, cell, outcome, job=sha(repro)[:16])
