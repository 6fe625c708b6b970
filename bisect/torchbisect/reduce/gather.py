"""Joins a program's own modules into one, in the order in which Python runs them.

Names stay as they are, unless two modules use one for different things.
"""

import ast
import builtins
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.util import resolve_name
from typing import NamedTuple

from torchbisect.plumbing.imports import dotted, parse_python
from torchbisect.reduce import tree as trees
from torchbisect.reduce.names import Names, Variable, bound_name
from torchbisect.reduce.tree import Definition, Function, Import, uid, updated, walk

MAIN = "__main__"
START = "FIRST_FOLDER"  # a constant of the script, from which each `__file__` is found


class Source(NamedTuple):
    path: str  # from the working folder
    text: bytes
    package: str = ""  # of its relative imports


class Thing(NamedTuple):
    """What a global name stands for."""

    module: str  # that defines it, or the dotted name of what was imported from elsewhere
    name: str = ""  # none: the module itself
    is_external: bool = False


class Gathered(NamedTuple):
    tree: ast.Module
    places: dict[tuple[str, int], int]  # by a file's own name and a line: its statement's ID


def gather(sources: Mapping[str, Source]) -> Gathered:
    """`sources` are by the modules' names, with `__main__`. Raises SyntaxError."""
    return _Gathering(sources).gathered()


@dataclass
class _Module:
    name: str
    source: Source
    names: Names
    changes: dict[int, list[ast.AST]] = field(default_factory=dict)

    @property
    def statements(self) -> list[ast.stmt]:
        return self.names.tree.body


class _Gathering:
    def __init__(self, sources: Mapping[str, Source]) -> None:
        self._sources = sources
        # A folder without an `__init__.py` is a package too.
        self._local = {up for name in sources for up in _with_parents(name)} - {MAIN}
        self._modules: dict[str, _Module] = {}
        for name in sorted(sources, key=lambda name: name != MAIN):
            self._module(name)
        self._uses: dict[Thing, list[tuple[_Module, ast.AST]]] = defaultdict(list)
        self._as_values: dict[str, None] = {}  # the modules that the script needs as objects
        self._asked: set[tuple[str, str]] = set()
        self._final: dict[Thing, str] = {}
        self._begun: set[str] = set()
        self._deferred: list[str] = []
        self._body: list[ast.stmt] = []

    def gathered(self) -> Gathered:
        modules = list(self._modules.values())
        calls = {trees.called_name(node) for each in modules for node in each.names.nodes}
        is_dynamic = not calls.isdisjoint(("import_module", "__import__"))
        for module in modules:
            self._find_uses(module)
        if is_dynamic:
            self._as_values |= dict.fromkeys(name for name in self._sources if name != MAIN)
            self._deferred += self._as_values
        self._choose_names()
        for module in modules:
            self._rewrite(module)
        self._emit(MAIN)
        places = {
            (module.source.path.rpartition("/")[2], line): uid(node)
            for module in modules
            for node in module.names.nodes
            if isinstance(node, ast.stmt)
            for line in range(node.lineno, (node.end_lineno or 0) + 1)
        }
        if any(dotted(node) == "__file__" for each in modules for node in each.names.nodes):
            self._body[:0] = trees.statements(f"import os\n{START} = os.getcwd()")
        if self._as_values:
            self._body += trees.statements("import sys\nimport types")
        return Gathered(_with_imports_first(self._body), places)

    def _module(self, name: str) -> _Module:
        if name not in self._modules:
            source = self._sources[name]
            try:
                tree = parse_python(source.text)
            except SyntaxError as error:
                raise SyntaxError(f"{source.path}: {error}") from None
            self._modules[name] = module = _Module(name, source, Names(tree))
            self._expand_stars(module)
        return self._modules[name]

    def _expand_stars(self, module: _Module) -> None:
        for node in module.names.nodes:
            is_star = isinstance(node, ast.ImportFrom) and node.names[0].name == "*"
            if is_star and (origin := self._origin(module, node)) in self._sources:
                assert isinstance(node, ast.ImportFrom)
                node.names = list(map(ast.alias, _exported(self._module(origin).names)))
                module.names = Names(module.names.tree)

    # What each name stands for

    def _origin(self, module: _Module, node: ast.AST) -> str:
        assert isinstance(node, ast.ImportFrom)
        try:
            return resolve_name("." * node.level + (node.module or ""), module.source.package)
        except ImportError:
            return ""

    def _imported(self, module: _Module, alias: ast.AST) -> Thing | None:
        """What an import's alias stands for, if that is the program's own."""
        statement = module.names.parent[alias]
        assert isinstance(alias, ast.alias)
        if isinstance(statement, ast.Import):
            name = module.names.target_of(alias)
            return Thing(name) if alias.name in self._local else None
        origin = self._origin(module, statement)
        return self._member(origin, alias.name, alias) if origin in self._local else None

    def _member(self, owner: str, name: str, asker: ast.AST | None = None) -> Thing | None:
        if module := self._modules.get(owner):
            variable = Variable(module.names.tree, name)
            stores = [
                store for store in module.names.stores.get(variable, ()) if store is not asker
            ]
            if stores and (owner, name) in self._asked:  # two modules import it from each other
                return Thing(owner, name)
            if stores:
                self._asked.add((owner, name))
                thing = self._meaning(module, variable)
                self._asked.remove((owner, name))
                return thing
        return Thing(f"{owner}.{name}") if f"{owner}.{name}" in self._local else None

    def _meaning(self, module: _Module, variable: Variable) -> Thing | None:
        """None for a function's own variable, and for a built-in."""
        names = module.names
        stores, is_global = names.stores.get(variable, []), variable.scope is names.tree
        if stores and all(isinstance(store, ast.alias) for store in stores):
            own = {self._imported(module, store) for store in stores}
            targets = {names.target_of(store) for store in stores}
            thing = next(iter(own))
            if len(own) == 1 and thing and not self._is_set_later(thing):
                return thing
            if own == {None} and len(targets) == 1 and is_global:
                return Thing(targets.pop(), variable.name, is_external=True)
        return Thing(module.name, variable.name) if stores and is_global else None

    def _is_set_later(self, thing: Thing) -> bool:
        """Whether a function gives it other values. An import of it is then only a copy."""
        if thing.is_external or thing.module not in self._modules:
            return False
        names = self._modules[thing.module].names
        stores = names.stores.get(Variable(names.tree, thing.name), ())
        return any(names.scope[store] is not names.tree for store in stores)

    def _find_uses(self, module: _Module) -> None:
        names = module.names
        for node, variable in names.variable.items():
            thing = self._meaning(module, variable)
            if isinstance(node, ast.alias) and (imported := self._imported(module, node)):
                if imported != thing:  # it becomes an assignment
                    self._use(module, ast.Name(""), imported)
                    self._use(module, node, thing)
                continue
            while thing and not thing.name:  # `package.module.name` becomes `name`
                parent = names.parent[node]
                member = isinstance(parent, ast.Attribute) and self._member(
                    thing.module, parent.attr
                )
                if not member:
                    break
                node, thing = parent, member
            self._use(module, node, thing)

    def _use(self, module: _Module, node: ast.AST, thing: Thing | None) -> None:
        if thing:
            self._uses[thing].append((module, node))
        if thing and not thing.name:
            self._as_values[thing.module] = None

    def _choose_names(self) -> None:
        taken = {name for each in self._modules.values() for name in each.names.unset()}
        taken &= set(dir(builtins))
        for thing in sorted(self._uses, key=lambda thing: not thing.is_external):
            last = thing.module.rpartition(".")[2].strip("_")
            wanted = thing.name or last
            places = [
                (m.names, m.names.scope[n]) for m, n in self._uses[thing] if n in m.names.scope
            ]
            is_hidden = any(
                names.find(scope, wanted).scope is not names.tree
                and not all(
                    isinstance(s, ast.alias) for s in names.stores[names.find(scope, wanted)]
                )
                for names, scope in places
            )
            if is_hidden or wanted in taken:
                wanted = trees.free_name(f"{last}_{thing.name or 'module'}", taken)
            self._final[thing] = wanted
            taken.add(wanted)

    # The new text

    def _rewrite(self, module: _Module) -> None:
        names, changes = module.names, module.changes
        constants = {
            "__file__": f"os.path.join({START}, {module.source.path!r})",
            "__doc__": "''",
            "__package__": repr(module.source.package),
        }
        if module.name != MAIN:
            constants["__name__"] = repr(module.name)
        for thing, uses in self._uses.items():
            for node in (node for user, node in uses if user is module and node in names.parent):
                self._rename(module, node, self._final[thing])
        for node in names.nodes:
            if isinstance(node, ast.Name) and node.id in constants and uid(node) not in changes:
                changes[uid(node)] = [trees.expression(constants[node.id])]
            elif isinstance(node, ast.Global):
                things = (self._meaning(module, Variable(names.tree, n)) for n in node.names)
                node.names = [
                    self._final[t] if t else n for t, n in zip(things, node.names, strict=True)
                ]
            elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
                changes[uid(node)] = []
            elif isinstance(node, Import):
                changes[uid(node)] = list(self._without_own(module, node))

    def _rename(self, module: _Module, node: ast.AST, name: str) -> None:
        if isinstance(node, ast.Name | ast.Attribute):
            module.changes[uid(node)] = [ast.Name(name, node.ctx)]
            scope = module.names.scope[node]
            is_assigned = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
            if is_assigned and isinstance(scope, Function):
                scope.body[:0] = trees.statements(f"global {name}")
        elif name != bound_name(node):
            vars(node)["asname" if isinstance(node, ast.alias) else "name"] = name

    def _without_own(self, module: _Module, node: Import) -> Iterator[ast.stmt]:
        """An import, as one statement for each name. The program's own need none."""
        for alias in node.names:
            imported = self._imported(module, alias)
            if imported is None:
                yield trees.duplicate(updated(node, names=[alias]))
            elif imported != self._meaning(module, module.names.variable[alias]):
                yield from trees.statements(f"{bound_name(alias)} = {self._final[imported]}")

    def _emit(self, name: str) -> None:
        if name in self._begun:
            return
        self._begun.add(name)
        if module := self._modules.get(name):
            for statement in module.statements:
                self._emit_imports_of(module, statement)
                # What a function imports is there by the time that anything may call it.
                while (
                    name == MAIN
                    and self._deferred
                    and not isinstance(statement, Definition | Import)
                ):
                    for each in _with_parents(self._deferred.pop(0)):
                        self._emit(each)
                holder = updated(module.names.tree, body=[statement])
                self._body += trees.rebuilt(holder, module.changes).body
        if name in self._as_values:
            self._emit_as_value(name, module)

    def _emit_imports_of(self, module: _Module, statement: ast.stmt) -> None:
        for node in walk(statement):
            if isinstance(node, Import):
                origin = (
                    f"{self._origin(module, node)}." if isinstance(node, ast.ImportFrom) else ""
                )
                wanted = [up for alias in node.names for up in _with_parents(origin + alias.name)]
                own = [name for name in wanted if name in self._local]
                if any(isinstance(up, Function) for up in module.names.ancestors(node)):
                    self._deferred += own
                else:
                    for name in own:
                        self._emit(name)

    def _emit_as_value(self, name: str, module: _Module | None) -> None:
        members = {}
        for member in _globals(module.names) if module else ():
            if (thing := self._member(name, member)) in self._final and thing.name:
                members[member] = self._final[thing]
        targets = f"sys.modules[{name!r}]"
        if Thing(name) in self._final:
            targets += f" = {self._final[Thing(name)]}"
        listed = ", ".join(f"{member}={final}" for member, final in members.items())
        self._body += trees.statements(f"{targets} = types.SimpleNamespace({listed})")


def _with_parents(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[: n + 1]) for n in range(len(parts))]


def _globals(names: Names) -> list[str]:
    """Those that its top level always sets."""
    return [
        variable.name
        for variable, stores in names.stores.items()
        if variable.scope is names.tree
        and any(names.parent[names.statement(store)] is names.tree for store in stores)
    ]


def _exported(names: Names) -> list[str]:
    """Those that `import *` gives."""
    for store in names.stores.get(Variable(names.tree, "__all__"), ()):
        with suppress(ValueError, AttributeError):
            return list(ast.literal_eval(vars(names.parent[store])["value"]))
    return [
        each.name for each in names.stores if each.scope is names.tree and each.name[0] not in "_*"
    ]


def _with_imports_first(body: list[ast.stmt]) -> ast.Module:
    imports = {ast.unparse(each): each for each in body if isinstance(each, Import)}
    ordered = sorted(imports, key=lambda text: not text.startswith("from __future__"))
    rest = [each for each in body if not isinstance(each, Import)]
    return ast.Module([*map(imports.__getitem__, ordered), *rest], [])
