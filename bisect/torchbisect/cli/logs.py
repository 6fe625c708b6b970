"""`bisect logs`."""

import re
from pathlib import Path

from torchbisect.cli import options, output
from torchbisect.model.errors import UsageError
from torchbisect.model.records import Result, UsedProbe, cell_text
from torchbisect.model.words import short
from torchbisect.reports.text import excerpt, plain
from torchbisect.store import Store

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
    if id and re.fullmatch(r"[0-9a-f]{8}", id):
        for folder in (home / "logs").glob(f"*/{id}-*"):
            return _show_probe(id, folder, as_json)
    store = Store(home)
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
    output.remark("`bisect logs PROBE` prints one probe's logs whole.")
    return 0


def _show_probe(id: str, folder: Path, as_json: bool) -> int:
    if as_json:
        output.print_json({"id": id, "log": str(folder), "files": _texts(folder)})
    else:
        for name, text in _texts(folder).items():
            print(plain(f"==> {folder / name}\n{text}").rstrip("\n"))
    return 0


def _texts(folder: Path) -> dict[str, str]:
    paths = sorted(folder.glob("*.log"), key=lambda path: (len(path.name), path.name))
    return {path.name: path.read_text(encoding="utf-8", errors="replace") for path in paths}
