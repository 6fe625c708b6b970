"""The builds that the configured indexes offer, for one Python, device and variant."""

import contextlib
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace

from torchbisect.builds import companions, files, local, specs, urls, variants
from torchbisect.builds.indexes import Indexes
from torchbisect.builds.nightlies import Nightlies
from torchbisect.builds.reader import Reader
from torchbisect.builds.releases import Releases
from torchbisect.builds.spans import Spans
from torchbisect.model.builds import Build, Window
from torchbisect.model.errors import InfraError, UsageError
from torchbisect.model.options import Settings, Target
from torchbisect.model.plans import Requirement
from torchbisect_workers.types import Wheel


def settled(target: Target) -> Target:
    files.supported(target.python)
    variant = variants.checked(target.variant)
    if target.device == "auto":
        return replace(target, device=variants.device_of(variant) or "cpu")
    return target


class IndexCatalog:
    """A `protocols.Catalog` that any thread may call. Making one asks no server."""

    def __init__(self, settings: Settings, target: Target) -> None:
        self.target = target = settled(target)
        self._reader = reader = Reader(settings)
        self.notes = reader.notes  # remarks for the user, such as a stale listing; it grows
        self._indexes = Indexes(reader, target)
        self._releases = Releases(reader, self._indexes, target)
        self._nightlies = Nightlies(reader, self._indexes, self._releases, target)
        self._spans = Spans(self._find, self._releases, self._nightlies, reader.note)

    @property
    def index_url(self) -> str:
        return self._indexes.releases.url

    def releases(self) -> list[Build]:
        return self._releases.all()

    def nightlies(self) -> list[Build]:
        return self._nightlies.listed()

    def resolve(self, spec: str) -> Build:
        with self._suggesting():
            return self._find(specs.parse(spec), None)

    def expand(self, specs: Iterable[str]) -> list[Build]:
        builds: list[Build] = []
        for item in self._items(specs):
            builds += self._expand(item)
        return list(dict.fromkeys(builds))

    def covers(self, specs: str, build: Build) -> bool:
        return any(self._spans.covers(item, build) for item in self._items([specs]))

    def window(self, good: str | None, bad: str | None, floor: str | None) -> Window:
        with self._suggesting():
            texts = (good, bad, floor if good is None else None)
            ends = [None if text is None else specs.parse(text) for text in texts]
        return self._spans.window(*ends)

    def nightlies_between(self, before: Build, after: Build) -> list[Build]:
        return self._nightlies.spanning(before, after)

    def prepare(self, build: Build) -> Build:
        return self._nightlies.prepare(build)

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

    def with_credentials(self, url: str) -> str:
        return self._reader.credentials.restore(url)

    def for_installers(self, index: str, project: str) -> str:
        index = self._reader.credentials.take(index, f"The index of {project}", project)
        return self.with_credentials(index)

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
