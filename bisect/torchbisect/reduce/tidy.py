"""What follows from a cut: code goes that can no longer run, or that nothing needs now.

It costs no trial of its own. What was unused before the cut stays, since it may be there for its
effect, and only a trial can tell.
"""

import ast
import builtins
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torchbisect.plumbing.imports import dotted
from torchbisect.reduce import calls
from torchbisect.reduce import tree as trees
from torchbisect.reduce.facts import Facts
from torchbisect.reduce.names import Names
from torchbisect.reduce.script import MODULES, SWITCH, Script, is_seeding, with_imports
from torchbisect.reduce.tree import BrokenError, Changes, Definition, Function, Import, uid, walk

_OPERATORS: dict[type[ast.AST], Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Is: operator.is_,
    ast.IsNot: operator.is_not,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.FloorDiv: operator.floordiv,
}


class Tidier:
    """Tidies the cuts of one script."""

    def __init__(self, script: Script, facts: Facts) -> None:
        self._script, self._facts = script, facts
        names = script.names
        built_in = set(dir(builtins)) - {each.name for each in names.stores}
        self._may_be_unset = names.unset().union(built_in, MODULES)
        self._members = _members(names)
        self._idle = {uid(node) for node in _unused(names)}
        self._needed = {uid(node) for node in script.holders(script.path)}

    def tidied(self, tree: ast.Module, *, keeps_calls: bool = False) -> ast.Module:
        """`tree` is a copy, and is used up. Raises BrokenError."""
        nodes = math.inf
        while True:
            tree = _Folding().visit(tree)
            names = Names(tree)
            if len(names.nodes) >= nodes:  # so that it always ends
                raise BrokenError
            nodes = len(names.nodes)
            changes = self._without_lost(names) or self._without_unused(names, keeps_calls)
            if not changes:
                return with_imports(_in_order(tree, self._script))
            tree = trees.rebuilt(tree, changes)

    def _without_lost(self, names: Names) -> Changes:
        """Whatever reads a variable or an attribute that nothing sets any more."""
        gone = names.unset() - self._may_be_unset
        lost: list[ast.AST] = [
            node
            for variable in (*names.loads, *names.stores)
            if variable.name in gone and _is_unset(names.stores.get(variable, []), names)
            for node in (*names.loads.get(variable, ()), *names.stores.get(variable, ()))
        ]
        for name in self._members - _members(names):
            own = names.attributes.get(name, ())
            lost += [node for node in own if dotted(node.value) == "self"]
        changes: Changes = {}
        for node in lost:
            part = _least_that_can_go(node, names)
            if uid(part) in self._needed or isinstance(part, ast.Return):
                raise BrokenError
            changes[uid(part)] = []
        return changes

    def _without_unused(self, names: Names, keeps_calls: bool) -> Changes:
        changes: Changes = {}
        for node in _unused(names):
            value = getattr(node, "value", None)
            if uid(node) in self._idle:
                continue
            is_kept = keeps_calls or uid(node) in self._needed
            if not (value and is_kept and trees.has(ast.Call, value)):
                changes[uid(node)] = []
            elif not isinstance(node, ast.Expr):
                changes[uid(node)] = [trees.in_place_of(node, ast.Expr(value))]
        return changes or self._without_parameters(names, keeps_calls)

    def _without_parameters(self, names: Names, keeps_calls: bool) -> Changes:
        changes: Changes = {}
        for function in (node for node in names.nodes if isinstance(node, Function)):
            if function.name in calls.CALLED_AS_INSTANCE:
                continue
            sites = calls.calls_of(function, names, self._facts)
            if sites and (unread := calls.unread_parameters(function, names)):
                given = (calls.bound(function, site, names) or {} for site in sites)
                dropped = [each[p] for each in given for p in unread if p in each]
                if not (keeps_calls and trees.has(ast.Call, *dropped)):
                    changes |= calls.without_parameters(function, unread, sites, names)
        return changes


def _is_unset(stores: list[ast.AST], names: Names) -> bool:
    return all(isinstance(names.parent[store], ast.AugAssign) for store in stores)


def _members(names: Names) -> set[str]:
    """The attributes that the script's classes define."""
    found = {name for name, uses in names.attributes.items() if any(map(_is_stored, uses))}
    found |= {each.name for each in names.stores if isinstance(each.scope, ast.ClassDef)}
    return found | set(filter(None, map(registered_name, names.nodes)))


def _is_stored(node: ast.AST) -> bool:
    return isinstance(getattr(node, "ctx", None), ast.Store)


def registered_name(node: ast.AST) -> str | None:
    """The attribute that a statement gives a module by `register_buffer` or its like."""
    match node:
        case ast.Expr(
            ast.Call(ast.Attribute(ast.Name("self"), method), [ast.Constant(str(name)), _, *_])
        ):
            return name if method.startswith("register_") else None
    return None


def _least_that_can_go(node: ast.AST, names: Names) -> ast.AST:
    for parent in names.ancestors(node):
        is_optional = isinstance(node, ast.stmt | ast.keyword | ast.withitem | ast.ExceptHandler)
        is_listed = isinstance(parent, ast.List | ast.Dict) and node not in getattr(
            parent, "keys", ()
        )
        if is_optional or is_listed or node in getattr(parent, "decorator_list", ()):
            break
        node = parent
    return node


def _unused(names: Names) -> Iterator[ast.AST]:
    """The statements that only define what nothing else reads."""
    read = {name for name, uses in names.attributes.items() if not all(map(_is_stored, uses))}
    read |= {str(node.value) for node in names.nodes if isinstance(node, ast.Constant)}  # getattr
    hints = (
        getattr(node, field, None) for node in names.nodes for field in ("annotation", "returns")
    )
    has_hints = any(hints)
    for node in names.nodes:
        targets: Sequence[ast.AST] = ()
        if isinstance(node, ast.ImportFrom) and node.module == "__future__":
            yield from () if has_hints else [node]
        elif isinstance(node, Import) and node.names[0].name != "*":
            targets = node.names
        elif isinstance(node, Definition):
            targets = [node]
        elif isinstance(node, ast.Assign):
            targets = node.targets
        elif isinstance(node, ast.AugAssign | ast.AnnAssign):
            targets = [node.target]
        elif (name := registered_name(node)) and not names.attributes.get(name):
            yield node
        if targets and all(_is_unread(target, names, read) for target in targets):
            yield node
        for block in trees.blocks(node):
            yield from _overwritten(block, names)


def _is_unread(target: ast.AST, names: Names, attributes_read: set[str]) -> bool:
    if isinstance(target, ast.Tuple | ast.List):
        return all(_is_unread(each, names, attributes_read) for each in target.elts)
    if isinstance(target, ast.Attribute):
        return dotted(target.value) == "self" and target.attr not in attributes_read
    if target not in names.variable:
        return False
    scope, name = variable = names.variable[target]
    if name == SWITCH:  # a later cut may bring it a reader
        return False
    if isinstance(scope, ast.ClassDef):
        is_named = name in attributes_read or names.readers(target) or name.startswith("__")
        is_librarys = name in (*calls.CALLED_AS_INSTANCE, "backward")
        return isinstance(target, Function) and not (is_named or is_librarys)
    # `total = total + x` reads it only to set it again.
    plain = (store for store in names.stores[variable] if isinstance(store, ast.Name))
    setters = {names.parent[store] for store in plain}
    setters = {each for each in setters if isinstance(each, ast.Assign | ast.AugAssign)}
    return all(names.statement(reader) in setters for reader in names.readers(target))


def _overwritten(block: list[ast.stmt], names: Names) -> Iterator[ast.stmt]:
    """The assignments whose variable is set again before anything reads it."""
    dead: set[str] = set()
    for statement in reversed(block):
        match statement:
            case ast.Assign([ast.Name() as target]) | ast.AugAssign(ast.Name() as target):
                if target.id in dead:
                    yield statement
                    continue
                scope = names.scope[statement]
                is_local = all(names.scope[reader] is scope for reader in names.readers(target))
                if is_local and isinstance(statement, ast.Assign):
                    dead.add(target.id)
            case _ if not isinstance(statement, ast.Assign | ast.Expr):
                dead.clear()
        if dead:
            dead -= {n.id for n in walk(statement) if isinstance(n, ast.Name) and not _is_stored(n)}


def _draws(tree: ast.Module) -> bool:
    words = (getattr(node, "attr", None) or getattr(node, "id", "") for node in walk(tree))
    return any(word.startswith("rand") or word in ("nn", "Linear", "dropout") for word in words)


def _in_order(tree: ast.Module, before: Script) -> ast.Module:
    """The imports first, each once, and then the seed if the script has come to draw numbers."""
    imports = {ast.unparse(each): each for each in tree.body if isinstance(each, Import)}
    rest = [each for each in tree.body if not isinstance(each, Import) and not is_seeding(each)]
    seed = [each for each in tree.body if is_seeding(each)][:1]
    if "torch" in before.text and _draws(tree):
        rest[:0] = seed or trees.statements("torch.manual_seed(0)")
    return trees.updated(tree, body=[*imports.values(), *rest])


class _Folding(ast.NodeTransformer):
    """Works out what is constant, and mends the statements that have lost a part."""

    def generic_visit(self, node: ast.AST) -> ast.AST:
        super().generic_visit(node)
        for block in trees.blocks(node):
            ends = (n for n, each in enumerate(block) if isinstance(each, ast.Return | ast.Raise))
            block[:] = [
                s for s in block[: next(ends, len(block)) + 1] if not isinstance(s, ast.Pass)
            ]
        if getattr(node, "body", None) == [] and not isinstance(node, ast.Module):
            vars(node)["body"] = trees.statements("pass")
        return node

    def visit(self, node: ast.AST) -> Any:
        self.generic_visit(node)
        if isinstance(node, ast.stmt):
            return _folded_statement(node)
        return _folded(node)


def _is_empty(block: list[ast.stmt]) -> bool:
    return all(isinstance(each, ast.Pass) for each in block)


def _folded_statement(node: ast.stmt) -> list[ast.stmt]:
    match node:
        case ast.If(ast.Constant(value), body, orelse):
            return body if value else orelse
        case ast.If(test, body, orelse) if _is_empty(body) and orelse:
            node.test, node.body, node.orelse = trees.expression("not _0", test), orelse, []
        case ast.If() | ast.For() | ast.While() | ast.With() if _is_empty(node.body):
            return []
        case ast.Expr(ast.List(parts) | ast.Tuple(parts)) if not trees.has(ast.Starred, *parts):
            calling = [part for part in parts if trees.has(ast.Call, part)]
            own = [ast.Expr(part) for part in calling]
            return [trees.in_place_of(node, own[0]), *own[1:]] if own else []
        case ast.With([], body):
            return body
        case ast.Try(body, [], orelse, []):
            return body + orelse
        case ast.Expr(value) if not trees.has(
            ast.Call
            | ast.Yield
            | ast.YieldFrom
            | ast.Await
            | ast.NamedExpr
            | ast.Subscript
            | ast.BinOp,
            value,
        ):
            return []
        case ast.Assign([target], value) if ast.unparse(target) == ast.unparse(value):
            return []
        case ast.Assign([ast.Tuple(targets)], ast.Tuple(values) | ast.List(values)):
            return _one_by_one(targets, values) or [node]
        case ast.FunctionDef(
            name="__init__", body=[only], args=ast.arguments(args=[_], vararg=None)
        ):
            return [] if ast.unparse(only) in ("pass", "super().__init__()") else [node]
    return [node]


def _one_by_one(targets: list[ast.expr], values: list[ast.expr]) -> list[ast.stmt]:
    if len(targets) != len(values) or trees.has(ast.Starred, *targets, *values):
        return []
    pairs = [
        (t, v) for t, v in zip(targets, values, strict=True) if ast.unparse(t) != ast.unparse(v)
    ]
    read = {dotted(node) for _, value in pairs for node in walk(value)}
    if not read.isdisjoint(ast.unparse(target) for target, _ in pairs):
        return []
    return [s for pair in pairs for s in trees.statements("_0 = _1", *pair)]


def _folded(node: ast.AST) -> ast.AST:
    match node:
        case ast.IfExp(ast.Constant(value), body, orelse):
            return body if value else orelse
        case ast.UnaryOp(ast.Not(), ast.Constant(value)):
            return ast.Constant(not value)
        case ast.UnaryOp(ast.Not(), ast.UnaryOp(ast.Not(), ast.Compare() as comparison)):
            return comparison
        case ast.BoolOp(op, [ast.Constant(value) as first, *rest]):
            if bool(value) == isinstance(op, ast.Or):
                return first
            return _folded(ast.BoolOp(op, rest)) if rest[1:] else rest[0]
        case ast.BinOp(ast.Constant(int(a)), op, ast.Constant(int(b))) if (
            type(op) in _OPERATORS and b
        ):
            return trees.expression(repr(_OPERATORS[type(op)](a, b)))
        case ast.Compare(ast.Constant(a), [op], [ast.Constant(b)]) if type(op) in _OPERATORS:
            is_ordered = isinstance(a, int | float) and isinstance(b, int | float)
            if is_ordered or isinstance(op, ast.Eq | ast.NotEq | ast.Is | ast.IsNot):
                return ast.Constant(_OPERATORS[type(op)](a, b))
        case ast.Subscript(container, ast.Constant(key), ast.Load()):
            return _items(container).get(key, node)
        case ast.Call(ast.Name("super"), [ast.Name(), ast.Name("self")]):
            return trees.updated(node, args=[])
        case ast.Call():
            return _spelled_out(node)
    return node


def _items(node: ast.expr) -> dict[object, ast.expr]:
    """Of a literal container whose keys are all plain."""
    if isinstance(node, ast.Tuple | ast.List) and not trees.has(ast.Starred, node):
        return dict(enumerate(node.elts))
    if isinstance(node, ast.Dict) and all(isinstance(key, ast.Constant) for key in node.keys):
        return {vars(key)["value"]: item for key, item in zip(node.keys, node.values, strict=True)}
    return {}


def _spelled_out(call: ast.Call) -> ast.Call:
    """`f(*(a, b), **{"c": d})` as `f(a, b, c=d)`."""
    args: list[ast.expr] = []
    for arg in call.args:
        is_spread = isinstance(arg, ast.Starred) and isinstance(arg.value, ast.Tuple | ast.List)
        args += vars(arg)["value"].elts if is_spread else [arg]
    keywords: list[ast.keyword] = []
    for keyword in call.keywords:
        items = _items(keyword.value) if keyword.arg is None else {}
        is_plain = keyword.arg is None and len(items) == len(getattr(keyword.value, "keys", [0]))
        if is_plain and all(str(key).isidentifier() for key in items):
            keywords += [ast.keyword(str(key), value) for key, value in items.items()]
        else:
            keywords.append(keyword)
    call.args, call.keywords = args, keywords
    return call
