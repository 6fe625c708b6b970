"""The shortest command that shows a finding again."""

import shlex
from collections.abc import Iterator, Sequence

from torchbisect.records import Build, Finding
from torchbisect.settings import SearchOptions

# The flags that bear on the result, by their field's name.
_CARRIED = (
    *("config", "ranks", "timeout", "requirements", "as_of", "python", "device", "variant"),
    *("index", "nightly_index", "torch_repo", "source_command", "depth"),
    *("expect", "like", "metric", "package", "package_repo", "torch"),
)
_DEFAULTS = {"installer": "uv", "launcher": "auto", "from_source": "ask"}


def repeat_command(
    finding: Finding,
    repro: str,
    command: Sequence[str],
    options: SearchOptions,
    groups: Sequence[object],
) -> str:
    values = {name: value for group in (*groups, options) for name, value in vars(group).items()}
    words = ["bisect", "start", *([] if command else [repro]), *_ends(finding, options)]
    for axis, value in finding.cell.items():
        words += ["--case", value] if axis == "case" else ["--set", f"{axis}={value}"]
    for name in (*_CARRIED, *_DEFAULTS):
        flag = "--with" if name == "requirements" else f"--{name.replace('_', '-')}"
        given = values.get(name)
        for each in given if isinstance(given, list) else [given]:
            words += [] if each in (None, _DEFAULTS.get(name)) else [flag, str(each)]
    return shlex.join([*words, *(["--", *command] if command else [])])


def _ends(finding: Finding, options: SearchOptions) -> Iterator[str]:
    good, bad = options.good, options.bad
    before = _spelled(finding.before, finding.before_build)
    after = _spelled(finding.after, finding.after_build)
    is_located = finding.kind in ("regression", "fix", "changed")
    if before and after and before != after and is_located:
        good, bad = (after, before) if finding.kind == "fix" else (before, after)
    if good:
        yield from ("--good", good)
    if bad:
        yield from ("--bad", bad)
    if options.find and not (is_located and before and after and finding.kind != "changed"):
        yield from ("--find", options.find)


def _spelled(label: str | None, build: Build | None) -> str | None:
    """A wheel or an interpreter has no name but the path that the user gave."""
    return None if build is None or build.kind in ("wheel", "interpreter") else label
