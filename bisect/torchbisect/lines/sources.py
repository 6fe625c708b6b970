"""A build's Python files, each with its syntax tree and the names that it binds."""

import ast
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import accumulate, takewhile

from torchbisect.plumbing.imports import dotted, parse_python

# Questions about a syntax tree, which need no source text.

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


# Files

MOST_EXPORTS = 5  # of one name, in a row
_WORD = re.compile(rb"[A-Za-z_]\w*")


def words_in(text: bytes) -> set[str]:
    return {word.decode() for word in set(_WORD.findall(text))}


class Source:
    """One file. It stays bytes, in which the tree counts its columns. Lines count from 1."""

    def __init__(self, path: str, text: bytes) -> None:
        self.path, self.text = path, text

    @cached_property
    def lines(self) -> list[bytes]:
        return self.text.splitlines(keepends=True)

    @property
    def is_data(self) -> bool:
        return not self.path.endswith(".py")

    @cached_property
    def tree(self) -> ast.Module | None:
        """None for data, or if this Python cannot read it."""
        try:
            return None if self.is_data else parse_python(self.text)
        except SyntaxError:
            return None

    @property
    def body(self) -> list[ast.stmt]:
        return self.tree.body if self.tree else []

    @cached_property
    def _offsets(self) -> list[int]:
        return [0, 0, *accumulate(map(len, self.lines))]

    def of(self, lines: range) -> bytes:
        return self.text[self._offsets[lines.start] : self._offsets[lines.stop]]

    def with_comments(self, first: int, floor: int = 1) -> int:
        """Where the comments and blank lines above this line begin."""
        while first > floor and self.lines[first - 2].strip()[:1] in (b"", b"#"):
            first -= 1
        return first

    @cached_property
    def after_imports(self) -> int:
        """The line that follows its docstring and leading imports."""
        leading = takewhile(lambda node: isinstance(node, Import) or is_docstring(node), self.body)
        return max((lines_of(node).stop for node in leading), default=1)

    def begins_line(self, node: ast.stmt) -> bool:
        return not self.lines[node.lineno - 1][: node.col_offset].strip()

    @cached_property
    def functions(self) -> dict[str, Function]:
        """The functions and methods by their dotted names, without those inside a function."""

        def inside(body: list[ast.stmt], prefix: str) -> Iterator[tuple[str, Function]]:
            for node in statements(body, into_definitions=False):
                if isinstance(node, Function):
                    yield prefix + node.name, node
                elif isinstance(node, ast.ClassDef):
                    yield from inside(node.body, f"{prefix}{node.name}.")

        return dict(inside(self.body, ""))

    @cached_property
    def _function_of_line(self) -> dict[int, str]:
        return {line: name for name, node in self.functions.items() for line in lines_of(node)}

    def function_at(self, line: int) -> str | None:
        return self._function_of_line.get(line)

    @cached_property
    def globals(self) -> dict[str, ast.stmt]:
        """The statement that last binds each name as the module is imported."""
        skipped = {
            inner
            for node in self.body
            if isinstance(node, ast.If) and dotted(node.test).endswith("TYPE_CHECKING")
            for inner in statements(node.body)
        }
        ran = (s for s in statements(self.body, into_definitions=False) if s not in skipped)
        return {name: node for node in ran for name in bound_by(node)}

    @cached_property
    def defined(self) -> set[str]:
        """The names of its functions and classes. This needs no tree."""
        return {name.decode() for name in re.findall(rb"(?:def|class) (\w+)", self.text)}

    @cached_property
    def members(self) -> set[str]:
        """The names of its methods, and of the attributes that it assigns."""
        assigned = re.findall(rb"(?m)(?:\.|^    )(\w+)(?::[^=\n]+)? = ", self.text)
        return {name.decode() for name in (*assigned, *re.findall(rb" def (\w+)", self.text))}

    @cached_property
    def imports(self) -> dict[str, str]:
        """The dotted name that each imported name stands for, wherever the import is."""
        found = (node for node in statements(self.body) if isinstance(node, Import))
        return {name: target for node in found for name, target in self.imported_by(node)}

    def imported_by(self, node: Import) -> Iterator[tuple[str, str]]:
        for name, alias in zip(bound_by(node), node.names, strict=True):
            if isinstance(node, ast.Import):
                yield name, alias.name if alias.asname else name
            else:
                yield name, f"{self.module_of(node)}.{alias.name}"

    def import_of(self, node: Import, name: str) -> Import:
        """The statement that imports only this name, from anywhere."""
        alias = node.names[bound_by(node).index(name)]
        if isinstance(node, ast.Import):
            return ast.copy_location(ast.Import([alias]), node)
        return ast.copy_location(ast.ImportFrom(self.module_of(node), [alias], 0), node)

    @cached_property
    def called_at_import(self) -> dict[str, list[ast.AST]]:
        """For its own functions, the statements and decorators that call them as it is imported."""

        def at_import(body: list[ast.stmt]) -> Iterator[ast.AST]:
            for node in statements(body, into_definitions=False):
                yield from getattr(node, "decorator_list", ())
                if isinstance(node, ast.ClassDef):
                    yield from at_import(node.body)
                elif not blocks(node) and not isinstance(node, Import):
                    yield node

        found: dict[str, list[ast.AST]] = {}
        for node in at_import(self.body):
            todo = [*names_in([node]).calls, *([node.id] if isinstance(node, ast.Name) else [])]
            for name in todo:
                function = name if name in self.functions else f"{name}.__init__"
                if function in self.functions and node not in found.setdefault(function, []):
                    found[function].append(node)
                    todo += self._calls_of(function)
        return found

    @cached_property
    def _calls_of(self) -> Callable[[str], list[str]]:
        return cache(lambda function: list(names_in(self.functions[function].body).calls))

    def module_of(self, node: ast.ImportFrom) -> str:
        above = self.path.split("/")[: -node.level] if node.level else []
        return ".".join([*above, *filter(None, [node.module])])

    def locals_of(self, function: Function) -> dict[str, int]:
        """How often the function binds each name."""
        if function not in self._locals:
            self._locals[function] = names_in([function.args, *function.body]).bound
        return self._locals[function]

    @cached_property
    def _locals(self) -> dict[Function, dict[str, int]]:
        return {}


def module_name(path: str) -> str:
    return path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")


class Sources:
    """The files of one build, read as they are asked for."""

    def __init__(self, read: Callable[[str], bytes | None]) -> None:
        self._read = read
        self._known: dict[str, Source | None] = {}

    def __call__(self, path: str) -> Source | None:
        if path not in self._known:
            text = self._read(path)
            self._known[path] = None if text is None else Source(path, text)
        return self._known[path]

    def module(self, name: str) -> Source | None:
        stem = name.replace(".", "/")
        return self(f"{stem}/__init__.py") or self(f"{stem}.py")

    def origin(self, name: str) -> tuple[str, str] | None:
        """The file and the name under which it is defined, past re-exports, if the build has it."""
        for _ in range(MOST_EXPORTS):
            if not (found := self.resolve(name)):
                return None
            source, own = found
            node = source.globals.get(own)
            if not isinstance(node, Import):
                return (source.path, own) if node or not own else None
            name = dict(source.imported_by(node))[own]
        return None

    def resolve(self, name: str) -> tuple[Source, str] | None:
        """The innermost module that a dotted name passes through, and the name after that."""
        parts, found = name.split("."), None
        for end in range(1, len(parts) + 1):
            if not (module := self.module(".".join(parts[:end]))):
                break
            found = module, "".join(parts[end : end + 1])
        return found
