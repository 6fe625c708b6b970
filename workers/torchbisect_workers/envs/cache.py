"""The environments of one node, shared safely by any number of processes and threads.

envs/KEY/             the environment, made in place; it counts once ready.json is there
env-locks/KEY.use     shared while it is made or used, exclusive to evict; its time is the last use
env-locks/KEY.make    exclusive while it is made
env-locks/*.fetch     exclusive while a large wheel is downloaded
env-logs/KEY.log      what the installers and `setup` printed
"""

import os
import shutil
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

from msgspec import structs

from torchbisect_workers.envs import usage
from torchbisect_workers.envs.commands import DiskFullError, disk_trouble_explained
from torchbisect_workers.envs.environment import (
    READY,
    SCRATCH,
    Environment,
    Manifest,
    damaged_files,
    read_ready,
    write_json,
)
from torchbisect_workers.envs.installers import INSTALLING
from torchbisect_workers.envs.maker import Maker, compile_ahead, inherit_bytecode
from torchbisect_workers.envs.project import project_outputs, setup_outputs
from torchbisect_workers.envs.usage import download_turn
from torchbisect_workers.errors import InfraError, UntestableError
from torchbisect_workers.files import children, readable, remove
from torchbisect_workers.locking import locked, try_locked
from torchbisect_workers.types import EnvSpec, digest_of, public_version

MOST_OVERLAYS = 12
_MEASURE_EVERY = 600.0  # seconds of use after which an install measures an environment again


@dataclass(frozen=True)
class CachedEnvironment:
    key: str
    label: str
    version: str
    python: str  # X.Y
    path: Path
    size: int  # with the files that it shares
    last_used: float
    in_use: bool
    overlay: bool


class Cache:
    def __init__(self, root: Path, budget: int) -> None:
        self.root = root.resolve()
        self.budget = budget
        self._envs = self.root / "envs"

    def has(self, spec: EnvSpec, workdir: Path | None = None) -> bool:
        if workdir is None and _bound_to_workdir(spec):
            return any(map(read_ready, self._envs.glob(f"{spec.key}-*")))
        return read_ready(self._envs / _key(spec, workdir or Path())) is not None

    @contextmanager
    def use(
        self, spec: EnvSpec, workdir: Path, variables: Mapping[str, str]
    ) -> Iterator[Environment]:
        """Make the environment if need be, and keep it from eviction until the block ends."""
        with ExitStack() as stack:
            with disk_trouble_explained(self.root):
                key = _key(spec, workdir)
                using = stack.enter_context(locked(self._lock(key, "use"), shared=True))
                ready = read_ready(self._envs / key)
                ready = ready or self._make_once(key, spec, workdir.absolute(), variables, using)
                if spec.setup and spec.overlay is None:
                    self._set_up_again(key, spec, workdir.absolute(), variables, using)
                _touch(using)
            stack.callback(_touch, using)
            yield ready.environment()

    def setup_outputs(self, spec: EnvSpec, workdir: Path) -> list[Path]:
        """The environment's copies of what was written in the working folder, the latest first."""
        folder = self._envs / _key(replace(spec, overlay=None), workdir)
        return [*filter(Path.exists, (setup_outputs(folder, spec), project_outputs(folder)))]

    def retire_if_damaged(self, spec: EnvSpec, workdir: Path) -> str | None:
        """A file that the environment has lost, if any. Its next use then makes it again."""
        folder = self._envs / _key(spec, workdir)
        ready = read_ready(folder)
        if ready is None or spec.interpreter:  # a user's own is not ours to judge or mend
            return None
        site, laid = Path(ready.site_packages), dict(spec.overlay.files if spec.overlay else ())
        needed = [*(name for name, blob in laid.items() if blob), "torch"]
        absent = (name for name in needed if not (site / name).exists())
        lost = next(
            (f for f in chain(absent, damaged_files(site, laid)) if f not in ready.flaws), None
        )
        if lost:
            (folder / READY).unlink(missing_ok=True)
            if spec.overlay:
                self.retire_if_damaged(replace(spec, overlay=None), workdir)
        return lost

    def entries(self) -> list[CachedEnvironment]:
        """The finished environments, the most recently used first."""
        with disk_trouble_explained(self.root):
            return [self._entry(folder, ready) for folder, ready in self._by_age()][::-1]

    def size(self) -> int:
        """The bytes that environments and downloads take, with shared files counted once."""
        with disk_trouble_explained(self.root):
            return self._size(slack=0)

    def has_room_for(self, spec: EnvSpec) -> bool:
        if self.has(spec):
            return True
        with disk_trouble_explained(self.root):
            base = replace(spec, overlay=None)
            needed = 0 if self.has(base) else usage.needed(base, usage.archives(self.root))
            return needed <= self._free() and self._size() + needed <= self.budget

    def prune(self, everything: bool = False) -> list[CachedEnvironment]:
        """Evict down to the budget, or all that is not in use. Returns what went."""
        with disk_trouble_explained(self.root):
            entries = self.entries()[::-1]
            self._drop_half_made()
            gone = self._evict_until(-1 if everything else self.budget)
            self._sweep(wait=True, everything=everything)
            if everything:
                for log in children(self.root / "env-logs"):
                    if self._evict(log.stem, half_made=True):
                        log.unlink(missing_ok=True)
            return [entry for entry in entries if entry.key in gone]

    def _make_once(
        self, key: str, spec: EnvSpec, workdir: Path, variables: Mapping[str, str], using: int
    ) -> Manifest:
        folder, log, asked = self._envs / key, self._log(key), time.time_ns()
        with locked(self._lock(key, "make")) as making:
            if ready := read_ready(folder):
                return ready
            # Whoever waited for a failed attempt takes its error, and does not repeat it.
            when, _, failure = os.pread(making, 1 << 16, 0).decode(errors="replace").partition(" ")
            if when.isdigit() and int(when) > asked:
                raise UntestableError(failure)
            self._clear(folder)
            log.parent.mkdir(parents=True, exist_ok=True)
            log.unlink(missing_ok=True)
            try:
                with disk_trouble_explained(self.root):
                    holding = (using, making)
                    maker = Maker(self.root, folder, log, spec, workdir, variables, holding)
                    ready = self._make(maker)
                    (folder / SCRATCH).mkdir(exist_ok=True)
                    write_json(folder / READY, ready)
            except BaseException as error:
                self._clear(folder)
                if isinstance(error, UntestableError):
                    with suppress(OSError):
                        self._lock(key, "make").write_text(f"{time.time_ns()} {error}", "utf-8")
                if isinstance(error, DiskFullError):
                    self._sweep(wait=False)  # give back what was unpacked
                raise
        if spec.overlay is not None:
            self._bound_overlays()
        elif not spec.interpreter:
            self._make_room()
        return ready

    def _make(self, maker: Maker) -> Manifest:
        spec = maker.spec
        if spec.overlay is not None:
            if spec.interpreter:
                raise UntestableError(f"Files can be laid over a wheel, not {spec.interpreter}.")
            plain = replace(spec, overlay=None, label=public_version(spec.torch_version))
            with self.use(plain, maker.workdir, maker.variables) as base:
                ready = maker.overlay(base)
                inherited = read_ready(base.ready.parent)
                flaws = inherited.flaws if inherited else ()
                ready = structs.replace(ready, flaws=flaws, base=str(base.ready.parent))
            self._give_bytecode(ready, maker)
            return ready
        if spec.interpreter:
            ready = maker.adopt(spec.interpreter)
        else:
            with download_turn(self.root, spec):
                self._make_room(spec)
                ready = self._install(maker)
            self._give_bytecode(ready, maker)
        if maker.installs_project or spec.setup:
            with self._turn_in(maker.workdir) as held:
                replace(maker, holding=(*maker.holding, held)).finish(ready)
            ready = _with_flaws(ready) if not spec.interpreter else ready
        return ready

    def _set_up_again(
        self, key: str, spec: EnvSpec, workdir: Path, variables: Mapping[str, str], using: int
    ) -> None:
        """Run `setup` for this command, since what it read or wrote before may have changed."""
        folder = self._envs / key
        maker = Maker(self.root, folder, self._log(key), spec, workdir, variables, (using,))
        if not maker.is_set_up:
            with self._turn_in(workdir) as held:
                if not maker.is_set_up and (ready := read_ready(folder)):
                    replace(maker, holding=(using, held)).finish(ready, with_project=False)

    def _turn_in(self, workdir: Path) -> AbstractContextManager[int]:
        """A project's install and `setup` write into the working folder, so they take turns."""
        return locked(self._lock(digest_of(str(workdir))[:20], "workdir"))

    def _install(self, maker: Maker) -> Manifest:
        """Install, and once more if the unpacked wheels that it links to have lost files."""
        ready = _with_flaws(maker.install())
        if not ready.flaws:
            return ready
        with locked(self.root / INSTALLING):
            wanted = usage.wanted(maker.spec)
            ours = (one for one in usage.archives(self.root) if one.package in wanted)
            damaged = [one for one in ours if any(damaged_files(one.path))]
            usage.discard(self.root, damaged)
        if not damaged:
            return ready
        self._clear(maker.folder)
        return _with_flaws(maker.install())

    def _give_bytecode(self, ready: Manifest, maker: Maker) -> None:
        """Give a new environment the bytecode of the most similar one.

        Compiling torch takes longer than importing it, and even another torch shares sympy.
        """
        kin = [
            one
            for folder, one in self._by_age()
            if one.python_version == ready.python_version
            and one.overlay == ready.overlay
            and Path(one.site_packages).is_relative_to(folder)
        ]
        same = [one for one in kin if one.commit == ready.commit]
        for sibling in (same if same or ready.overlay else kin)[-1:]:
            rest = inherit_bytecode(Path(ready.site_packages), Path(sibling.site_packages))
            compile_ahead(ready.python, rest, maker.variables, maker.holding)

    def _make_room(self, spec: EnvSpec | None = None) -> None:
        """Evict the least recently used until `spec` fits. The budget yields to what is in use."""
        self._drop_half_made()
        needed = usage.needed(spec, usage.archives(self.root)) if spec else 0
        if needed <= self._free() and self._size() + needed <= self.budget:
            return
        wanted = usage.wanted(spec) if spec else set()
        # One at a time, or two installs would each evict for the same excess.
        with locked(self._lock("cache", "room")):
            self._evict_until(self.budget - needed, wanted)
            # Only a lack of space is worth waiting until other installs end.
            self._sweep(wait=needed > self._free(), keep=wanted)
            hopeless = needed > self._free() + self._size()
            if not hopeless:
                for folder, _ in self._by_age():
                    if needed > self._free() and self._evict(folder.name):
                        self._sweep(wait=True, keep=wanted)
        if spec and needed > (free := self._free()):
            raise InfraError(
                f"Installing {spec.label} takes about {readable(needed)}, but the disk of "
                f"{self.root} has {readable(free)} free. Free some space, or point "
                "TORCHBISECT_CACHE at a larger disk."
            )

    def _evict_until(self, limit: int, keep: Collection[usage.Package] = ()) -> set[str]:
        """Evict the least recently used until a swept cache is within `limit`.

        Returns the keys that were evicted.
        """
        gone = set()
        for folder, _ in self._by_age():
            staying = [one for one in usage.archives(self.root) if one.stays(keep)]
            if usage.total(self._footprints(), staying) + usage.pages(self.root) <= limit:
                break
            if self._evict(folder.name):
                gone.add(folder.name)
        return gone

    def _bound_overlays(self) -> None:
        overlays = [folder for folder, ready in self._by_age() if ready.overlay]
        for folder in overlays[:-MOST_OVERLAYS]:
            self._evict(folder.name)

    def _evict(self, key: str, *, half_made: bool = False) -> bool:
        folder = self._envs / key
        with try_locked(self._lock(key, "use")) as free:
            if not free or (half_made and read_ready(folder)):
                return False
            self._clear(folder)
            if not half_made:
                self._log(key).unlink(missing_ok=True)
            self._lock(key, "make").unlink(missing_ok=True)
            self._lock(key, "use").unlink()
        return True

    def _drop_half_made(self) -> None:
        for folder in children(self._envs):
            if not read_ready(folder):
                self._evict(folder.name, half_made=True)

    def _sweep(
        self, *, wait: bool, everything: bool = False, keep: Collection[usage.Package] = ()
    ) -> None:
        """Remove the downloads that no environment uses, once no install is running.

        Without `wait` it gives way to a running install, which sweeps when it ends.
        """
        with (locked if wait else try_locked)(self.root / INSTALLING) as taken:
            if taken:
                usage.sweep(self.root, keep, everything=everything)

    @staticmethod
    def _clear(folder: Path) -> None:
        with suppress(FileNotFoundError, NotADirectoryError):
            (folder / READY).unlink()
        remove(folder)

    def _by_age(self) -> list[tuple[Path, Manifest]]:
        found = [(folder, read_ready(folder)) for folder in children(self._envs)]
        found.sort(key=lambda pair: self._last_used(pair[0].name))
        return [(folder, ready) for folder, ready in found if ready]

    def _entry(self, folder: Path, ready: Manifest) -> CachedEnvironment:
        used = self._last_used(folder.name)
        with try_locked(self._lock(folder.name, "use")) as free:
            in_use = not free
        return CachedEnvironment(
            key=folder.name,
            label=ready.label,
            version=ready.torch_version,
            python=ready.python_version,
            path=Path(ready.path),
            size=usage.footprint(folder, used).size,
            last_used=used,
            in_use=in_use,
            overlay=ready.overlay,
        )

    def _footprints(self, slack: float = _MEASURE_EVERY) -> list[usage.Footprint]:
        return [
            usage.footprint(folder, self._last_used(folder.name) - slack)
            for folder, _ in self._by_age()
        ]

    def _size(self, slack: float = _MEASURE_EVERY) -> int:
        installed = usage.total(self._footprints(slack), usage.archives(self.root))
        return installed + usage.pages(self.root) + usage.leftovers(self.root)

    def _free(self) -> int:
        return shutil.disk_usage(next(filter(Path.exists, (self.root, *self.root.parents)))).free

    def _last_used(self, key: str) -> float:
        try:
            return self._lock(key, "use").stat().st_mtime
        except FileNotFoundError:
            return 0.0

    def _lock(self, key: str, kind: str) -> Path:
        return self.root / "env-locks" / f"{key}.{kind}"

    def _log(self, key: str) -> Path:
        return self.root / "env-logs" / f"{key}.log"


def _with_flaws(ready: Manifest) -> Manifest:
    return structs.replace(ready, flaws=tuple(damaged_files(Path(ready.site_packages))))


def _touch(descriptor: int) -> None:
    try:
        os.utime(descriptor, ns=(time.time_ns(),) * 2)  # the kernel's own "now" is too coarse
    except PermissionError:  # another user made the file
        os.utime(descriptor)


def _bound_to_workdir(spec: EnvSpec) -> bool:
    return bool(spec.setup) or (spec.project is not None and spec.project.install == "editable")


def _key(spec: EnvSpec, workdir: Path) -> str:
    """The environment's name in the cache: the spec's key, plus the checkout if it is tied to one.

    An editable install points at one checkout, and `setup` leaves its files in one.
    """
    if not _bound_to_workdir(spec):
        return spec.key
    return f"{spec.key}-{digest_of(os.path.realpath(workdir), workdir.stat().st_ino)[:8]}"
