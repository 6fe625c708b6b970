"""The project's own commits: which one, whether by its files or its pins, and then its hunks."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from torchbisect.git.commits import Commit
from torchbisect.git.patches import backwards, patched
from torchbisect.investigate import messages
from torchbisect.investigate.change import Change, End
from torchbisect.investigate.explain import files, history, source_builds
from torchbisect.investigate.explain.case import Case, Lead, PythonStep
from torchbisect.investigate.explain.case_lab import CaseLab
from torchbisect.investigate.explain.results import (
    Follows,
    InFiles,
    InSource,
    Leads,
    Narrower,
    NoAnswer,
    Note,
    ProvenCommit,
    Result,
)
from torchbisect.investigate.explain.undo import PROVING_RUNS
from torchbisect.investigate.explain.workarounds import Proof, in_job
from torchbisect.investigate.lab import Trial
from torchbisect.investigate.project_builds import OwnFiles, ProjectBuilds, crossed
from torchbisect.model.builds import Build
from torchbisect.model.records import Stop, Workaround


def commit_of(build: Build) -> str:
    return build.revision.commit if build.revision else ""


def far_end(change: Change) -> Build:
    return (change.later or [change.after.build])[-1]


def _builds(lab: CaseLab) -> ProjectBuilds:
    return ProjectBuilds(lab.context, lab.job.repro)


# Which commit


def list_commits(case: Case, lab: CaseLab) -> Iterator[Result]:
    yield Follows("project")
    yield InSource("revision")
    start, end = map(commit_of, case.change.ends.values())
    yield from history.every_commit(case.change, _builds(lab).checkout.repository, start, end)


def find_commit(case: Case, lab: CaseLab) -> Iterator[Result]:
    """Proven as a commit of torch is, by its parent and by an undo on the far end."""
    proven = None
    for result in source_builds.find_commit(case, lab):
        if isinstance(result, ProvenCommit) and result.culprit:
            result = proven = _by_its_undo(result, far_end(case.change))
        yield result
    while proven and (inner := _inside_merge(case, lab, proven)):
        proven = inner
        yield inner
    if proven:
        yield from _offer_revert(case, lab, proven)


def _by_its_undo(found: ProvenCommit, far: Build) -> ProvenCommit:
    if not (found.witness and found.culprit):
        return found
    stop = messages.proven_by_undo(far, found.undone[1:])
    return replace(found, culprit=replace(found.culprit, proof="undo"), stop=stop)


def _inside_merge(case: Case, lab: CaseLab, found: ProvenCommit) -> ProvenCommit | None:
    """The commit of the merged branch that begins the change, if its undo proves it too."""
    builds, merge, far = _builds(lab), found.undone[0], far_end(case.change)
    repository = builds.checkout.repository
    if not (branch := repository.merged_by(merge.sha)):
        return None
    lab.say(messages.inside_merge(merge.sha, len(branch)))
    listed = [builds.listed(far, sha) for sha in (branch[0].parent, *(c.sha for c in branch))]
    located = lab.locate(listed, "commit", lambda build: Trial(builds.prepared(build)))
    if isinstance(located, Stop) or located.after - located.before > 1:
        return None
    commit = branch[located.after - 1]
    if not (witness := _without(lab, far, commit)):
        return None
    changed = [change.path for change in commit.changes]
    culprit = replace(commit.record(repository.web, changed), proof="undo")
    tight = history.commit_range(repository, commit.parent, commit.sha)
    notes, stop = (messages.merged_by(commit.sha, merge),), messages.proven_by_undo(far, ())
    return ProvenCommit(culprit, "revision", tight, None, witness, notes, (commit,), stop=stop)


def _without(lab: CaseLab, far: Build, commit: Commit) -> Build | None:
    """The far end with the commit undone, if that applies and gives the old result."""
    builds = _builds(lab)
    patch = patched(builds.checkout.repository, commit_of(far), backwards([commit]))
    if patch.clashes:
        return None
    label = messages.without(far, messages.some_commits(commit.sha, 1))
    build = replace(builds.at(far, commit_of(far), patch.sources), label=label)
    mends = lab.behaves_like(Trial(build), cold=True, runs=PROVING_RUNS) == "before"
    return build if mends else None


def _offer_revert(case: Case, lab: CaseLab, found: ProvenCommit) -> Iterator[Result]:
    if not (witness := found.witness) or lab.symptom.is_fix:
        return
    checkout = _builds(lab).checkout
    shas = [commit.sha for commit in reversed(found.undone)]
    committed = [sha for sha in shas if sha not in checkout.uncommitted]
    has_merge = any(map(checkout.repository.merged_by, committed))
    text = messages.revert(committed, has_merge=has_merge, with_stash=committed != shas)
    proof = Proof(case, lab, Workaround("revert", text))
    yield from proof.in_each_cell(lambda job: in_job(job, Trial(witness)))


# Its files, or its pins


def find_part(case: Case, lab: CaseLab) -> Iterator[Result]:
    """Whether the commit's files or the packages that it brings matter, and with what else."""
    good, bad = _around_culprit(case, lab)
    old, new = lab.lock(good), lab.lock(bad)
    seen: Sequence[End | None] = ("before", "after")
    old_files, new_files = good, bad  # each with the other side's packages
    if old != new:
        lab.say(messages.CROSSING_FILES_AND_PACKAGES)
        old_files, new_files = crossed(good, bad, new), crossed(bad, good, old)
        seen = lab.each_behaves_like([Trial(old_files), Trial(new_files)], cold=True)
    of_files = _telling(
        seen[0] == "before", (old_files, bad), seen[1] == "after", (good, new_files)
    )
    of_pins = _telling(seen[1] == "before", (new_files, bad), seen[0] == "after", (good, old_files))
    if of_files:
        yield InFiles(_step(lab, *of_files))
    if of_pins:
        lead = Lead(_between(case, lab, *of_pins), "together" if seen[0] == "before" else "also")
        yield Leads(lead if of_files else lead._replace(how="moves"))
    if not (of_files or of_pins):
        yield Note(messages.FILES_AND_PACKAGES_DO_NOT_MIX)
    elif (first := case.change.first) and not of_pins:
        yield from _with_earlier_pins(case, lab, first, bad)
    elif first and not of_files and seen[1] == "before":
        yield from _with_earlier_files(case, lab, first, bad)


def _telling(
    mends: bool, undone: tuple[Build, Build], breaks: bool, added: tuple[Build, Build]
) -> tuple[Build, Build] | None:
    """A good and a bad build that differ in one part alone, the nearer to the bad side first."""
    if mends:
        return undone
    return added if breaks else None


def _around_culprit(case: Case, lab: CaseLab) -> tuple[Build, Build]:
    """The far end without it and with it, or else its parent and itself."""
    if witness := case.answer.witness:
        return witness, far_end(case.change)
    assert case.answer.range
    good, bad = (_builds(lab).at(case.change.after.build, sha) for sha in case.answer.range.ends)
    return good, bad


def _step(lab: CaseLab, good: Build, bad: Build) -> PythonStep:
    assert good.revision and bad.revision
    diffs = _builds(lab).checkout.diffs(good.revision.tree, bad.revision.tree)
    return PythonStep(bad, tuple(diffs), "", "after")


def _between(case: Case, lab: CaseLab, good: Build, bad: Build) -> Change:
    far = far_end(case.change)
    return replace(lab.between(good, bad, () if bad == far else (far,)), first=None, untested=())


def _with_earlier_pins(case: Case, lab: CaseLab, first: Build, bad: Build) -> Iterator[Result]:
    """The commit's files may fail only with a package that had moved before it."""
    if (lock := lab.lock(first)) and lock != lab.lock(bad):
        then = crossed(bad, first, lock)
        if lab.behaves_like(Trial(then), cold=True) == "before":
            yield Leads(Lead(_between(case, lab, then, bad), "together"))


def _with_earlier_files(case: Case, lab: CaseLab, first: Build, bad: Build) -> Iterator[Result]:
    """The commit's pins may fail only with a call that had come before it."""
    if found := _among_commits(lab, commit_of(first), crossed(bad, bad, lab.lock(bad))):
        yield Leads(Lead(found, "together"))


def _among_commits(lab: CaseLab, start: str, end: Build) -> Change | None:
    """Where the change begins, if every commit from `start` has the packages of `end`."""
    builds = _builds(lab)
    if lab.behaves_like(Trial(builds.at(end, start)), cold=True) != "before":
        return None
    shas = builds.checkout.repository.line(start, commit_of(end))
    listed = [builds.at(end, start), *(builds.listed(end, sha) for sha in shas[1:-1])]
    listed.append(builds.at(end, shas[-1]))
    located = lab.locate(listed, "commit", lambda build: Trial(builds.prepared(build)))
    if isinstance(located, Stop):
        return None
    return replace(lab.at(located, listed, builds.prepared), level="commit", first=None)


def find_hunks(case: Case, lab: CaseLab) -> Iterator[Result]:
    """The fewest of the commit's hunks whose undo gives the old result."""
    step = case.answer.python_step
    assert step
    mix = files.Mix(step.base, step.end, step.diffs, messages.ITS_PARENT, OwnFiles)
    if step.diffs and lab.behaves_like(mix.of_files(step.diffs), cold=True) == "before":
        yield from files.fewest(lab, mix)
    else:
        yield NoAnswer(stop=messages.proven_but(messages.NOT_IN_CONTENT))


# Two environments of one old commit


def follow_to_far_end(case: Case, lab: CaseLab) -> Iterator[Result]:
    """The packages broke an old revision. Are they what breaks the newest?"""
    change, far = case.change, far_end(case.change)
    before = change.before.build
    then = crossed(far, before, lab.lock(before))
    seen = lab.behaves_like(Trial(then), cold=True)
    if seen == "before":
        yield Narrower(lab.between(then, far, ()).doubted(change.confidence))
    elif seen == "after" and (found := _among_commits(lab, commit_of(before), then)):
        yield Note(messages.packages_break_it_too(change.after.build))
        yield Leads(Lead(found, "instead"))
    else:
        yield Note(messages.packages_not_tried_on(far))
