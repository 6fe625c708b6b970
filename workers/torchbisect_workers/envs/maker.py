"""Fills one environment's folder: the venv, the lock's packages, the project and its setup."""

import os
import shlex
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

from torchbisect_workers import revisions
from torchbisect_workers.blobs import Blobs
from torchbisect_workers.envs import lockfile, project
from torchbisect_workers.envs.commands import Completed, check_disk, run
from torchbisect_workers.envs.copies import lay_overlay
from torchbisect_workers.envs.environment import READY, Environment, Manifest
from torchbisect_workers.envs.installers import Workbench, workbench
from torchbisect_workers.envs.project import (
    keeping_outputs,
    new_outputs,
    project_outputs,
    setup_outputs,
)
from torchbisect_workers.envs.pythons import (
    Description,
    describe_interpreter,
    find_python,
    lend_pip,
    site_packages,
    uv,
)
from torchbisect_workers.errors import UntestableError
from torchbisect_workers.files import children, remove
from torchbisect_workers.folders import Folders, View
from torchbisect_workers.inside.describe import read_version
from torchbisect_workers.machine import usable_cpus
from torchbisect_workers.redact import redact
from torchbisect_workers.types import EnvSpec, ProjectSpec
from torchbisect_workers.variables import own_libraries

SETUP_TIMEOUT = 3600.0


@dataclass(frozen=True)
class Maker:
    cache: Path
    folder: Path
    log: Path
    spec: EnvSpec
    workdir: Path
    variables: Mapping[str, str]
    holding: tuple[int, ...]  # the locks that keep the next attempt out

    @property
    def python(self) -> Path:
        return self.folder / "bin" / "python"

    @property
    def installs_project(self) -> bool:
        return self.spec.project is not None and self.spec.project.install != "none"

    @property
    def is_set_up(self) -> bool:
        return setup_outputs(self.folder, self.spec).exists()

    def install(self) -> Manifest:
        spec = self.spec
        with workbench(self.cache, self.variables, spec.indexes, self.holding) as bench:
            self._venv(bench, find_python(spec.python, bench.variables))
            lock = lockfile.for_this_machine(spec.lock, self.cache)
            done = self._uv_sync(bench, lock) if spec.installer == "uv" else self._sync(bench, lock)
        self._check(done, f"Installing {spec.label}")
        (self.folder / "requirements.txt").write_text(spec.lock, encoding="utf-8")
        if spec.setup:
            lend_pip(self.folder)  # or a `pip` there would install into some other environment
        return self._checked(self.folder, self.python, site_packages(self.folder))

    def adopt(self, interpreter: str) -> Manifest:
        found = describe_interpreter(interpreter, self.variables)
        site = Path(found.torch).parent
        if not self.installs_project:
            self.folder.mkdir(parents=True)
            return self._checked(Path(found.prefix), Path(interpreter), site, found.version)
        # The project goes into a venv on top, which leaves the interpreter as it is.
        with workbench(self.cache, self.variables, (), self.holding) as bench:
            self._venv(bench, Path(interpreter))
        self._extend(Path(interpreter), found)
        lend_pip(self.folder)
        return self._checked(self.folder, self.python, site, found.version)

    def overlay(self, base: Environment) -> Manifest:
        assert self.spec.overlay is not None
        lay_overlay(base, self.folder, self.spec.overlay, Blobs(self.cache))
        return self._ready(self.folder, self.python, site_packages(self.folder), base.torch_version)

    def finish(self, ready: Manifest, *, with_project: bool = True) -> None:
        """Install the project and run `setup`. Neither may touch torch."""
        before = self._torch_marks(ready)
        if with_project and self.installs_project:
            with self._in_project(project_outputs(self.folder)) as view:
                self._project(view)
        if self.spec.setup:
            with self._in_project(setup_outputs(self.folder, self.spec)) as view:
                self._set_up(view, _activated(self.variables, ready))
        if self._torch_marks(ready) != before:
            (self.folder / READY).unlink(missing_ok=True)
            raise UntestableError(
                f"The project or its `setup` replaced torch {ready.torch_version}. List packages "
                "under `requires`, or install them with --no-deps."
            )

    @contextmanager
    def _in_project(self, outputs: Path) -> Iterator[View]:
        """The project's files, for commands whose writes there are kept as `outputs`."""
        if not (revision := self.spec.revision):
            with keeping_outputs(self.workdir, self.cache, outputs):
                yield View(Folders((), (), ()), outputs)
            return
        where, installed = (self.workdir, self.cache, self.variables), project_outputs(self.folder)
        with (
            new_outputs(outputs) as written,
            revisions.entered(revision, *where, [installed], written) as view,
        ):
            yield view

    def _set_up(self, view: View, variables: Mapping[str, str]) -> None:
        folder = Path(view.inward(str(self.workdir.resolve())))
        for words in self.spec.setup:
            command = view.command(words)
            done = run(command, variables, folder, holding=self.holding, timeout=SETUP_TIMEOUT)
            self._check(done, f"The setup command `{shlex.join(words)}` on {self.spec.label}")

    def _torch_marks(self, ready: Manifest) -> object:
        records = self.folder.glob("lib/*/site-packages/torch-*.dist-info/RECORD")
        times = {path: path.stat().st_mtime_ns for path in records}
        return times, read_version(os.path.join(ready.site_packages, "torch"))

    def _venv(self, bench: Workbench, python: Path) -> None:
        words: list[str | Path] = [python, "-I", "-m", "venv", "--without-pip", self.folder]
        if self.spec.installer == "uv":
            words = [uv(), "venv", "--quiet", "--no-project", "--python", python, self.folder]
        self._check(bench.run(words), f"Making a venv for {self.spec.label}")

    def _uv_sync(self, bench: Workbench, lock: str) -> Completed:
        # uv checks either form, but with the hash in the URL it would cache the wheel apart.
        file = bench.write("requirements.txt", lock.replace(".whl#sha256=", ".whl --hash=sha256:"))
        words: list[str | Path] = [uv(), "pip", "sync", "--python", self.python, file]
        return bench.fetch(words, afresh=["--refresh"])

    def _sync(self, bench: Workbench, lock: str) -> Completed:
        lend_pip(self.folder)
        file = bench.write("requirements.txt", lock)
        words: list[str | Path] = [sys.executable, "-m", "piptools", "sync", "--no-config", file]
        words += ["--python-executable", self.python, "--pip-args=--no-deps --no-compile"]
        # Gigabytes pass through pip's temporary folder, and /tmp is often small.
        temporary = self.folder / "tmp"
        temporary.mkdir()
        done = bench.fetch(
            [*words, *bench.pip_indexes()],
            afresh=["--pip-args=--no-deps --no-compile --no-cache-dir"],
            TMPDIR=str(temporary),
        )
        remove(temporary)
        return done

    def _extend(self, interpreter: Path, found: Description) -> None:
        sites = [entry for entry in found.path if entry.endswith("-packages")]
        lines = "".join(f"import site; site.addsitedir({entry!a})\n" for entry in sites)
        (site_packages(self.folder) / "~interpreter.pth").write_text(lines)  # read last
        for script in children(interpreter.parent):
            copy = self.python.with_name(script.name)
            if not script.name.startswith(("pip", "python")) and _is_python_script(script):
                target = shlex.quote(str(script))
                copy.write_text(f'#!/bin/sh\nexec {shlex.quote(str(self.python))} {target} "$@"\n')
                copy.chmod(0o755)

    def _project(self, view: View) -> None:
        spec = self.spec.project
        assert spec is not None
        for folder in spec.folders:
            path = Path(os.path.normpath(self.workdir / folder))
            done = self._install_folder(spec, view, path)
            with suppress(UntestableError) if spec.is_optional else nullcontext():
                self._check(done, f"Installing the project in {path} beside {self.spec.label}")

    def _install_folder(self, spec: ProjectSpec, view: View, folder: Path) -> Completed:
        words: list[str | Path] = [self.python, "-m", "pip", "install", "--no-compile"]
        with workbench(self.cache, self.variables, self.spec.indexes, self.holding) as bench:
            if self.spec.installer == "uv":
                words = [uv(), "pip", "install", "--python", self.python, "--no-sources"]
            else:
                words += bench.pip_indexes()
            if spec.needs_torch or (spec.needs_torch is None and project.builds_with_torch(folder)):
                words.append("--no-build-isolation")
            words.append("--no-deps")
            if spec.install == "editable":
                words.append("--editable")
            path = os.pathsep.join([str(self.python.parent), bench.variables.get("PATH", "")])
            command = view.command([*words, folder])
            return bench.fetch(command, (), PATH=path, **project.tidy_build(bench))

    def _check(self, done: Completed, doing: str) -> None:
        doing = redact(doing)
        with suppress(OSError), self.log.open("a", encoding="utf-8") as log:
            log.write(f"== {doing}\n{done.output}")
        check_disk(done, self.cache)
        if not done.ok:
            raise UntestableError(f"{doing} failed:\n{done.tail()}\nThe log is {self.log}")

    def _checked(
        self, path: Path, python: Path, site: Path, version: str | None = None
    ) -> Manifest:
        listed = [lockfile.wheel_version(info.stem) for info in site.glob("torch-*.dist-info")]
        ready = self._ready(path, python, site, version or next(iter(listed), "none"))
        if not (site / "torch").is_dir():
            raise UntestableError(f"Installing {self.spec.label} gave no torch package.")
        if not same_torch(self.spec.torch_version, ready.torch_version):
            raise UntestableError(
                f"Wanted torch {self.spec.torch_version}, but {python} has {ready.torch_version}."
            )
        return ready

    def _ready(self, path: Path, python: Path, site: Path, fallback: str) -> Manifest:
        version, commit = read_version(str(site / "torch"))
        return Manifest(
            label=self.spec.label,
            python_version=self.spec.python,
            overlay=self.spec.overlay is not None,
            folder=str(self.folder),
            path=str(path),
            python=str(python),
            site_packages=str(site),
            torch_version=version or fallback,
            commit=commit,
        )


def same_torch(asked: str, present: str) -> bool:
    """Whether two versions name the same torch. A missing local part fits any.

    PyPI's file says 2.9.1 where version.py says 2.9.1+cu128.
    """
    from packaging.version import InvalidVersion, Version

    try:
        one, other = Version(asked), Version(present)
    except InvalidVersion:
        return asked == present
    if one.local and other.local and one.local.split(".")[0] != other.local.split(".")[0]:
        return False
    return Version(one.public) == Version(other.public)


def _activated(variables: Mapping[str, str], ready: Manifest) -> dict[str, str]:
    path = os.pathsep.join([os.path.dirname(ready.python), variables.get("PATH", os.defpath)])
    kept = {k: v for k, v in variables.items() if k not in ("PYTHONPATH", "PYTHONHOME")}
    kept |= own_libraries(kept, Path(ready.site_packages))
    return {**kept, "PATH": path, "VIRTUAL_ENV": ready.path, "PYTHONNOUSERSITE": "1"}


def _is_python_script(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            first, second = file.readline(500), file.readline(500)
    except OSError:
        return False
    # Where the interpreter's path is long or has spaces, installers start it from sh.
    return first.startswith(b"#!") and (b"python" in first or second.startswith(b"'''exec'"))


# Gives a new environment bytecode for the modules that another one has imported.

FEWEST_EACH = 50  # modules, under which a process is not worth its start


def inherit_bytecode(site: Path, sibling: Path) -> list[str]:
    """Link the sibling's bytecode for the modules that both environments share.

    Returns the modules whose files differ, which are left to compile.
    """
    differing = []
    for parent, folders, files in os.walk(sibling):
        folders[:] = [name for name in folders if name != "include"]
        if not parent.endswith("/__pycache__"):
            continue
        ours = f"{site}{parent[len(str(sibling)) :]}"
        lacking = set(files) - set(os.listdir(ours) if os.path.isdir(ours) else ())
        for name in (name for name in lacking if name.endswith(".pyc")):
            module = f"../{name.partition('.')[0]}.py"
            theirs, mine = (os.path.normpath(f"{up}/{module}") for up in (parent, ours))
            with suppress(OSError):  # the module is gone, or the sibling was evicted
                if os.path.samefile(theirs, mine):
                    os.makedirs(ours, exist_ok=True)
                    os.link(f"{parent}/{name}", f"{ours}/{name}")
                else:
                    differing.append(mine)
    return differing


def compile_ahead(
    python: str, modules: Sequence[str], variables: Mapping[str, str], holding: Sequence[int]
) -> None:
    """Compile the modules to bytecode on every core.

    An import compiles on one, and each cold rank would repeat the work. Whatever fails here is left
    to that import.
    """
    processes = min(usable_cpus(), len(modules) // FEWEST_EACH)
    # With that variable, each import would have to hash its source.
    kept = {name: value for name, value in variables.items() if name != "SOURCE_DATE_EPOCH"}

    def compile_share(number: int) -> None:
        with suppress(OSError), tempfile.NamedTemporaryFile(prefix="torchbisect-") as listed:
            listed.write(os.fsencode("\n".join(modules[number::processes])))
            listed.flush()
            words = [python, "-I", "-S", "-m", "compileall", "-qq", "-i", listed.name]
            run(words, kept, Path("/"), holding=holding)

    if processes > 1:
        with ThreadPoolExecutor(processes) as pool:
            list(pool.map(compile_share, range(processes)))
