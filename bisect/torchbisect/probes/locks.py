"""Gives each repro and build its lock: from memory, else from the store, else by resolving.

Whatever resolves is imported only then, because a fully stored run must start fast.
"""

import hashlib
import json
import os
import platform
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Protocol

import msgspec

from torchbisect.model.builds import Build
from torchbisect.model.errors import UntestableError, UsageError
from torchbisect.model.options import Settings
from torchbisect.model.plans import Repro, Requirement
from torchbisect.model.protocols import Catalog, LocalProject, Unmet
from torchbisect.probes.resolver_input import (
    LOGIN,
    ReproNeeds,
    index_urls,
    name_of,
    side_needs,
    without,
)
from torchbisect.store.sqlite import NoteKind
from torchbisect_workers.envs import lockfile
from torchbisect_workers.envs.commands import disk_trouble_explained
from torchbisect_workers.envs.pythons import Description, describe_interpreter
from torchbisect_workers.inside.describe import fingerprint
from torchbisect_workers.redact import without_credentials
from torchbisect_workers.types import EnvSpec, ProjectSpec, Wheel, digest_of


class Memory(Protocol):
    def recall(self, kind: NoteKind, key: str) -> str | None: ...

    def remember(self, kind: NoteKind, key: str, text: str) -> None: ...


class _NotStoredError(Exception):
    pass


class _Described(msgspec.Struct, frozen=True):
    """The stored form of an `interpreter` note."""

    stamp: str
    found: Description


def lock_digest(spec: EnvSpec) -> str:
    return _digest(spec.lock)


def _digest(lock: str) -> str:
    return hashlib.sha256(lock.encode()).hexdigest()[:20]


class Locks:
    def __init__(self, settings: Settings, store: Memory) -> None:
        self._settings = settings
        self._store = store
        self._command = os.urandom(6).hex()
        self._specs: dict[tuple[Repro, Build], EnvSpec] = {}
        self._answers: dict[tuple[str, str], str | Exception] = {}
        self._turns: defaultdict[tuple[str, str], threading.Lock] = defaultdict(threading.Lock)
        self._guard = threading.Lock()

    def spec(self, repro: Repro, build: Build, catalog: Catalog) -> EnvSpec:
        """What a node needs to make the environment of this repro and build.

        Raises UntestableError for this build's trouble, and UsageError for the repro's.
        """
        with disk_trouble_explained(self._settings.cache):
            return self._spec(repro, build, catalog, resolve=True)

    def stored_spec(self, repro: Repro, build: Build, catalog: Catalog) -> EnvSpec | None:
        """What `spec` would give, if that takes neither the network nor a process."""
        try:
            return self._spec(repro, build, catalog, resolve=False)
        except (_NotStoredError, UntestableError):
            return None

    def text(self, lock_digest: str) -> str:
        """The lock with this digest. Empty if this store never had it."""
        return self._store.recall("lock", lock_digest) or ""

    def packages(self, lock_digest: str) -> dict[str, str]:
        return lockfile.versions(self.text(lock_digest))

    def asked(self, repro: Repro, catalog: Catalog) -> list[str]:
        """The repro's requirements, and its project's if they have been read."""
        try:
            inherited = self._project_dependencies(repro, catalog, resolve=False)
        except (_NotStoredError, UntestableError, UsageError):
            inherited = []
        return [*inherited, *(one.spec for one in repro.requires)]

    def unmet(self, repro: Repro, build: Build, catalog: Catalog) -> list[Unmet]:
        """See `Prober.unmet`. What may only be an outage is not stored."""
        from torchbisect.probes.resolving import unmet_lines

        needs, pins = side_needs(repro, build)
        own = without(needs.lines, {one.name for one in repro.requires if not one.of_script})
        needs = replace(needs, lines=own)
        key = digest_of(self._basis(needs, build), pins, build.index)
        if not self._settings.relock and (stored := self._store.recall("unmet", key)):
            return msgspec.json.decode(stored, type=list[Unmet])
        with disk_trouble_explained(self._settings.cache):
            found = unmet_lines(self._settings, needs, pins, build, catalog)
        if not any(each.is_unreachable for each in found):
            self._store.remember("unmet", key, msgspec.json.encode(found).decode())
        return found

    def dependencies(self, repro: Repro, project: LocalProject, catalog: Catalog) -> list[str]:
        return self._read_dependencies(repro, project, catalog, resolve=True)

    def _spec(self, repro: Repro, build: Build, catalog: Catalog, *, resolve: bool) -> EnvSpec:
        build = repro.beside(build)
        if known := self._specs.get((repro, build)):
            return known
        if build.unavailable:
            raise UntestableError(build.unavailable)
        if build.interpreter:
            lock = self._interpreter_lock(repro, build.interpreter, resolve)
            urls = index_urls(self._settings, ReproNeeds.of(repro, ()), None, catalog)
        elif build.wheel and build.packages:
            needs, pins = side_needs(repro, build)
            lock = self._side_lock(needs, pins, build, catalog, resolve)
            urls = index_urls(self._settings, needs, build, catalog)
        elif build.wheel:
            needs = ReproNeeds.of(repro, self._project_dependencies(repro, catalog, resolve))
            lock = self._lock(needs, build, catalog, resolve)
            urls = index_urls(self._settings, needs, build, catalog)
        else:
            raise UntestableError(f"There is no wheel of {build.label}.")
        laid = [blob for _, blob in build.overlay.files if blob] if build.overlay else []
        spec = EnvSpec(
            label=build.label,
            python=build.python,
            torch_version=lockfile.versions(lock)["torch"],
            lock=lock,
            installer=self._settings.installer,
            interpreter=build.interpreter,
            overlay=build.overlay,
            project=_project_of(repro, build),
            setup=repro.setup,
            setup_for=self._command,
            blobs=tuple(dict.fromkeys([*lockfile.blobs_in(lock), *laid])),
            size=build.wheel.size if build.wheel else None,
            indexes=urls,
        )
        return self._specs.setdefault((repro, build), spec)

    def _side_lock(
        self, needs: ReproNeeds, pins: Sequence[str], build: Build, catalog: Catalog, resolve: bool
    ) -> str:
        """The lock of a build that has `packages`. That they conflict is this side's trouble."""
        assert build.packages and build.wheel
        if build.packages.is_whole:
            lines = lockfile.pins("\n".join(build.packages.pins))
            lock = lockfile.text_of(lines | {"torch": lockfile.wheel_line(build.wheel)})
            self._keep(lock)
            return lock
        if build.packages.is_forced:
            loose = without(needs.lines, [*map(name_of, pins)])
            needs = replace(needs, lines=loose, preferred=(*needs.preferred, *pins))
            build = replace(build, pins=(*without(pins, [*map(name_of, build.pins)]), *build.pins))
        else:
            needs = replace(needs, lines=tuple(sorted({*needs.lines, *pins})))
        try:
            return self._lock(needs, build, catalog, resolve)
        except UsageError as error:
            raise UntestableError(str(error)) from None

    def _basis(self, needs: ReproNeeds, build: Build) -> str:
        settings = self._settings
        place = (sys.platform, platform.machine(), build.python, settings.installer)
        return digest_of(place, without_credentials(settings.index), needs.identity())

    def _lock(self, needs: ReproNeeds, build: Build, catalog: Catalog, resolve: bool) -> str:
        settings, basis = self._settings, self._basis(needs, build)

        def hold() -> str:
            from torchbisect.probes.resolving import resolve_held

            return resolve_held(settings, needs, build, catalog)

        held = self._once("held", basis, hold if resolve else None)

        def lock() -> str:
            from torchbisect.probes.resolving import resolve_lock

            return self._keep(resolve_lock(settings, needs, held, build, catalog))

        wheels = [_identity(wheel) for wheel in (build.wheel, *build.extra_wheels) if wheel]
        key = digest_of(basis, held, wheels, build.pins)
        return self.text(self._once("build-lock", key, lock if resolve else None))

    def _project_dependencies(self, repro: Repro, catalog: Catalog, resolve: bool) -> list[str]:
        if repro.project is None or repro.project.install == "none":
            return []

        project = LocalProject(repro.project.digest, lambda: nullcontext(repro.workdir))
        return self._read_dependencies(repro, project, catalog, resolve)

    def _read_dependencies(
        self, repro: Repro, project: LocalProject, catalog: Catalog, resolve: bool
    ) -> list[str]:
        def read() -> str:
            from torchbisect.probes.resolving import project_dependencies

            urls = index_urls(self._settings, ReproNeeds.of(repro, ()), None, catalog)
            with project.opened() as folder:
                lines = project_dependencies(self._settings, folder, urls, project.extras)
            return json.dumps(lines)

        key = " ".join([project.digest, *project.extras])
        return list(json.loads(self._once("project-needs", key, read if resolve else None)))

    def _interpreter_lock(self, repro: Repro, interpreter: str, resolve: bool) -> str:
        stored = self._store.recall("interpreter", interpreter)
        known = msgspec.json.decode(stored, type=_Described) if stored else None
        if known is None or known.stamp != _packages_stamp(interpreter, known.found):
            if not resolve:
                raise _NotStoredError
            found = describe_interpreter(interpreter, os.environ)
            known = _Described(_packages_stamp(interpreter, found), found)
            self._store.remember("interpreter", interpreter, msgspec.json.encode(known).decode())
        if repro.requires:
            _check_interpreter(interpreter, known.found, repro.requires)
        lock = _lock_of_interpreter(known.found)
        self._keep(lock)
        return lock

    def _keep(self, lock: str) -> str:
        if not self.text(_digest(lock)):
            self._store.remember("lock", _digest(lock), lock)
        return _digest(lock)

    def _once(self, kind: NoteKind, key: str, find: Callable[[], str] | None) -> str:
        """The answer for a key: from memory, else from the store, else from `find`.

        Threads that want the same answer wait for one search, and share its failure too.
        """
        slot = (kind, key)
        if slot not in self._answers and not self._settings.relock:
            stored = self._store.recall(kind, key)
            if stored is not None:
                return stored
        if find is None and slot not in self._answers:
            raise _NotStoredError
        with self._guard:
            turn = self._turns[slot]
        with turn:
            if find and slot not in self._answers:
                self._answers[slot] = self._find(kind, key, find)
            answer = self._answers.get(slot)
        if isinstance(answer, Exception):
            raise type(answer)(*answer.args)
        if answer is None:
            raise _NotStoredError
        return answer

    def _find(self, kind: NoteKind, key: str, find: Callable[[], str]) -> str | Exception:
        try:
            text = find()
        except UsageError as error:
            return error
        except UntestableError as error:
            if kind != "build-lock":  # the next build gets a new try at what all builds share
                raise
            return error
        # Another command may have been quicker, and its outcomes belong to its answer.
        stored = None if self._settings.relock else self._store.recall(kind, key)
        if stored is None and not LOGIN.search(text):  # a project's dependency may hold a token
            self._store.remember(kind, key, text)
        return text if stored is None else stored


def _project_of(repro: Repro, build: Build) -> ProjectSpec | None:
    """What the environment has of the project. With nothing, all its versions share one."""
    given, revision = repro.project, build.revision
    if revision is None:
        return given if given and (given.install != "none" or repro.setup) else None
    found = revision.install if build.packages else given
    install = given.install if given else "editable"
    if found is None or install == "none":
        return ProjectSpec(revision.tree, "none") if repro.setup else None
    if build.packages and install == "editable" and not repro.setup:
        return found
    digest = digest_of(revision.tree, found.folders)
    return replace(
        found, digest=digest, install=install, is_optional=found.is_optional and not given
    )


def _identity(wheel: Wheel) -> tuple[str | None, ...]:
    return wheel.filename, wheel.url, wheel.sha256


# The lock of an interpreter that is used as it is: what it has, and a mark of its torch.


def _packages_stamp(interpreter: str, found: Description) -> str:
    """A digest that changes when the interpreter gains or loses a package. It runs nothing."""
    marks: list[object] = []
    try:
        marks.append(os.stat(interpreter).st_mtime_ns)
        for folder in found.path:
            names = sorted(os.listdir(folder))
            kinds = (".dist-info", ".egg-info", ".egg-link", ".pth")
            listed = [name for name in names if name.endswith(kinds)]
            marks += [(name, os.lstat(f"{folder}/{name}").st_mtime_ns) for name in listed]
    except OSError:
        marks.append("gone")
    return digest_of(marks)


def _lock_of_interpreter(found: Description) -> str:
    packages = {**found.packages, "torch": found.version}
    lines = lockfile.text_of({name: f"{name}=={version}" for name, version in packages.items()})
    return f"# torch's files: {fingerprint(found.torch)}\n{lines}"


def _check_interpreter(
    interpreter: str, found: Description, requires: Sequence[Requirement]
) -> None:
    from packaging.requirements import Requirement as Parsed

    lacking = []
    for requirement in requires:
        parsed, version = Parsed(requirement.spec), found.packages.get(requirement.name)
        marker = parsed.marker
        if requirement.name == "torch" or (
            marker and not marker.evaluate({"python_version": found.python})
        ):
            continue
        wish = f"{parsed.name}{parsed.specifier}"
        if version is None:
            lacking.append(wish)
        elif not parsed.specifier.contains(version, prereleases=True):
            lacking.append(f"{wish} (it has {version})")
    if lacking:
        raise UsageError(
            f"{interpreter} is used as it is, and lacks what the repro requires: "
            f"{', '.join(lacking)}. Install that there first."
        )
