"""`bisect status`, and whether a run's command still lives."""

import shlex
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from torchbisect.cli import options, output
from torchbisect.model.errors import UsageError
from torchbisect.model.records import Run, cell_text
from torchbisect.model.text import duration
from torchbisect.model.words import short
from torchbisect.reports import repeat
from torchbisect.store import Store
from torchbisect_workers.locking import is_locked, try_locked

RECENT = 5  # earlier runs that are listed


def load_run(store: Store, id: str | None) -> Run:
    """The run as far as it has come, even if its command was killed."""
    run = _with_true_state(store, store.load_run(id))
    if run.exit_code is None:  # it never got to write its record, but its outcomes are stored
        arrived = tuple(store.outcomes_of(run.id))
        run = replace(run, probes=len(arrived))
        if run.command == "run" and not run.results:
            run = replace(run, results=arrived)
    return run


def status(id: str | None, as_json: bool) -> int:
    store = Store(options.settings().home)
    run = load_run(store, id)
    arrived = store.outcomes_of(run.id)
    counts = Counter(result.outcome.status for result in arrived)
    seconds = time.time() - run.started if run.state == "running" else run.seconds
    others = []
    if not id:
        others = [_with_true_state(store, other) for other in store.runs(limit=RECENT + 1)[1:]]
    if as_json:
        details = {"seconds": round(seconds, 2), "probes": len(arrived), "statuses": dict(counts)}
        output.print_json({**_summary(run), **details, "earlier": list(map(_summary, others))})
        return 0
    ending = "" if run.exit_code is None else f", exit code {run.exit_code}"
    rows = [
        ("run", run.id),
        ("command", repeat.line(run.argv)),
        ("state", f"{run.state.replace('_', ' ')}{ending}"),
        ("time", duration(seconds) if seconds else "unknown"),
        ("probes", ", ".join(f"{n} {name}" for name, n in counts.items()) or "none run"),
    ]
    if arrived:
        last = arrived[-1]
        label = short(last.build.label)
        rows.append(("last", f"{last.outcome.status} on {label} {cell_text(last.cell)}"))
    for finding in run.findings:
        ends = " to ".join(short(end) for end in (finding.before, finding.after) if end)
        if finding.compared:  # its sides may be of one build
            ends = f"at {finding.parting.where}" if finding.parting else cell_text(finding.cell)
        rows.append(("finding", f"{finding.kind.replace('_', ' ')} {ends}"))
    if run.state != "running":
        rows.append(("next", f"bisect {'show' if run.state == 'finished' else 'resume'} {run.id}"))
    rows += [("earlier", f"{o.id} {o.state} {shlex.join(o.argv)[:60]}") for o in others]
    output.print_rows(rows)
    return 0


def _summary(run: Run) -> dict[str, object]:
    return {"id": run.id, "argv": run.argv, "state": run.state, "exit_code": run.exit_code}


@contextmanager
def running(home: Path, id: str) -> Iterator[None]:
    """Hold the lock that says that a run lives. A killed command could not say that it ended."""
    path = _lock_path(home, id)
    for _ in range(10):  # `status` holds it for an instant
        with try_locked(path) as free:
            if free:
                try:
                    yield
                finally:
                    path.unlink(missing_ok=True)
                return
        time.sleep(0.02)
    raise UsageError(f"run {id} is still running. `bisect status {id}` follows it.")


def is_running(home: Path, id: str) -> bool:
    return is_locked(_lock_path(home, id))


def _with_true_state(store: Store, run: Run) -> Run:
    if run.state != "running" or is_running(store.path.parent, run.id):
        return run
    return replace(run, state="interrupted")


def _lock_path(home: Path, id: str) -> Path:
    return home / "running" / id
