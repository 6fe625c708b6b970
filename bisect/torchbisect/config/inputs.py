"""Lists and hashes the local files that a repro depends on."""

import contextlib
import json
import os
import re
import stat
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from torchbisect.config import limits
from torchbisect.config.document import Place
from torchbisect.git import checkout
from torchbisect.model.plans import Inputs, Plan
from torchbisect.plumbing.hashes import file_hash
from torchbisect_workers.files import stamp
from torchbisect_workers.temporary import write_whole
from torchbisect_workers.types import digest_of

# What interpreters, installers, editors and test runners leave behind. Tracked files still count.
_LITTER = re.compile(
    r"(^|/)(\.git|\.hg|\.svn|__pycache__|[^/]*\.egg-info|\.eggs|\.(mypy|ruff|pytest)_cache"
    r"|\.hypothesis|\.tox|\.nox|\.ipynb_checkpoints|\.idea|\.DS_Store|\.coverage|nohup\.out"
    r"|torch_compile_debug|[^/]*\.(py[co]|sw[op])|[^/]*~)(/|$)"
)
_OUTPUT = re.compile(r"^(build|dist|wandb)/|\.log$|(^|/)events\.out\.tfevents\.[^/]*$")


def project_files(folder: Path, leftovers: Collection[str] = ()) -> Iterator[str]:
    """Tracked files and untracked ones that git does not ignore; outside git, all files."""
    tracked, others = checkout.listed(folder)
    if not tracked and not others:
        others = [os.path.relpath(file, folder) for file in walk(folder)]
    foreign: dict[str, bool] = {}
    kept = (
        name
        for name in others
        if not _LITTER.search(name)
        and not _OUTPUT.search(name)
        and os.path.join(folder, name) not in leftovers
        and not _in_foreign_folder(str(folder), os.path.dirname(name), foreign)
    )
    streams = _own_streams()
    for name in (*tracked, *kept):
        path = os.path.join(folder, name)
        try:
            status = os.stat(path)
        except OSError:
            continue  # deleted, or a broken link
        if stat.S_ISREG(status.st_mode) and (status.st_dev, status.st_ino) not in streams:
            yield path
        elif os.path.exists(os.path.join(path, ".git")) and not os.path.islink(path):
            yield from project_files(Path(path), leftovers)


def _own_streams() -> set[tuple[int, int]]:
    """The device and inode of this process's stdout and stderr.

    They are left out of a project, so that `bisect run > report.txt` does not count as an edit.
    """
    streams = set()
    for descriptor in (1, 2):
        with contextlib.suppress(OSError):
            status = os.fstat(descriptor)
            streams.add((status.st_dev, status.st_ino))
    return streams


def _in_foreign_folder(root: str, name: str, known: dict[str, bool]) -> bool:
    if name and name not in known:
        above = _in_foreign_folder(root, os.path.dirname(name), known)
        known[name] = above or _is_foreign(os.path.join(root, name))
    return known.get(name, False)


def _is_foreign(folder: str) -> bool:
    """Whether the folder is a virtual environment, a cache, or this tool's own data."""
    marks = ("pyvenv.cfg", "conda-meta", "CACHEDIR.TAG")
    own = filter(None, map(os.environ.get, ("TORCHBISECT_HOME", "TORCHBISECT_CACHE")))
    return any(os.path.exists(os.path.join(folder, mark)) for mark in marks) or any(
        os.path.realpath(os.path.expanduser(path)) == os.path.realpath(folder) for path in own
    )


def walk(folder: Path) -> Iterator[str]:
    for parent, folders, files in os.walk(folder):
        folders[:] = [
            name
            for name in folders
            if not _LITTER.search(name) and not _is_foreign(os.path.join(parent, name))
        ]
        paths = (os.path.join(parent, name) for name in files if not _LITTER.search(name))
        yield from filter(os.path.isfile, paths)


def within_limits(files: Iterable[str], place: Place) -> set[str]:
    found: set[str] = set()
    size = 0
    for file in files:
        found.add(file)
        size += os.path.getsize(file)
        if len(found) > limits.INPUT_FILES or size > limits.INPUT_BYTES:
            raise place.error(
                f"the inputs pass the limit of {limits.INPUT_FILES:,} files or "
                f"{limits.INPUT_BYTES // 10**9} GB at {file}. Keep data and checkpoints out: "
                "list them in .gitignore, or name less."
            )
    return found


def digest(files: Iterable[str], anchor: Path) -> str:
    """A digest of the files' names and contents. Raises OSError.

    Names are relative to `anchor`, so a copy elsewhere has the same digest.
    """
    return digest_of(sorted((ascii(_relative(file, anchor)), file_hash(file)) for file in files))


def collected(
    files: Collection[str], workdir: Path, anchor: Path, of_revisions: Collection[str] = ()
) -> Inputs:
    root = Path(os.path.commonpath({str(workdir), *map(os.path.dirname, files)}))
    names = tuple(sorted(_relative(file, root) for file in files))
    theirs = frozenset(_relative(file, root) for file in files if file in of_revisions)
    own = (file for file in files if file not in of_revisions)
    return Inputs(root, names, digest(own, anchor), theirs)


def _relative(file: str, folder: Path) -> str:
    inside = file.removeprefix(f"{folder}/")
    return inside if inside != file else os.path.relpath(file, folder)


# Files that `setup` or an install wrote into a project. They are output, until edited.

# The user may add one of these while a long run goes on, and it must not be overlooked.
_CODE = (".py", ".sh", ".c", ".cc", ".cpp", ".cu", ".h")


def _leftovers_note(home: Path, folder: Path) -> Path:
    return home / "leftovers" / f"{digest_of(ascii(str(folder)))[:20]}.json"


def _state(file: str) -> list[int]:
    return list(stamp(file) or ())


def untouched_leftovers(home: Path | None, folder: Path) -> set[str]:
    try:
        noted = json.loads(_leftovers_note(home, folder).read_bytes()) if home else {}
    except (OSError, ValueError):
        return set()
    return {file for file, state in noted.items() if _state(file) == state}


@contextlib.contextmanager
def noting_leftovers(home: Path, plans: Iterable[Plan]) -> Iterator[None]:
    """Wraps a command's work, and notes what appears in its projects meanwhile."""
    folders = {plan.repro.workdir for plan in plans if plan.repro.project}
    before = {f: set(project_files(f, untouched_leftovers(home, f))) for f in folders}
    try:
        yield
    finally:
        for folder, known in before.items():
            new = set(project_files(folder)) - known
            _note(home, folder, [file for file in new if not file.endswith(_CODE)])


def note_as_output(home: Path, plans: Iterable[Plan], file: Path) -> None:
    """A script that a command has written into a project does not change that project."""
    for folder in {plan.repro.workdir for plan in plans if plan.repro.project}:
        _note(home, folder, [str(file)])


def _note(home: Path, folder: Path, files: Iterable[str]) -> None:
    states = {file: _state(file) for file in (*untouched_leftovers(home, folder), *files)}
    note = _leftovers_note(home, folder)
    with contextlib.suppress(OSError):  # losing the note only costs a rerun
        note.parent.mkdir(parents=True, exist_ok=True)
        write_whole(note, json.dumps(states).encode())
