"""`bisect show --format issue`: gathers the bad side's files, commands and environment."""

import os
import re
import shlex
from collections.abc import Iterable, Iterator
from pathlib import Path
from urllib.parse import urlsplit

from torchbisect.cli import output
from torchbisect.cli.stored_probe import StoredProbe, revisit
from torchbisect.model.builds import Build
from torchbisect.model.errors import InfraError, UsageError
from torchbisect.model.plans import Repro
from torchbisect.model.records import Reduced, Reduction
from torchbisect.plumbing.decoding import decode
from torchbisect.plumbing.imports import with_imports
from torchbisect.probes.commands import launch_steps, python_call, shell_line, shell_quoted
from torchbisect.probes.warm_plan import entry_files
from torchbisect.reports import repeat
from torchbisect.reports.issue import Material, render_issue, without_own_code
from torchbisect.reports.sides import Sides
from torchbisect_workers.envs import lockfile
from torchbisect_workers.envs.commands import run
from torchbisect_workers.redact import placeholder, redact_variables, redact_words

LARGEST = 60_000
_PYTORCHS_INDEX = "download.pytorch.org"
_WITH_TORCH = ("numpy", "setuptools")  # which every environment has, though torch may not ask


def print_issue(sides: Sides, reduction: Reduction | None) -> int:
    """With a reduction, its script stands for the repro, and no line of that is shown."""
    bad = sides.of("bad")
    if sides.finding and sides.finding.kind in ("no_failure", "inconclusive"):
        raise UsageError(f"run {sides.run.id} found nothing to report. See `bisect show`.")

    if sides.finding and sides.finding.evidence == "revision":
        raise UsageError(
            f"that finding of run {sides.run.id} is a commit of your own project. Choose torch's"
            " or a package's with --finding, or see `bisect show --format markdown`."
        )

    with revisit(sides.run, bad, with_secrets=False) as stored:
        if reduction and reduction.reduced and reduction.reduced.is_confirmed:
            print(_of_small_script(sides, stored, Path(reduction.output).name, reduction.reduced))
            return 0
        if stored.has_changed:
            raise UsageError(
                "the repro's files are no longer those that failed. Undo the edit, or run its"
                f" command again: {repeat.line(sides.run.argv)}"
            )
        packages = stored.packages()
        files, left_out = _files(stored, sides.test)
        commands = "\n".join(_commands(stored, packages, sides.test, "".join(files.values())))
        material = Material(files, left_out, commands, _versions(stored, packages))
        scrubber = stored.scrubber()
        for name, source in files.items():
            if name.endswith(".py"):
                scrubber.learn(source)
        print(render_issue(sides, material, scrubber))
    return 0


def _of_small_script(sides: Sides, stored: StoredProbe, name: str, reduced: Reduced) -> str:
    packages = stored.packages()
    pins = [*reduced.requires, *_pinned(_WITH_TORCH, packages)]
    commands = "\n".join([*_installing(stored.build, pins), reduced.command])
    material = Material(
        {name: reduced.script.strip("\n")}, [], commands, _versions(stored, packages)
    )
    return render_issue(without_own_code(sides, reduced), material, stored.scrubber())


def _pinned(names: Iterable[str], packages: dict[str, str]) -> list[str]:
    return [f"{name}=={packages[name]}" for name in names if name in packages]


def _installing(build: Build, pins: Iterable[str]) -> Iterator[str]:
    yield f"python{build.python} -m venv venv && . venv/bin/activate"
    yield shlex.join(["pip", "install", *_torch(build), *dict.fromkeys(pins), *build.pins])
    if build.patch or build.kind not in ("release", "nightly"):
        yield f"# The torch that fails is {build.name}, which may differ from the published one."


def _base(repro: Repro) -> Path:
    """The folder that a reader stands in."""
    script = repro.script
    return script.parent if script and not script.is_relative_to(repro.workdir) else repro.workdir


def _files(stored: StoredProbe, test: str) -> tuple[dict[str, str], list[str]]:
    """The repro's own script by its path, and the names of the other files that it needs."""
    repro, files = stored.repro, dict[str, str]()
    left_out = ["the rest of the project"] if repro.project else []  # which is not for strangers
    folders = [repro.workdir, repro.workdir / "src"]
    named = [repro.workdir / w.partition("::")[0] for c in stored.job.commands for w in c]
    if call := None if repro.script else python_call(stored.job.commands):
        named += entry_files(call, repro.workdir, [test] if test else [])
    entries = [p for p in (repro.script, *named) if p and os.path.isfile(p)]
    scripts = [repro.script] if repro.script else [p for p in entries if p.suffix in (".py", ".sh")]
    paths = {*scripts, *with_imports([p for p in scripts if p.suffix != ".sh"], folders)}
    if not repro.project:
        paths |= {repro.inputs.root / name for name in repro.inputs.files}
    for path in sorted(paths):
        name = os.path.relpath(path, _base(repro))
        if path in scripts[:1] and len(content := stored.file(path) or b"") <= LARGEST:
            files[name] = decode(content).strip("\n")
        else:
            left_out.append(path.name if name.startswith("..") else name)
    return files, list(dict.fromkeys(left_out))


def _commands(
    stored: StoredProbe, packages: dict[str, str], test: str, sources: str
) -> Iterator[str]:
    job, build = stored.job, stored.build
    repro = job.repro
    names = dict.fromkeys([*(need.name for need in repro.requires), *_WITH_TORCH])
    if build.packages:  # a lock does not say which of them the repro needs
        names = dict.fromkeys(n for n in packages if n != "torch" and not lockfile.is_runtime(n))
    yield from _installing(build, _pinned(names, packages))
    if repro.project and repro.project.install != "none":
        yield "pip install --no-deps ."
    yield from (shell_line([redact_words(words)]) for words in repro.setup)
    variables = (
        {**job.env, "BISECT_DEVICE": build.device} if "BISECT_DEVICE" in sources else job.env
    )
    shown = [f"{name}={shell_quoted(text)}" for name, text in redact_variables(variables).items()]
    shown += [f'{name}="{placeholder(name)}"' for name in repro.pass_env]
    script = os.path.relpath(repro.script, _base(repro)) if repro.script else ""
    launch = shell_line([redact_words(words) for words in launch_steps(job, script, test)])
    if "BISECT_OUT" in " ".join([sources, launch, *shown]):
        yield "export BISECT_OUT=$(mktemp -d)"
    if shown:
        yield f"export {' '.join(shown)}"
    yield launch


def _torch(build: Build) -> list[str]:
    """pip's words for it. An index of the user's own is no use to a reader."""
    if build.index and urlsplit(build.index).hostname == _PYTORCHS_INDEX:
        return [f"torch=={build.version}", "--extra-index-url", build.index]
    return [f"torch=={build.version.partition('+')[0]}"]


def _versions(stored: StoredProbe, packages: dict[str, str]) -> str:
    """What `collect_env` says there. It needs pip to list packages, so the lock does that."""
    build, said = stored.build, ""
    try:
        with stored.environment() as env:
            words = [str(env.python), "-m", "torch.utils.collect_env"]
            done = run(words, stored.variables(env), Path("/"), timeout=300)
            said = done.output[max(done.output.find("PyTorch version"), 0) :] if done.ok else ""
    except InfraError as error:
        output.remark(f"collect_env could not run: {error}")
    said = said.partition("Versions of relevant libraries:")[0].strip()
    said = said or f"PyTorch version: {build.version}\nPython version: {build.python}"
    wanted = {need.name for need in stored.repro.requires}
    relevant = (n for n in packages if n in wanted or re.search(r"torch|numpy|triton|nvidia", n))
    listed = "\n".join(f"[pip3] {name}=={packages[name]}" for name in relevant)
    return f"{said}\n\nVersions of relevant libraries:\n{listed}"
