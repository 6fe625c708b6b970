"""Chooses what to observe: tensors, a metric, tests, failures, or else what the repro prints."""

from collections.abc import Collection
from dataclasses import replace

from torchbisect.failures.logs import TOO_LONG
from torchbisect.failures.signatures import wordings
from torchbisect.failures.triage import regex_for
from torchbisect.investigate import messages, tensor_search
from torchbisect.investigate.change import Found
from torchbisect.investigate.locate import failures, printed, sampling, suites
from torchbisect.investigate.locate.loop import locate
from torchbisect.investigate.locate.metrics import Metrics
from torchbisect.investigate.locate.printed import Printed
from torchbisect.investigate.question import Question
from torchbisect.investigate.table import Table
from torchbisect.investigate.targets import Expected, FailureTarget, NotANumber
from torchbisect.model.records import Signature

MOST_TOLD = 3  # other failures


def changes(question: Question, table: Table) -> list[Found]:
    """What changed in the window, or the finding that says why nothing was located."""
    if tensor_search.needs_good_build(question.subjects):
        has_good = table.window.old_end_given and table.size > 1
        good = table.build(question.order[0]) if has_good else None
        jobs = [tensor_search.held_to_build(table.lab, job, good) for job in question.subjects]
        return failures.search(replace(question, subjects=jobs), table)
    if question.metric:
        return _steps_or_nan(question, table, question.metric)
    is_named = question.failure is not None and not question.is_hint
    found = suites.search(question if is_named else replace(question, failure=None), table)
    if found is None:
        found = _failures_or_printed(question, table)
    if not is_named and _is_nothing(found):
        return _drifts(question, table) or found
    return found


def known_failure(
    question: Question, table: Table, signature: Signature, tests: Collection[str] | None
) -> list[Found]:
    """Where a failure on the bad end began or ended. In a suite, `tests` are those that show it."""
    if tests is not None:
        return suites.between_ends(question, table, tests)
    return failures.from_bad_end(replace(question, failure=FailureTarget((signature,))), table)


def _is_nothing(found: list[Found]) -> bool:
    return all(one.is_all_clear for one in found)


def _steps_or_nan(question: Question, table: Table, name: str) -> list[Found]:
    """The metric's steps. NaN has no size, so it is searched for as a failure."""
    every = Metrics(question, table)
    with_nan = every.nan_at_end()
    numeric = [job for job in question.subjects if job not in with_nan]
    found = locate(Metrics(replace(question, subjects=numeric), table)) if numeric else []
    located = [one for one in found if one.change]
    if not with_nan and (not located or question.find == "all"):
        with_nan = every.with_nan(range(table.size))
    if not with_nan:
        return found
    as_failure = replace(question, subjects=with_nan, failure=NotANumber(metric=name))
    return [*located, *failures.search(as_failure, table)]


def _drifts(question: Question, table: Table) -> list[Found]:
    """The steps of the metrics that the config wants to stay exactly as they are."""
    repro = question.plan.repro
    names = (metric.name for metric in repro.metrics if metric.compare == "exact")
    exact = (Metrics(replace(question, metric=name), table) for name in names)
    return [one for each in exact if each.is_printed() for one in locate(each) if one.change]


def _failures_or_printed(question: Question, table: Table) -> list[Found]:
    output, jobs, named = Printed(question, table), question.subjects, question.failure
    regex = named.regex if isinstance(named, Expected) else None
    compares, notes = named is None or question.is_hint, list[str]()
    has_bad_end = question.find != "all" and not question.is_open_fix
    end = sampling.bad_end(question, table) if has_bad_end else None
    if end is not None and not failures.groups(table, jobs, end, named):
        has_failed = any(table.failures(job, end) for job in jobs)
        if regex and (found := printed.matching(question, table, regex, [end])):
            return found
        if named and question.is_hint and has_failed and question.bad_end_given:
            notes.append(messages.not_the_issues_error(table.labels[end], named.signatures[0]))
            table.say(messages.searching_instead(notes[0]))
            question = replace(question, failure=None)
        if compares and not has_failed and (found := _printed_first(question, output, end)):
            return found
    found = failures.search(question, table)
    if not _is_nothing(found):
        return [one.noting(*notes) for one in found]
    later = printed.matching(question, table, regex, range(table.size)) if regex else []
    if later := later or (output.among_visited() if compares else []):
        return later
    if (regex or compares) and (label := output.unread()):
        stop = messages.prints_too_much(label, TOO_LONG)
        return [one.amended(kind="inconclusive", stop=stop) for one in found]
    if question.failure:
        found = [_with_what_was_shown(question, table, one) for one in found]
    return [one.noting(*output.rounding) for one in found]


def _printed_first(question: Question, output: Printed, end: int) -> list[Found]:
    """The changes in what is printed, given a bad end that has passed once."""
    table = output.table
    if table.window.old_end_given:
        table.survey(question.subjects, question.order[0])
        if table.size <= 2:
            note = messages.not_repeated(table.labels[end])
            return [one.noting(note) for one in output.from_end(end)]
    # A flaky failure matters more than a changed line, and may have begun at another build.
    return [] if failures.Failures(question, table).repeat(end) else output.from_end(end)


def _with_what_was_shown(question: Question, table: Table, one: Found) -> Found:
    """The finding that no build shows the named failure, with what they showed instead."""
    every, labels = range(table.size - 1, -1, -1), dict[str, dict[str, None]]()
    seen = [(i, s) for i in every for job in question.subjects for s in table.failures(job, i)]
    for index, signature in reversed(seen):
        labels.setdefault(signature.id, {})[table.labels[index]] = None
    if not (bugs := wordings((signature for _, signature in seen), 100)):
        return one.noting(messages.EVERY_RUN_PASSED)
    notes = [messages.NAMED_FAILURE_UNSEEN]
    for bug in bugs[:MOST_TOLD]:
        builds = dict.fromkeys(label for signature in bug for label in labels[signature.id])
        notes.append(messages.showed_instead(builds, bug[0]))
    return one.amended(remedy=("--expect", regex_for(bugs[0][0]))).noting(*notes)
