"""Finds the Python in an issue's text, fenced or not. No I/O."""

import ast
import re
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from torchbisect.config.pasted import python_text
from torchbisect.config.pasted.magics import without_magics

MOST_LINES = 5000  # of one block that has no fence
MOST_STARTS = 200
MOST_CUTS = 30  # of one block, each at the line of a syntax error
_OF_PYTHON = ("", "python", "python3", "py", "py3", "pycon", "ipython", "ipython3")
_IMPORT = re.compile(r"[ \t]*(?:import [A-Za-z_][\w.]*|from [\w.]+ import )")
_PROMPT = re.compile(r"[ \t]*(?:>>>|\.\.\.:?|In \[\d*\]:)(?: |$)")
_AT_A_PROMPT = re.compile(r"^[ \t]*(?:>>>|In \[\d*\]:) ", re.MULTILINE)
_OUTPUT = re.compile(r'.{0,20}(?:Traceback \(|File ")|\s*\$ |\W*(?:[Oo]utput|[Ee]rror|[Rr]esult)')
_CODE = re.compile(
    r"\s*(?:[\w.]+ = \S|(?:assert|def|class|for|with) .*[\w:)]$"
    r"|(?!tensor|array|torch\.Size)[\w.]+\(.*\)$)"
)
_QUOTES = str.maketrans("“”‘’", "\"\"''")


@dataclass(frozen=True)
class Block:
    first: int  # its line in the text
    code: str
    broken: int | None = None  # a line that is no Python, though more of it follows

    @property
    def last(self) -> int:
        return self.first + self.code.count("\n")

    @cached_property
    def tree(self) -> ast.Module:
        return python_text.parse(self.code)

    @cached_property
    def defines(self) -> set[str]:
        return python_text.bound_names(self.tree)

    @cached_property
    def needs(self) -> set[str]:
        return python_text.unknown_names(self.tree)

    @cached_property
    def acts(self) -> bool:
        """Whether it does more than import and define."""
        kinds = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
        doing = (each for each in self.tree.body if not isinstance(each, kinds))
        active = ast.Call | ast.Assert | ast.Raise
        return any(isinstance(node, active) for each in doing for node in ast.walk(each))


def candidates(text: str) -> list[Block]:
    """The blocks that could be the repro, or a part of it."""
    lines = text.split("\n")
    for blocks in map(list, (_fenced(text), _unfenced(lines, 1))):
        distinct = list({ast.dump(block.tree): block for block in reversed(blocks)}.values())[::-1]
        if found := _plausible(sorted(distinct, key=lambda block: block.first)):
            return found
    return []


def _plausible(blocks: Sequence[Block]) -> list[Block]:
    whole = [b for b in blocks if python_text.imported(b.tree)]
    whole = whole or [b for b in blocks if "torch" in python_text.free_names(b.tree)]
    # A quoted piece of torch's own source imports things too, but runs nothing.
    running = [block for block in whole if block.acts or block.broken]
    certain = {block.first for block in running or whole}
    last_needed = {name: block.first for block in running for name in block.needs}
    kept: list[Block] = []
    defined: set[str] = set()
    for block in blocks:
        uses = block.needs or python_text.free_names(block.tree)
        could_run = block.acts and uses and block.needs <= defined
        is_needed = any(last_needed.get(name, 0) > block.first for name in block.defines)
        if block.first in certain or could_run or is_needed:
            kept.append(block)
            defined |= block.defines
    return kept


def _fenced(text: str) -> Iterator[Block]:
    from markdown_it import MarkdownIt

    # With HTML on, a fence right after `<details>` would be a part of that tag.
    for token in MarkdownIt("commonmark", {"html": False}).disable("inline").parse(text):
        if token.type == "fence" and token.map:
            first, language = token.map[0] + 2, token.info.strip().partition(" ")[0].lower()
            lines = token.content.removesuffix("\n").split("\n")
            whole = _block(lines, first) if language in _OF_PYTHON else None
            yield from [whole] if whole else _unfenced(lines, first, language in _OF_PYTHON)


def _unfenced(lines: Sequence[str], first: int, is_fenced: bool = False) -> Iterator[Block]:
    """Each stretch of Python that begins with an import, and runs something."""
    prompted = [at for at, line in enumerate(lines) if _AT_A_PROMPT.match(line)]
    if prompted and (session := _block(lines[prompted[0] :], first + prompted[0])):
        yield session
    end = 0
    for at in [at for at, line in enumerate(lines) if _IMPORT.match(line)][:MOST_STARTS]:
        if at >= end and (block := _longest(lines[at : at + MOST_LINES], first + at)):
            end = block.last - first + 1
            if _goes_on(lines[end : end + MOST_LINES], is_fenced):
                rest = (n for n, line in enumerate(lines[end:], block.last + 1) if line.strip())
                block = replace(block, broken=next(rest))
            if block.acts or block.broken:
                yield block


def _goes_on(rest: Sequence[str], is_fenced: bool) -> bool:
    """Whether more Python follows, before any output: in its fence, or else in its paragraph."""
    for line in rest:
        if _OUTPUT.match(line) or not (is_fenced or line.strip()):
            break
        if _CODE.match(line):
            return True
    return False


def _block(lines: Sequence[str], first: int) -> Block | None:
    code = "\n".join(lines)
    if is_session := bool(_AT_A_PROMPT.search(re.sub(r'(?s)""".*?"""', "", code))):
        prompts = map(_PROMPT.match, lines)
        code = "\n".join(found.string[found.end() :] if found else "" for found in prompts)
    for attempt in (code, code.translate(_QUOTES)):
        try:
            block = Block(first, without_magics(textwrap.dedent(attempt)).rstrip())
        except SyntaxError:
            continue
        if is_session:
            return Block(first, python_text.echoing(block.code, block.tree.body))
        prose = next((each for each in block.tree.body if _is_prose(each, block.needs)), None)
        return _block(lines[: prose.lineno - 1], first) if prose and prose.lineno > 1 else block
    return None


def _longest(lines: Sequence[str], first: int) -> Block | None:
    """As many of the lines as are Python."""
    margin = lines[0][: len(lines[0]) - len(lines[0].lstrip())]
    outside = (at for at, line in enumerate(lines) if line.strip() and not line.startswith(margin))
    lines = [line.removeprefix(margin) for line in lines[: next(outside, len(lines))]]
    for _ in range(MOST_CUTS):
        try:
            without_magics("\n".join(lines).translate(_QUOTES))
        except SyntaxError as error:
            lines = lines[: min(error.lineno or 1, len(lines)) - 1]
            continue
        while lines and lines[-1].strip()[:1] in ("", "#"):  # which may be a heading
            lines.pop()
        return _block(lines, first) if lines else None
    return None


def _is_prose(statement: ast.stmt, unknown: set[str]) -> bool:
    """Whether it is output or words that happen to parse, as `Versions` and `tensor([1.])` do."""
    if isinstance(statement, ast.AnnAssign) and statement.value is None:
        kind = ast.unparse(statement.annotation)
        return not re.match(r"(?:torch|nn)\.(?!Size)|(?:int|float|str|bool)$", kind)
    head = statement.value if isinstance(statement, ast.Expr) else None
    while isinstance(head, ast.BinOp | ast.Compare):
        head = head.left
    if isinstance(head, ast.Call) and getattr(head.func, "id", "") in ("tensor", "array"):
        head = head.func
    is_name = isinstance(head, ast.Name)
    return is_name and getattr(head, "id", "") in unknown
