"""Finds a repro's script, project and files on disk."""

import glob
import os
import re
import shlex
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from torchbisect.config import inputs
from torchbisect.config.document import Place, shown
from torchbisect.config.entries import ReproEntry
from torchbisect.config.inputs import untouched_leftovers
from torchbisect.config.loading import bundled_path, missing_file_advice
from torchbisect.git import checkout
from torchbisect.model.options import Selection
from torchbisect.model.plans import Inputs
from torchbisect.plumbing import imports
from torchbisect_workers.types import ProjectSpec, Words


@dataclass(frozen=True)
class ReproPaths:
    workdir: Path
    inputs: Inputs
    script: Path | None  # only a Python one
    launcher: Words  # runs a script in another language, as a command
    project: ProjectSpec | None
    checkout: Path | None
    project_commit: str | None


def locate(entry: ReproEntry, home: Path | None, *, by_revision: bool = False) -> ReproPaths:
    try:
        return _locate(entry, home, by_revision)
    except OSError as error:
        raise entry.place.error(f"cannot read {error.filename}: {error.strerror}.") from None


def runnable(entry: ReproEntry, selection: Selection, home: Path) -> ReproEntry:
    """The entry, with a copy in place of a script that Python cannot run here as it is."""
    try:
        script = _script(entry)
        if script is None or _launcher(script, entry.folder):
            if selection.on_cpu or selection.blocks:
                flag = "--on-cpu" if selection.on_cpu else "--block"
                raise Place(flag).error(f"{entry.name} is a command. Give its Python script.")
            return entry
        with script.open("rb") as file:
            is_plain = script.suffix == ".py" and not file.read(64).lstrip().startswith(b"{")
        if is_plain and not (selection.on_cpu or selection.blocks):
            return entry
        from torchbisect.config import pasted  # most scripts need none of it

        return pasted.prepared(entry, script, selection, home)
    except OSError as error:
        raise entry.place.error(f"cannot use {error.filename}: {error.strerror}.") from None


def _locate(entry: ReproEntry, home: Path | None, by_revision: bool) -> ReproPaths:
    section = entry.section
    workdir, project, files = (
        _project(entry, home) if section.project else (entry.folder, None, set())
    )
    script = _script(entry)
    launcher = _launcher(script, workdir) if script else ()
    _check_programs(entry, workdir)
    named = inputs.within_limits(_declared(entry), entry.place.at("files"))
    named.update(_mentioned(entry, workdir))
    if script and entry.origin:
        named.update(str(script.parent / name) for name in entry.origin.modules)
    python = {Path(file) for file in named if file.endswith(".py")}
    if script:
        named.add(str(script))
        python.update(() if launcher else (script,))
    modules = imports.with_imports(sorted(python), _import_folders(entry, workdir, script))
    files.update(named, map(str, modules))
    files -= _reports(entry, workdir)
    plain = script if not launcher else None
    anchor = script.parent if script else workdir
    original = entry.origin.path if entry.origin else script
    top = None
    if entry.folder != bundled_path().parent:  # which may lie in a venv in the user's checkout
        top = checkout.holding(*([original.parent] if original and not project else []), workdir)
    tracked = {str(top / name) for name in checkout.tracked(top)} if top and by_revision else ()
    return ReproPaths(
        workdir,
        inputs.collected(files, workdir, anchor, tracked),
        plain,
        launcher,
        project,
        top,
        checkout.commit(top) if top else None,
    )


def _path(entry: ReproEntry, text: str) -> Path:
    path = entry.folder / os.path.expanduser(text)
    if "\\" in text and not os.path.exists(path):  # written on Windows
        path = entry.folder / text.replace("\\", "/")
    return Path(os.path.normpath(path))


def _missing(what: str, path: Path, place: Place) -> Exception:
    return place.error(
        f"{what} {path} does not exist. {missing_file_advice(path)} "
        "Paths are relative to the config's folder."
    )


def _script(entry: ReproEntry) -> Path | None:
    if not entry.section.script:
        return None
    script, place = _path(entry, entry.section.script), entry.place.at("script")
    if os.path.isfile(script):
        return script
    if os.path.isfile(_path(entry, entry.section.script.split(" ")[0])):
        raise place.error("`script` is only the path. Put its arguments in `args`.")
    if os.path.isdir(script):
        raise place.error(f"the script {script} is a folder. Name a file in it.")
    raise _missing("the script", script, place)


def _launcher(script: Path, workdir: Path) -> Words:
    with script.open("rb") as file:
        first = file.readline(256).decode(errors="replace").strip()
    if script.suffix == ".py" or re.match(r"#!.*\b(python|uv\b)", first):
        return ()
    path = os.path.join(".", os.path.relpath(script, workdir))
    if first.startswith(("#!", "\x7fELF")) and os.access(script, os.X_OK):
        return (path,)
    if first.startswith("#!"):
        return (*first[2:].split(), path)
    return ("bash", path) if script.suffix in (".sh", ".bash") else ()


def _project(entry: ReproEntry, home: Path | None) -> tuple[Path, ProjectSpec, set[str]]:
    project, place = entry.section.project, entry.place.at("project")
    assert project
    folder = _path(entry, project.path)
    if not os.path.isdir(folder):
        raise _missing("the project's folder", folder, place)
    package = any((folder / name).exists() for name in ("pyproject.toml", "setup.py"))
    install = project.install or ("editable" if package else "none")
    if install != "none" and not package:
        raise place.error(
            f"{folder} has no pyproject.toml or setup.py to install. Write `install: none`."
        )
    listed = inputs.project_files(folder, untouched_leftovers(home, folder))
    # What the config says is in each probe's key already; a new `known` entry is no edit.
    files = inputs.within_limits(listed, place) - {str(entry.config_path), *_reports(entry, folder)}
    return folder, ProjectSpec(inputs.digest(files, folder), install), files


def _reports(entry: ReproEntry, workdir: Path) -> set[str]:
    """The JUnit files that earlier runs left, which are output wherever they lie."""
    paths = filter(None, (template.junit for template in entry.templates.values()))
    patterns = {re.sub(r"\{\w+\}", "*", path) for path in paths if "{out}" not in path}
    names = (n for p in patterns for n in glob.glob(p, root_dir=workdir, recursive=True))
    return {os.path.normpath(workdir / name) for name in names}


def _declared(entry: ReproEntry) -> Iterator[str]:
    for index, text in enumerate(entry.section.files):
        path = _path(entry, text)
        matches = (
            [text]
            if os.path.exists(path)
            else glob.glob(text, root_dir=entry.folder, recursive=True)
        )
        if not matches:
            raise _missing("the file", path, entry.place.at("files", index))
        for match in (_path(entry, name) for name in matches):
            if match.is_dir():
                yield from inputs.walk(match)
            elif match.is_file() and "__pycache__" not in match.parts:
                yield str(match)


def _mentioned(entry: ReproEntry, workdir: Path) -> Iterator[str]:
    """Local programs that the commands name, so that they reach other nodes even if undeclared."""
    templates = entry.templates.values()
    for words in (*entry.setup, *(words for each in templates for words in each.commands)):
        for index, word in enumerate(words):
            name = word.partition("::")[0]
            program = name.endswith((".py", ".sh")) or (index == 0 and "/" in name)
            path = os.path.normpath(workdir / name)
            if program and not os.path.isabs(name) and os.path.isfile(path):
                yield path


def _import_folders(entry: ReproEntry, workdir: Path, script: Path | None) -> list[Path]:
    paths = (each.env.get("PYTHONPATH", "") for each in entry.templates.values())
    folders = [os.path.normpath(workdir / part) for p in paths for part in p.split(":") if part]
    return [*([] if script else [workdir]), *map(Path, dict.fromkeys(folders))]


def _check_programs(entry: ReproEntry, workdir: Path) -> None:
    """Raise UsageError if a first command's local program or script cannot be started.

    It would otherwise look like a failure on every build.
    """
    if entry.setup:
        return  # it may make the program
    for template in entry.templates.values():
        words = template.commands[0] if template.commands else ("",)
        place = template.place.at("command")
        second = (
            words[1] if len(words) > 1 and words[0] in ("python", "python3", "bash", "sh") else ""
        )
        for name in (words[0] if "/" in words[0] else "", second):
            local = name and not re.search(r"^[-/]|\{", name)  # an absolute path may be a node's
            if local and not os.path.exists(workdir / name):
                raise place.error(
                    f"{shown(name)} does not exist in the working folder {workdir}. "
                    f"{missing_file_advice(workdir / name)}"
                )
        program = workdir / words[0]
        if os.path.isfile(program) and "/" not in words[0] and not shutil.which(words[0]):
            fix = f"python {words[0]}" if program.suffix == ".py" else f"./{words[0]}"
            raise place.error(f"{shown(words[0])} is not on PATH. Write `{fix}`.")
        if os.path.isfile(program) and "/" in words[0] and not os.access(program, os.X_OK):
            raise place.error(f"it is not executable. Run: chmod +x {shlex.quote(str(program))}")
