"""Each release's store on its way to today's format."""

import json
import sqlite3
import subprocess
import sys
from contextlib import closing
from types import SimpleNamespace

import pytest

from frozen import stores
from torchbisect.model.errors import InfraError
from torchbisect.store import Store
from torchbisect_workers.types import digest_of

KILLED_AT_A_WRITE = """
import os, pathlib, signal, sqlite3, sys
from torchbisect.store import Store
connect, writes = sqlite3.connect, []

def count(statement):
    if statement.startswith(("UPDATE", "INSERT", "COMMIT")):
        writes.append(statement)
    if len(writes) == int(sys.argv[2]):
        os.kill(os.getpid(), signal.SIGKILL)

def traced(*args, **options):
    db = connect(*args, **options)
    db.execute("PRAGMA cache_size = 1")  # so that the writes so far have reached the disk
    db.set_trace_callback(count)
    return db

sqlite3.connect = traced
Store(pathlib.Path(sys.argv[1]))
"""


@pytest.fixture(params=stores.RELEASES, ids=lambda path: path.name)
def home(request, tmp_path):
    stores.thaw(request.param, SimpleNamespace(home=tmp_path / "home", root=tmp_path))
    return tmp_path / "home"


def sql(home, statement):
    with closing(sqlite3.connect(home / "store.sqlite")) as db, db:
        return db.execute(statement).fetchall()


def everything(home):
    tables = ("runs", "outcomes", "results", "notes", "pragma_user_version")
    return [sql(home, f"SELECT * FROM {table}") for table in tables]


def test_each_finding_keeps_why_it_stopped(home):
    runs = [json.loads(data) for (data,) in sql(home, "SELECT data FROM runs")]
    then = {
        run["id"]: [
            (f.get("stop_code", "unrecorded"), f["stopped_because"]) for f in run["findings"]
        ]
        for run in runs
    }
    now = {run.id: [(f.stop.code, f.stop.text) for f in run.findings] for run in Store(home).runs()}
    assert now == then and any(then.values())


def test_overlays_are_marked_and_releases_are_not(home):
    store = Store(home)
    builds = [each.outcome.build for run in store.runs() for each in store.outcomes_of(run.id)]
    marks = {build.kind: set() for build in builds}
    for build in builds:
        if build.kind == "commit" or build.version.startswith(build.label):
            marks[build.kind].add(bool(build.overlay))
    assert (marks["commit"], marks["release"]) == ({True}, {False})


def test_a_new_variant_of_the_nightlies_has_a_past_to_follow(home):
    query = "SELECT scope, repro, channel FROM results WHERE channel LIKE 'nightly%'"
    scope, repro, channel = sql(home, query)[-1]
    sql(home, "DELETE FROM notes WHERE kind = 'picked'")
    assert channel in json.loads(Store(home).recall("picked", digest_of(scope, repro)))


def test_a_migration_that_is_killed_at_any_write_loses_nothing(home):
    before, kills = everything(home), 0
    while subprocess.call([sys.executable, "-c", KILLED_AT_A_WRITE, home, str(2**kills)]) == -9:
        assert everything(home) == before
        kills += 1
    assert kills > 1 and sql(home, "PRAGMA user_version") == [(2,)]
    assert len(Store(home).runs()) == len(before[0])


def test_a_damaged_run_keeps_no_other_from_opening(home):
    damaged, *others = [id for (id,) in sql(home, "SELECT id FROM runs")]
    sql(home, f"UPDATE runs SET data = 'cut o' WHERE id = '{damaged}'")
    store = Store(home)
    assert [store.load_run(id).id for id in others] == others
    with pytest.raises(InfraError, match="damaged"):
        store.load_run(damaged)
