"""The imports that a program makes before it does anything else.

Making exactly those ahead of it, in its own order, leaves nothing for it to have done first.
"""

import ast
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from torchbisect.plumbing.imports import module_files, parsed

# These libraries' imports look at neither the working folder nor the arguments.
OVER_TORCH = (
    *("accelerate", "diffusers", "lightning", "peft", "pytorch_lightning", "timm", "torchao"),
    *("torchaudio", "torchmetrics", "torchvision", "transformers", "trl"),
)
_HARMLESS = frozenset(
    {
        *("torch", *OVER_TORCH, "datasets", "pandas", "scipy", "sklearn"),
        *("numpy", "einops", "safetensors", "tokenizers", "tqdm", "yaml", "PIL"),
    }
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
