"""What a script did when it ran: which statements, with what values, and touching which files.

The workers' `inside/values.py` writes that down. It only proposes cuts, and decides nothing.
"""

import ast
import json
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from torchbisect.plumbing.imports import dotted, parse_python
from torchbisect.reduce import tree as trees
from torchbisect.reduce.names import Names
from torchbisect.reduce.script import OUTPUT, SWITCH
from torchbisect.reduce.tree import Definition, Function, uid, walk
from torchbisect_workers.inside.values import NAME, UNKNOWN, text_digest

Events = Sequence[Sequence[Any]]  # of one process

LARGEST_COUNT, MOST_NUMBERS, MOST_LEAVES = 10**6, 6, 24  # beyond these, it may be someone's data
_NOTED = (
    *(ast.Name, ast.Attribute, ast.Subscript, ast.Call, ast.BinOp, ast.UnaryOp, ast.BoolOp),
    *(ast.Compare, ast.IfExp, ast.JoinedStr, ast.ListComp, ast.DictComp),
)
_UNNOTED_FIELDS = ("annotation", "returns", "format_spec", "pattern", "bases", "type_params")


class Value(NamedTuple):
    kind: str  # as the recorder's
    source: str
    form: str
    is_compiled: bool


class Call(NamedTuple):
    """A call of a module or a function, which can be made again by itself."""

    site: int  # the ID of the call, or of the one that made the module
    callee: str
    arguments: str
    subscripts: str  # from its result to a tensor
    has_gradient: bool
    options: str | None  # of the `torch.compile` that it ran under
    set_up: Sequence[str]  # calls of the module's methods
    autocast: str


class Effect(NamedTuple):
    kind: str  # read, write or start
    name: str
    statements: tuple[int, ...]  # the innermost first


@dataclass
class Facts:
    size: int = 0  # of the script that ran
    is_whole: bool = True  # it ran to its end
    watched: set[int] = field(default_factory=set)  # the statements that could have told
    ran: dict[int, int] = field(default_factory=dict)  # in which order each first did
    values: dict[int, list[Value]] = field(default_factory=dict)  # distinct; a loop's are its items
    uneven: set[int] = field(default_factory=set)  # the tensors that differ by rank or by side
    counts: dict[int, int] = field(default_factory=dict)  # of each loop's items
    calls: dict[int, Call] = field(default_factory=dict)
    effects: list[Effect] = field(default_factory=list)

    def first(self, node: ast.AST) -> Value | None:
        return next(iter(self.values.get(uid(node), ())), None)

    def kind(self, node: ast.AST) -> str:
        return value.kind if (value := self.first(node)) else ""

    def form(self, node: ast.AST) -> str:
        return value.form if (value := self.first(node)) else ""

    def steady(self, node: ast.AST) -> Value | None:
        """Its value, if it only had one."""
        values = self.values.get(uid(node), [])
        return values[0] if len(values) == 1 else None

    def never_ran(self, statement: ast.AST) -> bool:
        return uid(statement) in self.watched and uid(statement) not in self.ran

    def names_of(self, kind: str) -> list[str]:
        return list(dict.fromkeys(each.name for each in self.effects if each.kind == kind))


class Instrumented:
    """A script that tells the recorder what it does, and the reader of what that wrote."""

    def __init__(self, tree: ast.Module) -> None:
        self._tree, self._names = tree, Names(tree)
        self._ids: list[int] = []  # by index. IDs would not be the same in another process
        self._calls: dict[int, object] = {}
        self._watched: set[int] = set()
        noted = self._rewritten(tree)
        future = [each for each in noted.body if getattr(each, "module", "") == "__future__"]
        opening = trees.statements(f"{NAME}.profile({json.dumps(self._calls)!r})")
        rest = [each for each in noted.body if each not in future]
        noted.body = [*future, *opening, *rest]
        self.text = ast.unparse(noted) + "\n"
        self._lines = trees.statements_by_line(noted, self.text)

    def _index(self, node: ast.AST) -> int:
        self._ids.append(uid(node))
        return len(self._ids) - 1

    def _rewritten(self, node: Any) -> Any:
        decorators = map(ast.unparse, getattr(node, "decorator_list", ()))
        if isinstance(node, Function) and any("jit" in text for text in decorators):
            return node  # its compiler reads its source
        fields: dict[str, Any] = {}
        for name, value in ast.iter_fields(node):
            if name in _UNNOTED_FIELDS or (isinstance(node, ast.JoinedStr) and name != "values"):
                continue
            if isinstance(value, list):
                fields[name] = [new for each in value for new in self._in_list(each)]
            elif isinstance(value, ast.AST):
                fields[name] = self._noted(value)
        if isinstance(node, ast.For):
            fields["iter"] = trees.expression(
                f"{NAME}.items({self._index(node)}, _0)", fields["iter"]
            )
        return trees.updated(node, **fields) if fields else node

    def _in_list(self, node: Any) -> list[Any]:
        if not isinstance(node, ast.stmt):
            return [self._noted(node) if isinstance(node, ast.AST) else node]
        self._watched.add(uid(node))
        return [*trees.statements(f"{NAME}.ran({self._index(node)})"), self._rewritten(node)]

    def _noted(self, node: ast.AST) -> Any:
        is_read = isinstance(getattr(node, "ctx", ast.Load()), ast.Load)
        if isinstance(node, _NOTED) and is_read and not self._is_static(node):
            return self._operand(node)[1]
        return self._rewritten(node)

    def _is_static(self, node: ast.AST) -> bool:
        if isinstance(node, ast.Name):
            stores = self._names.stores.get(self._names.variable[node], ())
            return all(isinstance(each, ast.alias | Definition) for each in stores)
        return False

    def _operand(self, node: ast.AST) -> tuple[int, ast.expr]:
        index = self._index(node)
        inner = self._call(index, node) if isinstance(node, ast.Call) else self._rewritten(node)
        return index, trees.expression(f"{NAME}.note({index}, _0)", inner)

    def _call(self, index: int, call: ast.Call) -> ast.Call:
        callee: int | str = self._names.imported_as(call.func) and dotted(call.func)
        function = call.func
        if not callee:
            callee, function = self._operand(call.func)
        given, args, keywords = [], list[ast.expr](), []
        for arg in call.args:
            at, noted = self._operand(arg.value if isinstance(arg, ast.Starred) else arg)
            given.append(("*" if isinstance(arg, ast.Starred) else "", at))
            args.append(trees.updated(arg, value=noted) if isinstance(arg, ast.Starred) else noted)
        for keyword in call.keywords:
            at, noted = self._operand(keyword.value)
            given.append((keyword.arg or "**", at))
            keywords.append(trees.updated(keyword, value=noted))
        self._calls[index] = callee, given
        return trees.updated(call, func=function, args=args, keywords=keywords)

    def facts(self, processes: Iterable[Events], good_cell: Iterable[Events] = ()) -> Facts:
        """With the processes of the good side's cell, what differs there depends on the switch."""
        totals: dict[int, float] = {}
        facts = self._read(processes, totals)
        other = self._read(good_cell, totals)
        for node, theirs in other.values.items():
            ours = facts.values.setdefault(node, theirs)
            is_plain = (
                len(ours) == len(theirs) == 1 and ours[0].kind == theirs[0].kind == "constant"
            )
            if is_plain and ours != theirs:
                ours[0] = ours[0]._replace(
                    source=f"{ours[0].source} if {SWITCH} else {theirs[0].source}"
                )
            else:
                ours += [value for value in theirs if value not in ours]
        ran, uneven = other.ran | facts.ran, facts.uneven | other.uneven
        return replace(facts, ran=ran, uneven=uneven, effects=facts.effects + other.effects)

    def _read(self, processes: Iterable[Events], totals: dict[int, float]) -> Facts:
        facts, ids = Facts(trees.size(self._tree), watched=self._watched), self._ids
        for events in processes:
            first = set()
            for event in events:
                match event:
                    case ["ran", index]:
                        facts.ran.setdefault(ids[index], len(facts.ran))
                    case ["value", index, kind, source, form, total, is_compiled]:
                        known = facts.values.setdefault(ids[index], [])
                        if all(source != each.source for each in known):
                            known.append(Value(kind, source, form, is_compiled))
                        if index not in first and totals.setdefault(index, total) != total:
                            facts.uneven.add(ids[index])
                        first.add(index)
                    case ["items", index, count]:
                        facts.counts.setdefault(ids[index], count)
                    case ["call", index, callee, given, [subscripts, has_gradient], *rest]:
                        call = Call(ids[index], callee, given, subscripts, has_gradient, *rest)
                        facts.calls.setdefault(call.site, call)
                    case ["effect", kind, name, lines]:
                        held = tuple(self._lines[line] for line in lines if line in self._lines)
                        facts.effects.append(Effect(kind, name, held))
        return facts


class Vocabulary:
    """The words that a script may gain as literals: of its code and settings, and none of data."""

    def __init__(self, words: Iterable[str], written: Iterable[str] = ()) -> None:
        """`written` are the paths outside its folder that the program wrote. They move inside."""
        self._words = {"", *words}
        self._texts = {text_digest(word): word for word in self._words}
        self._paths: dict[int, str] = {}
        for path in written:
            while (parent := os.path.dirname(path)) != path:
                self._paths[text_digest(path)], path = OUTPUT, parent
        for path in written:
            if os.path.splitext(path)[1]:
                self._paths[text_digest(path)] = f"{OUTPUT}{os.path.splitext(path)[1]}"

    def is_moved(self, value: Value) -> bool:
        return any(int(each) in self._paths for each in re.findall(r"_path\((\d+)\)", value.source))

    def literal(self, source: str) -> ast.expr | None:
        """The recorder's source as an expression. None if any of it is unknown, or may be data."""
        unknown: list[ast.AST] = []
        node = self._filled(source, unknown.append)
        return None if unknown else node

    def lenient(self, source: str) -> ast.expr | None:
        """The same, with made-up words for unknown text, and None for any other such part."""
        return None if source == UNKNOWN else self._filled(source, lambda _: None)

    def _filled(self, source: str, on_unknown: Callable[[ast.AST], None]) -> ast.expr | None:
        made_up: dict[str, str] = {}
        try:
            tree = parse_python(source)
        except SyntaxError:
            return None
        changes: dict[int, list[ast.AST]] = {}
        waiting: list[ast.AST] = [tree]
        while waiting:
            node = waiting.pop()
            known = self._meaning(node)
            if known is node:
                waiting += trees.children(node)
                continue
            if known is None:
                on_unknown(node)
                if trees.called_name(node) == "_text":
                    known = made_up.setdefault(ast.unparse(node), f"text{len(made_up)}")
            changes[uid(node)] = [trees.expression(repr(known))]
        [statement] = trees.duplicate(tree, changes).body
        assert isinstance(statement, ast.Expr)
        return statement.value

    def _meaning(self, node: ast.AST) -> object:
        """The node itself if it can stay, else a value for it, or None if there is none."""
        match node:
            case ast.Call(ast.Name("_text" | "_path" as kind), [ast.Constant(int(digest))]):
                return (self._texts if kind == "_text" else self._paths).get(digest)
            case ast.Call(ast.Name("_shape"), sizes):
                return tuple(map(ast.literal_eval, sizes))
            case ast.Name(name) if name == UNKNOWN:
                return None
            case ast.List() | ast.Tuple() | ast.Dict() if self._may_be_data(node):
                return None
            case ast.Constant(int(number)) if number > LARGEST_COUNT and not self._has_number(
                number
            ):
                return None
            case ast.Constant(float(number)) if not self._has_number(number):
                return float(f"{number:.3g}")
        return node

    def has_word(self, word: str) -> bool:
        return word in self._words

    def _has_number(self, number: object) -> bool:
        return repr(number).lstrip("-") in self._words

    def _may_be_data(self, container: ast.List | ast.Tuple | ast.Dict) -> bool:
        """Unless its numbers all come from the code or the settings."""
        items = container.values if isinstance(container, ast.Dict) else container.elts
        plain = (item.operand if isinstance(item, ast.UnaryOp) else item for item in items)
        numbers = [item.value for item in plain if isinstance(item, ast.Constant)]
        strange = [n for n in numbers if isinstance(n, int | float) and not self._has_number(n)]
        lists = (each for each in walk(container) if isinstance(each, ast.List | ast.Dict))
        if sum(len(trees.children(each)) for each in lists) > MOST_LEAVES:
            return True
        return bool(strange)


def words_in_code(tree: ast.Module) -> set[str]:
    words = set(re.findall(r"\w+", ast.unparse(tree)))
    for node in walk(tree):
        if isinstance(node, ast.Constant):
            words.add(node.value if isinstance(node.value, str) else repr(node.value))
    return words


def words_in_settings(texts: Iterable[str]) -> set[str]:
    """Numbers are also as Python writes them, so `1e-3` gives `0.001`."""
    words = set()
    for text in texts:
        for word in (*re.findall(r"[\w.+-]{1,60}", text), *re.findall(r"\w{1,60}", text)):
            words.add(word)
            if re.fullmatch(r"-?\d*\.?\d+(e[-+]?\d+)?", word):
                words.add(repr(abs(float(word))))
    return words


def are_settings(document: object) -> bool:
    """Whether a parsed file has options, and no records."""
    if isinstance(document, Mapping):
        return len(document) <= 100 and all(map(are_settings, document.values()))
    if isinstance(document, list):
        is_flat = not any(isinstance(item, list | Mapping) for item in document)
        return is_flat and len(document) <= MOST_NUMBERS
    return True
