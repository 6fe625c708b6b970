"""What the first runs show before anything more is installed: a lack, or a --bad that passes."""

import re
from contextlib import suppress
from dataclasses import replace

from torchbisect.failures.changes import age
from torchbisect.failures.gpu_guards import why_nothing_was_tested
from torchbisect.failures.printed import output_of
from torchbisect.failures.remedies import WANTS_GPU, Remedy, remedy_for
from torchbisect.investigate import messages
from torchbisect.investigate.change import Found
from torchbisect.investigate.question import Question
from torchbisect.investigate.run_log import ProbeRun
from torchbisect.investigate.table import Table
from torchbisect.model.errors import InfraError
from torchbisect.model.plans import Job, Repro
from torchbisect.model.records import Finding, Outcome, Stop

MOST_READ = 50  # of the repro's files


class NeverStartsError(Exception):
    def __init__(self, finding: Finding) -> None:
        self.finding = finding


class Preflight:
    """Hears of each outcome in the first window."""

    def __init__(self, question: Question, table: Table) -> None:
        self.question, self.table = question, table
        self._jobs, self._named = question.subjects, question.failure
        table.on_arrival = self._heard
        self._lacks: dict[Job, dict[str, Remedy]] | None = {}  # None once any run got further
        self._later: list[str] | None = None  # the releases after a --bad that passes

    def _heard(self, run: ProbeRun) -> None:
        job, outcome = run.probe.job, run.outcome
        if job not in self._jobs:
            return
        if outcome.status in ("pass", "fail"):
            is_sought = self._named and self._named.find(outcome)
            got_far = any(test.status == "pass" for test in outcome.tests.values())
            remedy = None if is_sought or got_far else remedy_for(job, outcome.signatures)
            self._check_start(job, outcome, remedy)
            self._check_bad_end()
        elif outcome.reason == why_nothing_was_tested(job):
            flags = ("--on-cpu",) if job.repro.script else ()
            self._check_start(job, outcome, Remedy(outcome.reason, flags, "cuda|accelerator"))

    def advised(self, one: Found) -> Found:
        """The finding, with what to try next if it has located nothing."""
        finding = one.finding
        job = next((job for job in self._jobs if job.cell == finding.cell), self._jobs[0])
        remedy = remedy_for(job, filter(None, [finding.signature]))
        if finding.kind == "always_failing" and remedy:
            return one.noting(messages.may_not_reach_bug(remedy.why)).amended(remedy=remedy.flags)
        if finding.kind != "no_failure" or self.question.metric:
            return one
        if self._skips_without_gpu(job):
            return one.noting(messages.LACKS_A_GPU).amended(remedy=("--on-cpu",))
        if self._later and not finding.remedy:
            bad = self.table.labels[-1]
            offer = messages.if_the_bug_is_newer(bad, self._later)
            return one.noting(f"{offer}.").amended(remedy=("--good", bad, "--bad", self._later[-1]))
        return one

    def _skips_without_gpu(self, job: Job) -> bool:
        """Whether its last words are of a missing GPU. One that falls back prints more."""
        repro, last = job.repro, self.table.outcomes(job, self.table.size - 1)[:1]
        printed = [line.text for outcome in last if outcome.log for line in output_of(outcome)]
        may_rewrite = repro.script and not (repro.origin and repro.origin.on_cpu)
        return bool(may_rewrite) and any(map(WANTS_GPU.search, printed[-1:]))

    def _check_start(self, job: Job, outcome: Outcome, remedy: Remedy | None) -> None:
        if remedy is None or self._lacks is None:
            self._lacks = None
            return
        table, seen = self.table, self._lacks.setdefault(job, {})
        seen[outcome.build.label] = remedy
        # If the repro does not ask for it, the need may be the very regression.
        on_both_ends = {table.labels[0], table.labels[-1]} <= seen.keys()
        # A revision or a lock may itself have dropped what it asks for.
        is_own = not outcome.build.is_of_project and _says(job.repro, remedy.sign)
        if len(self._lacks) == len(self._jobs) and (on_both_ends or is_own):
            for probe in table.lab.pending():
                table.cancel(probe)
            stop = Stop("no_start", remedy.why)
            signature = next(iter(outcome.signatures), None)
            finding = Finding(job.repro.name, job.cell, "inconclusive", signature)
            raise NeverStartsError(replace(finding, stop=stop, remedy=remedy.flags))

    def _check_bad_end(self) -> None:
        table, last, options = self.table, self.table.size - 1, self.table.options
        is_asked = options.bad and options.find in (None, "regression") and not options.metric
        if self._later is not None or not is_asked or table.window.reversed:
            return
        if all({o.status for o in table.outcomes(job, last)} == {"pass"} for job in self._jobs):
            bad, self._later = table.window.builds[last], []
            with suppress(InfraError):
                releases = table.lab.catalog.releases() if bad.kind == "release" else []
                if not (options.package or bad.is_of_project):
                    self._later = [
                        b.label for b in releases if age(b) > age(bad) and not b.unavailable
                    ]
            table.say(messages.bad_end_passed(bad.label, self._later))


def _says(repro: Repro, regex: str) -> bool:
    names = [name for name in repro.inputs.files if name.endswith(".py")][:MOST_READ]
    for path in filter(None, (repro.script, *(repro.inputs.root / name for name in names))):
        with suppress(OSError):
            if re.search(regex, path.read_text(errors="replace")):
                return True
    return False
