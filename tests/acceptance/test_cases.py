"""Seven real PyTorch bugs, as users brought them, through the command line on real releases."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from packaging.version import Version

CASES = Path(__file__).resolve().parents[3] / "shared" / "cases"
# What its owner would add. With no flag, a bug between two passing ends is found by looking inside.
FLAGS = {
    "checkpoint_leak": ("--find", "fix"),
    "nested_ctx_resume": ("--find", "fix"),
    "graph_break_not_raised": ("--find", "fix"),
    "dtensor_full_slice": (),
    "autocast_caught_error": (),
    "empty_zip_hang": ("--timeout", "45"),
    "checkpoint_keeps_activation": ("--find", "all"),
}
KINDS = {"broke": "regression", "fixed": "fix"}

pytestmark = pytest.mark.skipif(not CASES.is_dir(), reason=f"the cases are not in {CASES}")


def search(name, *flags, good="2.4.1", bad="latest"):
    words = ("start", f"{name}.py", "--good", good, "--bad", bad, "--depth", "release", *flags)
    command = [sys.executable, "-m", "torchbisect", *words, "--json"]
    done = subprocess.run(command, cwd=CASES, capture_output=True, text=True)
    assert done.returncode == 0, f"{done.stderr[-4000:]}\n{done.stdout[-4000:]}"
    return json.loads(done.stdout)["findings"]


def truth_of(name):
    return json.loads((CASES / "truth.json").read_text())[name]


def check_transitions(findings, transitions):
    """Where the truth lacks a release, either side of it is right."""
    assert [f["kind"] for f in findings] == [KINDS[t["change"]] for t in transitions]
    for finding, true in zip(findings, transitions, strict=True):
        labels = (true["before"], finding["before"], finding["after"], true["after"])
        oldest, before, after, newest = map(Version, labels)
        assert oldest <= before < after <= newest
        assert finding["untested"] == []
        assert finding["cause"] == "torch" and finding["confidence"] >= 0.99


@pytest.mark.parametrize("name", FLAGS)
def test_every_transition_is_found_and_no_other(name):
    findings, truth = search(name, *FLAGS[name]), truth_of(name)
    check_transitions(findings, truth["transitions"])
    assert len({finding["signature"]["id"] for finding in findings}) == 1
    for finding, true in zip(findings, truth["transitions"], strict=True):
        failure = truth["results"][true["after" if true["change"] == "broke" else "before"]]
        assert finding["signature"]["type"] in failure


def test_saved_bytes_steps_where_it_truly_does():
    name = "checkpoint_keeps_activation"
    findings = search(name, "--metric", "saved_bytes", good="2.9.0", bad="2.10.0")
    truth = truth_of(name)
    broke = truth["transitions"][1]
    check_transitions(findings, [broke])
    for side in ("before", "after"):
        assert (
            f"saved_bytes={findings[0]['metric'][side]:.0f}" == truth["printed_metric"][broke[side]]
        )
