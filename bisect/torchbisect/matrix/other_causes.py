"""Why a build that used to pass fails now, when torch cannot be the reason. No I/O."""

from dataclasses import replace

from torchbisect.model.records import Cause, Finding, Outcome, PackageChanges, Result, Stop


def differences(then: Result, now: Outcome, job: str, packages: PackageChanges) -> dict[Cause, str]:
    old = then.outcome
    found: dict[Cause, str] = {}
    if old.inputs != now.inputs:
        commits = [(each.project_commit or "")[:12] for each in (old, now)]
        moved = f" ({commits[0]} to {commits[1]})" if all(commits) and len({*commits}) > 1 else ""
        found["project"] = f"the repro's files changed{moved}"
    elif then.job and then.job != job:
        found["project"] = "the config changed what this cell runs"
    if packages or old.lock != now.lock:
        found["package"] = f"packages changed ({', '.join(list(packages)[:8]) or 'another lock'})"
    if old.machine != now.machine:
        found["machine"] = f"the machine changed from {old.machine} to {now.machine}"
    return found


def not_torch(
    finding: Finding, then: Result, now: Outcome, job: str, packages: PackageChanges
) -> Finding:
    found = differences(then, now, job, packages) or {
        "machine": "its files and packages are the same, so something else on the machine changed"
    }
    label = now.build.label
    advice = "Undo one of these changes and run again to tell them apart."
    settle = (advice,) if len(found) > 1 else ()
    return replace(
        finding,
        kind="regression",
        cause=next(iter(found)) if len(found) == 1 else "unknown",
        before=label,
        after=label,
        before_build=then.outcome.build,
        after_build=now.build,
        package_changes=packages,
        package=next(iter(packages)) if len(packages) == len(found) == 1 else None,
        stop=Stop("not_torch", f"{label} passed before and fails now: {'; '.join(found.values())}"),
        notes=settle,
    )
