"""The two promises: what a release stored still opens whole, and what it offered still works."""

import json
import sqlite3
from contextlib import closing
from xml.etree import ElementTree

import pytest

from frozen import interface, stores
from frozen.world import NIGHT, FrozenSite
from standins.wheels import PYTHON


@pytest.fixture(params=stores.RELEASES, ids=lambda path: path.name)
def old(request, tmp_path):
    with FrozenSite(tmp_path) as site:
        site.release_folder = request.param
        stores.thaw(request.param, site)
        about = json.loads((request.param / "about.json").read_text())
        site.runs, site.python = about["runs"], about["python"]
        site.shown = stores.read(request.param / "shown.json", tmp_path)
        yield site


@pytest.fixture
def same_python(old):
    if old.python != PYTHON:
        pytest.skip(f"the store's outcomes are those of Python {old.python}")


def as_much_as(now, then):
    """`now` without the keys that have been added since."""
    if isinstance(now, dict) and isinstance(then, dict):
        return {key: as_much_as(now[key], then[key]) for key in then if key in now}
    if isinstance(now, list) and isinstance(then, list) and len(now) == len(then):
        return list(map(as_much_as, now, then))
    return now


def outcomes(site):
    with closing(sqlite3.connect(site.home / "store.sqlite")) as store:
        return store.execute("SELECT run, key, attempt FROM outcomes ORDER BY seq").fetchall()


def test_the_releases_are_frozen():
    assert {"7095d4e", "23436b3"} <= {release.name for release in stores.RELEASES}


def test_every_run_gives_the_same_json(old):
    for words, then in old.shown.items():
        assert as_much_as(json.loads(old.here(*words.split(), "--json")), then) == then, words


def test_every_run_shows_in_every_format(old):
    for id in old.runs.values():
        then = old.shown[f"show {id}"]
        facts = {f[end] for f in then["findings"] for end in ("before", "after") if f[end]}
        facts |= {result["torch"] for result in then["results"]}
        for format in ("table", "markdown", "html"):
            text = old.here("show", id, "--format", format)
            assert [fact for fact in (id, *facts) if fact not in text] == [], (id, format)
        cases = ElementTree.fromstring(old.here("show", id, "--format", "junit")).iter("testcase")
        assert len(list(cases)) >= len(then["results"] or then["findings"])


@pytest.mark.usefixtures("same_python")
def test_finished_work_runs_again_as_its_inputs_are_unknown_and_gives_the_same_answers(old):
    for name in ("commit", "command"):
        argv = old.shown[f"status {old.runs[name]}"]["argv"]
        then, now = old.shown[f"show {old.runs[name]}"], old.json(*argv, code=0)
        keys = ("kind", "before", "after", "culprit", "metric", "signature")
        answers = [[{key: f[key] for key in keys} for f in run["findings"]] for run in (now, then)]
        assert now["probes"] and as_much_as(*answers) == answers[1], name


@pytest.mark.usefixtures("same_python")
def test_unfinished_runs_resume_where_they_stopped(old):
    before = outcomes(old)
    for name in ("interrupted", "budget"):
        resumed = old.json("resume", old.runs[name], "--budget", "1h", code=0)
        assert (resumed["id"], resumed["state"]) == (old.runs[name], "finished")
        assert [(f["before"], f["after"]) for f in resumed["findings"]] == [("2.9.0", "2.9.1")]
    after = outcomes(old)
    assert after[: len(before)] == before
    assert not set(after[len(before) :]) & set(before), "a run repeated its own probe"
    run = old.json("resume", old.runs["killed"], code=1)
    assert [result["status"] for result in run["results"]] == ["fail", "pass"]
    assert len(outcomes(old)) == len(after) + 1


@pytest.mark.usefixtures("same_python")
def test_the_next_night_is_compared_with_the_stored_ones(old):
    old.night(4, broken=True, loss=4.0)
    run = old.json(*NIGHT, code=0)
    assert [(r["change"], r["previous"], r["moved"]) for r in run["results"]] == [
        (change, "2.10.0.dev20251003", {"loss": [3.0, 4.0]}) for change in (None, "still", "still")
    ]
    assert run["findings"] == []
    assert any(f"bisected in run {old.runs['red night']}" in note for note in run["notes"])


def test_every_flag_config_key_and_json_key_is_still_there(old):
    then = set((old.release_folder / "interface.txt").read_text().splitlines())
    assert then - {*interface.flags(), *interface.config_keys(), *interface.json_keys(old)} == set()
