"""Was it torch at all? Cross it with the packages that changed along with it."""

from collections.abc import Sequence
from dataclasses import replace

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from torchbisect.investigate.levels.narrowing import SIDES, Narrowing, name, other
from torchbisect.model.builds import Build
from torchbisect.model.protocols import Side
from torchbisect.search.delta import smallest

# Gigabytes to install, and idle on a CPU.
_GPU_RUNTIMES = ("nvidia-", "cuda-", "rocm-")


def find_cause(inquiry: Narrowing) -> str | None:
    """Sets `cause`. Returns why torch's history is not the place to look further, if it is not."""
    suspects = _suspects(inquiry)
    if not suspects:
        inquiry.update(cause="torch")
        return None
    inquiry.update(cause="unknown")
    inquiry.uncrossed = suspects
    if any(end.interpreter for end in inquiry.ends.values()):
        inquiry.note("an interpreter is used as it is, so its packages cannot be crossed")
        return None
    # A package that is built against one torch often fails to import on the other.
    tied = {need.name for need in inquiry.boundary.job.repro.requires if need.follows_torch}
    loose = tuple(package for package in suspects if package not in tied)
    for group in filter(None, dict.fromkeys([suspects, loose])):
        sides = _cross(inquiry, group)
        if sides["after"] == "before" or sides["before"] == "after":
            return _blame(inquiry, group, sides)
        if any(sides.values()):
            inquiry.uncrossed = tuple(package for package in suspects if package not in group)
            break
    if cleared := [package for package in suspects if package not in inquiry.uncrossed]:
        inquiry.note(f"swapping the versions of {', '.join(cleared)} does not change the result")
    if inquiry.uncrossed:
        inquiry.note(f"crossing torch with {', '.join(inquiry.uncrossed)} gave no evidence")
    else:
        inquiry.update(cause="torch")
    return None


def _suspects(inquiry: Narrowing) -> tuple[str, ...]:
    idle = _GPU_RUNTIMES if inquiry.ends["after"].device == "cpu" else ()
    changed = inquiry.finding.package_changes
    return tuple(p for p in sorted(changed) if p != "torch" and not p.startswith(idle))


def _version(inquiry: Narrowing, package: str, side: Side) -> str | None:
    return inquiry.finding.package_changes[package][SIDES.index(side)]


def _mixed(inquiry: Narrowing, torch: Side, packages: Sequence[str]) -> Build | None:
    """One end's torch, with these packages as the other end has them."""
    base = inquiry.ends[torch]
    versions = {p: version for p in packages if (version := _version(inquiry, p, other(torch)))}
    if not versions:
        return None
    pins = [f"{package}=={version}" for package, version in versions.items()]
    kept = [pin for pin in base.pins if canonicalize_name(Requirement(pin).name) not in versions]
    more = f" and {len(pins) - 2} more" if len(pins) > 2 else ""
    label = f"{name(base)} with {', '.join(pins[:2])}{more}"
    index = inquiry.ends[other(torch)].index  # a nightly's triton is nowhere else
    return replace(base, label=label, pins=(*kept, *pins), pins_index=index)


def _cross(inquiry: Narrowing, packages: Sequence[str]) -> dict[Side, Side | None]:
    """How each torch behaves with the other's packages. Usually the first answer is enough."""
    inquiry.say(f"crossing torch with {', '.join(packages)}, which changed too")
    sides: dict[Side, Side | None] = dict.fromkeys(SIDES)
    # A pin can add a package but cannot take one away.
    added = any(_version(inquiry, package, "before") is None for package in packages)
    if build := _mixed(inquiry, "after", packages):
        sides["after"] = inquiry.side(build)
    if (added or sides["after"] != "after") and (build := _mixed(inquiry, "before", packages)):
        sides["before"] = inquiry.side(build)
    return sides


def _blame(
    inquiry: Narrowing, packages: Sequence[str], sides: dict[Side, Side | None]
) -> str | None:
    torch: Side = "before" if sides["before"] == "after" else "after"

    def ask(subsets: list[tuple[str, ...]]) -> list[bool | None]:
        builds = [_mixed(inquiry, torch, subset) or inquiry.ends[torch] for subset in subsets]
        return [side and side != torch for side in inquiry.sides(builds)]

    found = smallest(packages, ask, width=inquiry.context.prober.width(inquiry.boundary.job)).items
    build = _mixed(inquiry, torch, found)
    if build is None or inquiry.side(build, cold=True) != other(torch):
        inquiry.note(f"a cold launch did not confirm that the change follows {', '.join(found)}")
        return None
    moves = ", ".join(
        f"{p} {' to '.join(v or 'absent' for v in inquiry.finding.package_changes[p])}"
        for p in found
    )
    inquiry.update(package=", ".join(found))
    if sides["before"] == "before":
        inquiry.note(f"the change needs both the newer torch and {moves}")
        inquiry.uncrossed = ()
        return None
    inquiry.update(cause="package")
    hint = f"--package {found[0]} --torch {name(inquiry.ends[torch])}"
    return f"the change follows {moves}, not torch; `{hint}` searches its releases"
