"""Runs of builds: what a range holds, and the window of a search."""

from collections.abc import Callable
from datetime import date

from packaging.version import Version

from torchbisect.builds import specs
from torchbisect.builds.nightlies import MISSING, Nightlies, day
from torchbisect.builds.reader import each
from torchbisect.builds.releases import Releases
from torchbisect.builds.specs import Newest, Nightly, Published, Range, Release, Spec, is_nightly
from torchbisect.model.builds import Build, Window
from torchbisect.model.errors import InfraError, UsageError

Find = Callable[[Spec, str | None], Build]
PUBLISHED = ("release", "nightly")


def is_newer(a: Build, b: Build) -> bool:
    if a.kind == b.kind == "nightly":
        return (day(a), Version(a.label)) > (day(b), Version(b.label))
    first, second = _version(a), _version(b)
    return first is not None and second is not None and first > second


def _version(build: Build) -> Version | None:
    """The build's public version. None for a bare SHA or ref, which only git can place."""
    if build.kind == "commit" and build.version == build.label:
        return None
    return specs.version_of(build.version.partition("+")[0])


def _named_variant(*ends: Spec | None) -> str | None:
    return next((end.variant for end in ends if isinstance(end, Published) and end.variant), None)


class Spans:
    def __init__(
        self, find: Find, releases: Releases, nightlies: Nightlies, note: Callable[[str], None]
    ) -> None:
        self._find, self._releases, self._nightlies, self._note = find, releases, nightlies, note

    def expand(self, span: Range) -> list[Build]:
        ends = [end for end in (span.first, span.last) if end]
        variant = _named_variant(span.last, span.first)
        if ends and all(map(is_nightly, ends)):
            builds = self._expand_nightlies(span, variant)
        else:
            builds = self._expand_releases(span, variant)
        if not builds:
            raise UsageError(
                f"The range {specs.shown(span.text)} holds no build. Put its older end first; "
                "`bisect versions` lists what there is."
            )
        return builds

    def _expand_nightlies(self, span: Range, variant: str | None) -> list[Build]:
        def day_at(end: Published | None) -> date | None:
            if isinstance(end, Nightly):
                return end.day  # it may be a missing day
            return day(self._find(end, variant)) if end else None

        self._nightlies.require_index()
        builds = self._nightlies.between(day_at(span.first), day_at(span.last), variant)
        return [b for b in each(self._nightlies.prepare, builds) if b.unavailable != MISSING]

    def _expand_releases(self, span: Range, variant: str | None) -> list[Build]:
        last = self._find(span.last, variant) if span.last else None
        high = _version(last) if last else None
        low: Version | None
        if isinstance(span.first, Release):
            # It may be older than all that this index has, but may not be a slip among them.
            first, low = None, span.first.version
            if low > self._releases.oldest(variant):
                self._find(span.first, variant)
        else:
            first = self._find(span.first, variant) if span.first else None
            low = Version(first.label) if first else None
        if low and high and low > high:
            return []
        head, tail = ([end] if end and end.kind == "nightly" else [] for end in (first, last))
        return [*head, *self._releases.between(low, high, variant), *tail]

    def window(self, good: Spec | None, bad: Spec | None, floor: Spec | None) -> Window:
        variant = _named_variant(bad, good)
        old = self._find(good, variant) if good else None
        new = self._find(bad, variant) if bad else None
        if old and new:
            return self._closed(old, new, variant, (good, bad))
        if old:
            return self._onwards(old, variant)
        end = new or self._find(Newest(is_nightly(floor)), variant)
        low, high = self._floor(floor, variant), _version(end)
        low = low if low and high and low < high else None
        builds = self._back_from(end, low, variant)
        return self._window(builds, old_end_given=low is not None, new_end_given=new is not None)

    def _closed(
        self, good: Build, bad: Build, variant: str | None, given: tuple[Spec | None, Spec | None]
    ) -> Window:
        if good == bad:
            raise UsageError(f"--good and --bad are both {good.label}. Name two different builds.")
        backwards = is_newer(good, bad)
        old, new = (bad, good) if backwards else (good, bad)
        if old.kind not in PUBLISHED or new.kind not in PUBLISHED or old.label == new.label:
            return self._window([old, new], reversed=backwards)
        # An end that names no variant takes the run's.
        named = {
            end.label for end, spec in zip((good, bad), given, strict=True) if _named_variant(spec)
        }
        run = self._run(old, new, variant, first=bad)
        labelled = {build.label: build for build in run if build.wheel or build.unavailable}
        old, new = (
            end if end.label in named else labelled.get(end.label, end) for end in (old, new)
        )
        inner = [build for build in run if _strictly_between(old, build, new)]
        return self._window([old, *inner, new], reversed=backwards)

    def _run(self, old: Build, new: Build, variant: str | None, first: Build) -> list[Build]:
        if old.kind == new.kind == "nightly":
            if not variant and old.variant == new.variant:
                variant = new.variant
            return self._nightlies.between(day(old), day(new), variant, [old, new])
        ends = [first, new if first is old else old]
        needed = [Version(end.label) for end in ends if end.kind == "release"]
        return self._releases.between(Version(old.label), Version(new.label), variant, needed)

    def _onwards(self, old: Build, variant: str | None) -> Window:
        version = _version(old)
        if old.kind == "nightly":
            run = self._nightlies.between(day(old), None, variant or old.variant, [old])
        elif version is None:
            run = [self._find(Newest(nightly=False), variant)]
        else:
            run = self._releases.between(version, None, variant, [version])
        old = next((b for b in run if (b.kind, b.label) == (old.kind, old.label) and b.wheel), old)
        later = [build for build in run if version is None or is_newer(build, old)]
        while later and later[-1].unavailable:
            left = later.pop()
            self._note(f"{left.label} is left out: {left.unavailable}.")
        return self._window([old, *later], new_end_given=False)

    def _back_from(self, new: Build, low: Version | None, variant: str | None) -> list[Build]:
        high = _version(new)
        run: list[Build] = []
        if not (new.kind == "nightly" and specs.day_of(low)):
            try:
                run = self._releases.between(low, high, variant)
            except (InfraError, UsageError):
                if new.kind != "nightly":
                    raise
        if new.kind == "nightly" and not any(build.wheel for build in run):
            first = specs.day_of(low)
            run = self._nightlies.between(first, day(new), variant or new.variant, [new])
        new = next((b for b in run if (b.kind, b.label) == (new.kind, new.label) and b.wheel), new)
        earlier = [build for build in run if high is None or is_newer(new, build)]
        while earlier and earlier[0].unavailable:
            earlier.pop(0)
        return [*earlier, new]

    def _floor(self, floor: Spec | None, variant: str | None) -> Version | None:
        if isinstance(floor, Release):
            return floor.version  # only a limit, so this index need not have it
        return _version(self._find(floor, variant)) if floor else None

    def _window(
        self,
        builds: list[Build],
        *,
        old_end_given: bool = True,
        new_end_given: bool = True,
        reversed: bool = False,
    ) -> Window:
        kinds = {build.kind for build in builds}
        return Window(
            builds=tuple(builds),
            level="nightly" if kinds == {"nightly"} else "release",
            old_end_given=old_end_given,
            new_end_given=new_end_given,
            reversed=reversed,
            prepare=self._nightlies.prepare if "nightly" in kinds else None,
        )

    def covers(self, item: Spec | Range, build: Build) -> bool:
        if isinstance(item, specs.Revision):
            return any(sha.startswith(item.ref) for sha in (build.label, build.commit or ""))
        if isinstance(item, specs.Local):
            other = self._find(item, None)
            return (other.wheel, other.interpreter) == (build.wheel, build.interpreter)
        version = _version(build)
        if version is None:
            return False
        if item == Newest(nightly=True):
            return specs.day_of(version) is not None
        first, last = (item.first, item.last) if isinstance(item, Range) else (item, item)
        variant = _named_variant(first, last)
        if variant and build.variant not in (None, variant):
            return False
        last = None if last == Newest(nightly=True) else last
        return (first is None or self._side(version, first) in (0, 1)) and (
            last is None or self._side(version, last) in (0, -1)
        )

    def _side(self, version: Version, end: Published) -> int | None:
        """-1 if the version is before the end, 1 if after, and None if they cannot be compared."""
        if isinstance(end, Nightly):
            when = specs.day_of(version)
            if when:
                return (when > end.day) - (when < end.day)
            return None if end.base is None else 1 if version >= end.base else -1
        other = end.version if isinstance(end, Release) else Version(self._find(end, None).label)
        return (version > other) - (version < other)


def _strictly_between(old: Build, build: Build, new: Build) -> bool:
    if old.kind == build.kind == new.kind == "nightly":
        return day(old) < day(build) < day(new)
    return is_newer(build, old) and is_newer(new, build)
