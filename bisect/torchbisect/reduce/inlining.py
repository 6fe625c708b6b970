"""The passes that put a function's, a variable's or a class's code where it is used."""

import ast
import re
import string
from collections.abc import Iterator, Sequence

from torchbisect.plumbing.imports import dotted
from torchbisect.reduce import calls
from torchbisect.reduce import tree as trees
from torchbisect.reduce.cut import Cut, Subject
from torchbisect.reduce.names import Variable, parameters
from torchbisect.reduce.tidy import registered_name
from torchbisect.reduce.tree import Changes, Comprehension, Definition, Function, uid, updated, walk

WIDEST = 96  # a longer line would be wrapped, and save nothing
# A module's own methods that do not matter to a function. Each returns the module.
_CONVERTING = ("to", "cpu", "cuda", "train", "eval", "float", "zero_grad")


def inline_functions(subject: Subject) -> Iterator[Cut]:
    for function in (each for each in subject.statements() if isinstance(each, ast.FunctionDef)):
        if function.name in calls.CALLED_AS_INSTANCE or function.name.startswith("__"):
            continue
        sites = calls.calls_of(function, subject.names, subject.facts)
        if not sites or any(
            site in subject.script.fixed or site in walk(function) for site in sites
        ):
            continue
        if changes := _substituted(subject, function, sites) or _spliced(subject, function, sites):
            is_compiled = any(
                value and value.is_compiled for value in map(subject.facts.first, sites)
            )
            yield Cut(uid(function), changes | {uid(function): []}, 0.75 if is_compiled else 0.9)


def _arguments(
    subject: Subject, function: Function, call: ast.Call
) -> dict[ast.arg, ast.expr] | None:
    """For every parameter."""
    given = calls.bound(function, call, subject.names)
    if given is None:
        return None
    defaults = {p: trees.duplicate(value) for p, value in calls.defaults_of(function).items()}
    if calls.takes_self(function, subject.names):
        given[function.args.args[0]] = getattr(call.func, "value", call.func)
    every = defaults | given
    return every if len(every) == len(parameters(function)) else None


def _substituted(subject: Subject, function: Function, sites: Sequence[ast.Call]) -> Changes:
    """A function that only returns an expression, as that expression at each call."""
    [only, *more] = function.body
    if more or function.decorator_list or not (isinstance(only, ast.Return) and only.value):
        return {}
    changes: Changes = {}
    for site in sites:
        if (given := _arguments(subject, function, site)) is None:
            return {}
        readers = {reader: given[p] for p in given for reader in subject.names.readers(p)}
        if any(subject.names.readers(p)[1:] and trees.has(ast.Call, given[p]) for p in given):
            return {}
        is_once = len(sites) == 1 and len(set(readers.values())) == len(readers)
        filled = {uid(reader): [value] for reader, value in readers.items()}
        changes[uid(site)] = trees.children(trees.rebuilt(only, filled, keeps_ids=is_once))
    return changes


def _spliced(subject: Subject, function: Function, sites: Sequence[ast.Call]) -> Changes:
    """A function that is called once, as statements before that call."""
    names, (site, *more) = subject.names, sites
    statement, given = names.statement(site), _arguments(subject, function, site)
    if (
        more
        or given is None
        or isinstance(names.scope[site], ast.Lambda | Comprehension | ast.ClassDef)
    ):
        return {}
    own = [node for node in walk(*function.body) if names.scope[node] is function]
    yields = [node for node in own if isinstance(node, ast.Yield | ast.YieldFrom)]
    if isinstance(statement, ast.While | Definition):
        return {}
    body, changes = _body_in(subject, function, given, names.scope[site])
    if function.decorator_list or yields:
        around = _around_block(subject, function, site, yields)
        return changes | around | {uid(statement): [*body]} if around else {}
    *leading, last = body or trees.statements("pass")
    if not any(isinstance(node, ast.Return) and node is not last for node in own):
        result = trees.expression("None")
        if isinstance(last, ast.Return):
            body, result = leading, last.value or result
        return changes | {uid(site): [result], uid(statement): [*body, statement]}
    if getattr(statement, "value", None) is not site:
        return {}
    ended = _ending_in(body, statement)
    return {} if ended is None else changes | {uid(statement): [*ended]}


def _ending_in(block: Sequence[ast.stmt], call: ast.stmt) -> list[ast.stmt] | None:
    """The block with the calling statement for each `return`. None if more would run after one."""
    at = next((n for n, each in enumerate(block) if trees.has(ast.Return, each)), None)
    if at is None:
        return list(block)
    before, first, rest = block[:at], block[at], block[at + 1 :]
    if isinstance(first, ast.Return):
        return [
            *before,
            updated(trees.duplicate(call), value=first.value or trees.expression("None")),
        ]
    if isinstance(first, ast.With) and not rest and (body := _ending_in(first.body, call)):
        return [*before, updated(first, body=body)]
    if isinstance(first, ast.If) and (not rest or isinstance(first.body[-1], ast.Return)):
        body, orelse = _ending_in(first.body, call), _ending_in([*first.orelse, *rest], call)
        if body is not None and orelse is not None:
            return [*before, updated(first, body=body, orelse=orelse)]
    return None


def _around_block(
    subject: Subject, function: Function, site: ast.Call, yields: Sequence[ast.AST]
) -> Changes:
    """A context manager's one `yield`, as the block of the `with` that calls it."""
    statement = subject.names.statement(site)
    decorators = [dotted(each).rpartition(".")[2] for each in function.decorator_list]
    if not isinstance(statement, ast.With) or decorators != ["contextmanager"] or len(yields) != 1:
        return {}
    item, pause = statement.items[0], subject.names.parent[yields[0]]
    if statement.items[1:] or item.optional_vars or not isinstance(pause, ast.Expr):
        return {}
    return {uid(pause): [*statement.body]}


def _body_in(
    subject: Subject, function: Function, given: dict[ast.arg, ast.expr], scope: ast.AST
) -> tuple[list[ast.stmt], Changes]:
    """The function's statements as they must be in that scope, and the changes inside them."""
    names, changes = subject.names, Changes()
    outer = {n for n in walk(scope) if n in names.variable} - set(walk(function))
    taken = {names.variable[n].name for n in outer if scope is not names.tree or names.is_global(n)}
    taken |= {
        v.name for n in walk(function) if (v := names.variable.get(n)) and v.scope is names.tree
    }
    opening: list[ast.stmt] = []
    for variable in [each for each in names.stores if each.scope is function]:
        first = names.stores[variable][0]
        value = given.get(first) if isinstance(first, ast.arg) else None
        is_set_once = len(names.stores[variable]) == 1
        if isinstance(value, ast.Name) and is_set_once:
            changes |= _renamed(subject, variable, value.id)
            continue
        name = trees.free_name(variable.name, taken)
        taken.add(name)
        changes |= _renamed(subject, variable, name)
        if value:
            opening += trees.statements(f"{name} = _0", value)
    declarations = [each for each in function.body if isinstance(each, ast.Global)]
    dropped = declarations if scope is names.tree else []
    return [*opening, *(each for each in function.body if each not in dropped)], changes


def _renamed(subject: Subject, variable: Variable, name: str) -> Changes:
    nodes = (*subject.names.stores[variable], *subject.names.loads.get(variable, ()))
    fields = {ast.Name: "id", ast.alias: "asname"}
    return {
        uid(node): [updated(node, **{fields.get(type(node), "name"): name})]
        for node in nodes
        if name != variable.name and not isinstance(node, ast.arg)
    }


def inline_variables(subject: Subject) -> Iterator[Cut]:
    names = subject.names
    for statement in subject.statements():
        match statement:
            case ast.Assign([ast.Name() as target], value) if not subject.is_field(statement):
                readers = names.readers(target)
            case _:
                continue
        is_plain = isinstance(value, ast.Constant) or bool(
            names.only_store(value) or names.imported_as(value)
        )
        if names.only_store(target) and is_plain and readers:
            changes: Changes = {uid(each): [trees.duplicate(value)] for each in readers}
            yield Cut(uid(statement), changes | {uid(statement): []}, 0.9)
        elif (
            reader := _sole_reader(subject, statement, target)
        ) and reader not in subject.script.fixed:
            line = ast.unparse(names.statement(reader)).partition("\n")[0]
            indent = 4 * (len(list(names.ancestors(statement))) - 1)
            if indent + len(line) + len(ast.unparse(value)) - len(target.id) <= WIDEST:
                yield Cut(uid(statement), {uid(reader): [value], uid(statement): []}, 0.85)


def _sole_reader(subject: Subject, statement: ast.stmt, target: ast.Name) -> ast.Name | None:
    """The one place that reads what the statement sets, if that runs once and in the same block."""
    names = subject.names
    block, readers = names.block(statement), names.readers(target)
    if any(names.scope[each] is not names.scope[target] for each in readers):
        return None
    for later in block[block.index(statement) + 1 :]:
        inside = [each for each in readers if later in names.ancestors(each)]
        stores = [
            each for each in names.stores[names.variable[target]] if later in names.ancestors(each)
        ]
        if inside or stores:
            is_set = isinstance(later, ast.Assign) and bool(stores)
            is_last = is_set or isinstance(later, ast.Return) or (len(readers) == 1 and not stores)
            is_once = len(inside) == 1 and names.statement(inside[0]) is later
            return inside[0] if is_last and is_once and not isinstance(later, ast.While) else None
    return None


def inline_contexts(subject: Subject) -> Iterator[Cut]:
    """A plain call in place of the `with` of one of the script's classes. It is never left."""
    names = subject.names
    for statement in subject.statements():
        match statement:
            case ast.With([ast.withitem(ast.Call(callee) as context, target)], body):
                owner = subject.defined(callee)
            case _:
                continue
        if not isinstance(owner, ast.ClassDef) or names.readers(owner)[1:]:
            continue
        methods = {each.name: each for each in owner.body if isinstance(each, Function)}
        if not methods.keys() >= {"__enter__", "__exit__"}:
            continue
        enter, name = methods["__enter__"], trees.free_name("enter", names.attributes)
        changes: Changes = {uid(enter): [updated(enter, name=name)], uid(methods["__exit__"]): []}
        opening = f"_1 = _0.{name}()" if target else f"_0.{name}()"
        if isinstance(target, ast.Name) and ast.unparse(enter.body[-1]) == "return self":
            opening = f"_1 = _0\n{target.id}.{name}()"
            changes[uid(enter.body[-1])] = []
        changes[uid(statement)] = [*trees.statements(opening, context, target or context), *body]
        yield Cut(uid(statement), changes, 0.7, worth=2 * trees.STATEMENT_SIZE)


def own_names(subject: Subject) -> Iterator[Cut]:
    """The user's name again, for a variable that got a number because that name was taken."""
    names = subject.names
    for variable, stores in names.stores.items():
        plain = variable.name.rstrip(string.digits)
        if plain == variable.name or subject.vocabulary.has_word(variable.name):
            continue
        nodes = (*stores, *names.loads.get(variable, ()))
        meant = {names.find(names.scope[node], plain) for node in nodes}
        is_taken = plain in names.words_in(variable.scope) or not meant.isdisjoint(names.stores)
        if not (is_taken or any(isinstance(store, ast.arg) for store in stores)):
            yield Cut(uid(stores[0]), _renamed(subject, variable, plain), 0.99, worth=1)


def dissolve_classes(subject: Subject) -> Iterator[Cut]:
    """Variables and functions in place of a class that has one instance."""
    names = subject.names
    for owner in (each for each in names.tree.body if isinstance(each, ast.ClassDef)):
        readers, bases = names.readers(owner), [ast.unparse(each) for each in owner.bases]
        site = names.parent[readers[0]] if len(readers) == 1 else None
        is_plain = all(each.rpartition(".")[2] in ("Module", "object") for each in bases)
        if not (isinstance(site, ast.Call) and site.func is readers[0] and is_plain):
            continue
        if names.scope[site] is not names.tree or owner.decorator_list:
            continue
        if changes := _Dissolving(subject, owner, site).changes():
            chance = 0.05 if _is_handed_over(subject, owner) else 0.7
            yield Cut(uid(owner), changes, chance, worth=trees.STATEMENT_SIZE)


def _is_handed_over(subject: Subject, owner: ast.ClassDef) -> bool:
    """Whether a library gets the instance, and so may need it to be one. The compiler does not."""
    for call in (node for node in subject.names.nodes if isinstance(node, ast.Call)):
        given = (*call.args, *(keyword.value for keyword in call.keywords))
        is_library = subject.names.imported_as(call.func) and trees.called_name(call) != "compile"
        if is_library and any(subject.facts.form(each) == owner.name for each in given):
            return True
    return False


class _Dissolving:
    def __init__(self, subject: Subject, owner: ast.ClassDef, site: ast.Call) -> None:
        self._subject, self._names, self._owner, self._site = subject, subject.names, owner, site
        self._methods = {each.name: each for each in owner.body if isinstance(each, Function)}
        self._uses = [
            use
            for uses in subject.names.attributes.values()
            for use in uses
            if calls.is_instance(use.value, owner, subject.names, subject.facts)
        ]
        self._registered = {s: name for s in walk(owner) if (name := registered_name(s))}
        self._stored = [use for use in self._uses if isinstance(use.ctx, ast.Store)]
        snake = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", owner.name).lower().strip("_")
        members = (*self._methods, *self._registered.values(), *(use.attr for use in self._stored))
        own = {each.name for each in self._names.variable.values()}
        is_free = own - {
            v.name for v in self._names.stores if v.scope in (owner, self._methods.get("__init__"))
        }
        taken = is_free | self._names.words_in(self._names.tree)
        self._new: dict[str, str] = {}
        for member in dict.fromkeys(members):
            wanted = snake if member in calls.CALLED_AS_INSTANCE else member
            self._new[member] = trees.free_name(wanted, taken)
            taken.add(self._new[member])

    def changes(self) -> Changes:
        names, init = self._names, self._methods.get("__init__")
        others = [each for each in self._methods.values() if each is not init]
        is_special = any(
            m.name[:2] == "__" and m.name not in calls.CALLED_AS_INSTANCE for m in others
        )
        if is_special or not all(
            isinstance(each, Function | ast.Pass) for each in self._owner.body
        ):
            return {}
        entry = next((self._new[n] for n in calls.CALLED_AS_INSTANCE if n in self._methods), "None")
        changes: Changes = {uid(self._site): [trees.expression(entry)]}
        if init:
            if (given := calls.bound(init, self._site, names)) is None:
                return {}
            body, inside = _body_in(
                self._subject, init, calls.defaults_of(init) | given, names.tree
            )
            statement = names.statement(self._site)
            body = [each for each in body if not ast.unparse(each).startswith("super(")]
            changes |= inside | {uid(statement): [*body, statement]}
        for use in self._uses:
            changes |= self._without_instance(use)
        for registration, name in self._registered.items():
            value = vars(registration)["value"].args[1]
            changes[uid(registration)] = [*trees.statements(f"{self._new[name]} = _0", value)]
        return changes | {uid(self._owner): [*map(self._as_function, others)]}

    def _without_instance(self, use: ast.Attribute) -> Changes:
        call, method = self._names.parent[use], self._methods.get(use.attr)
        if use.attr in self._new:
            is_property = method and any(
                ast.unparse(d) == "property" for d in method.decorator_list
            )
            name = ast.Name(self._new[use.attr], use.ctx)
            return {
                uid(use): [
                    trees.expression("_0()", name) if is_property else trees.in_place_of(use, name)
                ]
            }
        if use.attr in _CONVERTING and isinstance(call, ast.Call):
            return {uid(call): [use.value]}
        if use.attr == "parameters" and isinstance(call, ast.Call):
            return {uid(call): [trees.expression(f"[{', '.join(self._parameters())}]")]}
        return {}

    def _parameters(self) -> Iterator[str]:
        for use in {use.attr: use for use in self._stored}.values():
            value = getattr(self._names.parent[use], "value", use)
            if trees.called_name(value) == "Parameter":
                yield self._new[use.attr]
            elif self._subject.facts.kind(value) == "module":
                yield f"*{self._new[use.attr]}.parameters()"

    def _as_function(self, method: Function) -> Function:
        own = updated(method.args, args=calls.without_self(method, method.args.args, self._names))
        assigned = {
            self._new[use.attr] for use in self._stored if method in self._names.ancestors(use)
        }
        declared = trees.statements(f"global {', '.join(sorted(assigned))}") if assigned else []
        marks = ("staticmethod", "property")
        decorators = [each for each in method.decorator_list if ast.unparse(each) not in marks]
        body = [*declared, *method.body]
        return updated(
            method, name=self._new[method.name], args=own, body=body, decorator_list=decorators
        )
