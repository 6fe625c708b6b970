"""Starts a recorder: in a script's rank, and in each Python that the environment's hook reaches."""

from __future__ import annotations

import os
import sys

# Lines: this file, the recorder's file, the folder to write in, and site-packages.
VARIABLE = "BISECT_RECORD"
STARTED_BY_SITE = "_torchbisect_recording"
FILE_NAME = "<frozen importlib: torchbisect>"  # Dynamo skips it


def start(settings: str, kind: str) -> None:
    """`kind` is `rank`, or `child` for a Python that the repro itself started."""
    if hasattr(sys, STARTED_BY_SITE):  # a venv runs its .pth files twice
        return
    setattr(sys, STARTED_BY_SITE, True)
    _, recorder, folder, site = settings.split("\n")
    name = f"{folder}/{os.environ.get('RANK', '0')[:9].replace('/', '')}.{os.getpid()}.{kind}.ran"
    try:
        out = os.open(name, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    except OSError:  # the probe is over, or this is another machine
        return
    scope: dict[str, object] = {"__name__": STARTED_BY_SITE}
    with open(recorder, "rb") as file:
        exec(compile(file.read(), FILE_NAME, "exec"), scope)
    scope["begin"](out, site)  # type: ignore[operator]


if __name__ == STARTED_BY_SITE:
    start(os.environ[VARIABLE], "child")
