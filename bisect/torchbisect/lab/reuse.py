"""When a stored outcome answers a probe."""

import os
from collections.abc import Mapping

from torchbisect.lab.shell import without_secrets
from torchbisect.plans import Probe
from torchbisect.records import Outcome
from torchbisect_workers.types import EnvSpec, digest_of


def recipe_of(probe: Probe, passed: Mapping[str, str], machine: str, warm: bool) -> str:
    """All that decides an outcome, apart from the environment."""
    job, repro = probe.job, probe.job.repro
    return digest_of(
        repro.inputs.digest,
        repro.script and ascii(os.path.relpath(repro.script, repro.workdir)),
        ascii((sorted(job.cell.items()), sorted(job.env.items()), job.commands)),
        ascii(sorted(without_secrets(passed).items())),
        [(metric.name, metric.regex) for metric in repro.metrics],
        (job.ranks, probe.build.device, machine),
        (warm, probe.cold, probe.alone),
    )


def key_of(recipe: str, env: EnvSpec) -> str:
    return digest_of(recipe, env.key)[:32]


def is_reusable(outcome: Outcome, probe: Probe, *, same_run: bool, rerun: bool) -> bool:
    if outcome.status == "error":
        return False
    if same_run:
        return True
    if rerun or probe.fresh or not probe.job.repro.inputs.declared:
        return False
    if any(signature.kind == "timeout" for signature in outcome.signatures):
        return probe.job.timeout <= outcome.timeout
    return outcome.seconds <= probe.job.timeout
