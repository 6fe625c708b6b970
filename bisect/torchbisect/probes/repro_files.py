"""What the prober needs from a repro's files, read once."""

import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from torchbisect.git.trees import Checkout, Snapshot
from torchbisect.model.errors import InfraError
from torchbisect.model.plans import Inputs, Repro
from torchbisect.plumbing.hashes import file_hash
from torchbisect.probes import shell_variables
from torchbisect.probes.commands import may_start_warm
from torchbisect.probes.warm_plan import command_plan, warm_plan, with_first_imports
from torchbisect_workers.blobs import Blobs, pack_files
from torchbisect_workers.orders import PythonCall, WarmPlan
from torchbisect_workers.revisions import LINK
from torchbisect_workers.types import RevisionFiles

MOST_READ = 2000  # files
MOST_PARSED = 50
LARGEST = 1 << 19


class ReproFiles:
    def __init__(self, repro: Repro, blobs: Blobs, checkout: Checkout | None = None) -> None:
        """With a `checkout`, it serves the probes that run one of its revisions."""
        self._repro, self._blobs, self._checkout = repro, blobs, checkout
        self._stamp = inputs_stamp(repro.inputs)
        self._plans: dict[str, WarmPlan | None] = {}
        self.root = repro.inputs.root
        if checkout:
            self.root = Path(os.path.commonpath([self.root, checkout.top]))
        self.workdir = os.path.relpath(repro.workdir, self.root)
        self.script = os.path.relpath(repro.script, self.root) if repro.script else None
        self._names = (
            [os.path.relpath(repro.inputs.root / n, self.root) for n in repro.inputs.files]
            if checkout
            else repro.inputs.files
        )

    @cached_property
    def script_folders(self) -> tuple[Path, ...]:
        """Those that the script may write in by way of `__file__`."""
        script, origin = self._repro.script, self._repro.origin
        files = (script, script and script.resolve(), origin and origin.path)
        return tuple(file.parent for file in files if file)

    @cached_property
    def warm(self) -> WarmPlan | None:
        if not self.script:
            return None
        modules = [name for name in self._names if name.endswith(".py")]
        if len(modules) > MOST_PARSED:
            return None  # a whole project, whose imports cannot be vouched for
        return warm_plan(self._read({self.script, *modules}))

    def may_start_warm(self, call: PythonCall | None) -> bool:
        """As far as is known without a command's sources, which a stored run never reads."""
        if self._checkout:  # a warm plan is read from today's files
            return False
        return self.warm is not None or (call is not None and may_start_warm(call))

    def plan(self, call: PythonCall | None, tests: tuple[str, ...]) -> WarmPlan | None:
        """All that a warm process is to import for the script, or for this command."""
        repro, files = self._repro, tuple(dict.fromkeys(t.partition("::")[0] for t in tests))
        key = ascii((call, files))
        if key not in self._plans and call:
            self._plans[key] = command_plan(call, repro.workdir, files)
        elif key not in self._plans and self.warm and repro.script:
            self._plans[key] = with_first_imports(self.warm, [repro.script], (), repro.workdir)
        return self._plans.get(key)

    @cached_property
    def variables(self) -> set[str]:
        code = [name for name in self._names if name.endswith((".py", ".sh"))]
        return shell_variables.mentioned(
            self._read({*filter(None, [self.script]), *code[:MOST_READ]})
        )

    @cached_property
    def bundle(self) -> str:
        names = set(self._names)
        if checkout := self._checkout:
            # Links are laid with each revision, and a sparse checkout lacks some files.
            paths = (checkout.top / name for name in self._bundled.files)
            plain = (path for path in paths if path.is_file() and not path.is_symlink())
            names.update(os.path.relpath(path, self.root) for path in plain)
        digest = pack_files(self.root, names, self._blobs)
        self.check_unchanged()
        if checkout and checkout.snapshot() is not self._bundled:
            raise InfraError(f"{checkout.top} changed while it was sent. Run the command again.")
        return digest

    @cached_property
    def _bundled(self) -> Snapshot:
        assert self._checkout
        return self._checkout.snapshot()

    def snapshot(self) -> Snapshot | None:
        return self._checkout.snapshot() if self._checkout else None

    def of_revision(self, tree: str, in_place: Snapshot | None) -> RevisionFiles:
        """How the tree differs from the checkout as it is here, or else from the bundle."""
        assert self._checkout
        base = (in_place or self._bundled).files
        if not in_place:  # a bundle has no links
            base = {name: entry for name, entry in base.items() if entry[0] != LINK}
        return self._checkout.differences(base, tree, self._repro.workdir)

    def check_unchanged(self) -> None:
        """Raise InfraError if a file was edited: its outcome must not get the old digest."""
        now = inputs_stamp(self._repro.inputs)
        if now != self._stamp:
            pairs = zip(self._repro.inputs.files, now, self._stamp, strict=True)
            name = next(name for name, after, before in pairs if after != before)
            raise InfraError(
                f"{self._repro.inputs.root / name} changed while {self._repro.name} ran, so its"
                " probes cannot be compared. Run the command again. If `setup` writes that file,"
                " list it in .gitignore."
            )

    def _read(self, names: set[str]) -> Iterator[bytes]:
        for name in sorted(names):
            path = self.root / name
            with suppress(OSError):
                if name == self.script or path.stat().st_size <= LARGEST:
                    yield path.read_bytes()


def inputs_stamp(inputs: Inputs) -> tuple[str | None, ...]:
    """Each file's hash, or None if it is gone. Only files whose `stat` changed are read."""
    stamp: list[str | None] = []
    for name in inputs.files:
        try:
            is_own = name not in inputs.of_revisions
            stamp.append(file_hash(os.path.join(inputs.root, name)) if is_own else "")
        except OSError:
            stamp.append(None)
    return tuple(stamp)
