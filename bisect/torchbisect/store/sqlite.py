"""The SQLite file, which several commands may share, on several hosts.

It has a rollback journal, which needs only file locks. A write-ahead log needs shared memory, so
one host, and the host that exports a disk cannot tell that others use it.
"""

import random
import sqlite3
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import is_dataclass, replace
from pathlib import Path
from typing import Literal, TypeVar, cast

import msgspec

from torchbisect.model.builds import Build
from torchbisect.model.errors import InfraError, UsageError
from torchbisect.model.records import (
    Cell,
    Outcome,
    PastSearch,
    Result,
    Run,
    Signature,
    SuiteTest,
    UsedProbe,
)
from torchbisect.store.briefs import Brief, read_run
from torchbisect.store.migrations import MIGRATIONS
from torchbisect_workers.locking import require_shared_locks
from torchbisect_workers.redact import redact, redact_variables, with_placeholders

T = TypeVar("T")
NoteKind = Literal[
    "run",  # by a TORCHBISECT_RUN_NAME: the ID of the latest run that had it
    "probes used",  # by run ID: UsedProbe's
    "reduced",  # by run ID and finding: the ID of the latest run that confirmed a script for it
    "searched",  # by a digest of the scope, repro and channel: PastSearch's
    "variables",  # by run ID: those of the user's that its probes may depend on
    "key",  # by run ID and probe: the key of its outcome, which another terminal would not find
    "parity",  # by run ID and log folder: the outcome of a run that its baseline made fail
    "machine",  # by cluster and device: the kind of machine in use
    "choice",  # by what it is for: the index that `auto` means, or the variant of `nightly`
    "picked",  # by a digest of the scope and repro: the channels whose variant was picked
    "lock",  # by its digest: the text
    "held",  # by a digest of a repro's needs: the pins that all its builds share
    "build-lock",  # by a digest of the needs and the build: the lock's digest
    "project-needs",  # by the project's digest: its dependencies
    "unmet",  # by a digest of a side's packages: the lines that cannot be had
    "interpreter",  # by its path: what it has installed
]

APPLICATION_ID = 0x54424953  # "TBIS"
# Checking every page of a larger store would slow each command; SQLite still checks what it reads.
CHECKED_BYTES = 64 << 20
BUSY_SECONDS = 120


def _cell_key(cell: Cell) -> str:
    return msgspec.json.encode(redact_variables(cell), order="sorted").decode()


def _encode(record: object) -> bytes:
    return msgspec.json.encode(redacted(record))


class Store:
    def __init__(self, home: Path) -> None:
        self.path = home / "store.sqlite"
        self._lock = threading.RLock()
        try:
            home.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InfraError(
                f"cannot create {home}: {error.strerror}. Set TORCHBISECT_HOME to another folder."
            ) from None
        require_shared_locks(home, "TORCHBISECT_HOME")
        with self._explained():
            version = self._prepare()
            self._db = sqlite3.connect(
                self.path, timeout=BUSY_SECONDS, isolation_level=None, check_same_thread=False
            )
            if version < len(MIGRATIONS):
                self._migrate()

    def close(self) -> None:
        with self._lock:
            self._db.close()

    def save_run(self, run: Run) -> None:
        run = replace(run, argv=tuple(with_placeholders(run.argv)))
        row = (run.id, run.config, run.started, _encode(run))
        self._write("INSERT OR REPLACE INTO runs VALUES (?, ?, ?, ?)", [row])

    def forget_run(self, id: str) -> None:
        self._write("DELETE FROM runs WHERE id = ?", [(id,)])

    def load_run(self, id: str | None) -> Run:
        """The run of that name or ID, or of its unique start or last part. Else the latest."""
        if id is None:
            for run in self.runs(limit=1):
                return run
            raise UsageError("nothing has been run yet. Try `bisect start repro_sac_cp`.")
        prefix = self.recall("run", id) or id
        query = "SELECT id, data FROM runs WHERE instr(id, ?) = 1 OR substr(id, -5) = ? LIMIT 2"
        rows = self._read(query, prefix, f"-{id}")
        if len(rows) != 1:
            recent = self._read("SELECT id FROM runs ORDER BY started DESC LIMIT 3")
            hint = f" The latest: {', '.join(row[0] for row in recent)}." if recent else ""
            raise UsageError(f"{'several runs match' if rows else 'no run has'} ID {id!r}.{hint}")
        return self._decode(rows[0][1], Run)

    def source_of(self, run: Run) -> Run:
        """The run itself, or else the one whose finding it reduces."""
        return self.load_run(run.reduction.run) if run.reduction else run

    def runs(self, config: str | None = None, limit: int | None = None) -> list[Run]:
        rows = self._read(
            "SELECT data FROM runs WHERE ? IS NULL OR config = ? ORDER BY started DESC LIMIT ?",
            config,
            config,
            -1 if limit is None else limit,
        )
        return [self._decode(data, Run) for (data,) in rows]

    def runs_since(self, config: str, started: float) -> Iterator[tuple[Run, list[Brief]]]:
        """Oldest first, and read one by one: a year of them would fill the memory."""
        query = "SELECT id FROM runs WHERE config = ? AND started >= ? ORDER BY started"
        for (id,) in self._read(query, config, started):
            for (data,) in self._read("SELECT data FROM runs WHERE id = ?", id):
                with self._decoding():
                    yield read_run(data)

    def add_outcome(
        self, key: str, attempt: int, run_id: str, repro: str, cell: Cell, outcome: Outcome
    ) -> None:
        cell_json, data = _encode(redact_variables(cell)).decode(), _encode(outcome)
        row = (key, attempt, run_id, repro, cell_json, outcome.status, data)
        self._write("INSERT INTO outcomes VALUES (NULL, ?, ?, ?, ?, ?, ?, ?)", [row])

    def outcomes(self, key: str, attempt: int) -> list[tuple[str, Outcome]]:
        """The stored outcomes of a probe, newest first, each with the ID of its run."""
        rows = self._read(
            "SELECT run, data FROM outcomes WHERE key = ? AND attempt = ? ORDER BY seq DESC",
            key,
            attempt,
        )
        return [(run, self._decode(data, Outcome)) for run, data in rows]

    def outcomes_of(self, run_id: str) -> list[Result]:
        """The outcomes of the probes that a run itself ran, in order of arrival.

        Each is as its cell reported it, so after any comparison with a baseline.
        """
        rows = self._read(
            "SELECT repro, cell, data FROM outcomes WHERE run = ? ORDER BY seq", run_id
        )
        notes = self._read(
            "SELECT value FROM notes WHERE kind = 'parity' AND instr(key, ?) = 1", f"{run_id} "
        )
        compared = {one.log: one for one in (self._decode(data, Outcome) for (data,) in notes)}
        own = ((repro, cell, self._decode(data, Outcome)) for repro, cell, data in rows)
        return [Result(r, self._decode(cell, Cell), compared.get(o.log, o)) for r, cell, o in own]

    def run_of_probe(self, id: str) -> str | None:
        """The ID of the run that ran this probe, whose log folder's name begins with its own."""
        rows = self._read("SELECT run FROM outcomes WHERE instr(data, ?) LIMIT 1", f"/{id}-")
        return rows[0][0] if rows else None

    def save_compared(self, run_id: str, outcome: Outcome) -> None:
        """Note what a comparison with its baseline made of an outcome, which itself stays."""
        data = _encode(outcome).decode()
        self.remember("parity", f"{run_id} {outcome.log}", data)

    def count_outcomes(self, run_id: str) -> int:
        return int(self._read("SELECT count(*) FROM outcomes WHERE run = ?", run_id)[0][0])

    def failures(self, limit: int = 5000) -> Iterator[tuple[str, Signature, str]]:
        """The distinct signatures of the latest failures, each with its repro and its run's ID."""
        seen = set()
        query = (
            "SELECT repro, run, data FROM outcomes WHERE status = 'fail' ORDER BY seq DESC LIMIT ?"
        )
        for repro, run, data in self._read(query, limit):
            for signature in self._decode(data, Outcome).signatures:
                if (repro, run, signature.id) not in seen:
                    seen.add((repro, run, signature.id))
                    yield repro, signature, run

    def add_results(self, run_id: str, scope: str, channel: str, results: Iterable[Result]) -> None:
        rows = [(run_id, scope, r.repro, _cell_key(r.cell), channel, _encode(r)) for r in results]
        self._write("INSERT INTO results VALUES (NULL, ?, ?, ?, ?, ?, ?)", rows)

    def past_results(
        self, scope: str, repro: str, cell: Cell, channel: str, limit: int | None = None
    ) -> list[Result]:
        rows = self._read(
            "SELECT data FROM results WHERE scope = ? AND repro = ? AND cell = ? AND channel = ?"
            " ORDER BY seq DESC LIMIT ?",
            scope,
            repro,
            _cell_key(cell),
            channel,
            -1 if limit is None else limit,
        )
        return [self._decode(data, Result) for (data,) in rows]

    def scopes_of_runs(self) -> dict[tuple[str, str], str]:
        """By run ID and repro: the scope that its results were filed under, if any were."""
        rows = self._read("SELECT DISTINCT run, repro, scope FROM results")
        return {(run, repro): scope for run, repro, scope in rows}

    def save_used_probes(self, run_id: str, used: list[UsedProbe]) -> None:
        self.remember("probes used", run_id, _encode(used).decode())

    def used_probes(self, run_id: str) -> list[UsedProbe]:
        return self._decode(self.recall("probes used", run_id) or "[]", list[UsedProbe])

    def save_past_searches(self, key: str, searches: list[PastSearch]) -> None:
        self.remember("searched", key, _encode(searches).decode())

    def past_searches(self, key: str) -> list[PastSearch]:
        return self._decode(self.recall("searched", key) or "[]", list[PastSearch])

    def remember(self, kind: NoteKind, key: str, text: str) -> None:
        if self.recall(kind, key) != text:  # a write waits for the disk
            self._write("INSERT OR REPLACE INTO notes VALUES (?, ?, ?)", [(kind, key, text)])

    def recall(self, kind: NoteKind, key: str) -> str | None:
        rows = self._read("SELECT value FROM notes WHERE kind = ? AND key = ?", kind, key)
        return str(rows[0][0]) if rows else None

    def _prepare(self) -> int:
        """Check the file, fold in any write-ahead log of an older release, and give its format."""
        deadline = time.monotonic() + BUSY_SECONDS
        while time.monotonic() < deadline:
            try:
                with closing(sqlite3.connect(self.path, timeout=0)) as db:
                    # This mode reads a log without shared memory, once nobody has it open.
                    db.execute("PRAGMA locking_mode = EXCLUSIVE")
                    version = self._version(db)
                    if version and self.path.stat().st_size <= CHECKED_BYTES:
                        verdict = db.execute("PRAGMA quick_check(1)").fetchone()[0]
                        if verdict != "ok":
                            raise sqlite3.DatabaseError(" ".join(verdict.split()))
                    db.execute("PRAGMA journal_mode = DELETE")
                    return version
            except sqlite3.OperationalError as error:
                if "locked" not in str(error):
                    raise
            time.sleep(random.uniform(0, 0.05))  # closed, or two that wait would block each other
        raise InfraError(
            f"{self.path} is held by another program, such as an older torchbisect. Let that end,"
            " and try again."
        )

    def _migrate(self) -> None:
        with self._transaction():
            for migrate in MIGRATIONS[self._version(self._db) :]:
                migrate(self._db)
            self._db.execute(f"PRAGMA application_id = {APPLICATION_ID}")
            self._db.execute(f"PRAGMA user_version = {len(MIGRATIONS)}")

    def _version(self, db: sqlite3.Connection) -> int:
        owner, version, tables = db.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master)"
            " FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if tables and owner != APPLICATION_ID:
            raise sqlite3.DatabaseError("it is another program's database")
        if version > len(MIGRATIONS):
            raise InfraError(
                f"{self.path} was written by a newer torchbisect (format {version}; this one reads"
                f" up to {len(MIGRATIONS)}) and was left untouched. Upgrade torchbisect, or set"
                " TORCHBISECT_HOME to another folder."
            )
        return int(version)

    def _read(self, query: str, *values: object) -> list[sqlite3.Row]:
        with self._lock, self._explained():
            return self._db.execute(query, values).fetchall()

    def _write(self, query: str, rows: Sequence[Sequence[object]]) -> None:
        with self._lock, self._explained(), self._transaction():
            self._db.executemany(query, rows)

    def _decode(self, data: bytes | str, kind: type[T]) -> T:
        with self._decoding():
            return msgspec.json.decode(data, type=kind)

    @contextmanager
    def _decoding(self) -> Iterator[None]:
        try:
            yield
        except (msgspec.MsgspecError, UnicodeError) as error:
            raise self._damaged(error) from None

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        with self._db:
            self._db.execute("BEGIN IMMEDIATE")
            yield

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.OperationalError as error:
            raise InfraError(
                f"cannot use {self.path}: {error}. Check that its disk has room and that you may"
                " write there, or set TORCHBISECT_HOME to another folder."
            ) from None
        except sqlite3.DatabaseError as error:
            raise self._damaged(error) from None

    def _damaged(self, error: Exception) -> InfraError:
        return InfraError(
            f"{self.path} is damaged ({error}) and was left untouched. Restore it from a backup,"
            " try `sqlite3 FILE .recover`, or move it away to start afresh."
        )


# Takes the secrets out of a record on its way into the store.

# These fields find something again or make a patch, so they must stay exact, as a `Build` must.
# A command is a list of words, in which `with_placeholders` has already hidden what it must.
_EXACT = frozenset(
    {
        *("id", "run", "repro", "config", "cwd", "log", "lock", "inputs", "job", "diff", "argv"),
        *("output", "script"),  # a reduced script has been through the scrubber
    }
)


def redacted(value: T) -> T:
    """A record, or any nest of them, with every text redacted. Keys of mappings stay."""
    return cast(T, _redacted(value, {}))


def _field(name: str, value: object, texts: dict[str, str]) -> object:
    if name == "cell" and isinstance(value, dict):  # an axis's name can say that it is a secret
        return redact_variables(value)
    return _redacted(value, texts)


def _redacted(value: object, texts: dict[str, str]) -> object:
    """`texts` has those already done, since most cells of a run repeat them."""
    if not value or isinstance(value, float | int | Build):
        return value
    if isinstance(value, str):
        return texts.get(value) or texts.setdefault(value, redact(value))
    if isinstance(value, SuiteTest):
        return SuiteTest._make(_redacted(item, texts) for item in value)
    if isinstance(value, tuple | list | frozenset):
        return type(value)(_redacted(item, texts) for item in value)
    if isinstance(value, dict):
        return {key: _redacted(item, texts) for key, item in value.items()}
    if is_dataclass(value) and not isinstance(value, type):
        changed = {
            name: new
            for name, old in vars(value).items()
            if old and name not in _EXACT and (new := _field(name, old, texts)) != old
        }
        return replace(value, **changed) if changed else value
    return value
