"""The pass that runs one module or function by itself, on inputs like those that it got."""

import ast
from collections.abc import Iterator

from torchbisect.reduce import numbers
from torchbisect.reduce import tree as trees
from torchbisect.reduce.cut import Cut, Subject
from torchbisect.reduce.facts import Call
from torchbisect.reduce.names import parameters
from torchbisect.reduce.tree import Definition, Function, Import, uid, walk


def one_part_alone(subject: Subject) -> Iterator[Cut]:
    script, names = subject.script, subject.names
    compares = numbers.is_compared(script)
    # The script's own check would be left behind.
    if subject.keeps_numbers or (script.check is not None and not compares):
        return
    rest = [
        s
        for s in names.tree.body
        if not _is_kept(s) and s not in script.fixed and uid(s) != script.check
    ]
    changes = {uid(each): list[ast.AST]() for each in rest}
    changes |= {uid(s): [] for s in subject.statements() if numbers.is_result(s)}
    pointed_at = script.holders(script.path | script.hints)
    has_place = any(isinstance(each, ast.ClassDef) for each in pointed_at)
    tried = set()
    for call in subject.facts.calls.values():
        made = subject.vocabulary.lenient(f"{call.callee}({call.arguments})")
        if not isinstance(made, ast.Call) or not (root := _root(subject, made)):
            continue
        inside = any(each in pointed_at for each in _definitions(subject, root))
        chance = 0.6 if inside and has_place else 0.08 if has_place else 0.3
        what = ast.unparse(made.func).partition("(")[0], getattr(made.func, "attr", "")
        if what not in tried:
            tried.add(what)
            for variant, driver in _drivers(subject, call, made, root, compares=compares):
                last = [*_set_up(subject), *driver]
                # A call that was recorded before a parameter went is worth another try afterwards.
                given = sum(isinstance(node, ast.expr) for node in walk(made))
                yield Cut(
                    (*what, variant, given), changes, chance, last=last, worth=script.size / 2
                )


def _is_kept(statement: ast.stmt) -> bool:
    """If nothing reads it then, it goes too."""
    is_assignment = isinstance(statement, ast.Assign) and not trees.has(
        ast.Subscript | ast.Attribute, *statement.targets
    )
    return is_assignment or isinstance(statement, Import | Definition)


def _root(subject: Subject, call: ast.Call) -> ast.AST | None:
    """What defines the call's first name. One of torch's own modules is not worth a try."""
    name = next((node.id for node in walk(call.func) if isinstance(node, ast.Name)), "")
    stores = subject.names.stores.get(subject.names.find(subject.names.tree, name), [])
    if stores and isinstance(stores[0], ast.alias):
        return None if subject.names.target_of(stores[0]).startswith("torch") else stores[0]
    return stores[0] if stores else None


def _definitions(subject: Subject, root: ast.AST) -> set[ast.AST]:
    """It, and those that it names in turn."""
    found, waiting = set(), [root]
    while waiting:
        if (each := waiting.pop()) not in found:
            found.add(each)
            waiting += filter(None, map(subject.defined, walk(each)))
    return found


def _set_up(subject: Subject) -> list[ast.stmt]:
    """What the program tells torch itself, such as a setting, or to join its ranks."""

    def is_about_torch(statement: ast.stmt) -> bool:
        if not isinstance(statement, ast.Expr | ast.Assign) or statement in subject.script.fixed:
            return False
        read = [subject.names.imported_as(n) for n in walk(statement) if isinstance(n, ast.Name)]
        is_ending = trees.called_name(statement.value) == "destroy_process_group"
        return bool(read) and all(read) and read[0].startswith("torch") and not is_ending

    ran = subject.facts.ran
    found = [each for each in subject.statements() if uid(each) in ran and is_about_torch(each)]
    return [trees.duplicate(each) for each in sorted(found, key=lambda each: ran[uid(each)])]


def _drivers(
    subject: Subject, call: Call, made: ast.Call, root: ast.AST, *, compares: bool
) -> Iterator[tuple[str, list[ast.stmt]]]:
    """The statements that make the call again, for each thing that they could compare."""
    taken = subject.names.words_in(subject.names.tree)

    def assigned(wanted: str, value: ast.AST) -> str:
        name = trees.free_name(wanted, taken)
        taken.add(name)
        lines.append(f"{name} = {ast.unparse(value)}")
        return name

    lines: list[str] = []
    callee, model = ast.unparse(made.func), ""
    if isinstance(made.func, ast.Call):
        callee = model = assigned("model", made.func)
        lines += [f"{model}.{each}" for each in call.set_up]
    leaves = []
    wanted = _input_names(root)
    for at, value in enumerate(made.args):
        if "requires_grad" in ast.unparse(value) and isinstance(value, ast.Call):
            leaves.append(assigned([*wanted[at:], "x"][0], value))
            made.args[at] = trees.expression(leaves[-1])
    if call.options is not None:
        callee = f"torch.compile({', '.join(filter(None, [callee, call.options]))})"
    made.func = trees.expression(callee)
    if call.autocast:
        lines.append(f"with {call.autocast}:")
    output = assigned("output", made) + call.subscripts
    lines[-1] = f"    {lines[-1]}" if call.autocast else lines[-1]
    backward = [f"{output}.square().sum().backward()"] if call.has_gradient else []
    results = {"": ""}
    if compares:
        results = _results(subject, call, output, leaves, model)
    for variant, result in results.items():
        ending = [] if variant == "output" else [*backward]
        if result:
            ending.append(f"{numbers.RESULT} = {result}")
        yield variant, trees.statements("\n".join([*lines, *ending]))


def _input_names(root: ast.AST) -> list[str]:
    """Of a function, or of a module's `forward`."""
    if isinstance(root, Function):
        return [each.arg for each in parameters(root)]
    for method in getattr(root, "body", ()):
        if isinstance(method, Function) and method.name == "forward":
            return [each.arg for each in parameters(method)[1:]]
    return []


def _results(
    subject: Subject, call: Call, output: str, leaves: list[str], model: str
) -> dict[str, str]:
    """The expressions that could show the difference: gradients, if the script now looks at one."""
    if not (call.has_gradient and ".grad" in subject.script.text):
        return {"output": output}
    results = {"input": f"{leaves[0]}.grad"} if leaves else {}
    if model:
        results["weights"] = numbers.GRADIENT_NORMS.format(model)
    return results
