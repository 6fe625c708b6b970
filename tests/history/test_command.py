import json
import sqlite3
from contextlib import closing

import pytest

from frozen import stores
from frozen.world import FrozenSite
from standins.nights import on_nightly
from standins.runs import regression, signature
from torchbisect.model.errors import InfraError, UsageError

FORMATS = ("table", "markdown", "json", "html")


def test_cells_with_the_same_runs_share_a_line(nights):
    for night, sign in enumerate(".EFF"):
        signs = {"none": ".", "full": sign, "selective": sign}
        nights.add(*(on_nightly(night, own, {"ac": ac}) for ac, own in signs.items()))
    lines = [" ".join(line.split()) for line in nights.show().splitlines()]
    assert lines[:5] == [
        "2 of 3 cells are red since 2025-07-03.",
        "",
        "train torch last 4 runs now",
        "2 cells with ac=full,selective nightly .EFF FAIL since 2025-07-03",
        "ac=none nightly .... pass",
    ]
    markdown = nights.show("--format", "markdown")
    assert "| 2 cells with `ac=full,selective` | `nightly` | `.EFF` |" in markdown
    assert "- **Last green:** 2025-07-01 on `2.9.0.dev20250701`, run `n0`" in markdown


def test_repros_and_since_choose_what_is_read(nights):
    nights.play(".-FF")
    assert [row["repro"] for row in nights.rows("unit")] == ["unit"]
    [row] = nights.rows("--since", "2025-07-04")
    assert (row["statuses"], row["onsets"][0]["before"]) == (["fail"], None)
    assert "none among these runs" in nights.show("--since", "2025-07-04")
    assert len(nights.rows("--since", "36500d")) == 2


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["unit"], "no `bisect run` of unit is stored"),
        (["--since", "1h"], "is within --since 1h"),
        (["--since", "30"], "give an age or a date"),
        (["--since", "2025-13-01"], "give an age or a date"),
        (["trian"], "unknown repro"),
    ],
)
def test_bad_input_gets_one_message(nights, words, message):
    nights.play(".")
    with pytest.raises(UsageError, match=message):
        nights.show(*words)


def test_an_empty_store_gets_one_message(nights):
    done = nights.site.bisect("history", code=2)
    assert done.stdout == "" and done.stderr.startswith("error: no `bisect run` of ")


def test_a_damaged_run_is_reported(nights):
    nights.play(".")
    with closing(sqlite3.connect(nights.site.home / "store.sqlite")) as db, db:
        db.execute("""UPDATE runs SET data = CAST('{"results": [{}]}' AS BLOB)""")
    with pytest.raises(InfraError, match="damaged"):
        nights.show()


def test_no_format_prints_a_secret_or_an_escape(nights):
    secret = "Zq8s3cret0fT0day9"  # it was not known to be one when it was stored
    nights.add(on_nightly(0, "F", {"ac": secret}, failure=signature("E", f"\x1b[2J {secret} no")))
    for format in FORMATS:
        text = nights.site.bisect("history", "--format", format, env={"HF_TOKEN": secret}).stdout
        assert "**** no" in text and secret not in text and "\x1b" not in text, format


def test_every_key_is_documented(nights, pytestconfig):
    manual = (pytestconfig.rootpath / "docs/reference/json.md").read_text().partition("## History")
    for sign, value in zip("F..F.", "aaabb", strict=True):
        nights.play(sign, outcome={"metrics": {"hash": value}})
    nights.add(on_nightly(5, "F"), findings=(regression(cell={}, after="2.9.0.dev20250706"),))
    found = json.loads(nights.show("--json"))
    [row] = found["rows"]
    [onset], [step], [flake] = row["onsets"], row["steps"], row["flakes"]
    parts = [found, found["runs"][0], row, row["last"], onset, onset["changed"], step, flake]
    assert [key for part in parts for key in part if f"`{key}`" not in manual[2]] == []


@pytest.fixture
def site(tmp_path):
    with FrozenSite(tmp_path) as site:
        yield site


@pytest.mark.parametrize("release", stores.RELEASES, ids=lambda path: path.name)
def test_the_store_of_each_release(release, site):
    runs = json.loads((release / "about.json").read_text())["runs"]
    stores.thaw(release, site)
    rows = json.loads(site.here("history", "sac", "--json"))["rows"]
    nightly = {row["cell"]["ac"]: row for row in rows if row["channel"] == "nightly"}
    states = {ac: row["state"] for ac, row in nightly.items()}
    assert states == {"full": "fail", "offload": "known", "none": "pass"}
    [onset] = nightly["full"]["onsets"]
    assert (onset["before"]["run"], onset["first"]["run"]) == (
        runs["green night"],
        runs["red night"],
    )
    for format in ("table", "markdown", "html"):
        assert f"bisect show {runs['red night']}" in site.here("history", "--format", format)
