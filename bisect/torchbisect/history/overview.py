"""Every timeline with what is to be said of it, the most urgent first."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Literal

from torchbisect.history.channels import short_names
from torchbisect.history.differences import PackagesOf
from torchbisect.history.flakes import Flake, flakes
from torchbisect.history.onsets import Onset, onsets
from torchbisect.history.steps import LevelStep, steps
from torchbisect.history.timelines import Timeline, Tone, timelines
from torchbisect.model.plans import Metric
from torchbisect.model.records import Run
from torchbisect.model.words import short
from torchbisect.store.briefs import Brief

State = Tone | Literal["retired"]
STATES: tuple[State, ...] = ("fail", "error", "known", "skip", "pass", "retired")
RETIRED_AFTER = 30 * 86400  # seconds before the latest run, or a removed cell would stay red


@dataclass(frozen=True)
class Row:
    timeline: Timeline
    channel: str  # as people call it, or the label of the build that it stays on
    state: State
    onsets: Sequence[Onset]
    flakes: Sequence[Flake]
    metrics: Sequence[str]
    steps: Sequence[LevelStep]


@dataclass(frozen=True)
class Overview:
    config: str
    runs: Sequence[Run]  # oldest first, without their results
    rows: Sequence[Row]


def overview(
    config: str,
    stored: Iterable[tuple[Run, Sequence[Brief]]],
    declared: Mapping[str, Mapping[str, Metric]],
    picked: Mapping[str, Collection[str]],
    packages_of: PackagesOf,
) -> Overview:
    """`stored` come oldest first. `declared` and `picked` are by repro."""
    runs, lines = timelines(stored, picked)
    names = short_names({line.channel for line in lines})
    rows = []
    for line in lines:
        last = line.points[-1]
        is_retired = runs[-1].started - runs[last.run].started > RETIRED_AFTER
        if is_retired and line.build:
            continue  # a build that was looked at once, or that the config has moved on from
        name = names[line.channel]
        if line.build:
            name = " ".join([short(line.build), *name.split()[1:]])
        if is_retired:
            rows.append(Row(line, name, "retired", (), (), (), ()))
            continue
        red = onsets(line, runs, packages_of)
        measured = dict.fromkeys(chain.from_iterable(point.metrics for point in line.points))
        watched = (declared[line.repro].get(metric) or Metric(metric) for metric in measured)
        moves = [step for metric in watched for step in steps(line.points, metric, packages_of)]
        flaky = list(flakes(line, packages_of))
        rows.append(Row(line, name, "fail" if red else last.tone, red, flaky, [*measured], moves))
    rows.sort(key=lambda row: (STATES.index(row.state), not row.flakes))
    return Overview(config, runs, rows)
