"""Reads a script's or a command's sources to say whether it may start warm, and with what.

It gets exactly the imports that it makes before anything else, in its own order, so there is
nothing that it could have done first.
"""

import ast
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path

from torchbisect.plumbing.imports import module_files, parse_python, parsed, with_imports
from torchbisect.probes.commands import pytest_paths
from torchbisect_workers.inside.preload import STAGES
from torchbisect_workers.orders import PythonCall, WarmPlan

# These libraries' imports look at neither the working folder nor the arguments.
OVER_TORCH = (
    *("accelerate", "diffusers", "lightning", "peft", "pytorch_lightning", "timm", "torchao"),
    *("torchaudio", "torchmetrics", "torchvision", "transformers", "trl"),
)
_SLOW = (*OVER_TORCH, "datasets", "pandas", "scipy", "sklearn")
_HARMLESS = frozenset(
    {"torch", *_SLOW, "numpy", "einops", "safetensors", "tokenizers", "tqdm", "yaml", "PIL"}
)
_SKIPPED = frozenset({*sys.stdlib_module_names, "pytest"})  # importing them later changes nothing

# Decorators that change only what they decorate
_MARKING = re.compile(
    r"(pytest|functools|dataclasses)\.[\w.]+|dataclass|staticmethod|classmethod|property"
)
Import = tuple[str, Path]  # `module` or `module:name`, and the file that imports it


class _CodeRunsError(Exception):
    pass


def first_imports(entries: Sequence[Path], folders: Sequence[Path]) -> list[Import]:
    """Those of the entry files in turn, through the local modules that they find in `folders`."""
    found: dict[str, Path] = {}
    with suppress(_CodeRunsError):
        for entry in entries:
            for name, file in _leading(entry, [entry.parent, *folders], set()):
                found.setdefault(name, file)
    return list(found.items())


def reaches_torch(imports: Iterable[tuple[str, object]]) -> bool:
    return any(_top(name) in ("torch", *OVER_TORCH) for name, _ in imports)


def _leading(file: Path, folders: Sequence[Path], seen: set[Path]) -> Iterator[Import]:
    seen.add(file)
    for statement in getattr(next(iter(parsed(file)), None), "body", ()):
        if not isinstance(statement, ast.Import | ast.ImportFrom):
            if not _is_inert(statement):
                raise _CodeRunsError
            continue
        dots = getattr(statement, "level", 0)
        for name in _names(statement):
            roots = file.parents[dots - 1 : dots] if dots else folders
            local = [path for root in roots for path in module_files(root, name.replace(":", "."))]
            for path in local:
                yield from () if path in seen else _leading(path, folders, seen)
            if local or _top(name) in _SKIPPED:
                continue
            if _top(name) not in _HARMLESS or name.endswith("*"):
                raise _CodeRunsError
            yield name, file


def _names(statement: ast.Import | ast.ImportFrom) -> list[str]:
    if isinstance(statement, ast.Import):
        return [alias.name for alias in statement.names]
    return [f"{statement.module or ''}:{alias.name}" for alias in statement.names]


def _is_inert(statement: ast.stmt) -> bool:
    """Whether it only defines something, and calls nothing."""
    if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef):
        is_hook = statement.name.startswith("pytest_")  # which runs before the tests are imported
        return not is_hook and not _calls(statement.args) and _only_marks(statement.decorator_list)
    if isinstance(statement, ast.ClassDef):
        return _only_marks(statement.decorator_list) and all(map(_is_inert, statement.body))
    if isinstance(statement, ast.Assign | ast.AnnAssign):
        targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
        names = [getattr(target, "id", "pytest_") for target in targets]
        return not any(name.startswith("pytest_") for name in names) and not _calls(statement)
    return isinstance(statement, ast.Expr | ast.Pass) and not _calls(statement)


def _only_marks(decorators: Sequence[ast.expr]) -> bool:
    def marks(node: ast.expr) -> bool:
        is_call = isinstance(node, ast.Call)
        name, *arguments = ast.iter_child_nodes(node) if is_call else [node]
        return bool(_MARKING.fullmatch(ast.unparse(name))) and not _calls(*arguments)

    return all(map(marks, decorators))


def _calls(*nodes: ast.AST) -> bool:
    return any(isinstance(each, ast.Call) for node in nodes for each in ast.walk(node))


def _top(name: str) -> str:
    return name.partition(":")[0].partition(".")[0]


_IMPORT_MACHINERY = ("sys.modules", "sys.meta_path", "sys.setdlopenflags")


def warm_plan(sources: Iterable[bytes], *, is_command: bool = False) -> WarmPlan | None:
    """An empty plan, or None if a warm start would gain nothing, or could change what it imports.

    A command's changes to `sys.path` are watched as it runs, since pytest makes them too.
    """
    imported: set[str] = set()
    used: set[str] = set()
    for source in sources:
        try:
            tree = parse_python(source)
        except SyntaxError:
            return None
        used.update(_chains(tree, dict(_aliases(tree, imported))))
    if not any(name.partition(".")[0] in ("torch", *OVER_TORCH) for name in imported):
        return None
    hooks = _IMPORT_MACHINERY if is_command else ("sys.path", *_IMPORT_MACHINERY)
    if any(_is_under(name, hook) for name in used | imported for hook in hooks):
        return None
    return WarmPlan()


def _aliases(tree: ast.AST, imported: set[str]) -> Iterator[tuple[str, str]]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                imported.add(alias.name)
                top = alias.name.partition(".")[0]
                yield (alias.asname, alias.name) if alias.asname else (top, top)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            for alias in node.names:
                imported.add(f"{node.module}.{alias.name}")
                yield alias.asname or alias.name, f"{node.module}.{alias.name}"


def _chains(tree: ast.AST, aliases: dict[str, str]) -> Iterator[str]:
    """Each `a.b.c` that starts at an imported name, spelled in full."""
    for node in ast.walk(tree):
        parts: list[str] = []
        while isinstance(node, ast.Attribute):
            parts.append(node.attr)
            node = node.value
        if parts and isinstance(node, ast.Name) and node.id in aliases:
            yield ".".join([aliases[node.id], *reversed(parts)])


def _is_under(name: str, parent: str) -> bool:
    return name == parent or name.startswith(f"{parent}.")


def candidate_plan(uncut: ast.Module, text: str) -> WarmPlan:
    """For a cut script: all of torch, and what the uncut one took from the slow libraries it has.

    That changes seldom, so a few warm processes serve every cut. A cold run has the last word.
    """
    imports = (s for s in uncut.body if isinstance(s, ast.Import | ast.ImportFrom))
    slow = [name for each in imports for name in _names(each) if _top(name) in _SLOW]
    kept = (n for n in slow if n[-1] != "*" and re.search(rf"(?m)^(import|from) {_top(n)}\b", text))
    stages = tuple((stage, modules[0]) for stage, modules in STAGES.items())
    return WarmPlan(tuple((name, "") for name in ("torch", *kept)), stages)


MOST_ENTRIES = 2000  # test files
DEFAULT_PORT = 29500


def command_plan(call: PythonCall, workdir: Path, tests: Sequence[str]) -> WarmPlan | None:
    """What a warm process should import for it. `tests` are those that it is to run, if not all."""
    folders = [workdir, workdir / "src"]
    entries = entry_files(call, workdir, tests)
    if not entries:  # an installed module, of which nothing is known
        return None
    try:
        sources = [path.read_bytes() for path in with_imports(entries, folders)]
    except OSError:
        return None
    # A warm rendezvous may get another port than a source that spells it out expects.
    port = call.torchrun and f":{call.torchrun.port or DEFAULT_PORT}".encode()
    if len(entries) > MOST_ENTRIES or any(port and port in source for source in sources):
        return None
    plan = warm_plan(sources, is_command=True)
    return plan and with_first_imports(plan, entries, folders, workdir)


def with_first_imports(
    plan: WarmPlan, entries: Sequence[Path], folders: Sequence[Path], workdir: Path
) -> WarmPlan | None:
    """None if anything runs before torch is imported, since a warm launch would reverse that."""
    found = first_imports(entries, folders)
    if not reaches_torch(found):
        return None
    return replace(plan, imports=tuple((n, os.path.relpath(file, workdir)) for n, file in found))


def entry_files(call: PythonCall, workdir: Path, tests: Sequence[str]) -> list[Path]:
    if call.is_pytest:
        named = [workdir / test.partition("::")[0] for test in tests]
        if not named or not all(map(os.path.isfile, named)):
            named = [workdir / path for path in pytest_paths(call) or ["."]]
        return list(dict.fromkeys(islice(_test_files(named, workdir), 10 * MOST_ENTRIES)))
    if call.kind == "script":
        return [workdir / call.target] if os.path.isfile(workdir / call.target) else []
    roots = (workdir, workdir / "src")
    return [path for root in roots for path in module_files(root, f"{call.target}.__main__")]


def _test_files(paths: Sequence[Path], workdir: Path) -> Iterator[Path]:
    """The files that pytest would import for these by default, each after its conftest.py."""
    for path in dict.fromkeys(paths):
        above = (up / "conftest.py" for up in path.parents[::-1] if up.is_relative_to(workdir))
        yield from filter(os.path.isfile, [*above, path])
        for parent, folders, names in os.walk(path):
            is_venv = "pyvenv.cfg" in names or "conda-meta" in folders
            folders[:] = [] if is_venv else sorted(name for name in folders if name[0] != ".")
            for name in sorted(names):
                is_test = name.startswith("test_") or name.endswith("_test.py")
                if name == "conftest.py" or (is_test and name.endswith(".py")):
                    yield Path(parent, name)
