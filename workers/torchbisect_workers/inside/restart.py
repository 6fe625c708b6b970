"""Has a warm probe start again in a process that has imported what it is about to import.

Importing Dynamo takes seconds, but it also registers and patches things. A probe that had it too
early could pass where a fresh process fails. So each first runs without, up to its own import.
"""

from __future__ import annotations

import os
import sys
import time
import warnings
from typing import Any

from torchbisect_workers.inside import rank, watching
from torchbisect_workers.inside.preload import STAGES

# After so long, running the first part again would cost more than the import.
MOST_CPU_SECONDS, MOST_SECONDS = 1.0, 10.0


class Tripwire:
    """An import hook that stops the rank at its first import of a stage that is not preloaded."""

    def __init__(self, stages: list[str], scratch: str) -> None:
        self._stage_of = {name: s for s in STAGES if s not in stages for name in STAGES[s]}
        self._scratch, self._pid, self._began = scratch, os.getpid(), time.monotonic()
        self._strict = _strict_filters()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        if name not in self._stage_of:
            return
        if not self._can_start_again():
            self._stage_of = {}
            return
        with open(os.path.join(self._scratch, f"wanted.{self._pid}"), "w") as file:
            file.write(_wanted(self._stage_of[name], name))
        rank.tell(self._scratch, "wants", 0)
        while True:  # until the supervisor ends the probe
            time.sleep(1)

    def _can_start_again(self) -> bool:
        is_early = time.monotonic() - self._began < MOST_SECONDS
        is_cheap = is_early and time.process_time() < MOST_CPU_SECONDS
        # An import that was made ahead cannot warn into a filter that the repro has set.
        is_same = os.getpid() == self._pid and _strict_filters() == self._strict
        return is_cheap and is_same and not watching.has_left_traces()


def _strict_filters() -> list[Any]:
    """Those that raise, or may let a test record more. Libraries only show their own warnings."""
    return [
        (action, message, category, *place)
        for action, message, category, *place in warnings.filters
        if action == "error" or (action != "ignore" and category.__module__ == "builtins")
    ]


def _wanted(stage: str, name: str) -> str:
    """A line for each stage to add, with the module of torch to import first."""
    frame: Any = sys._getframe()
    following = ""
    while frame is not None:
        module, function = frame.f_globals.get("__name__", ""), frame.f_code.co_name
        # Modules that import each other in a circle load only in one order, so keep it.
        if function == "<module>" and module.startswith("torch."):
            name = module
        # `torch.compile` imports both, with none of the repro's code between.
        if (module, function, stage) == ("torch", "compile", "dynamo"):
            following = f"compile {STAGES['compile'][0]}"
        frame = frame.f_back
    return f"{stage} {name}\n{following}"


def install(stages: list[str], scratch: str) -> None:
    watching.hide_from_dynamo(*vars(Tripwire).values(), _strict_filters, _wanted)
    sys.meta_path.insert(0, Tripwire(stages, scratch))
