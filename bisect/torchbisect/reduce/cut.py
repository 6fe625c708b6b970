"""One way to make a script smaller, what a pass has to go by, and making several cuts at once."""

import ast
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from torchbisect.plumbing.imports import dotted
from torchbisect.reduce import tree as trees
from torchbisect.reduce.facts import Facts, Vocabulary
from torchbisect.reduce.numbers import RESULT, is_compared
from torchbisect.reduce.script import Launch, Script
from torchbisect.reduce.tidy import Tidier
from torchbisect.reduce.tree import BrokenError, Definition, Function, ReadOnlyChanges, uid, walk

# What it is worth, in nodes, to be rid of a line that touches a file, or of a loop's later rounds
EFFECT_WORTH, ROUNDS_WORTH = 150, 60


@dataclass(frozen=True, eq=False)
class Cut:
    target: Hashable  # with its pass, this names it from one script to the next
    changes: ReadOnlyChanges
    chance: float  # a guess that the finding survives it
    first: Sequence[ast.stmt] = ()  # to add after the imports...
    last: Sequence[ast.stmt] = ()  # ...and at the end, before a check that stands there
    relaunch: Callable[[Launch], Launch] | None = None
    worth: float = 0.0  # beside the nodes that it saves. With any, it may add nodes
    replaces_data: bool = False


class Subject:
    """The script as a pass sees it."""

    def __init__(
        self, script: Script, facts: Facts, vocabulary: Vocabulary, keeps_numbers: bool
    ) -> None:
        self.keeps_numbers = keeps_numbers
        self.script, self.facts, self.vocabulary = script, facts, vocabulary
        self.names = script.names
        self._weights: dict[ast.AST, float] = {}
        self._methods = {v.name for v in self.names.stores if isinstance(v.scope, ast.ClassDef)}
        self._effects = {each.statements[0] for each in facts.effects if each.statements}

    @cached_property
    def needed(self) -> set[ast.AST]:
        """The statements on the way to the failure, and all that they stand in."""
        check = [] if self.script.check is None else [self.script.check]
        return self.script.holders(self.script.path.union(check))

    def nodes(self) -> Iterator[ast.AST]:
        return (node for node in self.names.nodes if node not in self.script.fixed)

    def statements(self) -> Iterator[ast.stmt]:
        return (node for node in self.nodes() if isinstance(node, ast.stmt))

    def expressions(self) -> Iterator[ast.expr]:
        for node in self.nodes():
            if isinstance(node, ast.expr) and isinstance(
                getattr(node, "ctx", None), ast.Load | None
            ):
                yield node

    def is_on_path(self, node: ast.AST) -> bool:
        """Whether the failure may come from within this expression's own calls."""
        statement = self.names.statement(node)
        calls = [each for each in walk(node) if isinstance(each, ast.Call)]
        is_whole = bool(calls) and node is getattr(statement, "value", None)
        callees = (each.func for each in calls)
        may_be_own = not all(self.names.imported_as(f) or self.names.is_builtin(f) for f in callees)
        return uid(statement) in self.script.path and (is_whole or may_be_own)

    def has_effect(self, statement: ast.stmt) -> bool:
        return uid(statement) in self._effects

    def defined(self, node: ast.AST) -> Definition | None:
        """The script's own function or class that a name stands for."""
        store = self.names.only_store(node)
        return store if isinstance(store, Definition) else None

    def effects_gone(self, cut: Script) -> float:
        """The worth of the lines that touch a file, and that this other script lacks."""
        return EFFECT_WORTH * len((self._effects & self.script.by_id.keys()) - cut.by_id.keys())

    def is_own_method(self, node: ast.AST) -> bool:
        return isinstance(node, ast.Attribute) and node.attr in self._methods

    def is_field(self, statement: ast.stmt) -> bool:
        return isinstance(self.names.parent[statement], ast.ClassDef)

    def free_name(self, wanted: str) -> str:
        return trees.free_name(wanted, (each.name for each in self.names.variable.values()))

    def gain(self, cut: Cut) -> float:
        """Roughly how many nodes it saves, with those that are then no longer needed."""
        old = sum(self.weight(self.script.by_id[each]) for each in cut.changes)
        new = (*cut.first, *cut.last, *(node for nodes in cut.changes.values() for node in nodes))
        return cut.worth + old - sum(map(self.weight, new))

    def weight(self, node: ast.AST) -> float:
        """Its size, with a share of whatever defines the names that it reads."""
        if node not in self._weights:
            self._weights[node] = 0.0  # for a definition that leads back to itself
            own = trees.own_size(node) + EFFECT_WORTH * (uid(node) in self._effects)
            self._weights[node] = (
                own + self._share(node) + sum(map(self.weight, trees.children(node)))
            )
        return self._weights[node]

    def _share(self, node: ast.AST) -> float:
        names = self.names
        if not isinstance(getattr(node, "ctx", None), ast.Load) or node not in names.parent:
            return 0.0
        if isinstance(node, ast.Attribute):
            uses = names.attributes[node.attr]
            stores: Sequence[ast.AST] = [use for use in uses if isinstance(use.ctx, ast.Store)]
            readers = len(uses) - len(stores)
        elif isinstance(node, ast.Name):
            stores, readers = names.stores.get(names.variable[node], []), len(names.readers(node))
        else:
            return 0.0
        setters = {names.statement(store) for store in stores if not isinstance(store, ast.arg)}
        own = (each for each in setters if isinstance(each, Definition) or not trees.blocks(each))
        return sum(map(self.weight, own)) / readers

    def is_computed(self, node: ast.AST, seen: frozenset[ast.AST] = frozenset()) -> bool:
        """Whether it comes from the elements of a tensor, so that the bug may change it."""
        if isinstance(node, ast.Attribute) and node.attr in ("shape", "size", "dtype", "device"):
            return False
        if self.facts.kind(node) in ("tensor", "data"):
            return True
        if isinstance(node, ast.Name) and node not in seen:
            stores = self.names.stores.get(self.names.variable[node], ())
            setters = (self.names.statement(s) for s in stores if isinstance(s, ast.Name))
            values = (getattr(setter, "value", None) for setter in setters)
            return any(value and self.is_computed(value, seen | {node}) for value in values)
        return any(self.is_computed(child, seen) for child in trees.children(node))

    def has_own_gradient(self, node: ast.AST) -> bool:
        """Whether it is in an autograd function, whose backward must go on fitting its forward."""
        owners = (up for up in self.names.ancestors(node) if isinstance(up, ast.ClassDef))
        return any(dotted(base).endswith("Function") for up in owners for base in up.bases)

    def function_of(self, node: ast.AST) -> Function | None:
        return next((up for up in self.names.ancestors(node) if isinstance(up, Function)), None)


def reach(cut: Cut, script: Script) -> set[int]:
    """The nodes that it changes or removes. Two cuts can be made together if they share none."""
    old = {uid(node) for each in cut.changes for node in walk(script.by_id[each])}
    kept = {uid(node) for nodes in cut.changes.values() for node in walk(*nodes)}
    return (old - kept) | set(cut.changes)


def made(
    script: Script, cuts: Sequence[Cut], tidier: Tidier, *, keeps_calls: bool
) -> Script | None:
    """The script after these cuts. None if it is then no Python, or has lost its check."""
    changes = {node: new for cut in cuts for node, new in cut.changes.items()}
    tree = trees.after_imports(script.tree, [each for cut in cuts for each in cut.first])
    end = len(tree.body) - (uid(tree.body[-1]) == script.check)
    tree.body[end:end] = [each for cut in cuts for each in cut.last]
    launch = script.launch
    for relaunch in filter(None, (cut.relaunch for cut in cuts)):
        launch = relaunch(launch)
    try:
        tree = tidier.tidied(trees.rebuilt(tree, changes), keeps_calls=keeps_calls)
        result = replace(script, tree=tree, launch=launch)
        trees.check_syntax(result.text)
    except (BrokenError, SyntaxError):
        return None
    if script.check is not None and script.check not in result.by_id:
        return None
    if is_compared(script) and RESULT not in map(dotted, result.condition):
        return None  # the assertion will read it by that name
    return result
