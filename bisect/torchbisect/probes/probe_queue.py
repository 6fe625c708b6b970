"""The runs that are pending: each one's order and outcome, and who waits for it."""

import os
import re
import time
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from torchbisect.git.trees import Snapshot
from torchbisect.model.builds import Build
from torchbisect.model.plans import Job, Probe, Repro
from torchbisect.model.records import Outcome, Signature, Status, cell_text
from torchbisect.probes.environments import Stage
from torchbisect.probes.locks import lock_digest
from torchbisect.probes.repro_files import ReproFiles
from torchbisect.probes.retry_policy import Caution
from torchbisect_workers.blobs import unpack_folder
from torchbisect_workers.orders import Commands, Needs, ProbeOrder, ProbeReply, PythonCall, Script
from torchbisect_workers.redact import redact, redact_variables
from torchbisect_workers.types import EnvSpec

# Two probes with the same slot are the same run, though their jobs may be different objects.
Slot = tuple[str, Build, int, bool, float]
CANDIDATE = "repro.py"  # the name under which one runs


def new_id() -> str:
    return os.urandom(4).hex()


@dataclass(eq=False)
class PendingProbe:
    probe: Probe
    files: ReproFiles
    needs: Needs
    passed: dict[str, str]
    warm: bool  # whether it may be launched so
    recipe: str
    package: str | None = None
    call: PythonCall | None = None
    is_timed: bool = False  # then it pays for the compiler, as a run by hand does
    caution: Caution = Caution()  # noqa: RUF009 - it is immutable
    env: EnvSpec | None = None  # set once it has gone to the pool
    id: str = field(default_factory=new_id)  # of its latest launch
    started: float = 0.0  # when that went to the pool
    askers: dict[Probe, None] = field(default_factory=dict)  # the probes that wait for it
    snapshot: Snapshot | None = None  # of the checkout, which its revision was laid over
    overtaken: int = 0  # how often the user changed that while it ran

    @property
    def build(self) -> Build:
        build = self.repro.beside(self.probe.build)
        return build.with_lock(lock_digest(self.env)) if self.env else build

    @property
    def slot(self) -> Slot:
        probe = self.probe
        return self.recipe, probe.build, probe.attempt, probe.fresh, self.job.timeout

    @property
    def job(self) -> Job:
        return self.probe.job

    @property
    def repro(self) -> Repro:
        return self.job.repro

    @property
    def stage(self) -> Stage:
        return self.repro, self.probe.build

    def folder(self, logs: Path) -> Path:
        words = f"{self.probe.build.label[:20]} {cell_text(redact_variables(self.job.cell))}"
        return logs / f"{self.id}-{re.sub(r'[^A-Za-z0-9.]+', '_', words.strip())[:80]}"

    def order(
        self, env: EnvSpec, session: str, home: Path, logs: Path, *, same_machine: bool
    ) -> ProbeOrder:
        job = self.job
        # Probes that ran side by side would read each other's JUnit file, if it lies outside.
        shares_file = job.junit is not None and job.junit.startswith(("/", ".."))
        alone = self.needs.alone or self.caution.alone or shares_file
        plan = None
        if self.warm and not self.caution.cold:
            plan = job.candidate.warm if job.candidate else self.files.plan(self.call, job.tests)
        if plan and self.package:  # it must be imported where the probe is watched
            plan = plan.without_libraries()
        revision, packages = self.build.revision, self.build.packages
        if revision:
            self.snapshot = self.files.snapshot() if same_machine else None
            env = replace(env, revision=self.files.of_revision(revision.tree, self.snapshot))
        return ProbeOrder(
            id=self.id,
            session=session,
            env=env,
            needs=replace(self.needs, alone=alone, free_device=self.caution.free_device),
            timeout=job.timeout,
            workdir=self.files.workdir,
            program=self._program(),
            variables=job.env,
            passed=self.passed,
            pass_env=job.repro.pass_env,
            warm=plan,
            package=self.package,
            record=job.record,
            reuse="nothing" if self.is_timed else "kernels",
            root=self.files.root if same_machine else None,
            folder=self.folder(logs) if same_machine else None,
            bundle=None if same_machine else self.files.bundle,
            private=self.files.script_folders,
            shared=(home,),
            import_folders=packages.import_folders if packages else (),
        )

    def _program(self) -> Script | Commands:
        job = self.job
        if job.candidate:
            return Script(CANDIDATE, torchrun=job.ranks is not None, candidate=job.candidate)
        if self.files.script:
            args = job.commands[0] if job.commands else ()
            return Script(self.files.script, args, torchrun=job.ranks is not None)
        return Commands(job.commands, self.call, job.tests, job.tests_done, job.junit)

    def unrun(self, status: Status, reason: str) -> Outcome:
        """An outcome with all that is known without running."""
        repro, build = self.repro, self.build
        return Outcome(
            status,
            build,
            reason=redact(reason),
            timeout=self.job.timeout,
            machine=self.needs.machine or "",
            lock=lock_digest(self.env) if self.env else "",
            inputs=repro.inputs.digest,
            project_commit=build.revision.commit if build.revision else repro.project_commit,
            started=self.started,
            finished=time.time(),
        )

    def judged(self, reply: ProbeReply, logs: Path) -> Outcome:
        """The outcome that the node's reply and the logs amount to."""
        # Slow to import, and a stored run judges nothing.
        from torchbisect.failures.gpu_guards import why_nothing_was_tested
        from torchbisect.failures.signatures.verdict import Verdict, judge, suite_verdict

        folder, build = self.folder(logs), self.build
        for archive in reply.archives:
            unpack_folder(archive, folder)
        job = self.job
        whole = judge(reply.end, folder, () if job.candidate else job.repro.metrics)
        verdict = suite_verdict(whole, reply.end, folder, job.tests)
        may_need_gpu = verdict.status == "pass" and build.device == "cpu" and not verdict.tests
        if may_need_gpu and not job.candidate and (why := why_nothing_was_tested(job)):
            verdict = Verdict("error", reason=why)
        return replace(
            self.unrun(verdict.status, verdict.reason),
            build=replace(
                build,
                version=reply.torch_version,
                variant=reply.variant or build.variant,
                commit=build.commit or reply.commit,
            ),
            signatures=tuple(in_original(each, job.repro) for each in verdict.signatures),
            metrics=verdict.metrics,
            series=whole.series,
            units=whole.units,
            seconds=round(reply.end.seconds, 3),
            log=str(folder),
            launcher=reply.end.launcher,
            node=reply.node,
            tests=verdict.tests,
            torch_needs=reply.torch_needs,
            cpu_seconds=reply.end.cpu_seconds,
            read_outside=reply.end.read_outside,
            left_outside=reply.end.left_outside,
        )


class WaitingList:
    """A probe waits for its own run and its baseline's, and several probes may share one run."""

    def __init__(self) -> None:
        self.outcomes: dict[Slot, Outcome] = {}  # of every run that has ended
        self._needs: dict[Probe, Sequence[Slot]] = {}  # until the answer is taken
        self._answered: dict[Probe, None] = {}  # in order of arrival
        self._runs: dict[Slot, PendingProbe] = {}
        self._by_id: dict[str, PendingProbe] = {}
        self._by_stage: dict[Stage, dict[str, PendingProbe]] = {}

    @property
    def probes(self) -> list[Probe]:
        return list(self._needs)

    @property
    def answered(self) -> list[Probe]:
        return list(self._answered)

    @property
    def running(self) -> int:
        return len(self._runs)

    def has(self, probe: Probe) -> bool:
        return probe in self._needs

    def is_answered(self, probe: Probe) -> bool:
        return probe in self._answered

    def is_blocked(self) -> bool:
        """Whether some probe waits, and none has its answer."""
        return bool(self._needs) and not self._answered

    def knows(self, slot: Slot) -> bool:
        """Whether that run has ended or is on its way."""
        return slot in self.outcomes or slot in self._runs

    def by_id(self, id: str) -> PendingProbe | None:
        return self._by_id.get(id)

    def by_stage(self, stage: Stage) -> list[PendingProbe]:
        """The runs that need this environment."""
        return list(self._by_stage.get(stage, {}).values())

    def of_repro(self, repro: Repro) -> list[PendingProbe]:
        return [run for run in self._runs.values() if run.repro is repro]

    def renumber(self, run: PendingProbe) -> None:
        """Give the run a new ID, so that a reply to its earlier launch is not taken for its own."""
        del self._by_id[run.id], self._by_stage[run.stage][run.id]
        run.id = new_id()
        self._by_id[run.id] = self._by_stage[run.stage][run.id] = run

    def needs_stage(self, stage: Stage) -> bool:
        return stage in self._by_stage

    def add(self, probe: Probe, slots: Sequence[Slot], new: Iterable[PendingProbe]) -> None:
        """Let the probe wait for these slots. `new` are the runs of those that are not known."""
        for run in new:
            self._runs[run.slot] = self._by_id[run.id] = run
            self._by_stage.setdefault(run.stage, {})[run.id] = run
        self._needs[probe] = slots
        for slot in slots:
            if slot in self._runs:
                self._runs[slot].askers[probe] = None
        self._check(probe)

    def settle(self, slot: Slot, outcome: Outcome) -> None:
        self.outcomes[slot] = outcome
        if run := self._runs.get(slot):
            self._forget(run)
            for probe in run.askers:
                self._check(probe)

    def slot_of(self, probe: Probe) -> Slot:
        """The slot of the probe's own run."""
        return self._needs[probe][0]

    def outcomes_of(self, probe: Probe) -> list[Outcome]:
        """An answered probe's own outcome, and then its baseline's if it has one."""
        return [self.outcomes[slot] for slot in self._needs[probe]]

    def remove(self, probe: Probe) -> list[PendingProbe]:
        """Take the probe off the list. Returns the runs that nothing waits for any more."""
        self._answered.pop(probe, None)
        runs = [self._runs[slot] for slot in self._needs.pop(probe, ()) if slot in self._runs]
        for run in runs:
            del run.askers[probe]
            if not run.askers:
                self._forget(run)
        return [run for run in runs if not run.askers]

    def _check(self, probe: Probe) -> None:
        if all(slot in self.outcomes for slot in self._needs[probe]):
            self._answered[probe] = None

    def _forget(self, run: PendingProbe) -> None:
        del self._runs[run.slot], self._by_id[run.id], self._by_stage[run.stage][run.id]
        if not self._by_stage[run.stage]:
            del self._by_stage[run.stage]


# Tells a copy's failure in terms of the notebook, issue or script that it was made from.


def in_original(signature: Signature, repro: Repro) -> Signature:
    origin, script = repro.origin, repro.script
    if origin is None or script is None:
        return signature

    def frame(found: re.Match[str]) -> str:
        line = int(found[1])
        if cell := bisect_left(origin.cells, line):
            return f'File "{origin.path}", cell {cell}, line {line - origin.cells[cell - 1]}'
        return f'File "{origin.path}", line {line}'

    copy = re.escape(f"/{script.parent.name}/{script.name}")
    lines = (each.line for each in signature.frames if each.file == script.name)
    return replace(
        signature,
        traceback=re.sub(rf'File "[^"]*{copy}", line (\d+)', frame, signature.traceback),
        notebook_cell=bisect_left(origin.cells, next(lines, 0)) or None,
    )
