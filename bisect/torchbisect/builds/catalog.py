"""The builds that the configured indexes offer, for one Python, device and variant."""

import contextlib
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from datetime import date

from packaging.version import Version

from torchbisect.builds import companions, local, specs, urls, variants
from torchbisect.builds.indexes import Choices, Indexes, own_variant
from torchbisect.builds.nightlies import Nightlies, NightlyFiles
from torchbisect.builds.ranges import NightlyRanges, Ranges, named_variant
from torchbisect.builds.reader import Reader
from torchbisect.builds.releases import Releases
from torchbisect.builds.specs import Range
from torchbisect.builds.wheels import File, supported_tags
from torchbisect.model.builds import Build, Window
from torchbisect.model.errors import InfraError, UsageError
from torchbisect.model.options import Settings, Target
from torchbisect.model.plans import Requirement
from torchbisect.store import Store
from torchbisect_workers.blobs import Blobs
from torchbisect_workers.types import Wheel


def settled(target: Target) -> Target:
    supported_tags(target.python)
    variant = variants.checked(target.variant)
    if target.device == "auto":
        return replace(target, device=variants.device_of(variant) or "cpu")
    return target


class IndexCatalog:
    """A `protocols.Catalog` that any thread may call. Making one asks no server."""

    def __init__(self, settings: Settings, target: Target, store: Store | None = None) -> None:
        """The `store` keeps the choice of index and of the nightlies' variant."""
        self.target = target = settled(target)
        self._reader = reader = Reader(settings)
        self.notes = reader.notes  # remarks for the user, such as a stale listing; it grows
        choices = Choices(store)
        self._indexes = indexes = Indexes(reader, target, choices)
        self._releases = releases = Releases(reader, indexes, target)
        self._files = NightlyFiles(reader, indexes, releases, target)
        self._nightlies = nightlies = Nightlies(reader, indexes, self._files, choices, target)
        self._runs = NightlyRanges(indexes, nightlies, self._files, target, reader.note)
        self._spans = Ranges(self._find, releases, nightlies, self._runs, self.prepare)
        self._named = {target.variant}  # the variants that the user has asked for

    @property
    def index_url(self) -> str:
        return self._indexes.releases.url

    def releases(self) -> list[Build]:
        return self._releases.all()

    def nightlies(self) -> list[Build]:
        return self._nightlies.listed()

    def releases_of(
        self, package: str, as_of: date | None = None, indexes: Iterable[str] = ()
    ) -> list[str]:
        return companions.package_releases(package, self._reader, self.target, as_of, indexes)

    def resolve(self, spec: str) -> Build:
        with self._suggesting():
            return self._find(specs.parse(spec), None)

    def expand(self, specs: Iterable[str]) -> list[Build]:
        builds: list[Build] = []
        for item in self._items(specs):
            ends = (item.first, item.last) if isinstance(item, Range) else [item]
            self._named.update(map(named_variant, ends))
            builds += self._expand(item)
        return list(dict.fromkeys(builds))

    def is_picked(self, build: Build) -> bool:
        if build.kind not in ("release", "nightly"):
            return False
        index = self._indexes.nightlies if build.kind == "nightly" else self._indexes.releases
        return not (build.variant and build.variant in (*self._named, index and index.own))

    def variants_of(self, build: Build | None = None) -> dict[str, str | None]:
        """The variants that the index lists, of a build or of any release.

        Each comes with why the GPU cannot run it, or None.
        """
        if build and build.kind not in ("release", "nightly"):
            return {}
        if build and build.kind == "nightly":
            wheels = self._indexes.nightly_wheels(self.target.variant, fresh=False)
        else:
            wheels = self._releases.listing()
        names = wheels.present([Version(build.label)] if build else wheels.versions)
        names += [build.variant] if build and build.variant else []  # it may be unlisted
        return {name: variants.misfit(name, self.target.gpu) for name in names}

    def covers(self, specs: str, build: Build) -> bool:
        return any(self._spans.covers(item, build) for item in self._items([specs]))

    def window(self, good: str | None, bad: str | None, floor: str | None) -> Window:
        with self._suggesting():
            texts = (good, bad, floor if good is None else None)
            ends = [None if text is None else specs.parse(text) for text in texts]
        return self._spans.window(*ends)

    def nightlies_between(self, before: Build, after: Build) -> list[Build]:
        return self._runs.spanning(before, after)

    def prepare(self, build: Build) -> Build:
        return self._files.prepare(build)

    def commit_of(self, build: Build) -> str | None:
        if build.commit or not (build.wheel and build.wheel.url):
            return build.commit
        try:
            return self._reader.identity(build.wheel).commit
        except InfraError as error:
            self._reader.note(f"The commit of {build.label} is unknown: {error}.")
            return None

    def wheel_for(self, requirement: Requirement, build: Build, as_of: str | None = None) -> Wheel:
        return companions.wheel_for(self._reader, requirement, build, as_of)

    def requirements_of(self, wheel: Wheel) -> list[str]:
        if wheel.url:
            file = File(wheel.filename, wheel.url, "", wheel.sha256, wheel.size)
            return self._reader.requirements(file)
        return local.requirements(Blobs(self._reader.settings.cache).path(wheel.sha256 or ""))

    def with_credentials(self, url: str) -> str:
        return self._reader.credentials.restore(url)

    def for_installers(self, index: str, project: str) -> str:
        index = self._reader.credentials.take(index, f"The index of {project}", project)
        return self.with_credentials(index)

    def is_another_index(self, url: str) -> bool:
        from pypi_simple import PYPI_SIMPLE_ENDPOINT  # slow to import

        url = urls.file_url(url).rstrip("/")
        usual = (PYPI_SIMPLE_ENDPOINT.rstrip("/"), self._reader.usual.rstrip("/"))
        return url not in usual and not url.startswith(urls.PYTORCH)

    def usual_for_installers(self) -> str | None:
        named = urls.named_index(self._reader.settings.installer)
        return named if named and urls.is_url(named) else None

    def _items(self, texts: Iterable[str]) -> list[specs.Spec | specs.Range]:
        with self._suggesting():
            return specs.parse_list(texts)

    def _expand(self, item: specs.Spec | specs.Range) -> list[Build]:
        return (
            self._spans.expand(item) if isinstance(item, specs.Range) else [self._find(item, None)]
        )

    def _find(self, spec: specs.Spec, variant: str | None) -> Build:
        target = self.target
        if isinstance(spec, specs.Local):
            return local.build(spec, target, self._reader.settings.cache)
        if isinstance(spec, specs.Revision):
            commit = spec.ref if re.fullmatch("[0-9a-f]{40}", spec.ref) else None
            version = spec.version or spec.ref
            return Build("commit", spec.ref, version, target.python, target.device, commit=commit)
        if isinstance(spec, specs.Nightly) or (isinstance(spec, specs.Newest) and spec.nightly):
            return self._nightlies.find(spec, variant)
        return self._releases.find(spec, variant)

    @contextlib.contextmanager
    def _suggesting(self) -> Iterator[None]:
        try:
            yield
        except specs.MistypedError as error:
            hint = self._releases.suggest(error.text) or f"Write {specs.FORMS}."
            raise UsageError(f"{specs.shown(error.text)} is not a torch version. {hint}") from None


def wanted_device(settings: Settings, target: Target, builds: Sequence[str] = ()) -> str:
    """The target's device. `auto` is the CPU if each of the builds can only be a `cpu` one."""
    if target.device != "auto":
        return target.device

    def variant_of(item: specs.Spec | specs.Range) -> str | None:
        if isinstance(item, specs.Local):
            return "cpu" if "+cpu-" in item.path else None
        end = item.last if isinstance(item, specs.Range) else item
        index = settings.nightly_index if specs.is_nightly(end) else settings.index
        return named_variant(item) or target.variant or own_variant(index)

    try:
        items = specs.parse_list(builds or ["latest"])
    except UsageError:
        return "auto"  # the catalog will say what is wrong, with suggestions
    return "cpu" if set(map(variant_of, items)) == {"cpu"} else "auto"
