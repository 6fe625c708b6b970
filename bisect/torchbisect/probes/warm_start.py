"""Reads a script's sources to say whether it may start warm, and what to import for it."""

import ast
import re
from collections.abc import Iterable, Iterator

from torchbisect.probes.first_imports import OVER_TORCH
from torchbisect_workers.orders import WarmPlan

# `import torch` alone is enough for these: torch imports them on first use.
_SELF_LOADING = ("torch._dynamo", "torch._inductor", "torch._export", "torch.onnx")
_IMPORT_MACHINERY = ("sys.modules", "sys.meta_path", "sys.setdlopenflags")
_WARNING_FILTERS = ("simplefilter", "filterwarnings", "catch_warnings")
_OF_TORCH = re.compile(r"torch[.:][\w.:]+")
_HINTS = {
    "distributed": ("torch.distributed",),
    "dtensor": ("distributed.tensor", "distributed._tensor", "distributed.fsdp", "_composable"),
    "dynamo": ("torch._dynamo", "torch.utils.checkpoint", "torch.optim", "torch.compile"),
    "compile": ("torch.compile", "torch._inductor", "torch.export"),
}


def warm_plan(sources: Iterable[bytes], *, is_command: bool = False) -> WarmPlan | None:
    """What a warm process should import for a script with these sources.

    None when a warm start would gain nothing, or could change what the script imports.
    A command's changes to `sys.path` are watched as it runs, since pytest makes them too.
    """
    imported: set[str] = set()
    used: set[str] = set()
    surely: set[str] = set()  # imported by a module's own statements, and so for every other too
    borrowed: set[str] = set()  # used by a file that does not import it
    later: set[str] = set()
    filters_warnings = False
    for source in sources:
        try:
            tree = ast.parse(source)
        except (SyntaxError, ValueError, RecursionError):
            return None
        own: set[str] = set()
        chains = set(_chains(tree, dict(_aliases(tree, own))))
        for statement in tree.body:
            if isinstance(statement, ast.Import | ast.ImportFrom):
                dict(_aliases(statement, surely))
        eager = (name for name in chains if not any(_is_under(name, p) for p in _SELF_LOADING))
        borrowed |= _with_parents(eager) - _with_parents(own)
        imported, used = imported | own, used | chains
        later.update(_imports_of_torch(tree))
        filters_warnings = filters_warnings or any(map(_may_raise_warnings, ast.walk(tree)))
    if not any(name.partition(".")[0] in ("torch", *OVER_TORCH) for name in imported):
        return None
    hooks = _IMPORT_MACHINERY if is_command else ("sys.path", *_IMPORT_MACHINERY)
    if any(_is_under(name, hook) for name in used | imported for hook in hooks):
        return None
    names = used | imported
    groups = [g for g, hints in _HINTS.items() if any(h in n for h in hints for n in names)]
    later.update(lazy for lazy in _SELF_LOADING if any(_is_under(name, lazy) for name in used))
    unimported = tuple(sorted(borrowed - _with_parents(surely)))
    return WarmPlan(tuple(groups), unimported, (), tuple(sorted(later)), filters_warnings)


def _imports_of_torch(tree: ast.AST) -> Iterator[str]:
    """Each is a module or `module:name`. A text may be for `import_module` or `mock.patch`."""
    for node in ast.walk(tree):
        names = []
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and not node.level:
            names = [f"{node.module}:{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            names = [node.value]
        yield from filter(_OF_TORCH.fullmatch, names)


def _may_raise_warnings(node: ast.AST) -> bool:
    if not isinstance(node, ast.Call):
        return False
    name = getattr(node.func, "attr", None) or getattr(node.func, "id", None)
    action = next(iter([*node.args, *(keyword.value for keyword in node.keywords)]), None)
    return name in _WARNING_FILTERS and getattr(action, "value", None) != "ignore"


def _aliases(tree: ast.AST, imported: set[str]) -> Iterator[tuple[str, str]]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                imported.add(alias.name)
                top = alias.name.partition(".")[0]
                yield (alias.asname, alias.name) if alias.asname else (top, top)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            for alias in node.names:
                imported.add(f"{node.module}.{alias.name}")
                yield alias.asname or alias.name, f"{node.module}.{alias.name}"


def _chains(tree: ast.AST, aliases: dict[str, str]) -> Iterator[str]:
    """Each `a.b.c` that starts at an imported name, spelled in full."""
    for node in ast.walk(tree):
        parts: list[str] = []
        while isinstance(node, ast.Attribute):
            parts.append(node.attr)
            node = node.value
        if parts and isinstance(node, ast.Name) and node.id in aliases:
            yield ".".join([aliases[node.id], *reversed(parts)])


def _with_parents(names: Iterable[str]) -> set[str]:
    split = (name.split(".") for name in names)
    return {".".join(parts[:end]) for parts in split for end in range(1, len(parts) + 1)}


def _is_under(name: str, parent: str) -> bool:
    return name == parent or name.startswith(f"{parent}.")
