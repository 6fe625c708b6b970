"""Imports torch and other heavy libraries ahead of the probes, and notes what that depended on."""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
import sys
import warnings
from collections.abc import Iterator
from typing import Any

from torchbisect_workers.inside import devices, processes, tuning

# What torch imports only on first use. A release that lacks one simply goes without.
GROUPS = {
    "distributed": (
        "torch.distributed._functional_collectives",
        "torch.distributed.device_mesh",
    ),
    "dtensor": ("torch.distributed._tensor", "torch.distributed.tensor"),
    "dynamo": ("torch._dynamo", "torch.utils.checkpoint"),
    "compile": (
        "torch._dynamo.backends.debugging",
        "torch._functorch.aot_autograd",
        "torch._inductor.compile_fx",
        "torch._dynamo.package",
        "torch._dynamo.repro.after_dynamo",
        "torch.export._trace",
        "torch.fx.experimental.validator",
        "sympy.tensor.tensor",
    ),
}
# Native libraries and Python itself read these as they load, where no hook can see it.
NATIVE_PREFIXES = (
    *tuning.PREFIXES,
    *("PYTHON", "LD_", "MALLOC", "GLIBC_", "LC_", "LANG", "TZ"),
    *("TRITON", "CUDA", "HIP_", "HSA_", "ROC", "ONEAPI_", "ZE_", "PT_", "PET_"),
)
MOST_LATER = 8  # each is tried in a process of its own, and all at once
CACHE_VARIABLES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")


class Preloaded:
    def __init__(
        self, imports: list[str], later: list[str], groups: list[str], tries_later: bool
    ) -> None:
        """`imports` are the repro's own first ones, and `later` those of torch that it may make.

        `tries_later` is for one process to see that none of those needs another to come first.
        """
        self.printed = b""  # by `imports`
        self.variables = dict(os.environ)
        self.libraries: set[str] = set()  # the installed packages that `imports` bring
        self.read: set[str] = set()
        self.read_by_libraries: set[str] = set()
        self.plain: set[str] = set()  # the modules of `imports`
        self.warned = _WarningNote()
        self.filters = list(warnings.filters)  # before the imports add theirs
        self.problem: str | None = None
        try:
            with _no_compile_workers(), self._noting_reads(), self.warned.noting():
                self._load(imports, later, groups, tries_later)
        except BaseException as error:
            self.problem = f"an import failed: {error!r}"
        self.set_by_imports = {k: v for k, v in os.environ.items() if self.variables.get(k) != v}
        self.top_level = {name.partition(".")[0] for name in sys.modules} - {"__main__"}
        if len(os.listdir("/proc/self/task")) > 1:
            self.problem = "an import started threads, which a fork would lose"
        # The collector would otherwise walk, and so copy, all of torch in every rank.
        gc.freeze()

    def _load(self, imports: list[str], later: list[str], groups: list[str], tries: bool) -> None:
        todo = [*imports, "torch"]
        while "torch" not in sys.modules:
            _import(todo.pop(0))
        torch = sys.modules["torch"]
        with devices.untouched(getattr(torch, "_C", torch)):
            for name in todo:
                _import(name)
            self.plain, self.printed = set(sys.modules), processes.read("log")
            self.libraries = _installed(os.path.dirname(torch.__path__[0]))
            entries = _entries(later)
            if len(entries) > MOST_LATER:
                raise RuntimeError("too many parts of torch are imported after other code")
            trials = {name: _try_apart(name) for name in entries[1:] if tries}
            for name in (*entries[:1], *(name for group in groups for name in GROUPS[group])):
                _import_if_there(name)
            for name, pid in trials.items():
                if os.waitpid(pid, 0)[1]:
                    raise ImportError(f"{name} cannot be imported by itself")

    @contextlib.contextmanager
    def _noting_reads(self) -> Iterator[None]:
        kind: Any = type(os.environ)
        original = kind.__getitem__

        def noted(environ: object, name: str | bytes) -> object:
            # Copying the whole environment reads no variable in particular.
            if sys._getframe(1).f_code.co_name not in ("__iter__", "copy"):
                self.read.add(os.fsdecode(name))
                if caller() != "torch":
                    self.read_by_libraries.add(os.fsdecode(name))
            return original(environ, name)

        kind.__getitem__ = noted
        gc.disable()  # imports make no garbage worth the time
        try:
            yield
        finally:
            gc.enable()
            kind.__getitem__ = original

    def is_read_at_import(self, name: str) -> bool:
        return name not in CACHE_VARIABLES and (
            name in self.read or name.startswith(NATIVE_PREFIXES)
        )

    def become(self, variables: dict[str, str]) -> None:
        """Make a forked rank like a cold process: its own output, variables, caches and seeds."""
        os.write(2, self.printed)
        os.environ.update({**variables, **self.set_by_imports})
        os.environ.update({name: variables[name] for name in CACHE_VARIABLES})
        for module in ("torch._inductor.utils", "torch._inductor.runtime.runtime_utils"):
            cache_dir = getattr(sys.modules.get(module), "cache_dir", None)
            getattr(cache_dir, "cache_clear", lambda: None)()
        if hasattr(sys.modules["torch"], "default_generator"):
            sys.modules["torch"].default_generator.seed()
        if "numpy.random" in sys.modules:
            sys.modules["numpy.random"].seed()
        importlib.invalidate_caches()


class _WarningNote:
    """Stands for the message of a warnings filter, which hears every warning and matches none."""

    def __init__(self) -> None:
        self.first = ""

    def match(self, text: str) -> None:
        self.first = self.first or text

    @contextlib.contextmanager
    def noting(self) -> Iterator[None]:
        entry: Any = ("default", self, Warning, None, 0)
        filters: Any = warnings.filters
        filters.insert(0, entry)
        try:
            yield
        finally:
            with contextlib.suppress(ValueError):
                filters.remove(entry)


def _installed(site: str) -> set[str]:
    tops = {name: module for name, module in sys.modules.items() if "." not in name}
    files = {name: getattr(module, "__dict__", {}).get("__file__") for name, module in tops.items()}
    return {name for name, file in files.items() if str(file).startswith(site + os.sep)}


def _import(name: str) -> None:
    module, _, attribute = name.partition(":")
    found = __import__(module, fromlist=[attribute] if attribute else [])
    if attribute:
        getattr(found, attribute)  # a lazy package loads it only now


def _entries(names: list[str]) -> list[str]:
    """The modules that these imports would load now, without the parents of others."""
    wanted = set()
    for name in names:
        module, _, attribute = name.partition(":")
        parent, _, last = module.rpartition(".")
        if module in sys.modules:
            if attribute and attribute not in vars(sys.modules[module]):
                wanted.add(f"{module}.{attribute}")
        elif not hasattr(sys.modules.get(parent), "__dict__") or last not in vars(
            sys.modules[parent]
        ):
            wanted.add(module)
    return sorted(name for name in wanted if not any(o.startswith(f"{name}.") for o in wanted))


def _import_if_there(name: str) -> None:
    try:
        importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):  # it is there, and lacks something
            raise


def _try_apart(name: str) -> int:
    """The ID of a fork that imports it, and exits 1 if that fails.

    Modules that import each other in a circle may load only in one order.
    """
    pid = os.fork()
    if pid == 0:
        try:
            _import_if_there(name)
            os._exit(0)
        finally:
            os._exit(1)
    return pid


def caller() -> str:
    """The package on whose behalf the calling function reads or sets a variable."""
    frame: Any = sys._getframe(2)
    while frame is not None:
        package: str = frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in ("os", "collections", "_collections_abc", "contextlib", "unittest"):
            return package
        frame = frame.f_back
    return ""


@contextlib.contextmanager
def _no_compile_workers() -> Iterator[None]:
    """Keep Inductor from starting its workers, as some releases do on import.

    A rank starts its own when it needs them.
    """
    name = "TORCH_WARM_POOL"
    before = os.environ.get(name)
    os.environ[name] = "0"
    try:
        yield
    finally:
        del os.environ[name]
        os.environ.update({} if before is None else {name: before})
