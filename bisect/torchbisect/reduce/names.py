"""Which variable each name of a tree means, and where each is set and read."""

import ast
import builtins
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from torchbisect.reduce.tree import Comprehension, Definition, Function, Import, children, walk


class Variable(NamedTuple):
    scope: ast.AST
    name: str


def bound_name(node: ast.AST) -> str | None:
    """The name that the node itself gives a value."""
    if isinstance(node, ast.Name):
        return node.id if isinstance(node.ctx, ast.Store) else None
    if isinstance(node, ast.alias):
        return node.asname or node.name.partition(".")[0]
    if isinstance(node, ast.arg):
        return node.arg
    if isinstance(node, Definition | ast.ExceptHandler | ast.MatchAs | ast.MatchStar):
        return node.name
    return None


def parameters(function: Function | ast.Lambda) -> list[ast.arg]:
    own = function.args
    return [*own.posonlyargs, *own.args, *own.kwonlyargs, *filter(None, [own.vararg, own.kwarg])]


class Names:
    def __init__(self, tree: ast.Module) -> None:
        self.tree = tree
        self.nodes: list[ast.AST] = []  # as `walk` gives them
        self.parent: dict[ast.AST, ast.AST] = {}
        self.scope: dict[ast.AST, ast.AST] = {}  # in which each node is evaluated
        self.variable: dict[ast.AST, Variable] = {}  # of each node that sets or reads one
        self.stores: dict[Variable, list[ast.AST]] = defaultdict(list)
        self.loads: dict[Variable, list[ast.Name]] = defaultdict(list)
        self.attributes: dict[str, list[ast.Attribute]] = defaultdict(list)
        self._own: dict[ast.AST, set[str]] = defaultdict(set)
        self._declared: dict[Variable, ast.Global | ast.Nonlocal] = {}
        self._visit(tree, tree)
        for node in self.nodes:
            if name := bound_name(node):
                self.variable[node] = self.find(self.scope[node], name)
                self.stores[self.variable[node]].append(node)
            elif isinstance(node, ast.Name):
                self.variable[node] = self.find(self.scope[node], node.id)
                self.loads[self.variable[node]].append(node)
            elif isinstance(node, ast.Attribute):
                self.attributes[node.attr].append(node)

    def _visit(self, node: ast.AST, scope: ast.AST) -> None:
        self.nodes.append(node)
        self.scope[node] = scope
        if isinstance(node, ast.Global | ast.Nonlocal):
            self._declared.update({Variable(scope, name): node for name in node.names})
        for child in children(node):
            self.parent[child] = node
            self._visit(child, self._scope_for(child, node, scope))
        if name := bound_name(node):
            self._own[scope].add(name)

    def _scope_for(self, child: ast.AST, node: ast.AST, scope: ast.AST) -> ast.AST:
        """Defaults, decorators, bases and a comprehension's first iterable lie outside."""
        if isinstance(node, Definition):
            return node if isinstance(child, ast.stmt) else scope
        if isinstance(node, ast.Lambda):
            return node if child is node.body else scope
        if isinstance(node, ast.arguments) and isinstance(child, ast.arg):
            return self.parent[node]
        if isinstance(node, ast.arg):
            return self.scope[scope]
        if isinstance(node, ast.comprehension) and child is node.iter:
            assert isinstance(scope, Comprehension)
            return self.scope[scope] if node is scope.generators[0] else scope
        return node if isinstance(node, Comprehension) else scope

    def find(self, scope: ast.AST, name: str) -> Variable:
        """What the name means there. One that nothing sets counts as the module's."""
        first = scope
        while scope is not self.tree:
            declared = self._declared.get(Variable(scope, name))
            is_visible = scope is first or not isinstance(scope, ast.ClassDef)
            if isinstance(declared, ast.Global):
                break
            if is_visible and not declared and name in self._own[scope]:
                return Variable(scope, name)
            scope = self.scope[scope]
        return Variable(self.tree, name)

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        while node in self.parent:
            node = self.parent[node]
            yield node

    def statement(self, node: ast.AST) -> ast.stmt:
        """The innermost that holds the node, or is it."""
        while not isinstance(node, ast.stmt):
            node = self.parent[node]
        return node

    def block(self, statement: ast.stmt) -> list[ast.stmt]:
        fields = (value for _, value in ast.iter_fields(self.parent[statement]))
        return next(value for value in fields if isinstance(value, list) and statement in value)

    def only_store(self, node: ast.AST) -> ast.AST | None:
        """What sets the node's variable, if only one thing does."""
        stores = self.stores.get(self.variable[node], []) if node in self.variable else []
        return stores[0] if len(stores) == 1 else None

    def readers(self, node: ast.AST) -> list[ast.Name]:
        return self.loads.get(self.variable[node], [])

    def is_global(self, node: ast.AST) -> bool:
        return self.variable[node].scope is self.tree

    def imported_as(self, node: ast.AST) -> str:
        """The full dotted name, if the node only names something that was imported."""
        if isinstance(node, ast.Attribute):
            return (owner := self.imported_as(node.value)) and f"{owner}.{node.attr}"
        stores = self.stores.get(self.variable[node], []) if isinstance(node, ast.Name) else []
        if not stores or not all(isinstance(store, ast.alias) for store in stores):
            return ""
        return self.target_of(stores[0])

    def is_builtin(self, node: ast.AST) -> bool:
        if not isinstance(node, ast.Name):
            return False
        return hasattr(builtins, node.id) and not self.stores.get(self.variable[node])

    def target_of(self, alias: ast.AST) -> str:
        """The dotted name of what an import's alias stands for."""
        statement = self.parent[alias]
        assert isinstance(alias, ast.alias) and isinstance(statement, Import)
        if isinstance(statement, ast.ImportFrom):
            return f"{statement.module}.{alias.name}"
        return alias.name if alias.asname else alias.name.partition(".")[0]

    def unset(self) -> set[str]:
        """The names that are read or added to, and never given a value, such as the built-ins."""

        def is_set(variable: Variable) -> bool:
            stores = self.stores.get(variable, ())
            return any(not isinstance(self.parent[store], ast.AugAssign) for store in stores)

        return {each.name for each in (*self.loads, *self.stores) if not is_set(each)}

    def words_in(self, scope: ast.AST) -> set[str]:
        """The names that a new variable of this scope must not have."""
        own = (node for node in walk(scope) if node in self.variable)
        if scope is self.tree:
            own = (node for node in own if self.is_global(node))
        return {self.variable[node].name for node in own}
