"""Syntax trees that are never changed in place, and whose nodes keep their IDs in every copy.

So what was learned about a node, by a run or by a failed cut, still holds after other cuts.
"""

import ast
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import count
from typing import Any, TypeVar

from torchbisect.plumbing.imports import parse_python

N = TypeVar("N", bound=ast.AST)
Changes = dict[int, list[ast.AST]]  # by a node's ID: what takes its place, if anything
ReadOnlyChanges = Mapping[int, Sequence[ast.AST]]
Function = ast.FunctionDef | ast.AsyncFunctionDef
Definition = Function | ast.ClassDef
Import = ast.Import | ast.ImportFrom
Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp

STATEMENT_SIZE = 6  # a line is worth so many more nodes to a reader
_SHARED = (ast.expr_context, ast.operator, ast.boolop, ast.unaryop, ast.cmpop)
_ids = count(1)


class BrokenError(Exception):
    """A cut takes away something that the syntax needs, or that the failure is known to."""


def uid(node: ast.AST) -> int:
    attributes: dict[str, int] = vars(node)
    return attributes.get("uid") or attributes.setdefault("uid", next(_ids))


def in_place_of(old: ast.AST, new: N) -> N:
    """The new node, with the ID of the old."""
    vars(new)["uid"] = uid(old)
    return new


def children(node: ast.AST) -> list[ast.AST]:
    return [child for child in ast.iter_child_nodes(node) if not isinstance(child, _SHARED)]


def walk(*roots: ast.AST) -> Iterator[ast.AST]:
    """Each node before its children, and those in the order of their fields."""
    waiting = list(reversed(roots))
    while waiting:
        node = waiting.pop()
        yield node
        waiting += reversed(children(node))


def has(kind: Any, *roots: ast.AST) -> bool:
    return any(isinstance(node, kind) for node in walk(*roots))


def blocks(node: ast.AST) -> list[list[ast.stmt]]:
    """Its own lists of statements."""
    found = (getattr(node, name, None) for name in ("body", "orelse", "finalbody"))
    return [block for block in found if isinstance(block, list) and block]


def rebuilt(node: N, changes: ReadOnlyChanges, *, keeps_ids: bool = True) -> N:
    """A copy with these changes, also inside what takes a node's place. Raises BrokenError."""

    def placed(old: Any) -> list[Any]:
        if not isinstance(old, ast.AST) or isinstance(old, _SHARED):
            return [old]
        if uid(old) not in changes:
            return [copied(old)]
        news = changes[uid(old)]
        return [m for new in news for m in ([copied(new)] if uid(new) == uid(old) else placed(new))]

    def copied(old: Any) -> Any:
        uid(old)
        new = old.__new__(type(old))
        vars(new).update(vars(old))
        if not keeps_ids:
            del new.uid
        if isinstance(old, ast.Dict):  # an entry goes with its value
            pairs = [
                (k, v) for k, old_v in zip(old.keys, old.values, strict=True) for v in placed(old_v)
            ]
            new.keys, new.values = [_only(placed(k)) for k, _ in pairs], [v for _, v in pairs]
            return new
        for name, value in ast.iter_fields(old):
            if isinstance(value, list):
                setattr(new, name, [each for item in value for each in placed(item)])
            elif isinstance(value, ast.AST):
                setattr(new, name, _only(placed(value), is_optional=hasattr(type(old), name)))
        if getattr(new, "body", None) == [] and not isinstance(new, ast.Module):
            new.body = statements("pass")
        return new

    copy: N = copied(node)
    return copy


def _only(nodes: Sequence[Any], *, is_optional: bool = False) -> Any:
    if not (nodes or is_optional):
        raise BrokenError
    return next(iter(nodes), None)


def duplicate(node: N, changes: ReadOnlyChanges | None = None) -> N:
    """A copy that can stand in the same tree as the original."""
    return rebuilt(node, changes or {}, keeps_ids=False)


def updated(node: N, **fields: object) -> N:
    """The same node with other values in these fields. It shares the rest of its children."""
    uid(node)
    new = type(node).__new__(type(node))
    vars(new).update(vars(node), **fields)
    return new


def statements(source: str, *parts: ast.AST) -> list[ast.stmt]:
    """The source, with the parts in place of the names `_0`, `_1` and so on."""
    tree = parse_python(source)
    numbered = {f"_{number}": part for number, part in enumerate(parts)}

    class Filling(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.AST:
            return numbered.get(node.id, node)

    return list(Filling().visit(tree).body) if parts else tree.body


def expression(source: str, *parts: ast.AST) -> ast.expr:
    [statement] = statements(f"({source})", *parts)
    assert isinstance(statement, ast.Expr)
    return statement.value


def check_syntax(text: str) -> None:
    """Raises SyntaxError, also for what only the compiler sees, such as a stray `return`."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        compile(text, "<script>", "exec", dont_inherit=True)


def own_size(node: ast.AST) -> int:
    if isinstance(node, ast.Constant) and isinstance(node.value, str | bytes):
        return 1 + len(node.value) // 20
    lines = isinstance(node, ast.stmt | ast.ExceptHandler) + len(
        getattr(node, "decorator_list", ())
    )
    return 1 + STATEMENT_SIZE * lines


def size(*roots: ast.AST) -> int:
    return sum(map(own_size, walk(*roots)))


def called_name(node: ast.AST | None) -> str:
    """The last name of what a call calls."""
    function = node.func if isinstance(node, ast.Call) else None
    return getattr(function, "attr", None) or getattr(function, "id", "")


def statements_by_line(tree: ast.Module, text: str) -> dict[int, int]:
    """For each line of the tree's text, however formatted, the ID of its innermost statement."""

    def every(root: ast.AST) -> list[ast.stmt]:
        return [node for node in walk(root) if isinstance(node, ast.stmt)]

    found = {}
    for own, parsed in zip(every(tree), every(parse_python(text)), strict=True):
        first = min(node.lineno for node in (parsed, *getattr(parsed, "decorator_list", ())))
        found.update(dict.fromkeys(range(first, (parsed.end_lineno or first) + 1), uid(own)))
    return found


def free_name(wanted: str, taken: Iterable[str]) -> str:
    used = set(taken)
    numbered = (f"{wanted}{number}" for number in count(2))
    return wanted if wanted not in used else next(name for name in numbered if name not in used)


def after_imports(tree: ast.Module, new: Sequence[ast.stmt]) -> ast.Module:
    at = next(
        (n for n, each in enumerate(tree.body) if not isinstance(each, Import)), len(tree.body)
    )
    return updated(tree, body=[*tree.body[:at], *new, *tree.body[at:]])
