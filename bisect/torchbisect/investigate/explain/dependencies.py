"""Was it torch at all? Cross it with the packages that changed along with it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from torchbisect.investigate import messages
from torchbisect.investigate.change import ENDS, Change, End, other
from torchbisect.investigate.edits import Pins
from torchbisect.investigate.explain.case import Case
from torchbisect.investigate.explain.case_lab import CaseLab
from torchbisect.investigate.explain.results import Cleared, Follows, Note, Result, SearchAgain
from torchbisect.investigate.lab import Trial
from torchbisect.search.delta import smallest

Seen = dict[End, End | None]  # how each side's torch behaves with the other's packages


def find_package(case: Case, lab: CaseLab) -> Iterator[Result]:
    """The packages that the change follows, or else those that it does not."""
    change, suspects = case.change, case.uncrossed
    if not suspects:
        return
    if any(end.interpreter for end in change.ends.values()):
        yield Note(messages.NO_CROSSING_ON_INTERPRETER)
        return
    # A package that is built against one torch often fails to import on the other.
    tied = lab.job.repro.tied_to_torch()
    loose = tuple(package for package in suspects if package not in tied)
    cleared: tuple[str, ...] = ()
    for group in filter(None, dict.fromkeys([suspects, loose])):
        seen = _cross(change, lab, group)
        if seen["after"] == "before" or seen["before"] == "after":
            yield from _blame(case, lab, group, seen)
            return
        if any(seen.values()):
            cleared = group
            yield Cleared(cleared)
            yield Note(messages.swapping_changes_nothing(cleared))
            break
    if left := [package for package in suspects if package not in cleared]:
        yield Note(messages.crossing_told_nothing(left))


def _pins(change: Change, packages: Sequence[str], end: End) -> Pins:
    """These packages as one side has them."""
    versions = {package: change.packages[package][ENDS.index(end)] for package in packages}
    pins = tuple(f"{package}=={version}" for package, version in versions.items() if version)
    return Pins(pins, change.ends[end].index)  # a nightly's triton is nowhere else


def _mixed(change: Change, torch: End, packages: Sequence[str]) -> Trial:
    """One side's torch, with these packages as the other has them. A pin cannot take one away."""
    base, pins = change.ends[torch], _pins(change, packages, other(torch))
    return Trial(base, (pins,), messages.with_pins(base, pins.pins)) if pins.pins else Trial(base)


def _cross(change: Change, lab: CaseLab, packages: Sequence[str]) -> Seen:
    """Usually the newer torch's answer is enough."""
    lab.say(messages.crossing_packages(packages))
    seen: Seen = dict.fromkeys(ENDS)
    older, newer = (_mixed(change, torch, packages) for torch in ENDS)
    if newer.edits:
        seen["after"] = lab.behaves_like(newer)
    is_any_new = any(change.packages[package][0] is None for package in packages)
    if older.edits and (is_any_new or seen["after"] != "after"):
        seen["before"] = lab.behaves_like(older)
    return seen


def _blame(case: Case, lab: CaseLab, packages: Sequence[str], seen: Seen) -> Iterator[Result]:
    """The fewest of these packages that flip the result."""
    change = case.change
    torch: End = "before" if seen["before"] == "after" else "after"

    def ask(subsets: list[tuple[str, ...]]) -> list[bool | None]:
        ends = lab.each_behaves_like([_mixed(change, torch, subset) for subset in subsets])
        return [end and end != torch for end in ends]

    found = smallest(packages, ask, width=lab.width(lab.job)).items
    names, moves = ", ".join(found), {package: change.packages[package] for package in found}
    if lab.behaves_like(_mixed(change, torch, found), cold=True) != other(torch):
        yield Note(messages.packages_unconfirmed(found))
    elif seen["before"] == "before":
        yield Cleared(tuple(change.packages))
        yield Follows("unknown", names)
        yield Note(messages.needs_both(moves))
    elif again := _if_far_end_differs(case, lab, found):
        yield again
    else:
        yield Follows("package", names, stop=messages.follows_packages(moves, change.ends[torch]))


def _if_far_end_differs(case: Case, lab: CaseLab, packages: Sequence[str]) -> SearchAgain | None:
    """A search without these packages' moves, if the far end shows the change even so."""
    change, aside = case.change, case.set_aside
    old = _pins(change, packages, "before")
    if not old.pins or not change.later:
        return None
    far = change.later[-1]
    if lab.behaves_like(Trial(far, (old,))) != "after":
        return None
    held = Pins((*aside.pins.pins, *old.pins), old.index) if aside.pins else old
    note = messages.followed_packages_earlier({p: change.packages[p] for p in packages}, far)
    aside = replace(aside, pins=held, episodes=(*aside.episodes, note))
    return SearchAgain(aside, far, start=change.after.build)
