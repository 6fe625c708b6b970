"""The files, and then the hunks, that turn one side's result into the other's."""

import posixpath
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import starmap
from typing import TypeVar

from torchbisect.builds.differences import python_differences
from torchbisect.git.patches import FileDiff
from torchbisect.investigate import messages
from torchbisect.investigate.change import ENDS, Change, End, other
from torchbisect.investigate.edits import Files
from torchbisect.investigate.explain.case import Case
from torchbisect.investigate.explain.case_lab import CaseLab
from torchbisect.investigate.explain.lines import time_limit
from torchbisect.investigate.explain.nightly import same_series
from torchbisect.investigate.explain.results import NoAnswer, Note, Proven, Result
from torchbisect.investigate.lab import Edit, OutOfProbesError, OutOfTurnError, Trial
from torchbisect.model.builds import Build
from torchbisect.model.records import Culprit, Location, Signature, Stop
from torchbisect.model.words import count
from torchbisect.search.delta import Smallest, smallest

T = TypeVar("T")
Hunk = tuple[FileDiff, int]

CLOSE = 300  # differing files; a patch release has tens, and a minor release about a thousand
UNASKED_PROBES = 50  # a large commit's files need each other, so most subsets tell nothing
MOST_SWAPPED = 12  # files; among more, one nearly always changes what runs at import


@dataclass(frozen=True)
class Mix:
    """A build that behaves like one side, and the differences that take it to the other."""

    base: Build
    end: End
    diffs: Sequence[FileDiff]
    donor: str  # where the differences come from
    lay: Callable[[dict[str, bytes | None]], Edit] | None = None  # if they are not torch's

    def of_files(self, diffs: Sequence[FileDiff]) -> Trial:
        files = {diff.path: diff.new if self.end == "before" else diff.old for diff in diffs}
        return self._trial(diffs[0].path if len(diffs) == 1 else count(len(diffs), "file"), files)

    def of_hunks(self, hunks: Sequence[Hunk]) -> Trial:
        files = {}
        for diff, chosen in _by_file(hunks).items():
            applied = chosen if self.end == "before" else set(diff.hunks) - chosen
            files[diff.path] = diff.with_hunks(applied)
        return self._trial(count(len(hunks), "hunk"), files)

    def _trial(self, what: str, files: dict[str, bytes | None]) -> Trial:
        edit = (self.lay or Files)(files)
        if len(files) <= MOST_SWAPPED and not self.lay:
            own = {diff.path: diff.old if self.end == "before" else diff.new for diff in self.diffs}
            edit = Files.in_memory(FileDiff(path, own[path], new) for path, new in files.items())
        return Trial(self.base, (edit,), messages.with_(self.base, what, self.donor), as_is=True)


def find_files(case: Case, lab: CaseLab) -> Iterator[Result]:
    """The fewest hunks: of the commit, if one was found, else of the wheels."""
    if step := case.answer.python_step:
        yield from _fewest(lab, Mix(step.base, step.end, step.diffs, step.donor))
    elif isinstance(diffs := _differences(case.change, lab), Stop):
        yield NoAnswer(stop=diffs)
    else:
        yield from _cross(case.change, lab, diffs)


def _differences(change: Change, lab: CaseLab) -> list[FileDiff] | Stop:
    before, after = change.ends.values()
    is_minor_step = before.kind == after.kind == "release" and not same_series(before, after)
    if is_minor_step and not lab.is_asked:
        return messages.TOO_FAR_TO_MIX
    if before.interpreter and after.interpreter:
        return messages.NO_MIXING_INTERPRETERS
    with lab.site_packages(lab.job, before) as old, lab.site_packages(lab.job, after) as new:
        diffs = python_differences(old, new)
    if len(diffs) > CLOSE and not lab.is_asked:
        return messages.TOO_FAR_TO_MIX
    return diffs or messages.SAME_PYTHON


def _cross(change: Change, lab: CaseLab, diffs: Sequence[FileDiff]) -> Iterator[Result]:
    """The fewest files on the first side whose result flips with all of the other's."""
    ends, seen = change.ends, dict[End, End | None]()
    lab.say(messages.files_changed(len(diffs), *ends.values()))
    for end in (end for end in ENDS if not ends[end].interpreter):
        mix = Mix(ends[end], end, diffs, ends[other(end)].name)
        seen[end] = lab.behaves_like(mix.of_files(diffs), cold=len(diffs) <= MOST_SWAPPED)
        if seen[end] == other(end):
            if seen.get("before") == "before":
                yield Note(messages.only_with_binaries_of(ends["after"]))
            yield from _fewest(lab, mix)
            return
    told = any(seen.values())
    yield NoAnswer(stop=messages.NEEDS_BINARIES if told else messages.do_not_mix(*ends.values()))


def fewest_in_time(lab: CaseLab, mix: Mix) -> Iterator[Result]:
    """The same as `_fewest`, with limits of its own unless it was asked for."""
    held = 0 if lab.is_asked else max(lab.probes_left(lab.job) - UNASKED_PROBES, 0)
    try:
        with time_limit(lab), lab.holding_back(held):
            for result in _fewest(lab, mix):
                is_cut_short = held and result.stop and result.stop.code == "max_probes"
                yield replace(result, stop=messages.HUNKS_TIME_SPENT) if is_cut_short else result
    except (OutOfTurnError, OutOfProbesError):
        yield NoAnswer(stop=messages.HUNKS_TIME_SPENT if held else lab.spent())


def _fewest(lab: CaseLab, mix: Mix) -> Iterator[Result]:
    """The fewest of the mix's files, and of their hunks. All of them together flip the result."""
    files = _smallest(lab, mix, mix.diffs, mix.of_files, _weigher(lab.symptom.signatures))
    if lab.behaves_like(mix.of_files(files.items), cold=True) != other(mix.end):
        yield NoAnswer(stop=messages.FILES_UNCONFIRMED)
        return
    hunks = [(diff, hunk) for diff in files.items for hunk in diff.hunks]
    yield _proven(mix, hunks, None if files.minimal else messages.fewer_may_do("files"))
    if not files.minimal:
        return
    lab.say(messages.follows_files([diff.path for diff in files.items], len(hunks)))
    cut = _smallest(lab, mix, hunks, mix.of_hunks, lambda _: 1)
    if lab.behaves_like(mix.of_hunks(cut.items), cold=True) != other(mix.end):
        yield NoAnswer(stop=messages.HUNKS_UNCONFIRMED)
    else:
        stop = messages.HUNKS_ARE_LEAST if cut.minimal else messages.fewer_may_do("hunks")
        yield _proven(mix, cut.items, stop)


def _smallest(
    lab: CaseLab,
    mix: Mix,
    items: Sequence[T],
    make: Callable[[Sequence[T]], Trial],
    weight: Callable[[T], float],
) -> Smallest[T]:
    def among(some: Sequence[T], cold: bool) -> Smallest[T]:
        def ask(subsets: list[tuple[T, ...]]) -> list[bool | None]:
            ends = lab.each_behaves_like(list(map(make, subsets)), cold=cold)
            return [end and end != mix.end for end in ends]

        limit = lab.probes_left(lab.job) - 1  # one confirms
        return smallest(some, ask, weight=weight, width=lab.width(lab.job), limit=limit)

    # An edit in memory misses what ran at import, and child Pythons. So it cannot show a need.
    found = among(items, cold=False)
    return among(found.items, cold=True) if found.minimal else found


def _weigher(signatures: Sequence[Signature]) -> Callable[[FileDiff], float]:
    """How likely each file is: most those of the failure's frames, and then their neighbours."""
    framed = {frame.file for signature in signatures for frame in signature.frames}
    folders = tuple(f"{posixpath.dirname(file)}/" for file in framed if file.count("/") > 1)

    def weight(diff: FileDiff) -> float:
        if diff.path in framed or posixpath.basename(diff.path) in framed:  # as a project's are
            return 12
        return 4 if diff.path.startswith(folders) else 1

    return weight


def _by_file(hunks: Sequence[Hunk]) -> dict[FileDiff, set[int]]:
    grouped: dict[FileDiff, set[int]] = {}
    for diff, hunk in hunks:
        grouped.setdefault(diff, set()).add(hunk)
    return grouped


def _proven(mix: Mix, hunks: Sequence[Hunk], stop: Stop | None) -> Proven:
    by_file = _by_file(hunks)
    text = "".join(diff.text(chosen) for diff, chosen in by_file.items())
    culprit = Culprit(files=tuple(diff.path for diff in by_file), diff=text)
    if mix.lay and stop and stop.code == "answered":  # no level goes on among statements
        culprit = replace(culprit, proof="undo", locations=tuple(starmap(_place, hunks)))
    return Proven(culprit, "file", stop=stop)


def _place(diff: FileDiff, hunk: int) -> Location:
    from torchbisect.lines.sources import Source

    line = diff.line_of(hunk)
    function = Source(diff.path, diff.new or b"").function_at(line) if line else None
    return Location(diff.path, function, line)
