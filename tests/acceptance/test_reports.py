"""Triage of what the bundled repros really print, whole, cut short and changed by pasting."""

import io
import json
import subprocess
import sys
from pathlib import Path

import pytest

from standins.logs import VARIANTS
from torchbisect import config
from torchbisect.config.loading import bundled_path
from torchbisect.failures.triage import triage

ROOT = Path(__file__).resolve().parents[2]
# A release and a cell that show the reported failure, its type and a part of its message.
# repro_zero3_checkpoint is absent: its reported failure needs a Gaudi card.
FAILURES = {
    "repro_sac_cp": (
        "2.6.0",
        "cp=2 dispatch=mode compile=none ac=selective",
        "RuntimeError",
        "view size is not",
    ),
    "repro_tp_compile_tangent": (
        "2.13.0",
        "tp=2 compile=aot_eager form=dtensor wait=off",
        "RuntimeError",
        "Expected a AsyncCollectiveTensor tangent",
    ),
    "repro_ep_ac_side_effect": (
        "2.10.0",
        "compile=aot_eager ac=full splits=counted fix=none",
        "Unsupported",
        "Mutating a variable",
    ),
    "repro_ac_recompute_shape": (
        "2.10.0",
        "cause=router compile=none ac=full fix=none",
        "CheckpointError",
        "Recomputed values",
    ),
}


def bisect(*words):
    command = [sys.executable, "-m", "torchbisect", *words, "--json"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, f"{done.stderr[-4000:]}\n{done.stdout[-4000:]}"
    return json.loads(done.stdout)


@pytest.fixture(scope="module", params=FAILURES)
def repro(request):
    return request.param


@pytest.fixture(scope="module")
def result(repro):
    torch, cell, *_ = FAILURES[repro]
    settings = [f"--set={setting}" for setting in cell.split()]
    first = bisect("run", repro, "--torch", torch, *settings)["results"][0]
    assert first["status"] == "fail"
    return first


@pytest.fixture(scope="module")
def output(result):
    return "".join(log.read_text() for log in sorted(Path(result["log"]).glob("rank*.log")))


@pytest.fixture(scope="module")
def read():
    patterns = config.failure_patterns(config.load(bundled_path()))
    return lambda data: triage(io.BytesIO(data), patterns, [], "report.txt")


@pytest.mark.parametrize("variant", [None, *VARIANTS])
def test_pasted_output_reads_as_the_probes_own_failure(read, repro, result, output, variant):
    *_, type_, message = FAILURES[repro]
    found = read(VARIANTS.get(variant, str.encode)(output))
    (root,) = found.signatures
    assert (root.type, root.id) == (type_, result["signatures"][0]["id"])
    assert message in root.message
    assert found.next == f"bisect start {repro} --like report.txt"


def test_output_cut_anywhere_after_its_error(read, repro, result, output):
    *_, type_, message = FAILURES[repro]
    start = output.index("\n", output.index(message, output.index(f"{type_}:")))
    for end in range(start, len(output), 1 + (len(output) - start) // 60):
        found = read(output[:end].encode())
        root, *others = found.signatures
        assert root.id == result["signatures"][0]["id"] and found.matches[0] == repro
        # Only the words that were cut off could tell that a peer's error follows from the root.
        last_line = output[:end].rpartition("\n")[2].rstrip(": ")
        assert all(last_line.endswith(f"{o.type}: {o.message}".rstrip(": ")) for o in others)


def test_the_command_names_the_repro(repro, output, tmp_path):
    (tmp_path / "report.txt").write_text(output)
    assert bisect("triage", str(tmp_path / "report.txt"))["matches"][0] == repro
