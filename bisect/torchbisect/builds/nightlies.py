"""Nightlies, listed or not."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from datetime import date, timedelta

from packaging.version import Version

from torchbisect.builds import files, unlisted, variants
from torchbisect.builds.branch_dates import CYCLE, NEVER, BranchDates, base_of
from torchbisect.builds.indexes import HPU, Indexes
from torchbisect.builds.reader import AT_ONCE, Reader, each, today
from torchbisect.builds.releases import Releases
from torchbisect.builds.specs import Newest, Nightly, day_of, version_of
from torchbisect.builds.wheel_listing import WheelListing
from torchbisect.model.builds import Build
from torchbisect.model.errors import InfraError, UsageError
from torchbisect.model.options import Target

FIRST_DAY = date(2019, 1, 1)
MISSING = "the index has no such nightly"
# The version changes some days after a branch is cut, and fixes are picked for some days more.
MARGIN_BEFORE, MARGIN_AFTER = timedelta(14), timedelta(7)


def day(build: Build) -> date:
    return _day(Version(build.label))


def _day(version: Version) -> date:
    return day_of(version) or date.min


class Nightlies:
    def __init__(self, reader: Reader, indexes: Indexes, releases: Releases, target: Target):
        self._reader, self._indexes, self._releases = reader, indexes, releases
        self._target = target

    def listed(self, variant: str | None = None) -> list[Build]:
        variant = variant or self._target.variant
        wheels = self._indexes.nightly_wheels(variant, fresh=True)
        newest = sorted(wheels.versions, key=_day)[-1:]
        chosen = variant or wheels.spanning(wheels.versions, newest)
        return list(_by_day(wheels, chosen).values())

    def require_index(self) -> None:
        if self._target.device == "hpu":
            raise UsageError(HPU)
        if self._indexes.nightlies is None:
            raise UsageError(
                "A nightly was asked for, but --nightly-index is none. Set it to auto or a URL."
            )

    def find(self, spec: Nightly | Newest, variant: str | None = None) -> Build:
        self.require_index()
        variant = spec.variant or variant or self._target.variant
        if isinstance(spec, Newest):
            return self._newest(spec.back, variant)
        for fresh in (False, True):
            wheels = self._indexes.nightly_wheels(variant, fresh=fresh)
            found = self._listed_on(wheels, spec, variant)
            if found and (fresh or found.wheel):
                return found
            hidden = spec.day < min(map(_day, wheels.versions), default=today())
            if not found and (fresh or hidden) and (found := self._hidden(wheels, spec, variant)):
                return found
        raise self._unknown(wheels, spec)

    def between(
        self, first: date | None, last: date | None, variant: str | None, ends: Sequence[Build] = ()
    ) -> list[Build]:
        """One nightly for each day, ends included. Those with no wheel yet need `prepare`."""
        wheels = self._reaching(last, variant or self._target.variant)
        return self._days(wheels, first, last, variant or self._target.variant, ends)

    def spanning(self, before: Build, after: Build) -> list[Build]:
        low, high = version_of(before.label), version_of(after.label)
        if low is None or high is None:
            return []
        if not (day_of(low) or day_of(high)) and base_of(low) >= base_of(high):
            return []  # patch releases come from a branch, which has no nightlies
        ends = [build for build in (before, after) if build.kind == "nightly"]
        variant = self._target.variant or next((end.variant for end in ends), None)
        wheels = self._indexes.nightly_wheels(variant, fresh=False)
        if not any(version > high for version in wheels.versions) and after.kind != "nightly":
            wheels = self._indexes.nightly_wheels(variant, fresh=True)
        elif after.kind == "nightly":
            wheels = self._reaching(day(after), variant)
        if not variant and after.variant in wheels.variants(wheels.versions):
            variant = after.variant
        branched = self._branch_dates(wheels, ends)
        first = day_of(low) or branched.end(base_of(low))[0] - MARGIN_BEFORE
        last = day_of(high) or branched.end(base_of(high))[1] + MARGIN_AFTER
        builds = self._trimmed(self._days(wheels, first, last, variant, ends))
        # The margins alone belong to other releases.
        return builds if any(low <= Version(build.label) <= high for build in builds) else []

    def prepare(self, build: Build) -> Build:
        if build.kind != "nightly" or build.wheel or build.unavailable:
            return build
        try:
            return self._looked_up(build)
        except InfraError as error:
            return replace(build, unavailable=str(error), unreachable=True)

    def _looked_up(self, build: Build) -> Build:
        wheels = self._indexes.nightly_wheels(build.variant, fresh=False)
        when = day(build)
        bases = {base_of(Version(build.label)), *self._branch_dates(wheels).possible(when)}
        found = self._direct(wheels, when, sorted(bases, reverse=True), build.variant)
        return found or replace(build, unavailable=MISSING)

    def _trimmed(self, builds: list[Build]) -> list[Build]:
        """Drop missing days from both ends, so that a search starts from builds that exist."""

        def ready(build: Build) -> Build:
            return build if build.wheel or build.unavailable else self._looked_up(build)

        for _ in range(2):
            while builds and not builds[0].wheel:
                head = each(ready, builds[:AT_ONCE])
                start = next((i for i, build in enumerate(head) if build.wheel), len(head))
                builds = [*head[start:], *builds[AT_ONCE:]]
            builds = builds[::-1]
        return builds

    def _reaching(self, last: date | None, variant: str | None) -> WheelListing:
        wheels = self._indexes.nightly_wheels(variant, fresh=last is None)
        if last and last > max(map(_day, wheels.versions), default=date.min):
            return self._indexes.nightly_wheels(variant, fresh=True)
        return wheels

    def _days(
        self,
        wheels: WheelListing,
        first: date | None,
        last: date | None,
        variant: str | None,
        ends: Sequence[Build],
    ) -> list[Build]:
        last = last or NEVER
        inside = [v for v in wheels.versions if (first or date.min) <= _day(v) <= last]
        if not variant:
            variant = wheels.spanning(inside, inside[-1:]) or _nearest(wheels, last)[0]
            if len(wheels.variants(wheels.versions)) > 1:
                self._reader.note(f"The nightlies are {variant} builds; --variant picks another.")
        listed = _by_day(wheels, variant)
        oldest = min((d for d, b in listed.items() if b.variant == variant), default=today())
        start = max(first or oldest, FIRST_DAY)
        count = (min(oldest, last + timedelta(1)) - start).days
        if count > 0:
            branched = self._branch_dates(wheels, ends)
            for when in (start + timedelta(offset) for offset in range(count)):
                listed[when] = self._build(wheels, _label(branched.likeliest(when), when), variant)
        listed |= {day(end): end for end in ends if end.variant == variant and end.wheel}
        return [listed[d] for d in sorted(listed) if (first or oldest) <= d <= last]

    def _branch_dates(self, wheels: WheelListing, known: Iterable[Build] = ()) -> BranchDates:
        versions = [*wheels.versions, *(Version(build.label) for build in known)]
        return BranchDates({(_day(v), base_of(v)) for v in versions}, self._releases.days())

    def _newest(self, back: int, variant: str | None) -> Build:
        listed = self.listed(variant)
        usable = [build for build in listed if build.wheel]
        if back < len(usable):
            return usable[-1 - back]
        if usable:
            raise UsageError(
                f"There is no nightly~{back}: the index lists {len(usable)}, back to "
                f"{day(usable[0])}. Give an older one by its date."
            )
        reason = f" {listed[-1].label}: {listed[-1].unavailable}." if listed else ""
        raise UsageError(f"The nightly index lists none that can be installed here.{reason}")

    def _listed_on(self, wheels: WheelListing, spec: Nightly, variant: str | None) -> Build | None:
        versions = [
            version
            for version in wheels.versions
            if _day(version) == spec.day and spec.base in (None, Version(version.base_version))
        ]
        if not versions:
            return None
        variant = variant or wheels.spanning(versions)
        return _preferred([wheels.build(version, variant) for version in versions])

    def _hidden(self, wheels: WheelListing, spec: Nightly, variant: str | None) -> Build | None:
        if not FIRST_DAY <= spec.day <= today() + timedelta(1):
            return None
        bases = [spec.base] if spec.base else self._branch_dates(wheels).possible(spec.day, CYCLE)
        choices = [variant] if variant else _nearest(wheels, spec.day)
        found = (self._direct(wheels, spec.day, bases, choice) for choice in choices)
        return next(filter(None, found), None)

    def _direct(
        self, wheels: WheelListing, when: date, bases: Sequence[Version], variant: str | None
    ) -> Build | None:
        python = self._target.python
        listed = (files.best(wheels.files(version, variant), python) for version in wheels.versions)
        like = next(filter(None, listed), None)
        local = Version(like.version).local if like else variant  # macOS wheels have none
        versions = [_label(base, when) + (f"+{local}" if local else "") for base in bases]
        index = wheels.index_of(variant)
        file = unlisted.find(self._reader, index, "torch", versions, when, python, like)
        if file is None:
            return None
        build = self._build(wheels, Version(file.version).public, variant)
        return replace(build, version=file.version, wheel=file.wheel)

    def _build(self, wheels: WheelListing, label: str, variant: str | None) -> Build:
        version = f"{label}+{variant}" if variant else label
        python, device = self._target.python, self._target.device
        return Build(
            "nightly", label, version, python, device, variant, index=wheels.index_of(variant)
        )

    def _unknown(self, wheels: WheelListing, spec: Nightly) -> UsageError:
        name = _label(spec.base, spec.day) if spec.base else f"of {spec.day}"
        near = sorted(wheels.versions, key=lambda version: abs(_day(version) - spec.day))[:2]
        hint = f" The nearest listed: {' and '.join(map(str, sorted(near)))}." if near else ""
        return UsageError(
            f"There is no nightly {name} for Python {self._target.python} on "
            f"{wheels.index_of(spec.variant)}. Days go missing, and old ones are removed.{hint}"
        )


def _label(base: Version, when: date) -> str:
    return f"{base}.dev{when:%Y%m%d}"


def _preferred(builds: list[Build]) -> Build:
    """The highest of one date's builds that can be installed, else the highest.

    `builds` come lowest base version first.
    """
    return next((build for build in reversed(builds) if build.wheel), builds[-1])


def _by_day(wheels: WheelListing, variant: str | None) -> dict[date, Build]:
    grouped: dict[date, list[Build]] = {}
    for version in wheels.versions:
        if wheels.files(version, variant):
            grouped.setdefault(_day(version), []).append(wheels.build(version, variant))
    return {when: _preferred(grouped[when]) for when in sorted(grouped)}


def _nearest(wheels: WheelListing, when: date) -> list[str | None]:
    """The variants, with the one that was listed nearest to the date first."""

    def merit(variant: str) -> tuple[int]:
        gaps = [abs(_day(v) - when).days for v in wheels.versions if wheels.files(v, variant)]
        return (-min(gaps, default=0),)

    names = wheels.variants(wheels.versions) or [s.variant for s in wheels.pages if s.variant]
    return list(dict.fromkeys([variants.choose(names, merit), *names]))
