"""Was it torch at all? Cross it with the packages that changed along with it."""

from collections.abc import Sequence
from dataclasses import replace

from torchbisect.builds.overlays import with_pins
from torchbisect.investigate.bracket import SIDES, Bracket, Unexplained, other
from torchbisect.investigate.levels.narrowing import Narrowing
from torchbisect.investigate.symptoms import Side
from torchbisect.investigate.trials import Trials
from torchbisect.model.builds import Build
from torchbisect.model.records import Stop
from torchbisect.search.delta import smallest


def find_cause(bracket: Bracket, trials: Trials) -> Bracket:
    """The bracket with what the change follows. It is stopped if that is another package."""
    if not bracket.uncrossed:
        return bracket
    if any(end.interpreter for end in bracket.ends.values()):
        return bracket.noting("an interpreter is used as it is, so its packages cannot be crossed")
    narrowing, suspects = Narrowing(bracket, trials), bracket.uncrossed
    # A package that is built against one torch often fails to import on the other.
    tied = {need.name for need in bracket.symptom.job.repro.requires if need.follows_torch}
    loose = tuple(package for package in suspects if package not in tied)
    cleared: tuple[str, ...] = ()
    for group in filter(None, dict.fromkeys([suspects, loose])):
        sides = _cross(narrowing, group)
        if sides["after"] == "before" or sides["before"] == "after":
            return _blame(narrowing, group, sides)
        if any(sides.values()):
            cleared = group
            break
    if cleared:
        swapped = ", ".join(cleared)
        bracket = bracket.noting(f"swapping the versions of {swapped} does not change the result")
    bracket = replace(bracket, cleared=cleared)
    if left := ", ".join(bracket.uncrossed):
        return bracket.noting(f"crossing torch with {left} gave no evidence")
    return bracket


def _version(bracket: Bracket, package: str, side: Side) -> str | None:
    return bracket.package_changes[package][SIDES.index(side)]


def _mixed(narrowing: Narrowing, torch: Side, packages: Sequence[str]) -> Build | None:
    """One end's torch, with these packages as the other end has them."""
    bracket = narrowing.bracket
    base = narrowing.mended(bracket.ends[torch])
    versions = {p: version for p in packages if (version := _version(bracket, p, other(torch)))}
    if not versions:
        return None
    pins = [f"{package}=={version}" for package, version in versions.items()]
    more = f" and {len(pins) - 2} more" if len(pins) > 2 else ""
    label = f"{base.name} with {', '.join(pins[:2])}{more}"
    index = bracket.ends[other(torch)].index  # a nightly's triton is nowhere else
    return replace(with_pins(base, pins, index), label=label)


def _cross(narrowing: Narrowing, packages: Sequence[str]) -> dict[Side, Side | None]:
    """How each torch behaves with the other's packages. Usually the first answer is enough."""
    bracket = narrowing.bracket
    narrowing.say(f"crossing torch with {', '.join(packages)}, which changed too")
    sides: dict[Side, Side | None] = dict.fromkeys(SIDES)
    # A pin can add a package but cannot take one away.
    added = any(_version(bracket, package, "before") is None for package in packages)
    if build := _mixed(narrowing, "after", packages):
        sides["after"] = narrowing.side(build)
    if (added or sides["after"] != "after") and (build := _mixed(narrowing, "before", packages)):
        sides["before"] = narrowing.side(build)
    return sides


def _blame(
    narrowing: Narrowing, packages: Sequence[str], sides: dict[Side, Side | None]
) -> Bracket:
    """The bracket with the fewest of these packages that flip the result."""
    bracket = narrowing.bracket
    torch: Side = "before" if sides["before"] == "after" else "after"

    def ask(subsets: list[tuple[str, ...]]) -> list[bool | None]:
        builds = [
            _mixed(narrowing, torch, subset) or narrowing.mended(bracket.ends[torch])
            for subset in subsets
        ]
        return [side and side != torch for side in narrowing.sides(builds)]

    found = smallest(packages, ask, width=narrowing.width).items
    names, build = ", ".join(found), _mixed(narrowing, torch, found)
    if build is None or narrowing.side(build, cold=True) != other(torch):
        return bracket.noting(f"a cold launch did not confirm that the change follows {names}")
    moves = ", ".join(
        f"{p} {' to '.join(v or 'absent' for v in bracket.package_changes[p])}" for p in found
    )
    if sides["before"] == "before":
        both = f"the change needs both the newer torch and {moves}"
        return replace(bracket.in_torch(), cause="unknown", package=names).noting(both)
    if (held := _mixed(narrowing, "after", found)) and bracket.later:
        onward, end = replace(bracket, held=held), bracket.later[-1]
        if narrowing.side(Narrowing(onward, narrowing.trials).mended(end)) == "after":
            note = f"the same change followed {moves} earlier, but that does not explain {end.name}"
            unexplained = Unexplained(end, start=bracket.after.build)
            return replace(onward, episodes=(*bracket.episodes, note), unexplained=unexplained)
    hint = f"--package {found[0]} --torch {bracket.ends[torch].name}"
    why = f"the change follows {moves}, not torch; `{hint}` searches its releases"
    return replace(bracket, cause="package", package=names, stop=Stop("not_torch", why))
