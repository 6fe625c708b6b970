"""The passes that delete a statement or a part of one, or put a part in place of the whole."""

import ast
from collections.abc import Iterator

from torchbisect.plumbing.grouping import grouped
from torchbisect.reduce import calls
from torchbisect.reduce import tree as trees
from torchbisect.reduce.cut import EFFECT_WORTH, Cut, Subject
from torchbisect.reduce.inlining import WIDEST
from torchbisect.reduce.slicing import TELLING, backward_slice
from torchbisect.reduce.tree import Comprehension, Definition, Function, Import, uid, walk
from torchbisect_workers.inside.values import UNKNOWN

_REMOVING = frozenset(("rmtree", "remove", "unlink", "rmdir"))
_SETTING_UP = frozenset(("backward", "init_process_group"))
_LOADED_WITH_TORCH = (
    "torch.nn",
    "torch.optim",
    "torch.autograd",
    "torch.utils.data",
    "torch.Tensor",
)
MOST_OPERANDS, DEEPEST_OPERAND, MOST_ITEMS = 3, 4, 8


def delete_statements(subject: Subject) -> Iterator[Cut]:
    script, order = subject.script, subject.facts.ran
    failure = max((order.get(each, 0) for each in script.path), default=len(order))
    hinted = script.holders(script.hints)
    essential = (each for each in script.statements() if _called_by(each) in _SETTING_UP)
    sliced = backward_slice([*subject.needed, *hinted, *essential], subject.names, subject.facts)
    for statement in subject.statements():
        if statement in subject.needed or isinstance(statement, Import | ast.Pass | ast.Global):
            continue
        if ast.unparse(statement).startswith("super("):
            continue
        chance = (
            _chance_if_sliced(subject, statement)
            if statement in sliced
            else _chance_otherwise(statement)
        )
        if order.get(uid(statement), 0) > failure and not isinstance(statement, Definition):
            chance = max(chance, 0.4)  # the bad side may never get here
        if statement in hinted:
            chance /= 4
        if _called_by(statement) in _REMOVING:  # whoever runs it has files of their own beside it
            yield Cut(uid(statement), {uid(statement): []}, 0.98, worth=EFFECT_WORTH)
        else:
            yield Cut(uid(statement), {uid(statement): []}, chance)


def _called_by(statement: ast.stmt) -> str:
    return trees.called_name(getattr(statement, "value", None))


def _chance_if_sliced(subject: Subject, statement: ast.stmt) -> float:
    match statement:
        case ast.Expr(ast.Yield() | ast.YieldFrom()):
            return 0.05
        case ast.Expr() if _called_by(statement) in _SETTING_UP:
            return 0.25
        case ast.Expr() | ast.AugAssign() | ast.If() | ast.For() | ast.With():
            return 0.4
        case ast.Assign([ast.Name() as target, *_]) if not subject.names.only_store(target):
            return 0.5
        case ast.Assign([ast.Subscript(), *_]):
            return 0.4
        case ast.Assign():
            return 0.12
    return 0.06


def _chance_otherwise(statement: ast.stmt) -> float:
    if _called_by(statement) in TELLING or isinstance(statement, ast.Assert):
        return 0.97
    if isinstance(statement, Function):  # a library may call it
        return 0.3
    return 0.5 if isinstance(statement, ast.Return | ast.AnnAssign) else 0.85


def unwrap_blocks(subject: Subject) -> Iterator[Cut]:
    """A block's statements without its `if`, `with` or `try`."""
    for node in subject.statements():
        if isinstance(node, ast.With):
            yield Cut(uid(node), {uid(node): node.body}, 0.5)
        elif isinstance(node, ast.Try):
            yield Cut(uid(node), {uid(node): [*node.body, *node.orelse, *node.finalbody]}, 0.9)
        elif isinstance(node, ast.If) and node is not subject.script.guard:
            is_two_way = len(subject.facts.values.get(uid(node.test), ())) > 1
            for at, block in enumerate(trees.blocks(node)):
                if not subject.facts.never_ran(block[0]):
                    yield Cut((uid(node), at), {uid(node): block}, 0.3 if is_two_way else 0.6)


def keep_operands(subject: Subject) -> Iterator[Cut]:
    """An operand in place of its operation. One of the same shape skips a layer."""
    for node in subject.expressions():
        parent = subject.names.parent[node]
        if isinstance(parent, ast.Call) and node is parent.func:
            continue
        changes_numbers = subject.keeps_numbers and subject.facts.kind(node) == "tensor"
        if changes_numbers or subject.has_own_gradient(node):
            continue
        options = ((_chance_with(subject, node, each), each) for each in _operands(subject, node))
        for chance, operand in sorted(options, key=lambda each: -each[0])[:MOST_OPERANDS]:
            if chance:
                yield Cut((uid(node), uid(operand)), {uid(node): [operand]}, chance)
        is_loss = subject.facts.form(node).startswith("() torch.float")
        if is_loss and trees.called_name(node) != "sum":
            tensors = [
                each for each in _operands(subject, node) if subject.facts.kind(each) == "tensor"
            ]
            for operand in tensors[:2]:
                total = trees.expression("_0.sum()", operand)
                yield Cut((uid(node), uid(operand), "sum"), {uid(node): [total]}, 0.5)


def _operands(subject: Subject, node: ast.AST, depth: int = 0) -> Iterator[ast.expr]:
    if isinstance(node, Comprehension):
        own = [n for n in walk(node) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Load)]
        element = getattr(node, "elt", None)
        if element and all(subject.names.variable[each].scope is not node for each in own):
            yield element
    elif depth < DEEPEST_OPERAND and not isinstance(node, ast.Lambda | ast.JoinedStr):
        for child in trees.children(node):
            is_callee = isinstance(node, ast.Call) and child is node.func
            if (
                isinstance(child, ast.expr)
                and not is_callee
                and not isinstance(child, ast.Starred | ast.Slice)
            ):
                yield child
            yield from _operands(subject, child, depth + 1)


def _chance_with(subject: Subject, node: ast.expr, operand: ast.expr) -> float:
    whole, part = subject.facts.first(node), subject.facts.first(operand)
    if isinstance(subject.names.parent[node], ast.Expr):
        is_callee = any(operand in walk(n.func) for n in walk(node) if isinstance(n, ast.Call))
        return (0.3 if is_callee else 0.6) if isinstance(operand, ast.Call) else 0.0
    if not whole or not part:
        is_near = subject.names.parent[operand] is node and not isinstance(node, ast.Attribute)
        return (
            0.2
            if is_near and isinstance(node, ast.BinOp | ast.BoolOp | ast.IfExp | ast.UnaryOp)
            else 0.0
        )
    if whole.kind != part.kind or isinstance(node, ast.Attribute):
        return 0.0
    if trees.called_name(node) == "compile" or (
        subject.is_on_path(node) and whole.kind != "tensor"
    ):
        return 0.08
    if whole.kind == "tensor":
        return 0.5 if whole.form == part.form else 0.12
    if whole.kind == "constant":  # it becomes a literal, or else is one that the bug changes
        return 0.0
    if whole.source == part.source != UNKNOWN:
        return 0.85
    return 0.35 if whole.kind == "module" or whole.form == part.form else 0.08


def drop_parts(subject: Subject) -> Iterator[Cut]:
    """An argument, an item, a decorator or a context."""
    for node in subject.nodes():
        parts: list[tuple[ast.AST, float]] = []
        if isinstance(node, ast.Call):
            is_made_here = subject.defined(node.func)
            parts += [(each, 0.1 if is_made_here else 0.55) for each in node.keywords if each.arg]
            if trees.called_name(node) == "compile":
                parts = [
                    (each, 0.02 if vars(each)["arg"] == "backend" else 0.5) for each, _ in parts
                ]
            if node.args[1:] and not is_made_here:
                is_listed = all(subject.facts.kind(each) == "module" for each in node.args)
                parts += (
                    [(each, 0.4) for each in node.args] if is_listed else [(node.args[-1], 0.1)]
                )
        elif isinstance(node, ast.List | ast.Set) and node.elts[1:]:
            parts += [(each, 0.4) for each in node.elts[:MOST_ITEMS]]
        elif isinstance(node, ast.Dict) and node.values[1:]:
            parts += [(each, 0.5) for each in node.values]
        elif isinstance(node, Definition):
            for each in node.decorator_list:
                is_essential = any(
                    word in ast.unparse(each) for word in ("method", "compile", "context")
                )
                parts.append((each, 0.1 if is_essential else 0.65))
        elif isinstance(node, ast.With) and node.items[1:]:
            parts += [(each, 0.5) for each in node.items]
        for part, chance in parts:
            if part not in subject.script.fixed:
                yield Cut(uid(part), {uid(part): []}, chance)


def plain_messages(subject: Subject) -> Iterator[Cut]:
    """An f-string's words without its values, if those cost a line."""
    names = subject.names
    for node in subject.expressions():
        if not isinstance(node, ast.JoinedStr) or isinstance(
            names.parent[node], ast.FormattedValue
        ):
            continue
        inside = set(walk(node))
        read = (each for each in inside if isinstance(each, ast.Name) and names.only_store(each))
        is_sole_reader = any(inside.issuperset(names.readers(each)) for each in read)
        is_long = len(ast.unparse(names.statement(node))) > WIDEST - 8
        if (is_sole_reader or is_long) and not subject.keeps_numbers:
            words = "".join(
                str(getattr(each, "value", "")) if isinstance(each, ast.Constant) else "N"
                for each in node.values
            )
            is_message = isinstance(names.statement(node), ast.Raise | ast.Assert)
            yield Cut(uid(node), {uid(node): [ast.Constant(words)]}, 0.95 if is_message else 0.5)


def drop_inputs(subject: Subject) -> Iterator[Cut]:
    """The parameters that a `forward` no longer reads, and results that no caller does."""
    names = subject.names
    for function in (each for each in subject.statements() if isinstance(each, Function)):
        sites = calls.calls_of(function, names, subject.facts)
        every = sites or calls.compiled_calls_of(function, names)
        unread = calls.unread_parameters(function, names) if every else []
        if unread and (changes := calls.without_parameters(function, unread, every, names)):
            yield Cut((uid(function), *map(uid, unread)), changes, 0.7)
        last = function.body[-1]
        is_ignored = sites and all(isinstance(names.parent[site], ast.Expr) for site in sites)
        if is_ignored and isinstance(last, ast.Return) and last.value:
            bare = trees.in_place_of(last, ast.Expr(last.value))
            yield Cut(uid(last), {uid(last): [bare]}, 0.8, worth=1)


def full_names(subject: Subject) -> Iterator[Cut]:
    """`torch.nn.Linear` in place of an import that only shortens it."""
    names = subject.names
    for node in subject.statements():
        if isinstance(node, Import) and names.only_store(alias := node.names[0]):
            target, readers = names.target_of(alias), names.readers(alias)
            if target.startswith(_LOADED_WITH_TORCH) and 0 < len(readers) < 3:
                yield Cut(
                    uid(node), {uid(each): [trees.expression(target)] for each in readers}, 0.95
                )


def smaller_sizes(subject: Subject) -> Iterator[Cut]:
    """A smaller number in place of one, wherever it stands, since shapes must go on fitting."""
    constants = (each for each in subject.expressions() if isinstance(each, ast.Constant))
    sizes = [each for each in constants if type(each.value) is int and each.value > 2]
    for number, places in grouped(sizes, lambda each: vars(each)["value"]).items():
        is_count = all(trees.called_name(subject.names.parent[each]) == "range" for each in places)
        for smaller, chance in ((2, 0.6 if is_count else 0.3), (number // 4, 0.4)):
            if smaller >= 2 and (is_count or number > 8):
                changes = {uid(each): [ast.Constant(smaller)] for each in places}
                yield Cut((number, smaller), changes, chance, worth=number.bit_length() ** 2 / 16)
