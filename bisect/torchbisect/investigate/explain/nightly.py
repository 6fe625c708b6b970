"""From a pair of releases to a pair of nightlies."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import pairwise

from packaging.version import Version

from torchbisect.builds.revisions import nightlies_on
from torchbisect.investigate import messages
from torchbisect.investigate.change import Change
from torchbisect.investigate.explain.case import Case
from torchbisect.investigate.explain.case_lab import CaseLab
from torchbisect.investigate.explain.history import torch_history
from torchbisect.investigate.explain.results import Doubt, Narrower, NoAnswer, Note, Result
from torchbisect.investigate.lab import Trial
from torchbisect.model.builds import Build
from torchbisect.model.errors import InfraError
from torchbisect.model.records import Stop


def find_nightlies(case: Case, lab: CaseLab) -> Iterator[Result]:
    """Two nightlies as the sides. If they give none, the levels below go on without them."""
    change = case.change
    before, after = change.ends.values()
    kinds = {before.kind, after.kind}
    if kinds & {"wheel", "interpreter"} or case.set_aside.first_seen:
        return
    if kinds == {"nightly"}:
        yield Narrower(replace(change, level="nightly"))
        return
    if same_series(before, after) or change.level == "commit":
        return
    try:
        if "commit" in kinds:
            nightlies = nightlies_on(lab.catalog, *torch_history(change, lab))
        else:
            nightlies = lab.catalog.nightlies_between(before, after)
        inside = [build for build in nightlies if build.label not in (before.label, after.label)]
        yield from _search(change, lab, inside)
    except InfraError as error:
        yield NoAnswer(stop=messages.nightlies_unavailable(error))


def same_series(before: Build, after: Build) -> bool:
    """Whether they are patch releases such as 2.9.0 and 2.9.1, whose branch has no nightlies."""
    if before.kind != "release" or after.kind != "release":
        return False
    return Version(before.label).release[:2] == Version(after.label).release[:2]


def _search(change: Change, lab: CaseLab, nightlies: list[Build]) -> Iterator[Result]:
    if not nightlies:
        yield NoAnswer(stop=messages.NO_NIGHTLY)
        return
    before, after = change.ends.values()
    lab.say(messages.nightlies_between(len(nightlies), before, after))
    # The known ends stay in: the change may lie outside the nightlies that can still be had.
    builds, prepare = [before, *nightlies, after], cache(lab.catalog.prepare)
    located = lab.locate(builds, "nightly", lambda build: Trial(prepare(build)))
    if isinstance(located, Stop):
        yield NoAnswer(stop=messages.nightlies_located_nothing(located))
        return
    yield Doubt(located.confidence)
    old, new = prepare(builds[located.before]), prepare(builds[located.after])
    if (located.before, located.after) == (0, len(builds) - 1):
        yield NoAnswer(stop=messages.no_nightly_told(len(nightlies)))
    elif _is_backwards(old, new):
        release, nightly = (old, new) if old.kind == "release" else (new, old)
        yield NoAnswer(stop=messages.unlike_its_branch_point(release, nightly))
    else:
        closer = lab.at(located, builds, prepare)
        # Nightlies from after a release's branch point do not lead up to it.
        later = [build for build in closer.later if not _is_backwards(build, after)]
        later += _with_nightlies(lab, after, change.later)
        yield Narrower(replace(closer, level="nightly", later=tuple(later)))
        yield Note(messages.narrowed_from(before, after))
        yield Note(located.note)


def _with_nightlies(lab: CaseLab, first: Build, later: Sequence[Build]) -> Iterator[Build]:
    """The later releases, each after the nightlies that led up to it."""
    for old, new in pairwise([first, *later]):
        if old.kind == new.kind == "release" and not same_series(old, new):
            with suppress(InfraError):  # they are only places to look
                for nightly in lab.catalog.nightlies_between(old, new):
                    if not _is_backwards(old, nightly) and not _is_backwards(nightly, new):
                        yield nightly
        yield new


def _is_backwards(old: Build, new: Build) -> bool:
    return "commit" not in (old.kind, new.kind) and Version(old.label) > Version(new.label)
