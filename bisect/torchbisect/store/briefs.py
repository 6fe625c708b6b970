"""Reads a stored run quickly, for those who read a year of them.

Nearly every result is a pass, and most of its bytes are its tests and a build that others share.
"""

from functools import cache

from msgspec import Raw, Struct, field
from msgspec.json import Decoder, decode, encode

from torchbisect.model.builds import Build
from torchbisect.model.records import Cell, MetricValue, Result, Run, Status


class BriefOutcome(Struct):
    """Some fields of an `Outcome`."""

    status: Status
    build: Raw
    metrics: dict[str, MetricValue] = field(default_factory=dict)
    machine: str = ""
    lock: str = ""
    inputs: str = ""
    project_commit: str | None = None
    cached: bool = False


class _Result(Struct):
    repro: str
    cell: Cell
    outcome: BriefOutcome
    job: str = ""


class Brief(Struct):
    repro: str
    cell: Cell
    job: str
    build: Build
    outcome: BriefOutcome
    whole: Result | None  # unless it passed


def read_run(data: bytes) -> tuple[Run, list[Brief]]:
    """The run without its results, and those in brief. Raises what msgspec does."""
    fields = decode(data, type=dict[str, Raw])
    results = decode(fields.pop("results", b"[]"), type=list[Raw])
    brief, build_of = Decoder(_Result).decode, cache(Decoder(Build).decode)
    briefs = []
    for raw in results:
        one = brief(raw)
        build = build_of(bytes(one.outcome.build))
        whole = None if one.outcome.status == "pass" else decode(raw, type=Result)
        briefs.append(Brief(one.repro, one.cell, one.job, build, one.outcome, whole))
    return decode(encode(fields), type=Run), briefs
