"""From a pair of releases to a pair of nightlies."""

from functools import cache

from packaging.version import Version

from torchbisect.investigate.levels.narrowing import Narrowing, name
from torchbisect.model.builds import Build
from torchbisect.model.records import package_changes
from torchbisect.model.words import count


def narrow_to_nightlies(inquiry: Narrowing, nightlies: list[Build]) -> str | None:
    """Moves the ends inward. Returns why not, when they stay."""
    before, after = inquiry.ends["before"], inquiry.ends["after"]
    nightlies = [build for build in nightlies if build.label not in (before.label, after.label)]
    if not nightlies:
        return "there is no nightly between the two"
    inquiry.say(f"{count(len(nightlies), 'nightly date')} between {name(before)} and {name(after)}")
    # The known ends stay in: the change may lie outside the nightlies that can still be had.
    builds = [before, *nightlies, after]
    prepare = cache(inquiry.context.catalog.prepare)
    located = inquiry.locate(builds, "nightly", prepare)
    if located.before is None or located.after is None:
        return f"the nightlies located nothing: {located.stopped_because}"
    old, new = prepare(builds[located.before]), prepare(builds[located.after])
    if (located.before, located.after) == (0, len(builds) - 1):
        return f"none of the {count(len(nightlies), 'nightly date')} between them gave evidence"
    if _is_backwards(old, new):
        release, nightly = (old, new) if old.kind == "release" else (new, old)
        return (
            f"{release.label} behaves unlike {nightly.label}, next to its branch point, so the"
            " change lies on its release branch or in how it was built"
        )
    _move(inquiry, old, new)
    inquiry.update(untested=tuple(b.label for b in builds[located.before + 1 : located.after]))
    if located.stopped_because:
        inquiry.note(located.stopped_because)
    return None


def same_series(before: Build, after: Build) -> bool:
    """Patch releases, such as 2.9.0 and 2.9.1. No nightly is built from their branch."""
    if before.kind != "release" or after.kind != "release":
        return False
    return Version(before.label).release[:2] == Version(after.label).release[:2]


def _is_backwards(old: Build, new: Build) -> bool:
    return "commit" not in (old.kind, new.kind) and Version(old.label) > Version(new.label)


def _move(inquiry: Narrowing, before: Build, after: Build) -> None:
    was = " to ".join(name(end) for end in inquiry.ends.values())
    inquiry.ends = {"before": before, "after": after}
    moved = package_changes(inquiry.packages(before), inquiry.packages(after))
    seen = [
        outcome.build if (outcome := inquiry.outcome(build)) else build for build in (before, after)
    ]
    inquiry.update(
        level="nightly",
        before=before.label,
        after=after.label,
        before_build=seen[0],
        after_build=seen[1],
        package_changes={name: change for name, change in moved.items() if name != "torch"},
    )
    inquiry.note(f"narrowed from {was}")
