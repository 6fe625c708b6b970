"""The calls of a script's own functions, and which argument each parameter gets in them."""

import ast
from collections.abc import Collection

from torchbisect.reduce.facts import Facts
from torchbisect.reduce.names import Names
from torchbisect.reduce.tree import Function, called_name, uid, updated

CALLED_AS_INSTANCE = ("forward", "__call__")


def owner_of(function: Function, names: Names) -> ast.ClassDef | None:
    parent = names.parent[function]
    return parent if isinstance(parent, ast.ClassDef) else None


def takes_self(function: Function, names: Names) -> bool:
    is_static = any(ast.unparse(each) == "staticmethod" for each in function.decorator_list)
    return owner_of(function, names) is not None and not is_static


def without_self(function: Function, parameters: list[ast.arg], names: Names) -> list[ast.arg]:
    return parameters[1:] if takes_self(function, names) else parameters


def is_instance(node: ast.AST, owner: ast.ClassDef, names: Names, facts: Facts) -> bool:
    """Whether the expression was seen to be one of that class, or is its `self`."""
    if facts.first(node):
        return facts.form(node) == owner.name
    store = names.only_store(node)
    if not isinstance(store, ast.arg) or not isinstance(method := names.scope[store], Function):
        return False
    return names.parent[method] is owner and method.args.args[:1] == [store]


def calls_of(function: Function, names: Names, facts: Facts) -> list[ast.Call]:
    """All of them, or none if it is used in any other way. A library may call `forward` too."""
    owner, uses = owner_of(function, names), list[ast.AST]()
    if owner is None or function.name == "__init__":
        if names.only_store(owner or function) and not (owner and owner.decorator_list):
            uses += names.readers(owner or function)
    elif function.name in CALLED_AS_INSTANCE:
        callees = (node.func for node in names.nodes if isinstance(node, ast.Call))
        uses += [callee for callee in callees if is_instance(callee, owner, names, facts)]
    else:
        for use in names.attributes.get(function.name, ()):
            if is_instance(use.value, owner, names, facts):
                uses.append(use)
            elif not facts.first(use.value) and not names.imported_as(use):
                return []
    calls = [names.parent[use] for use in uses]
    direct = [
        c for c, use in zip(calls, uses, strict=True) if isinstance(c, ast.Call) and c.func is use
    ]
    return direct if len(direct) == len(uses) else []


def compiled_calls_of(function: Function, names: Names) -> list[ast.Call]:
    """As in `torch.compile(function)(x)`. None if it is used in any other way."""
    uses = [] if owner_of(function, names) else names.readers(function)
    wrappers = [names.parent[use] for use in uses if called_name(names.parent[use]) == "compile"]
    outer = [(names.parent[wrapper], wrapper) for wrapper in wrappers]
    calls = [c for c, wrapper in outer if isinstance(c, ast.Call) and c.func is wrapper]
    return calls if len(calls) == len(uses) else []


def defaults_of(function: Function) -> dict[ast.arg, ast.expr]:
    own = function.args
    found = dict(zip([*own.posonlyargs, *own.args][::-1], own.defaults[::-1], strict=False))
    return found | {p: d for p, d in zip(own.kwonlyargs, own.kw_defaults, strict=True) if d}


def bound(function: Function, call: ast.Call, names: Names) -> dict[ast.arg, ast.expr] | None:
    """What the call gives each parameter but `self`. None if that cannot be told from its text."""
    own = function.args
    positional = without_self(function, [*own.posonlyargs, *own.args], names)
    by_name = {parameter.arg: parameter for parameter in (*positional, *own.kwonlyargs)}
    is_spread = any(isinstance(arg, ast.Starred) for arg in call.args)
    if is_spread or len(call.args) > len(positional):
        return None
    if not all(keyword.arg in by_name for keyword in call.keywords):
        return None
    given = dict(zip(positional, call.args, strict=False))
    return given | {by_name[keyword.arg or ""]: keyword.value for keyword in call.keywords}


def unread_parameters(function: Function, names: Names) -> list[ast.arg]:
    own = function.args
    named = without_self(function, [*own.posonlyargs, *own.args], names) + own.kwonlyargs
    every = [*named, *filter(None, [own.vararg, own.kwarg])]
    return [parameter for parameter in every if not names.readers(parameter)]


def without_parameters(
    function: Function, dropped: Collection[ast.arg], calls: list[ast.Call], names: Names
) -> dict[int, list[ast.AST]]:
    """The changes that take these out of the function, and out of its calls. Perhaps none."""
    own, defaults = function.args, defaults_of(function)
    changes: dict[int, list[ast.AST]] = {}
    for call in calls:
        if (given := bound(function, call, names)) is None:
            return {}
        for value in (given[parameter] for parameter in dropped if parameter in given):
            is_keyword = isinstance(names.parent[value], ast.keyword)
            changes[uid(names.parent[value] if is_keyword else value)] = []
    for parameter in dropped:
        changes[uid(parameter)] = []
        if parameter in defaults and parameter not in own.kwonlyargs:
            changes[uid(defaults[parameter])] = []
    kept = [defaults.get(parameter) for parameter in own.kwonlyargs if parameter not in dropped]
    return changes | {uid(own): [updated(own, kw_defaults=kept)]}
