"""The failure that a search is about."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from torchbisect.failures import signatures
from torchbisect.failures.metrics import nan_failure
from torchbisect.failures.signatures.identity import traits
from torchbisect.model.errors import UsageError
from torchbisect.model.options import SearchOptions
from torchbisect.model.records import MetricValue, Outcome, Signature

_MISSING_API = re.compile(
    r"(ImportError|ModuleNotFoundError):"
    r"|AttributeError: (module|'_OpNamespace') .* has no attribute"
    r"|AttributeError: torch[\w.]* does not exist"
    r"|TypeError: .* got an unexpected keyword argument"
)


@dataclass(frozen=True)
class FailureTarget:
    """Any of these signatures on any rank, a regex's match, or a metric that is not a number."""

    signatures: tuple[Signature, ...] = ()
    regex: str | None = None
    nan: str | None = None
    one_subject: bool = False  # the same check about another thing is another failure

    @property
    def is_hang(self) -> bool:
        return any(signature.kind == "timeout" for signature in self.signatures)

    def find(self, outcome: Outcome) -> Signature | None:
        """The outcome's signature that is this failure, if it has one."""
        if self.nan is not None:
            return nan_failure(self.nan) if is_nan(outcome.metrics.get(self.nan)) else None
        shown = outcome.signatures if outcome.status == "fail" else ()
        if self.regex is not None:
            return next((s for s in shown if signatures.matches(self.regex, s)), None)
        alike = signatures.same_subject if self.one_subject else signatures.same
        pairs = ((seen, wanted) for wanted in self.signatures for seen in shown)
        return next((seen for seen, wanted in pairs if alike(seen, wanted)), None)

    def is_it(self, signature: Signature) -> bool:
        by_regex = self.regex is not None and signatures.matches(self.regex, signature)
        return by_regex or self.covers(signature)

    def covers(self, signature: Signature) -> bool:
        return any(signatures.same(signature, wanted) for wanted in self.signatures)

    def passed(self, outcome: Outcome) -> bool:
        if self.nan is not None:
            return self.nan in outcome.metrics and not self.find(outcome)
        return outcome.status == "pass"


def named(options: SearchOptions) -> FailureTarget | None:
    """The failure that `--expect` or `--like` names."""
    if options.metric is not None and not options.metric.strip():
        raise UsageError("--metric is empty: give the NAME of a NAME=number that the repro prints")
    if options.like is not None:
        return FailureTarget(tuple(signatures.read_log(options.like)))
    return None if options.expect is None else FailureTarget(regex=_checked(options.expect))


def _checked(regex: str) -> str:
    if not regex:
        raise UsageError("--expect is empty: give a regex for the failure's type or message")
    try:
        re.compile(regex)
    except re.error as error:
        raise UsageError(
            f"--expect {regex!r} is not a regex: {error}. Put a backslash before ( [ * + ?"
        ) from error
    return regex


def is_nan(value: MetricValue | None) -> bool:
    return value == "nan"


def timed_out(outcome: Outcome) -> bool:
    return any(signature.kind == "timeout" for signature in outcome.signatures)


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


def headline(signature: Signature) -> str:
    first = next((line.strip() for line in signature.message.splitlines() if line.strip()), "")
    return f"{signature.type}: {first}"[:200] if first else signature.type
