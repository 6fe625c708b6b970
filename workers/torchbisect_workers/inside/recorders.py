"""Starts a recorder: in a script's rank, and in each Python that the environment's hook reaches."""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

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
    scope: dict[str, Any] = {"__name__": STARTED_BY_SITE, "__file__": recorder}
    with open(recorder, "rb") as file:
        exec(compile(file.read(), FILE_NAME, "exec"), scope)
    if scope.get("AFTER_TORCH") and "torch" not in sys.modules:
        sys.meta_path.insert(0, _AfterTorch(lambda: scope["begin"](out, site)))
    else:
        scope["begin"](out, site)


class _AfterTorch:
    """A finder that calls a function once torch is imported, in a Python that imports it."""

    def __init__(self, then: Any) -> None:
        self.then = then

    def find_spec(self, name: str, *_: Any) -> Any:
        if name != "torch":
            return None
        import importlib.util

        sys.meta_path.remove(self)
        try:  # it stays in place, since a library may look for torch without importing it
            spec: Any = importlib.util.find_spec(name)
        finally:
            sys.meta_path.insert(0, self)
        if spec is None:
            return None
        load = spec.loader.exec_module

        def load_and_call(module: Any) -> None:
            sys.meta_path.remove(self)
            load(module)
            self.then()

        spec.loader.exec_module = load_and_call
        return spec


if __name__ == STARTED_BY_SITE:
    start(os.environ[VARIABLE], "child")
