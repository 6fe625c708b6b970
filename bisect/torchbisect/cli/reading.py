"""`bisect triage` and `bisect init`: the two ways in."""

import os
import sys
from contextlib import nullcontext
from pathlib import Path

from torchbisect import config
from torchbisect.cli import checking, output
from torchbisect.errors import UsageError
from torchbisect.reports.text import plain
from torchbisect.store import Store


def triage(log: str, config_path: str | None, as_json: bool) -> int:
    from torchbisect import triage as reader
    from torchbisect.reports.triage import to_json, to_text

    patterns = config.failure_patterns(config.load(config_path))
    stored = Store(checking.settings().home).failures()
    try:
        with nullcontext(sys.stdin.buffer) if log == "-" else open(log, "rb") as stream:
            found = reader.triage(stream, patterns, stored, log)
    except OSError as error:
        raise UsageError(f"cannot read {log}: {error.strerror}. Give a log's path, or -.") from None
    if as_json:
        output.print_json(to_json(found))
    else:
        print(plain(to_text(found)).rstrip("\n"))
    return 0 if found.signatures else 1


def init(github: bool, as_json: bool) -> int:
    from torchbisect import scaffold

    written = [os.path.relpath(path) for path in scaffold.write(Path.cwd(), github)]
    if as_json:
        output.print_json({"written": written})
    else:
        print(*(f"wrote {name}" for name in written), sep="\n")
        print("Next: `bisect list` shows the cells, and `bisect run` runs them.")
    return 0
