"""One finding on its way down. It always holds the deepest answer reached so far."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, get_args

from torchbisect.model.builds import Build, Prepare
from torchbisect.model.options import Level
from torchbisect.model.plans import Job, Probe
from torchbisect.model.protocols import Boundary, Context, Located, Side
from torchbisect.model.records import Finding, Outcome, Signature
from torchbisect.model.words import short

LEVELS: tuple[Level, ...] = get_args(Level)
SIDES: tuple[Side, Side] = ("before", "after")


def other(side: Side) -> Side:
    return "after" if side == "before" else "before"


def name(build: Build) -> str:
    return short(build.label)


@dataclass
class Narrowing:
    context: Context
    boundary: Boundary
    finding: Finding
    ends: dict[Side, Build]
    uncrossed: tuple[str, ...] = ()  # packages that changed too, and could not be ruled out

    def allows(self, level: Level) -> bool:
        return LEVELS.index(level) <= LEVELS.index(self.context.options.depth or "file")

    def update(self, **fields: Any) -> None:
        self.finding = replace(self.finding, **fields)

    def note(self, text: str) -> None:
        if text not in self.finding.notes:
            self.update(notes=(*self.finding.notes, text))

    def add_untested(self, labels: Iterable[str]) -> None:
        self.update(untested=tuple(dict.fromkeys([*self.finding.untested, *labels])))

    def say(self, text: str) -> None:
        self.context.progress.say(text)

    def sides(self, builds: Sequence[Build], *, cold: bool = False) -> list[Side | None]:
        cold = cold or self._runs_once()
        return self.boundary.sides([self._screened(build) for build in builds], cold=cold)

    def side(self, build: Build, *, cold: bool = False) -> Side | None:
        return self.sides([build], cold=cold)[0]

    def locate(self, builds: Sequence[Build], level: Level, prepare: Prepare) -> Located:
        located = self.boundary.locate(builds, level, lambda build: self._screened(prepare(build)))
        if located.before is not None:
            self.update(confidence=min(self.finding.confidence or 1.0, located.confidence))
        return located

    def outcome(self, build: Build) -> Outcome | None:
        ways = product((True, False), (False, True))
        probes = (Probe(self.boundary.job, build, cold=cold, alone=alone) for cold, alone in ways)
        return next(filter(None, map(self.context.prober.stored, probes)), None)

    def packages(self, build: Build) -> dict[str, str]:
        outcome = self.outcome(build)
        return self.context.prober.packages(outcome) if outcome else {}

    def _runs_once(self) -> bool:
        """One process on a build used once gains nothing from a warm start, which needs a check."""
        repeated = self.finding.failure_rate is not None or self.finding.metric is not None
        return not repeated and (self.boundary.job.ranks or 1) == 1

    def _screened(self, build: Build) -> Build:
        """A mix that does not import could pass for a failure that is only an exit code."""
        if not self._is_vague() or build.unavailable or not self._is_mix(build):
            return build
        if self._imports(build) or not all(map(self._imports, self.ends.values())):
            return build
        return replace(build, unavailable="torch does not import")

    def _is_mix(self, build: Build) -> bool:
        crossed = all(build.pins != end.pins for end in self.ends.values())
        return build not in self.ends.values() and bool(build.overlay or (build.pins and crossed))

    def _is_vague(self) -> bool:
        signatures = filter(None, (self.finding.signature, self.finding.signature_before))
        return bool(self.context.options.expect) or any(map(_says_little, signatures))

    def _imports(self, build: Build) -> bool:
        job = self.boundary.job
        command = ("python", "-c", "import torch")
        repro = replace(job.repro, script=None, metrics=(), parity=None)
        check = Job(repro, {}, max(job.timeout, 120), commands=(command,), env=job.env)
        return self.context.prober.run([Probe(check, build, cold=True)])[0].status == "pass"


def _says_little(signature: Signature) -> bool:
    return signature.kind in ("exit", "signal") or signature.type.endswith("CalledProcessError")
