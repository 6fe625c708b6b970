"""The Python program behind a job: where it starts, what it is given, and its own modules."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import yaml

from torchbisect.investigate import messages
from torchbisect.investigate.reduction.scope import PLAIN_TEST
from torchbisect.model.errors import UsageError
from torchbisect.model.plans import Job
from torchbisect.plumbing.decoding import decode
from torchbisect.plumbing.imports import module_files
from torchbisect.probes.commands import python_call
from torchbisect.reduce.facts import are_settings
from torchbisect.reduce.gather import MAIN, Source
from torchbisect.reduce.script import OUTPUT, Invocation
from torchbisect_workers.inside.values import NAME
from torchbisect_workers.redact import redact
from torchbisect_workers.types import OUT_MARK

Read = Callable[[Path], bytes | None]

LARGEST_SETTINGS = 50_000  # bytes
_SETTINGS = (".toml", ".ini", ".cfg", ".yaml", ".yml", ".json")


@dataclass(frozen=True)
class Program:
    main: Source
    start: str  # Python that runs it as its command does
    import_folder: str  # the first on its path, from the working folder

    @property
    def folder(self) -> str:
        return os.path.dirname(self.main.path) or "."

    def surveying(self, arguments: Sequence[str]) -> str:
        """A script that runs the program as it is, and tells which modules that imports."""
        return (
            f"import os, runpy, sys\nsys.argv[1:] = {list(arguments)!r}\n"
            f"sys.path[0] = os.path.abspath({self.import_folder!r})\n"
            f"{NAME}.survey()\n{self.start}\n"
        )


def program_of(job: Job, test: str, read: Read) -> Program:
    """The job is one Python program. Raises UsageError if that has no file of the user's."""
    repro, workdir = job.repro, job.repro.workdir
    call = None if repro.script else python_call(job.commands)
    if call is None:
        assert repro.script
        path = repro.script.resolve()
    elif call.is_pytest:
        return _of_test(test, workdir)
    elif call.kind == "script":
        path = workdir / call.target
    else:
        return _of_module(call.target, workdir, read)
    name = os.path.relpath(path, workdir)
    start = f"runpy.run_path({name!r}, run_name={MAIN!r})"
    return Program(Source(name, read(path) or b""), start, os.path.dirname(name) or ".")


def _of_module(module: str, workdir: Path, read: Read) -> Program:
    for name in (f"{module}.{MAIN}", module):
        if path := _file_of(name, workdir):
            source = Source(
                os.path.relpath(path, workdir), read(path) or b"", name.rpartition(".")[0]
            )
            start = f"runpy.run_module({module!r}, run_name={MAIN!r}, alter_sys=True)"
            return Program(source, start, ".")
    raise UsageError(messages.not_own_module(module))


def _of_test(test: str, workdir: Path) -> Program:
    """One that takes no fixture is only a function to call."""
    found = PLAIN_TEST.fullmatch(test)
    assert found
    path = workdir / found["file"]
    top = next(up for up in path.parents if not (up / "__init__.py").exists())
    module = ".".join(path.relative_to(top).with_suffix("").parts)
    owner, name = found["owner"], found["name"]
    text = f"from {module} import {owner or name}\n{name}()"
    if owner:
        text = (
            f"from {module} import {owner}\ncase = {owner}()\n"
            f"if hasattr(case, 'setUp'):\n    case.setUp()\ncase.{name}()"
        )
    start = f"sys.path.insert(0, os.path.abspath({os.path.relpath(top, workdir)!r}))\n{text}"
    return Program(Source(found["file"], text.encode()), start, ".")


def _file_of(module: str, workdir: Path) -> Path | None:
    tail = module.split(".")
    paths = (path for root in (workdir, workdir / "src") for path in module_files(root, module))
    return next(
        (p for p in paths if tail[-1] == (p.parent.name if p.stem == "__init__" else p.stem)), None
    )


def invocation_of(job: Job, inherited: dict[str, str]) -> Invocation:
    """`inherited` are the user's own variables that may matter."""
    call = None if job.repro.script else python_call(job.commands)
    arguments, variables, ranks = next(iter(job.commands), ()), inherited | job.env, job.ranks
    if call:
        arguments, variables = () if call.is_pytest else call.args, variables | call.variables
        ranks = call.torchrun.ranks if call.torchrun else None
    here = {name: text.replace(OUT_MARK, OUTPUT) for name, text in variables.items()}
    return Invocation([word.replace(OUT_MARK, OUTPUT) for word in arguments], here, ranks)


def own_sources(
    job: Job, imported: Iterable[Sequence[str]], read: Read, under_test: str | None
) -> dict[str, Source]:
    """By name, of the modules that a run imported from these files."""
    workdir, project, found = job.repro.workdir, job.repro.project, {}
    is_copied = project is not None and project.install not in ("none", "editable")
    theirs = ("torch", "torchgen", "functorch", (under_test or "").replace("-", "_"))
    for name, file in imported:
        path: Path | None = Path(os.path.normpath(workdir / file))
        if name.partition(".")[0] in theirs:  # these may lie in a checkout, as an interpreter's do
            continue
        if "-packages/" in file:
            path = _file_of(name, workdir) if is_copied else None
        if path and name not in (MAIN, "__mp_main__") and (text := read(path)) is not None:
            package = name if path.stem == "__init__" else name.rpartition(".")[0]
            found[name] = Source(os.path.relpath(path, workdir), text, package)
    return found


def settings_among(files: Iterable[Path], read: Read) -> Iterator[str]:
    """The text of those that hold options, and no data, without their secrets."""
    for path in files:
        with suppress(OSError, yaml.YAMLError):
            if (
                suffix := path.suffix.lower()
            ) in _SETTINGS and path.stat().st_size <= LARGEST_SETTINGS:
                text = decode(read(path) or b"")
                may_be_data = suffix in (".yaml", ".yml", ".json")
                if not may_be_data or are_settings(yaml.safe_load(text.expandtabs())):
                    yield redact(text)
