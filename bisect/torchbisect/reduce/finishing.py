"""Makes a script fit to hand over: its variables inside it, formatted, and with a heading."""

import ast
import subprocess
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import replace

from ruff.__main__ import find_ruff_bin

from torchbisect.plumbing.imports import parse_python
from torchbisect.reduce import tree as trees
from torchbisect.reduce.script import SWITCH, Script, either
from torchbisect.reduce.tree import updated, walk

WIDTH = 100


def with_strings_of(script: Script, text: str) -> Script:
    """The script with the strings of a text that differs from its own in nothing else."""
    ours = (node for node in walk(script.tree) if isinstance(node, ast.Constant))
    theirs = (node for node in walk(parse_python(text)) if isinstance(node, ast.Constant))
    pairs = [
        (old, new) for old, new in zip(ours, theirs, strict=False) if isinstance(old.value, str)
    ]
    changes = {
        trees.uid(old): [updated(old, value=new.value)]
        for old, new in pairs
        if old.value != new.value
    }
    return replace(script, tree=trees.rebuilt(script.tree, changes)) if changes else script


def with_variables_inside(script: Script) -> Script:
    """They are set before anything is imported that could read them. An idle switch goes."""
    lines = ["import os"] if script.launch.variables else []
    for name, failing, passing in script.launch.variables:
        line = f"os.environ[{name!r}] = {either(failing, passing)}"
        if failing is None or passing is None:
            condition, value = (SWITCH, failing) if passing is None else (f"not {SWITCH}", passing)
            line = f"if {condition}: os.environ[{name!r}] = {value!r}"
        lines.append(line)
    first, rest = trees.statements("\n".join(lines)), script.tree.body
    future = [each for each in rest if getattr(each, "module", "") == "__future__"]
    switch = [each for each in rest if ast.unparse(each) == f"{SWITCH} = True"]
    if any(SWITCH in line for line in lines):
        first[1:1] = switch
    elif script.text.count(SWITCH) > 1:
        switch = []
    moved = [
        *future,
        *switch,
        *(each for each in rest if lines and ast.unparse(each) == "import os"),
    ]
    tree = updated(
        script.tree, body=[*future, *first, *(each for each in rest if each not in moved)]
    )
    return replace(script, tree=tree, launch=script.launch._replace(variables=()))


def with_imports_joined(script: Script) -> Script:
    """The names from one module share a line, as far as they fit."""
    body: list[ast.stmt] = []
    lines: dict[str | None, int] = {}  # where each module's last import stands
    for statement in script.tree.body:
        if not isinstance(statement, ast.ImportFrom) or statement.names[0].name == "*":
            body.append(statement)
            continue
        if (at := lines.get(statement.module)) is not None:
            joined = updated(body[at], names=[*vars(body[at])["names"], *statement.names])
            if len(ast.unparse(joined)) <= WIDTH:
                body[at] = joined
                continue
        lines[statement.module] = len(body)
        body.append(statement)
    return replace(script, tree=updated(script.tree, body=body))


def formatted(text: str) -> str:
    words = [find_ruff_bin(), "format", "--isolated", "--no-cache", f"--line-length={WIDTH}", "-"]
    words.append("--config=format.skip-magic-trailing-comma=true")
    return subprocess.run(words, input=text, capture_output=True, encoding="utf-8").stdout or text


def lines_of_code(text: str) -> int:
    return sum(line.strip()[:1] not in ("", "#") for line in text.splitlines())


def heading(sentences: Iterable[str], requirements: Sequence[str]) -> str:
    """Comments. The requirements are a PEP 723 block, which `bisect` and `uv run` both read."""
    wrapper = textwrap.TextWrapper(
        WIDTH - 2, subsequent_indent="    ", break_long_words=False, break_on_hyphens=False
    )
    lines = [line for each in sentences for line in wrapper.wrap(each)]
    if requirements:
        listed = ", ".join(f'"{each}"' for each in requirements)
        lines += ["/// script", f"dependencies = [{listed}]", "///"]
    return "".join(f"# {line}\n" for line in lines)
