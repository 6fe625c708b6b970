"""What a search asks of the machinery around it, so that tests can stand in for that."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from datetime import date
from pathlib import Path
from typing import NamedTuple, Protocol, TypeVar

from torchbisect.model.builds import Build, Window
from torchbisect.model.options import Target
from torchbisect.model.plans import Job, Probe, Repro, Requirement
from torchbisect.model.records import Outcome
from torchbisect_workers.cuda import Gpu
from torchbisect_workers.types import Wheel

T = TypeVar("T")


class Unmet(NamedTuple):
    """A line of requirements that cannot be honoured."""

    line: str  # empty if each can be had, and they only object to each other
    why: str
    instead: str = ""
    is_unreachable: bool = False  # so it may only be an outage


class LocalProject(NamedTuple):
    """A folder with packaging, which may exist only in a revision."""

    digest: str  # of what its dependencies may be read from
    opened: Callable[[], AbstractContextManager[Path]]
    extras: tuple[str, ...] = ()


class Progress(Protocol):
    def say(self, text: str) -> None: ...

    def narrowed(self, job: Job, before: str, after: str, between: int) -> None:
        """The range of a search shrank."""

    def confirm(self, question: str) -> bool:
        """Whether the user says yes on the terminal. False when there is none."""


class Watcher(Protocol):
    """What the prober tells whoever shows progress. Calls may come from any thread."""

    def installing(self, build: Build) -> None: ...

    def installed(self, build: Build, seconds: float | None) -> None:
        """An install ended. `seconds` is None if it failed."""

    def waiting(self, probes: int) -> None: ...

    def ran(self, probe: Probe, outcome: Outcome) -> None: ...

    def say(self, text: str) -> None: ...


class Prober(Protocol):
    """Answers probes, from the store when it can. Trouble with one build is an `error` outcome."""

    def submit(self, probe: Probe) -> None:
        """Start the probe. Raises OutOfBudgetError if it would have to run and time is spent."""

    def wait(self) -> list[tuple[Probe, Outcome]]:
        """At least one submitted probe's outcome, stored ones first. Empty when none is left.

        Raises OutOfBudgetError, and drops what still runs, once the time is spent.
        """

    def pending(self) -> list[Probe]:
        """The submitted probes that have neither come out of `wait` nor been cancelled."""

    def cancel(self, probe: Probe) -> None:
        """Withdraw the probe, so that it never comes out of `wait`."""

    def run(self, probes: Sequence[Probe]) -> list[Outcome]:
        """Their outcomes, in order. Other probes stay pending."""

    def within(self, seconds: float) -> AbstractContextManager[None]:
        """Inside the block, the time is spent after so long at the latest."""

    def is_late(self) -> bool:
        """Whether the time is spent."""

    def stored(self, probe: Probe) -> Outcome | None:
        """What `submit` would answer without running anything."""

    def searching(self, *, steered: bool) -> AbstractContextManager[None]:
        """The time of one search. If it is `steered`, earlier commands' outcomes answer probes.

        Those outcomes are marked, and are forgotten after the block, as is all that is pending.
        """

    def steering(self) -> dict[Probe, Outcome]:
        """The outcomes that have steered this search."""

    def width(self, job: Job) -> int:
        """How many probes of this job can run at once."""

    def is_installed(self, repro: Repro, build: Build) -> bool: ...

    def prefetch(self, repro: Repro, builds: Iterable[Build]) -> None:
        """A hint: these may be probed next, the likeliest first."""

    def packages(self, outcome: Outcome) -> dict[str, str]:
        """The version of each package in the environment that it ran in."""

    def lock(self, outcome: Outcome) -> str:
        """The pinned requirements of that environment. Empty if they are not known."""

    def unmet(self, repro: Repro, build: Build) -> list[Unmet]:
        """The lines and indexes of the build's `packages` that cannot be had here, even alone."""

    def dependencies(self, repro: Repro, project: LocalProject) -> list[str]:
        """What its packaging asks for. Raises UsageError if that cannot be read."""

    def requirements(self, repro: Repro) -> list[str]:
        """What the repro and its project ask for, as they wrote it."""

    def site_packages(self, repro: Repro, build: Build) -> AbstractContextManager[Path]:
        """The build's files on this machine, to read only. Raises UntestableError."""

    def gpu(self, device: str) -> Gpu | None:
        """The NVIDIA GPUs on which this device's probes run, if they do."""

    def on_worker(
        self,
        device: str,
        function: Callable[..., T],
        *args: object,
        beside: tuple[Repro, Build] | None = None,
    ) -> T:
        """What `function(cache_folder, *args)`, of the workers' package, returns on a whole node.

        The node is of the kind that runs this device's probes.
        With `beside`, the node's environment of that repro and build is a last argument.
        A returned Wheel's blob is copied to this machine's cache.
        """


class Catalog(Protocol):
    """The published builds for one Python, device and variant."""

    target: Target  # its device is never `auto`

    def releases(self) -> list[Build]:
        """The releases, oldest first, unavailable ones included."""

    def nightlies(self) -> list[Build]:
        """The listed nightlies, oldest first. Raises InfraError if there is no nightly index."""

    def releases_of(
        self, package: str, as_of: date | None = None, indexes: Iterable[str] = ()
    ) -> list[str]:
        """Its versions with a wheel to run here, oldest first. The usual index is asked last."""

    def resolve(self, spec: str) -> Build:
        """The build that one BUILD names. A SHA or ref gives a `commit` build with no wheel yet."""

    def expand(self, specs: Iterable[str]) -> list[Build]:
        """The builds that lists and ranges of BUILD name."""

    def is_picked(self, build: Build) -> bool:
        """Whether an expanded build's variant was chosen for the user, and so may change."""

    def covers(self, specs: str, build: Build) -> bool:
        """Whether a list of ranges holds the build. Needs no network unless it says `latest`."""

    def window(self, good: str | None, bad: str | None, floor: str | None) -> Window:
        """The published builds from one end to the other. `floor` is the repro's `good`."""

    def nightlies_between(self, before: Build, after: Build) -> list[Build]:
        """The nightlies that span a release boundary, unlisted dates included: `prepare` them."""

    def prepare(self, build: Build) -> Build:
        """An unlisted nightly with its wheel, or marked unavailable. Other builds pass through."""

    def commit_of(self, build: Build) -> str | None:
        """The wheel's `git_version`, read without downloading it all."""

    def wheel_for(self, requirement: Requirement, build: Build, as_of: str | None = None) -> Wheel:
        """The wheel of a requirement that follows torch or has its own index."""

    def requirements_of(self, wheel: Wheel) -> list[str]:
        """The wheel's `Requires-Dist` lines, read without downloading it all."""

    def for_installers(self, index: str, project: str) -> str:
        """An index as typed or stored, without that project's page and with its credentials."""

    def is_another_index(self, url: str) -> bool:
        """Whether it is neither the usual index nor PyTorch's, for which the settings speak."""

    def usual_for_installers(self) -> str | None:
        """The user's usual index, with its credentials, if their settings name a server."""
