"""One torch with what runs beside it, and the run of them that a search starts with."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Literal

from torchbisect.model.options import Level
from torchbisect.model.words import short
from torchbisect_workers.types import Overlay, ProjectSpec, Wheel, public_version

Entry = tuple[str, str]  # of a git tree: a file's mode, and its object's ID


@dataclass(frozen=True)
class Revision:
    """The project's tracked files at one commit, perhaps with some of them changed."""

    commit: str
    tree: str = ""  # git's name for all those files, submodules included, once it is known
    laid: tuple[tuple[str, Entry], ...] = ()  # the repro's own, which lie over every revision
    # How much comes from the revision: only its files; also its packaging's dependencies; also
    # its lock; also the torch that those ask for.
    brings: Literal["files", "dependencies", "packages", "torch"] = "files"
    install: ProjectSpec | None = None
    # Lines of requirements that cannot be had, each with what takes its place, or with ""
    instead: tuple[tuple[str, str], ...] = ()


@dataclass(frozen=True)
class Packages:
    """What a lock or a revision asks for. No line has a marker or a password."""

    pins: tuple[str, ...] = ()  # by version or URL
    requires: tuple[str, ...] = ()  # left to the resolver, within...
    constraints: tuple[str, ...] = ()
    preferred: tuple[str, ...] = ()  # ...and at these versions where it can
    folders: tuple[str, ...] = ()  # local projects, from the working folder
    indexes: tuple[str, ...] = ()
    as_of: str | None = None
    is_forced: bool = False  # the pins hold though some object to others, as on a side that ran so
    is_whole: bool = False  # the pins are all there is, so nothing is resolved
    lock: str = field(default="", compare=False)  # the digest of what they came to, once it ran

    @property
    def import_folders(self) -> tuple[str, ...]:
        return tuple(root for folder in self.folders for root in (f"{folder}/src", folder))


@dataclass(frozen=True)
class Build:
    kind: Literal["release", "nightly", "commit", "wheel", "interpreter"]
    label: str  # the version without its local part, or a commit's SHA
    version: str
    python: str
    device: str = "cpu"
    variant: str | None = None
    commit: str | None = None  # `git_version`, once it is known
    wheel: Wheel | None = None
    index: str | None = None  # where the wheel is listed, and its own triton; no credentials
    interpreter: str | None = None
    overlay: Overlay | None = None
    pins: tuple[str, ...] = ()  # requirements that override all others, such as `triton==3.4.0`
    extra_wheels: tuple[Wheel, ...] = ()  # the same, as wheels
    unavailable: str | None = None  # why it cannot be tested
    pins_index: str | None = None  # the `index` of the build that the pins were taken from
    unreachable: bool = False  # it is unavailable because an index or repository did not answer
    patch: str | None = None  # what ends its label, if the user's own edits are in it
    is_patched: bool = False  # by `--patch`; edits by hand are an interpreter's own
    package_commit: str | None = None  # of the package that `--package` searches
    revision: Revision | None = None  # in place of the checkout's files
    packages: Packages | None = None  # in place of the project's dependencies

    def __hash__(self) -> int:
        return hash(self.label)  # a search looks builds up all the time, and overlays are large

    @property
    def name(self) -> str:
        """The label, as people quote it."""
        return short(self.label)

    @property
    def is_of_project(self) -> bool:
        """Whether it stands for a revision or a lock, and not for its torch."""
        return self.packages is not None

    @property
    def torch(self) -> "Build":
        """Its torch by itself, under that one's own label."""
        if not self.is_of_project:
            return self
        label = self.commit if self.kind == "commit" and self.commit else self.version
        label = public_version(label) if self.kind in ("release", "nightly") else label
        return replace(self, label=label, revision=None, packages=None)

    @property
    def plain_label(self) -> str:
        return self.label.removesuffix(f"+{self.patch}") if self.patch else self.label

    def with_lock(self, digest: str) -> "Build":
        return (
            replace(self, packages=replace(self.packages, lock=digest)) if self.packages else self
        )

    def with_patch(self, patch: str) -> "Build":
        return replace(self, label=f"{self.label}+{patch}", patch=patch)

    @property
    def spec(self) -> str:
        """The BUILD that names it again, with the variant if the index offered a choice of them."""
        is_chosen = self.names_variant and self.variant != "cpu"
        return f"{self.label}+{self.variant}" if is_chosen else self.label

    @property
    def names_variant(self) -> bool:
        """Whether it is its wheel, whose name has the variant. PyPI's have none."""
        return self.wheel is not None and f"-{self.label}+{self.variant}-" in self.wheel.filename


# Turns a listed build into one that can be installed, or marks it unavailable. It may be slow.
Prepare = Callable[[Build], Build]


@dataclass(frozen=True)
class Window:
    """The builds of one search, oldest first."""

    builds: tuple[Build, ...]
    level: Level = "release"
    old_end_given: bool = True  # if not, step back from the newest in growing strides
    new_end_given: bool = True  # if not, the newest is only the latest that exists
    reversed: bool = False  # `--good` is newer than `--bad`, so a fix is wanted
    prepare: Prepare | None = None
    is_ready: Callable[[Build], bool] = lambda build: False  # whether `prepare` has nothing to do
    beyond: tuple[Build, ...] = ()  # later releases, which cannot be tested here
    notes: tuple[str, ...] = ()  # on how its sides were made, for every finding
