"""The store's formats, as the step from each to the next. A released step never changes.

A step works on plain JSON and imports no record, since those have moved on. All the steps that a
store needs are one transaction, so an interrupted one leaves the store as it was.
"""

import json
import sqlite3
from collections.abc import Callable
from typing import Any

from torchbisect_workers.types import digest_of

Json = dict[str, Any]


def _to_format_1(db: sqlite3.Connection) -> None:
    for statement in (
        "CREATE TABLE runs (id TEXT PRIMARY KEY, config TEXT, started REAL, data BLOB)",
        "CREATE INDEX runs_by_time ON runs (started)",
        "CREATE TABLE outcomes (seq INTEGER PRIMARY KEY, key TEXT, attempt INTEGER, run TEXT,"
        " repro TEXT, cell TEXT, status TEXT, data BLOB)",
        "CREATE INDEX outcomes_by_key ON outcomes (key, attempt)",
        "CREATE INDEX outcomes_by_run ON outcomes (run)",
        "CREATE TABLE results (seq INTEGER PRIMARY KEY, run TEXT, scope TEXT, repro TEXT,"
        " cell TEXT, channel TEXT, data BLOB)",
        "CREATE INDEX results_by_cell ON results (scope, repro, cell, channel)",
        "CREATE TABLE notes (kind TEXT, key TEXT, value TEXT, PRIMARY KEY (kind, key))",
    ):
        db.execute(statement)


def _to_format_2(db: sqlite3.Connection) -> None:
    _rewrite(db, "runs", _update_run)
    _rewrite(db, "outcomes", _mark_overlay)
    _note_picked_channels(db)


MIGRATIONS = (_to_format_1, _to_format_2)


def _rewrite(db: sqlite3.Connection, table: str, change: Callable[[Json], bool]) -> None:
    """Store each row's JSON again if `change`, which edits it in place, says that it did."""
    for (row,) in db.execute(f"SELECT rowid FROM {table}").fetchall():
        (data,) = db.execute(f"SELECT data FROM {table} WHERE rowid = ?", (row,)).fetchone()
        try:
            record = json.loads(data)
            is_changed = change(record)
        except (ValueError, LookupError, TypeError, AttributeError):
            continue  # a damaged row is reported when it is read, and must not lock the others in
        if is_changed:
            data = json.dumps(record, separators=(",", ":")).encode()
            db.execute(f"UPDATE {table} SET data = ? WHERE rowid = ?", (data, row))


def _update_run(run: Json) -> bool:
    marked = [_mark_overlay(result["outcome"]) for result in run.get("results", [])]
    findings = run.get("findings", [])
    for finding in findings:
        code, text = finding.pop("stop_code", "unrecorded"), finding.pop("stopped_because", "")
        finding["stop"] = {"code": code, "text": text}
    return bool(findings) or any(marked)


def _mark_overlay(outcome: Json) -> bool:
    """An overlay used to be known only by a label that is not its wheel's."""
    build = outcome["build"]
    if build.get("overlay") or build.get("pins") or build.get("extra_wheels"):
        return False
    if not (build.get("wheel") or {}).get("url") or build["version"].startswith(build["label"]):
        return False
    build["overlay"] = {"files": []}
    return True


def _note_picked_channels(db: sqlite3.Connection) -> None:
    """Where nothing says which variants were picked for the user, take the last of each kind."""
    latest: dict[str, dict[tuple[str, ...], str]] = {}
    query = "SELECT scope, repro, channel FROM results GROUP BY 1, 2, 3 ORDER BY max(seq)"
    for scope, repro, channel in db.execute(query).fetchall():
        kind, _variant, *rest = channel.split()
        latest.setdefault(digest_of(scope, repro), {})[(kind, *rest)] = channel
    rows = [(key, json.dumps(list(channels.values()))) for key, channels in latest.items()]
    db.executemany("INSERT OR IGNORE INTO notes VALUES ('picked', ?, ?)", rows)
