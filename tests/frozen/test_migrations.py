"""Each release's store on its way to today's format."""

import json
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from types import SimpleNamespace

import pytest

from frozen import stores
from torchbisect.builds import urls
from torchbisect.builds.indexes import Choices
from torchbisect.builds.reader import Memo
from torchbisect.model.errors import InfraError
from torchbisect.store import Store
from torchbisect_workers.types import digest_of

KILLED_AT_A_WRITE = """
import os, pathlib, signal, sqlite3, sys
from torchbisect.store import Store
connect, writes = sqlite3.connect, []

def count(statement):
    if statement.startswith(("UPDATE", "INSERT", "DELETE", "COMMIT")):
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


def sql(home, statement, *values):
    with closing(sqlite3.connect(home / "store.sqlite")) as db, db:
        return db.execute(statement, values).fetchall()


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


def test_a_search_of_another_package_is_marked(home):
    id, data = next(
        row for row in sql(home, "SELECT id, data FROM runs") if "regression" in str(row)
    )
    run = json.loads(data)
    of_torch = next(finding for finding in run["findings"] if finding["kind"] == "regression")
    of_package = {**of_torch, "cause": "package", "before_build": of_torch["after_build"]}
    run["findings"] = [of_torch, of_package]
    with closing(sqlite3.connect(home / "store.sqlite")) as db, db:
        db.execute("UPDATE runs SET data = ? WHERE id = ?", (json.dumps(run).encode(), id))
    assert [f.torch_is_held for f in Store(home).load_run(id).findings] == [False, True]


def test_proven_lines_keep_their_link(home):
    id, data = next(
        row for row in sql(home, "SELECT id, data FROM runs") if "regression" in str(row)
    )
    run = json.loads(data)
    run["findings"][0]["culprit"] = {"locations": [{"file": "a.py"}], "blame_url": "https://b"}
    sql(home, "UPDATE runs SET data = ? WHERE id = ?", json.dumps(run).encode(), id)
    assert Store(home).load_run(id).findings[0].culprit.blame_url == "https://b"


def test_a_patch_is_told_from_edits_by_hand(home):
    runs = ((id, json.loads(data)) for id, data in sql(home, "SELECT id, data FROM runs"))
    id, run = next((id, run) for id, run in runs if run.get("results"))
    result = run["results"][0]
    builds = [result["outcome"]["build"] | {"patch": p} for p in ("patch.p1", "edit.e1", None)]
    run["results"] = [result | {"outcome": result["outcome"] | {"build": b}} for b in builds]
    sql(home, "UPDATE runs SET data = ? WHERE id = ?", json.dumps(run).encode(), id)
    results = Store(home).load_run(id).results
    assert [each.outcome.build.is_patched for each in results] == [True, False, False]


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


def test_a_choice_of_index_moves_from_the_cache_to_the_store(home, tmp_path, monkeypatch):
    cache = tmp_path / "cache"
    monkeypatch.setenv("TORCHBISECT_CACHE", str(cache))
    Memo(cache).put(("auto", urls.PYTORCH, "cpu", None), "pypi")
    Memo(cache).put(("auto", urls.PYTORCH, "cuda", "cu128"), "pytorch")
    Store(home).close()
    shutil.rmtree(cache)
    choices = Choices(Store(home))
    assert choices.get(f"index {urls.PYTORCH} cpu -") == "pypi"
    assert choices.get(f"index {urls.PYTORCH} cuda cu128") == "pytorch"
    assert choices.get(f"index {urls.PYTORCH} cuda -") is None


def test_the_lock_of_every_outcome_is_kept(home):
    before = sql(home, "SELECT key, value FROM notes WHERE kind = 'build-lock'")
    used = {json.loads(data)["lock"] for (data,) in sql(home, "SELECT data FROM outcomes")}
    needed = {key: lock for key, lock in before if lock in used}
    store = Store(home)
    assert needed and {key: store.recall("build-lock", key) for key in needed} == needed


@pytest.mark.parametrize("sound", ["with extras", None])
def test_a_lock_whose_pins_lost_their_extras_is_dropped(home, sound):
    ((row, data),) = sql(home, "SELECT seq, data FROM outcomes LIMIT 1")
    outcome = json.loads(data)
    outcome["build"]["pins"] = pins = ["cuda-toolkit==13.0"]
    sql(home, "UPDATE outcomes SET data = ? WHERE seq = ?", json.dumps(outcome).encode(), row)
    wheels = [[outcome["build"]["wheel"][name] for name in ("filename", "url", "sha256")]]
    basis, held = sql(home, "SELECT key, value FROM notes WHERE kind = 'held'")[0]
    key, add = digest_of(basis, held, wheels, pins), "INSERT INTO notes VALUES ('build-lock', ?, ?)"
    sql(home, add, key, "without extras")
    if sound:
        sql(home, add, digest_of(basis, held, wheels, pins, "extras"), sound)
    assert Store(home).recall("build-lock", key) == sound


def test_a_secret_in_an_old_command_leaves_the_store(home):
    secret = "m1grat3d-Zq8-s3cret"
    ((id, data),) = sql(home, "SELECT id, data FROM runs LIMIT 1")
    run = json.loads(data)
    run["argv"] += ["--", "--db-password", secret]
    run["notes"] = [f"{secret} was refused"]
    sql(home, "UPDATE runs SET data = ? WHERE id = ?", json.dumps(run).encode(), id)
    with closing(Store(home)) as store:
        migrated = store.load_run(id)
    assert migrated.argv[-2:] == ("--db-password", "${DB_PASSWORD?}")
    assert migrated.notes == ("**** was refused",)
    assert not any(secret.encode() in path.read_bytes() for path in home.glob("store.sqlite*"))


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
