"""Makes an overlay's edits in the memory of a warm rank, which has imported the files without them.

A plan has each file's `path`, the `blob` of its new text, and the `steps` that bring its module up
to date, or null if none can. A step has the `owner`, which is the path of classes that it is in,
and one of:

function  `source` replaces the code of `name`, which begins at `line`
add       `source` binds new names
remove    the class loses `name`
"""

from __future__ import annotations
import __future__

import functools
import gc
import importlib.machinery
import importlib.util
import linecache
import os
import sys
from types import CodeType, FunctionType
from typing import Any

_OWNER = "_torchbisect_owner"


@functools.cache
def live_functions() -> dict[str, list[FunctionType]]:
    """By file. The warm process lists them once, since a rank would copy every page to do so."""
    found: dict[str, list[FunctionType]] = {}
    gc.unfreeze()
    for each in gc.get_objects():
        if type(each) is FunctionType:
            found.setdefault(each.__code__.co_filename, []).append(each)
    gc.freeze()
    return found


def objection(plan: list[dict[str, Any]]) -> str | None:
    for file in plan:
        if file["steps"] is None and _module_name(file["path"]) in sys.modules:
            return f"{file['path']} changes in what runs as it is imported"
    return None


def swap(plan: list[dict[str, Any]], site: str) -> None:
    """Raises whatever the edits raise. The process is of no use after that."""
    files = {_module_name(file["path"]): file for file in plan}
    loaded = {name: files.pop(name) for name in list(files) if name in sys.modules}
    sys.meta_path.insert(0, _Finder(files, site))
    todo = [(sys.modules[name], step) for name, file in loaded.items() for step in file["steps"]]
    while todo:  # a step may need a name that a step of another file adds
        failed = []
        for module, step in todo:
            try:
                _take(module, step)
            except (ImportError, NameError, AttributeError):
                failed.append((module, step))
                if len(failed) == len(todo):
                    raise
        todo = failed


def _module_name(path: str) -> str:
    return path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")


def _take(module: Any, step: dict[str, Any]) -> None:
    owner = functools.reduce(getattr, step["owner"], module)
    if step["do"] == "remove":
        delattr(owner, step["name"])
        return
    bound = _run(module, owner, step["source"])
    if step["do"] == "add":
        for name, value in bound.items():
            setattr(owner, name, value)
            if owner is not module and hasattr(type(value), "__set_name__"):
                value.__set_name__(owner, name)
        return
    new = next(value for value in bound.values() if isinstance(value, FunctionType))
    live = live_functions().get(module.__file__, [])
    olds = [f for f in live if _key(f.__code__) == (step["name"], step["line"])]
    for old in olds:
        _swap_closures(old.__code__, new.__code__, live)
        _replace(old, new.__code__)
        old.__defaults__ = new.__defaults__
        old.__kwdefaults__ = new.__kwdefaults__


def _key(code: CodeType) -> tuple[str, int]:
    return code.co_name, code.co_firstlineno


def _swap_closures(old: CodeType, new: CodeType, live: list[FunctionType]) -> None:
    """Give the functions that `old` made during imports, as a decorator does, their new code."""
    olds, news = ([c for c in code.co_consts if isinstance(c, CodeType)] for code in (old, new))
    for name in {code.co_name for code in olds}:
        ours, twins = ([code for code in some if code.co_name == name] for some in (olds, news))
        for at, inner in enumerate(ours):
            made = [each for each in live if each.__code__ is inner]
            if len(ours) == len(twins):
                _swap_closures(inner, twins[at], live)
                for function in made:
                    _replace(function, twins[at])
            elif made:
                raise ValueError(f"there is no telling which {name} is the new one")


def _replace(function: FunctionType, code: CodeType) -> None:
    if function.__code__.co_freevars != code.co_freevars:
        raise ValueError(f"{code.co_name} needs another closure")
    function.__code__ = code


def _run(module: Any, owner: Any, source: str) -> dict[str, Any]:
    """The names that the source binds, when it runs as a part of the module or of that class."""
    bound: dict[str, Any] = {}

    class Members(type):
        @classmethod
        def __prepare__(cls, *_: Any, **__: Any) -> dict[str, Any]:
            return dict(vars(owner))

        def __new__(cls, _name: str, _bases: Any, members: dict[str, Any]) -> Any:
            if cell := members.pop("__classcell__", None):  # for `super()`
                cell.cell_contents = owner
            old = vars(owner)
            new = (name for name in members if name not in old or members[name] is not old[name])
            bound.update({name: members[name] for name in new if name not in _OF_EVERY_CLASS})
            return owner

    if owner is not module:
        source = f"class {owner.__name__}(metaclass={_OWNER}):\n{source}"
    elif source[:1].isspace():
        source = f"if 1:\n{source}"
    # Under the module's name, which Dynamo's rules go by, and after its last line.
    lines = linecache.getlines(module.__file__)
    _show(module.__file__, [*lines, *source.splitlines(keepends=True)])
    is_lazy = vars(module).get("annotations") is __future__.annotations
    flags = __future__.annotations.compiler_flag if is_lazy else 0
    code = compile("\n" * len(lines) + source, module.__file__, "exec", flags, dont_inherit=True)
    exec(code, vars(module), bound if owner is module else {_OWNER: Members})
    return bound


_OF_EVERY_CLASS = (
    *("__module__", "__qualname__", "__firstlineno__", "__static_attributes__"),
    "__classdictcell__",
)


def _show(path: str, lines: list[str]) -> None:
    """Let tracebacks and `inspect` find these lines. With no time, the entry is never checked."""
    linecache.cache[path] = (0, None, lines, path)


class _Loader(importlib.machinery.SourceFileLoader):
    blob = ""

    def get_code(self, _name: str | None) -> CodeType:
        text = importlib.util.decode_source(self.get_data(self.blob))
        _show(self.path, text.splitlines(keepends=True))
        return compile(text, self.path, "exec", dont_inherit=True)


class _Finder:
    """Serves the new text of the modules that are not imported yet."""

    def __init__(self, files: dict[str, dict[str, Any]], site: str) -> None:
        self.files, self.site = files, site

    def find_spec(self, name: str, *_: Any) -> Any:
        if name not in self.files:
            return None
        loader = _Loader(name, os.path.join(self.site, self.files[name]["path"]))
        loader.blob = self.files[name]["blob"]
        return importlib.util.spec_from_file_location(name, loader.path, loader=loader)
