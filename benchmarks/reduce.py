"""`bisect reduce` beside a general reducer: `python benchmarks/reduce.py [NAME...]`.

Exits with 1 if a target is missed. The trainers in findings/, and what any small script of each
bug must contain, are model-written and model-labelled. A search is run once, and then found again
by its name.
"""

import ast
import json
import os
import re
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any
from unittest import mock

from torchbisect import cli
from torchbisect.investigate.reduction.baseline import Baseline, limit_after
from torchbisect.investigate.reduction.judge import Shown
from torchbisect.model.errors import OutOfBudgetError
from torchbisect.reduce.finishing import formatted, lines_of_code
from torchbisect.reduce.script import Script

FINDINGS = Path(__file__).with_name("findings")
MOST_LINES, BUDGET, SHARE = 30, "10m", 4 / 5
TOOL = (sys.executable, "-m", "torchbisect")
Case = dict[str, Any]


def search(case: Case) -> None:
    name = case["name"]
    if subprocess.run([*TOOL, "status", name], capture_output=True).returncode == 0:
        return
    words = ["--torch", case["bad"]]
    if case["good"]:
        words = ["--good", case["good"], "--bad", case["bad"]]
    words += [f"--with={requirement}" for requirement in case["requires"]]
    if case["entry"].startswith("-m"):
        ranks = case["ranks"]
        launcher = (
            ["torchrun", f"--nproc-per-node={ranks}", "--standalone"] if ranks else ["python"]
        )
        words += ["--", *launcher, *case["entry"].split(), *case["args"]]
    else:
        words += [case["entry"], *([f"--ranks={case['ranks']}"] if case["ranks"] else [])]
        words += ["--", *case["args"]] if case["args"] else []
    variables = os.environ | {"TORCHBISECT_RUN_NAME": name}
    command = [*TOOL, "start", *words]
    subprocess.run(command, cwd=FINDINGS / name, env=variables, stdout=subprocess.DEVNULL)


def output_of(command: list[str]) -> str:
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if not done.stdout:
        sys.exit(f"{command} exited {done.returncode}\n{done.stderr}")
    return done.stdout


def measure(case: Case) -> tuple[bool, bool]:
    """Whether the script is small enough, and whether it is of the same bug."""
    search(case)
    run = json.loads(output_of([*TOOL, "reduce", case["name"], "--budget", BUDGET, "--json"]))
    found, seconds = run["reduction"], round(run["seconds"])
    general = output_of([sys.executable, __file__, "--general", case["name"], str(seconds)])
    is_same = all(re.search(pattern, found["script"]) for pattern in case["essence"])
    cells = (case["name"], case["kind"], found["lines_before"], found["lines"], seconds, is_same)
    print("|", " | ".join(map(str, (*cells, general.strip()))), "|", flush=True)
    return found["confirmed"] and found["lines"] <= MOST_LINES, is_same


def run_general(name: str, seconds: str) -> None:
    """pysource-minimize in place of the passes: the same gathered script, sides and warm trials."""
    from pysource_minimize import minimize

    def reducer(baseline: Baseline, *_: object) -> None:
        judge, best = baseline.judge, baseline.shown.script
        judge.runner.timeout = limit_after(baseline.shown.seconds)

        def holds(text: str) -> bool:
            nonlocal best
            script = Script(ast.parse(text), best.launch)
            verdict = judge.runner.finish(judge.screen(script))
            if isinstance(verdict, Shown):
                verdict = judge.runner.finish(judge.verify(verdict))
            if isinstance(verdict, Shown):
                best = script
            return isinstance(verdict, Shown)

        with suppress(OutOfBudgetError):
            minimize(best.text, holds)
        print(lines_of_code(formatted(best.text)), flush=True)
        raise KeyboardInterrupt  # it has no script to hand over

    sys.argv[1:] = ["reduce", name, "--budget", seconds]
    with mock.patch("torchbisect.cli.reduce.Reducer", reducer):
        cli.main()


def main(names: list[str]) -> int:
    cases = json.loads((FINDINGS / "cases.json").read_text(encoding="utf-8"))
    print("| Trainer | Kind | Lines | Reduced | Seconds | Same bug | pysource-minimize |")
    results = [measure(case) for case in cases if not names or case["name"] in names]
    small, same = (sum(column) for column in zip(*results, strict=True))
    print(
        f"\nOf {len(results)}, {small} have at most {MOST_LINES} lines, and {same} their own bug."
    )
    return 0 if small >= SHARE * len(results) and same == len(results) else 1


if __name__ == "__main__":
    if sys.argv[1:2] == ["--general"]:
        run_general(*sys.argv[2:])
    sys.exit(main(sys.argv[1:]))
