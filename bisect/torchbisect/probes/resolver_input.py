"""What to ask a resolver, and of which indexes, so that only torch changes between builds."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote

from torchbisect.model.builds import Build
from torchbisect.model.errors import UsageError
from torchbisect.model.options import Settings
from torchbisect.model.plans import COMPILED_AGAINST_TORCH, Repro, Requirement
from torchbisect.model.protocols import Catalog
from torchbisect_workers.envs import lockfile
from torchbisect_workers.envs.installers import LOGIN_ONLY, USUAL
from torchbisect_workers.redact import without_credentials
from torchbisect_workers.types import Wheel

if TYPE_CHECKING:
    from packaging.requirements import Requirement as Pep508

LOGIN = re.compile(r"(?<=http://)[^/\s]+@|(?<=https://)[^/\s]+@")  # ssh://git@ is no secret


@dataclass(frozen=True)
class ReproNeeds:
    repro: str
    lines: tuple[str, ...]  # PEP 508; neither torch nor its followers
    indexed: tuple[Requirement, ...]  # those of the lines that have their own index
    followers: tuple[Requirement, ...]
    as_of: str | None
    constraints: tuple[str, ...] = ()  # these three are a lock's or a revision's
    preferred: tuple[str, ...] = ()
    indexes: tuple[str, ...] = ()

    @classmethod
    def of(cls, repro: Repro, project: Sequence[str]) -> "ReproNeeds":
        """The repro's own requirements together with its project's dependencies.

        `requires` has the last word on a package that both name.
        """
        own = [one for one in repro.requires if one.name != "torch"]
        inherited = without(project, {"torch", *(one.name for one in own)})
        tied = [name for name in COMPILED_AGAINST_TORCH if name in map(name_of, inherited)]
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
        own = [*map(without_credentials, self.lines)], sorted(special), files, self.as_of
        of_side = self.constraints, self.preferred, self.indexes
        return (*own, *of_side) if any(of_side) else own


def side_needs(repro: Repro, build: Build) -> tuple[ReproNeeds, tuple[str, ...]]:
    """What the build's `packages` leave to the resolver, and their pins.

    Where `requires` or `--with` disagrees, it has the last word.
    """
    packages = build.packages
    assert packages
    own = [one for one in repro.requires if not one.of_script]
    locked = lockfile.versions("\n".join(packages.pins))
    decided = {one.name for one in own if _overrules(one, locked.get(one.name))}
    freed = of_another_torch(packages.pins, build)
    pins = without(packages.pins, {"torch", *decided, *map(name_of, freed)})
    wanted = [name for name in map(name_of, freed) if name in COMPILED_AGAINST_TORCH]
    needs = ReproNeeds.of(replace(repro, requires=tuple(own)), [*packages.requires, *wanted])
    bounds = without(packages.requires, {"torch", *decided, *(one.name for one in needs.followers)})
    pinned = set(map(name_of, pins))
    needs = replace(
        needs,
        lines=tuple(sorted({*needs.lines, *bounds})),
        followers=tuple(one for one in needs.followers if one.name not in pinned),
        as_of=packages.as_of or repro.as_of,
        constraints=without(packages.constraints, {"torch", *decided}),
        preferred=(*packages.preferred, *(pin for pin in freed if name_of(pin) in _SHARED)),
        indexes=packages.indexes,
    )
    return needs, pins


def of_another_torch(pins: Sequence[str], build: Build) -> list[str]:
    """The pins that go with the torch which they name, if the build is not that."""
    pinned = lockfile.versions("\n".join(pins)).get("torch")
    if pinned is None or build.wheel is None or is_torch_of(pinned, build):
        return []
    tied = (*COMPILED_AGAINST_TORCH, *_SHARED)
    named = ((name_of(pin), pin) for pin in pins)
    return [pin for name, pin in named if lockfile.is_runtime(name) or name in tied]


def is_torch_of(version: str, build: Build) -> bool:
    """Whether the version names the build's wheel. PyPI's have a variant that their name lacks."""
    from packaging.version import InvalidVersion, Version

    own = lockfile.wheel_version(build.wheel.filename) if build.wheel else build.version
    spellings = [own, f"{own}+{build.variant}"] if build.variant and "+" not in own else [own]
    try:
        return Version(version) in map(Version, spellings)
    except InvalidVersion:
        return False


def _overrules(requirement: Requirement, locked: str | None) -> bool:
    """Whether it names one version or file, or rules out the one that is locked."""
    parsed = _parsed(requirement.spec)
    if parsed is None or parsed.url or requirement.index or lockfile.pins_in(requirement.spec):
        return True
    return bool(locked and parsed.specifier and not parsed.specifier.contains(locked, True))


def local_wheel(line: str) -> Path | None:
    match = re.search(r"@\s*file://(/\S+\.whl)(?:[#\s]|$)", line)
    return Path(unquote(match[1])) if match else None


def _stamp(path: Path) -> tuple[int, int]:
    try:
        status = path.stat()
    except OSError as error:
        raise UsageError(f"Cannot read the required wheel {path}: {error.strerror}.") from None
    return status.st_size, status.st_mtime_ns


def index_urls(
    settings: Settings, needs: ReproNeeds, build: Build | None, catalog: Catalog
) -> tuple[str, ...]:
    """The index URLs for an installer, with their credentials.

    The user's usual index comes first, marked with `USUAL`.
    """
    given = [(one.index, one.name) for one in (*needs.indexed, *needs.followers)]
    given.insert(0, (settings.index, "torch"))
    if build:
        given = [(build.index, "torch"), *given, (build.pins_index, "torch")]
    given += [(url, "torch") for url in needs.indexes if not url.endswith(LOGIN_ONLY)]
    urls = [catalog.for_installers(url, name) for url, name in given if url and "://" in url]
    found = {without_credentials(url): url for url in urls}
    logins = re.findall(r"https?://[^/\s@]+@[^/\s]+", " ".join(needs.lines))
    sites = (url.removesuffix(f"/{LOGIN_ONLY}") for url in needs.indexes if LOGIN_ONLY in url)
    logins += [catalog.for_installers(site, "torch") for site in sites]
    usual = [f"{url}{USUAL}"] if (url := catalog.usual_for_installers()) else []
    return (*usual, *found.values(), *(f"{login}/{LOGIN_ONLY}" for login in logins))


# One resolution's input

# Held at one version for every build that allows it. Some releases need setuptools<82.
_ADDED = ("numpy", "setuptools<82")
_SHARED = ("filelock", "fsspec", "jinja2", "networkx", "sympy", "typing-extensions")
# Before 2.3, torch is compiled against numpy 1, and cpp_extension may need pkg_resources.packaging.
_OLD_TORCH, _OLD_NUMPY, _OLD_SETUPTOOLS = (2, 3), "numpy<2", "setuptools<70"
_TRITON = re.compile(r"(pytorch-)?triton(-rocm|-xpu)?")
_TRITONS = [f"{a}triton{b}" for a in ("", "pytorch-") for b in ("", "-rocm", "-xpu")]


@dataclass(frozen=True)
class ResolverRequest:
    requirements: tuple[str, ...]
    # Whatever a package asks of these names, they get this line, or are left out for None.
    overrides: Mapping[str, str | None] = field(default_factory=dict)
    preferred: str = ""  # a lock whose versions are kept where they fit
    as_of: str | None = None
    constraints: tuple[str, ...] = ()

    def forced(self) -> list[str]:
        """The overrides' lines, with the extras that the requirements ask of them."""
        extras = _extras(self.requirements)
        return [
            _with_extras(line, extras[name]) if name in extras else line
            for name, line in self.overrides.items()
            if line
        ]


def _parsed(line: str) -> "Pep508 | None":
    """The parsed requirement. None if the line is not one, which the resolver then reports."""
    from packaging.requirements import InvalidRequirement, Requirement  # slow to import

    try:
        return Requirement(line)
    except InvalidRequirement:
        return None


def _extras(requirements: Iterable[str]) -> dict[str, set[str]]:
    """The extras that these ask of each package, unless only an extra of their own does."""
    found: dict[str, set[str]] = {}
    for one in filter(None, map(_parsed, requirements)):
        if one.extras and not re.search(r"\bextra ==", str(one.marker)):
            found.setdefault(lockfile.normalised(one.name), set()).update(one.extras)
    return found


def _with_extras(line: str, extras: Collection[str]) -> str:
    parsed = _parsed(line)
    if parsed is None or not extras:
        return line
    parsed.extras = {*parsed.extras, *extras}
    return str(parsed)


@lru_cache(maxsize=4096)  # a stored run asks for a project's names again for each build
def name_of(requirement: str) -> str:
    parsed = _parsed(requirement)
    return lockfile.normalised(parsed.name) if parsed else requirement


def without(requirements: Iterable[str], names: Collection[str]) -> tuple[str, ...]:
    return tuple(line for line in requirements if name_of(line) not in names)


def companions(own: Sequence[str], followers: Sequence[str]) -> list[tuple[str, ...]]:
    """What is resolved along with a repro's requirements: all of it, else less, else nothing.

    A private index may lack some. Followers are there to fix the versions of what they need.
    """
    named = {name_of(line) for line in own}
    choices = [(*_ADDED, *_SHARED, *followers), (*_ADDED, *_SHARED), _ADDED, ()]
    return list(dict.fromkeys(without(choice, named) for choice in choices))


def additions(version: str, own: Sequence[str]) -> list[tuple[str, ...]]:
    """The numpy and setuptools that suit this torch, then what may do in their place."""
    if tuple(map(int, re.findall(r"\d+", version)[:2])) >= _OLD_TORCH:
        return [("numpy", "setuptools")]
    choices: list[tuple[str, ...]] = [(_OLD_NUMPY, _OLD_SETUPTOOLS), (_OLD_NUMPY, "setuptools")]
    if "numpy" in map(name_of, own):  # a repro that itself asks for numpy 2 gets it
        return [*choices, ("numpy", "setuptools")]
    return choices


def overrides_for(
    build: Build, followers: Iterable[Wheel], torch_needs: Iterable[str] = ()
) -> dict[str, str | None]:
    """The lines that take the place of what any package asks for.

    A pin keeps the extras that `torch_needs` of it: cuda-toolkit's bring the CUDA libraries.
    """
    assert build.wheel is not None
    extras = _extras(torch_needs)
    pinned = {name_of(pin): _with_extras(pin, extras.get(name_of(pin), ())) for pin in build.pins}
    forced = pinned | _lines(build.extra_wheels)
    # Each of triton's names installs the same module.
    rivals = dict.fromkeys(_TRITONS) if any(map(_TRITON.fullmatch, forced)) else {}
    return {**rivals, **_lines(followers), **forced, **_lines([build.wheel])}


def _lines(wheels: Iterable[Wheel]) -> dict[str, str]:
    return {lockfile.wheel_name(wheel.filename): lockfile.wheel_line(wheel) for wheel in wheels}


def held_fixed(own: Sequence[str], held: str, loose: Collection[str]) -> tuple[str, ...]:
    """The repro's requirements, each pinned as in `held` unless it is among the `loose`."""
    pins, lines = lockfile.pins(held), []
    for line in own:
        name, parsed = name_of(line), _parsed(line)
        if parsed and name in pins and (name not in loose or " @ " in pins[name]):
            line = _with_extras(pins[name], parsed.extras)
            line += f" ; {parsed.marker}" if parsed.marker else ""
        lines.append(line)
    return tuple(lines)
