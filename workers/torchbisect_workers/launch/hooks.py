"""The hooks that each Python of an environment runs as it starts, and what they noted."""

import gzip
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from torchbisect_workers.envs import Environment, lockfile
from torchbisect_workers.envs.environment import recorded_files
from torchbisect_workers.envs.pythons import site_packages
from torchbisect_workers.errors import UntestableError
from torchbisect_workers.inside import compiler_hook, pytest_hook, recorders, watching
from torchbisect_workers.inside.tensors import protocol
from torchbisect_workers.orders import Reuse
from torchbisect_workers.temporary import write_whole
from torchbisect_workers.types import RECORDING, TENSOR_RECORDING, Recorded

_HOOK = "".join(
    f"import os, sys; file = os.environ.get({module.VARIABLE!r}, '').partition('\\n')[0];"
    " file and exec(sys.modules['_frozen_importlib_external'].SourceFileLoader('hook', file)"
    f".get_code('hook'), {{'__name__': {module.STARTED_BY_SITE!r}}})\n"
    for module in (pytest_hook, watching, compiler_hook, recorders)
)


class Event(NamedTuple):
    kind: str  # import, read, write, change (of a folder's entries) or refused
    changed: int  # a file's time when it was read, in nanoseconds
    name: str


def install(env: Environment) -> bool:
    """Whether the environment has the hook now. A user's own interpreter is left as it is."""
    if env.path != env.ready.parent:
        return False
    hook = site_packages(env.path) / "torchbisect-watch.pth"
    with suppress(FileNotFoundError):
        if hook.read_text() == _HOOK:
            return True
    write_whole(hook, _HOOK.encode())
    return True


def watcher_settings(log: Path, env: Environment, package: str | None, rules: list[str]) -> str:
    names = {path.partition("/")[0].removesuffix(".py") for path in _files_of(package, env)}
    lines = (watching.__file__, log, env.site_packages)
    return "\n".join([*map(str, lines), " ".join(sorted(names)), *rules])


def compiler_settings(env: Environment, scratch: Path, reuse: Reuse) -> str:
    kept = env.base_scratch / "compiled", env.scratch / "headers"
    lines = (compiler_hook.__file__, scratch, *kept, reuse)
    return "\n".join(map(str, lines))


def read_events(log: Path) -> list[Event]:
    records = os.fsdecode(log.read_bytes()).split("\0")[:-1] if log.exists() else []
    fields = (record.split(" ", 2) for record in records)
    return [Event(kind, int(changed), name) for kind, changed, name in fields]


def check_package(package: str, env: Environment, events: list[Event], workdir: Path) -> None:
    """Raise UntestableError unless it came from its install, or no other copy was in reach."""
    if any(event.kind == "import" for event in events):
        return
    for path in sorted(_files_of(package, env)):
        if path.partition("/")[2] == "__init__.py":
            for copy in (*workdir.glob(path), *workdir.glob(f"*/{path}")):
                raise UntestableError(
                    f"the repro may have imported {copy}, and not the {package} under test."
                    " Import it by its installed name, or run from another folder"
                )


def outside_files(
    events: list[Event], is_outside: Callable[[Path], bool], command_began: int, began: int
) -> tuple[str, str]:
    """A file outside its folder that an earlier probe changed and it read, and one that it left."""

    def outside(kind: str) -> Iterator[tuple[Path, int]]:
        for event in events:
            if event.kind == kind and is_outside(path := Path(os.path.realpath(event.name))):
                yield path, event.changed

    def is_left(path: Path) -> bool:
        return path.exists() and path.stat().st_mtime_ns >= began

    read = (path for path, time in outside("read") if command_began < time < began)
    # A folder is opened for writing only to make a temporary file that has no name.
    written = (path for path, _ in outside("write") if not path.is_dir())
    changed = (path for path, _ in outside("change"))
    left = sorted(filter(is_left, [*written, *changed]), key=Path.is_dir)
    return _shown(next(read, "")), _shown(next(iter(left), ""))


def _shown(path: Path | str) -> str:
    return str(path).encode(errors="replace").decode()


def _files_of(package: str | None, env: Environment) -> set[str]:
    """The Python files that the package under test installed."""
    if not package:
        return set()
    for info in env.site_packages.glob("*.dist-info"):
        if lockfile.normalised(info.name.partition("-")[0]) == package:
            paths = recorded_files(info)
            if not any(path.startswith("__editable__") for path in paths):
                return {p for p in paths if p.endswith(".py") and not p.startswith("..")}
    raise UntestableError(
        f"the environment does not have the {package} under test: the repro's project or `setup`"
        " replaced it"
    )


# Asks a probe's Pythons to record, and keeps what they wrote as one file of its folder.

_RECORDERS: dict[Recorded, str] = {
    "lines": "recording.py",
    "operators": "operators.py",
    "time": "sampling.py",
    "tensors": "tensor_hook.py",
    "values": "values.py",
}


def recorder_settings(what: Recorded, scratch: Path, site_packages: Path) -> str:
    """The value of the variable that starts the recorder."""
    starter = Path(recorders.__file__)
    return "\n".join(
        map(str, (starter, starter.with_name(_RECORDERS[what]), scratch, site_packages))
    )


def keep_recordings(scratch: Path, folder: Path, node: int) -> None:
    """Each process's events follow a line `process RANK KIND`."""

    def in_order(path: Path) -> list[int]:
        return [int(word) if word.isdecimal() else 0 for word in path.name.split(".")]

    with gzip.open(folder / RECORDING.replace("*", str(node)), "wb", compresslevel=1) as file:
        for path in sorted(scratch.glob("*.ran"), key=in_order):
            rank, *_, kind, _ = path.name.split(".")
            events = path.read_bytes()
            whole = events[: events.rfind(b"\n") + 1]  # a kill may have cut the last one
            file.write(f"process\t{rank}\t{kind}\n".encode(errors="replace") + whole)
    for path in scratch.glob(f"*{protocol.SUFFIX}"):  # these can be long, so they stay apart
        kept = folder / TENSOR_RECORDING.replace("*", f"-{node}-{path.stem}")
        with path.open("rb") as records, gzip.open(kept, "wb", compresslevel=1) as file:
            shutil.copyfileobj(records, file)
