"""How much disk the cache takes, without walking all of it each time.

uv unpacks a wheel once and every environment links to those files. So a package is known by the
inode of its METADATA, and counted once however many environments have it.
"""

import os
import stat
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec

from torchbisect_workers.envs import lockfile
from torchbisect_workers.envs.environment import recorded_files, write_json
from torchbisect_workers.envs.installers import INSTALLING, PIP_CACHE, UV_CACHE
from torchbisect_workers.files import bytes_of, children, remove, size_of, walk
from torchbisect_workers.locking import locked
from torchbisect_workers.types import EnvSpec, digest_of

Package = tuple[str, str]  # name and version

FOOTPRINT = "footprint.json"
_LEDGER = "archive-sizes.json"
_LEFT_OVER = (".tmp", "builds-")
_NOT_PAGES = (*_LEFT_OVER, "archive-")
_BLOB_LIFE = 7 * 24 * 3600
_GRACE = 3600  # a running command may be about to install what it has just put there
_USUAL_CUDA_WHEEL = 800 * 10**6


class Footprint(msgspec.Struct):
    packages: dict[int, int]  # bytes, by the inode of METADATA
    rest: int  # bytecode, scratch and folders
    measured: float

    @property
    def size(self) -> int:
        return self.rest + sum(self.packages.values())


@dataclass(frozen=True)
class Archive:
    """An unpacked wheel in uv's cache."""

    path: Path
    package: Package
    inode: int
    linked: bool  # some environment has it
    size: int

    def stays(self, keep: Collection[Package]) -> bool:
        return self.linked or self.package in keep


def footprint(folder: Path, changed: float) -> Footprint:
    """The disk space that an environment takes.

    The stored figure is used unless it is older than `changed`, when the environment may have
    grown.
    """
    with suppress(OSError, msgspec.DecodeError):
        known = msgspec.json.decode((folder / FOOTPRINT).read_bytes(), type=Footprint)
        if known.measured >= changed:
            return known
    found, owners = Footprint({}, 0, time.time()), _owners(folder)
    for path, status in walk(folder):
        if (owner := owners.get(path)) is not None:
            found.packages[owner] = found.packages.get(owner, 0) + bytes_of(status)
        else:  # bytecode is shared with overlays
            sharers = 1 if stat.S_ISDIR(status.st_mode) else max(status.st_nlink, 1)
            found.rest += bytes_of(status) // sharers
    with suppress(OSError):
        write_json(folder / FOOTPRINT, found)
    return found


def _owners(folder: Path) -> dict[str, int]:
    owners: dict[str, int] = {}
    for info in folder.glob("lib/*/site-packages/*.dist-info"):
        with suppress(OSError):
            inode, site = (info / "METADATA").stat().st_ino, str(info.parent)
            owners.update((f"{site}/{name}", inode) for name in recorded_files(info))
    return owners


def archives(cache: Path) -> list[Archive]:
    """The unpacked wheels in uv's cache. They never change, so each is measured once."""
    ledger, known = cache / UV_CACHE / _LEDGER, {}
    with suppress(OSError, msgspec.DecodeError):
        known = msgspec.json.decode(ledger.read_bytes(), type=dict[str, int])
    found = []
    for path in (cache / UV_CACHE).glob("archive-v*/*"):
        with suppress(FileNotFoundError):
            info = next(path.glob("*.dist-info"), path)
            status = (info / "METADATA" if info != path else path).stat()
            name, _, version = info.name.removesuffix(".dist-info").partition("-")
            size = known[path.name] if path.name in known else size_of(path)
            linked = info != path and status.st_nlink > 1
            package = (lockfile.normalised(name), version)
            found.append(Archive(path, package, status.st_ino, linked, size))
    sizes = {archive.path.name: archive.size for archive in found}
    if sizes != known:
        with suppress(OSError):
            write_json(ledger, sizes)
    return found


def total(footprints: Iterable[Footprint], unpacked: Iterable[Archive]) -> int:
    packages, rest = {}, 0
    for one in footprints:
        packages.update(one.packages)
        rest += one.rest
    packages.update({archive.inode: archive.size for archive in unpacked})
    return rest + sum(packages.values())


def pages(cache: Path) -> int:
    """The bytes that a sweep leaves beside unpacked wheels: index pages, built packages, blobs."""
    others = [p.name for p in children(cache / UV_CACHE) if p.name.startswith(_NOT_PAGES)]
    return size_of(cache / UV_CACHE, leave_out=others) + size_of(cache / "blobs")


def leftovers(cache: Path) -> int:
    return sum(map(size_of, _leftovers(cache)))


def _leftovers(cache: Path) -> list[Path]:
    """pip's downloads, which no environment shares, and what killed installs left."""
    inside = children(cache / UV_CACHE)
    return [cache / PIP_CACHE, *(path for path in inside if path.name.startswith(_LEFT_OVER))]


def wanted(spec: EnvSpec) -> set[Package]:
    return set(lockfile.versions(spec.lock).items())


def is_large(package: Package) -> bool:
    return package[0] == "torch" or lockfile.is_runtime(package[0])


def needed(spec: EnvSpec, unpacked: Iterable[Archive]) -> int:
    """An estimate of what installing adds, from the size of torch's wheel."""
    if spec.interpreter or spec.overlay:
        return 0
    unpacked = list(unpacked)
    lacking = wanted(spec)
    seen = [archive.size // 3 for archive in unpacked if archive.package[0] == "torch"]
    cuda = any(name.startswith("nvidia-") for name, _ in lacking)
    wheel = spec.size or max(seen, default=_USUAL_CUDA_WHEEL if cuda else 0)
    if spec.installer == "uv":
        lacking -= {archive.package for archive in unpacked}
    heavy = sum(1 for name, _ in lacking if lockfile.is_runtime(name))
    size = wheel * (3 * any(name == "torch" for name, _ in lacking) + 0.3 * heavy)
    return int(size if spec.installer == "uv" else 1.5 * size)  # pip keeps the wheels too


def sweep(cache: Path, keep: Collection[Package], *, everything: bool) -> None:
    """Remove downloads that no environment links to. The caller keeps installs out."""
    discard(cache, [one for one in archives(cache) if everything or not one.stays(keep)])
    for path in _leftovers(cache) + (children(cache / UV_CACHE) if everything else []):
        if path != cache / INSTALLING:
            remove(path)
    _sweep_blobs(cache, time.time() - (_GRACE if everything else _BLOB_LIFE))


def discard(cache: Path, unwanted: Collection[Archive]) -> None:
    """Remove unpacked wheels from uv's cache, along with uv's records of them.

    uv trusts its record of a download, and fails if the unpacked wheel is gone.
    """
    names = {archive.path.name for archive in unwanted}
    if names:
        for bucket in (cache / UV_CACHE).glob("wheels-v*"):
            for path, status in list(walk(bucket)):
                if stat.S_ISLNK(status.st_mode) and os.path.basename(os.readlink(path)) in names:
                    for suffix in (".http", ".rev", ""):
                        remove(Path(path + suffix))
    for archive in unwanted:
        # Moved aside first, or uv would install from what a kill left of it.
        remove(archive.path.rename(cache / UV_CACHE / f".tmp-{archive.path.name}"))


def _sweep_blobs(cache: Path, before: float) -> None:
    for named in children(cache / lockfile.NAMED):
        with suppress(FileNotFoundError):
            if named.stat().st_mtime < before:
                remove(named)
    # A wheel that was built from source took hours. Its record under built/ names its blob.
    built = b"".join(path.read_bytes() for path in cache.glob("built/*/*") if path.is_file())
    for blob in children(cache / "blobs"):
        with suppress(FileNotFoundError):
            status = blob.stat()
            unused = max(status.st_mtime, status.st_atime) < before and status.st_nlink == 1
            if unused and blob.name.encode() not in built:
                os.unlink(blob)


# Keeps two installs from downloading the same large wheel.
#
# uv does so when an index sends no caching headers. Each copy is gigabytes, and is never shared.


@contextmanager
def download_turn(cache: Path, spec: EnvSpec) -> Iterator[None]:
    """Wait for the installs that are fetching one of this one's large wheels."""

    def unpacked() -> set[Package]:
        return {archive.package for archive in archives(cache)}

    large = filter(is_large, wanted(spec)) if spec.installer == "uv" else ()
    with ExitStack() as held:
        for package in sorted(set(large) - unpacked()):  # in one order, so no two wait for ever
            with ExitStack() as one:
                one.enter_context(locked(cache / "env-locks" / f"{digest_of(package)[:20]}.fetch"))
                if package not in unpacked():
                    held.enter_context(one.pop_all())
        yield
