"""Questions about a syntax tree, which need no source text."""

import ast
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

Function = ast.FunctionDef | ast.AsyncFunctionDef
Definition = Function | ast.ClassDef
Import = ast.Import | ast.ImportFrom

_FOR_READERS = frozenset({"annotation", "returns", "type_comment", "type_params", "kind", "ctx"})


def shape(node: object) -> str:
    """What the code does, as text: the same whatever its layout, comments and annotations."""
    if isinstance(node, list):
        return f"[{','.join(shape(each) for each in node if not is_docstring(each))}]"
    if not isinstance(node, ast.AST):
        return repr(node)
    known: str | None = getattr(node, "_shape", None)
    if known is None:
        known = node._shape = _shape(node)  # type: ignore[attr-defined]
    return known


def _shape(node: ast.AST) -> str:
    if isinstance(node, ast.AnnAssign):
        return f"Assign([{shape(node.target)}],{shape(node.value) if node.value else ''})"
    if isinstance(node, ast.Call) and dotted(node.func) in ("cast", "typing.cast") and node.args:
        return shape(node.args[-1])
    fields = (getattr(node, name, None) for name in node._fields if name not in _FOR_READERS)
    return f"{type(node).__name__}({','.join(map(shape, fields))})"


def is_docstring(node: object) -> bool:
    value = node.value if isinstance(node, ast.Expr) else None
    return isinstance(value, ast.Constant) and isinstance(value.value, str)


def dotted(node: ast.AST) -> str | None:
    """`a.b.c`, if that is all that the expression is."""
    if isinstance(node, ast.Attribute):
        return (owner := dotted(node.value)) and f"{owner}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else None


def first_line(node: ast.stmt) -> int:
    """The statement's first line, which may be a decorator's."""
    return min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))


def lines_of(node: ast.stmt) -> range:
    return range(first_line(node), (node.end_lineno or node.lineno) + 1)


def blocks(node: ast.AST) -> list[list[ast.stmt]]:
    """The lists of statements directly inside it."""
    clauses = (*getattr(node, "handlers", ()), *getattr(node, "cases", ()))
    own = (getattr(node, name, None) for name in ("body", "orelse", "finalbody"))
    return [block for block in (*own, *(c.body for c in clauses)) if isinstance(block, list)]


def statements(nodes: Iterable[ast.AST], *, into_definitions: bool = True) -> Iterator[ast.stmt]:
    """These, and all the statements inside them."""
    for node in nodes:
        if isinstance(node, ast.stmt):
            yield node
        if into_definitions or not isinstance(node, Definition):
            for block in blocks(node):
                yield from statements(block, into_definitions=into_definitions)


def bound_by(node: ast.AST) -> list[str]:
    """The names that a definition, an import or an assignment gives a value."""
    if isinstance(node, Definition):
        return [node.name]
    if isinstance(node, Import):
        return [alias.asname or alias.name.partition(".")[0] for alias in node.names]
    if isinstance(node, ast.Assign | ast.AnnAssign):
        targets = node.targets if isinstance(node, ast.Assign) else [node.target]
        names = (each for target in targets for each in ast.walk(target))
        return [n.id for n in names if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)]
    return []


def bound_in(nodes: Iterable[ast.AST]) -> set[str]:
    """The names that these statements bind in their own scope."""
    return {name for each in statements(nodes, into_definitions=False) for name in bound_by(each)}


def accepts(function: Function, call: ast.Call) -> bool:
    """Whether the call's arguments fit the function, as far as can be seen."""
    args, keywords = function.args, {each.arg for each in call.keywords}
    names = [each.arg for each in (*args.posonlyargs, *args.args)]
    required = names[: len(names) - len(args.defaults)]
    required += (
        a.arg for a, value in zip(args.kwonlyargs, args.kw_defaults, strict=True) if not value
    )
    filled = len(call.args) + (names[:1] in (["self"], ["cls"]))
    if not args.kwarg and keywords - {None, *names, *(each.arg for each in args.kwonlyargs)}:
        return False
    if None in keywords or any(isinstance(each, ast.Starred) for each in call.args):
        return True
    given = {*names[:filled], *keywords}
    return (filled <= len(names) or bool(args.vararg)) and given.issuperset(required)


@dataclass
class Names:
    """What some code reads and binds."""

    read: set[str] = field(default_factory=set)
    bound: Counter[str] = field(default_factory=Counter)
    chains: set[str] = field(default_factory=set)  # such as `config.limit`
    attributes: set[str] = field(default_factory=set)  # read from anything
    members: set[str] = field(default_factory=set)  # assigned to anything
    calls: dict[str, list[ast.Call]] = field(default_factory=dict)  # by the callee's last name
    imports: list[Import] = field(default_factory=list)


def names_in(nodes: Iterable[ast.AST]) -> Names:
    names = Names()
    for node in (each for top in nodes for each in ast.walk(top)):
        if isinstance(node, ast.Name):
            if isinstance(node.ctx, ast.Store):
                names.bound[node.id] += 1
            else:
                names.read.add(node.id)
        elif isinstance(node, ast.Attribute):
            (names.members if isinstance(node.ctx, ast.Store) else names.attributes).add(node.attr)
            names.chains.update(filter(None, [dotted(node)]))
        elif isinstance(node, ast.Call):
            called = getattr(node.func, "attr", None) or getattr(node.func, "id", "")
            names.calls.setdefault(called, []).append(node)
        elif isinstance(node, Definition | Import):
            names.bound.update(bound_by(node))
            names.imports += [node] if isinstance(node, Import) else []
        elif isinstance(node, ast.arg):
            names.bound[node.arg] += 1
        elif isinstance(node, ast.ExceptHandler) and node.name:
            names.bound[node.name] += 1
        elif isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
            names.read.add(node.target.id)
    return names
