"""Gives a script that `bisect reduce` has cut its file, its folders and its limits."""

import json
import shutil
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from torchbisect_workers.folders import View
from torchbisect_workers.inside.confinement import Limits
from torchbisect_workers.inside.rank import CONFINEMENT
from torchbisect_workers.orders import Candidate


@dataclass(frozen=True)
class Room:
    """Where one candidate runs. It may write in the two folders inside, and not in `..`."""

    candidate: Candidate
    root: Path  # short enough for a socket to lie in it
    workdir: Path  # the repro's own

    @property
    def folder(self) -> Path:
        return self.root.resolve() / "folder"

    @property
    def temporary(self) -> Path:
        return self.root.resolve() / "tmp"

    def write(self, name: str, view: View) -> Path:
        """Until it stands alone, it lies among links to the neighbours of the original."""
        shutil.rmtree(self.root, ignore_errors=True)
        for folder in (self.root, self.folder, self.temporary):
            folder.mkdir(mode=0o700)
        (self.folder / name).write_text(self.candidate.text, encoding="utf-8")
        if self.candidate.among is not None:
            for neighbour in Path(view.inward(str(self.workdir / self.candidate.among))).glob("*"):
                if neighbour.name != name:
                    (self.folder / neighbour.name).symlink_to(neighbour)
        return self.folder / name

    def confine(
        self, script: Path, scratch: Path, view: View, caches: Iterable[Path], passed: Sequence[str]
    ) -> None:
        """`passed` are the variables that only the user has."""

        def real(paths: Iterable[Path]) -> list[str]:
            return [view.inward(str(path.resolve())) for path in paths]

        is_alone = self.candidate.among is None
        users = [self.workdir, *(self.workdir / name for name in self.candidate.data)]
        limits: Limits = {
            "script": str(script),
            "own": real([self.folder, self.temporary, scratch, view.kept, *view.folders.private]),
            "shared": real(view.folders.shared),
            "caches": real([*caches, Path("/dev/shm")]),
            "temporary": str(self.temporary),
            "programs": list(self.candidate.programs or ()),
            "unreadable": real(users) if is_alone else [],
            "unset": list(passed) if is_alone else [],
        }
        (scratch / CONFINEMENT).write_text(json.dumps(limits))
