"""A compound statement as a flat list of clauses, so that `elif` chains align arm by arm."""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass

from torchbisect.lines.sources import Source
from torchbisect.lines.syntax import Function, first_line, lines_of


@dataclass(frozen=True, eq=False)
class Clause:
    keyword: str  # an `elif` is an `if`
    header: tuple[ast.AST, ...]
    head: range  # the header's lines
    body: list[ast.stmt]

    @property
    def lines(self) -> range:
        return range(self.head.start, lines_of(self.body[-1]).stop)


def clauses(source: Source, node: ast.stmt) -> list[Clause]:
    """Empty for a simple statement, and for one that has a body on its header's line."""
    found = []
    for keyword, header, line, body in _parts(source, node):
        if not all(map(source.begins_line, body)):
            return []
        stop = source.with_comments(first_line(body[0]))
        found.append(Clause(keyword, tuple(header), range(line or stop - 1, stop), body))
    return found


def _parts(
    source: Source, node: ast.stmt
) -> Iterator[tuple[str, list[ast.AST], int, list[ast.stmt]]]:
    """Each clause's keyword, header, first line and body. The tree has no line for an `else`."""
    orelse: list[ast.stmt] = getattr(node, "orelse", [])
    if isinstance(node, ast.If):
        yield "if", [node.test], node.lineno, node.body
        if orelse and re.match(rb"\s*elif\b", source.lines[orelse[0].lineno - 1]):
            yield from _parts(source, orelse[0])
            return
    elif isinstance(node, ast.While):
        yield "while", [node.test], node.lineno, node.body
    elif isinstance(node, ast.For | ast.AsyncFor):
        yield "for", [node.target, node.iter], node.lineno, node.body
    elif isinstance(node, ast.With | ast.AsyncWith):
        yield "with", [*node.items], node.lineno, node.body
    elif isinstance(node, Function):
        yield "def", [node.args], node.lineno, node.body
    elif isinstance(node, ast.ClassDef):
        yield "class", [*node.bases, *node.keywords], node.lineno, node.body
    elif isinstance(node, ast.Try):
        yield "try", [], node.lineno, node.body
        for handler in node.handlers:
            named = [ast.Name(handler.name, ast.Store())] if handler.name else []
            yield "except", [*filter(None, [handler.type]), *named], handler.lineno, handler.body
    else:
        return
    if orelse:
        yield "else", [], 0, orelse
    if final := getattr(node, "finalbody", None):
        yield "finally", [], 0, final
