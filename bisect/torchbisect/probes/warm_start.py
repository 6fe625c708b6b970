"""Reads a script's sources to say whether it may start warm."""

import ast
from collections.abc import Iterable, Iterator

from torchbisect.probes.first_imports import OVER_TORCH
from torchbisect_workers.orders import WarmPlan

_IMPORT_MACHINERY = ("sys.modules", "sys.meta_path", "sys.setdlopenflags")


def warm_plan(sources: Iterable[bytes], *, is_command: bool = False) -> WarmPlan | None:
    """An empty plan, or None if a warm start would gain nothing, or could change what it imports.

    A command's changes to `sys.path` are watched as it runs, since pytest makes them too.
    """
    imported: set[str] = set()
    used: set[str] = set()
    for source in sources:
        try:
            tree = ast.parse(source)
        except (SyntaxError, ValueError, RecursionError):
            return None
        used.update(_chains(tree, dict(_aliases(tree, imported))))
    if not any(name.partition(".")[0] in ("torch", *OVER_TORCH) for name in imported):
        return None
    hooks = _IMPORT_MACHINERY if is_command else ("sys.path", *_IMPORT_MACHINERY)
    if any(_is_under(name, hook) for name in used | imported for hook in hooks):
        return None
    return WarmPlan()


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


def _is_under(name: str, parent: str) -> bool:
    return name == parent or name.startswith(f"{parent}.")
