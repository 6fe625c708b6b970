"""Parses scripts, and finds the local modules that they import, without running them."""

import ast
import os
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

Import = tuple[int, str]  # the number of leading dots, and the dotted name
_IMPORT_LINE = re.compile(rb"(?m)^[ \t]*(from +\S+ +import +(?:\([^)]*\)|.*)|import .*)")


def parse_python(source: str | bytes) -> ast.Module:
    """The syntax tree, without warnings. Raises SyntaxError, whatever is wrong."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(source)
    except (ValueError, RecursionError, MemoryError) as error:
        raise SyntaxError(str(error)) from None


def dotted(node: ast.AST) -> str:
    """`a.b.c`, if that is all that the expression is."""
    if isinstance(node, ast.Attribute):
        return (owner := dotted(node.value)) and f"{owner}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""


def with_imports(scripts: Iterable[Path], folders: Sequence[Path]) -> set[Path]:
    """The scripts and all that they import from beside them or from `folders`, transitively."""
    found: set[Path] = set()
    for script in scripts:
        # Python puts the folder of a link's target on the path, not that of the link.
        roots = [script.resolve().parent if script.is_symlink() else script.parent, *folders]
        waiting = [script]
        while waiting:
            file = waiting.pop()
            if file in found:
                continue
            found.add(file)
            tree = parsed(file)
            roots += [folder for folder in _added_folders(tree, file) if folder not in roots]
            for dots, name in _imports(tree):
                for root in file.parents[dots - 1 : dots] if dots else roots:
                    waiting += module_files(root, name)
    return found


def parsed(file: Path) -> list[ast.AST]:
    """Every node of the file, the module's own first."""
    try:
        source = file.read_bytes()
    except OSError:
        return []  # hashing reports it
    # If it is written for a newer Python than this one, its import lines still parse.
    return _nodes(source) or [n for line in _IMPORT_LINE.findall(source) for n in _nodes(line)]


def _nodes(source: bytes) -> list[ast.AST]:
    try:
        return list(ast.walk(parse_python(source)))
    except SyntaxError:
        return []


def _imports(nodes: Iterable[ast.AST]) -> Iterator[Import]:
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from ((0, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ((node.level, f"{node.module or ''}.{alias.name}") for alias in node.names)
        elif isinstance(node, ast.Call) and node.args:
            function = getattr(node.func, "attr", None) or getattr(node.func, "id", None)
            if function in ("import_module", "__import__"):
                yield from ((0, name) for name in _texts(node.args[0]) if "/" not in name)


def _texts(node: ast.AST) -> list[str]:
    constants = [each for each in ast.walk(node) if isinstance(each, ast.Constant)]
    constants.sort(key=lambda each: (each.lineno, each.col_offset))
    return [each.value for each in constants if isinstance(each.value, str)]


def _added_folders(nodes: Iterable[ast.AST], file: Path) -> Iterator[Path]:
    """The folders that a `sys.path.insert(...)` or `append` may add.

    They are guesses, and a wrong one only hashes a file too many.
    """
    for node in nodes:
        if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute)):
            continue
        if node.func.attr in ("insert", "append") and ast.unparse(node.func.value) == "sys.path":
            for base in file.parents[:3]:
                folder = os.path.normpath(os.path.join(base, *_texts(node)))
                if os.path.isdir(folder):
                    yield Path(folder)


def module_files(root: Path, name: str) -> Iterator[Path]:
    """The files under `root` that an import of the dotted name runs, outermost first."""
    folder = str(root)
    for part in filter(None, name.split(".")):
        folder = os.path.join(folder, part)
        for file in (folder + ".py", os.path.join(folder, "__init__.py")):
            if os.path.isfile(file):
                yield Path(file)
        if not os.path.isdir(folder):
            return
