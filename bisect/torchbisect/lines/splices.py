"""Whole lines of one file, put in place of lines of another."""

import ast
import re
from collections.abc import Iterable
from typing import NamedTuple

from torchbisect.lines.differences import Difference, Part
from torchbisect.lines.sources import Source
from torchbisect.lines.syntax import lines_of


class Splice(NamedTuple):
    path: str
    lines: range
    order: int  # among those that go in at one place
    text: bytes


def splice_of(difference: Difference, base: int) -> Splice:
    ours, theirs = difference.parts[base], difference.parts[1 - base]
    text = _indented(theirs, ours.indent)
    if difference.kind == "header":  # an arm may be the first of one chain and not of the other
        keyword = re.match(rb"\s*(?:el)?if\b", ours.text)
        text = re.sub(rb"\A\s*(?:el)?if\b", keyword[0], text) if keyword else text
    return Splice(ours.path, ours.lines, theirs.lines.start, text)


def adding(source: Source, statement: str, *, at_end: bool) -> Splice:
    """A statement of the module, after its leading imports or else at its end."""
    line = lines_of(source.body[-1]).stop if at_end and source.body else source.after_imports
    return Splice(source.path, range(line, line), 0, f"{statement}\n".encode())


def spliced(source: Source | None, splices: Iterable[Splice]) -> bytes:
    """The file's text after these. One that lies inside another is left out."""
    lines, pieces, at = source.lines if source else [], list[bytes](), 1
    for splice in sorted(splices, key=_position):
        if splice.lines.start >= at:
            pieces += [*lines[at - 1 : splice.lines.start - 1], splice.text]
            at = splice.lines.stop
    pieces = [piece for piece in (*pieces, *lines[at - 1 :]) if piece]
    ended = (piece if piece.endswith((b"\n", b"\r")) else piece + b"\n" for piece in pieces[:-1])
    return b"".join([*ended, *pieces[-1:]])


def _position(splice: Splice) -> tuple[int, bool, int, int, bytes]:
    # Where blocks end together, the innermost gets its statement first.
    code = next((line for line in splice.text.splitlines() if line.strip()), b"")
    depth = len(code) - len(code.lstrip()) if not splice.lines else len(splice.lines)
    return splice.lines.start, bool(splice.lines), -depth, splice.order, splice.text


def _indented(part: Part, indent: int) -> bytes:
    if indent == part.indent:
        return part.text
    source = part.scope.source
    quoted = {
        line
        for top in part.nodes
        for node in ast.walk(top)
        if isinstance(node, ast.Constant | ast.JoinedStr) and node.end_lineno
        if re.search(rb"\"{3}|'{3}", source.lines[node.lineno - 1])
        for line in range(node.lineno + 1, node.end_lineno + 1)
    }

    def moved(number: int) -> bytes:
        line = source.lines[number - 1]
        if number in quoted or not line.strip():
            return line
        own = len(line) - len(line.lstrip(b" "))
        return b" " * max(own + indent - part.indent, 0) + line[own:]

    return b"".join(map(moved, part.lines))
