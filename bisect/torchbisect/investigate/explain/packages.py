"""Two environments of the same files: the package, its first bad release, a pin, and its lines."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

from packaging.version import Version

from torchbisect.builds.differences import package_differences
from torchbisect.builds.moves import Group
from torchbisect.builds.specs import version_of
from torchbisect.investigate import messages
from torchbisect.investigate.change import Change, Side
from torchbisect.investigate.edits import Files
from torchbisect.investigate.explain import files
from torchbisect.investigate.explain.case import Case, Lead
from torchbisect.investigate.explain.case_lab import CaseLab
from torchbisect.investigate.explain.mixes import Guilty, Mixes, loosened
from torchbisect.investigate.explain.results import (
    Follows,
    Leads,
    Narrower,
    NoAnswer,
    Note,
    Proven,
    Result,
)
from torchbisect.investigate.explain.workarounds import Proof, in_job
from torchbisect.investigate.lab import Trial
from torchbisect.investigate.project_builds import on_torch
from torchbisect.investigate.windows import window_between
from torchbisect.model.builds import Build
from torchbisect.model.errors import InfraError, UsageError
from torchbisect.model.plans import COMPILED_AGAINST_TORCH, Job, Repro, Requirement
from torchbisect.model.records import Stop, Workaround, package_changes
from torchbisect_workers.envs import lockfile

MOST_HANDED_ON = 3  # times that a release turns out only to bring another package's


def find_package(case: Case, lab: CaseLab) -> Iterator[Result]:
    """The sides close in on one release of one package, or of those that cannot move apart."""
    change = case.change
    mixes = Mixes(lab, *change.ends.values())
    if stop := _obstacle(change, mixes):
        yield Follows("unknown", stop=stop)
        return
    lab.say(messages.packages_differ(len(mixes.moves.names), *change.ends.values()))
    [[guilty, *partners], *rivals], mending = mixes.causes()
    pair, names = _pair(change, lab, mixes, guilty), guilty.names
    yield from _blamed(pair, lab, names)
    for each in partners:
        yield Leads(Lead(_pair(change, lab, mixes, each), "together"))
    for each in (each for cause in rivals for each in cause):
        yield Leads(Lead(_pair(change, lab, mixes, each), "also"))
    if mending is None:
        back = mixes.build(mixes.moves.names - mixes.moves.held_by(names))
        yield Note(messages.moving_back_told_nothing(names, back, lab.outcomes(Trial(back))))
    if names[0] == "torch":
        pair = _first_bad_torch(case, lab, pair)
    else:
        pair, names, stop = _first_bad_release(lab, pair, names)
        yield from _blamed(pair, lab, names)
        yield NoAnswer(stop=stop)
    if lab.symptom.is_mended_before:
        held = {name: mixes.lines[0].get(name) for name in mending or ()}
        yield from _offer_pins(case, lab, pair, names[0], held)
    if names[0] == "torch":
        yield Leads(Lead(_of_torch(lab, pair), "instead"))


def _obstacle(change: Change, mixes: Mixes) -> Stop | None:
    old, new = (end.packages.folders if end.packages else () for end in change.ends.values())
    if old != new and mixes.behaves_like(()) != "before":
        return messages.differ_in_folders(sorted({*old} ^ {*new}))
    return None if mixes.moves.names else messages.SAME_PACKAGES


def _pair(change: Change, lab: CaseLab, mixes: Mixes, guilty: Guilty) -> Change:
    good, bad = mixes.build(guilty.moved.difference(guilty.names)), mixes.build(guilty.moved)
    lab.each_behaves_like([Trial(good), Trial(bad)], cold=True)  # so that their locks are known
    pair = lab.between(good, bad, (change.far_end,))
    return replace(pair, level="release", confidence=change.confidence, untested=(), first=None)


def _blamed(pair: Change, lab: CaseLab, names: Group) -> Iterator[Result]:
    """The sides, named by the versions of the first of these packages."""

    def side(one: Side) -> Side:
        version = lockfile.versions(lab.lock(one.build)).get(names[0])
        return one._replace(label=messages.version_label(version))

    yield Narrower(replace(pair, before=side(pair.before), after=side(pair.after)))
    if names[0] == "torch":
        yield Follows("torch")
    else:
        yield Follows("package", ", ".join(names))


# Which release


def _first_bad_release(lab: CaseLab, pair: Change, names: Group) -> tuple[Change, Group, Stop]:
    """A release may only bring another package along, whose own releases are then searched."""
    for _ in range(MOST_HANDED_ON):
        closer = _among_releases(lab, pair, names[0])
        if isinstance(closer, Stop):
            return pair, names, closer
        if list(closer.packages) == [names[0]]:
            return closer, names[:1], messages.is_first_bad_release(names[0])
        mixes = Mixes(lab, *closer.ends.values())
        [[guilty, *_], *_], _ = mixes.causes()
        pair = replace(_pair(closer, lab, mixes, guilty), untested=closer.untested)
        is_same, names = guilty.names[0] == names[0], guilty.names
        if is_same:
            return pair, names, messages.is_first_bad_release(names[0])
    return pair, names, messages.handed_on_too_often(names[0])


def _among_releases(lab: CaseLab, pair: Change, name: str) -> Change | Stop:
    before, after = pair.ends.values()
    texts = [lockfile.versions(lab.lock(end)).get(name) for end in (before, after)]
    old, new = (version_of(text or "") for text in texts)
    if not (old and new):
        return messages.has_no_releases_between(name, *texts)
    try:
        listed = lab.catalog.releases_of(
            name, indexes=after.packages.indexes if after.packages else ()
        )
    except (InfraError, UsageError) as error:
        return messages.releases_unavailable(name, error)
    versions = [text for text in listed if min(old, new) < Version(text) < max(old, new)]
    if not versions:
        return messages.is_first_bad_release(name)
    lab.say(messages.releases_between(name, len(versions), str(old), str(new)))
    lock = lab.lock(after)
    inside = [
        replace(loosened(after, lock, {name: f"{name}=={text}"}), label=f"{name} {text}")
        for text in (versions if old < new else versions[::-1])
    ]
    return _located(lab, pair, inside)


def _located(lab: CaseLab, pair: Change, inside: Sequence[Build]) -> Change | Stop:
    builds = [pair.before.build, *inside, pair.after.build]
    located = lab.locate(builds, "release", Trial)
    if isinstance(located, Stop):
        return located
    closer = lab.at(located, builds, lambda build: build)
    closer = replace(closer, level="release", later=(*closer.later, *pair.later), first=None)
    return closer.doubted(pair.confidence)


def _first_bad_torch(case: Case, lab: CaseLab, pair: Change) -> Change:
    before, after = pair.ends.values()
    assert case.cells.plan
    window = window_between(lab.context, case.cells.plan, before.torch, after.torch)
    loose = loosened(after, lab.lock(after), {})
    inside = [replace(on_torch(loose, b), label=b.label) for b in window.builds[1:-1]]
    closer = _located(lab, pair, inside) if inside else pair
    return pair if isinstance(closer, Stop) else closer


def _of_torch(lab: CaseLab, pair: Change) -> Change:
    """The same change, between two plain builds of torch, in a job that brings the rest along."""
    before, after = pair.ends.values()
    lock = lab.lock(after)
    loose, repro = loosened(after, lock, {}), lab.job.repro
    named = {one.name for one in repro.requires}
    tied = [name for name in COMPILED_AGAINST_TORCH if name in lockfile.pins(lock).keys() - named]
    followers = (Requirement(name, name, follows_torch=True) for name in tied)
    requires = (*repro.requires, *followers)
    repro = replace(repro, revision=loose.revision, packages=loose.packages, requires=requires)
    symptom = pair.symptom.of(lab.log.alike(lab.job, in_repro(lab.job, repro)))
    own = CaseLab(lab, Case(replace(pair, symptom=symptom)))
    old, new = before.torch, after.torch
    own.each_behaves_like([Trial(old), Trial(new)], cold=True)
    later = [
        each
        for each in dict.fromkeys(build.torch for build in pair.later)
        if each.label != new.label
    ]
    change = own.between(old, new, later)
    return replace(change, level="nightly" if new.kind == "nightly" else "release")


def in_repro(job: Job, repro: Repro) -> Job:
    return replace(job, repro=repro, baseline=job.baseline and in_repro(job.baseline, repro))


# Which pin mends it


def _offer_pins(
    case: Case, lab: CaseLab, pair: Change, name: str, held: Mapping[str, str | None]
) -> Iterator[Result]:
    """The far end with the last good release, or else with the good side's lines of `held`."""
    far, good = case.change.far_end, pair.before.build
    lock, last_good = lab.lock(far), lockfile.pins(lab.lock(good)).get(name)
    choices = [({name: last_good}, good), (held, case.before)]
    for wanted, donor in (each for each in choices if any(each[0].values())):
        others = {n: v for n, v in wanted.items() if n != "torch" and not lockfile.is_runtime(n)}
        build = loosened(far, lock, others)
        build = on_torch(build, donor) if "torch" in wanted else build
        trial = Trial(replace(build, label=messages.with_(far, f"the older {name}")))
        if lab.behaves_like(trial, cold=True) == "before":
            text = _pins_text(lock, lab.lock(trial.base), name)
            proof = Proof(case, lab, Workaround("release", text))
            yield from proof.in_each_cell(partial(in_job, trial=trial))
            return


def _pins_text(lock: str, mended: str, first: str) -> str:
    """What to install into the one lock's environment, to have the other's."""
    moved, pinned = package_changes(*map(lockfile.versions, (lock, mended))), lockfile.pins(mended)
    names = (name for name in sorted(moved, key=first.__ne__) if not lockfile.is_runtime(name))
    versions = {name: moved[name][1] for name in names if name in pinned}
    return " ".join(f"{n}=={v}" if version_of(v or "") else pinned[n] for n, v in versions.items())


# Which lines


def find_lines(case: Case, lab: CaseLab) -> Iterator[Result]:
    """The fewest hunks of the package's Python whose undo gives the old result."""
    change, before, after = case.change, case.before, case.after
    with lab.site_packages(lab.job, before) as old, lab.site_packages(lab.job, after) as new:
        own = {name: package_differences(old, new, name) for name in change.packages}
    diffs = [diff for each in own.values() for diff in each]
    mix = files.Mix(after, "after", diffs, change.before.label, Files)
    if not diffs or lab.behaves_like(mix.of_files(diffs), cold=True) != "before":
        yield Note(messages.NOT_IN_PACKAGES_PYTHON)
        return
    for result in files.fewest_in_time(lab, mix):
        if isinstance(result, Proven) and len(own) > 1:  # so it is known which of them it is
            paths = set(result.culprit.files)
            names = tuple(name for name in own if any(d.path in paths for d in own[name]))
            yield from _blamed(case.change, lab, names)
        yield result
