"""Cells and tests that used to have a verdict and are now skipped or not collected. No I/O.

Each becomes an error, so the exit code and every report treat it as they do all that was not
judged. An error is never a baseline, so it stays one until it runs again or the user accepts it.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from torchbisect.failures import suites
from torchbisect.matrix import known
from torchbisect.model.plans import Known
from torchbisect.model.records import Outcome, Result, Standing, SuiteTest
from torchbisect_workers.inside.pytest_ids import Patterns

Baselines = dict[str, Result]  # by test ID, or OUTSIDE for a cell: where it had a verdict


def baselines_in(result: Result) -> Baselines:
    tests = result.outcome.tests
    still_lost = (
        id
        for id, standing in result.tests.items()
        if standing.change == "now_skipped" and id in tests and tests[id].status == "error"
    )
    return dict.fromkeys([*suites.judged(result.outcome), *still_lost], result)


def in_history(result: Result, past: Sequence[Result], digest: Callable[[str], str]) -> Baselines:
    """What earlier runs judged, without the tests that the user has removed since.

    `past` is nearest first, and `digest` gives that of a file of tests as it is now.
    """
    if result.build.unavailable:
        return {}
    found: Baselines = {}
    for old in _back_to_a_whole_run(past):
        found = baselines_in(old) | found
    return {id: old for id, old in found.items() if not _was_removed(id, old, result, digest)}


def _back_to_a_whole_run(past: Sequence[Result]) -> Iterator[Result]:
    """A run that did not reach a test says nothing of it, so the one before counts too."""
    for old in past:
        yield old
        outcome = old.outcome
        fails_as_a_whole = any("::" not in id for id, _ in suites.failures(outcome))
        if not (fails_as_a_whole or suites.unrun(outcome) or outcome.build.unavailable):
            return


def _was_removed(id: str, old: Result, new: Result, digest: Callable[[str], str]) -> bool:
    """Whether a test is gone after an edit of its file or of the command."""
    now = new.outcome
    if id == suites.OUTSIDE or now.status == "skip" or id in now.tests or suites.holder(now, id):
        return False
    file = suites.file_of(id)
    return old.job != new.job or old.sources.get(file) != digest(file)


def marked(
    result: Result, baselines: Baselines, entries: Sequence[Known], wanted: Sequence[str]
) -> Result:
    """The result with an error for each lost verdict that no `known` entry accepts.

    `wanted` are the patterns of `--test`, if it was given.
    """
    outcome, chosen = result.outcome, Patterns(wanted)
    owed = [id for id in baselines if not wanted or id in chosen]
    gone = suites.without_verdict(outcome, owed)
    if not gone:
        return result
    index = known.Entries(entries)
    accepted = {id: index.accepting(result.cell, id, why) for id, why in gone.items()}
    # An entry that is there for a skip is no known failure that now passes.
    used = {entry.why for entry in accepted.values() if entry}
    standings = {id: s for id, s in result.tests.items() if s.expected or s.known not in used}
    if result.known in used and not result.expected:
        result = replace(result, known=None)
    errors = {}
    for id, entry in accepted.items():
        standings[id] = Standing(bool(entry), entry.why if entry else None, "now_skipped")
        if not entry:
            errors[id] = _error(id, baselines[id].outcome, gone[id])
    if own := standings.pop(suites.OUTSIDE, None):
        result = replace(result, expected=own.expected, known=own.known)
    if errors and outcome.status != "fail":
        outcome = replace(outcome, status="error", reason=next(iter(errors.values())).reason)
    errors.pop(suites.OUTSIDE, None)
    outcome = replace(outcome, tests=outcome.tests | errors) if errors else outcome
    return replace(result, outcome=outcome, tests=standings)


def _error(id: str, baseline: Outcome, why: str) -> SuiteTest:
    if id in baseline.tests and baseline.tests[id].status == "error":
        return baseline.tests[id]  # it was lost before, and says since when
    reason = f"it ran on {baseline.build.label} and does not now ({why})"
    return SuiteTest("error", reason=f"{reason}; a `known` entry can accept that")
