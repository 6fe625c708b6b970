"""The passes that use what a run has shown: what never ran, and what its values were."""

import ast
from collections.abc import Iterator
from functools import partial

from torchbisect.plumbing.imports import dotted
from torchbisect.reduce import tree as trees
from torchbisect.reduce.cut import EFFECT_WORTH, ROUNDS_WORTH, Cut, Subject
from torchbisect.reduce.facts import Value
from torchbisect.reduce.script import Launch
from torchbisect.reduce.tree import Function, Import, uid, walk

MOST_ROUNDS = 4


def never_ran(subject: Subject) -> Iterator[Cut]:
    """Branches, handlers and functions that the run did not enter."""
    facts, names = subject.facts, subject.names
    chance = 0.99 if facts.is_whole else 0.6
    for node in subject.nodes():
        body = next(iter(trees.blocks(node)), None)
        if not body or node in subject.needed or facts.never_ran(node) or node is names.tree:
            continue
        if isinstance(node, ast.If | ast.For | ast.While) and facts.never_ran(body[0]):
            yield Cut(uid(node), {uid(node): node.orelse}, chance)
        elif isinstance(node, ast.If) and node.orelse and facts.never_ran(node.orelse[0]):
            yield Cut(uid(node), {uid(node): body}, chance)
        elif isinstance(node, ast.ExceptHandler) and facts.never_ran(body[0]):
            yield Cut(uid(node), {uid(node): []}, chance)
        elif isinstance(node, Function) and facts.never_ran(body[0]):
            is_named = names.readers(node) or node.name in names.attributes
            yield Cut(uid(node), {uid(node): []}, min(chance, 0.9) if is_named else chance)


def unused(subject: Subject) -> Iterator[Cut]:
    """Imports, classes and annotations that nothing refers to, though they may have an effect."""
    names, facts = subject.names, subject.facts
    for node in subject.nodes():
        if isinstance(node, Import) and not any(map(names.readers, node.names)):
            yield Cut(uid(node), {uid(node): []}, 0.99)
        elif isinstance(node, ast.ClassDef) and not names.readers(node):
            bodies = [each.body[0] for each in node.body if isinstance(each, Function)]
            if all(map(facts.never_ran, bodies)):
                yield Cut(uid(node), {uid(node): []}, 0.98)
        elif isinstance(node, Function):
            hints = [node.returns, *(getattr(each, "annotation", None) for each in walk(node.args))]
            if changes := {uid(hint): list[ast.AST]() for hint in hints if hint}:
                yield Cut(uid(node), changes, 0.96 if node.decorator_list else 0.995)
        elif isinstance(node, ast.AnnAssign) and node.value and not subject.is_field(node):
            [plain] = trees.statements("_0 = _1", node.target, node.value)
            yield Cut(uid(node), {uid(node): [trees.in_place_of(node, plain)]}, 0.995)


def known_values(subject: Subject) -> Iterator[Cut]:
    """A literal for each expression that only ever had one plain value, as a setting has."""
    facts, names = subject.facts, subject.names
    covered: set[ast.AST] = set()
    # The check's tolerance may be a setting too.
    settings = [n for n in subject.script.condition if isinstance(n, ast.Attribute)]
    for node in (*subject.expressions(), *settings):
        value, parent = facts.steady(node), names.parent[node]
        if node in covered or not value or not _may_be_literal(subject, node, value):
            continue
        new = subject.vocabulary.literal(value.source)
        if new is None or ast.unparse(new) == ast.unparse(node) or isinstance(parent, ast.Expr):
            continue
        if subject.vocabulary.is_moved(value):
            yield Cut(uid(node), {uid(node): [new]}, 0.99, worth=EFFECT_WORTH)
            continue
        chance = 0.985
        if subject.is_computed(node):
            chance = 0.0 if node in settings else 0.25
        elif value.kind == "container" or trees.has(ast.Call, node):
            chance = 0.85
        if chance > 0.9:
            covered.update(walk(node))
        # A parameter has no weight to lose, but its argument then goes.
        is_passed = any(isinstance(names.only_store(each), ast.arg) for each in walk(node))
        yield Cut(uid(node), {uid(node): [new]}, chance, worth=3 if is_passed else 0)


def _may_be_literal(subject: Subject, node: ast.AST, value: Value) -> bool:
    names, parent = subject.names, subject.names.parent[node]
    if names.imported_as(node) and not names.imported_as(node).startswith(("os.", "sys.")):
        return False
    if subject.is_on_path(node) or subject.defined(node):
        return False
    if value.kind != "container":
        return value.kind == "constant"
    # One that is changed in place must stay one object.
    is_owner = isinstance(parent, ast.Attribute | ast.Subscript) and parent.value is node
    return (
        not is_owner
        and value.source not in ("[]", "{}")
        and not isinstance(node, ast.List | ast.Dict)
    )


def built_directly(subject: Subject) -> Iterator[Cut]:
    """A class's own call in place of a registry's, a builder's or a list's."""
    names = subject.names
    for node in subject.expressions():
        value = subject.facts.steady(node)
        if not (value and value.kind in ("module", "object")):
            continue
        new, store = subject.vocabulary.literal(value.source), names.only_store(node)
        if not isinstance(new, ast.Call):
            continue
        if isinstance(node, ast.Call):
            is_own = subject.defined(node.func) or subject.is_own_method(node.func)
            if is_own and dotted(new.func) != dotted(node.func):
                yield Cut(uid(node), {uid(node): [new]}, 0.8, worth=40)
        elif store and isinstance(names.parent[store], ast.Tuple) and names.readers(node) == [node]:
            yield Cut(uid(node), {uid(node): [new]}, 0.6, replaces_data=True)


def seeded_tensors(subject: Subject) -> Iterator[Cut]:
    """A seeded tensor of the same shape, in place of data or of all that computed it."""
    facts, names = subject.facts, subject.names
    for node in subject.expressions():
        parent, value = names.parent[node], facts.first(node)
        is_given = isinstance(parent, ast.Call) and node is not parent.func
        if not (value and (is_given or isinstance(parent, ast.Assign | ast.Return | ast.keyword))):
            continue
        is_dataset = value.kind == "object" and value.source.startswith("[")
        forms = {each.form for each in facts.values[uid(node)][:2]}
        if not (value.kind in ("tensor", "data") or is_dataset):
            continue
        new = _seeded(subject, node, value)
        if new is None or subject.is_on_path(node) or _is_seeded(node):
            continue
        if subject.has_own_gradient(node):
            continue
        is_activation = value.is_compiled or "requires_grad" in value.source
        chance = (0.35 if is_activation else 0.7) / len(forms)
        cut = partial(Cut, uid(node), chance=chance, replaces_data=True)
        if is_activation and subject.function_of(node):
            # In a graph it would be drawn anew, and otherwise than in eager.
            targets = getattr(parent, "targets", [node])
            name = subject.free_name(dotted(targets[0]).rpartition(".")[2] or "x")
            first = trees.statements(f"{name} = _0", new)
            yield cut({uid(node): [trees.expression(name)]}, first=first)
        else:
            yield cut({uid(node): [new]})


def made_up_text(subject: Subject) -> Iterator[Cut]:
    """Made-up words in place of text that comes from the data, such as the names of classes."""
    vocabulary = subject.vocabulary
    for node in subject.expressions():
        value = subject.facts.first(node)
        if not (value and "_text(" in value.source and _may_be_literal(subject, node, value)):
            continue
        new = None if vocabulary.literal(value.source) else vocabulary.lenient(value.source)
        if new and ast.unparse(new) not in ("None", ast.unparse(node)):
            chance = 0.6 if subject.facts.steady(node) else 0.2
            yield Cut(uid(node), {uid(node): [new]}, chance, replaces_data=True)


def _seeded(subject: Subject, node: ast.AST, value: Value) -> ast.expr | None:
    if subject.keeps_numbers and uid(node) in subject.facts.uneven:
        return None  # the same on every rank, it would make the sides differ for a new reason
    return subject.vocabulary.lenient(value.source)


def _is_seeded(node: ast.AST) -> bool:
    names = {each.id for each in walk(node) if isinstance(each, ast.Name)}
    own = [each for each in walk(node) if isinstance(each, ast.Call)]
    is_plain = len(own) < 3 or trees.called_name(node) == "stack"
    return names <= {"torch", "range", "_"} and is_plain


def fewer_rounds(subject: Subject) -> Iterator[Cut]:
    """A loop's first round alone, with the values that it had. Else a few, on seeded data."""
    for loop in subject.statements():
        if isinstance(loop, ast.While) and not loop.orelse:
            yield Cut(
                uid(loop), {uid(loop): [*loop.body]} | _without_jumps(loop), 0.7, worth=ROUNDS_WORTH
            )
        elif isinstance(loop, ast.For) and not loop.orelse:
            yield from _of_for_loop(subject, loop)


def _of_for_loop(subject: Subject, loop: ast.For) -> Iterator[Cut]:
    facts = subject.facts
    item, rounds = facts.first(loop), facts.counts.get(uid(loop), 2)
    worth = ROUNDS_WORTH if rounds > 1 and not (item and item.is_compiled) else 0

    def once(value: ast.expr) -> dict[int, list[ast.AST]]:
        [first] = trees.statements("_0 = _1", loop.target, value)
        return {uid(loop): [first, *loop.body], **_without_jumps(loop)}

    if item and item.kind == "module":
        yield from _one_layer(subject, loop, once(loop.iter))
        return
    is_data = item is not None and item.kind in ("tensor", "data")
    new = item and (
        _seeded(subject, loop, item) if is_data else subject.vocabulary.literal(item.source)
    )
    if new and item and item.kind != "object":
        yield Cut(uid(loop), once(new), 0.7, worth=worth, replaces_data=is_data)
    if not new or is_data or (item and item.kind == "object"):
        first = trees.expression("next(iter(_0))", loop.iter)
        yield Cut((uid(loop), "next"), once(first), 0.3, worth=worth)
    if is_data and rounds > 1 and not isinstance(loop.iter, ast.List | ast.ListComp):
        items = [_seeded(subject, loop, each) for each in facts.values[uid(loop)]]
        if all(items) and items[1:]:
            listed = ast.List([each for each in items if each], ast.Load())
            yield Cut((uid(loop), "some"), {uid(loop.iter): [listed]}, 0.5, replaces_data=True)
        for count in sorted({min(rounds, MOST_ROUNDS), rounds}) if items[0] else ():
            drawn = trees.expression(
                f"[_0 for _ in range({count})]", trees.duplicate(items[0] or loop)
            )
            yield Cut((uid(loop), count), {uid(loop.iter): [drawn]}, 0.45, replaces_data=True)


def _one_layer(subject: Subject, loop: ast.For, once: dict[int, list[ast.AST]]) -> Iterator[Cut]:
    """One layer in place of the list of them."""
    names = subject.names
    stores = [names.only_store(loop.iter)]
    if isinstance(loop.iter, ast.Attribute):
        stores = [use for use in names.attributes[loop.iter.attr] if isinstance(use.ctx, ast.Store)]
    layers = (
        getattr(names.parent.get(stores[0] or loop), "value", None) if len(stores) == 1 else None
    )
    item = subject.facts.first(loop)
    if layers and item and (layer := subject.vocabulary.lenient(item.source)):
        yield Cut(uid(loop), once | {uid(layers): [layer]}, 0.8, worth=ROUNDS_WORTH)


def _without_jumps(loop: ast.For | ast.While) -> dict[int, list[ast.AST]]:
    inner = [each for each in walk(*loop.body) if isinstance(each, ast.For | ast.While)]
    theirs = {node for each in inner for node in walk(*each.body)}
    jumps = (node for node in walk(*loop.body) if isinstance(node, ast.Break | ast.Continue))
    return {uid(jump): [] for jump in jumps if jump not in theirs}


def simpler_launch(subject: Subject) -> Iterator[Cut]:
    """Fewer ranks, fewer variables, and an empty folder."""
    launch, text = subject.script.launch, subject.script.text
    for name, failing, passing in launch.variables:
        chance = 0.1 if repr(name) in text else 0.9 if failing == passing else 0.6
        yield Cut(name, {}, chance, relaunch=partial(_without_variable, name), worth=8)
    is_joined = "dist" in text
    for ranks in (None, 1, 2):
        if (ranks or 0) < (launch.ranks or 0) and not subject.keeps_numbers:
            chance = {None: 0.04 if is_joined else 0.6, 1: 0.3, 2: 0.6}[ranks]
            relaunch = partial(Launch._replace, ranks=ranks)
            yield Cut(ranks, {}, chance, relaunch=relaunch, worth=EFFECT_WORTH)
    touching = (each for each in subject.facts.effects if each.kind == "read")
    reads = sum(set(each.statements) <= subject.script.by_id.keys() for each in touching)
    if not launch.is_alone and "'BISECT_OUT'" not in text and "'BISECT_DEVICE'" not in text:
        alone = partial(Launch._replace, is_alone=True)
        yield Cut(("alone", reads), {}, 0.04 if reads else 0.95, relaunch=alone, worth=EFFECT_WORTH)


def _without_variable(name: str, launch: Launch) -> Launch:
    return launch._replace(variables=tuple(each for each in launch.variables if each.name != name))
