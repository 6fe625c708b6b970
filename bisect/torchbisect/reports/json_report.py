"""The JSON document. Every key here is public for ever, so each is named on purpose."""

import json
import math
import re
from collections.abc import Mapping
from functools import lru_cache

import msgspec

from torchbisect.model.builds import Build
from torchbisect.model.records import (
    Compared,
    Culprit,
    Diagnosis,
    Finding,
    InCompiler,
    Location,
    Parting,
    Reduction,
    Result,
    Run,
    Signature,
    Standing,
)
from torchbisect.model.text import timestamp
from torchbisect_workers.redact import redact, redact_variables

SCHEMA = 1
_SURROGATE = re.compile("[\ud800-\udfff]")

Object = dict[str, object]


def dumps(document: Mapping[str, object]) -> str:
    """Strict JSON in ASCII, with no credentials, that is safe to print in a CI log.

    Every JSON document that a command prints is written here.
    """
    text = json.dumps(_strict({"schema": SCHEMA, **document}), allow_nan=False)
    # json's own indenting is pure Python, and takes several times the time and memory.
    return msgspec.json.format(text, indent=2).replace("##", "#\\u0023") + "\n"


def _strict(value: object) -> object:
    if isinstance(value, str):
        return _string(value)
    if isinstance(value, dict):
        if isinstance(cell := value.get("cell"), dict):  # an axis's name can say it is a secret
            value = {**value, "cell": redact_variables(cell)}
        return {_string(key): _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return value


@lru_cache(maxsize=1024)
def _string(text: str) -> str:
    return redact(_SURROGATE.sub("\ufffd", text))


def render_json(run: Run, against: Run | None = None) -> str:
    document: Object = {
        "id": run.id,
        "command": run.command,
        "state": run.state,
        "exit_code": run.exit_code,
        "started": timestamp(run),
        "seconds": round(run.seconds, 3),
        "probes": run.probes,
        "findings": [finding_object(finding) for finding in run.findings],
        "results": [_result(result) for result in run.results],
        "left_out": [{"repro": x.repro, "cell": x.cell, "reason": x.reason} for x in run.left_out],
        "notes": run.notes,
        "upgrade": _upgrade(run),
        "reduction": run.reduction and _reduction(run.reduction),
        "pins": [
            {
                "repro": pin.repro,
                "torch": pin.torch,
                "package": pin.package,
                "asked": pin.asked or None,
                "installed": pin.installed,
                "replaced": pin.replaced,
                "needs": pin.needs or None,
            }
            for pin in run.pins
        ],
    }
    if against:
        document["against"] = _against(run, against)
    return dumps(document)


def _reduction(reduction: Reduction) -> Object:
    reduced = reduction.reduced
    return {
        "run": reduction.run,
        "finding": reduction.finding,
        "output": reduced and reduction.output,
        "script": reduced and reduced.script,
        "lines": reduced and reduction.lines,
        "lines_before": reduced and reduction.lines_before,
        "command": reduced and reduced.command,
        "seen": reduced and reduced.seen,
        "fails": reduced.fails if reduced else (),
        "passes": reduced.passes if reduced else (),
        "requires": reduced.requires if reduced else (),
        "alone": bool(reduced and reduced.is_alone),
        "confirmed": bool(reduced and reduced.is_confirmed),
        "next": reduction.next,
    }


def build_object(build: Build | None) -> Object | None:
    if build is None:
        return None
    return {
        "version": build.version,
        "variant": build.variant,
        "commit": build.commit,
        "python": build.python,
        "device": build.device,
    }


def signature_object(signature: Signature | None) -> Object | None:
    if signature is None:
        return None
    return {
        "id": signature.id,
        "kind": signature.kind,
        "type": signature.type,
        "message": signature.message,
        "ranks": list(signature.ranks),
        "notebook_cell": signature.notebook_cell,
    }


def _result(result: Result) -> Object:
    outcome = result.outcome
    signatures = [signature_object(signature) for signature in outcome.signatures]
    return {
        "repro": result.repro,
        "torch": outcome.build.label,
        "build": build_object(outcome.build),
        "cell": result.cell,
        "status": outcome.status,
        "signatures": signatures,
        "signature": signatures[0] if signatures else None,
        "reason": outcome.reason or None,
        "expected": result.expected,
        "known": result.known,
        "change": result.change,
        "previous": result.previous,
        "metrics": outcome.metrics,
        "moved": result.moved,
        "seconds": round(outcome.seconds, 3),
        "cached": outcome.cached,
        "log": outcome.log or None,
        "launcher": outcome.launcher if outcome.log else None,
        "node": outcome.node or None,
        "machine": outcome.machine or None,
        "cpu_seconds": round(outcome.cpu_seconds, 3) or None,
        "tests": [_test(result, id) for id in outcome.tests],
    }


def _test(result: Result, id: str) -> Object:
    test, standing = result.outcome.tests[id], result.tests.get(id) or Standing()
    signatures = [signature_object(signature) for signature in test.signatures]
    return {
        "id": id,
        "status": test.status,
        "signature": signatures[0] if signatures else None,
        "signatures": signatures,
        "reason": test.reason or None,
        "change": standing.change,
        "expected": standing.expected,
        "known": standing.known,
        "seconds": test.seconds,
    }


def _upgrade(run: Run) -> Object | None:
    if len({(r.build.label, r.build.wheel, r.build.interpreter) for r in run.results}) < 2:
        return None
    from torchbisect.reports.grid import Grid
    from torchbisect.reports.upgrade import Upgrade

    upgrade = Upgrade(Grid(run))
    builds = [
        {
            "torch": step.build,
            "new": [
                {
                    "repro": each.result.repro,
                    "cell": each.result.cell,
                    "test": each.test or None,
                    "signature": signature_object(each.signature),
                }
                for each in step.new
            ],
            "fixed": step.fixed,
            "untested": step.untested,
        }
        for step in upgrade.steps
    ]
    metrics = [
        {"repro": row.repro, "cell": row.cell, "name": row.name, "values": row.values}
        for row in upgrade.metrics
    ]
    if not builds:
        return None
    return {
        "base": upgrade.builds[0],
        "newest_safe": upgrade.newest_safe,
        "builds": builds,
        "metrics": metrics,
    }


def finding_object(finding: Finding) -> Object:
    metric = finding.metric
    return {
        "repro": finding.repro,
        "cell": finding.cell,
        "cells": finding.cells or [finding.cell],
        "tests": finding.tests,
        "kind": finding.kind,
        "cause": finding.cause,
        "package": finding.package,
        "level": finding.level,
        "signature": signature_object(finding.signature),
        "signature_before": signature_object(finding.signature_before),
        "before": finding.before,
        "after": finding.after,
        "before_build": build_object(finding.before_build),
        "after_build": build_object(finding.after_build),
        "searched_to": build_object(finding.searched_to),
        "package_changes": finding.package_changes,
        "related": [{"how": x.how, "package": x.name, "at": x.at} for x in finding.related],
        "untested": finding.untested,
        "printed": [{"before": old or None, "after": new or None} for old, new in finding.printed],
        "remedy": finding.remedy,
        "next": finding.next,
        "fixed_in": finding.fixed_in,
        "still_in": finding.still_in,
        "commit_range": finding.commit_range,
        "compare_url": finding.compare_url,
        "culprit": _culprit(finding.culprit),
        "candidates": finding.candidates,
        "suspects": [{**_location(place), "why": place.why} for place in finding.suspects],
        "parting": finding.parting and _parting(finding.parting),
        "compared": finding.compared and _compared(finding.compared),
        "evidence": finding.evidence,
        "fails_when": finding.fails_when,
        "workaround": finding.workaround,
        **_diagnosis(finding.diagnosis),
        "layer": finding.layer,
        "metric": metric
        and {
            "name": metric.name,
            "before": metric.before,
            "after": metric.after,
            "noise": metric.noise,
        },
        "failure_rate": finding.failure_rate,
        "confidence": finding.confidence,
        "trail": [
            {"torch": step.label, "level": step.level, "probes": step.probes}
            for step in finding.trail
            if step.probes
        ],
        "stop_code": finding.stop.code,
        "stopped_because": finding.stop.text,
        "notes": finding.notes,
        "repeat": finding.repeat or None,
    }


def _diagnosis(diagnosis: Diagnosis) -> Object:
    workarounds = [
        {
            "kind": each.kind,
            "text": each.text,
            "cells": each.cells,
            "replaces": each.replaces,
            "slowdown": each.slowdown,
        }
        for each in diagnosis.workarounds
    ]
    return {
        "workarounds": workarounds,
        "least_cell": diagnosis.least_cell,
        "needed_axes": diagnosis.needed_axes,
        "compiler": diagnosis.compiler and _compiler(diagnosis.compiler),
        "backport": _culprit(diagnosis.backport),
        "ruled_out": diagnosis.ruled_out,
    }


def _compiler(compiler: InCompiler) -> Object:
    places = [
        {
            "step": step.name,
            **_location(step.place or Location("")),
            "job_lines": [{"file": frame.file, "line": frame.line} for frame in step.frames],
        }
        for step in compiler.steps
    ]
    return {
        "stage": compiler.stage,
        "steps": [step.name for step in compiler.steps],
        "places": places,
        "other_steps": [step.name for step in compiler.other_steps],
        "by_fusion": [step.name for step in compiler.by_fusion],
    }


def _parting(parting: Parting) -> Object:
    place = parting.tensor
    frame = place.frames[0] if place and place.frames else None
    return {
        "kind": parting.kind,
        "where": parting.where,
        "before": parting.before,
        "after": parting.after,
        "step": place and place.step,
        "phase": place and place.phase,
        "name": place and place.name,
        "operator": place and place.operator,
        "file": frame and frame.file,
        "line": frame and frame.line,
        "relative": place and place.relative,
        "noise": place and place.noise,
        "factor": place and place.factor,
    }


def _compared(compared: Compared) -> Object:
    return {
        "good_cell": redact_variables(compared.good_cell),
        "steps": compared.steps,
        "tensors": compared.tensors,
        "closest": compared.closest,
        "left_out": [{"reason": why, "names": names} for why, names in compared.left_out],
    }


def _culprit(culprit: Culprit | None) -> Object | None:
    if culprit is None:
        return None
    return {
        "commit": culprit.commit,
        "subject": culprit.subject,
        "pr": culprit.pr,
        "files": culprit.files,
        "url": culprit.url,
        "diff": culprit.diff,
        "proof": culprit.proof,
        "locations": list(map(_location, culprit.locations)),
        "context": culprit.context,
        "applies_to": culprit.applies_to,
        "blame_url": culprit.blame_url,
    }


def _location(place: Location) -> Object:
    return {"file": place.file or None, "function": place.function, "line": place.line}


def _against(run: Run, base: Run) -> Object:
    from torchbisect.reports.grid import compare

    differences = [
        {
            "repro": result.repro,
            "cell": result.cell,
            "torch": result.build.label,
            "change": result.change,
            "previous": result.previous,
            "moved": result.moved,
            "tests": tests,
        }
        for result in compare(run, base).run.results
        for tests in [_changed_tests(result)]
        if result.moved or result.change not in (None, "still") or tests
    ]
    return {"id": base.id, "differences": differences}


def _changed_tests(result: Result) -> list[Object]:
    changes = ((id, standing.change) for id, standing in result.tests.items())
    return [{"id": id, "change": change} for id, change in changes if change not in (None, "still")]
