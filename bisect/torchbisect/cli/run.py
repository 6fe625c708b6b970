"""`bisect run`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from torchbisect.cli.session import Session, cpu_caveat
from torchbisect.failures.remedies import remedy_for
from torchbisect.model.errors import UsageError
from torchbisect.model.plans import Plan
from torchbisect.model.records import Result, Run
from torchbisect.request import RunRequest


def run(request: RunRequest, argv: Sequence[str], resumed: Run | None = None) -> int:
    from torchbisect import matrix

    if request.bisect and request.patch is not None:
        raise UsageError(
            "--patch compares each build with itself, so --bisect has no range. Keep one."
        )
    session = Session(request, argv, resumed)
    plans = session.plans
    if request.parity and not any(job.baseline for plan in plans for job in plan.jobs):
        raise UsageError(
            "--parity: there is only the baseline cell. Add others, as by --set tp=1,2."
        )

    def keep(report: matrix.Report) -> None:
        session.run = replace(
            session.run,
            results=report.results,
            findings=session.completed(report.findings),
            rules=report.rules,
            notes=(*session.origin_notes(), *report.notes, *_advice(plans, report.results)),
            pins=report.pins,
            metrics={p.repro.name: tuple(m.name for m in p.repro.metrics) for p in plans},
        )

    def run_matrix() -> None:
        report = matrix.run_matrix(
            plans,
            request.torch or session.config.torch,
            session.wiring.context,
            session.store,
            session.run.id,
            bisect=request.bisect,
            patch=request.patch,
            on_progress=keep,
        )
        keep(report)
        session.run = replace(
            session.run,
            state="out_of_budget" if report.out_of_budget else "finished",
            exit_code=matrix.exit_code(report, request.fail_on),
        )

    return session.conduct(run_matrix)


def _advice(plans: Sequence[Plan], results: Sequence[Result]) -> Iterator[str]:
    for plan in plans:
        yield from cpu_caveat(plan.repro)
        own = [result.outcome for result in results if result.repro == plan.repro.name]
        is_stuck = own and all(outcome.status == "fail" for outcome in own)
        if is_stuck and (remedy := remedy_for(plan.jobs[0], own[0].signatures)):
            yield f"{plan.repro.name} may never reach its bug: {remedy.why}"
