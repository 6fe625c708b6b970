"""Which statements the failure may depend on, as far as the text tells. It only guides the cuts."""

import ast
from collections.abc import Iterable, Iterator

from torchbisect.plumbing.imports import dotted
from torchbisect.reduce import tree as trees
from torchbisect.reduce.calls import CALLED_AS_INSTANCE
from torchbisect.reduce.facts import Facts
from torchbisect.reduce.names import Names
from torchbisect.reduce.tidy import registered_name
from torchbisect.reduce.tree import Definition, Function, walk

TELLING = frozenset(("print", "debug", "info", "warning", "warn", "log", "write", "flush"))


def backward_slice(seeds: Iterable[ast.AST], names: Names, facts: Facts) -> set[ast.AST]:
    """The seeds, what sets or changes a value that they read, and what leads to their running."""
    found, waiting = set[ast.AST](), [each for each in seeds if isinstance(each, ast.stmt)]
    while waiting:
        if (statement := waiting.pop()) in found:
            continue
        found.add(statement)
        waiting += (up for up in names.ancestors(statement) if isinstance(up, ast.stmt))
        sources = list(_callers(statement, names))
        for node in _header(statement):
            sources += _sources(node, names, facts)
        waiting += map(names.statement, sources)
    return found


def _header(statement: ast.stmt) -> Iterator[ast.AST]:
    """Its own nodes, without those of the statements that it holds."""
    parts = trees.children(statement)
    return walk(*(each for each in parts if not isinstance(each, ast.stmt | ast.ExceptHandler)))


def _callers(statement: ast.stmt, names: Names) -> Iterable[ast.AST]:
    if not isinstance(statement, Definition):
        return ()
    return (*names.readers(statement), *names.attributes.get(statement.name, ()))


def _sources(node: ast.AST, names: Names, facts: Facts) -> Iterator[ast.AST]:
    stores: list[ast.AST] = []
    uses: Iterable[ast.AST] = ()
    if isinstance(node, ast.Name):
        stores, uses = names.stores.get(names.variable[node], []), names.readers(node)
    elif isinstance(node, ast.Attribute) and not names.imported_as(node):
        uses = names.attributes[node.attr]
        stores = [use for use in uses if isinstance(use.ctx, ast.Store)]
        stores += [n for n in names.nodes if node.attr in (registered_name(n), _method(n, names))]
    for store in stores:
        if isinstance(store, Definition):
            yield from _results(store, names)
        if not isinstance(store, ast.arg):
            yield store
    is_data = any(isinstance(store, ast.Name | ast.Attribute | ast.arg) for store in stores)
    if is_data and facts.kind(node) != "module" and dotted(node) != "self":
        yield from (use for use in uses if _may_change(use, names))


def _method(node: ast.AST, names: Names) -> str | None:
    is_method = isinstance(node, Function) and isinstance(names.parent[node], ast.ClassDef)
    return vars(node)["name"] if is_method else None


def _results(definition: Definition, names: Names) -> Iterator[ast.AST]:
    """The statements that give its result, or that of an instance which is called or indexed."""
    functions: list[ast.AST] = [definition]
    if isinstance(definition, ast.ClassDef):
        called = (*CALLED_AS_INSTANCE, "backward", "__getitem__", "__len__", "__iter__")
        functions = [each for each in definition.body if _method(each, names) in called]
    ends = (ast.Return, ast.Yield, ast.YieldFrom)
    return (node for node in walk(*functions) if isinstance(node, ends))


def _may_change(use: ast.AST, names: Names) -> bool:
    statement = names.statement(use)
    if isinstance(statement, ast.Expr):
        return trees.called_name(statement.value) not in TELLING
    targets = getattr(statement, "targets", [])
    return any(use in walk(target) for target in targets)
