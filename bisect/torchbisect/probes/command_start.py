"""Finds the sources that a command's Python runs, and from them its warm plan."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

from torchbisect.plumbing.imports import module_files, with_imports
from torchbisect.probes.command_forms import pytest_paths
from torchbisect.probes.first_imports import first_imports, reaches_torch
from torchbisect.probes.warm_start import warm_plan
from torchbisect_workers.orders import PythonCall, WarmPlan

MOST_ENTRIES = 2000  # test files
DEFAULT_PORT = 29500


def command_plan(call: PythonCall, workdir: Path, tests: Sequence[str]) -> WarmPlan | None:
    """What a warm process should import for it. `tests` are those that it is to run, if not all."""
    folders = [workdir, workdir / "src"]
    entries = entry_files(call, workdir, tests)
    if not entries:  # an installed module, of which nothing is known
        return None
    try:
        sources = [path.read_bytes() for path in with_imports(entries, folders)]
    except OSError:
        return None
    # A warm rendezvous may get another port than a source that spells it out expects.
    port = call.torchrun and f":{call.torchrun.port or DEFAULT_PORT}".encode()
    if len(entries) > MOST_ENTRIES or any(port and port in source for source in sources):
        return None
    plan = warm_plan(sources, is_command=True)
    return plan and with_first_imports(plan, entries, folders, workdir)


def with_first_imports(
    plan: WarmPlan, entries: Sequence[Path], folders: Sequence[Path], workdir: Path
) -> WarmPlan | None:
    """None if anything runs before torch is imported, since a warm launch would reverse that."""
    found = first_imports(entries, folders)
    if not reaches_torch(found):
        return None
    return replace(plan, imports=tuple((n, os.path.relpath(file, workdir)) for n, file in found))


def entry_files(call: PythonCall, workdir: Path, tests: Sequence[str]) -> list[Path]:
    if call.is_pytest:
        named = [workdir / test.partition("::")[0] for test in tests]
        if not named or not all(map(os.path.isfile, named)):
            named = [workdir / path for path in pytest_paths(call) or ["."]]
        return list(dict.fromkeys(islice(_test_files(named, workdir), 10 * MOST_ENTRIES)))
    if call.kind == "script":
        return [workdir / call.target] if os.path.isfile(workdir / call.target) else []
    roots = (workdir, workdir / "src")
    return [path for root in roots for path in module_files(root, f"{call.target}.__main__")]


def _test_files(paths: Sequence[Path], workdir: Path) -> Iterator[Path]:
    """The files that pytest would import for these by default, each after its conftest.py."""
    for path in dict.fromkeys(paths):
        above = (up / "conftest.py" for up in path.parents[::-1] if up.is_relative_to(workdir))
        yield from filter(os.path.isfile, [*above, path])
        for parent, folders, names in os.walk(path):
            is_venv = "pyvenv.cfg" in names or "conda-meta" in folders
            folders[:] = [] if is_venv else sorted(name for name in folders if name[0] != ".")
            for name in sorted(names):
                is_test = name.startswith("test_") or name.endswith("_test.py")
                if name == "conftest.py" or (is_test and name.endswith(".py")):
                    yield Path(parent, name)
