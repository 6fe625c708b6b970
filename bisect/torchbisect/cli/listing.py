"""`bisect list`: the repros, their cells, and what was taken from a bug report."""

from collections.abc import Iterator

from torchbisect import config
from torchbisect.cli import options, output
from torchbisect.model.plans import Plan, Repro
from torchbisect.model.records import cell_text
from torchbisect.model.text import excerpt, headline, one_line, plain
from torchbisect.model.words import count
from torchbisect.request import Request

SHOWN_LINES = 40  # of an issue's Python


def cells(request: Request) -> int:
    loaded = config.load(request.config)
    plans = config.plan(loaded, options.selection(request))
    about = config.descriptions(loaded)
    if request.json:
        output.print_json({"repros": [_described(p, about.get(p.repro.name, "")) for p in plans]})
        return 0
    for plan in plans:
        title = f"{plan.repro.name} ({count(len(plan.jobs), 'cell')})"
        print(one_line(": ".join(filter(None, (title, about.get(plan.repro.name))))))
        rows = [(cell_text(j.cell) or "(no axes)", count(j.ranks or 1, "rank")) for j in plan.jobs]
        rows += [(cell_text(cell), f"left out: {reason}") for cell, reason in plan.left_out]
        output.print_rows(rows, indent="  ")
        for line in (*taken(plan), *_reported(plan.repro)):
            print(plain(line))
    return 0


def taken(plan: Plan) -> Iterator[str]:
    """What was made of a notebook or an issue, which runs as a copy."""
    origin, script = plan.repro.origin, plan.repro.script
    if origin is None:
        return
    yield from origin.told
    if origin.is_issue and script:
        lines = enumerate(script.read_text(encoding="utf-8").split("\n"), 1)
        numbered = "\n".join(f"{n:>7}  {line}" for n, line in lines if line.strip())
        yield excerpt(numbered, SHOWN_LINES)
        if plan.jobs and plan.jobs[0].ranks:
            yield f"took     --ranks {plan.jobs[0].ranks}"


def _reported(repro: Repro) -> Iterator[str]:
    """An issue's versions and error. A search says them itself, once it knows what can be had."""
    if origin := repro.origin:
        ends = (("good", origin.good), ("bad", origin.bad))
        yield from (f"took     --{name} {version}" for name, version in ends if version)
        yield from (f"took     the error {headline(error)}" for error in origin.errors[:3])


def _described(plan: Plan, description: str) -> dict[str, object]:
    return {
        "name": plan.repro.name,
        "description": description,
        "cells": [{"cell": job.cell, "ranks": job.ranks or 1} for job in plan.jobs],
        "left_out": [{"cell": cell, "reason": reason} for cell, reason in plan.left_out],
    }
