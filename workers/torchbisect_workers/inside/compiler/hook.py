"""Makes the intervention that a probe asks for, in a Python that has just imported torch."""

from __future__ import annotations

import json
import os
import sys
from typing import Any

from .journal import Journal
from .protocol import KIND, Intervention
from .settings import Settings
from .stages import Stages
from .steps import Steps

# Those that `import torch` may leave for later, by the start of their names
LATER = (
    *("torch._dynamo", "torch._functorch.", "torch._inductor.", "torch._subclasses."),
    *("torch.fx.experimental.", "torch.utils._config_module"),
)


class Hook:
    def __init__(self, folder: str, settings: str) -> None:
        asked, torch = Intervention(**json.loads(settings)), sys.modules["torch"]
        rank = os.environ.get("RANK", "0")[:9].replace("/", "")
        site = os.path.dirname(torch.__path__[0])
        journal = Journal(f"{folder}/{rank}.{os.getpid()}.{KIND}.ran", site)
        self.settings = Settings(asked, journal)
        self.parts: list[Any] = [self.settings, Stages(asked, journal, self.settings)]
        if asked.without is not None:
            self.parts.append(Steps(asked, journal))
        for name in filter(self.wants, list(sys.modules)):
            self.adopt(name, sys.modules[name])

    def wants(self, name: str) -> bool:
        return name.startswith(LATER)

    def adopt(self, name: str, module: Any) -> None:
        for part in self.parts:
            part.adopt(name, module)
