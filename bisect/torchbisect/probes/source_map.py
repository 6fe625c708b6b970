"""Tells a copy's failure in terms of the notebook, issue or script that it was made from."""

import re
from bisect import bisect_left
from dataclasses import replace

from torchbisect.model.plans import Repro
from torchbisect.model.records import Signature


def in_original(signature: Signature, repro: Repro) -> Signature:
    origin, script = repro.origin, repro.script
    if origin is None or script is None:
        return signature

    def frame(found: re.Match[str]) -> str:
        line = int(found[1])
        if cell := bisect_left(origin.cells, line):
            return f'File "{origin.path}", cell {cell}, line {line - origin.cells[cell - 1]}'
        return f'File "{origin.path}", line {line}'

    copy = re.escape(f"/{script.parent.name}/{script.name}")
    lines = (each.line for each in signature.frames if each.file == script.name)
    return replace(
        signature,
        traceback=re.sub(rf'File "[^"]*{copy}", line (\d+)', frame, signature.traceback),
        notebook_cell=bisect_left(origin.cells, next(lines, 0)) or None,
    )
