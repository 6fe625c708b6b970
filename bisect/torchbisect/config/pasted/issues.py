"""An issue's text as a repro: its Python, versions, ranks and error. Nothing else of it runs."""

import ast
import re
from collections.abc import Sequence
from pathlib import Path

from torchbisect.config.document import Place
from torchbisect.config.pasted import python_text
from torchbisect.config.pasted.blocks import Block, candidates
from torchbisect.config.pasted.program import Program
from torchbisect.config.wording import shown
from torchbisect.failures.signatures.unwrap import CUT_OFF
from torchbisect.failures.triage import read_report
from torchbisect.model.plans import Origin

MOST_LISTED = 20
_PROCESSES = re.compile(r"--nproc(?:[-_]per[-_]node)?[= ]+[\"']?([1-9]\d{0,2})\b")
_LAUNCH = re.compile(
    r"((?:\b[A-Z_]{1,60}=\S{1,200} ){0,20})\b(?:python3?|torchrun\b.{0,300}?) \S{1,300}\.py"
    r"((?: -[^\n`]*)?)"
)
_RANK = re.compile(r"\[rank(\d{1,2})\]:")
_JOINS = re.compile(r"init_process_group|init_device_mesh|DeviceMesh\(|[\"'](?:LOCAL_)?RANK[\"']")
_LAUNCHES_ITSELF = re.compile(
    r"spawn\(|Process\(|start_processes\(|run_tests\(|world_size ?= ?1\b|[\"']fake[\"']"
    r"|\[[\"']RANK[\"']\] *=[^=]"
)


def read(path: Path, text: str, chosen: Sequence[int]) -> Program:
    """`chosen` numbers the blocks to take, from 1. Without any, there must be just one."""
    text = text.replace("\xa0", " ").replace("\u200b", "")
    blocks, lines = _chosen(candidates(text), chosen, path), text.split("\n")
    taken = [""] * blocks[-1].last
    for block in blocks:
        taken[block.first - 1 : block.last] = block.code.split("\n")
        # A `raise` in the repro, or a message that it prints, is not what happened.
        lines[block.first - 1 : block.last] = [""] * (block.last - block.first + 1)
    source = "\n".join([*taken, _calls_of_tests(blocks, path)])
    said, errors = read_report(text), read_report("\n".join(lines)).signatures
    ranks = _ranks(text, source)
    where = ", ".join(f"{block.first} to {block.last}" for block in blocks)
    told = [f"{path.name}: took the Python of lines {where}"]
    for line in [found[0] for found in _LAUNCH.finditer(text) if found[1] or found[2]][:1]:
        told.append(
            f"{path.name}: left out `{line.strip()}`. Export its variables yourself, and give"
            " its arguments after `--`"
        )
    errors = tuple(error for error in errors if error.type != CUT_OFF)
    origin = Origin(path, tuple(told), (), said.good, said.bad, errors, is_issue=True)
    return Program(python_text.completed(source), origin, ranks=ranks)


def _calls_of_tests(blocks: Sequence[Block], path: Path) -> str:
    """What makes the blocks run, if they only define tests. Raises UsageError if nothing can."""
    for block in blocks:
        if block.broken:
            raise Place(str(path), line=block.broken).error(
                "this is no Python here, though the repro goes on. Mend or remove the line."
            )
    defined = [node for block in blocks for node in block.tree.body if hasattr(node, "name")]
    tests = [
        node.name
        for node in defined
        if isinstance(node, ast.FunctionDef) and node.name.startswith("test") and not node.args.args
    ]
    runners = {*tests, "pytest", "unittest", "run_tests"}
    acts = any(block.acts for block in blocks)
    if tests and not any(block.acts and _names(block, runners) for block in blocks):
        return "".join(f"{name}()\n" for name in tests)
    if defined and not acts and not any(getattr(node, "decorator_list", ()) for node in defined):
        raise Place(str(path)).error("its Python only defines things. Add the call that fails.")
    return ""


def _names(block: Block, names: set[str]) -> bool:
    return any(getattr(node, "id", "") in names for node in ast.walk(block.tree))


def _chosen(blocks: Sequence[Block], numbers: Sequence[int], path: Path) -> list[Block]:
    place = Place(str(path))
    if not blocks:
        raise place.error(
            "is not a program, and holds no Python that could run by itself. Give a script, a "
            "notebook or an issue's text. For a log, use `bisect triage`."
        )
    if not numbers and len(blocks) == 1:
        return list(blocks)
    if numbers and all(1 <= number <= len(blocks) for number in numbers):
        return [blocks[number - 1] for number in sorted(set(numbers))]
    listed = "".join(
        f"\n  {number}  lines {block.first} to {block.last}, ending in "
        + shown(block.code.rpartition("\n")[2].strip())
        for number, block in enumerate(blocks[:MOST_LISTED], 1)
    )
    cause = "it has no such block" if numbers else "several blocks could be the repro"
    raise place.error(f"{cause}. Choose with --block N, or join some with --block 1,2:{listed}")


def _ranks(text: str, source: str) -> int | None:
    if not _JOINS.search(source) or _LAUNCHES_ITSELF.search(source):
        return None
    if found := _PROCESSES.search(text):
        return int(found[1])
    seen = [int(rank) for rank in _RANK.findall(text)]
    # A log may show only some of its ranks, and meshes come in powers of two.
    return max(2, 1 << max(seen).bit_length()) if seen else None
