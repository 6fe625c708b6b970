"""A build's Python files, each with its syntax tree and the names that it binds."""

import ast
import re
import warnings
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import accumulate, takewhile

from torchbisect.lines.syntax import (
    Function,
    Import,
    bound_by,
    dotted,
    is_docstring,
    lines_of,
    names_in,
    statements,
)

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

    @cached_property
    def tree(self) -> ast.Module | None:
        """None if this Python cannot read it."""
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return ast.parse(self.text)
        except (SyntaxError, ValueError, RecursionError):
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
            if isinstance(node, ast.If) and (dotted(node.test) or "").endswith("TYPE_CHECKING")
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

    def resolve(self, name: str) -> tuple[Source, str] | None:
        """The innermost module that a dotted name passes through, and the name after that."""
        parts, found = name.split("."), None
        for end in range(1, len(parts) + 1):
            if not (module := self.module(".".join(parts[:end]))):
                break
            found = module, "".join(parts[end : end + 1])
        return found
