"""The numbers and hashes that a repro prints, and when two of them differ."""

import gzip
import hashlib
import io
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import zip_longest

import msgspec

from torchbisect.failures.logs import parse_line
from torchbisect.model.plans import Metric, Parity
from torchbisect.model.records import Cell, MetricValue, Outcome, Signature, TensorPlace, cell_text
from torchbisect_workers.redact import MASK, looks_secret, redact

MOST_METRICS = 100  # beside the declared ones
DEFAULT_RTOL = 0.05  # unless it is `exact`
# How a gate fails. `known` entries tell them apart, so accepting a level accepts nothing else.
WORSE, NOT_PRINTED, UNSTEADY = "MetricRegression", "MetricNotPrinted", "UnsteadyMetric"
PARITY_MISMATCH, TENSOR_MISMATCH = "ParityMismatch", "TensorMismatch"

_NUMBER = r"[-+]?(?:(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?|(?i:nan|inf(?:inity)?))"
_UNIT = r"([mun]?s|[KMGT]i?B|)"
_START = r"(?<![\w./=?&-])"
_PRINTED = re.compile(
    rf"{_START}([A-Za-z_][\w./-]{{0,79}})=(?:tensor\(|np\.float\d\d\()?({_NUMBER}){_UNIT}"
    r"(?!\w|[.:/-]\w)"
)
_WHOLE_NUMBER = re.compile(rf"(?:tensor\()?({_NUMBER}){_UNIT}[,;)%]*")
_HASH = re.compile(r"(?:\w+:|0x)?[0-9a-fA-F]{6,}")
_FRAME = re.compile(r'\s*File ".*", line \d|\S+:\d+: \w*Warning: ')
_EXCEPTION = re.compile(r"[\w.]+(?:: |$)")
_HINTS = ("]:", 'File "', "Warning: ", "= FAILURES =")


@dataclass
class Readings:
    last: dict[str, MetricValue] = field(default_factory=dict)
    series: dict[str, bytes] = field(default_factory=dict)  # of the declared ones; see `Outcome`
    units: dict[str, str] = field(default_factory=dict)  # of the declared ones that have one
    not_numbers: set[str] = field(default_factory=set)  # the declared ones that were ever NaN

    def add(self, text: str, declared: Sequence[Metric]) -> None:
        """Take in the next piece of one rank's output."""
        newest: dict[str, MetricValue] = {}
        names = {metric.name for metric in declared}
        for name, number, _ in reversed(_PRINTED.findall(text) if "=" in text else ()):
            if name not in newest and name not in names and not _is_secret(name):
                newest[name] = _value(number)
        older = (pair for pair in self.last.items() if pair[0] not in newest)
        pairs = enumerate([*newest.items(), *older])
        self.last = {name: value for n, (name, value) in pairs if n < MOST_METRICS or name in names}
        for metric in declared:
            if found := list(_declared(text, metric)):
                name, values = metric.name, [value for value, _ in found]
                self.units[name] = found[-1][1]
                if "nan" in values:
                    self.not_numbers.add(name)
                self.last[name] = "nan" if name in self.not_numbers else values[-1]
                self.series[name] = self.series.get(name, b"") + _packed(values)


def read(
    logs: Iterable[Iterable[str]], declared: Sequence[Metric], exceptions: Iterable[str] = ()
) -> Readings:
    """Each metric as the lowest rank that has it printed it.

    `logs` come lowest rank first, each in blocks. What `exceptions` hold is not output, even where
    a log has it.
    """
    unprinted = {line.strip() for text in exceptions for line in text.split("\n")}
    names, found = {metric.name for metric in declared}, Readings()
    for log in logs:
        ranks: dict[int, Readings] = {}
        for rank, text in _by_rank(log, unprinted):
            ranks.setdefault(rank, Readings()).add(text, declared)
        for _, own in sorted(ranks.items()):
            found.not_numbers |= own.not_numbers
            found.series, found.units = own.series | found.series, own.units | found.units
            for name, value in own.last.items():
                if name in names or len(found.last) < MOST_METRICS + len(names):
                    found.last.setdefault(name, value)
    return found


def _by_rank(blocks: Iterable[str], unprinted: set[str]) -> Iterator[tuple[int, str]]:
    """Pieces without the source code and errors that tracebacks, warnings and pytest quote."""
    quoting: dict[str, str] = {}
    in_failures = False
    for block in blocks:
        if not (quoting or in_failures or any(hint in block for hint in _HINTS)):
            yield 0, block
            continue
        ranks: dict[int, list[str]] = {}
        for raw in block.removesuffix("\n").split("\n"):
            line = parse_line(raw)
            text = line.text
            if text.startswith(("===", "___", "---")):
                in_failures = "= FAILURES =" in text or text.startswith("___")
            if _FRAME.match(text):
                quoting[line.source] = text
                continue
            if line.source in quoting and text[:1].isspace():
                continue
            if "File" in quoting.pop(line.source, "") and _EXCEPTION.match(text):
                continue
            is_quoted = in_failures and (line.quotes or text.startswith(("    ", "E ")))
            if not is_quoted and raw.strip() not in unprinted:
                # The raw line, since what looks like a margin, such as `12: `, may be its own.
                ranks.setdefault((line.rank or 0) if "]" in line.source else 0, []).append(raw)
        yield from ((rank, "\n".join(lines)) for rank, lines in ranks.items())


def _packed(values: Sequence[MetricValue]) -> bytes:
    return gzip.compress(msgspec.json.Encoder().encode_lines(values), 1, mtime=0)


def _unpacked(series: bytes) -> Iterator[MetricValue]:
    return map(msgspec.json.decode, gzip.open(io.BytesIO(series)))


def _is_secret(name: str) -> bool:
    return name.isupper() and looks_secret(name, "")


def _declared(text: str, metric: Metric) -> Iterator[tuple[MetricValue, str]]:
    """Each value, with its unit."""
    pattern = metric.regex or rf"{_START}{re.escape(metric.name)}=(\S+)"
    for found in re.finditer(pattern, text, re.MULTILINE):
        token = (found[1 if found.re.groups else 0] or "").strip()
        if number := _WHOLE_NUMBER.fullmatch(token.replace(",", "") if _grouped(token) else token):
            yield _value(number[1]), number[2]
        elif not metric.regex and (printed := _PRINTED.match(text, found.start())):
            yield _value(printed[2]), printed[3]
        else:
            token = token if metric.regex else token.rstrip(",;.)")
            is_text = metric.regex or metric.compare == "exact" or _HASH.fullmatch(token)
            if token and is_text and MASK not in redact(token):  # all secrets would look alike
                yield token[:200], ""


def _grouped(token: str) -> bool:
    return "," in token and bool(re.fullmatch(r"\d{1,3}(?:,\d{3})+(?:\.\d+)?", token))


def _value(number: str) -> MetricValue:
    value = float(number)
    # A hash may happen to look like a number, but one that a float cannot hold.
    if re.fullmatch(r"\d{16,}|\d+[eE]\d{3,}|\d{8,}[eE]\d+", number):
        return number[:200]
    return value if math.isfinite(value) else str(value)


def moved(metric: Metric, old: MetricValue, new: MetricValue) -> bool:
    """Whether the value changed, either way, by more than the metric allows."""
    default = 0.0 if metric.compare == "exact" else DEFAULT_RTOL
    return _differs(new, old, default if metric.rtol is None else metric.rtol)


def is_worse(metric: Metric, old: MetricValue, new: MetricValue) -> bool:
    """Whether it moved, and not the way that is known to be better."""
    try:
        is_better = (float(new) - float(old)) * metric.worse < 0
    except ValueError:  # a hash
        is_better = False
    return moved(metric, old, new) and not is_better


def gate_failure(type_: str, metric: Metric, what: str) -> Signature:
    return _mismatch(type_, metric.name, f"{metric.name} {what}")


def gated_by(signature: Signature, declared: Iterable[Metric]) -> Metric | None:
    """The metric whose gate gave this failure, if one did."""
    if signature.type not in (WORSE, NOT_PRINTED, UNSTEADY):
        return None
    return next(
        (m for m in declared if gate_failure(signature.type, m, "").id == signature.id), None
    )


def _differs(value: MetricValue, reference: MetricValue, rtol: float) -> bool:
    if isinstance(value, str) or isinstance(reference, str):
        return value != reference
    return abs(value - reference) > rtol * abs(reference)


def nan_failure(name: str) -> Signature:
    return _mismatch("NaNMetric", name, f"{name} is NaN")


def parity_failure(
    parity: Parity, own: Outcome, baseline: Outcome, baseline_cell: Cell
) -> Signature | None:
    """The failure of a cell whose metric has left its baseline's, at any step, on one build."""
    name = parity.metric
    value, reference = own.metrics.get(name), baseline.metrics.get(name)
    if reference is None or reference == "nan":
        return None  # the baseline's own trouble says nothing about this cell
    there = f"in the baseline cell ({cell_text(baseline_cell)})"
    if value is None:
        message = f"{name} was not printed, but is {shown(reference)} {there}"
        return _mismatch("MissingMetric", name, message)
    if value == "nan":
        return nan_failure(name)
    if name in own.series and name in baseline.series:
        series = own.series[name], baseline.series[name]
    else:  # a built-in metric has one value, and an old store only the last
        series = _packed([value]), _packed([reference])
    if not (parting := _first_difference(*series, parity.rtol)):
        return None
    step, value, reference = parting
    ours, theirs = ("not printed" if v is None else shown(v) for v in (value, reference))
    message = f"{name} is {ours} at step {step}, against {theirs} {there}; rtol is {parity.rtol:g}"
    if value is None or reference is None:
        message += ". Each cell must print it equally often"
    return _mismatch(PARITY_MISMATCH, name, message)


def tensor_failure(where: str, place: TensorPlace, whose: str) -> Signature:
    """The failure of a cell whose tensors have left its baseline's."""
    size = f"a factor of {place.factor:.4g}" if place.factor else f"{place.relative:.1e} relative"
    message = f"at {where}, it differs from {whose} by {size}"
    return _mismatch(TENSOR_MISMATCH, f"{place.phase} {place.name}", message)


@lru_cache(maxsize=16)  # the prober asks about each run several times
def _first_difference(
    own: bytes, baseline: bytes, rtol: float
) -> tuple[int, MetricValue | None, MetricValue | None] | None:
    """The step, from 1, and both values. A series that has ended has None."""
    for step, (value, reference) in enumerate(zip_longest(_unpacked(own), _unpacked(baseline)), 1):
        if value is None or reference is None or _differs(value, reference, rtol):
            return step, value, reference
    return None


def shown(value: MetricValue) -> str:
    return value if isinstance(value, str) else f"{value:.10g}"


def _mismatch(type_: str, name: str, message: str) -> Signature:
    id_ = hashlib.sha256(f"{type_} {name}".encode()).hexdigest()[:12]
    return Signature(id_, "mismatch", type_, message)
