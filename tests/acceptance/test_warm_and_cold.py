"""A warm launch gives the status and signatures of a cold one, in every cell."""

import json
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).resolve().parents[2]
CASES = ROOT.parent / "shared" / "cases"
BUNDLED = list(yaml.safe_load((ROOT / "matrix.yaml").read_text())["repros"])


def results(launcher, *words):
    command = [sys.executable, "-m", "torchbisect", "run", *words, f"--launcher={launcher}"]
    done = subprocess.run([*command, "--json"], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode in (0, 1), done.stderr[-4000:]
    return json.loads(done.stdout)["results"]


def verdict(result):
    return result["cell"], result["status"], {each["id"] for each in result["signatures"]}


def compare(*words):
    warm, cold = results("auto", *words), results("torchrun", *words)
    assert "warm" not in {result["launcher"] for result in cold}
    assert "error" not in {result["status"] for result in warm}
    assert list(map(verdict, warm)) == list(map(verdict, cold))
    print(*words, dict(Counter(f"{result['launcher']} {result['status']}" for result in warm)))
    return warm


@pytest.mark.parametrize("torch", ["2.9.0", "2.16.0"])  # far apart, so their failures differ
@pytest.mark.parametrize("repro", BUNDLED)
def test_bundled(repro, torch):
    compare(repro, f"--torch={torch}")


@pytest.mark.skipif(not CASES.is_dir(), reason=f"the cases are not in {CASES}")
@pytest.mark.parametrize("torch", ["2.8.0", "2.9.0"])  # five of the seven fail on one or both
def test_cases(torch):
    launchers = set()
    for name, truth in json.loads((CASES / "truth.json").read_text()).items():
        ranks = [f"--ranks={truth['ranks']}"] * (truth["ranks"] > 1)
        (result,) = compare(str(CASES / f"{name}.py"), f"--torch={torch}", "--timeout=45", *ranks)
        launchers.add(result["launcher"])
    assert "warm" in launchers
