"""What the controller and the nodes exchange."""

import hashlib
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import msgspec

Installer = Literal["uv", "pip-tools"]
Words = tuple[str, ...]
Recorded = Literal["lines", "operators", "time", "tensors", "values"]

RECORDING = "recording*.gz"  # in the folder of a probe that recorded; one for each node
TENSOR_RECORDING = "tensors*.gz"  # the same for tensors; one for each process

# Stands for the probe's output folder, which only the node knows. No user's text holds a NUL.
OUT_MARK = "\0out\0"
UNSEEN_TESTS = "*"  # the ID of all those that a run did not get far enough to name


def digest_of(*parts: object) -> str:
    return hashlib.sha256(msgspec.json.encode(parts, order="sorted")).hexdigest()


def public_version(version: str) -> str:
    """The version without its local part, such as `+cu128`. It need not be a valid one."""
    return version.partition("+")[0]


@dataclass(frozen=True)
class Wheel:
    filename: str
    url: str | None = None  # without credentials; None means that it is the blob `sha256`
    sha256: str | None = None
    size: int | None = None


@dataclass(frozen=True)
class Overlay:
    """Files laid over an environment: a path in site-packages, and its blob or None to delete."""

    files: tuple[tuple[str, str | None], ...]
    swap: "Swap | None" = None  # how a warm rank can make the same changes in its memory


@dataclass(frozen=True)
class Swap:
    under: Overlay | None  # what the warm process has imported
    plan: str  # JSON, as inside/swapping.py reads it


@dataclass(frozen=True)
class ProjectSpec:
    digest: str  # of the checkout's content, or of as much as its install depends on
    install: Literal["editable", "wheel", "none"]
    folders: tuple[str, ...] = (".",)  # what is installed, from the working folder
    is_optional: bool = False  # it runs without, so a build that fails is only logged
    needs_torch: bool | None = None  # to be built. None: the working folder's files tell


@dataclass(frozen=True)
class RevisionFiles:
    """What turns the files of the user's checkout into those of one revision."""

    tree: str  # git's name for the result
    top: str  # of the checkout, from the working folder
    laid: tuple[tuple[str, str, str], ...]  # a path in it, git's mode, and the blob
    hidden: tuple[str, ...]  # files and folders that the revision lacks


@dataclass(frozen=True)
class EnvSpec:
    """All that a node needs to make an environment."""

    label: str
    python: str  # X.Y
    torch_version: str  # what must be present afterwards
    lock: str = ""  # requirements.txt format, every package pinned, no credentials
    installer: Installer = "uv"
    interpreter: str | None = None  # used as it is, in place of a venv
    overlay: Overlay | None = None
    project: ProjectSpec | None = None
    setup: tuple[Words, ...] = ()  # run in the working folder...
    setup_for: str = field(default="", compare=False)  # ...once for each command, which this names
    blobs: tuple[str, ...] = ()  # wheels and overlay files that must be on the node first
    size: int | None = None  # of torch's wheel, to judge the room that is needed
    indexes: tuple[str, ...] = field(default=(), repr=False)  # may hold credentials: never stored
    revision: RevisionFiles | None = None  # in which the project is installed, set up and run

    @property
    def all_blobs(self) -> tuple[str, ...]:
        laid = self.revision.laid if self.revision else ()
        return (*self.blobs, *(blob for _, _, blob in laid))

    @cached_property
    def key(self) -> str:
        """The environment's name in the cache and in outcomes' keys.

        Stored data depends on it, so what is hashed here must never change.
        """
        overlay = self.overlay and {"files": self.overlay.files}
        project = self.project and {"digest": self.project.digest, "install": self.project.install}
        parts = (self.python, self.lock, self.installer, self.interpreter)
        return digest_of(*parts, overlay, project, self.setup)[:20]


@dataclass(frozen=True)
class RankEnd:
    """How one process of a probe ended."""

    rank: int | None  # None is a command as a whole, whose log may hold many ranks
    code: int | None  # negative for a signal; None when it was still running and was stopped
    log: str  # its stdout and stderr, as a file name in the probe's folder
    exception: str = ""  # the traceback of its uncaught exception
    stack: str = ""  # faulthandler's dump, taken when it was stopped


@dataclass(frozen=True)
class RanTest:
    """What one process did with one test, or with a file that it could not collect."""

    id: str
    # cut: it began, and its process ended or was stopped before it did.
    state: Literal["pass", "fail", "skip", "cut", "unrun"]
    seconds: float = 0.0
    rank: int | None = None
    tracebacks: tuple[str, ...] = ()  # as Python prints them
    said: str = ""  # why it was skipped, or a failure in the runner's own words
    is_retry: bool = False  # the same pytest ran again, or was told to repeat what had failed
    lost_worker: bool = False  # it was cut because its xdist worker died


@dataclass(frozen=True)
class ProbeEnd:
    """How a probe's processes ended, before that is judged a pass, a fail or a skip."""

    # exited: ranks with no code were stopped because another had failed or skipped.
    ending: Literal["exited", "timeout", "memory"]
    ranks: tuple[RankEnd, ...]
    seconds: float
    peak_rss_mib: float
    launcher: Literal["warm", "cold"] = "cold"
    # Outside its own folder: a file of an earlier probe that it read, and one that it left
    read_outside: str = ""
    left_outside: str = ""
    tests: tuple[RanTest, ...] | None = None  # None: it is no suite
    beside_tests: str = ""  # what was printed while no pytest ran
    test_statuses: tuple[int, ...] = ()  # each pytest's exit status
    no_tests: str = ""  # why the JUnit file that it names gave none
    cpu_seconds: float = 0.0  # of the ranks, or of a command as a whole
