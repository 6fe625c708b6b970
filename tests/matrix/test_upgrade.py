"""A team's upgrade, through the command line: the real pytest, a project and its pins."""

import json
from xml.etree import ElementTree

TESTS = """
import pytest, torch

def test_old(): raise KeyError("an old bug")
def test_new():
    if torch.N == 3: raise NotImplementedError("no such operator")
def test_size(): print(f"saved_bytes={100 * torch.N}")
@pytest.mark.parametrize("n", range(300))
def test_many(n): pass
"""
CONFIG = """
repros:
  suite:
    command: pytest -q -rP
    files: test_a.py
    requires: [pytest, kernels==1.0]
    metrics: [saved_bytes]
"""


def test_an_upgrade_in_every_report(site):
    site.offer_pytest()
    site.package("kernels", "1.0", requires=["torch<2.3"])
    for n in (1, 2, 3, 4):
        site.release(
            f"2.{n}.0", {"torch/__init__.py": f"from .version import __version__\nN = {n}"}
        )
    site.write("test_a.py", TESTS)
    site.write("matrix.yaml", CONFIG)
    words = ("run", "--torch=2.1,2.2,2.3", "--bisect", "--depth=release")
    first, second = (site.json(*words, code=1) for _ in range(2))
    assert not any(result["cached"] for result in second["results"])
    for key in ("upgrade", "pins"):
        assert first[key] == second[key]
    told = [
        [(f["tests"], f["after"], f["fixed_in"]) for f in r["findings"]] for r in (first, second)
    ]
    assert told[0] == told[1]
    assert first["upgrade"]["newest_safe"] == "2.2.0"
    assert [(p["torch"], p["package"], p["needs"]) for p in first["pins"]] == [
        ("2.3.0", "kernels", "torch<2.3")
    ]
    [finding] = first["findings"]
    assert (finding["tests"], finding["after"], finding["fixed_in"]) == (
        ["test_a.py::test_new"],
        "2.3.0",
        "2.4.0",
    )
    assert "--test test_a.py::test_new" in finding["repeat"]
    last = first["results"][2]
    assert last["launcher"] == "warm"
    assert [(t["status"], t["change"]) for t in last["tests"][:3]] == [
        ("fail", "still"),
        ("fail", "new"),
        ("pass", None),
    ]

    def shown(format):
        return site.here("show", first["id"], "--format", format)

    for format in ("table", "markdown", "html"):
        text = shown(format)
        told = text.partition("<main>")[2] or text
        assert told.index("test_a.py::test_new") < told.index("test_a.py::test_old")
        assert all(
            words in text
            for words in (
                "+200%",
                "torch&lt;2.3" if format == "html" else "torch<2.3",
                "is fixed in",
            )
        )
        assert format == "html" or len(text.splitlines()) < 120
    cases = list(ElementTree.fromstring(shown("junit")).iter("testcase"))
    assert len(cases) == 3 * 303 + 1
    one = json.loads(site.bisect("run", "--torch=2.3", "--test=*_new", "--json", code=1).stdout)
    assert [test["id"] for test in one["results"][0]["tests"]] == ["test_a.py::test_new"]
