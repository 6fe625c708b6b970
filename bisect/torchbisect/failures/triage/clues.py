"""The torch version and the parallel settings that a text gives away."""

import re
from collections.abc import Iterator
from itertools import islice

from torchbisect.model.records import Cell

_MOST_HITS = 300  # of one pattern in one block, so that a flood of them costs little

_VERSION = r"v?(\d\.\d{1,2}(?:\.\d{1,2})?(?:(?:a|b|rc|\.dev|\.post)\d+){0,2}(?:\+\w[\w.]{0,60}\w)?)"
# Starts with a literal, which lets the regex engine skip ahead.
_TORCH = re.compile(
    r"orch(?<=[Tt]orch)(?P<joint>(?:\.__version__|[`*]{0,2}[ _-][Vv]ersion|\nVersion)?"
    r"[ \t:=|'\"`*(-]{0,60}(?:is )?)"
    rf"{_VERSION}(?![\w+]|\.\d)"
)
_BEFORE_TORCH = re.compile(r"(?:^|[^\w-]|(?<!\w)-)(?:py)?t$", re.IGNORECASE)
# Versions that the text names without saying that they failed.
_NOT_RUNNING = re.compile(
    r"\b(?:requires?|deprecated|removed|since|starting|upgrade|at least|uninstall\w*|existing"
    r"|work(?:s|ed)|fine|pass(?:es|ed))\b(?!.*\b(?:but|fail|break|broke|crash))[^.;]*$|Warning: ",
    re.IGNORECASE,
)

_DEGREES = {
    "data_parallel_replicate": "dp_replicate",
    "data_parallel_shard": "dp_shard",
    "context_parallel": "cp",
    "tensor_parallel": "tp",
    "pipeline_parallel": "pp",
    "expert_parallel": "ep",
}
AXES = (*_DEGREES.values(), "compile", "ac")
_IS = r"""["']?(?: *[=:] *| +)["']?"""
_DEGREE = re.compile(
    r"(?<![A-Za-z0-9])(?<!expert[_-])(data[_-]parallel[_-](?:replicate|shard)"
    rf"|(?:context|tensor|pipeline|expert)[_-](?:model[_-])?parallel)[_-](?:degree|size){_IS}(\d{{1,5}})\b"
)
_SHORT_DEGREE = re.compile(
    rf"(?:--|\.|BISECT_)([tcpe]p|[TCPE]P)(?:[_-](?:size|degree))?{_IS}(\d{{1,5}})\b"
)
_MESH = re.compile(r"device mesh with \[([\w', ]{1,200})\], \[([\d, ]{1,100})\]")
_NEW_MESH = re.compile(r"\b(dp_replicate|dp_shard|[tcpe]p)=(\d{1,5})\b")
_BACKEND = re.compile(
    rf"(?:compile[._-]backend|BISECT_COMPILE){_IS}(none|eager|aot_eager|inductor)\b"
)
_COMPILE = re.compile(
    r"--(?:compile\.enable|training\.compile|torch[_-]compile|compile)(?![\w.-])"
    r"(?P<off>[= ](?:[Ff]alse|0)\b)?|Compiling each TransformerBlock with torch\.compile"
)
_AC = re.compile(
    rf"(?:activation[_-]checkpoint(?:\.mode)?|recompute[_-]granularity|BISECT_AC){_IS}"
    r"(none|full|selective)\b|Applied (full|selective) activation checkpointing"
)
_HF_AC = re.compile(r"--gradient[_-]checkpointing(?![\w-])(?P<off>[= ](?:[Ff]alse|0)\b)?")
_SETTING_WORDS = ("parallel", "--", "p_size", "BISECT_", "device mesh", "ompil", "checkpoint")
_WORKED = re.compile(r"[(#] ?(?:success|succeeds|works|ok|pass(?:es)?)\b", re.IGNORECASE)


class Clues:
    """Collects the torch version and the cell from a text, block by block.

    Among mentions that are equally reliable, the first wins.
    """

    def __init__(self) -> None:
        self.version: str | None = None
        self._reliability = 0
        self._settings: Cell = {}
        self._compiled: bool | None = None

    @property
    def cell(self) -> Cell:
        found = dict(self._settings)
        if self._compiled is not None:
            found["compile"] = found.get("compile", "inductor") if self._compiled else "none"
        return {axis: found[axis] for axis in AXES if axis in found}

    def feed(self, block: str) -> None:
        for found in islice(_TORCH.finditer(block), _MOST_HITS):
            before = block[max(found.start() - 200, 0) : found.start()].rpartition("\n")[2]
            reliability = _reliability(before, found["joint"], found[2])
            if reliability > self._reliability:
                self.version, self._reliability = found[2], reliability
        spans = {span for word in _SETTING_WORDS for span in _lines_with(block, word)}
        for start, end in sorted(spans):
            if not _WORKED.search(line := block[start:end]):
                self._read_settings(line)

    def _read_settings(self, line: str) -> None:
        for axis, value in _settings(line):
            self._settings.setdefault(axis, value)
        if self._compiled is None and (found := _COMPILE.search(line)):
            self._compiled = not found["off"]


def _reliability(before: str, joint: str, version: str) -> int:
    if joint == "-" and (version.count(".") < 2 or before.lower().endswith("pyt")):
        return 0  # an environment's name, such as pytorch-3.12
    if not joint or not _BEFORE_TORCH.search(before) or _NOT_RUNNING.search(before):
        return 0
    if "version" in joint.lower():  # collect_env, `pip show`
        return 3
    starts_row = not re.search(r"[a-z]{2} +$", before[:-1].lower().removesuffix("py"))
    return 2 if starts_row or "==" in joint or joint == "-" else 1


def _lines_with(block: str, word: str) -> Iterator[tuple[int, int]]:
    end = 0
    for _ in range(_MOST_HITS):
        hit = block.find(word, end)
        if hit < 0:
            return
        start = max(block.rfind("\n", end, hit) + 1, end, hit - 4000)
        newline = block.find("\n", hit, hit + 4000)
        end = hit + 4000 if newline < 0 else newline
        if 'File "' not in block[start:hit]:
            yield start, end


def _settings(line: str) -> Iterator[tuple[str, str]]:
    for name, degree in _DEGREE.findall(line):
        yield _DEGREES[name.replace("-", "_").replace("_model", "")], degree
    for name, degree in _SHORT_DEGREE.findall(line):
        yield name.lower(), degree
    if mesh := _MESH.search(line):
        yield from zip(re.findall(r"\w+", mesh[1]), re.findall(r"\d+", mesh[2]), strict=False)
    elif "device mesh" in line:
        yield from ((axis, degree) for axis, degree in _NEW_MESH.findall(line) if degree != "1")
    if found := _BACKEND.search(line):
        yield "compile", found[1]
    if found := _AC.search(line):
        yield "ac", found[1] or found[2]
    elif found := _HF_AC.search(line):
        yield "ac", "none" if found["off"] else "full"
