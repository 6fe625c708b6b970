"""`bisect diverge` on planted bugs and on correct pairs: `python benchmarks/diverge.py [NAME...]`.

A name is `bugs`, `correct`, or one case's ID. Exits with 1 if a target is missed. The trainers and
their answers, in trainers/truth.json, are model-written and model-labelled.
"""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

TRAINERS = Path(__file__).with_name("trainers")
TORCH = "2.10.0"
AT_THE_PLACE, AT_THE_LINE = 17 / 20, 12 / 20
Case = dict[str, Any]


class Score(NamedTuple):
    place: bool  # the step, the phase, and the module or parameter
    line: bool
    wrong_module: bool


def finding_of(case: Case) -> dict[str, Any]:
    words = ["diverge", case["script"], "--good", case["good"], "--bad", case["bad"], "--json"]
    if torch := case.get("torch", TORCH):
        words += ["--torch", torch]
    if config := case.get("config"):
        words += ["--config", config]
    command = [sys.executable, "-m", "torchbisect", *words]
    done = subprocess.run(command, cwd=TRAINERS, capture_output=True, text=True)
    if not done.stdout:
        sys.exit(f"{words} exited {done.returncode}\n{done.stderr}")
    run = json.loads(done.stdout)
    return {**run["findings"][0], "run": run["id"]}


def scored(case: Case, parting: dict[str, Any] | None) -> Score:
    if parting is None:
        return Score(False, False, False)
    name = parting["name"]
    is_named = name in case["names"] if name else not case["names"]
    is_then = (parting["step"], parting["phase"]) == (case["step"], case["phase"])
    is_line = parting["file"] == case["script"] and parting["line"] in case["lines"]
    return Score(is_named and is_then, is_line, bool(name) and not is_named)


def bug(case: Case) -> Score:
    finding = finding_of(case)
    parting = finding["parting"]
    score = scored(case, parting)
    said = f"{parting['where']}, line {parting['line']}" if parting else finding["kind"]
    marks = ", ".join(name for name, is_so in score._asdict().items() if is_so) or "missed"
    print(f"| {case['id']} | {said} | {marks} | {finding['run']} |", flush=True)
    return score


def agrees(case: Case) -> bool:
    finding = finding_of(case)
    said = finding["parting"]["where"] if finding["parting"] else finding["stopped_because"]
    if finding["kind"] == "no_failure":
        said = "agree: {tensors} tensors, at most {closest:.2g} times".format(**finding["compared"])
    print(
        f"| {case['id']} | {case['good']} | {case['bad']} | {said} | {finding['run']} |", flush=True
    )
    return bool(finding["kind"] == "no_failure")


def main(names: list[str]) -> int:
    truth = json.loads((TRAINERS / "truth.json").read_text(encoding="utf-8"))
    for number, case in enumerate(truth["correct"], 1):
        case["id"] = f"correct-{number}"
    bugs, correct = (
        [case for case in truth[kind] if not names or kind in names or case["id"] in names]
        for kind in ("bugs", "correct")
    )
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        scores, agreed = list(pool.map(bug, bugs)), list(pool.map(agrees, correct))
    place, line, wrong = (sum(score[at] for score in scores) for at in range(3))
    print(f"\nOf {len(bugs)} bugs, {place} at the place, {line} at the line, {wrong} elsewhere.")
    print(f"Of {len(correct)} correct pairs, {sum(agreed)} agree.")
    is_met = place >= AT_THE_PLACE * len(bugs) and line >= AT_THE_LINE * len(bugs) and not wrong
    return 0 if is_met and all(agreed) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
