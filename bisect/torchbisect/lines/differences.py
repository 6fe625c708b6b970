"""The differences between two versions of a file, each small enough to be made by itself.

Sides are numbered: 0 is the older build, and 1 the newer.
"""

import ast
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from functools import cached_property
from typing import Literal, NamedTuple, TypeVar

from torchbisect.lines.sources import (
    Definition,
    Function,
    Import,
    Names,
    Source,
    blocks,
    bound_by,
    first_line,
    is_docstring,
    lines_of,
    names_in,
    shape,
    statements,
    words_in,
)

# Which items of two sequences correspond.

T = TypeVar("T")
MOST_ALIGNED = 40_000  # pairs in one gap


def aligned(
    olds: Sequence[T],
    news: Sequence[T],
    key: Callable[[T], Hashable],
    likeness: Callable[[T, T], float],
) -> list[tuple[T, T]]:
    """The pairs in order: those with equal keys, and between them the most alike.

    Items whose likeness is 0 are never paired.
    """
    matcher = SequenceMatcher(None, list(map(key, olds)), list(map(key, news)), autojunk=False)
    pairs: list[tuple[T, T]] = []
    for tag, i, j, k, m in matcher.get_opcodes():
        if tag == "equal":
            pairs += zip(olds[i:j], news[k:m], strict=True)
        elif tag == "replace" and (j - i) * (m - k) <= MOST_ALIGNED:
            pairs += _most_alike(olds[i:j], news[k:m], likeness)
    return pairs


def _most_alike(
    olds: Sequence[T], news: Sequence[T], likeness: Callable[[T, T], float]
) -> tuple[tuple[T, T], ...]:
    best: list[tuple[float, tuple[tuple[T, T], ...]]] = [(0, ())] * (len(news) + 1)
    for old in olds:
        row = [best[0]]
        for at, new in enumerate(news):
            options = [best[at + 1], row[at]]
            if alike := likeness(old, new):
                options.append((best[at][0] + alike, (*best[at][1], (old, new))))
            row.append(max(options, key=lambda option: option[0]))
        best = row
    return best[-1][1]


def overlap(one: set[str], other: set[str]) -> float:
    return len(one & other) / (len(one | other) or 1)


# A compound statement as a flat list of clauses, so that `elif` chains align arm by arm.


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
    for keyword, header, line, body in _clause_parts(source, node):
        if not all(map(source.begins_line, body)):
            return []
        stop = source.with_comments(first_line(body[0]))
        found.append(Clause(keyword, tuple(header), range(line or stop - 1, stop), body))
    return found


def _clause_parts(
    source: Source, node: ast.stmt
) -> Iterator[tuple[str, list[ast.AST], int, list[ast.stmt]]]:
    """Each clause's keyword, header, first line and body. The tree has no line for an `else`."""
    orelse: list[ast.stmt] = getattr(node, "orelse", [])
    if isinstance(node, ast.If):
        yield "if", [node.test], node.lineno, node.body
        if orelse and re.match(rb"\s*elif\b", source.lines[orelse[0].lineno - 1]):
            yield from _clause_parts(source, orelse[0])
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


# Differences

Pair = tuple[T, T]
Kind = Literal["statement", "header", "arm", "signature", "decorators", "import", "data"]
QUOTED = re.compile(rb"\"[^\"\n]*\"|'[^'\n]*'")
_TOKEN = re.compile(QUOTED.pattern + rb"|\w+|\S")
ALIKE = 0.35  # the share of their words from which two statements are versions of one


class Scope(NamedTuple):
    """Where a piece of code is."""

    source: Source
    name: str = ""  # the dotted name of the outermost function, else of the class
    function: Function | None = None

    @property
    def is_called_at_import(self) -> bool:
        return self.name in self.source.called_at_import

    def inside(self, node: ast.stmt) -> "Scope":
        if self.function or not isinstance(node, Definition):
            return self
        name = f"{self.name}.{node.name}".lstrip(".")
        return Scope(self.source, name, node if isinstance(node, Function) else None)


@dataclass(frozen=True, eq=False)
class Part:
    """One side of a difference: whole lines, or the empty place where the other side's go."""

    scope: Scope
    lines: range
    indent: int
    nodes: tuple[ast.AST, ...]
    reach: range  # if any of these lines ran, the run came by this place
    guards: range = range(0)  # the lines that a header decides on

    @property
    def path(self) -> str:
        return self.scope.source.path

    @property
    def text(self) -> bytes:
        return self.scope.source.of(self.lines)

    @cached_property
    def code(self) -> bytes:
        """Its text without comments."""
        return re.sub(rb"#.*", b"", self.text)

    @cached_property
    def names(self) -> Names:
        return names_in(self.nodes)

    @cached_property
    def actions(self) -> set[str]:
        """The shapes of its simple statements that call something."""
        shapes = (shape(node) for node in statements(self.nodes) if not blocks(node))
        return {each for each in shapes if "Call(" in each}

    @property
    def line(self) -> int:
        """Its first line of code, or the line that it would go before."""
        lines = self.scope.source.lines
        onward = range(self.lines.start, len(lines) + 1)
        code = (n for n in onward if lines[n - 1].strip()[:1] not in (b"", b"#"))
        return next(code, max(len(lines), 1))

    @property
    def target(self) -> str | None:
        """The dotted name that it imports, if it is an import of one."""
        if len(self.nodes) != 1 or not isinstance(node := self.nodes[0], Import):
            return None
        targets = [target for _, target in self.scope.source.imported_by(node)]
        return targets[0] if len(targets) == 1 else None

    @property
    def subject(self) -> str | None:
        """Its function, or else the name that it defines."""
        own = [] if self.scope.function or not self.nodes else bound_by(self.nodes[0])
        return ".".join(filter(None, [self.scope.name, *own[:1]])) or None


@dataclass(frozen=True, eq=False)
class Difference:
    kind: Kind
    parts: Pair[Part]
    stretch: Hashable = None  # shared by neighbours with nothing unchanged between them

    @cached_property
    def words(self) -> set[str]:
        """Those that only one side's code has."""
        old, new = (words_in(part.code) for part in self.parts)
        return old ^ new

    @cached_property
    def renames(self) -> set[Pair[bytes]]:
        """Each word or string of the older side that has another in its place, without quotes."""
        old, new = ([each.strip(b"\"'") for each in _TOKEN.findall(p.code)] for p in self.parts)
        if len(old) * len(new) > MOST_ALIGNED:
            return set()
        changes = SequenceMatcher(None, old, new, autojunk=False).get_opcodes()
        swaps = ((i, k) for tag, i, j, k, m in changes if tag == "replace" and j - i == m - k == 1)
        return {(old[i], new[k]) for i, k in swaps}


def differences(old: Source, new: Source) -> list[Difference]:
    """All that differs in what the two do, apart from the names that only one imports."""
    if old.text == new.text:
        return []
    if old.is_data:
        return _of_data(old, new)
    if not old.tree or not new.tree:
        return []
    return [*_of_block((Scope(old), Scope(new)), (old.body, new.body)), *_of_imports(old, new)]


def _of_data(old: Source, new: Source) -> list[Difference]:
    """The changed runs of lines, if it is text."""
    if b"\0" in old.text + new.text:
        return []

    def part(source: Source, start: int, stop: int) -> Part:
        return Part(Scope(source), range(start + 1, stop + 1), 0, (), range(0))

    changes = SequenceMatcher(None, old.lines, new.lines).get_opcodes()
    return [
        Difference("data", (part(old, i, j), part(new, k, m)))
        for tag, i, j, k, m in changes
        if tag != "equal"
    ]


def _of_imports(old: Source, new: Source) -> Iterator[Difference]:
    """One for each name that both import, from different places."""

    def parts(source: Source) -> dict[str, list[Part]]:
        found: dict[str, list[Part]] = {}
        for node in statements(source.body, into_definitions=False):
            if isinstance(node, Import) and source.begins_line(node):
                whole = _statement(Scope(source), node)
                for name in bound_by(node):
                    only = source.import_of(node, name)
                    found.setdefault(name, []).append(replace(whole, nodes=(only,)))
        return found

    olds, news = parts(old), parts(new)
    for name, ours in olds.items():
        if len(ours) == len(news.get(name, ())):  # as with a fallback, it may be imported twice
            for one, other in zip(ours, news[name], strict=True):
                if one.target != other.target:
                    yield Difference("import", (one, other))


def between_functions(scopes: Pair[Scope]) -> list[Difference]:
    """What differs in the bodies of a function that was renamed or moved."""
    old, new = (scope.function.body if scope.function else [] for scope in scopes)
    return list(_of_block(scopes, (old, new)))


def finer(difference: Difference) -> list[Difference]:
    """Its runs of changed lines, for a statement that is a long list or call. Else itself."""
    is_simple = all(part.nodes and not any(map(blocks, part.nodes)) for part in difference.parts)
    if not is_simple or difference.kind == "import":
        return [difference]
    old, new = difference.parts
    olds, news = ([line.strip() for line in part.text.splitlines()] for part in (old, new))
    found = [
        replace(
            difference,
            parts=(replace(old, lines=old.lines[i:j]), replace(new, lines=new.lines[k:m])),
        )
        for tag, i, j, k, m in SequenceMatcher(None, olds, news, autojunk=False).get_opcodes()
        if tag != "equal"
    ]
    return found or [difference]


def _of_block(scopes: Pair[Scope], bodies: Pair[list[ast.stmt]]) -> Iterator[Difference]:
    if not all(bodies):
        return
    olds, news = (_own(scopes[side], bodies[side]) for side in (0, 1))
    pairs = _paired(scopes, olds, news)
    partners = dict(pairs), {new: old for old, new in pairs}
    stretches: dict[ast.stmt, Hashable] = {}
    for side, nodes in enumerate((olds, news)):
        other, stretch = 1 - side, (bodies[0][0], None)
        place = _start(scopes[other], bodies[other], (olds, news)[other])
        for node in nodes:
            if partner := partners[side].get(node):
                place = lines_of(partner).stop
                if _is_same(scopes, _ordered(side, node, partner)):
                    stretch = (bodies[0][0], partner if side else node)  # type: ignore[assignment]
                stretches[node] = stretch
                continue
            here = _statement(scopes[side], node, with_comments=True, within=bodies[side])
            floor = 1 if isinstance(node, Import) else scopes[other].source.after_imports
            there = _gap(scopes[other], max(place, floor), bodies[other])
            yield Difference("statement", _ordered(side, here, there), stretch)
    for pair in pairs:
        if not _is_same(scopes, pair):
            yield from _of_pair(scopes, pair, stretches[pair[0]])


def _ordered(side: int, own: T, other: T) -> Pair[T]:
    return (other, own) if side else (own, other)


def _own(scope: Scope, body: list[ast.stmt]) -> list[ast.stmt]:
    """The statements to compare. A module's imports follow from what is brought along."""

    def only_imports(node: ast.stmt) -> bool:
        leaves = [each for each in statements([node]) if not blocks(each)]
        registers = isinstance(node, ast.Import) and "." in node.names[0].name
        return not registers and all(isinstance(leaf, Import) for leaf in leaves)

    return [
        node
        for node in body
        if not is_docstring(node)
        and (scope.name or isinstance(node, Definition) or not only_imports(node))
    ]


def _start(scope: Scope, body: list[ast.stmt], own: list[ast.stmt]) -> int:
    """The line before which a block's new first statement goes."""
    return _top(scope.source, own[0], body) if own else lines_of(body[-1]).stop


def _top(source: Source, node: ast.stmt, body: Sequence[ast.stmt]) -> int:
    at = body.index(node)
    return source.with_comments(first_line(node), lines_of(body[at - 1]).stop if at else 1)


def _statement(
    scope: Scope, node: ast.stmt, *, with_comments: bool = False, within: Sequence[ast.stmt] = ()
) -> Part:
    lines = lines_of(node)
    top = _top(scope.source, node, within) if with_comments else lines.start
    return Part(scope, range(top, lines.stop), node.col_offset, (node,), lines)


def _gap(scope: Scope, line: int, body: list[ast.stmt]) -> Part:
    block = range(first_line(body[0]), lines_of(body[-1]).stop)
    return Part(scope, range(line, line), body[0].col_offset, (), block)


def _is_same(scopes: Pair[Scope], pair: Pair[ast.stmt]) -> bool:
    old, new = (scopes[side].source.of(lines_of(pair[side])) for side in (0, 1))
    if old == new:
        return True
    # A definition is compared piece by piece, which spares the shape of all that is unchanged.
    return not isinstance(pair[0], Definition) and shape(pair[0]) == shape(pair[1])


def _paired(
    scopes: Pair[Scope], olds: list[ast.stmt], news: list[ast.stmt]
) -> list[Pair[ast.stmt]]:
    pairs: list[Pair[ast.stmt]] = []
    if not scopes[0].function:  # what has a name is the same thing, wherever it stands
        named = _by_name(olds), _by_name(news)
        pairs = [(old, named[1][name]) for name, old in named[0].items() if name in named[1]]
        olds, news = ([node for node in nodes if not _name(node)] for nodes in (olds, news))
    words = {
        node: words_in(scope.source.of(lines_of(node)))
        for scope, nodes in zip(scopes, (olds, news), strict=True)
        for node in nodes
    }

    def likeness(old: ast.stmt, new: ast.stmt) -> float:
        if type(old) is not type(new) and (blocks(old) or blocks(new)):
            return 0
        if isinstance(old, Definition) and bound_by(old) != bound_by(new):
            return 0
        alike = overlap(words[old], words[new]) + (bool(_head(old)) and _head(old) == _head(new))
        return alike if alike >= ALIKE else 0

    pairs += aligned(olds, news, shape, likeness)
    # Or undoing all of one side's statements would leave the block empty.
    return pairs or ([(olds[-1], news[-1])] if olds and news and scopes[0].function else [])


def _name(node: ast.stmt) -> str:
    return "" if isinstance(node, Import) else " ".join(bound_by(node))


def _by_name(nodes: list[ast.stmt]) -> dict[Hashable, ast.stmt]:
    """A name that is used again, as for overloads and registrations, counts with its decorators."""
    uses, seen = Counter(map(_name, nodes)), Counter[Hashable]()
    found: dict[Hashable, ast.stmt] = {}
    for node in reversed([node for node in nodes if _name(node)]):
        is_shared = uses[_name(node)] > 1 or _name(node) == "_"
        key = _name(node), shape(getattr(node, "decorator_list", []) if is_shared else [])
        found[key, seen[key]] = node
        seen[key] += 1
    return found


def _head(node: ast.stmt) -> str:
    """What says most about which statement it is."""
    if isinstance(node, ast.Return):
        return "return"
    heads = (getattr(node, name, None) for name in ("test", "iter", "items", "targets", "name"))
    return " ".join(bound_by(node)) or next((shape(head) for head in heads if head), "")


def _of_pair(scopes: Pair[Scope], pair: Pair[ast.stmt], stretch: Hashable) -> Iterator[Difference]:
    olds, news = (clauses(scopes[side].source, pair[side]) for side in (0, 1))
    inner = scopes[0].inside(pair[0]), scopes[1].inside(pair[1])
    matched = _paired_clauses(scopes, olds, news) if type(pair[0]) is type(pair[1]) else []
    if not matched:
        if shape(pair[0]) != shape(pair[1]):
            parts = _statement(scopes[0], pair[0]), _statement(scopes[1], pair[1])
            yield Difference("statement", parts, stretch)
        return
    old, new = (getattr(node, "decorator_list", []) for node in pair)
    if shape(old) != shape(new):
        yield Difference(
            "decorators", (_decorators(inner[0], pair[0]), _decorators(inner[1], pair[1]))
        )
    yield from _of_clauses(inner, pair, (olds, news), matched)
    for one, other in matched:
        yield from _of_block(inner, (one.body, other.body))


def _decorators(scope: Scope, node: ast.stmt) -> Part:
    found = tuple(getattr(node, "decorator_list", ()))
    return Part(scope, range(first_line(node), node.lineno), node.col_offset, found, lines_of(node))


def _paired_clauses(
    scopes: Pair[Scope], olds: list[Clause], news: list[Clause]
) -> list[Pair[Clause]]:
    """Empty if the two statements have no first clause in common."""

    def key(clause: Clause) -> Hashable:
        return clause.keyword, shape(list(clause.header))

    def likeness(old: Clause, new: Clause) -> float:
        if old.keyword != new.keyword:
            return 0
        texts = scopes[0].source.of(old.lines), scopes[1].source.of(new.lines)
        alike = overlap(*map(words_in, texts))
        return alike if alike >= ALIKE else 0

    if not olds or not news:
        return []
    pairs = aligned(olds, news, key, likeness) if olds[0].keyword == "if" else []
    if pairs and pairs[0][0].keyword == "if":
        return pairs
    return [(olds[0], news[0]), *aligned(olds[1:], news[1:], key, likeness)]


def _of_clauses(
    scopes: Pair[Scope],
    pair: Pair[ast.stmt],
    every: Pair[list[Clause]],
    matched: list[Pair[Clause]],
) -> Iterator[Difference]:
    def header(side: int, clause: Clause) -> Part:
        reach = clause.lines if clause.keyword == "def" else clause.head
        guarded = range(clause.head.stop, clause.lines.stop)
        return Part(scopes[side], clause.head, pair[side].col_offset, clause.header, reach, guarded)

    def arms(side: int, lines: range, some: Sequence[Clause]) -> Part:
        nodes = tuple(node for clause in some for node in (*clause.header, *clause.body))
        return Part(scopes[side], lines, pair[side].col_offset, nodes, lines_of(pair[side]))

    firsts = [every[side].index(matched[0][side]) for side in (0, 1)]
    if any(firsts):  # the arms before it decide whether the first common one is `if` or `elif`
        old, new = (
            replace(part, nodes=(*part.nodes, *first.header))
            for side, first in enumerate(matched[0])
            for part in [
                arms(side, range(pair[side].lineno, first.head.stop), every[side][: firsts[side]])
            ]
        )
        yield Difference("arm", (old, new))
    for one, other in matched[any(firsts) :]:
        if shape(list(one.header)) != shape(list(other.header)):
            kind: Kind = "signature" if one.keyword == "def" else "header"
            yield Difference(kind, (header(0, one), header(1, other)))
    for side in (0, 1):
        partners, place = {both[side]: both[1 - side] for both in matched}, 0
        for clause in every[side][firsts[side] :]:
            if clause in partners:
                place = partners[clause].lines.stop
            else:
                here, there = (
                    arms(side, clause.lines, [clause]),
                    arms(1 - side, range(place, place), []),
                )
                yield Difference("arm", _ordered(side, here, there))
