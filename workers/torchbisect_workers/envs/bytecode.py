"""Gives a new environment bytecode for the modules that another one has imported."""

import os
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from torchbisect_workers.envs.commands import run
from torchbisect_workers.machine import usable_cpus

FEWEST_EACH = 50  # modules, under which a process is not worth its start


def inherit(site: Path, sibling: Path) -> list[str]:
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
