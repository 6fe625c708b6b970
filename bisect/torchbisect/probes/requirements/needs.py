"""What a repro needs beside torch, and the indexes that may serve it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from torchbisect.model.builds import Build
from torchbisect.model.errors import UsageError
from torchbisect.model.options import Settings
from torchbisect.model.plans import Repro, Requirement
from torchbisect.model.protocols import Catalog
from torchbisect.probes.requirements.wanted import name_of, without
from torchbisect_workers.envs.installers import LOGIN_ONLY, USUAL
from torchbisect_workers.redact import without_credentials

# A project's pin on one of these is a pin on torch by another name.
_COMPILED_AGAINST_TORCH = ("torchvision", "torchaudio")
LOGIN = re.compile(r"(?<=http://)[^/\s@]+@|(?<=https://)[^/\s@]+@")  # ssh://git@ is no secret


@dataclass(frozen=True)
class ReproNeeds:
    repro: str
    lines: tuple[str, ...]  # PEP 508; neither torch nor its followers
    indexed: tuple[Requirement, ...]  # those of the lines that have their own index
    followers: tuple[Requirement, ...]
    as_of: str | None

    @classmethod
    def of(cls, repro: Repro, project: Sequence[str]) -> "ReproNeeds":
        """The repro's own requirements together with its project's dependencies.

        `requires` has the last word on a package that both name.
        """
        own = [one for one in repro.requires if one.name != "torch"]
        inherited = without(project, {"torch", *(one.name for one in own)})
        tied = [name for name in _COMPILED_AGAINST_TORCH if name in map(name_of, inherited)]
        own += [Requirement(name, name, follows_torch=True) for name in tied]
        inherited = without(inherited, tied)
        return cls(
            repro.name,
            lines=tuple(sorted({*inherited, *(one.spec for one in own if not one.follows_torch)})),
            indexed=tuple(one for one in own if one.index and not one.follows_torch),
            followers=tuple(one for one in own if one.follows_torch),
            as_of=repro.as_of,
        )

    def identity(self) -> object:
        """What locks are keyed by, so that repros with the same needs share environments."""
        special = [
            (one.spec, without_credentials(one.index or ""), one.follows_torch)
            for one in (*self.indexed, *self.followers)
        ]
        files = [_stamp(path) for path in filter(None, map(local_wheel, self.lines))]
        return [*map(without_credentials, self.lines)], sorted(special), files, self.as_of


def local_wheel(line: str) -> Path | None:
    match = re.search(r"@\s*file://(/\S+\.whl)(?:[#\s]|$)", line)
    return Path(unquote(match[1])) if match else None


def _stamp(path: Path) -> tuple[int, int]:
    try:
        status = path.stat()
    except OSError as error:
        raise UsageError(f"Cannot read the required wheel {path}: {error.strerror}.") from None
    return status.st_size, status.st_mtime_ns


def indexes(
    settings: Settings, needs: ReproNeeds, build: Build | None, catalog: Catalog
) -> tuple[str, ...]:
    """The index URLs for an installer, with their credentials.

    The user's usual index comes first, marked with `USUAL`.
    """
    given = [(one.index, one.name) for one in (*needs.indexed, *needs.followers)]
    given.insert(0, (settings.index, "torch"))
    if build:
        given = [(build.index, "torch"), *given, (build.pins_index, "torch")]
    urls = [catalog.for_installers(url, name) for url, name in given if url and "://" in url]
    found = {without_credentials(url): url for url in urls}
    logins = re.findall(r"https?://[^/\s@]+@[^/\s]+", " ".join(needs.lines))
    usual = [f"{url}{USUAL}"] if (url := catalog.usual_for_installers()) else []
    return (*usual, *found.values(), *(f"{login}/{LOGIN_ONLY}" for login in logins))
