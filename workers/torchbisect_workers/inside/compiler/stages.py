"""Ends the compiler at a stage, and notes how much of the job it has compiled."""

from __future__ import annotations

import os
import re
from typing import Any

from .journal import Journal, wrap
from .protocol import BACKENDS, CUSTOM, Intervention
from .settings import Settings

_STAGES = list(BACKENDS)
_CHECK = re.compile(r"^\s*(assert|raise |\w*TORCH_CHECK|tl\.device_assert)", re.MULTILINE)


class Stages:
    def __init__(self, asked: Intervention, journal: Journal, settings: Settings) -> None:
        self.last, self.journal, self.settings = asked.stage, journal, settings
        self.frames: list[str] = []  # that Dynamo is working on
        self.programs = 0

    def adopt(self, name: str, module: Any) -> None:
        if name == "torch._dynamo":
            wrap(module, "optimize", self.optimize)
        elif name == "torch._dynamo.convert_frame":
            wrap(module, "_compile", self.convert)
        elif name == "torch._dynamo.output_graph":
            wrap(module.OutputGraph, "call_user_compiler", self.hand_over)
        elif name == "torch._inductor.graph":
            wrap(module.GraphLowering, "compile_to_module", self.generate)

    def optimize(self, original: Any, backend: Any = "inductor", **options: Any) -> Any:
        caller = self.journal.caller("torch/__init__.py", "torch/nn/modules/module.py")
        if self.journal.is_torchs(caller):  # operators such as `cond` cannot run without it
            return original(backend, **options)
        name = backend if isinstance(backend, str) else getattr(backend, "compiler_name", "")
        stage = next((stage for stage in _STAGES if BACKENDS[stage] == name), None)
        self.journal.tell("backend", stage or CUSTOM)
        given = getattr(backend, "config", {}) if name == "inductor" else {}  # `mode`, `options`
        for key in list(given):
            if self.settings.is_overruled(f"torch._inductor.config.{key}", caller):
                del given[key]
        if self.last == "eager":
            options["disable"] = True
        elif self.last and _STAGES.index(self.last) < _STAGES.index(stage or "aot_autograd"):
            backend = BACKENDS[self.last]
        return original(backend, **options)

    def convert(self, original: Any, code: Any, *arguments: Any, **options: Any) -> Any:
        file = self.journal.name_of(code.co_filename)
        self.frames.append(f"{file}:{code.co_firstlineno}:{code.co_name}")
        try:
            return original(code, *arguments, **options)
        except Exception as error:
            self.journal.tell("raised", self.frames[-1], type(error).__name__)
            raise
        finally:
            self.frames.pop()

    def hand_over(self, original: Any, output: Any, *arguments: Any, **options: Any) -> Any:
        is_broken = getattr(getattr(output, "compile_subgraph_reason", None), "graph_break", False)
        for frame in self.frames[-1:]:
            self.journal.tell("frame", frame, "broken" if is_broken else "whole")
        return original(output, *arguments, **options)

    def generate(self, original: Any, lowering: Any) -> Any:
        module = original(lowering)
        if path := getattr(module, "__file__", None):
            with open(path, encoding="utf-8", errors="replace") as file:
                text = file.read()
            self.programs += 1
            sizes = text.count(" = async_compile."), len(_CHECK.findall(text))
            self.journal.tell("program", self.programs, os.path.basename(path), *sizes)
        return module
