"""What a passing repro prints, and how that differs between builds."""

import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass, replace
from decimal import Decimal, InvalidOperation
from functools import cached_property, lru_cache
from itertools import chain, count, islice, tee, zip_longest
from operator import eq
from pathlib import Path
from typing import Literal

from torchbisect.failures.logs import TOO_LONG, is_log_whole, log_blocks, parse_line
from torchbisect.failures.signatures.identity import digest
from torchbisect.model.records import Outcome, Signature
from torchbisect.plumbing.grouping import grouped

# A probe's printed lines, without warnings and without what only tells where and when it ran.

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
        return all(is_log_whole(self.folder, name) for name in self.logs)

    def __iter__(self) -> Iterator[Line]:
        numbers = count()
        for rank, name in enumerate(self.logs):
            for text in _own(log_blocks(self.folder, name)):
                for piece in _PIECE.findall(text) if len(text) > 200 else (text,):
                    yield Line(self, next(numbers), rank, piece)


def has_logs(outcome: Outcome) -> bool:
    return bool(outcome.log) and Path(outcome.log).is_dir()


def output_of(outcome: Outcome) -> Output:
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


# Pairs the lines of two outputs of any length, in one pass.

LOOKAHEAD = 1000  # lines, within which the two are brought back into step
COMPARED = 8  # lines, by which the ways to do so are judged


def partners(first: Iterable[Line], second: Iterable[Line]) -> Iterator[Line | None]:
    """For each line of the first, what the second printed in its place."""
    first, second = iter(first), iter(second)
    ours, theirs = deque[Line](), deque[Line]()  # those that were read ahead
    while line := ours.popleft() if ours else next(first, None):
        other = theirs.popleft() if theirs else next(second, None)
        if other is None or line.is_like(other):
            yield other
            continue
        for lines, head, rest in ((ours, line, first), (theirs, other, second)):
            lines.appendleft(head)
            lines.extend(islice(rest, LOOKAHEAD - len(lines)))
        lost, added = _surplus(ours, theirs)
        for _ in range(lost):
            ours.popleft()
            yield None
        for _ in range(added):
            theirs.popleft()
        ours.popleft()
        yield theirs.popleft()


def _surplus(ours: deque[Line], theirs: deque[Line]) -> tuple[int, int]:
    """How many lines each has before the next pair. Both are 0 if a line only changed."""

    def distance(line: Line, lines: deque[Line]) -> int:
        return next((at for at, other in enumerate(lines) if other.shape == line.shape), 0)

    def agreement(skipped: tuple[int, int]) -> int:
        a, b = (
            islice(lines, n, n + COMPARED) for lines, n in zip((ours, theirs), skipped, strict=True)
        )
        return sum(sum(map(eq, x.tokens, y.tokens)) for x, y in zip(a, b, strict=False))

    return max(
        (0, 0), (0, distance(ours[0], theirs)), (distance(theirs[0], ours), 0), key=agreement
    )


# Where two builds print different things, beyond what varies between runs of one.

MOST_DIFFERENCES = 50  # differences of each kind that are kept
RTOL = Decimal("1e-5")
TINY = Decimal("1e-5")  # what float32's rounding leaves of a difference between two equal things
LAST_DIGIT = 4  # decimals, from which on one step in the last is rounding
FAR_APART = 100  # the factor between two sets of random numbers that is a change

Size = Literal["same", "rounding", "real"]
_SIZES: tuple[Size, ...] = ("same", "rounding", "real")


@dataclass(frozen=True)
class Place:
    """One line of a build's first run, with that line in each of its runs."""

    runs: tuple[Line | None, ...]

    @property
    def line(self) -> Line:
        assert self.runs[0]
        return self.runs[0]

    @property
    def readings(self) -> list[tuple[str, ...]] | None:
        """Each token's texts in all runs. None if the line itself comes and goes."""
        tokens = [line.tokens if line else () for line in self.runs]
        return list(zip(*tokens, strict=True)) if len(set(map(len, tokens))) == 1 else None

    def beside(self, line: Line) -> Size:
        return _of_lines(self.readings or [], [(token,) for token in line.tokens])


@dataclass(frozen=True)
class Difference:
    size: Size
    old: Place | None
    new: Place | None

    @property
    def place(self) -> Place:
        place = self.new or self.old
        assert place
        return place

    @property
    def lines(self) -> tuple[Line, Line] | None:
        """The old and the new, if both builds print one."""
        return (self.old.line, self.new.line) if self.old and self.new else None

    @property
    def line(self) -> Line:
        return self.place.line

    def side(self, line: Line | None) -> Literal["old", "new", "neither", "unclear"]:
        """Which build a run is like that printed this line there."""
        old, new = (
            (place, line) == (None, None)
            if place is None or line is None
            else place.beside(line) != "real"
            for place in (self.old, self.new)
        )
        return "unclear" if old and new else "old" if old else "new" if new else "neither"

    def steady_part(self, line: Line | None) -> list[str]:
        """The line's tokens, without those that vary from run to run or are only rounding."""
        readings = self.place.readings or []
        return [
            f"{float(token):.4g}" if NUMBER.fullmatch(token) else token
            for token, seen in zip_longest(line.tokens if line else (), readings, fillvalue=())
            if isinstance(token, str)
            and (not seen or (_is_steady(tuple(seen)) and not _are_versions(token, seen[0])))
        ]


def differences_between(old: Sequence[Output], new: Sequence[Output]) -> list[Difference]:
    """Between two builds' runs: the first changed lines in order, then lost and added ones."""
    found: dict[Size, list[Difference]] = {"real": [], "rounding": []}
    lost: list[Difference] = []
    for before, after in _places(old, new):
        if not any(after.runs):
            if len(lost) < MOST_DIFFERENCES and before.readings:
                lost.append(Difference("real", before, None))
        elif (a := before.readings) and (b := after.readings):
            size = _of_lines(a, b)
            if size != "same" and len(found[size]) < MOST_DIFFERENCES:
                found[size].append(Difference(size, before, after))
            if len(found["real"]) == MOST_DIFFERENCES:
                return [*found["real"], *found["rounding"], *lost]
    added = (
        Difference("real", None, after)
        for after, before in _places(new, old)
        if not any(before.runs) and after.readings
    )
    return [*found["real"], *found["rounding"], *lost, *islice(added, MOST_DIFFERENCES)]


def _places(own: Sequence[Output], others: Sequence[Output]) -> Iterator[tuple[Place, Place]]:
    """Each line of a build's first run as both builds print it, unless no run differs in it."""
    runs = [*own[1:], *others]
    first, *copies = tee(own[0], len(runs) + 1)
    for row in zip(first, *map(partners, copies, runs), strict=True):
        if len({line and line.text for line in row}) > 1:
            yield Place(row[: len(own)]), Place(row[len(own) :])


@lru_cache(maxsize=1024)  # a search asks about each run many times
def lines_in(output: Output, found: tuple[Difference, ...]) -> list[Line | None]:
    """What another run printed in the place of each difference."""
    printed: dict[Difference, Line | None] = {}
    for first, own in grouped(found, lambda each: each.line.output).items():
        wanted = grouped(own, lambda each: each.line.at)
        for at, line in enumerate(islice(partners(first, output), max(wanted) + 1)):
            for each in wanted.get(at, ()):
                # Where one build prints nothing, whatever follows moves up into its place.
                if line and ((each.old and each.new) or line.is_like(each.line)):
                    printed[each] = line
    return list(map(printed.get, found))


def _of_lines(old: Sequence[tuple[str, ...]], new: Sequence[tuple[str, ...]]) -> Size:
    if len(old) != len(new):
        return "real"
    return max(map(_of_tokens, old, new), key=_SIZES.index, default="same")


def _of_tokens(old: tuple[str, ...], new: tuple[str, ...]) -> Size:
    if old == new or _are_versions(old[0], new[0]):
        return "same"
    if _is_steady(old) and _is_steady(new):
        return "same" if set(old) & set(new) else "rounding" if _close(old[0], new[0]) else "real"
    kinds = [{_value(token) is None for token in each} for each in (old, new)]
    if kinds != [{False}, {False}]:  # a number has become `nan`, say
        return "real" if kinds[0].isdisjoint(kinds[1]) else "same"
    low, high = sorted(
        ([abs(_value(token) or Decimal()) for token in each] for each in (old, new)), key=max
    )
    return "real" if min(high) > FAR_APART * max(*low, TINY / 10) else "same"


def _are_versions(first: str, second: str) -> bool:
    return isinstance(first, OwnVersion) and isinstance(second, OwnVersion)


def _is_steady(tokens: tuple[str, ...]) -> bool:
    return all(token == tokens[0] or _close(token, tokens[0]) for token in tokens)


def _close(first: str, second: str) -> bool:
    a, b = _value(first), _value(second)
    if a is None or b is None or all(text.lstrip("+-").isdigit() for text in (first, second)):
        return False
    largest = max(abs(a), abs(b))
    step = Decimal(1).scaleb(min(int(each.as_tuple().exponent) for each in (a, b)))
    in_last_digit = step * 10**LAST_DIGIT <= max(largest, 1) and abs(a - b) <= step
    return largest < TINY or abs(a - b) <= RTOL * largest or in_last_digit


def _value(token: str) -> Decimal | None:
    try:
        value = Decimal(token) if NUMBER.fullmatch(token) else None
    except InvalidOperation:
        return None
    return value if value is None or abs(value.adjusted()) < 1000 else None  # a hash, as 12e99999


# Makes what a run printed its verdict, so that the search for failures can follow that.

TYPE = "Printed"
SOUGHT = Signature(digest("printed"), "mismatch", TYPE, "")
NOTHING = "(nothing)"
OVERLAP = 1 << 16  # characters of a block that are searched again with the next


@dataclass(frozen=True)
class Differs:
    """A run passes if it prints the old line. The new one, and each third one, is a failure."""

    difference: Difference

    def __call__(self, outcome: Outcome) -> Outcome:
        if outcome.status != "pass":
            return outcome
        printed = output_of(outcome)
        if not printed.is_whole:
            return replace(outcome, status="error", reason=TOO_LONG)
        [line] = lines_in(printed, (self.difference,))
        side = self.difference.side(line)
        text = line.text.strip()[:LONGEST] if line else NOTHING
        if side == "old":
            return outcome
        if side == "unclear":
            return replace(outcome, status="skip", reason=f"it prints a value in between: {text}")
        third = digest("printed", *self.difference.steady_part(line), "else")
        signature = replace(SOUGHT, id=SOUGHT.id if side == "new" else third, message=text)
        return replace(outcome, status="fail", signatures=(signature,))


@dataclass(frozen=True)
class Matches:
    """A run fails if the regex is found in its output, warnings included."""

    regex: str

    def __call__(self, outcome: Outcome) -> Outcome:
        if outcome.status not in ("pass", "fail"):
            return outcome
        printed = output_of(outcome)
        if (line := _first_match(self.regex, printed)) is not None:
            return replace(outcome, status="fail", signatures=(replace(SOUGHT, message=line),))
        if outcome.status == "pass" and not printed.is_whole:
            return replace(outcome, status="error", reason=TOO_LONG)
        return outcome


@lru_cache(maxsize=1024)  # a search asks about each run many times
def _first_match(regex: str, printed: Output) -> str | None:
    for name in printed.logs:
        text = ""
        for block in log_blocks(printed.folder, name):
            overlap = text[-OVERLAP:]
            text = overlap[overlap.find("\n") + 1 :] + block
            if found := re.search(regex, text, re.MULTILINE):
                start = text.rfind("\n", 0, found.start()) + 1
                return text[start : start + LONGEST].partition("\n")[0].strip()
    return None
