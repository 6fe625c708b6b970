"""What a `bisect run` found, and the exit code that says so."""

from dataclasses import dataclass, field, replace
from typing import Literal

from torchbisect.failures import suites
from torchbisect.model.records import Finding, Pin, Result


@dataclass(frozen=True)
class Report:
    results: tuple[Result, ...] = ()
    findings: tuple[Finding, ...] = ()
    rules: dict[str, str] = field(default_factory=dict)  # `fails_when`, by "repro/signature id"
    notes: tuple[str, ...] = ()
    out_of_budget: bool = False
    pins: tuple[Pin, ...] = ()


def exit_code(report: Report, fail_on: Literal["any", "new"] = "any") -> int:
    """The run's exit code. A failure with no earlier outcome is new: nobody has been told of it."""
    # Under --patch the plain builds are only there to compare with.
    if patched := tuple(result for result in report.results if result.outcome.build.is_patched):
        report = replace(report, results=patched)
    statuses = {result.outcome.status for result in report.results}
    failures = (r for r in report.results if r.outcome.status == "fail" and not r.expected)
    if any(fail_on == "any" or result.change != "still" for result in failures):
        return 1
    # An old failure that keeps other tests from running may hide a new one.
    if "error" in statuses or any(suites.unrun(result.outcome) for result in report.results):
        return 3
    if not statuses & {"pass", "fail"}:
        return 1
    # Only a scheduled run, which fails on news alone, may leave cells for its next turn.
    return 3 if report.out_of_budget and fail_on == "any" else 0
