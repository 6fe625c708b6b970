"""Which findings can be reduced, as far as is known without running anything."""

import re

from torchbisect.investigate import messages
from torchbisect.investigate.targets import is_cost
from torchbisect.model.plans import BUILT_IN, Job
from torchbisect.model.records import LOCATED, Finding
from torchbisect.probes.commands import python_call

PLAIN_TEST = re.compile(r"(?P<file>.+\.py)::(?:(?P<owner>\w+)::)?(?P<name>\w+)")


def objection(finding: Finding | None, job: Job, test: str) -> str | None:
    """Why it cannot be. With no finding, it is a failure of a matrix."""
    call = None if job.repro.script else python_call(job.commands)
    if not (job.repro.script or call):
        return messages.not_one_program(job.commands)
    if call and call.is_pytest and not PLAIN_TEST.fullmatch(test):
        return messages.not_a_plain_test(test)
    if finding is None:
        return None
    if finding.kind in ("no_failure", "inconclusive"):
        return messages.NOTHING_TO_REDUCE
    if finding.evidence == "revision":
        return messages.OWN_COMMIT_HAS_TWO_SIDES
    if (metric := finding.metric) and (metric.name in BUILT_IN or is_cost(metric.name)):
        return messages.cost_changes_with_cuts(metric.name)
    if finding.compared and not any(finding.compared.sides):
        return messages.NO_GOOD_SIDE
    diagnosis = finding.diagnosis
    mends = diagnosis.workarounds or diagnosis.compiler or finding.workaround or job.baseline
    return None if finding.kind in LOCATED or mends else messages.NO_GOOD_SIDE
