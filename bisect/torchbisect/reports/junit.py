"""A run as JUnit XML: a suite for each repro and build, a case for each cell, test or finding."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from datetime import datetime, timezone
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from torchbisect.failures import changes, suites
from torchbisect.model.records import Finding, Result, Run, Signature, Standing, cell_text
from torchbisect.model.text import defuse, excerpt, headline, number, one_line, plain
from torchbisect.plumbing.grouping import grouped
from torchbisect.reports.findings import finding_entry
from torchbisect.reports.outline import urls, words
from torchbisect.reports.summary import Summary

_COUNTS = {"failure": "failures", "error": "errors", "skipped": "skipped"}


def render_junit(run: Run, against: Run | None = None) -> str:
    summary = Summary(run, against)
    suites = [
        _suite(run, f"{repro} on {build}", [case for r in results for case in _cases(r, build)])
        for (repro, build), results in grouped(
            summary.run.results, lambda r: (r.repro, summary.grid.build_name(r))
        ).items()
    ]
    if run.findings:
        suites.append(_suite(run, "findings", [_finding(finding) for finding in run.findings]))
    if run.state != "finished" or not (run.findings or summary.tested or run.exit_code == 0):
        # Without this, CI would show a run that was cut short or tested nothing as green.
        case = _case("torchbisect", f"bisect {run.command}", 0)
        SubElement(case, "error", message=one_line(words(summary.verdict)))
        suites.append(_suite(run, "torchbisect", [case]))
    root = _totalled("testsuites", "torchbisect", [case for suite in suites for case in suite])
    root.extend(suites)
    indent(root)
    text = tostring(root, encoding="us-ascii").decode()
    return defuse(f'<?xml version="1.0" encoding="UTF-8"?>\n{text}\n')


def _suite(run: Run, name: str, cases: Sequence[Element]) -> Element:
    suite = _totalled("testsuite", one_line(name), cases)
    started = datetime.fromtimestamp(run.started, timezone.utc)
    suite.set("timestamp", started.strftime("%Y-%m-%dT%H:%M:%S"))
    suite.extend(cases)
    return suite


def _totalled(tag: str, name: str, cases: Sequence[Element]) -> Element:
    element = Element(tag, name=name, tests=str(len(cases)))
    for child, attribute in _COUNTS.items():
        element.set(attribute, str(sum(case.find(child) is not None for case in cases)))
    element.set("time", f"{sum(float(case.attrib['time']) for case in cases):.3f}")
    return element


def _case(repro: str, name: str, seconds: float) -> Element:
    return Element(
        "testcase", classname=one_line(repro), name=one_line(name), time=f"{seconds:.3f}"
    )


def _cases(result: Result, build: str) -> Iterator[Element]:
    """One for each test, and one for the cell if it has none or fails outside them."""
    outcome, name = result.outcome, f"{cell_text(result.cell)} [{build}]"
    if not outcome.tests:
        yield _result(result, name)
        return
    for id, test in outcome.tests.items():
        own = replace(suites.part(outcome, id), seconds=test.seconds, metrics={})
        own = own if test.status == "fail" else replace(own, log="")
        standing = vars(result.tests.get(id) or Standing())
        yield _result(replace(result, outcome=own, **standing), f"{id} {name}")
    if others := [s for test, _, s in changes.failures(result) if not test]:
        own = replace(suites.part(outcome, suites.OUTSIDE), seconds=0)
        worst = vars(min(others, key=lambda standing: standing.expected))
        yield _result(replace(result, outcome=own, **worst), name)


def _result(result: Result, name: str) -> Element:
    outcome = result.outcome
    case = _case(result.repro, name, outcome.seconds)
    first = outcome.signatures[0] if outcome.signatures else None
    said = headline(first) if first else one_line(outcome.reason, 400) or outcome.status
    if outcome.status == "fail" and result.expected:
        # As pytest reports an expected failure.
        SubElement(case, "skipped", message=one_line(f"known failure: {result.known or said}"))
    elif outcome.status == "fail":
        kind = one_line(first.type or first.kind) if first else "failure"
        SubElement(case, "failure", message=said, type=kind).text = _detail(outcome.signatures)
    elif outcome.status != "pass":
        tag = "skipped" if outcome.status == "skip" else "error"
        SubElement(case, tag, message=said).text = excerpt(outcome.reason, 100)
    lines = [f"{name}={number(value, 12)}" for name, value in outcome.metrics.items()]
    if result.change:
        lines.append(f"change: {result.change}")
    if result.known is not None and outcome.status == "pass":
        lines.append(f"known failure now passes: {result.known}")
    if outcome.log:
        lines.append(f"logs: {outcome.log}")
    if lines:
        SubElement(case, "system-out").text = plain("\n".join(lines))
    return case


def _detail(signatures: Iterable[Signature]) -> str:
    return "\n\n".join(
        (f"rank {', '.join(map(str, s.ranks))}:\n" if s.ranks else "")
        + excerpt(s.traceback or s.message, 100)
        for s in signatures
    )


def _finding(finding: Finding) -> Element:
    entry = finding_entry(finding)
    case = _case(finding.repro, f"{cell_text(finding.cell)} [search]", 0)
    lines = [
        " ".join([f"{fact.label}:", words(line), *urls(line)])
        for fact in (*entry.place, *entry.facts)
        for line in fact.lines
    ]
    if entry.printed:
        lines.append(entry.printed.text)
    if entry.repeat:
        lines.append(f"repeat: {entry.repeat}")
    lines += [f"next: {command}" for command in entry.next]
    title, text = one_line(words(entry.title)), plain("\n".join(lines))
    if finding.kind in ("fix", "no_failure"):
        SubElement(case, "system-out").text = f"{title}\n{text}"
    else:
        tag = "error" if finding.kind == "inconclusive" else "failure"
        SubElement(case, tag, message=title, type=finding.kind).text = text
    return case
