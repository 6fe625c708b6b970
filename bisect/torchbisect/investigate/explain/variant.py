"""Was it the version at all? Sides of two variants are parted into a step of each kind."""

from collections.abc import Iterator

from torchbisect.investigate import messages
from torchbisect.investigate.change import Change
from torchbisect.investigate.explain.case import Case
from torchbisect.investigate.explain.case_lab import CaseLab
from torchbisect.investigate.explain.results import Follows, Narrower, Result
from torchbisect.investigate.lab import Trial
from torchbisect.model.builds import Build
from torchbisect.model.errors import InfraError, UsageError


def find_variant(case: Case, lab: CaseLab) -> Iterator[Result]:
    """Sides of one variant, or that the change follows the variant."""
    while variants := case.variants:
        old, new = case.change.ends.values()
        is_one_commit = old.commit is not None and old.commit == new.commit
        if old.label == new.label and (_is_published(old, new) or is_one_commit):
            yield Follows("variant", stop=messages.follows_variant(new, *variants))
            return
        if not (closer := _closer(case.change, variants, lab)):
            return
        yield closer
        case = closer.onto(case)


def _closer(change: Change, variants: tuple[str, str], lab: CaseLab) -> Narrower | None:
    """The half in which the change lies, parted by one side's version in the other's variant."""
    old, new = change.ends.values()
    for build, variant in zip((new, old), variants, strict=True):
        if not (middle := _in_variant(lab, build, variant)):
            continue
        lab.say(messages.trying_variant(middle))
        seen = lab.behaves_like(Trial(middle), cold=True)
        if seen == "before":
            return Narrower(lab.between(middle, new, change.later))
        if seen == "after":
            return Narrower(lab.between(old, middle, (new, *change.later)))
    return None


def _is_published(*builds: Build) -> bool:
    return all(build.kind in ("release", "nightly") for build in builds)


def _in_variant(lab: CaseLab, build: Build, variant: str) -> Build | None:
    if not _is_published(build):
        return None
    try:
        found = lab.catalog.resolve(f"{build.label}+{variant}")
    except (InfraError, UsageError):
        return None
    return found if found.variant == variant and not found.unavailable else None
