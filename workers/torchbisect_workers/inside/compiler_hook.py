"""Hands the compiler's modules to `compiler_cache`, and to `compiler/`, as each is imported.

Every Python of a probe starts with this, so it imports nothing, and Dynamo skips its code.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# Lines: this file, the folder to record in, and then the arguments of `compiler_cache.adopt`.
VARIABLE = "BISECT_COMPILES"
INTERVENTION = "BISECT__COMPILER"  # set in a trial; `compiler/protocol.py` has its form
STARTED_BY_SITE = "_torchbisect_compiles"
FILE_NAME = "<frozen importlib: torchbisect>"
MODULES = (
    *("torch._inductor.codecache", "torch._inductor.cpp_builder", "torch._inductor.cpu_vec_isa"),
    "triton.runtime.build",
)
PACKAGE = "_torchbisect_compiler"  # `compiler/`, which a command's Python cannot import by its name
PARTS = ("protocol", "journal", "settings", "stages", "steps", "hook")  # each needs those before


class Finder:
    def __init__(self, settings: str) -> None:
        self.file, self.folder, *self.settings = settings.split("\n")
        self.cache: dict[str, Any] = {}  # the globals of compiler_cache.py
        self.intervention = os.environ.get(INTERVENTION, "")
        self.hook: Any = None  # once torch is imported

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if not self.wants(name):
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if spec := hasattr(finder, "find_spec") and finder.find_spec(name, path, target):
                if spec.loader:
                    self.adopt_after(name, spec.loader)
                return spec
        return None

    def wants(self, name: str) -> bool:
        if self.hook:
            return name in MODULES or self.hook.wants(name)
        return name in MODULES or (bool(self.intervention) and name == "torch")

    def adopt_after(self, name: str, loader: Any) -> None:
        load = loader.exec_module

        def load_and_adopt(module: Any) -> None:
            load(module)
            self.adopt(name, module)

        loader.exec_module = load_and_adopt

    def adopt(self, name: str, module: Any) -> None:
        if name in MODULES:
            self.keep_compiled(module)
        elif self.hook:
            self.hook.adopt(name, module)
        else:
            self.intervene()

    def keep_compiled(self, module: Any) -> None:
        if not self.cache:
            path = os.path.join(os.path.dirname(self.file), "compiler_cache.py")
            loader = sys.modules["_frozen_importlib_external"].SourceFileLoader("cache", path)
            self.cache["__name__"] = STARTED_BY_SITE
            exec(loader.get_code("cache"), self.cache)
        self.cache["adopt"](module, *self.settings)

    def intervene(self) -> None:
        sys.modules[PACKAGE] = type(sys)(PACKAGE)
        for part in PARTS:
            module = sys.modules[f"{PACKAGE}.{part}"] = type(sys)(f"{PACKAGE}.{part}")
            module.__package__ = PACKAGE
            path = os.path.join(os.path.dirname(self.file), "compiler", f"{part}.py")
            with open(path, "rb") as file:
                exec(compile(file.read(), FILE_NAME, "exec"), vars(module))
        self.hook = module.Hook(self.folder, self.intervention)
        self.hook.settings.paste()


def install(settings: str) -> None:
    if hasattr(sys, STARTED_BY_SITE):  # a venv runs its .pth files twice
        return
    setattr(sys, STARTED_BY_SITE, True)
    for method in (Finder.find_spec, Finder.wants, Finder.adopt_after, Finder.adopt):
        method.__code__ = method.__code__.replace(co_filename=FILE_NAME)
    finder = Finder(settings)
    sys.meta_path.insert(0, finder)
    for name in (*MODULES, "torch"):
        if name in sys.modules and finder.wants(name):
            finder.adopt(name, sys.modules[name])


if __name__ == STARTED_BY_SITE:
    install(os.environ[VARIABLE])
