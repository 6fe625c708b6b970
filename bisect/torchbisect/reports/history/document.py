"""The history's JSON document. Every key here is public for ever."""

from collections.abc import Sequence

from torchbisect.history.differences import Differences
from torchbisect.history.onsets import Onset
from torchbisect.history.overview import Overview, Row
from torchbisect.history.timelines import Point
from torchbisect.model.records import Run
from torchbisect.model.text import timestamp
from torchbisect.reports.history.summary import start_command
from torchbisect.reports.json_report import Object, dumps, finding_object, signature_object


def render_json(overview: Overview) -> str:
    runs = overview.runs
    return dumps(
        {
            "config": overview.config,
            "runs": [{"id": r.id, "started": timestamp(r), "state": r.state} for r in runs],
            "rows": [_row(row, runs) for row in overview.rows],
        }
    )


def _row(row: Row, runs: Sequence[Run]) -> Object:
    line = row.timeline
    tones = {point.run: point.tone for point in line.points}
    return {
        "repro": line.repro,
        "cell": line.cell,
        "channel": row.channel,
        "state": row.state,
        "statuses": [tones.get(at) for at in range(len(runs))],
        "last": _point(line.points[-1], runs),
        "reason": line.points[-1].reason or None,
        "red_since": _point(row.onsets[0].point, runs) if row.onsets else None,
        "onsets": [_onset(row, onset, runs) for onset in row.onsets],
        "flakes": [
            {
                "test": flake.test or None,
                "signature": signature_object(flake.signature),
                "failed": flake.failed,
                "verdicts": flake.verdicts,
                "stretches": flake.stretches,
                "nothing_changed": flake.is_unprompted,
            }
            for flake in row.flakes
        ],
        "metrics": next((p.metrics for p in reversed(line.points) if p.metrics), {}),
        "steps": [
            {
                "metric": step.metric,
                "first": _point(step.point, runs),
                "before": step.old,
                "after": step.new,
                "changed": _changed(step.changed),
            }
            for step in row.steps
        ],
    }


def _point(point: Point, runs: Sequence[Run]) -> Object:
    run = runs[point.run]
    return {"run": run.id, "started": timestamp(run), "torch": point.build.label}


def _onset(row: Row, onset: Onset, runs: Sequence[Run]) -> Object:
    return {
        "first": _point(onset.point, runs),
        "before": _point(onset.before, runs) if onset.before else None,
        "current": onset.is_current,
        "failures": [
            {"test": test or None, "signature": signature_object(signature)}
            for test, signature in onset.failures
        ],
        "changed": None if onset.changed is None else _changed(onset.changed),
        "findings": [{"run": run, **finding_object(finding)} for run, finding in onset.findings],
        "start": start_command(row, onset, runs),
    }


def _changed(found: Differences) -> Object:
    return {
        "torch": found.torch,
        "revision": found.revision,
        "files": found.files,
        "job": found.job,
        "package_changes": None if found.unknown_packages else found.packages,
        "machine": found.machine,
    }
