"""Kills a search at seeded moments, and checks what `bisect resume` then answers."""

import collections
import json
import random
import sqlite3
import subprocess
import time
from contextlib import closing

from standins.watching import eventually, marked_processes

REPRO = """
    import os, torch
    from torch import behaviour
    assert not (behaviour.BROKEN and os.environ["BISECT_TP"] == "2"), "sharding is wrong"
"""
KEYS = ("kind", "before", "after", "cell", "fails_when", "untested")


def kill_and_resume(site, rounds, seed=0):
    """Each round starts with an empty store. Returns how many were killed before they ended."""
    for minor in range(1, 9):
        site.release(f"2.{minor}.0", {"torch/behaviour.py": f"BROKEN = {minor >= 4}"})
    site.write("repro.py", REPRO)
    words = ("start", "repro.py", "--set", "tp=1,2", "--good", "2.1", "--json")
    whole = json.loads(site.bisect(*words, code=0).stdout)
    assert whole["findings"][0]["after"] == "2.4.0"
    chance, killed = random.Random(seed), 0
    for round in range(2 * rounds + 3):  # a search may end before its kill, and is then no round
        if killed == rounds:
            break
        home = site.home.with_name(f"home{round}-")
        env = {"TORCHBISECT_HOME": home}
        # A moment after some outcome, or after the start: so it lands anywhere on any machine.
        after, delay = chance.randrange(whole["probes"] - 3), chance.random() * 0.1
        process = site.spawn(*words, env=env, stderr=subprocess.DEVNULL)
        eventually(lambda: process.poll() is not None or _has(home, after))  # noqa: B023
        time.sleep(delay if after else delay * 20)
        process.kill()
        killed += process.wait() < 0
        eventually(lambda: not marked_processes(str(home)), seconds=10)  # noqa: B023
        before = _outcomes(home)
        resumed = site.json("resume", env=env, code=0)
        assert _answer(resumed) == _answer(whole)
        kept = _outcomes(home)
        assert kept[: len(before)] == before, "an outcome was lost"
        assert max(collections.Counter(kept).values()) == 1, "a finished probe ran again"
    return killed


def _answer(document):
    return [{key: finding[key] for key in KEYS} for finding in document["findings"]]


def _query(home, query):
    try:
        with closing(sqlite3.connect(f"file:{home}/store.sqlite?mode=ro", uri=True)) as store:
            return store.execute(query).fetchall()
    except sqlite3.OperationalError:
        return []


def _outcomes(home):
    return _query(home, "SELECT key, attempt FROM outcomes ORDER BY seq")


def _has(home, outcomes):
    return _query(home, "SELECT id FROM runs") and len(_outcomes(home)) >= outcomes
