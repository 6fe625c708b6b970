"""The packages that differ between two environments, and which of them must move together."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import Distribution, distributions
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from torchbisect.plumbing.grouping import grouped

Group = tuple[str, ...]  # packages that cannot move apart, the one that needs the others first


@dataclass(frozen=True)
class Installed:
    version: str
    requires: tuple[Requirement, ...]  # that hold in its environment


def distributions_in(site: Path) -> dict[str, Distribution]:
    return {canonicalize_name(each.name or ""): each for each in distributions(path=[str(site)])}


def installed_in(site: Path, python: str) -> dict[str, Installed]:
    """An extra's requirements count if some other package there asks for that extra."""
    found = distributions_in(site)
    lines = {name: list(_parsed(each.requires or ())) for name, each in found.items()}
    version = python.removesuffix("t")
    machine = {"python_version": version, "python_full_version": f"{version}.99"}
    active: dict[str, list[Requirement]] = {name: [] for name in found}
    todo = [(name, "") for name in found]
    done = set(todo)
    while todo:
        name, extra = todo.pop()
        for one in lines[name]:
            if one.marker is None or one.marker.evaluate({**machine, "extra": extra}):
                active[name].append(one)
                asked = {(one.name, each) for each in one.extras if one.name in found} - done
                todo += asked
                done |= asked
    return {name: Installed(each.version, tuple(active[name])) for name, each in found.items()}


def _parsed(lines: Iterable[str]) -> Iterator[Requirement]:
    for line in lines:
        with suppress(ValueError):  # old packages have lines that installers pass over too
            parsed = Requirement(line)
            parsed.name = canonicalize_name(parsed.name)
            yield parsed


class Moves:
    """A set of moves can be installed if it holds all that each of its moves forces."""

    def __init__(
        self, names: Collection[str], old: Mapping[str, Installed], new: Mapping[str, Installed]
    ) -> None:
        self.names = frozenset(names)
        direct: dict[str, set[str]] = {name: set() for name in names}
        self._needed = dict.fromkeys(names, 0)
        for name, other in _bound(self.names, new, old):  # its new version needs the other's
            direct[name].add(other)
            self._needed[other] += 1
        for name, other in _bound(self.names, old, new):  # its old one cannot have the other's new
            direct[other].add(name)
            self._needed[other] += 1
        self._forces = {name: _reachable(direct, name) for name in names}

    def forced_by(self, names: Iterable[str]) -> frozenset[str]:
        """These, and all that must move if they do."""
        return frozenset(other for name in names for other in self._forces[name])

    def held_by(self, names: Iterable[str]) -> frozenset[str]:
        """These, and all that must stay if they do."""
        staying = set(names)
        return frozenset(name for name in self.names if staying & self._forces[name])

    def groups(self, among: Collection[str]) -> list[Group]:
        """Each comes after all that it forces, so every start of the list can be installed."""
        names = sorted(among, key=lambda name: (name != "torch", self._needed[name], name))
        found = grouped(names, self._forces.__getitem__)
        return [tuple(found[forced]) for forced in sorted(found, key=len)]


def _bound(
    names: Collection[str], side: Mapping[str, Installed], other: Mapping[str, Installed]
) -> Iterator[tuple[str, str]]:
    """Each package that is content with another on this side, and not with the other side's."""

    def fits(requirement: Requirement, packages: Mapping[str, Installed]) -> bool:
        found = packages.get(requirement.name)
        return found is not None and requirement.specifier.contains(found.version, True)

    for name in (name for name in names if name in side):
        for one in side[name].requires:
            if one.name in names and fits(one, side) and not fits(one, other):
                yield name, one.name


def _reachable(edges: Mapping[str, set[str]], start: str) -> frozenset[str]:
    seen, todo = {start}, [start]
    while todo:
        new = edges[todo.pop()] - seen
        seen |= new
        todo += new
    return frozenset(seen)
