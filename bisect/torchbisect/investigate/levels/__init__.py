"""From a located pair down to the nightly, the commit, and the file or line.

Each level is a function from a bracket to a narrower one, or to a `Stop`.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from torchbisect.investigate.bracket import Bracket
from torchbisect.investigate.levels import (
    blame,
    commit,
    deepest,
    dependencies,
    history,
    nightly,
    package,
    restart,
    variant,
)
from torchbisect.investigate.levels.narrowing import CUT_SHORT, Narrow, Narrowing, apply
from torchbisect.investigate.trials import OutOfProbesError, Trials
from torchbisect.model.errors import InfraError, OutOfBudgetError
from torchbisect.model.plans import Job

OF_TORCH: tuple[Narrow, ...] = (
    variant.find_variant,
    history.compare_wheels,
    nightly.find_nightlies,
    variant.find_variant,
    history.list_commits,
    dependencies.find_cause,
    commit.find_commit,
    deepest.find_files_or_lines,
)
OF_A_PACKAGE: tuple[Narrow, ...] = (package.blame_package, package.find_commit)


def narrow(first: Bracket, trials: Trials) -> Bracket:
    """The narrowest bracket that the options and the evidence allow, with why it is the last."""
    bracket = replace(first, stop=None)
    levels = OF_A_PACKAGE if trials.context.options.package else OF_TORCH
    todo = list(levels)
    while todo and not bracket.stop:
        bracket = apply(todo.pop(0), bracket, trials)
        if bracket.unexplained:
            todo = [restart.reopen, *levels]
    bracket = replace(bracket, notes=tuple(dict.fromkeys([*first.notes, *bracket.notes])))
    if first.stop and bracket.level == first.level and bracket.after == first.after:
        bracket = bracket.noting(first.stop.text)  # what the search said of its pair still holds
    return _with_reasons(_with_doubts(bracket.noting(variant.doubt(bracket))))


def unexplained_cells(bracket: Bracket, trials: Trials, jobs: Sequence[Job]) -> list[Job]:
    """The other cells or tests that still show the change once the culprit is undone."""
    witness, strangers = bracket.witness, []
    with suppress(OutOfBudgetError, OutOfProbesError, InfraError):  # the culprit stands for its own
        lead = bracket.symptom.job
        for job in (job for job in jobs if (job.cell, job.test) != (lead.cell, lead.test)):
            theirs = Narrowing(replace(bracket, symptom=bracket.symptom.of(job)), trials)
            if witness and theirs.side(witness) == "after":
                strangers.append(job)
    return strangers


def _with_doubts(bracket: Bracket) -> Bracket:
    """The bracket, with what was not shown about the far end."""
    if bracket.stop and bracket.stop.code in (*CUT_SHORT, "max_probes"):
        bracket = bracket.noting(*blame.episodes(bracket.undone))
    if bracket.level == "file" and bracket.later and not bracket.python_step:
        ends = f"{bracket.after.build.name}, and not on {bracket.later[-1].name}"
        return bracket.noting(f"these files were tried on {ends}")
    return bracket


def _with_reasons(bracket: Bracket) -> Bracket:
    """The bracket, with a stop that first tells why the levels above gave no answer."""
    stop, notes = bracket.stop, bracket.notes
    if stop is None or stop.code in CUT_SHORT:
        return bracket
    if bracket.lines_tried:  # their stop is one sentence, with the next step
        return bracket.noting(bracket.passed_over.get("commit", ""))
    if reason := bracket.passed_over.get("commit"):
        stop = stop.after(reason)
    # With a deeper answer, that nightlies gave none is only a note.
    if bracket.level == "release" and (reason := bracket.passed_over.get("nightly")):
        stop, notes = stop.after(reason), tuple(note for note in notes if note != reason)
    return replace(bracket, stop=stop, notes=notes)
