"""Lists the steps that the compiler takes, and leaves some out.

A step has a name and no number, so every rank leaves out the same. Each kind has one way in:

meta           a Python function that gives an operator's shape and strides; the real kernel can too
decomposition  the operator stays whole
pass           any function in a module of passes that takes a graph, and returns one or nothing
pattern        a match of one pattern is left as it is
lowering       the operator is called as in eager
fusion         the operator's inputs and result go to memory, and its kernel joins no other
codegen        a C++ kernel gets no tiles, or no vectors
"""

from __future__ import annotations

import functools
import inspect
import re
import sys
from collections.abc import Iterable
from types import FunctionType
from typing import Any

import torch

from .journal import Journal, wrap
from .protocol import Intervention

OF_PASSES = ("torch._inductor.fx_passes.", "torch._functorch.partitioners")
MOST_LINES = 4  # of the job's, for one step
_FRAME = re.compile(r'File "(.*)", line (\d+), in (.*)\n *(.*)')
_C_KERNELS = ("CppVecKernel", "CppTile2DKernel")  # by how many loops are tiled, from 1
_BUILT_IN = ("aten", "prims")
_NO_FIXED_RESULT = ("nondeterministic_seeded", "dynamic_output_shape", "data_dependent_output")


class Steps:
    def __init__(self, asked: Intervention, journal: Journal) -> None:
        self.without, self.journal = frozenset(asked.without or ()), journal
        self.passes: list[str] = []  # that are running
        self.lines: dict[str, set[str]] = {}
        self.metas: dict[Any, Any] = {}  # by operator

    def adopt(self, name: str, module: Any) -> None:
        if name == "torch._subclasses.fake_tensor":
            wrap(module.FakeTensorMode, "dispatch", self.infer)
        elif name == "torch.fx.experimental.proxy_tensor":
            wrap(module, "maybe_handle_decomp", self.decompose)
        elif name == "torch._inductor.pattern_matcher":
            module.PatternEntry.extra_check = property(self.check_of, _keep_check)
        elif name == "torch._inductor.graph":
            wrap(module.GraphLowering, "call_function", self.lower)
        elif name == "torch._inductor.scheduler":
            wrap(module.Scheduler, "can_fuse", self.can_fuse)
        elif name == "torch._inductor.codegen.cpp":
            wrap(getattr(module, "TilingSelect", None), "select_tiling", self.tile)
        elif name.startswith(OF_PASSES):
            for key in [key for key, value in vars(module).items() if _takes_graph(value)]:
                wrap(module, key, self.run_pass)

    def note(self, name: str, function: Any, traces: Iterable[str | None] = ()) -> None:
        if name not in self.lines:
            self.lines[name] = set()
            self.journal.tell("step", name, "".join(self.passes[-1:]), *self.place_of(function))
        for trace in filter(None, traces):
            if len(self.lines[name]) < MOST_LINES and trace not in self.lines[name]:
                self.lines[name].add(trace)
                frames = [
                    f for f in _FRAME.findall(trace) if not f[0].startswith(self.journal.torch)
                ]
                for file, *rest in frames[-1:]:
                    self.journal.tell("line", name, self.journal.name_of(file), *rest)

    def place_of(self, function: Any) -> tuple[str, int, str]:
        while isinstance(function, functools.partial):
            function = function.func
        function = inspect.unwrap(function)
        if inspect.isclass(function):
            file, line = inspect.getfile(function), inspect.getsourcelines(function)[1]
        elif code := getattr(function, "__code__", None):
            file, line = code.co_filename, code.co_firstlineno
        else:
            return "", 0, ""
        return self.journal.name_of(file), line, function.__qualname__

    # While a graph is traced

    def infer(self, original: Any, mode: Any, op: Any, types: Any, *rest: Any, **named: Any) -> Any:
        if op not in self.metas:
            self.metas[op] = _python_meta(op)
        if self.metas[op]:
            self.note(f"meta {op}", self.metas[op], [_current_trace()])
        real = _run_on_zeros(op, *rest, **named) if f"meta {op}" in self.without else None
        try:
            fake = original(mode, op, types, *rest, **named)
        except Exception:
            if real is None:
                raise
            fake = None
        return fake if real is None else _laid_out_like(real, fake, mode)

    def decompose(self, original: Any, mode: Any, op: Any, *rest: Any) -> Any:
        name = f"decomposition {op}"
        if name in self.without:
            return NotImplemented
        result = None  # so that one which raises is listed too
        try:
            result = original(mode, op, *rest)
        finally:
            if result is not NotImplemented:
                self.note(name, _decompositions(mode).get(op), [_current_trace()])
        return result

    # On the graph

    def run_pass(self, original: Any, *arguments: Any, **options: Any) -> Any:
        name, given = f"pass {original.__name__}", arguments[0] if arguments else None
        if not isinstance(given, (torch.fx.Graph, torch.fx.GraphModule)):
            return original(*arguments, **options)
        if name in self.without:
            return given
        # Listing the nodes is too slow for a helper that is called for each of them.
        nodes = list(getattr(given, "graph", given).nodes) if len(self.passes) < 2 else []
        self.passes.append(name)
        result = None  # so that one which raises is listed too
        try:
            result = original(*arguments, **options)
        finally:
            self.passes.pop()
            if result is None or isinstance(result, type(given)):
                erased = (node for node in nodes if getattr(node, "_erased", False))
                self.note(name, original, _traces(erased))
        return result

    def check_of(self, entry: Any) -> Any:
        """Each match is put to its pattern's check, and is replaced only if that agrees."""
        check = vars(entry)["extra_check"]

        def checked(match: Any) -> Any:
            function = getattr(entry, "handler", None) or _search_function(check)
            name = f"pattern {getattr(function, '__name__', match.nodes[-1].target)}"
            if name in self.without:
                return False
            agrees = True  # so that one which raises is listed too
            try:
                agrees = check(match)
            finally:
                if agrees is not False:
                    self.note(name, function, _traces(match.nodes[-1:]))
            return agrees

        return checked

    # From the graph to kernels

    def lower(self, original: Any, graph: Any, op: Any, arguments: Any, options: Any) -> Any:
        lowering = sys.modules["torch._inductor.lowering"]
        if not isinstance(op, torch._ops.OpOverload):
            return original(graph, op, arguments, options)
        traces = _traces([graph.current_node])
        self.note(f"fusion {op}", None, traces)
        if op in lowering.lowerings and op not in lowering.fallbacks and op.namespace in _BUILT_IN:
            self.note(f"lowering {op}", lowering.lowerings[op], traces)
        is_whole = f"decomposition {op}" in self.without and op not in lowering.lowerings
        if is_whole or f"lowering {op}" in self.without:
            return lowering.fallback_handler(op, add_to_fallback_set=False)(*arguments, **options)
        if f"fusion {op}" not in self.without:
            return original(graph, op, arguments, options)
        _realize((arguments, options))
        return _realize(original(graph, op, arguments, options))

    def can_fuse(self, original: Any, scheduler: Any, *nodes: Any, **options: Any) -> Any:
        parts = (part.node for node in nodes[:2] for part in node.get_nodes())
        origins = (origin for part in parts for origin in getattr(part, "origins", ()))
        if any(f"fusion {origin.target}" in self.without for origin in origins):
            return False
        return original(scheduler, *nodes, **options)

    def tile(self, original: Any, *arguments: Any, **options: Any) -> Any:
        factors, loops, *rest = original(*arguments, **options)
        while loops and f"codegen {_C_KERNELS[len(loops) - 1]}" in self.without:
            factors, loops = factors[1:], loops[1:]
        for kernel in _C_KERNELS[: len(loops)]:
            self.note(f"codegen {kernel}", getattr(sys.modules[original.__module__], kernel))
        return factors, loops, *rest


def _takes_graph(function: Any) -> bool:
    if not isinstance(function, FunctionType) or hasattr(function, "__wrapped__"):
        return False
    code = function.__code__
    first = code.co_varnames[0] if code.co_argcount else ""
    is_graph = first in ("graph", "gm") or "Graph" in str(function.__annotations__.get(first))
    return is_graph and function.__module__.startswith(("torch._inductor.", "torch._functorch."))


def _decompositions(mode: Any) -> Any:
    older = sys.modules["torch.fx.experimental.proxy_tensor"]
    own = getattr(mode, "decomposition_table", None)
    return own or getattr(older, "CURRENT_DECOMPOSITION_TABLE", {})


def _keep_check(entry: Any, check: Any) -> None:
    vars(entry)["extra_check"] = check


def _search_function(check: Any) -> Any:
    """Of a pattern that was traced from Python. Only its check still refers to that."""
    names = getattr(getattr(check, "__code__", None), "co_freevars", ())
    return (
        check.__closure__[names.index("search_fn")].cell_contents if "search_fn" in names else None
    )


def _traces(nodes: Iterable[Any]) -> list[str | None]:
    return [node.meta.get("stack_trace") for node in nodes]


def _current_trace() -> str | None:
    trace: str | None = sys.modules["torch.fx.traceback"].get_current_meta().get("stack_trace")
    return trace


def _realize(values: Any) -> Any:
    boxed = sys.modules["torch._inductor.ir"].TensorBox
    for value in torch.utils._pytree.tree_leaves(values):
        if isinstance(value, boxed):
            value.realize()
    return values


def _python_meta(op: Any) -> Any:
    """The operator's meta function, if its real kernel can safely stand in for that."""
    if getattr(op, "namespace", None) != "aten" or not hasattr(op, "_schema"):
        return None
    aliases = any(each.alias_info for each in (*op._schema.arguments, *op._schema.returns))
    if aliases or any(tag.name in _NO_FIXED_RESULT for tag in op.tags):
        return None
    return op.py_kernels.get(torch._C.DispatchKey.Meta)


def _run_on_zeros(op: Any, args: Any = (), kwargs: Any = None) -> Any:
    """What the kernel gives for inputs that are laid out like these fake ones, if it can be run."""
    tree = torch.utils._pytree
    given = tree.tree_leaves((args, kwargs))
    tensors = [each for each in given if isinstance(each, torch.Tensor)]

    def zeros(like: Any) -> Any:
        span = 1 + sum(max(n - 1, 0) * step for n, step in zip(like.shape, like.stride()))
        flat = torch.zeros(span, dtype=like.dtype, device=getattr(like, "fake_device", like.device))
        return flat.as_strided(like.shape, like.stride())

    try:
        sizes = [*given, *(size for each in tensors for size in (*each.shape, *each.stride()))]
        if any(isinstance(each, torch.SymInt) for each in sizes):
            return None
        with torch.utils._python_dispatch._disable_current_modes(), torch.no_grad():
            args, kwargs = tree.tree_map_only(torch.Tensor, zeros, (args, kwargs or {}))
            return op(*args, **kwargs)
    except (RuntimeError, IndexError):  # not every operator takes zeros
        return None


def _laid_out_like(real: Any, fake: Any, mode: Any) -> Any:
    """The fake result with the real one's shapes, strides and types. It is None if it raised."""
    if isinstance(real, (tuple, list)):
        guesses = fake or [None] * len(real)
        return type(real)(_laid_out_like(one, guess, mode) for one, guess in zip(real, guesses))
    if not isinstance(real, torch.Tensor):
        return fake
    layout = real.shape, real.stride(), real.dtype
    if fake is not None and (fake.shape, fake.stride(), fake.dtype) == layout:
        return fake
    with mode:
        return torch.empty_strided(real.shape, real.stride(), dtype=real.dtype, device=real.device)
