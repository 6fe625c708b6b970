import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from standins.runs import matrix, regression
from torchbisect.model.builds import Build
from torchbisect.model.errors import InfraError, UsageError
from torchbisect.model.records import Outcome, Run, Signature
from torchbisect.store import Store

BUILD = Build("release", "2.8.0", "2.8.0+cpu", "3.11")
FAILURE = Signature("id", "exception", "ValueError", "'); DROP TABLE runs; --")
OUTCOME = Outcome("fail", BUILD, (FAILURE,), {"loss": "nan", "step": 3.0})


def filled(home):
    with closing(Store(home)) as store:
        store.save_run(Run("20260101-ab", "run", ("run",), "/", 1.0))
        for attempt in range(200):
            store.add_outcome("key", attempt, "20260101-ab", "repro", {"cp": "2"}, OUTCOME)
    return store.path


def test_what_is_stored_comes_back_whole(tmp_path):
    filled(tmp_path)
    store = Store(tmp_path)
    assert store.outcomes("key", 7) == [("20260101-ab", OUTCOME)]
    assert list(store.failures()) == [("repro", FAILURE, "20260101-ab")]
    assert store.load_run("2026") == store.load_run(None)
    with pytest.raises(UsageError, match="The latest: 20260101-ab"):
        store.load_run("%")


def test_a_run_comes_back_as_it_was_saved(tmp_path):
    saved = matrix(findings=(regression(),))
    Store(tmp_path).save_run(saved)
    assert Store(tmp_path).load_run(saved.id) == saved


def run_sql(statement):
    def change(path):
        with closing(sqlite3.connect(path)) as connection:
            connection.execute(statement)

    return change


def scribble(path):
    data = path.read_bytes()
    path.write_bytes(data[:-8192] + b"\xff" * 8192)


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda path: path.write_text("not a database, " * 100), "damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:20000]), "damaged"),
        (scribble, "damaged"),
        (run_sql("PRAGMA application_id = 7"), "another program's"),
        (run_sql("PRAGMA user_version = 99"), "newer torchbisect"),
    ],
)
def test_a_damaged_or_newer_store_is_refused_untouched(laptop, harm, message):
    path = filled(laptop.home)
    harm(path)
    before = path.read_bytes()
    with pytest.raises(InfraError, match=message):
        Store(laptop.home)
    assert message in laptop.bisect("run", "--torch", "2.8", "--", "true", code=3).stderr
    assert path.read_bytes() == before


def test_several_processes_create_and_fill_one_store(tmp_path):
    code = (
        "import pathlib, sys; from torchbisect.store import Store\n"
        "store = Store(pathlib.Path(sys.argv[1]))\n"
        "for n in range(50): store.remember('lock', f'{sys.argv[2]}.{n}', 'text')"
    )
    writers = [subprocess.Popen([sys.executable, "-c", code, tmp_path, str(n)]) for n in range(4)]
    assert [writer.wait() for writer in writers] == [0] * 4
    store = Store(tmp_path)
    assert {store.recall("lock", f"{w}.{n}") for w in range(4) for n in range(50)} == {"text"}
