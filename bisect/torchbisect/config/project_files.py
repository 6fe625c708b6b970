"""What one version of a project asks for, and what installing it depends on."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from torchbisect.config import requirements
from torchbisect.config.lockfiles import Declared, LockReader
from torchbisect.git.trees import Checkout
from torchbisect.model.errors import UsageError
from torchbisect.model.plans import Repro
from torchbisect.model.protocols import LocalProject, Unmet
from torchbisect_workers import temporary
from torchbisect_workers.envs import project
from torchbisect_workers.types import ProjectSpec, digest_of

LOCKS = ("uv.lock", "pylock.toml", "requirements.lock", "requirements.txt")  # the first counts
OTHER_TOOLS_LOCKS = ("poetry.lock", "pdm.lock")
PACKAGING = ("pyproject.toml", "setup.py", "setup.cfg")
_LISTS = re.compile(r"(?i)requirements.*\.(txt|in)$")  # which packaging may read
_NATIVE = re.compile(r"\.(c|cc|cpp|cxx|cu|cuh|h|hpp|hip|pyx|pxd|rs|cmake)$|CMakeLists|meson\.build")
_COMPILES = re.compile(rb"ext_modules|ext-modules|rust_extensions|scikit.build|maturin|mesonpy")

Dependencies = Callable[[LocalProject], list[str]]


@dataclass(frozen=True)
class ProjectFiles:
    """A revision's files, among those that git does not track. Without one, the disk's."""

    repro: Repro
    checkout: Checkout | None = None
    tree: str = ""

    def read(self, path: Path) -> bytes | None:
        if self.checkout and (name := self._name(path)):
            if self._has(path):
                return self.checkout.read(self.tree, name)
            if name in self.checkout.snapshot().files:
                return None
        try:
            return path.read_bytes()
        except OSError:
            return None

    # What it asks for

    def own(self, python: str, dependencies: Dependencies, *, with_locks: bool) -> Declared:
        """In each folder from the checkout's top to the repro. The nearest has the last word."""
        assert self.checkout
        reader, top = LockReader(self.read, python, self.checkout.top), self.checkout.top
        place = self.repro.place.resolve()
        folders = [up for up in (place, *place.parents) if up.is_relative_to(top)][::-1] or [top]
        if not with_locks:  # as `bisect run` installs it
            wanted = self.repro.project and self.repro.project.install != "none"
            folders = [self.repro.workdir.resolve()] if wanted else []
        for folder in filter(self._has_packaging, folders):
            reader.declared.folders[folder] = ()
        for folder in folders if with_locks else ():
            reader.project = folder
            for name in filter(lambda name: self._has(folder / name), OTHER_TOOLS_LOCKS):
                reader.preferences(folder / name)
            if lock := next(filter(self._has, (folder / name for name in LOCKS)), None):
                reader.file(lock)
        declared = self.completed(reader, dependencies)
        if with_locks:
            declared.folders.setdefault(top, ())
        return declared

    def completed(self, reader: LockReader, dependencies: Dependencies) -> Declared:
        """With what its local projects and the script's own block add. Pins so far stand."""
        declared, pinned, done = reader.declared, dict(reader.declared.pins), set[Path]()
        while folder := next((each for each in declared.folders if each not in done), None):
            done.add(folder)
            if not self._has_packaging(folder):
                continue
            try:
                lines = dependencies(self._project(folder, declared.folders[folder]))
            except UsageError:
                declared.unmet.append(Unmet(f"the dependencies of {folder}", "it does not build"))
                lines = []
            for line in lines:
                reader.requirement(line)
        script = self.repro.script
        if script and (content := self.read(script)):
            for requirement in requirements.of_script(script, content):
                reader.requirement(requirement.spec)
        declared.pins |= pinned
        local = set(filter(None, map(self._name_of, declared.folders)))
        declared.pins = {name: pin for name, pin in declared.pins.items() if name not in local}
        declared.requires = [r for r in declared.requires if requirements.name_in(r) not in local]
        return declared

    def _project(self, folder: Path, extras: Iterable[str]) -> LocalProject:
        names = [*PACKAGING, *filter(_LISTS.search, self._names(folder) or os.listdir(folder))]
        digest = digest_of([(ascii(name), self.read(folder / name)) for name in names])
        return LocalProject(digest, partial(self._on_disk, folder), tuple(sorted(set(extras))))

    @contextmanager
    def _on_disk(self, folder: Path) -> Iterator[Path]:
        if not (self.checkout and self._names(folder)):
            yield folder
            return
        with temporary.folder() as copy:
            self.checkout.export(self.checkout.files(self.tree), copy, with_large_files=False)
            yield copy / folder.relative_to(self.checkout.top)

    # How it is installed

    def install(self, folders: Iterable[str]) -> ProjectSpec | None:
        """Revisions that differ only in their Python share an install, since it is editable."""
        workdir = self.repro.workdir.resolve()
        paths = {folder: Path(os.path.normpath(workdir / folder)) for folder in folders}
        own = {name: path for name, path in paths.items() if self._is_package(path)}
        if not (own and self.checkout):
            return None
        packaging = [self.read(path / name) or b"" for path in own.values() for name in PACKAGING]
        compiles = any(map(_COMPILES.search, packaging))
        files = self.checkout.files(self.tree)
        native = [(ascii(n), files[n]) for n in files if compiles and _NATIVE.search(n)]
        packages = (name.removesuffix("/__init__.py") for name in files if "/__init__.py" in name)
        tops = [ascii(n) for n in packages if f"{os.path.dirname(n)}/__init__.py" not in files]
        digest = digest_of(list(own), packaging, native, tops)
        needs_torch = any(map(self._builds_with_torch, own.values()))
        return ProjectSpec(digest, "editable", tuple(own), not compiles, needs_torch)

    def _is_package(self, folder: Path) -> bool:
        """As uv sees it: a pyproject.toml without a build system only lists requirements."""
        is_built = b"build-system" in (self.read(folder / "pyproject.toml") or b"")
        return bool(self._name(folder)) and (is_built or self._has(folder / "setup.py"))

    def _has_packaging(self, folder: Path) -> bool:
        tables = re.compile(rb"(?m)^\[(project|build-system)\]")
        has_table = tables.search(self.read(folder / "pyproject.toml") or b"")
        return bool(has_table) or self.read(folder / "setup.py") is not None

    def _builds_with_torch(self, folder: Path) -> bool:
        with suppress(ValueError):
            return project.builds_with_torch(folder, self.read)
        return False

    def _name_of(self, folder: Path) -> str | None:
        with suppress(ValueError, KeyError, TypeError):
            return requirements.name_in(project.pyproject(folder, self.read)["project"]["name"])
        return None

    def _name(self, path: Path) -> str | None:
        """Its path in the checkout, if it lies there and a revision is meant."""
        if self.checkout and path.is_relative_to(self.checkout.top):
            return path.relative_to(self.checkout.top).as_posix()
        return None

    def _has(self, path: Path) -> bool:
        return bool(self.checkout and self._name(path) in self.checkout.files(self.tree))

    def _names(self, folder: Path) -> list[str]:
        """Of the revision's files in the folder, from there."""
        if not (self.checkout and (name := self._name(folder))):
            return []
        prefix = "" if name == "." else f"{name}/"
        files = self.checkout.files(self.tree)
        return [each.removeprefix(prefix) for each in files if each.startswith(prefix)]
