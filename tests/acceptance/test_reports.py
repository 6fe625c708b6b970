"""Triage of five public bug reports, which lie outside the checkout, and of their variants."""

import io
from pathlib import Path

import pytest

from standins.logs import VARIANTS
from torchbisect import config
from torchbisect.config.loading import bundled_path
from torchbisect.failures.signatures import read_log, same
from torchbisect.failures.triage import triage

TESTS = Path(__file__).parents[1]
REPORTS = TESTS.parents[1] / "shared" / "reports"
pytestmark = pytest.mark.skipif(not REPORTS.is_dir(), reason=f"{REPORTS} is absent")

# The failure's type, part of its message, its ranks, the torch version and the cell.
EXPECTED = {
    "sac_cp": ("RuntimeError", "view size is not", (0, 1), None, {"cp": "8", "ac": "selective"}),
    "tp_compile_tangent": (
        "RuntimeError",
        "Expected a AsyncCollectiveTensor tangent",
        (),
        None,
        {"dp_shard": "4", "tp": "2", "ep": "4", "compile": "inductor"},
    ),
    "ep_ac_side_effect": (
        "Unsupported",
        "Mutating a variable",
        (),
        "2.10.0a0+git8700d68",
        {"compile": "inductor"},
    ),
    "ac_recompute_shape": ("CheckpointError", "Recomputed values", (5,), None, {}),
    "zero3_checkpoint": (
        "RuntimeError",
        "Graph compile failed",
        (0, 1, 3, 4, 5, 6, 7),
        None,
        {"ac": "full"},
    ),
}


@pytest.fixture(scope="module")
def read():
    patterns = config.failure_patterns(config.load(bundled_path()))
    return lambda data: triage(io.BytesIO(data), patterns, [], "report.txt")


def report(name):
    return (REPORTS / f"{name}.txt").read_text(encoding="utf-8")


@pytest.mark.parametrize("variant", [None, *VARIANTS])
@pytest.mark.parametrize("name", EXPECTED)
def test_a_report(read, name, variant):
    type_, message, ranks, version, cell = EXPECTED[name]
    found = read(VARIANTS.get(variant, str.encode)(report(name)))
    (root,) = found.signatures
    assert (root.type, root.ranks, found.version, found.cell) == (type_, ranks, version, cell)
    assert message in root.message
    assert root.id == read_log(REPORTS / f"{name}.txt")[0].id
    assert found.next == f"bisect start repro_{name} --like report.txt"


@pytest.mark.parametrize("name", EXPECTED)
def test_a_report_cut_anywhere_after_its_error(read, name):
    text = report(name)
    error = text.index(EXPECTED[name][1], max(text.find("Traceback"), 0))  # not in the title
    start = text.index("\n", error)
    for end in range(start, len(text), (len(text) - start) // 60):
        found = read(text[:end].encode())
        assert [root.id for root in found.signatures] == [read_log(REPORTS / f"{name}.txt")[0].id]
        assert found.matches[0] == f"repro_{name}"


@pytest.mark.parametrize(
    ("name", "probes"),
    [("tp_compile_tangent", "tangent"), ("ep_ac_side_effect", "side_effect")],
)
def test_a_report_is_the_same_as_its_repros_failure_on_each_release(name, probes):
    (pasted,) = read_log(REPORTS / f"{name}.txt")
    found = [read_log(path)[0] for path in (TESTS / "failures" / "logs").glob(f"{probes}-*")]
    assert len(found) > 1 and all(same(pasted, probe) for probe in found)
