"""What a search reads from a run: one failure, or one metric."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

from torchbisect.failures import signatures
from torchbisect.failures.metrics import DEFAULT_RTOL, nan_failure
from torchbisect.failures.signatures.identity import traits
from torchbisect.investigate.run_log import ProbeRun
from torchbisect.model.plans import BUILT_IN, Metric, Repro
from torchbisect.model.records import MetricValue, Outcome, Signature

_MISSING_API = re.compile(
    r"(ImportError|ModuleNotFoundError):"
    r"|AttributeError: (module|'_OpNamespace') .* has no attribute"
    r"|AttributeError: torch[\w.]* does not exist"
    r"|TypeError: .* got an unexpected keyword argument"
)
# Any other name may be a time, and is therefore measured with the cores to itself.
_UNTIMED = re.compile(r"loss|norm|acc|hash|digest|sum\b|count|bytes|mem|rss|[kmg]i?b\b", re.I)
_SIZED = re.compile(r"mem|rss|alloc|^[kmg]i?b$|^eta$", re.I)
_TIMED = re.compile(  # as in `layernorm_ms`
    r"time|laten|durat|elaps|sec|[_./-][mun]?s$|throughput|per_?s|/s\b|[tw]ps\b|flops|mfu|speed",
    re.I,
)


@dataclass(frozen=True)
class FailureTarget:
    """Any of these signatures, on any rank."""

    signatures: tuple[Signature, ...] = ()
    one_subject: bool = False  # the same check about another thing is another failure

    @property
    def is_hang(self) -> bool:
        return any(signature.kind == "timeout" for signature in self.signatures)

    def find(self, outcome: Outcome) -> Signature | None:
        """The outcome's signature that is this failure, if it has one."""
        shown = outcome.signatures if outcome.status == "fail" else ()
        alike = signatures.same_subject if self.one_subject else signatures.same
        pairs = ((seen, wanted) for wanted in self.signatures for seen in shown)
        return next((seen for seen, wanted in pairs if alike(seen, wanted)), None)

    def covers(self, signature: Signature) -> bool:
        return any(signatures.same(signature, wanted) for wanted in self.signatures)

    def passed(self, outcome: Outcome) -> bool:
        return outcome.status == "pass"


@dataclass(frozen=True, kw_only=True)
class Expected(FailureTarget):
    """The failure that `--expect` matches."""

    regex: str

    def find(self, outcome: Outcome) -> Signature | None:
        shown = outcome.signatures if outcome.status == "fail" else ()
        return next(filter(self.covers, shown), None)

    def covers(self, signature: Signature) -> bool:
        return signatures.matches(self.regex, signature)


@dataclass(frozen=True, kw_only=True)
class NotANumber(FailureTarget):
    """A metric that is NaN, whatever the exit code."""

    metric: str

    def find(self, outcome: Outcome) -> Signature | None:
        return nan_failure(self.metric) if is_nan(outcome.metrics.get(self.metric)) else None

    def passed(self, outcome: Outcome) -> bool:
        return self.metric in outcome.metrics and not self.find(outcome)


def metric_named(repro: Repro, name: str) -> Metric:
    metric = next((metric for metric in repro.metrics if metric.name == name), Metric(name))
    if name in BUILT_IN and metric.rtol is None:
        return replace(metric, rtol=DEFAULT_RTOL)
    return metric


@dataclass(frozen=True)
class MetricPolicy:
    """How a metric's probes are launched, and which of their readings count."""

    metric: Metric
    cold: bool = False

    @property
    def built_in(self) -> bool:
        return self.metric.name in BUILT_IN

    @cached_property
    def alone(self) -> bool:
        name = self.metric.name
        timed = _TIMED.search(name) or not _UNTIMED.search(name)
        return self.built_in or (self.metric.compare != "exact" and bool(timed))

    @property
    def launches_cold(self) -> bool:
        return self.cold or self.built_in

    def value(self, run: ProbeRun) -> MetricValue | None:
        """The reading, whatever the exit code. A run that crashed has no time or memory to read."""
        outcome = run.outcome
        value = outcome.metrics.get(self.metric.name)
        if outcome.status in ("skip", "error") or (self.built_in and crashed(outcome)):
            return None
        return None if is_nan(value) else value

    def usable(self, runs: Iterable[ProbeRun]) -> list[ProbeRun]:
        fit = [t for t in runs if t.probe.alone] if self.alone else list(runs)
        if self.launches_cold:
            fit = [run for run in fit if run.cold]
        else:  # a cold confirmation may sit at another level, and would pass for noise
            fit = [run for run in fit if not run.probe.cold]
        # The first run in an environment also writes its bytecode and fills the page cache.
        warm_up = self.built_in and fit and self.value(fit[0]) is not None
        return fit[1:] if warm_up else fit


def is_cost(name: str) -> bool:
    """Whether a number of this name seems to be a time, a rate or an amount of memory."""
    return bool(_TIMED.search(name) or _SIZED.search(name))


def is_nan(value: MetricValue | None) -> bool:
    return value == "nan"


def crashed(outcome: Outcome) -> bool:
    """Whether the repro stopped on the way, and not at a check of its own."""
    return any(
        s.kind == "signal" or (s.kind == "exception" and not traits(s).own_check)
        for s in outcome.signatures
    )


def lacks_api(shown: Iterable[Signature]) -> bool:
    """Whether this is how a repro fails on a build that is older than what it calls."""
    texts = [f"{s.type.rpartition('.')[2]}: {s.message}" for s in shown]
    return bool(texts) and all(_MISSING_API.match(text) for text in texts)
