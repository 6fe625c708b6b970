"""Marks the failures that the config expects, and the expected ones that are gone."""

from collections.abc import Sequence
from dataclasses import replace

from torchbisect.failures import signatures
from torchbisect.model.builds import Build
from torchbisect.model.errors import UsageError
from torchbisect.model.plans import Known, Repro
from torchbisect.model.protocols import Catalog
from torchbisect.model.records import Result


def entries_for(repro: Repro, build: Build, catalog: Catalog) -> list[Known]:
    try:
        return [k for k in repro.known if k.torch is None or catalog.covers(k.torch, build)]
    except UsageError as error:
        raise UsageError(f"`known` of {repro.name}: {error}") from None


def marked(results: Sequence[Result], entries: Sequence[Known]) -> list[Result]:
    """One repro's results on one build, each marked with the `known` entry that covers it."""
    # An entry with only a `match` names no cells, so a pass is news only once none fails so.
    definite = [
        entry
        for entry in entries
        if entry.cell or not entry.match or not any(_explains(entry, r) for r in results)
    ]
    return [_marked(result, entries, definite) for result in results]


def _marked(result: Result, entries: Sequence[Known], definite: Sequence[Known]) -> Result:
    if result.outcome.status == "pass":
        entry = next((entry for entry in definite if _covers(entry, result)), None)
        return replace(result, known=entry.why) if entry else result
    entry = next((entry for entry in entries if _explains(entry, result)), None)
    return replace(result, expected=True, known=entry.why) if entry else result


def _covers(entry: Known, result: Result) -> bool:
    return all(result.cell.get(axis) in values for axis, values in entry.cell.items())


def _explains(entry: Known, result: Result) -> bool:
    if result.outcome.status != "fail" or not _covers(entry, result):
        return False
    regex = entry.match
    return not regex or any(signatures.matches(regex, each) for each in result.outcome.signatures)
