"""`bisect shell`: a shell or one command in a probe's setting."""

import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from torchbisect.builds.hand_edits import diff_of_edits, with_breakpoint
from torchbisect.cli import options, output
from torchbisect.cli.stored_probe import StoredProbe, revisit
from torchbisect.model.builds import Build
from torchbisect.model.errors import InfraError, UsageError
from torchbisect.model.records import Culprit, Finding, Location, cell_text
from torchbisect.probes.commands import launch_steps, script_from_workdir, shell_line
from torchbisect.reports import sides
from torchbisect.store import Store
from torchbisect_workers import files
from torchbisect_workers import variables as rules
from torchbisect_workers.envs import Environment
from torchbisect_workers.envs.copies import private_copy
from torchbisect_workers.inside import debugger
from torchbisect_workers.launch.cold import free_port
from torchbisect_workers.locking import is_locked, locked
from torchbisect_workers.types import OUT_MARK

# A start-up file could put another Python first.
_WITHOUT_START_UP = {"bash": "--norc", "zsh": "--no-rcs", "fish": "--no-config"}
NOT_FOUND, NOT_RUNNABLE = 127, 126
_OF_A_REVISION = "the revision's, in place of yours. What you write there goes to $BISECT_OUT"
_WORKDIR = "BISECT_WORKDIR"  # a variable, since a copy may stand for that folder
_LOCK = "shell.lock"
_OUT = "out"
_UNKEPT = "unkept"  # a link to the copy's site-packages, for as long as that may hold edits


@dataclass(frozen=True)
class ShellOptions:
    side: str | None
    finding: int | None
    rank: int
    stops: bool
    command: Sequence[str]


def shell(id: str | None, asked: ShellOptions) -> int:
    store = Store(options.settings().home)
    test, places = "", list[Location]()
    if id and (found := sides.probe(store, id)):
        if asked.side or asked.finding:
            raise UsageError(f"{id} is one probe. --side and --finding go with a run's ID.")
        run, result = found
        if run.reduction:
            raise UsageError(f"{id} ran a cut script, which is gone. Try `bisect shell {run.id}`.")
    else:
        both = sides.sides(store, store.load_run(id), asked.finding)
        run = both.run
        default_side = "good" if both.good and not both.bad else "bad"
        result, test = both.of(asked.side or default_side), both.test
        finding = both.finding
        if finding and _has_lines_of(finding, result.outcome.build):
            places = list((finding.culprit or Culprit()).locations or finding.suspects[:1])
    places = [place for place in places if place.line]
    if asked.stops and not places:
        raise UsageError("--break: no lines are known in this build. Put breakpoint() in by hand.")
    with revisit(run, result) as stored:
        return _enter(stored, asked, test, places)


def _has_lines_of(finding: Finding, build: Build) -> bool:
    """Whether the finding's places are lines in this build's site-packages."""
    if finding.torch_is_held:
        return finding.evidence != "revision" and sides.is_same(finding.after_build, build)
    return finding.located_in == build.torch.label


def _enter(stored: StoredProbe, asked: ShellOptions, test: str, places: Sequence[Location]) -> int:
    job, settings = stored.job, stored.settings
    if job.ranks and asked.rank >= job.ranks:
        raise UsageError(f"--rank {asked.rank}: the ranks are 0 to {job.ranks - 1}.")
    if stored.has_changed:
        output.remark("The repro's files have changed since it ran.")
    work = settings.cache.resolve() / "work"
    _clear_killed_shells(work, settings.home)
    with stored.environment() as cached, _own_folder(work) as folder:
        is_cached = cached.path == cached.ready.parent
        if is_cached:
            output.remark("copying its environment, so that no edit reaches the cache")
        env = private_copy(cached, folder / "venv") if is_cached else cached
        is_copy = env.site_packages != cached.site_packages
        if asked.stops and not is_copy:
            raise UsageError("--break would edit your own interpreter's torch. Do that by hand.")
        script = script_from_workdir(job)
        launch = shell_line(launch_steps(job, script, test, free_port()))
        rows = [
            ("probe", f"{job.repro.name} {cell_text(job.cell)} on {stored.build.name}"),
            ("torch", f"{env.site_packages}/torch, " + ("a copy" if is_copy else "your own")),
            *(("place", f"{env.site_packages / p.file}:{p.line}") for p in places[:1]),
            *([("files", _OF_A_REVISION)] if stored.build.revision else []),
            ("launch", launch),
            ("", f"`repro` runs that line, and breakpoint() stops rank {asked.rank}"),
        ]
        output.remark("\n".join(f"{label:<9}{text}" for label, text in rows))
        if asked.stops and places:
            path = env.site_packages / places[0].file
            path.write_bytes(with_breakpoint(path.read_bytes(), places[0].line or 1))
        if is_copy:
            (folder / _UNKEPT).symlink_to(env.site_packages)
        try:
            variables = _variables(stored, env, folder, launch, asked.rank)
            with stored.folders(folder / _OUT) as view:
                variables = {name: view.inward(text) for name, text in variables.items()}
                workdir = Path(view.inward(str(job.repro.workdir)))
                return _run(view.command(asked.command or _shell()), variables, workdir)
        finally:
            _keep_output(folder, settings.home)
            if kept := _keep_edits(folder, cached.site_packages, settings.home):
                build = stored.build
                use = f"in {kept}, on top of {build.name}"
                if not build.overlay:
                    use = f"for `bisect run --patch {kept}`"
                output.remark(f"Your edits of torch are kept {use}.")


@contextmanager
def _own_folder(work: Path) -> Iterator[Path]:
    """A folder for one shell. Unlike a temporary one, it stays while it has unkept work."""
    folder = work / f"shell-{os.urandom(4).hex()}"
    with locked(folder / f"{_LOCK}.part") as lock:
        os.set_inheritable(lock, True)  # the shell may outlive a kill of this process
        os.rename(folder / f"{_LOCK}.part", folder / _LOCK)  # so that it is never seen unlocked
        try:
            yield folder
        finally:
            if not (folder / _UNKEPT).exists() and not files.children(folder / _OUT):
                files.remove(folder)


def _clear_killed_shells(work: Path, home: Path) -> None:
    for lock in work.glob(f"shell-*/{_LOCK}"):
        if not os.access(lock.parent, os.W_OK) or is_locked(lock):
            continue
        try:
            _keep_output(lock.parent, home)
            if kept := _keep_edits(lock.parent, None, home):
                output.remark(f"The files that you edited in an earlier shell are kept in {kept}.")
            files.remove(lock.parent)
        except InfraError as error:
            output.remark(str(error))


def _variables(
    stored: StoredProbe, env: Environment, folder: Path, launch: str, rank: int
) -> dict[str, str]:
    out, tools = folder / _OUT, folder / "tools"
    for each in (out, tools):
        each.mkdir()
    (tools / "repro").write_text(f'#!/bin/sh\ncd "${_WORKDIR}" && {launch} "$@"\n')
    (tools / "repro").chmod(0o755)
    shutil.copyfile(debugger.__file__, tools / f"{debugger.MODULE}.py")
    variables = {
        **stored.variables(env),
        **rules.cache_variables(folder),
        **{name: text.replace(OUT_MARK, str(out)) for name, text in stored.job.env.items()},
        "BISECT_OUT": str(out),
        _WORKDIR: str(stored.repro.workdir),
        "PYTHONBREAKPOINT": f"{debugger.MODULE}.stop",
        debugger.RANK: str(rank),
        "PS1": f"(torch {stored.build.name}) $ ",
        "UV_LINK_MODE": "copy",
    }
    for name in ("PATH", "PYTHONPATH"):
        variables[name] = os.pathsep.join(filter(None, (str(tools), variables.get(name))))
    if packages := stored.build.packages:
        folders = (os.path.normpath(stored.repro.workdir / own) for own in packages.import_folders)
        variables |= rules.with_import_folders(variables, folders)
    if os.isatty(0):
        variables[debugger.TERMINAL] = os.ttyname(0)
    return variables


def _shell() -> list[str]:
    path = shutil.which(os.environ.get("SHELL") or "bash") or "/bin/sh"
    return [path, *filter(None, [_WITHOUT_START_UP.get(Path(path).name)])]


def _run(words: Sequence[str], variables: dict[str, str], workdir: Path) -> int:
    sys.stdout.flush()
    before = signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C is the child's to hear
    try:
        code = subprocess.run(words, env=variables, cwd=workdir, close_fds=False).returncode
    except OSError as error:
        output.remark(f"error: cannot run {words[0]}: {error.strerror}.")
        return NOT_FOUND if isinstance(error, FileNotFoundError) else NOT_RUNNABLE
    finally:
        signal.signal(signal.SIGINT, before)
    return code if code >= 0 else 128 - code


def _kept_name(folder: Path) -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{folder.name[-8:]}"


def _keep_output(folder: Path, home: Path) -> None:
    """Move what a shell wrote to $BISECT_OUT out of its folder, and say where it is."""
    out, path = folder / _OUT, home / "shell-out" / _kept_name(folder)
    if not files.children(out):
        return
    try:
        path.parent.mkdir(exist_ok=True)
        shutil.move(out, path)
    except OSError as error:
        raise InfraError(f"the files of $BISECT_OUT stay in {out}: {error}") from None
    output.remark(f"The files of $BISECT_OUT are kept in {path}.")


def _keep_edits(folder: Path, original: Path | None, home: Path) -> Path | None:
    """The diff that now holds the edits in a shell's copy of torch, if there were any."""
    if not (folder / _UNKEPT).exists():
        return None
    copy = (folder / _UNKEPT).resolve()
    copied_ns = (folder / _UNKEPT).lstat().st_mtime_ns
    path = home / "edits" / f"{_kept_name(folder)}.diff"
    try:
        if diff := diff_of_edits(original, copy, copied_ns):
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(diff)
    except (OSError, InfraError) as error:
        raise InfraError(
            f"your edits of torch stay in {copy}, since no diff could be written: {error}"
        ) from None
    (folder / _UNKEPT).unlink(missing_ok=True)
    return path if diff else None
