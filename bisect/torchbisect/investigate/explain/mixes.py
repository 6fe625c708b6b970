"""Environments between two locks, and the least moves of packages that flip the result."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

from torchbisect.builds.moves import Group, Moves, installed_in
from torchbisect.investigate import messages
from torchbisect.investigate.change import End
from torchbisect.investigate.explain.case_lab import CaseLab
from torchbisect.investigate.lab import Trial
from torchbisect.investigate.project_builds import on_torch, whole
from torchbisect.model.builds import Build, Packages
from torchbisect.model.plans import COMPILED_AGAINST_TORCH
from torchbisect.search.delta import smallest
from torchbisect_workers.envs import lockfile

MOST_CAUSES = 3  # that each bring the change alone


class Guilty(NamedTuple):
    """A set of moves that flips the result, and no longer does without these."""

    names: Group
    moved: frozenset[str]


class Mixes:
    """Both sides have run, with the same files. A mix is named by the packages that have moved."""

    def __init__(self, lab: CaseLab, old: Build, new: Build) -> None:
        self._lab, self._old, self._new = lab, old, new
        self.lines = lockfile.pins(lab.lock(old)), lockfile.pins(lab.lock(new))
        names = {name for name, _ in self.lines[0].items() ^ self.lines[1].items()}
        with lab.site_packages(lab.job, old) as was, lab.site_packages(lab.job, new) as now:
            self.moves = Moves(names, installed_in(was, old.python), installed_in(now, new.python))

    def build(self, moved: Collection[str]) -> Build:
        old, new = self._old, self._new
        assert old.packages and new.packages
        lines = {name: line for name, line in self.lines[0].items() if name not in moved}
        lines |= {name: line for name, line in self.lines[1].items() if name in moved}
        indexes = tuple(dict.fromkeys([*old.packages.indexes, *new.packages.indexes]))
        packages = whole(lines.values(), replace(new.packages, indexes=indexes))
        revision = new.revision and replace(new.revision, brings="files")
        kept = sorted(self.moves.names.difference(moved))
        label = messages.mix(old, new, sorted(moved), kept)
        mixed = replace(new, label=label, revision=revision, packages=packages)
        return mixed if "torch" not in kept else on_torch(mixed, old)

    def behaves_like(self, moved: Collection[str]) -> End | None:
        return self._lab.behaves_like(Trial(self.build(moved)), cold=True)

    def causes(self) -> tuple[list[list[Guilty]], frozenset[str] | None]:
        """What the change follows, and the moves that the new side gives the old result without.

        Each cause brings the change alone, and takes all of its guilty groups to do so. One whose
        undo mends nothing is dropped if another's does.
        """
        every, found, held = self.moves.names, list[list[Guilty]](), frozenset[str]()
        while len(found) < MOST_CAUSES:
            cause = list(self._least(every - held))
            own = self.moves.held_by(chain(*(each.names for each in cause)))
            if self.behaves_like(every - own) == "before":
                return [cause], own
            found.append(cause)
            held |= own
            if (seen := self.behaves_like(every - held)) != "after":
                return found, held if seen else None
        return found, None

    def _least(self, among: frozenset[str]) -> Iterator[Guilty]:
        """All of `among` flip the result."""
        lab, moves = self._lab, self.moves

        def ask(subsets: list[tuple[Group, ...]]) -> list[bool | None]:
            builds = (self.build(moves.forced_by(chain(*subset))) for subset in subsets)
            ends = lab.each_behaves_like(list(map(Trial, builds)), cold=True)
            return [end and end == "after" for end in ends]

        least = smallest(moves.groups(among), ask, width=lab.width(lab.job), limit=len(among) * 9)
        moved = moves.forced_by(chain(*least.items))
        # A group may be there only because the others do not run without it.
        needed = [g for g in least.items if self.behaves_like(moved.difference(g)) == "before"]
        yield from (Guilty(group, moved) for group in needed)
        if not needed:
            yield Guilty(self._tangled(least.items, moved), moved)

    def _tangled(self, groups: Sequence[Group], moved: frozenset[str]) -> Group:
        """These, with as much of what they force as gives no evidence without them."""
        names = list(chain(*groups))
        for group in self.moves.groups(moved.difference(names))[::-1]:
            if self.behaves_like(moved.difference(names)) == "before":
                break
            names += group
        return tuple(names)


def loosened(build: Build, lock: str, wanted: Mapping[str, str | None]) -> Build:
    """The build with these versions, and each other package as in its lock unless they object.

    None leaves a package to those that need it.
    """
    assert build.packages
    lines = {name: line for name, line in lockfile.pins(lock).items() if name not in wanted}

    def stays(name: str) -> bool:
        is_of_torch = lockfile.is_runtime(name) or name in ("torch", *COMPILED_AGAINST_TORCH)
        return is_of_torch or " @ " in lines[name]

    free = [name for name in lines if not stays(name)]
    asked = [line for line in wanted.values() if line]
    packages = Packages(
        pins=tuple(lines[name] for name in lines if stays(name)),
        requires=tuple(sorted([*free, *asked])),
        preferred=tuple(lines[name] for name in free),
        folders=build.packages.folders,
        indexes=build.packages.indexes,
        is_forced=build.packages.is_forced,
    )
    revision = build.revision and replace(build.revision, brings="files")
    return replace(build, revision=revision, packages=packages)
