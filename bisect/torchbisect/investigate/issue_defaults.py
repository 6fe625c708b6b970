"""Fills in what the flags leave open with what an issue's text says. That only steers."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from packaging.version import Version

from torchbisect.failures.changes import age
from torchbisect.investigate.context import Context
from torchbisect.investigate.stops import UNFINISHED
from torchbisect.investigate.targets import FailureTarget, headline
from torchbisect.model.builds import Build
from torchbisect.model.errors import InfraError, UsageError
from torchbisect.model.options import SearchOptions
from torchbisect.model.plans import Origin
from torchbisect.model.records import LOCATED, Finding

_NOT_THE_ENDS = (*UNFINISHED, "no_start")  # other ends would fare no better


def with_ends(context: Context, origin: Origin) -> Context:
    """The context with the issue's versions, where they can be had and agree with the flags."""
    options, say = context.options, context.progress.say
    if options.package or (options.good and options.bad):
        return context
    ends: dict[str, Build] = {}
    for name, text in (("good", origin.good), ("bad", origin.bad)):
        if text and not getattr(options, name):
            specs = [text]
            if name == "bad":  # a nightly's bug is often in the release that it led to
                specs.append(Version(text).base_version)
            if build := next(filter(None, (_usable(context, spec) for spec in specs)), None):
                ends[name] = build
            else:
                say(f"left out --{name} {text}, which cannot be had here")
    given = _usable(context, options.good or options.bad or "")
    good, bad = (ends.get(name, given) for name in ("good", "bad"))
    is_fix = options.find == "fix"
    if good and bad and age(good) >= age(bad) and not (is_fix and good != bad):
        ends.pop("good" if "good" in ends else "bad", None)
    for name, build in ends.items():
        say(f"took     --{name} {build.label}")
    good_label, bad_label = (ends[n].label if n in ends else None for n in ("good", "bad"))
    options = replace(options, good=options.good or good_label, bad=options.bad or bad_label)
    return replace(context, options=options)


def without_wrong_ends(
    context: Context, flags: SearchOptions, findings: Sequence[Finding]
) -> Context | None:
    """The context to search again with, if the runs did not bear out an end that the text gave."""
    options, kinds = context.options, {finding.kind for finding in findings}
    sought = {*LOCATED} if flags.find in ("fix", "all") else {*LOCATED} - {"fix"}
    is_cut_short = any(finding.stop.code in _NOT_THE_ENDS for finding in findings)
    if kinds & sought or is_cut_short:
        return None
    good, bad = flags.good, flags.bad
    if kinds == {"always_failing"}:
        bad = options.bad
    elif kinds == {"no_failure"}:
        good = options.good
    ends = (("good", options.good, good), ("bad", options.bad, bad))
    wrong = [f"--{name} {taken}" for name, taken, kept in ends if taken != kept]
    if not wrong:
        return None
    context.progress.say(f"the runs do not bear out the issue's {' '.join(wrong)}: searching on")
    return replace(context, options=replace(options, good=good, bad=bad))


def target(context: Context, origin: Origin) -> FailureTarget | None:
    if not origin.errors or context.options.metric:
        return None
    for error in origin.errors[:3]:
        context.progress.say(f"took     the error {headline(error)}")
    return FailureTarget(origin.errors)


def _usable(context: Context, spec: str) -> Build | None:
    with suppress(UsageError, InfraError):
        build = context.catalog.prepare(context.catalog.resolve(spec)) if spec else None
        return build if build and not build.unavailable else None
    return None
