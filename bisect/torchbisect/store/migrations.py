"""The store's formats, as the step from each to the next. A released step never changes.

A step works on plain JSON and imports no record, since those have moved on. All the steps that a
store needs are one transaction, so an interrupted one leaves the store as it was.
"""

import json
import os
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import product
from typing import Any

from torchbisect_workers.machine import cache_folder
from torchbisect_workers.redact import redact, secrets_of, with_placeholders
from torchbisect_workers.types import digest_of

Json = dict[str, Any]
_DAMAGED = (ValueError, LookupError, TypeError, AttributeError)  # what a damaged row raises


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
    db.execute("PRAGMA secure_delete = ON")  # or unmasked rows would stay in the file's free pages
    _rewrite(db, "runs", _update_run)
    _rewrite(db, "outcomes", _mark_edits)
    _note_picked_channels(db)
    _mask_commands(db)
    _rekey_build_locks(db)
    _adopt_index_choices(db)


MIGRATIONS = (_to_format_1, _to_format_2)


def _rewrite(db: sqlite3.Connection, table: str, change: Callable[[Json], bool]) -> None:
    """Store each row's JSON again if `change`, which edits it in place, says that it did."""
    for (row,) in db.execute(f"SELECT rowid FROM {table}").fetchall():
        (data,) = db.execute(f"SELECT data FROM {table} WHERE rowid = ?", (row,)).fetchone()
        try:
            record = json.loads(data)
            is_changed = change(record)
        except _DAMAGED:
            continue  # a damaged row is reported when it is read, and must not lock the others in
        if is_changed:
            data = json.dumps(record, separators=(",", ":")).encode()
            db.execute(f"UPDATE {table} SET data = ? WHERE rowid = ?", (data, row))


def _update_run(run: Json) -> bool:
    marked = [_mark_edits(result["outcome"]) for result in run.get("results", [])]
    findings = run.get("findings", [])
    for finding in findings:
        code, text = finding.pop("stop_code", "unrecorded"), finding.pop("stopped_because", "")
        finding["stop"] = {"code": code, "text": text}
        finding["torch_is_held"] = _has_one_torch(finding)
        culprit = finding.get("culprit") or {}
        if culprit.get("locations"):
            culprit["locations"][0]["blame_url"] = culprit.pop("blame_url", None)
    return bool(findings) or any(marked)


def _has_one_torch(finding: Json) -> bool:
    """A search of another package used to be known only by two labels for one version of torch."""
    old, new = finding.get("before_build"), finding.get("after_build")
    if not (old and new) or finding.get("cause") != "package":
        return False
    return bool(old["version"] == new["version"] and finding["before"] != finding["after"])


def _mark_edits(outcome: Json) -> bool:
    return any([_mark_patch(outcome["build"]), _mark_overlay(outcome["build"])])


def _mark_patch(build: Json) -> bool:
    """`--patch` used to be known only by how the build's label ended."""
    if (build.get("patch") or "").startswith("patch."):
        build["is_patched"] = True
    return "is_patched" in build


def _mark_overlay(build: Json) -> bool:
    """An overlay used to be known only by a label that is not its wheel's."""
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


def _mask_commands(db: sqlite3.Connection) -> None:
    """Commands used to be stored as they were typed, and a failure may have quoted one."""
    secrets: set[str] = set()

    def mask_command(run: Json) -> bool:
        typed = run["argv"]
        secrets.update(secrets_of({}, [typed]))
        run["argv"] = with_placeholders(typed)
        return bool(run["argv"] != typed)

    def mask_texts(record: Json) -> bool:
        masked = _without(secrets, record)
        is_changed = bool(masked != record)
        record.update(masked)
        return is_changed

    _rewrite(db, "runs", mask_command)
    if secrets:
        for table in ("runs", "outcomes", "results"):
            _rewrite(db, table, mask_texts)


def _without(secrets: set[str], value: Any) -> Any:
    """The JSON with these secrets masked, apart from the fields that find something again."""
    if isinstance(value, dict):
        exact = ("id", "repro", "config", "cwd", "log", "build", "argv")
        return {k: v if k in exact else _without(secrets, v) for k, v in value.items()}
    if isinstance(value, list):
        return [_without(secrets, item) for item in value]
    if isinstance(value, str) and any(secret in value for secret in secrets):
        return redact(value, secrets)
    return value


def _rekey_build_locks(db: sqlite3.Connection) -> None:
    """Keep the locks that outcomes rest on, apart from those whose pins lost torch's extras.

    A pinned build's sound lock had "extras" in its key, and the unsound one had today's key. Keys
    are digests, so a lock of a build that never ran cannot be told apart, and is resolved again.
    """
    locks, kept = _notes(db, "build-lock"), {}
    for (basis, held), build in product(_notes(db, "held").items(), set(_locked_builds(db))):
        _wheels, pins = build
        key = digest_of(basis, held, *build)
        old_key = digest_of(basis, held, *build, "extras") if pins else key
        if old_key in locks:
            kept[key] = locks[old_key]
    db.execute("DELETE FROM notes WHERE kind = 'build-lock'")
    db.executemany("INSERT INTO notes VALUES ('build-lock', ?, ?)", kept.items())


def _locked_builds(db: sqlite3.Connection) -> Iterator[tuple[object, object]]:
    """The wheels and the pins of each outcome's build, as the key of its lock has them."""
    for (data,) in db.execute("SELECT data FROM outcomes"):
        with suppress(*_DAMAGED):
            build = json.loads(data)["build"]
            wheels = filter(None, [build.get("wheel"), *build.get("extra_wheels", [])])
            identities = tuple((w["filename"], w.get("url"), w.get("sha256")) for w in wheels)
            yield identities, tuple(build.get("pins", []))


def _notes(db: sqlite3.Connection, kind: str) -> dict[str, str]:
    return dict(db.execute("SELECT key, value FROM notes WHERE kind = ?", (kind,)))


def _adopt_index_choices(db: sqlite3.Connection) -> None:
    """What `--index auto` meant used to be in the cache, in a file named by a digest of its key."""
    folder, index = cache_folder(os.environ) / "history", "https://download.pytorch.org/whl"
    if not any(folder.glob("auto-*.json")):
        return
    variants = [None, "cpu", "xpu", "rocm6.2.4", *(f"cu{n}" for n in range(100, 140))]
    variants += [f"rocm{major}.{minor}" for major in (5, 6, 7) for minor in range(10)]
    for device, variant in product(("cpu", "cuda", "rocm", "xpu"), variants):
        name = f"auto-{digest_of('auto', index, device, variant)[:32]}.json"
        with suppress(OSError, ValueError):
            if (choice := json.loads((folder / name).read_bytes())) in ("pypi", "pytorch"):
                key = f"index {index} {device} {variant or '-'}"
                db.execute("INSERT OR IGNORE INTO notes VALUES ('choice', ?, ?)", (key, choice))
