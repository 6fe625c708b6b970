"""One run of a probe: its order for a node, and its outcome from the reply."""

import os
import re
import time
from dataclasses import dataclass, field, replace
from pathlib import Path

from torchbisect.model.builds import Build
from torchbisect.model.plans import Probe
from torchbisect.model.records import Outcome, Status, cell_text
from torchbisect.probes import requirements
from torchbisect.probes.prefetcher import Stage
from torchbisect.probes.repro_files import ReproFiles
from torchbisect.probes.retry_policy import Caution
from torchbisect.probes.source_map import in_original
from torchbisect_workers.orders import Needs, ProbeOrder, ProbeReply, PythonCall
from torchbisect_workers.redact import redact, redact_variables
from torchbisect_workers.types import EnvSpec

# Two probes with the same slot are the same run, though their jobs may be different objects.
Slot = tuple[str, Build, int, bool, float]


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
    caution: Caution = Caution()  # noqa: RUF009 - it is immutable
    env: EnvSpec | None = None  # set once it has gone to the pool
    id: str = field(default_factory=new_id)  # of its latest launch
    started: float = 0.0  # when that went to the pool
    askers: dict[Probe, None] = field(default_factory=dict)  # the probes that wait for it

    @property
    def slot(self) -> Slot:
        probe = self.probe
        return self.recipe, probe.build, probe.attempt, probe.fresh, probe.job.timeout

    @property
    def stage(self) -> Stage:
        return self.probe.job.repro, self.probe.build

    def folder(self, logs: Path) -> Path:
        words = f"{self.probe.build.label[:20]} {cell_text(redact_variables(self.probe.job.cell))}"
        return logs / f"{self.id}-{re.sub(r'[^A-Za-z0-9.]+', '_', words.strip())[:80]}"

    def order(
        self, env: EnvSpec, session: str, home: Path, logs: Path, *, same_machine: bool
    ) -> ProbeOrder:
        job = self.probe.job
        # Probes that ran side by side would read each other's JUnit file, if it lies outside.
        shares_file = job.junit is not None and job.junit.startswith(("/", ".."))
        plan = (
            self.files.plan(self.call, job.tests) if self.warm and not self.caution.cold else None
        )
        if plan and self.package:  # it must be imported where the probe is watched
            plan = plan.without_libraries()
        return ProbeOrder(
            id=self.id,
            session=session,
            env=env,
            needs=replace(self.needs, alone=self.needs.alone or self.caution.alone or shares_file),
            timeout=job.timeout,
            torchrun=job.ranks is not None,
            workdir=self.files.workdir,
            script=self.files.script,
            commands=job.commands,
            variables=job.env,
            passed=self.passed,
            pass_env=job.repro.pass_env,
            warm=plan,
            package=self.package,
            record=job.record,
            root=job.repro.inputs.root if same_machine else None,
            folder=self.folder(logs) if same_machine else None,
            bundle=None if same_machine else self.files.bundle,
            call=self.call,
            tests=job.tests,
            tests_done=job.tests_done,
            junit=job.junit,
            private=self.files.script_folders,
            shared=(home,),
        )

    def unrun(self, status: Status, reason: str) -> Outcome:
        """An outcome with all that is known without running."""
        repro = self.probe.job.repro
        return Outcome(
            status,
            self.probe.build,
            reason=redact(reason),
            timeout=self.probe.job.timeout,
            machine=self.needs.machine or "",
            lock=requirements.digest(self.env) if self.env else "",
            inputs=repro.inputs.digest,
            project_commit=repro.project_commit,
            started=self.started,
            finished=time.time(),
        )

    def judged(self, reply: ProbeReply, logs: Path) -> Outcome:
        """The outcome that the node's reply and the logs amount to."""
        from torchbisect.failures.signatures import judge
        from torchbisect.failures.signatures.suite_verdict import suite_verdict
        from torchbisect_workers.transfer import unpack_folder

        folder, build = self.folder(logs), self.probe.build
        for archive in reply.archives:
            unpack_folder(archive, folder)
        job = self.probe.job
        whole = judge(reply.end, folder, job.repro.metrics)
        verdict = suite_verdict(whole, reply.end, folder, job.tests)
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
