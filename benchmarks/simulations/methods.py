"""Every culprit position among 64 builds, searched by torchbisect's whole `investigate`, by
git-bayesect's `Bisector` and by plain bisection."""

import math
import random
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from statistics import fmean

import numpy as np
from git_bayesect import Bisector

from simulations import Spread
from standins.prober import OnlyTorch, context_of, failure, number, plan_of, releases
from torchbisect.investigate.flow import investigate
from torchbisect.model.options import SearchOptions

BUILDS = 64
BAND = 8
DEFAULTS = SearchOptions()
RESULTS = {
    "pass": "pass",
    "skip": "skip",
    "bug": failure("view size is not compatible with the input"),
    "other": failure("gloo transport refused the connection", "OSError"),
}


@dataclass(frozen=True)
class Scenario:
    name: str
    draws: int  # of each culprit position
    band: str | None = None
    rate: float = 1.0
    workers: int = 1
    right: float = 1.0  # the targets: the least share, and then the most of each cost
    probes: float = math.inf
    builds: float = math.inf
    rounds: float = math.inf


SCENARIOS = (
    Scenario("deterministic", 1, probes=13, builds=9),
    Scenario("a band is untestable", 4, band="skip"),
    Scenario("a band fails differently", 4, band="other"),
    Scenario("the bug shows half the time", 10, rate=0.5, right=0.96, probes=50),
    Scenario("half the time, and a band fails differently", 2, "other", 0.5, right=0.96),
    Scenario("deterministic, 7 workers", 1, workers=7, rounds=5),
)


@dataclass
class History:
    """The nth run of a build goes the same way for every method."""

    scenario: Scenario
    culprit: int
    seed: str
    runs: Counter[int] = field(default_factory=Counter)

    def __post_init__(self) -> None:
        start = random.Random(self.seed).randrange(1, BUILDS - BAND)
        self.band = range(start, start + BAND) if self.scenario.band else range(0)

    def run(self, build: int) -> str:
        self.runs[build] += 1
        if self.scenario.band and build in self.band:
            return self.scenario.band
        dice = random.Random(f"{self.seed} {build} {self.runs[build]}")
        return "bug" if build >= self.culprit and dice.random() < self.scenario.rate else "pass"

    def is_right(self, before: int, after: int) -> bool:
        """The culprit is inside, and no build that could have been tested is."""
        inside = range(before + 1, after)
        return before < self.culprit <= after and all(build in self.band for build in inside)


Answer = tuple[tuple[int, int] | None, int]  # the last good and first bad build, and the rounds


def torchbisect(history: History) -> Answer:
    builds = releases(BUILDS)
    prober = OnlyTorch(
        lambda probe: RESULTS[history.run(number(probe.build))], history.scenario.workers
    )
    context = context_of(prober, builds, good=builds[0].label, bad=builds[-1].label)
    found = investigate(context, plan_of()).findings
    labels = [build.label for build in builds]
    # A band that fails differently, just before the culprit, has a boundary at each side.
    if [finding.kind for finding in found] not in (["regression"], ["regression", "changed"]):
        return None, prober.clock
    return (labels.index(found[0].before), labels.index(found[-1].after)), prober.clock


def bayesect(history: History) -> Answer:
    """The loop of `git bayesect run`, which numbers commits from the newest and names one."""
    bisector = Bisector(np.ones(BUILDS))
    with np.errstate(all="ignore"):
        for _ in range(DEFAULTS.max_probes):
            index = bisector.select()
            seen = history.run(BUILDS - 1 - index)
            bisector.record(index, None if seen == "skip" else seen != "pass")
            if bisector.distribution.max() >= DEFAULTS.confidence:
                break
        first = BUILDS - 1 - int(bisector.distribution.argmax())
    return (first - 1, first), history.runs.total()


def plain(history: History) -> Answer:
    """Both ends are run but believed. Any failure is bad, and skips are stepped around."""
    good, bad, skipped = 0, BUILDS - 1, set()
    history.run(good)
    history.run(bad)
    while left := [build for build in range(good + 1, bad) if build not in skipped]:
        build = left[len(left) // 2]
        seen = history.run(build)
        if seen == "skip":
            skipped.add(build)
        else:
            good, bad = (build, bad) if seen == "pass" else (good, build)
    return (good, bad), history.runs.total()


METHODS = {"torchbisect": torchbisect, "git-bayesect": bayesect, "plain bisection": plain}


@dataclass(frozen=True)
class Score:
    searches: int
    right: float
    probes: float
    builds: float
    rounds: float


def measured(method: Callable[[History], Answer], history: History) -> tuple[bool, int, int, int]:
    pair, rounds = method(history)
    right = pair is not None and history.is_right(*pair)
    return right, history.runs.total(), len(history.runs), rounds


def score(
    method: Callable[[History], Answer], scenario: Scenario, seed: int, spread: Spread
) -> Score:
    histories = (
        History(scenario, culprit, f"{seed} {culprit} {draw}")
        for culprit in range(1, BUILDS)
        for draw in range(scenario.draws)
    )
    rows = list(spread(partial(measured, method), histories))
    return Score(len(rows), *map(fmean, zip(*rows, strict=True)))


def misses(scenario: Scenario, got: Score) -> Iterator[str]:
    if got.right < scenario.right:
        yield f"{scenario.name}: {got.right:.1%} right, under {scenario.right:.0%}"
    for cost in ("probes", "builds", "rounds"):
        if (spent := getattr(got, cost)) > (limit := getattr(scenario, cost)):
            yield f"{scenario.name}: {spent:.2f} {cost}, over {limit}"


def table(seed: int, spread: Spread) -> Iterator[str]:
    print("| History | Searches | Method | Right | Probes | Builds | Rounds |")
    print("|---|---|---|---|---|---|---|")
    for scenario in SCENARIOS:
        for name, method in METHODS.items():
            ours = method is torchbisect
            if not ours and scenario.workers > 1:  # the others run one probe at a time
                continue
            got = score(method, scenario, seed, spread)
            head = f"{scenario.name} | {got.searches}" if ours else " | "
            costs = f"{got.probes:.1f} | {got.builds:.1f} | {got.rounds:.1f}"
            print(f"| {head} | {name} | {got.right:.1%} | {costs} |", flush=True)
            yield from misses(scenario, got) if ours else ()
