"""The bundled repros through the command line, on the real releases where they change."""

import json
import math
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]

RECOMPUTED = "CheckpointError: .*different metadata"
WRONG_TANGENT = "RuntimeError: .*tensor subclass where we guessed"
NO_LOCAL_TENSOR = "AttributeError: .*_local_tensor"
SIDE_EFFECT = "Unsupported: .*Mutating a variable not in the current scope"


def bisect(*words):
    command = [sys.executable, "-m", "torchbisect", *words, "--json"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    story = f"{done.stderr[-4000:]}\n{done.stdout[-4000:]}"
    assert done.returncode in (0, 1), story
    document = json.loads(done.stdout)
    only_skips = {result["status"] for result in document.get("results", ())} == {"skip"}
    assert done.returncode == only_skips, story
    return document


def run(repro, torch, cell):
    """The result of one cell. Exit 0 also proves that `known` covers a failure."""
    sets = [word for setting in cell.split() for word in ("--set", setting)]
    results = bisect("run", repro, "--torch", torch, *sets)["results"]
    return results[0]  # cells that `include` adds come after it


def failures(result):
    return "\n".join(f"{each['type']}: {each['message']}" for each in result["signatures"])


def check(result, expected):
    if expected in ("pass", "skip"):
        assert result["status"] == expected, failures(result)
    else:
        assert result["status"] == "fail"
        assert re.search(expected, failures(result), re.DOTALL)


@pytest.mark.parametrize(
    ("torch", "cell", "expected"),
    [
        ("2.8.0", "dispatch=mode compile=aot_eager ac=full", "pass"),
        ("2.8.0", "dispatch=mode compile=aot_eager ac=selective", "pass"),
        ("2.9.0", "dispatch=mode compile=aot_eager ac=full", r"loss 558\.809 .* 556\.238"),
        ("2.9.0", "dispatch=mode compile=aot_eager ac=selective", r"loss 558\.809 .* 556\.238"),
        ("2.9.0", "dispatch=mode compile=aot_eager ac=none", "pass"),
        ("2.9.0", "dispatch=patch compile=aot_eager ac=selective", "pass"),
        ("2.9.0", "dispatch=mode compile=none ac=full", RECOMPUTED),
        ("2.5.1", "dispatch=mode compile=none ac=selective", RECOMPUTED),
        ("2.6.0", "dispatch=mode compile=none ac=selective", "view size is not compatible"),
    ],
)
def test_sac_cp(torch, cell, expected):
    check(run("repro_sac_cp", torch, f"cp=2 {cell}"), expected)


@pytest.mark.parametrize(
    ("torch", "cell", "expected"),
    [
        ("2.6.0", "form=dtensor wait=on", "pass"),
        ("2.13.0", "form=dtensor wait=off", "Expected a AsyncCollectiveTensor tangent"),
        ("2.11.0", "form=all_to_all wait=off", WRONG_TANGENT),
        ("2.12.0", "form=all_to_all wait=off", "pass"),
        ("2.11.0", "form=local wait=off", WRONG_TANGENT),
        ("2.12.0", "form=local wait=off", NO_LOCAL_TENSOR),
    ],
)
def test_tp_compile_tangent(torch, cell, expected):
    check(run("repro_tp_compile_tangent", torch, f"tp=2 compile=aot_eager {cell}"), expected)


def test_the_tangent_regression_and_its_fix_are_one_bug():
    ends = ("--good", "2.5.1", "--bad", "latest", "--depth", "release")
    findings = bisect("start", "repro_tp_compile_tangent", *ends, "--find", "all")["findings"]
    changes = {(each["kind"], each["before"], each["after"]) for each in findings}
    assert changes == {("regression", "2.5.1", "2.6.0"), ("fix", "2.13.0", "2.14.0")}
    signatures = [each["signature"] or each["signature_before"] for each in findings]
    assert len({signature["id"] for signature in signatures}) == 1


@pytest.mark.parametrize(
    ("torch", "cell", "expected"),
    [
        ("2.10.0", "compile=aot_eager ac=full splits=counted fix=none", SIDE_EFFECT),
        ("2.11.0", "compile=aot_eager ac=full splits=counted fix=none", "HOP: Unsafe side effect"),
        ("2.13.0", "compile=aot_eager ac=full splits=constant fix=none", "HOP: Non-nullified"),
        ("2.10.0", "compile=none ac=full splits=counted fix=none", "pass"),
        ("2.10.0", "compile=aot_eager ac=full splits=counted fix=graph_break", "pass"),
        ("2.9.1", "compile=aot_eager ac=full splits=constant fix=allow", "skip"),
        ("2.10.0", "compile=aot_eager ac=full splits=constant fix=allow", "pass"),
        ("2.8.0", "compile=aot_eager ac=none splits=counted fix=none", "Expected IntList"),
        ("2.9.0", "compile=aot_eager ac=none splits=counted fix=none", "pass"),
    ],
)
def test_ep_ac_side_effect(torch, cell, expected):
    check(run("repro_ep_ac_side_effect", torch, cell), expected)


@pytest.mark.parametrize(
    ("torch", "cell", "expected"),
    [
        ("2.5.1", "cause=recompile compile=aot_eager ac=full fix=none", RECOMPUTED),
        ("2.9.1", "cause=recompile compile=aot_eager ac=selective fix=none", "pass"),
        ("2.10.0", "cause=recompile compile=aot_eager ac=selective fix=none", RECOMPUTED),
        ("2.10.0", "cause=recompile compile=aot_eager ac=full fix=mark_dynamic", "pass"),
        ("2.10.0", "cause=recompile compile=aot_eager ac=full fix=no_lru", "pass"),
        ("2.10.0", "cause=router compile=none ac=full fix=none", RECOMPUTED),
        ("2.10.0", "cause=router compile=none ac=full fix=late_update", "pass"),
    ],
)
def test_ac_recompute_shape(torch, cell, expected):
    check(run("repro_ac_recompute_shape", torch, cell), expected)


def test_zero3_gathers_inside_a_reentrant_checkpoint():
    check(run("repro_zero3_checkpoint", "2.10.0", "ac=reentrant persist=off"), "pass")


@pytest.mark.parametrize(
    ("torch", "expected"),
    [("2.6.0", "skip"), ("2.8.0", r"norm 0\.149\d* against 0\.0749"), ("2.9.0", "pass")],
)
def test_the_canary_catches_doubled_gradients(torch, expected):
    fsdp_alone = "dp_shard=2 tp=1 cp=1 ep=1 pp=1 compile=none ac=none"
    check(run("repro_transformer", torch, fsdp_alone), expected)


@pytest.mark.parametrize(
    ("torch", "expected"),
    [("2.8.0", "pass"), ("2.9.0", "SIGABRT"), ("2.9.1", "SIGABRT"), ("2.10.0", "pass")],
)
def test_the_canary_catches_a_pipeline_that_aborts(torch, expected):
    pp_alone = "dp_shard=1 tp=1 cp=1 ep=1 pp=2 compile=none ac=none"
    check(run("repro_transformer", torch, pp_alone), expected)


def test_torchtitan_learns_and_reports_its_loss():
    result = run("repro_torchtitan", "2.10.0", "tp=2 compile=none")
    check(result, "pass")
    assert 0 < result["metrics"]["loss"] < math.log(2048)  # what a uniform guess would score
