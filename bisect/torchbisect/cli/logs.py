"""`bisect logs`."""

import time
from contextlib import suppress
from pathlib import Path

from torchbisect.cli import options, output, status
from torchbisect.model.errors import UsageError
from torchbisect.model.records import Result, UsedProbe, cell_text
from torchbisect.model.text import excerpt, plain
from torchbisect.model.words import count, short
from torchbisect.plumbing import durations
from torchbisect.probes import overlay_archive
from torchbisect.reports import sides
from torchbisect.store import Store
from torchbisect_workers import files, temporary

LINES_EACH = 60
_JSON_KEYS = ("id", "repro", "torch", "cell", "status", "reason", "log")


def used_probe(result: Result) -> UsedProbe:
    outcome = result.outcome
    id = Path(outcome.log).name.partition("-")[0]
    label = outcome.build.label
    return UsedProbe(
        id, result.repro, label, result.cell, outcome.status, outcome.reason, outcome.log
    )


def show(id: str | None, every: bool, as_json: bool) -> int:
    home = options.settings().home
    if id and sides.is_probe(id):
        for folder in (home / "logs").glob(f"*/{id}-*"):
            return _show_probe(id, folder, as_json)
    store = Store(home)
    if id and sides.probe(store, id):
        raise UsageError(f"the logs of probe {id} were removed.")
    try:
        run = store.load_run(id)
    except UsageError as error:
        raise UsageError(f"{error} `bisect logs` lists a run's probes.") from None
    used = store.used_probes(run.id)
    known = {line.log for line in used}
    lines = used + [n for n in map(used_probe, store.outcomes_of(run.id)) if n.log not in known]
    if as_json:
        probes = [{key: getattr(line, key) for key in _JSON_KEYS} for line in lines]
        output.print_json({"id": run.id, "probes": probes})
        return 0
    for line in lines:
        if line.log and (every or line.status != "pass"):
            for name, text in _texts(Path(line.log)).items():
                title = f"{line.id} {line.status} {short(line.torch)} {cell_text(line.cell)}"
                print(plain(f"==> {title.strip()}: {name}"), excerpt(text, LINES_EACH), sep="\n")
    rows = [
        (n.id or "-", n.status, short(n.torch), n.repro, cell_text(n.cell), n.reason) for n in lines
    ]
    output.print_rows([("probe", "status", "torch", "repro", "cell", ""), *rows])
    if any(line.log and not Path(line.log).is_dir() for line in lines):
        output.remark("Some of these logs were removed.")
    output.remark("`bisect logs PROBE` prints one probe's logs whole.")
    return 0


def diff(id: str | None, finding: int | None, as_json: bool) -> int:
    store = Store(options.settings().home)
    if id and sides.probe(store, id):
        raise UsageError(f"{id} is one probe, and --diff needs a run's two sides.")
    both = sides.sides(store, store.load_run(id), finding)
    bad, good = both.of("bad"), both.of("good")
    text = sides.log_diff(good, bad)
    if as_json:
        probes = {"good": used_probe(good).id, "bad": used_probe(bad).id}
        output.print_json({"id": both.run.id, **probes, "diff": text})
    else:
        print(plain(text))
    return 0


def prune(age: str, as_json: bool) -> int:
    """Remove the folders of probes that ended longer ago. The store keeps their results."""
    if (seconds := durations.parse(age, strict=True)) is None:
        raise UsageError(
            f"--prune {age!r} is no clear age. Give a unit and no sign, as in 45min, 12h or 30d."
        )
    settings, removed, size, limit = options.settings(), 0, 0, time.time() - seconds
    for run in files.children(settings.home / "logs"):
        if run.is_symlink() or status.is_running(settings.home, run.name):
            continue
        for folder in files.children(run):
            if not folder.is_symlink() and folder.is_dir() and folder.stat().st_mtime < limit:
                removed, size = removed + 1, size + files.size_of(folder)
                files.remove(folder)
        with suppress(OSError):
            run.rmdir()
    size += overlay_archive.prune(settings.home, limit)
    temporary.sweep(settings.cache)
    if as_json:
        output.print_json({"removed": removed, "bytes": size})
    else:
        print(
            f"Removed the logs of {count(removed, 'probe')}, {files.readable(size)}. Results stay."
        )
    return 0


def _show_probe(id: str, folder: Path, as_json: bool) -> int:
    if as_json:
        output.print_json({"id": id, "log": str(folder), "files": _texts(folder)})
    else:
        for name, text in _texts(folder).items():
            print(plain(f"==> {folder / name}\n{text}").rstrip("\n"))
    return 0


def _texts(folder: Path) -> dict[str, str]:
    paths = sides.log_files(folder)
    return {path.name: path.read_text(encoding="utf-8", errors="replace") for path in paths}
