"""The files, and then the hunks, that turn one end's result into the other's."""

import filecmp
import os
import posixpath
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from torchbisect.builds.overlays import with_files
from torchbisect.git import paths
from torchbisect.git.hunks import FileDiff
from torchbisect.investigate.levels.narrowing import SIDES, Narrowing, name, other
from torchbisect.investigate.levels.nightly import same_series
from torchbisect.model.builds import Build
from torchbisect.model.protocols import Side
from torchbisect.model.records import Culprit, Finding
from torchbisect.model.words import count
from torchbisect.search.delta import Smallest, smallest

T = TypeVar("T")
Hunk = tuple[FileDiff, int]

CLOSE = 300  # differing files; a patch release has tens, and a minor release about a thousand
_NOT_SOURCES = {"torch/include", "torch/lib", "torch/bin", "torch/share", "torch/test"}
_COMPILED = (".so", ".pyd", ".dll", ".dylib", ".a", ".pyc", ".pyi")


@dataclass(frozen=True)
class Mix:
    """A build that behaves like one side, and the differences that take it to the other."""

    base: Build
    side: Side
    diffs: Sequence[FileDiff]
    donor: str  # where the differences come from

    def of_files(self, cache: Path, diffs: Sequence[FileDiff]) -> Build:
        files = {diff.path: diff.new if self.side == "before" else diff.old for diff in diffs}
        what = diffs[0].path if len(diffs) == 1 else count(len(diffs), "file")
        return with_files(cache, self.base, f"{name(self.base)} with {what} of {self.donor}", files)

    def of_hunks(self, cache: Path, hunks: Sequence[Hunk]) -> Build:
        files = {}
        for diff, chosen in _by_file(hunks).items():
            applied = chosen if self.side == "before" else set(diff.hunks) - chosen
            files[diff.path] = diff.with_hunks(applied)
        label = f"{name(self.base)} with {count(len(hunks), 'hunk')} of {self.donor}"
        return with_files(cache, self.base, label, files)


def between_wheels(inquiry: Narrowing) -> str:
    """Needs no repository. Returns why it went no further."""
    before, after = inquiry.ends.values()
    asked = inquiry.context.options.depth == "file"
    far = "the wheels are too far apart to mix their files (`--depth file` tries anyway)"
    if not asked and before.kind == after.kind == "release" and not same_series(before, after):
        return far
    bases = [side for side in SIDES if not inquiry.ends[side].interpreter]
    if not bases:
        return "an interpreter is used as it is, so the files of the two cannot be mixed"
    diffs = _differences(inquiry)
    if not diffs:
        return "the two wheels have the same Python files, so the change is not in those"
    if not asked and len(diffs) > CLOSE:
        return far
    inquiry.say(f"{count(len(diffs), 'Python file')} changed from {name(before)} to {name(after)}")
    seen: dict[Side, Side | None] = {}
    for side in bases:
        mix = Mix(inquiry.ends[side], side, diffs, name(inquiry.ends[other(side)]))
        seen[side] = inquiry.side(mix.of_files(inquiry.context.settings.cache, diffs))
        if seen[side] == other(side):
            if seen.get("before") == "before":
                inquiry.note(f"these files matter only with the binaries of {name(after)}")
            return narrow_mix(inquiry, mix)
    if not any(seen.values()):
        return (
            f"the Python of {name(before)} and of {name(after)} does not import or run on the"
            " other's binaries, so their files cannot be mixed"
        )
    return "the change does not follow the Python files, so it needs the binaries"


def narrow_mix(inquiry: Narrowing, mix: Mix) -> str:
    """All of the mix's differences together are known to flip the result."""
    cache = inquiry.context.settings.cache
    weight = _weigher(inquiry.finding)
    files = _smallest(inquiry, mix, mix.diffs, lambda diffs: mix.of_files(cache, diffs), weight)
    if inquiry.side(mix.of_files(cache, files.items), cold=True) != other(mix.side):
        return "a cold launch did not confirm the files that seemed to flip the result"
    hunks = [(diff, hunk) for diff in files.items for hunk in diff.hunks]
    _record(inquiry, hunks)
    if not files.minimal:
        return "the probes ran out; fewer files may be enough to flip the result"
    names = ", ".join(diff.path for diff in files.items)
    inquiry.say(f"the result follows {names} ({count(len(hunks), 'hunk')})")
    cut = _smallest(inquiry, mix, hunks, lambda chosen: mix.of_hunks(cache, chosen), lambda _: 1)
    if inquiry.side(mix.of_hunks(cache, cut.items), cold=True) != other(mix.side):
        return "a cold launch did not confirm the cut diff, so the files' whole diff is shown"
    _record(inquiry, cut.items)
    if not cut.minimal:
        return "the probes ran out; fewer hunks may be enough to flip the result"
    return "these hunks flip the result, and none of them can be left out"


def _smallest(
    inquiry: Narrowing,
    mix: Mix,
    items: Sequence[T],
    make: Callable[[Sequence[T]], Build],
    weight: Callable[[T], float],
) -> Smallest[T]:
    def ask(subsets: list[tuple[T, ...]]) -> list[bool | None]:
        sides = inquiry.sides([make(subset) for subset in subsets])
        return [side and side != mix.side for side in sides]

    context = inquiry.context
    width = context.prober.width(inquiry.boundary.job)
    return smallest(items, ask, weight=weight, width=width, limit=context.options.max_probes)


def _weigher(finding: Finding) -> Callable[[FileDiff], float]:
    """The files of the failure's frames are the likeliest, and then their neighbours."""
    signatures = filter(None, (finding.signature, finding.signature_before))
    framed = {frame.file for signature in signatures for frame in signature.frames}
    folders = tuple(f"{posixpath.dirname(file)}/" for file in framed if file.count("/") > 1)
    return lambda diff: 12 if diff.path in framed else 4 if diff.path.startswith(folders) else 1


def _by_file(hunks: Sequence[Hunk]) -> dict[FileDiff, set[int]]:
    grouped: dict[FileDiff, set[int]] = {}
    for diff, hunk in hunks:
        grouped.setdefault(diff, set()).add(hunk)
    return grouped


def _record(inquiry: Narrowing, hunks: Sequence[Hunk]) -> None:
    grouped = _by_file(hunks)
    culprit = replace(
        inquiry.finding.culprit or Culprit(),
        files=tuple(diff.path for diff in grouped),
        diff="".join(diff.text(chosen) for diff, chosen in grouped.items()),
    )
    inquiry.update(level="file", evidence="overlay", cause="torch", culprit=culprit)


def _differences(inquiry: Narrowing) -> list[FileDiff]:
    prober, repro = inquiry.context.prober, inquiry.boundary.job.repro
    with (
        prober.site_packages(repro, inquiry.ends["before"]) as old,
        prober.site_packages(repro, inquiry.ends["after"]) as new,
    ):
        olds, news = _sources(old), _sources(new)
        same = {path for path in olds & news if filecmp.cmp(old / path, new / path, shallow=False)}
        return [
            FileDiff(
                path,
                (old / path).read_bytes() if path in olds else None,
                (new / path).read_bytes() if path in news else None,
            )
            for path in sorted((olds | news) - same)
        ]


def _sources(site: Path) -> set[str]:
    found: set[str] = set()
    for package in paths.PACKAGES:
        for folder, folders, files in os.walk(site / package):
            here = Path(folder).relative_to(site).as_posix()
            skipped = {"__pycache__", *(f for f in folders if f"{here}/{f}" in _NOT_SOURCES)}
            folders[:] = set(folders) - skipped
            found.update(f"{here}/{file}" for file in files if not _is_compiled(file))
    return set(filter(paths.is_python, found))


def _is_compiled(file: str) -> bool:
    return file.endswith(_COMPILED) or ".so." in file
