"""What a search is asked, resolved once from the flags and from what an issue's text says."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from packaging.version import Version

from torchbisect.failures import signatures
from torchbisect.failures.changes import age
from torchbisect.investigate import messages
from torchbisect.investigate.context import Context
from torchbisect.investigate.targets import Expected, FailureTarget
from torchbisect.model.builds import Build, Window
from torchbisect.model.errors import InfraError, UsageError
from torchbisect.model.options import Find, SearchOptions
from torchbisect.model.plans import Job, Origin, Plan
from torchbisect.model.records import LOCATED, UNFINISHED, Finding

_NOT_THE_ENDS = (*UNFINISHED, "no_start")  # other ends would fare no better


@dataclass(frozen=True)
class Question:
    plan: Plan
    subjects: Sequence[Job]  # its cells, or some tests in them
    window: Window  # the two sides, and what lies between
    find: Find = "regression"
    failure: FailureTarget | None = None  # None: any
    is_hint: bool = False  # an issue's text named the failure, and not the user
    metric: str | None = None  # observed in place of failures
    bad_end_given: bool = True  # else the nearest build that can be tested stands for it
    looks_inside: bool = True  # if the ends show no change

    @property
    def is_reversed(self) -> bool:
        """Whether the bad end is the old one, so that the same search runs towards the past."""
        return self.find == "fix" and self.window.old_end_given

    @property
    def is_open_fix(self) -> bool:
        """Whether a fix is sought with no bad end: only a look inside can find the failure."""
        return self.find == "fix" and not self.window.old_end_given

    @property
    def order(self) -> range:
        """The window's builds, from the end that should be good to the one that should be bad."""
        every = range(len(self.window.builds))
        return every[::-1] if self.is_reversed else every

    @property
    def bad_end(self) -> int | None:
        """Where the user said that it fails."""
        return self.order[-1] if self.bad_end_given and self.find != "all" else None

    def span_to(self, index: int) -> range:
        """The builds from the good end to this one."""
        return self.order[: self.order.index(index) + 1]


def asked(
    options: SearchOptions, plan: Plan, window: Window, hint: FailureTarget | None
) -> Question:
    """The question of `bisect start`. `hint` is the failure that an issue's text names."""
    find = options.find or "regression"
    if window.reversed and find != "all":
        find = "fix"
    given = window.new_end_given
    if find == "fix" and window.old_end_given:
        given = window.reversed or options.good is not None
    failure = named_failure(options) or hint
    return Question(plan, plan.jobs, window, find, failure, hint is not None, options.metric, given)


def named_failure(options: SearchOptions) -> FailureTarget | None:
    """The failure that `--expect` or `--like` names."""
    if options.like is not None:
        return FailureTarget(tuple(signatures.read_log(options.like)))
    return None if options.expect is None else Expected(regex=options.expect)


# What an issue's text says fills in what the flags leave open. That only steers.


def with_ends(context: Context, origin: Origin) -> Context:
    """The context with the issue's versions, where they can be had and agree with the flags."""
    options, say = context.options, context.progress.say
    if options.torch or options.project_sides or (options.good and options.bad):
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
                say(messages.left_out_end(name, text))
    given = _usable(context, options.good or options.bad or "")
    good, bad = (ends.get(name, given) for name in ("good", "bad"))
    is_fix = options.find == "fix"
    if good and bad and age(good) >= age(bad) and not (is_fix and good != bad):
        ends.pop("good" if "good" in ends else "bad", None)
    for name, build in ends.items():
        say(messages.took_end(name, build))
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
    wrong = {name: taken for name, taken, kept in ends if taken != kept}
    if not wrong:
        return None
    context.progress.say(messages.wrong_ends(wrong))
    return replace(context, options=replace(options, good=good, bad=bad))


def hinted_failure(context: Context, origin: Origin) -> FailureTarget | None:
    options = context.options
    if not origin.errors or options.metric or options.like or options.expect:
        return None
    for error in origin.errors[:3]:
        context.progress.say(messages.took_error(error))
    return FailureTarget(origin.errors)


def _usable(context: Context, spec: str) -> Build | None:
    with suppress(UsageError, InfraError):
        build = context.catalog.prepare(context.catalog.resolve(spec)) if spec else None
        return build if build and not build.unavailable else None
    return None
