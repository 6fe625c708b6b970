"""For a finding with no failure: a value that differs by side, and then its assertion.

Until the end the script only shows that value, since every cut changes what it ought to be.
"""

import ast
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from torchbisect.plumbing.imports import dotted
from torchbisect.reduce import tree as trees
from torchbisect.reduce.facts import Events, Facts
from torchbisect.reduce.script import Script, with_imports
from torchbisect.reduce.tree import Definition, Function, Import, uid, updated, walk
from torchbisect_workers.inside.values import LONGEST_TEXT, MOST_NUMBERS, NAME, text_digest

RESULT = "actual"
GRADIENT_NORMS = "torch.stack([p.grad.norm() for p in {}.parameters() if p.grad is not None])"
_OF_A_MODULE = (
    GRADIENT_NORMS,
    "torch.cat([p.grad.flatten() for p in {}.parameters() if p.grad is not None])",
    "torch.cat([p.detach().flatten() for p in {}.parameters()])",
)
_IS_COMPILING = (  # its public name came with 2.3
    "_is_compiling = getattr(getattr(torch, 'compiler', None), 'is_compiling', None)"
    " or getattr(getattr(torch, '_dynamo', None), 'is_compiling', bool)"
)
CLEAR = 1e-3  # a relative difference that rounding in 32 bits does not make
AGREEMENT = 20  # times as far from the good sides as those are from each other

Reading = list[float] | str
Readings = dict[tuple[int, str], list[tuple[int, Reading]]]  # by index and rank: when, and what


def readings_of(processes: Iterable[tuple[str, Events]]) -> Readings:
    found: Readings = {}
    for rank, events in processes:
        for _, index, order, value in (event for event in events if event[0] == "watched"):
            found.setdefault((index, rank), []).append((order, value))
    return found


class Gap(NamedTuple):
    absolute: float
    relative: float


def gap(one: Reading, other: Reading) -> Gap:
    if isinstance(one, str) or isinstance(other, str) or len(one) != len(other):
        return Gap(0, 0) if one == other else Gap(math.inf, math.inf)
    most = max(map(_distance, one, other), default=0.0)
    scale = max((abs(each) for each in (*one, *other) if math.isfinite(each)), default=0.0)
    return Gap(most, most and most / (scale or 1))


def _distance(one: float, other: float) -> float:
    if math.isfinite(one) and math.isfinite(other):
        return abs(one - other)
    return 0.0 if str(one) == str(other) else math.inf


def apart(bad: Reading, good: Sequence[Reading]) -> Gap | None:
    """How far the bad side is from the good ones, if those agree with each other."""
    found = min(gap(bad, each) for each in good)
    spread = max(gap(good[0], each).absolute for each in good)
    return found if found.absolute > AGREEMENT * spread else None


def is_like(found: Gap | None, first: Gap) -> bool:
    """Whether a cut script's gap is still the first one's, and neither rounding nor a new NaN."""
    if found is None or math.isinf(found.absolute) != math.isinf(first.absolute):
        return False
    is_large = found.relative >= min(first.relative / 4, 0.02)
    return is_large and found.absolute >= min(first.absolute / 10, 1e-3)


class Sight(NamedTuple):
    """A value that could tell the sides apart."""

    statement: ast.stmt  # after which it is read
    source: str


def sights(script: Script, facts: Facts) -> list[Sight]:
    """Outside compiled code: what each statement sets or prints, and its modules' gradients."""
    found: dict[tuple[int, str], Sight] = {}
    for statement in script.statements():
        nodes = list(walk(statement)) if not trees.blocks(statement) else []
        seen = [value for node in nodes if (value := facts.first(node))]
        is_outside = seen and not any(value.is_compiled for value in seen[1:] or seen)
        is_in_class = isinstance(script.names.scope[statement], ast.ClassDef)
        if (
            is_outside
            and isinstance(statement, ast.Assign | ast.AugAssign | ast.Expr)
            and not is_in_class
        ):
            for source in _after(script, facts, statement):
                found[uid(statement), source] = Sight(statement, source)
    return list(found.values())


def _after(script: Script, facts: Facts, statement: ast.stmt) -> Iterator[str]:
    value = vars(statement)["value"]
    targets = getattr(statement, "targets", [])
    if facts.kind(value) in ("tensor", "data") or "." in getattr(facts.first(value), "source", ""):
        for name in (
            n.id for n in walk(*targets) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)
        ):
            yield f"{name}.detach().clone()" if facts.kind(value) != "constant" else name
    if trees.called_name(value) in ("print", "info", "log", "write", "warning"):
        fields = [each.value for each in walk(value) if isinstance(each, ast.FormattedValue)]
        yield from (
            ast.unparse(each)
            for each in (*fields, *value.args)
            if facts.first(each) and not isinstance(each, ast.JoinedStr)
        )
    elif isinstance(value, ast.Call) and (not targets or facts.kind(value) != "tensor"):
        scope = script.names.scope[statement]
        near = [n for n in walk(scope) if script.names.scope[n] is scope and dotted(n)]
        modules = (dotted(n) for n in near if facts.kind(n) == "module")
        for module in dict.fromkeys(modules):
            yield from (template.format(module) for template in _OF_A_MODULE)
        if trees.called_name(value) == "backward":
            leaves = (n for n in near if "requires_grad" in getattr(facts.first(n), "source", ""))
            yield from (f"{dotted(leaf)}.grad.clone()" for leaf in leaves)


def _watch(index: int, source: str) -> list[ast.stmt]:
    return trees.statements(f"{NAME}.watch({index}, lambda: {source})")


def watching(script: Script, seen: Sequence[Sight]) -> Script:
    changes: dict[int, list[ast.AST]] = {}
    for index, (statement, source) in enumerate(seen):
        watch = _watch(index, source)
        if script.may_compile:  # Dynamo traces some code that seemed to be outside
            watch = [updated(trees.statements("if not _is_compiling(): pass")[0], body=watch)]
        changes.setdefault(uid(statement), [statement]).extend(watch)
    tree = trees.rebuilt(script.tree, changes)
    if script.may_compile:
        tree = trees.after_imports(tree, trees.statements(_IS_COMPILING))
    return replace(script, tree=with_imports(tree))


def with_room_for_result(script: Script) -> Script:
    """Renames whatever of the script's own is called what its result will be."""
    names, changes = script.names, dict[int, list[ast.AST]]()
    new = trees.free_name(f"own_{RESULT}", (each.name for each in names.variable.values()))
    is_parameter = any(isinstance(node, ast.arg) and node.arg == RESULT for node in names.nodes)
    for node in names.nodes:
        if isinstance(node, ast.Name) and node.id == RESULT:
            changes[uid(node)] = [updated(node, id=new)]
        elif isinstance(node, ast.arg | ast.keyword) and node.arg == RESULT and is_parameter:
            changes[uid(node)] = [updated(node, arg=new)]
        elif isinstance(node, ast.Global | ast.Nonlocal):
            changes[uid(node)] = [
                updated(node, names=[new if n == RESULT else n for n in node.names])
            ]
    return replace(script, tree=trees.rebuilt(script.tree, changes))


def first_to_differ(bad: Readings, good: Sequence[Readings]) -> int | None:
    """The sight that differs first, of those that still do when they are last read."""
    found = []
    for key, ours in bad.items():
        theirs = [each[key] for each in good if key in each]
        if len(theirs) < len(good) or not (
            last := apart(ours[-1][1], [each[-1][1] for each in theirs])
        ):
            continue
        rounds = zip(ours, *theirs, strict=False)
        gaps = ((order, apart(own, [v for _, v in others])) for (order, own), *others in rounds)
        clear = (
            order for order, each in gaps if each and min(each.relative, last.relative) > CLEAR
        )
        found.append((next(clear, math.inf), -last.relative, key[0]))
    return min(found)[2] if found else None


def last_to_differ(bad: Readings, good: Sequence[Readings]) -> int | None:
    """For two cells, which rightly differ in their shards, their batches and their constants.

    So it is the sight that is read last, of those that are the same on all ranks and as long on
    both sides.
    """
    sides = [last_readings(each) for each in (bad, *good)]
    found = []
    for (index, rank), ours in bad.items():
        by_rank = [[v for (at, _), v in side.items() if at == index] for side in sides]
        if not all((index, rank) in side for side in sides):
            continue
        is_shared = all(gap(own[0], each).relative < CLEAR for own in by_rank for each in own)
        last = apart(ours[-1][1], [side[index, rank] for side in sides[1:]])
        is_whole = len({len(own[0]) for own in by_rank}) == 1 and not isinstance(ours[-1][1], str)
        if is_shared and is_whole and last and last.relative > CLEAR:
            found.append((ours[-1][0], index))
    return max(found)[1] if found else None


def comparing(script: Script, sight: Sight) -> Script:
    """The script that keeps that value, and ends by showing it."""
    names, statement = script.names, sight.statement
    changes: dict[int, list[ast.AST]] = {}
    for last in names.tree.body[-1:]:
        for node in walk(last):  # `sys.exit(main())` would end it first
            match node:
                case ast.Expr(ast.Call(callee, [code])) | ast.Raise(ast.Call(callee, [code])):
                    if dotted(callee) in ("sys.exit", "exit", "SystemExit"):
                        changes[uid(node)] = [trees.in_place_of(node, ast.Expr(code))]
    own = changes.get(uid(statement), [statement])
    changes[uid(statement)] = [*own, *trees.statements(f"{RESULT} = {sight.source}")]
    if isinstance(scope := names.scope[statement], Function):
        changes[uid(scope)] = [
            updated(scope, body=[*trees.statements(f"global {RESULT}"), *scope.body])
        ]
    tree = trees.rebuilt(script.tree, changes)
    tree.body += _watch(0, RESULT)
    return replace(script, tree=with_imports(tree), check=uid(tree.body[-1]))


def is_compared(script: Script) -> bool:
    return script.guard is not None and ast.unparse(script.guard).startswith(NAME)


def is_result(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Assign) and dotted(statement.targets[0]) == RESULT


def watching_check(script: Script) -> Script:
    """The script, which shows the variables of its own check before it makes it."""
    guard = script.guard
    if guard is None or is_compared(script):
        return script
    read = (
        n.id
        for n in script.condition
        if isinstance(n, ast.Name) and not script.names.imported_as(n)
    )
    shown = [each for index, name in enumerate(read) for each in _watch(index, name)]
    return replace(script, tree=trees.rebuilt(script.tree, {uid(guard): [*shown, guard]}))


# The assertion


class Difference(NamedTuple):
    rank: str
    bad: Reading
    good: Reading


def last_readings(readings: Readings) -> Mapping[tuple[int, str], Reading]:
    return {key: values[-1][1] for key, values in readings.items()}


def _tolerance(difference: Difference) -> float:
    found = gap(difference.bad, difference.good).absolute
    finite = (each for each in difference.good if isinstance(each, float) and math.isfinite(each))
    largest = max(map(abs, finite), default=0)
    return float(f"{found / 4 if math.isfinite(found) else largest / 100:.1g}")


def against_good_value(script: Script, difference: Difference) -> Script:
    """Ends in an assertion that the element which differs most has the good side's value."""
    bad, good = difference.bad, difference.good
    if isinstance(good, str):
        text = f"str({RESULT})" if len(good) < LONGEST_TEXT else f"str({RESULT})[:{LONGEST_TEXT}]"
        line = f"assert {text} == {good!r}, {RESULT}"
        if not script.is_alone:  # it may be the user's data
            line = f"import zlib\nassert zlib.crc32({text}.encode()) == {text_digest(good)}"
    elif len(bad) != len(good):
        line = (
            f"assert {RESULT}.numel() {'==' if len(good) < MOST_NUMBERS / 2 else '>='} {len(good)}"
        )
    else:
        at = max(range(len(good)), key=lambda at: _distance(float(bad[at]), good[at]))
        value = f"float({RESULT})" if len(good) == 1 else f"{RESULT}.flatten()[{at}].item()"
        if len(good) >= MOST_NUMBERS / 2:  # only every so many were read
            value = f"{RESULT}.flatten()[{at} * ({RESULT}.numel() // {MOST_NUMBERS} + 1)].item()"
        tolerance = _tolerance(difference)
        short = (float(f"{good[at]:.{digits}g}") for digits in range(1, 18))
        expected = next((each for each in short if abs(each - good[at]) <= tolerance / 100), 0.0)
        line = f"assert abs({RESULT} - {expected}) <= {tolerance}, {RESULT}"
        if not math.isfinite(good[at]):
            line = f"assert str({RESULT}) == '{good[at]}', {RESULT}"
        line = f"{RESULT} = {value}\n{line}"
    ending = trees.statements(line)
    check = uid(ending[-1])
    if (script.launch.ranks or 1) > 1:
        [condition] = trees.statements(f"if os.environ['RANK'] == {difference.rank!r}: pass")
        ending = [updated(condition, body=ending)]
    tree = updated(script.tree, body=[*script.tree.body[:-1], *ending])
    return replace(script, tree=with_imports(tree), check=check)


def against_eager(script: Script, difference: Difference) -> Script:
    """Runs twice, once without the compiler, and ends in an assertion that both give the same."""
    names, body = script.names, script.tree.body[:-1]
    kept = [each for each in body if isinstance(each, Import | Definition)]
    moved = [each for each in body if each not in kept]
    inside = set(walk(*moved))
    shared = {
        variable.name
        for variable, stores in names.stores.items()
        if variable.scope is names.tree and not inside.isdisjoint(stores)
        if not inside.issuperset(
            n for n in (*stores, *names.loads.get(variable, ())) if n not in script.condition
        )
    }
    result = trees.expression(RESULT)
    if moved and is_result(moved[-1]) and RESULT not in shared:
        result = vars(moved.pop())["value"]
    declared = trees.statements(f"global {', '.join(sorted(shared))}") if shared else []
    run = trees.free_name("run", names.words_in(names.tree))
    function, *ending = trees.statements(
        f"def {run}(): return _0\n"
        f"with torch.compiler.set_stance('force_eager'): expected = {run}()\n"
        f"torch.testing.assert_close({run}(), expected, rtol=0, atol={_tolerance(difference)})",
        result,
    )
    assert isinstance(function, Function)
    function.body[:0] = [*declared, *moved]
    tree = updated(script.tree, body=[*kept, function, *ending])
    return replace(script, tree=with_imports(tree), check=uid(ending[-1]))
