"""Gives a script that `bisect reduce` has cut its file, its folder and its limits."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path

from torchbisect_workers.folders import View
from torchbisect_workers.inside.confinement import Limits
from torchbisect_workers.inside.rank import CONFINEMENT
from torchbisect_workers.orders import Candidate


def folder_in(scratch: Path) -> Path:
    return scratch.resolve() / "folder"


def write(candidate: Candidate, path: Path, workdir: Path) -> None:
    """Until it stands alone, it lies among links to the neighbours of the original."""
    path.parent.mkdir(exist_ok=True)
    path.write_text(candidate.text, encoding="utf-8")
    if candidate.among is not None:
        for neighbour in (workdir / candidate.among).glob("*"):
            if neighbour.name != path.name:
                (path.parent / neighbour.name).symlink_to(neighbour)


def confine(
    script: Path, programs: Sequence[str], view: View, caches: Iterable[Path], temporary: Path
) -> None:
    scratch = script.parent.parent

    def real(paths: Iterable[Path]) -> list[str]:
        return [view.inward(str(path.resolve())) for path in paths]

    limits: Limits = {
        "script": str(script),
        "own": real([scratch, view.kept, temporary, *view.folders.private]),
        "shared": real(view.folders.shared),
        "caches": real([*caches, Path("/dev/shm")]),
        "temporary": str(temporary),
        "programs": list(programs),
    }
    (scratch / CONFINEMENT).write_text(json.dumps(limits))
