"""A store's folder as text files with no path in them, and back."""

import json
import re
import socket
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import torchbisect_workers

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/store.sql"))
ROOT = "@ROOT@"


def portable(text, root):
    places = {
        str(root): ROOT,
        str(Path(torchbisect_workers.__file__).parents[1]): "/tool",
        sys.prefix: "/venv",
        sys.base_prefix: "/python",
        f'"{socket.gethostname()}:': '"laptop:',
    }
    return re.sub("|".join(map(re.escape, places)), lambda found: places[found[0]], text)


def freeze(site, release):
    def readable(blob):
        text = bytes.fromhex(blob[1]).decode().replace("'", "''")
        return f"CAST('{text}' AS BLOB)"

    with closing(sqlite3.connect(site.home / "store.sqlite")) as store:
        lines = [re.sub(r"\bX'([0-9A-F]+)'", readable, line) for line in store.iterdump()]
        for pragma in ("application_id", "user_version", "journal_mode"):
            lines.append(f"PRAGMA {pragma} = {store.execute(f'PRAGMA {pragma}').fetchone()[0]};")
    (release / "store.sql").write_text(portable("\n".join([*lines, ""]), site.root))
    logs = {str(p.relative_to(site.home)): p.read_text() for p in site.home.glob("logs/*/*/*.log")}
    write(release / "logs.json", dict(sorted(logs.items())), site.root)


def thaw(release, site):
    site.home.mkdir()
    with closing(sqlite3.connect(site.home / "store.sqlite")) as store:
        store.executescript((release / "store.sql").read_text().replace(ROOT, str(site.root)))
    for name, text in read(release / "logs.json", site.root).items():
        (site.home / name).parent.mkdir(parents=True, exist_ok=True)
        (site.home / name).write_text(text)


def write(path, entries, root):
    """One entry a line."""
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
    path.write_text(portable("{\n" + ",\n".join(lines) + "\n}\n", root))


def read(path, root):
    return json.loads(path.read_text().replace(ROOT, str(root)))
