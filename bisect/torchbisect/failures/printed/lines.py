"""A probe's printed lines, without warnings and without what only tells where and when it ran."""

import re
from collections.abc import Iterable, Iterator
from copy import copy
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import chain, count, islice, tee
from pathlib import Path

from torchbisect.failures import output
from torchbisect.failures.logtext import parse_line
from torchbisect.model.records import Outcome

LONGEST = 2000  # characters of a line that are shown
WARNING_LINES = 40
NUMBER = re.compile(r"(?<![\w.])[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?(?![\w.])")
_TOKEN = re.compile(rf"{NUMBER.pattern}|\w+|\S")
_PIECE = re.compile(r"(?:\s*\S{1,100}){1,100}")  # a line of more words counts as several
_ZEROS = str.maketrans("123456789", "0" * 9)
_WARNING = re.compile(r"(?:(\S.*?):\d+: \w*Warning: )")
_NOT_ITS_OWN = re.compile(
    r"\[Gloo\] |NCCL version |\*{10,} *$|Setting OMP_NUM_THREADS|\[torchbisect: |\[[WI] \w+\.cpp:"
    r"|(?:\[.{0,60}\] )?(?:\[WARN(?:ING)?\]|WARNING(?::[\w.]+:| \d))|DEBUG:[\w.]+:"
    r"|No CUDA runtime is found|.{0,200}\d%\|.*\||\S.{0,60} - WARNING - "
)
_INCIDENTAL = re.compile(
    r"""(?<![\w)\]])(?:~|\.\.?)?/[\w.+@-]+/[^\s'",:;)]*(?::\d+|", line \d+)?"""
    r"|\b\d+\.\d+\.\d+(?:(?:a|b|rc|\.dev|\.post)\d+)*(?:\+[\w.]+)?"
    r"|(?i:(?<!\._)version|\bcudnn|\bnccl)\W{1,6}(?:\d[\w.]*|None)"
    r"|(?i:(?<![a-z])(?:time|elapsed|took|latency|duration))\W{1,6}\d[\d.]*(?:e-\d+)?"
    r"|\b0x[0-9a-f]{6,}\b|\b[0-9a-f]{40}\b|grad_fn=<[\w:]+>"
    r"|\b\d{4}[-/]\d\d[-/]\d\d(?:T|\b)|\d\d?:\d\d:\d\d(?:[.,]\d+)?"
    r"|\b\d[\d.]*(?:e-\d+)? ?(?:[mnuµ]?s|secs?|seconds?|it/s|s/it)\b"
)


class OwnVersion(str):
    """A token such as `2.9` that may be its build's version, or only a number that equals it."""


@dataclass(eq=False)
class Line:
    output: "Output"
    at: int
    rank: int
    text: str

    @cached_property
    def tokens(self) -> tuple[str, ...]:
        bare = _INCIDENTAL.sub(" _ ", self.text)
        versions = {
            version: OwnVersion(version)
            for name, version in self.output.versions
            if name in bare.lower() or (name == "cuda" and bare.strip() == version)
        }
        return tuple(versions.get(token, token) for token in _TOKEN.findall(bare))

    @cached_property
    def shape(self) -> tuple[int | str, ...]:
        """What is left to know it by when its numbers change."""
        return (self.rank, *("0" if NUMBER.fullmatch(token) else token for token in self.tokens))

    def is_like(self, other: "Line") -> bool:
        # Most lines are equal, and those are never split into tokens.
        return self.rank == other.rank and (self.text == other.text or self.shape == other.shape)


@dataclass(frozen=True)
class Output:
    """A run's lines, rank after rank. They are read from its logs on each pass."""

    folder: Path
    versions: tuple[tuple[str, str], ...]  # of torch and CUDA, in two parts

    @property
    def logs(self) -> list[str]:
        ranks = (path.name for path in self.folder.glob("rank*.log"))
        return sorted(ranks, key=lambda name: (len(name), name)) or ["command.log"]

    @property
    def is_whole(self) -> bool:
        return all(output.is_whole(self.folder, name) for name in self.logs)

    def __iter__(self) -> Iterator[Line]:
        numbers = count()
        for rank, name in enumerate(self.logs):
            for text in _own(output.blocks(self.folder, name)):
                for piece in _PIECE.findall(text) if len(text) > 200 else (text,):
                    yield Line(self, next(numbers), rank, piece)


def has_logs(outcome: Outcome) -> bool:
    return bool(outcome.log) and Path(outcome.log).is_dir()


def lines_of(outcome: Outcome) -> Output:
    toolkit = re.fullmatch(r"cu(\d+)(\d)", outcome.build.variant or "")
    versions = [("cuda", f"{toolkit[1]}.{toolkit[2]}")] if toolkit else []
    versions += [("torch", ".".join(outcome.build.version.split(".")[:2]))]
    return Output(Path(outcome.log), tuple(versions))


def _own(blocks: Iterable[str]) -> Iterator[str]:
    """Without warnings, torch's log records, and the frames of a traceback that was caught."""
    # Digits do not tell what kind of line it is, and without them a loop's lines are all one.
    pairs = (zip(b.splitlines(), b.translate(_ZEROS).splitlines(), strict=True) for b in blocks)
    [lines] = tee(chain.from_iterable(pairs), 1)  # so that a copy can read ahead
    to_skip, in_traceback = 0, False
    for text, zeroed in lines:
        in_traceback = text.startswith("Traceback (most") or (in_traceback and text[:1] == " ")
        if to_skip:
            to_skip -= 1
        elif in_traceback or not text.strip():
            continue
        elif "Warning: " in text and (warning := _WARNING.match(text[:LONGEST])):
            if "/" in warning[1]:
                to_skip = _rest_of_warning([t for t, _ in islice(copy(lines), WARNING_LINES - 1)])
        elif _is_own(zeroed[:LONGEST]):
            yield text.rstrip()


@lru_cache(maxsize=4096)
def _is_own(text: str) -> bool:
    return not parse_line(text).level and not _NOT_ITS_OWN.match(text)


def _rest_of_warning(ahead: list[str]) -> int:
    """Its message may have many lines, and then comes the source line, if that is on disk."""
    ends = [n for n, later in enumerate(ahead, 1) if re.match(r"  \S", later)]
    before_next = next((n for n, later in enumerate(ahead, 1) if _WARNING.match(later)), 99)
    calls = [n for n in ends if n < before_next and "warn" in ahead[n - 1]]
    return next(iter(calls or [n for n in ends if n < min(before_next, 12)]), 0)
