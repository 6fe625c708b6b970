"""Builds one commit's wheel on a node, in a checkout that the next build starts from."""

import os
import re
import shlex
import shutil
import sys
import time
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date, timedelta
from pathlib import Path
from typing import NamedTuple

from torchbisect_workers import cuda, git, machine, temporary
from torchbisect_workers.blobs import Blobs
from torchbisect_workers.envs import Environment
from torchbisect_workers.envs.commands import WATCHER, Completed, check_disk, finish, run
from torchbisect_workers.envs.installers import NETWORK, workbench
from torchbisect_workers.envs.project import build_requirements
from torchbisect_workers.envs.pythons import find_python, lend_pip, site_packages, uv
from torchbisect_workers.errors import InfraError, SetupError, UntestableError
from torchbisect_workers.files import remove
from torchbisect_workers.inside.processes import memory
from torchbisect_workers.locking import locked
from torchbisect_workers.redact import redact
from torchbisect_workers.types import Wheel, digest_of
from torchbisect_workers.variables import is_inherited

_LOGGED = 'exec "$@" >>"$0" 2>&1'  # straight to the file, so that a long build can be watched
_OUTAGE = rf"{NETWORK}|Could not resolve host|Failed to connect to"
_UNFIT = "cannot be checked out"
_TAIL_BYTES = 20_000
_FETCHES_AT_ONCE = 8
# They pin what torch's build clones into third_party/ by itself, and only when that is absent.
_PINS = (".ci/docker/ci_commit_pins/nccl*", "third_party/*pin.txt")
_LATER_DAYS = (7, 90, 365)
# Writes down what else the backend needs. For that setuptools runs setup.py, and compiles nothing.
_ASK_BACKEND = """\
import sys
del sys.path[0]  # the checkout, which may have a `build` of its own
import build, pathlib
try:
    needs = build.ProjectBuilder(".", sys.argv[1]).get_requires_for_build("wheel")
except (build.BuildException, build.BuildBackendException) as error:
    sys.exit(str(error))
pathlib.Path(sys.argv[2]).write_text("\\n".join(needs))
"""


@dataclass(frozen=True)
class BuildOrder:
    package: str
    remote: git.Remote
    commit: str
    python: str
    device: str
    command: str | None  # for a shell; it leaves a wheel in {out} or dist/
    timeout: float
    # In place of the commit's: a file's content, a submodule's commit, or None to delete
    files: tuple[tuple[str, bytes | str | None], ...] = ()


def build_wheel(cache: Path, order: BuildOrder, torch: Environment | None = None) -> Wheel:
    """The commit's wheel, built on this node and stored as a blob.

    Another package's build can import what the environment `torch` has.
    Raises UntestableError if the commit does not build, and InfraError if no commit could.
    """
    toolkit = {}
    if order.package == "torch" and order.device != "cpu" and not order.command:
        toolkit = require_toolkit(order.device, machine.this_node(cache).gpu, os.environ)
    recipe = digest_of(order.remote.url, order.python, order.device, order.command)
    folder = cache / "source" / f"{order.package}-{recipe[:12]}"
    with locked(folder / "lock") as lock, temporary.folder(folder) as out:
        checkout = SourceCheckout(cache, folder, order, lock)
        checkout.shell |= toolkit
        checkout.check_out()
        checkout.equip(torch)
        path = checkout.wheel(Path(out))
        return Wheel(path.name, sha256=Blobs(cache).put_file(path), size=path.stat().st_size)


class SourceCheckout:
    def __init__(self, cache: Path, folder: Path, order: BuildOrder, lock: int) -> None:
        self.cache, self.order, self.lock = cache, order, lock
        self.checkout, self.venv = folder / "checkout", folder / "venv"
        self.log = folder / "logs" / f"{order.commit}{'-patched' if order.files else ''}.log"
        self.deadline = time.monotonic() + order.timeout
        self.shell = {k: v for k, v in os.environ.items() if k not in git.OUTER_CHECKOUT}
        for made in (self.checkout, self.log.parent):
            made.mkdir(exist_ok=True)
        self.log.write_text("")
        self.is_torch = order.package == "torch"
        self.pins, self.set_aside = folder / "pins", folder / "build-set-aside"
        self.is_incremental = self.is_torch and any(self.checkout.iterdir())

    def check_out(self) -> None:
        remote, commit = self.order.remote, self.order.commit
        for pattern in (".git/*.lock", ".git/modules/**/*.lock"):
            for stale in self.checkout.glob(pattern):  # a killed build's; no git is running
                stale.unlink()
        self._git("init", "--quiet")
        self._git("config", "remote.origin.url", remote.url)  # submodules may be relative to it
        fetched = self._git("fetch", "--no-tags", "--depth=1", "origin", commit)
        if not fetched.ok:
            advice = ". Every node must see it, or give a URL" if remote.is_local else ""
            raise InfraError(
                f"{os.uname().nodename} cannot fetch {commit[:12]} from {remote.url}{advice}:\n"
                f"{fetched.tail(3)}"
            )
        # What torch's build made stays, for the next one. Any other package starts clean.
        keep = ["--exclude=/build"] if self.is_torch else ["-x"]
        self._require(self._git("checkout", "--quiet", "--force", "--detach", commit), _UNFIT)
        if self.order.files:
            self._patch()
        shallow = ["--depth=1", f"--jobs={_FETCHES_AT_ONCE}"]
        self._drop_stale_clones()
        for step in (
            ["clean", "-ffdq", *keep],
            ["submodule", "sync", "--recursive"],
            ["submodule", "update", "--init", "--recursive", "--force", *shallow],
        ):
            self._require(self._git(*step), _UNFIT)
        self._forget_last_build()

    def _patch(self) -> None:
        """Commit the order's files, since a build may take its sources from git."""
        for name, content in self.order.files:
            path, step = self.checkout / name, ["--add", "--remove", "--", name]
            if isinstance(content, str):
                step = ["--cacheinfo", "160000", content, name]
            elif content is None:
                path.unlink(missing_ok=True)
            else:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)
            self._require(self._git("update-index", *step), _UNFIT)
        author = ["-c", "user.name=torchbisect", "-c", "user.email=torchbisect@localhost"]
        words = ["commit", "--quiet", "--no-gpg-sign", "--allow-empty", "--message", "Undo"]
        self._require(self._git(*author, *words), _UNFIT)

    def _drop_stale_clones(self) -> None:
        """Remove NCCL and its like, with what was built of them, if their pins have moved."""
        pins = self._git("ls-files", "--stage", "--", *_PINS).output
        if self.pins.exists() and self.pins.read_text(encoding="utf-8") == pins:
            return
        self._require(self._git("clean", "-ffdxq", "--", "third_party"), _UNFIT)
        for stale in self.checkout.glob("build/nccl*"):
            remove(stale)
        self.pins.write_text(pins, encoding="utf-8")

    def _forget_last_build(self) -> None:
        """Remove the last build's wheels, staging folders, configuration and version.py.

        setuptools would otherwise ship files that an earlier commit left, and CMake would miss the
        sources that this one adds.
        """
        (self.checkout / "build/CMakeCache.txt").unlink(missing_ok=True)
        for pattern in ("dist", "build/lib.*", "build/bdist.*"):
            for stale in self.checkout.glob(pattern):
                shutil.rmtree(stale, ignore_errors=True)
        if not self._git("ls-files", "torch/version.py").output.strip():
            (self.checkout / "torch/version.py").unlink(missing_ok=True)

    def equip(self, torch: Environment | None) -> None:
        """Make the venv to build in, with the tools of the first of `tool_dates` that work."""
        shown = self._git("show", "--no-patch", "--format=%cs %as", self.order.commit)
        self._require(shown, _UNFIT)
        committed, authored = map(date.fromisoformat, shown.output.split()[-2:])
        installable = []
        for day in tool_dates(committed, authored, self.order.python):
            done = self._install_tools(day, torch)
            if done.ok:
                installable.append(day)
                done = self._install_backends_needs(day)
            if done.ok:
                return
            if done.code is None or done.says(_OUTAGE):
                break
        if self.order.command:  # it may bring its own tools
            return
        if not installable or done.code is None or done.says(_OUTAGE):
            self._require(done, "has build requirements that cannot be installed")
        # The tools are not at fault, so the build gets to say what is.
        self._require(self._install_tools(installable[0], torch), "has lost its build tools")

    def _install_tools(self, day: date | None, torch: Environment | None) -> Completed:
        """Make the venv anew, so that it has nothing of another commit's.

        Its path stays the same, because what torch's earlier builds left refers to it.
        """
        self._logged(Completed(0, f"\n== Installing the build tools of {day or 'today'}\n"))
        python = find_python(self.order.python, self.shell)
        remove(self.venv)
        with workbench(self.cache, self.shell, ()) as bench:
            made = bench.run([uv(), "venv", "--python", python, self.venv])
        self._require(self._logged(made), "has no environment to be built in")
        lend_pip(self.venv)
        if torch:  # after the venv's own packages, so that the tools win
            (site_packages(self.venv) / "torch.pth").write_text(f"{torch.site_packages}\n")
        return self._install(self._requirements(), day)

    def _install_backends_needs(self, day: date | None) -> Completed:
        """Install what the backend asks for, such as CMake. Asking fails if its tools are unfit."""
        if self.order.command:
            return Completed(0, "")
        with workbench(self.cache, self.shell, ()) as bench:
            listed = bench.folder / "needs.txt"
            words = [sys.executable, "-c", _ASK_BACKEND, str(self.venv / "bin/python"), str(listed)]
            done = self._streamed(words, self._variables(bench.variables, bench.folder))
            return self._install(listed.read_text().splitlines(), day) if done.ok else done

    def _install(self, needs: Sequence[str], day: date | None) -> Completed:
        if not needs:
            return Completed(0, "")
        with workbench(self.cache, self.shell, ()) as bench:
            # A build that requires torch gets the one under test, and no other.
            no_torch = bench.write("overrides.txt", "torch ; python_version<'0'\n")
            listed = bench.write("tools.txt", "\n".join(needs))
            words = [uv(), "pip", "install", f"--python={self.venv}", f"--requirements={listed}"]
            words.append(f"--overrides={no_torch}")
            if day:
                words.append(f"--exclude-newer={day}T23:59:59Z")
            return self._logged(bench.fetch(words, ["--refresh"]))

    def _requirements(self) -> list[str]:
        try:
            named = [str(line) for line in build_requirements(self.checkout)]
        except (OSError, ValueError, AttributeError, TypeError):
            named = ["setuptools", "wheel"]
        listed = self.checkout / "requirements-build.txt"
        if listed.exists() and (self.is_torch or self.order.command):
            named.append(f"--requirement {listed.as_uri()}")
        return named

    def wheel(self, out: Path) -> Path:
        done = self._build(out)
        if self.is_incremental and done.code and not done.says(_OUTAGE):
            check_disk(done, self.cache)
            done = self._build_clean(out)
        self._require(done, "does not build")
        start = f"The build of {self.order.commit[:12]}"
        prefix = f"{self.order.package.replace('-', '_')}-"
        wheels = [*out.glob("*.whl"), *self.checkout.glob("dist/*.whl")]
        own = (w for w in wheels if w.name.lower().replace(".", "_").startswith(prefix))
        if not (wheel := next(own, None)):
            raise SetupError(
                f"{start} left no wheel of {self.order.package} in {{out}} or dist/. Check"
                f" --source-command, --package and the log, {self.log}."
            )
        if self.is_torch and is_only_for_cpu(wheel, self.order.device):
            raise SetupError(
                f"{start} made a CPU wheel, and the device is {self.order.device}. Check that it"
                f" finds the toolkit; the log is {self.log}."
            )
        return wheel

    def _build_clean(self, out: Path) -> Completed:
        """Build again with nothing that earlier builds left, which may be why it failed.

        If this fails too, the commit is at fault, and the next one gets their work back.
        """
        self._logged(Completed(0, "\n== Building again, from a clean tree\n"))
        self.deadline, objects = time.monotonic() + self.order.timeout, self.checkout / "build"
        remove(self.set_aside)
        if objects.is_dir():
            objects.rename(self.set_aside)
        self._require(self._git("clean", "-ffdxq"), _UNFIT)
        self._require(self._git("submodule", "foreach", "--recursive", "git clean -ffdxq"), _UNFIT)
        done = self._build(out)
        if not done.ok and self.set_aside.exists():
            remove(objects)
            self.set_aside.rename(objects)
        remove(self.set_aside)
        return done

    def _build(self, out: Path) -> Completed:
        if self.order.command:
            words = ["sh", "-c", self.order.command.replace("{out}", shlex.quote(str(out)))]
            return self._streamed(words, self._variables(self.shell, out))
        words = [uv(), "build", "--wheel", "--python", str(self.venv / "bin/python")]
        # The commit's own settings may ask for the uv of its day.
        words += ["--out-dir", str(out), "--no-build-isolation", "--no-config"]
        with workbench(self.cache, self.shell, ()) as bench:
            variables = self._variables(bench.variables, out)
        return self._streamed(words, variables)

    def _variables(self, shell: Mapping[str, str], out: Path) -> dict[str, str]:
        """The build's variables: defaults, which the user's own settings override.

        The user's secrets are left out.
        """
        jobs = compiler_jobs(self.order.device, machine.usable_cpus(), memory()[1])
        defaults = {
            "BUILD_TEST": "0",
            # Without it CMake 4, if the date could not keep that out, refuses older projects.
            "CMAKE_POLICY_VERSION_MINIMUM": "3.5",
            "MAX_JOBS": str(jobs),
            **toolkit_switches(self.order.device),
        }
        if shutil.which("ccache", path=shell.get("PATH")):
            defaults |= {
                f"CMAKE_{lang}_COMPILER_LAUNCHER": "ccache" for lang in ("C", "CXX", "CUDA")
            }
        inherited = {k: v for k, v in shell.items() if is_inherited(k, v) or k.startswith("UV_")}
        ours = {
            "PATH": os.pathsep.join([str(self.venv / "bin"), shell.get("PATH", os.defpath)]),
            "VIRTUAL_ENV": str(self.venv),
            "BISECT_OUT": str(out),
        }
        # Without its keys, which look secret, git rejects the count of its settings.
        inherited = {k: v for k, v in inherited.items() if not k.startswith("GIT_CONFIG_")}
        return defaults | inherited | ours

    def _git(self, *args: str) -> Completed:
        local = {"protocol.file.allow": "always"} if self.order.remote.is_local else {}
        config = {**local, "core.hooksPath": os.devnull, "gc.autoDetach": "false"}
        variables = {**self.shell, **self.order.remote.variables(**config)}
        start = git.started(args, variables, self.checkout, under=WATCHER, holding=[self.lock])
        try:
            with start as process:
                return self._logged(finish(process, variables, self._seconds_left()))
        except git.GitError as error:
            return self._logged(Completed(127, f"{error}\n"))

    def _streamed(self, words: Sequence[str], variables: Mapping[str, str]) -> Completed:
        words = ["sh", "-c", _LOGGED, str(self.log), *words]
        left = self._seconds_left()
        done = run(words, variables, self.checkout, holding=[self.lock], timeout=left)
        with self.log.open("rb") as log:
            log.seek(max(0, self.log.stat().st_size - _TAIL_BYTES))
            return Completed(done.code, redact(log.read().decode(errors="replace")))

    def _seconds_left(self) -> float:
        return max(self.deadline - time.monotonic(), 0.0)

    def _logged(self, done: Completed) -> Completed:
        with self.log.open("a", encoding="utf-8") as log:
            log.write(done.output)
        return done

    def _require(self, done: Completed, problem: str) -> None:
        if done.ok:
            return
        check_disk(done, self.cache)
        if done.code is None:
            problem = f"did not build within {self.order.timeout:g} s"
        place = f"{os.uname().nodename}:{self.log}"
        # What could not be downloaded says nothing about the commit.
        error = InfraError if done.says(_OUTAGE) else UntestableError
        raise error(f"{self.order.commit[:12]} {problem} (log: {place}):\n{done.tail(6)}")


def tool_dates(committed: date, authored: date, python: str) -> list[date | None]:
    """The days whose tools may build a commit, the likeliest first. None stands for the newest."""
    # Python 3.N came out in October of 2011 + N, and older tools have no wheels for it.
    first = max(committed, date(2011 + int(python.rstrip("t").split(".")[1]), 11, 1))
    later = [first + timedelta(days) for days in _LATER_DAYS]  # for what was published after it
    days = [first, *later, committed, authored]  # a rebase leaves the author's date as it was
    # The newest are all that an index without upload times can give.
    return list(dict.fromkeys([*(day if day < date.today() else None for day in days), None]))


# What a source build of torch needs of its node, for each device.

# What one compiler may hold. A file of flash attention takes about 5 GB.
_CPU_JOB_BYTES, _ACCELERATOR_JOB_BYTES = 2 * 10**9, 5 * 10**9
_OFF = ("0", "off", "no", "false", "n")


class Toolkit(NamedTuple):
    switch: str  # without it, a build that finds no toolkit only warns, and makes a CPU wheel
    compiler: str
    homes: tuple[str, ...]  # the variables that may name its folder
    usual_home: str
    field: str  # of torch/version.py


_TOOLKITS = {
    "cuda": Toolkit("USE_CUDA", "nvcc", ("CUDA_HOME", "CUDA_PATH"), "/usr/local/cuda", "cuda"),
    "rocm": Toolkit("USE_ROCM", "hipcc", ("ROCM_PATH", "ROCM_HOME"), "/opt/rocm", "hip"),
    "xpu": Toolkit("USE_XPU", "icpx", ("CMPLR_ROOT",), "/opt/intel/oneapi/compiler/latest", "xpu"),
}


def toolkit_switches(device: str) -> dict[str, str]:
    return {kit.switch: str(int(name == device)) for name, kit in _TOOLKITS.items()}


def compiler_jobs(device: str, cpus: int, free_bytes: int) -> int:
    """How many compilers may run at once."""
    each = _CPU_JOB_BYTES if device == "cpu" else _ACCELERATOR_JOB_BYTES
    return max(1, min(cpus, free_bytes // each))


def require_toolkit(device: str, gpu: cuda.Gpu | None, shell: Mapping[str, str]) -> dict[str, str]:
    """The variables that make a build use the toolkit that was checked.

    Raises SetupError unless this node can build a torch that runs on its device.
    """
    if not (kit := _TOOLKITS.get(device)):
        return {}
    start = f"{os.uname().nodename} cannot build torch for {device}"
    if shell.get(kit.switch, "").lower() in _OFF:
        raise SetupError(f"{start}: {kit.switch} is off. Unset it, or use --device cpu.")
    named = [f"{shell[name]}/bin" for name in kit.homes if shell.get(name)]
    path = os.pathsep.join([*named, shell.get("PATH", os.defpath), f"{kit.usual_home}/bin"])
    name = shell.get("CUDACXX") if device == "cuda" else None
    if not (compiler := shutil.which(name or kit.compiler, path=path)):
        raise SetupError(
            f"{start}: it has no {name or kit.compiler}. Install the toolkit and set"
            f" {kit.homes[0]}, or give --source-command."
        )
    if device == "cuda" and gpu:
        said = run([compiler, "--version"], shell, Path("/"), timeout=60).output
        found = re.search(r"release (\d+)\.(\d+)", said)
        if found and (why := cuda.misfit((int(found[1]), int(found[2])), gpu)):
            raise SetupError(
                f"{start}: CUDA {found[1]}.{found[2]} ({compiler}) {why}. Set"
                f" {'CUDACXX' if name else kit.homes[0]} to another, or give --source-command."
            )
    # CMake looks on PATH and in CUDACXX, and neither in CUDA_HOME nor in the usual place.
    folder, searched = os.path.dirname(compiler), shell.get("PATH", os.defpath)
    is_first = shutil.which(kit.compiler, path=searched) == compiler
    variables = {} if is_first else {"PATH": os.pathsep.join([folder, searched])}
    return variables | ({"CUDACXX": compiler} if device == "cuda" else {})


def is_only_for_cpu(wheel: Path, device: str) -> bool:
    """Whether the wheel says that it was built without the device's toolkit."""
    if not (kit := _TOOLKITS.get(device)):
        return False
    try:
        with zipfile.ZipFile(wheel) as archive:
            text = archive.read("torch/version.py").decode(errors="replace")
    except (KeyError, zipfile.BadZipFile):
        return False  # installing it will tell
    return re.search(rf"""(?m)^{kit.field}\b[^=\n]*=\s*(None|''|"")""", text) is not None
