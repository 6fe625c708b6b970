"""Runs of builds: what a range holds, and the window of a search."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from datetime import date
from typing import NamedTuple, cast

from packaging.version import Version

from torchbisect.builds import specs
from torchbisect.builds.nightlies import Nightlies
from torchbisect.builds.nightly_files import MISSING, day
from torchbisect.builds.nightly_runs import NightlyRuns
from torchbisect.builds.reader import each
from torchbisect.builds.releases import Releases
from torchbisect.builds.specs import Newest, Nightly, Published, Range, Release, Spec, is_nightly
from torchbisect.model.builds import Build, Prepare, Window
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


def named_variant(*items: Spec | Range | None) -> str | None:
    """The first variant that these name. Of a range, its newer end counts first."""
    ends = (end for i in items for end in ((i.last, i.first) if isinstance(i, Range) else [i]))
    return next((end.variant for end in ends if isinstance(end, Published) and end.variant), None)


class Ends(NamedTuple):
    """What the user said of the variants at a window's ends."""

    named: str | None
    fixed: tuple[Build, ...]  # the ends that name their own

    def wanted_at(self, end: Build) -> str | None:
        """The variant in which the releases should meet this end, if it matters."""
        is_free = end.kind == "release" and end not in self.fixed and end.variant != self.named
        return None if is_free else end.variant

    def closing(self, run: list[Build], end: Build) -> list[Build]:
        """The releases, and then this end. If it names no variant, it takes theirs."""
        if end.kind != "release":
            return [*(build for build in run if _version(build) != _version(end)), end]
        if not run or run[-1].label != end.label:
            return [*run, end]
        if end not in self.fixed and not (run[-1].unavailable and not end.unavailable):
            return run
        is_bridge = run[-1].wheel != end.wheel and not run[-1].unavailable
        return [*(run if is_bridge else run[:-1]), end]


class Spans:
    def __init__(
        self,
        find: Find,
        releases: Releases,
        nightlies: Nightlies,
        runs: NightlyRuns,
        prepare: Prepare,
    ) -> None:
        self._find, self._releases, self._nightlies = find, releases, nightlies
        self._runs, self._prepare = runs, prepare

    def expand(self, span: Range) -> list[Build]:
        ends = [end for end in (span.first, span.last) if end]
        variant = named_variant(span)
        if len({end.variant for end in ends} - {None}) > 1:
            window = self.window(span.first, span.last, None)
            builds = [] if window.reversed else self._existing(window.builds)
        elif ends and all(map(is_nightly, ends)):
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
        builds = self._runs.between(day_at(span.first), day_at(span.last), variant)
        if not builds and span.first:
            with suppress(UsageError):  # it says why, if no variant of that day runs here
                return [first] if (first := self._find(span.first, variant)).unavailable else []
        return self._existing(builds)

    def _existing(self, builds: Iterable[Build]) -> list[Build]:
        return [build for build in each(self._prepare, builds) if build.unavailable != MISSING]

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
        """The builds of a search. A variant that one end names serves the other too, if it can."""
        named = named_variant(bad, good)
        old = self._like(good, named) if good and not is_nightly(good) else None
        new = self._like(bad or Newest(is_nightly(good or floor)), named)
        if good and not old:
            old = self._like(good, named or (new.variant if new.kind == "nightly" else None))
        asked = [end for end, spec in ((old, good), (new, bad)) if end and named_variant(spec)]
        ends = Ends(named, tuple(asked))
        if old and bad:
            window = self._closed(old, new, ends)
        elif old:
            window = self._window(self._onwards(old, new, ends), new_end_given=False)
        else:
            low, high = self._floor(floor, named), _version(new)
            low = low if low and high and low < high else None
            builds = self._back_from(new, low, ends)
            window = self._window(builds, old_end_given=bool(low), new_end_given=bool(bad))
        if bad in (None, Newest(nightly=False), Newest(nightly=True)):
            return replace(window, beyond=tuple(self._releases.beyond(new)))
        return window

    def _like(self, spec: Spec, variant: str | None) -> Build:
        """The build in this variant if that has it, and else as it would be chosen alone."""
        if variant is None or not isinstance(spec, Published) or spec.variant:
            return self._find(spec, None)
        exact = spec
        # The newest is that of any variant, unless the user runs one that would not be chosen.
        if isinstance(spec, Newest) and not self._releases.rules_out(variant):
            exact = cast("Published", specs.parse(self._find(spec, None).label))
        with suppress(UsageError):
            if not (build := self._find(exact, variant)).unavailable:
                return build
        return self._find(spec, None)

    def _closed(self, good: Build, bad: Build, ends: Ends) -> Window:
        if good == bad:
            raise UsageError(f"--good and --bad are both {good.label}. Name two different builds.")
        backwards = is_newer(good, bad)
        old, new = (bad, good) if backwards else (good, bad)
        if old.kind not in PUBLISHED or new.kind not in PUBLISHED or old.label == new.label:
            return self._window([old, new], reversed=backwards)
        return self._window(self._from_to(old, new, ends), reversed=backwards)

    def _onwards(self, old: Build, newest: Build, ends: Ends) -> list[Build]:
        if _version(old) is None:
            return [old, newest]
        return self._from_to(old, newest, ends) if is_newer(newest, old) else [old]

    def _from_to(self, old: Build, new: Build, ends: Ends) -> list[Build]:
        if old.kind == new.kind == "nightly":
            both = sorted((new, old), key=lambda end: end.variant != ends.named)
            variant = new.variant if old.variant == new.variant else None
            run = self._runs.between(day(old), day(new), variant, both)
            return [old, *(build for build in run if day(old) < day(build) < day(new)), new]
        variant = ends.named if old.variant == new.variant == ends.named else None
        first, last = ends.wanted_at(old), ends.wanted_at(new)
        run = self._releases.between(_version(old), _version(new), variant, first, last, ends.named)
        return ends.closing(ends.closing(run[::-1], old)[::-1], new)

    def _back_from(self, new: Build, low: Version | None, ends: Ends) -> list[Build]:
        run: list[Build] = []
        if not (new.kind == "nightly" and specs.day_of(low)):
            try:
                last = ends.wanted_at(new)
                run = self._releases.between(low, _version(new), None, None, last, ends.named)
            except (InfraError, UsageError):
                if new.kind != "nightly":
                    raise
        if new.kind == "nightly" and not any(build.wheel for build in run):
            run = self._runs.between(specs.day_of(low), day(new), None, [new])
            run = [build for build in run if day(build) < day(new)]
        *earlier, new = ends.closing(run, new)
        while earlier and earlier[0].unavailable:
            earlier.pop(0)
        return [*earlier, new]

    def _floor(self, floor: Spec | None, variant: str | None) -> Version | None:
        if isinstance(floor, Release):
            return floor.version  # only a limit, so this index need not have it
        return _version(self._like(floor, variant)) if floor else None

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
            prepare=self._prepare if "nightly" in kinds else None,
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
        variant = named_variant(first, last)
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
