"""A script that is being cut down: its tree, how it is launched, and what must stay in it."""

import ast
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from torchbisect.reduce import tree as trees
from torchbisect.reduce.names import Names
from torchbisect.reduce.tree import uid, walk

SWITCH = "FAILING"  # a constant of the script, which picks the cell if the good side is another
OUTPUT = "output"  # the folder that stands for `$BISECT_OUT`, and for any other outside its own


class Setting(NamedTuple):
    """An environment variable. None: it is unset."""

    name: str
    failing: str | None
    passing: str | None  # in the good side's cell


class Launch(NamedTuple):
    ranks: int | None = None  # None: plain Python
    variables: tuple[Setting, ...] = ()
    is_alone: bool = False  # it runs in an empty folder

    def environment(self, *, is_failing: bool = True) -> dict[str, str]:
        values = (
            (each.name, each.failing if is_failing else each.passing) for each in self.variables
        )
        return {name: value for name, value in values if value is not None}


class Invocation(NamedTuple):
    """What one cell gives the program."""

    arguments: Sequence[str]
    variables: Mapping[str, str]
    ranks: int | None

    @property
    def launch(self) -> Launch:
        return Launch(
            self.ranks, tuple(Setting(n, text, text) for n, text in self.variables.items())
        )


@dataclass(frozen=True, eq=False)
class Script:
    tree: ast.Module
    launch: Launch = Launch()  # noqa: RUF009 - it is immutable
    check: int | None = None  # the statement by which the script itself judges, if it has one
    path: frozenset[int] = frozenset()  # the statements of its last traceback
    hints: frozenset[int] = frozenset()  # those that the finding points at

    @property
    def is_alone(self) -> bool:
        return self.launch.is_alone

    @cached_property
    def text(self) -> str:
        return ast.unparse(self.tree) + "\n"

    @cached_property
    def names(self) -> Names:
        return Names(self.tree)

    @cached_property
    def by_id(self) -> dict[int, ast.AST]:
        return {uid(node): node for node in self.names.nodes}

    @cached_property
    def size(self) -> int:
        return trees.size(self.tree) + trees.STATEMENT_SIZE * len(self.launch.variables)

    @cached_property
    def may_compile(self) -> bool:
        return re.search(r"(?<!\bre\.)compile|_dynamo", self.text) is not None

    @cached_property
    def guard(self) -> ast.stmt | None:
        """The check, or the `if` that it stands in."""
        if self.check not in self.by_id:
            return None
        check = self.names.statement(self.by_id[self.check])
        parent = self.names.parent[check]
        return parent if isinstance(check, ast.Raise) and isinstance(parent, ast.If) else check

    @cached_property
    def condition(self) -> list[ast.AST]:
        """Every node of what the check tests."""
        guard = self.guard
        tested = getattr(guard, "test", None) or getattr(guard, "value", None)
        return list(walk(tested)) if tested else []

    @cached_property
    def fixed(self) -> set[ast.AST]:
        """The nodes that no cut changes: the condition, the switch and the seed."""
        found = set(self.condition)
        for node in self.names.nodes:
            if isinstance(node, ast.Name) and node.id == SWITCH:
                is_set = isinstance(node.ctx, ast.Store)
                found.update(walk(self.names.statement(node)) if is_set else [node])
        return found.union(*map(walk, filter(is_seeding, self.tree.body)))

    def statements(self) -> Iterator[ast.stmt]:
        return (node for node in self.names.nodes if isinstance(node, ast.stmt))

    def holders(self, ids: frozenset[int]) -> set[ast.AST]:
        """Those statements, and all that they stand in."""
        nodes = [self.by_id[each] for each in ids if each in self.by_id]
        return {*nodes, *(up for node in nodes for up in self.names.ancestors(node))}


def is_seeding(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and ast.unparse(statement) == "torch.manual_seed(0)"


def switched_off(text: str) -> str:
    """The script for the good side's cell."""
    return text.replace(f"\n{SWITCH} = True", f"\n{SWITCH} = False", 1)


def either(failing: object, passing: object) -> str:
    return repr(failing) if failing == passing else f"{failing!r} if {SWITCH} else {passing!r}"


def invoked(tree: ast.Module, bad: Invocation, good: Invocation | None = None) -> Script:
    """The gathered program with its arguments as literals. `good` is another cell's."""
    other = good or bad
    lines = [f"{SWITCH} = True"] if good else []
    if bad.arguments or other.arguments:
        lines.append(f"sys.argv[1:] = {either(list(bad.arguments), list(other.arguments))}")
    given = " ".join([*bad.arguments, *bad.variables.values()])
    if "BISECT_OUT" in ast.unparse(tree):
        lines.append(f"os.environ['BISECT_OUT'] = {OUTPUT!r}")
        given = OUTPUT
    if OUTPUT in given:
        lines.append(f"os.makedirs({OUTPUT!r}, exist_ok=True)")
    variables = {
        name: Setting(name, bad.variables.get(name), other.variables.get(name))
        for name in {**bad.variables, **other.variables}
    }
    tree = _with_variables_lifted(tree, variables)
    tree = trees.after_imports(tree, trees.statements("\n".join(lines)))
    return Script(with_imports(tree), Launch(bad.ranks, tuple(variables.values())))


def _with_variables_lifted(tree: ast.Module, variables: dict[str, Setting]) -> ast.Module:
    """Moves each that it first sets at its top to `variables`, since the imports now come first."""
    names, lifted = Names(tree), dict[str, ast.stmt]()
    for statement in tree.body:
        match statement:
            case ast.Assign(
                [ast.Subscript(owner, ast.Constant(str(name)))], ast.Constant(str(text))
            ):
                if names.imported_as(owner) == "os.environ" and name not in lifted:
                    variables[name], lifted[name] = Setting(name, text, text), statement
            case ast.Expr(ast.Call(method, [ast.Constant(str(name)), ast.Constant(str(text))])):
                if names.imported_as(method) == "os.environ.setdefault" and name not in lifted:
                    variables.setdefault(name, Setting(name, text, text))
                    lifted[name] = statement
    return trees.rebuilt(tree, {uid(statement): [] for statement in lifted.values()})


# Those that a cut or a value's source may bring in
MODULES = ("math", "os", "pathlib", "sys", "torch", "types")


def with_imports(tree: ast.Module) -> ast.Module:
    missing = sorted(Names(tree).unset().intersection(MODULES))
    return trees.after_imports(tree, trees.statements("\n".join(f"import {n}" for n in missing)))
