"""The project's own commits: which one, whether by its files or its pins, and then its hunks."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from torchbisect.git.commits import Commit, FileChange
from torchbisect.git.patches import backwards, patched, rewrites
from torchbisect.investigate import messages
from torchbisect.investigate.change import Change, End
from torchbisect.investigate.explain import blame, files, history, source_builds
from torchbisect.investigate.explain.blame import MOST_UNDONE
from torchbisect.investigate.explain.case import Case, Lead, PythonStep, Undone
from torchbisect.investigate.explain.case_lab import CaseLab
from torchbisect.investigate.explain.commit_trials import CommitTrials, commit_trials
from torchbisect.investigate.explain.overlays import FEW
from torchbisect.investigate.explain.results import (
    Candidates,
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
    trials = commit_trials(case, lab)
    found: Candidates | ProvenCommit | None = None
    for result in source_builds.find_commit(case, lab):
        if isinstance(result, Candidates) and result.stop:
            found = result
        elif isinstance(result, ProvenCommit) and result.culprit:
            found = _by_its_undo(result, case.change.far_end)
        yield found or result
    if isinstance(found, Candidates):
        yield (found := _by_undoing(trials, found))
    if isinstance(found, ProvenCommit) and found.witness and len(found.undone) > 1:
        alone = _undone_alone(lab, case.change.far_end, found)
        yield (found := alone or _latest_needed(trials, found.undone) or found)
    while isinstance(found, ProvenCommit) and (inner := _inside_merge(case, lab, found)):
        yield (found := inner)
    has_causes = isinstance(found, Candidates) and found.causes
    if found and found.stop and (has_causes or len(found.undone) > 1):
        yield Note(found.stop.text)  # as later levels have stops of their own
    if found and found.witness and lab.symptom.is_mended_before:
        kept = found.kept if isinstance(found, ProvenCommit) else ()
        yield from _offer_revert(case, lab, found.witness, found.undone, kept)


def _by_undoing(trials: CommitTrials, left: Candidates) -> Candidates | ProvenCommit:
    """Commits that do not run can still be undone on the far end, and so can several causes."""
    undoer, onward = trials.by_build, trials.onward
    steps = [step for step in trials.route.steps if step.sha in left.commits]
    likely = left.causes
    if not likely and undoer.together([Undone(step) for step in steps]).result == "mends":
        likely = undoer.fewest([Undone(step) for step in steps], onward.end)
    for commit in [each.commit for each in likely or ()] or steps[::-1][:MOST_UNDONE]:
        if proven := _latest_needed(trials, _on_its_lines(trials, commit)):
            return proven
    if not left.causes and len(steps) > 1:
        left = replace(left, stop=messages.commits_do_not_run(len(steps)))
    if not likely:
        return left
    undo, first = undoer.together(likely), [each.commit.sha for each in likely]
    return replace(
        left,
        commits=tuple(dict.fromkeys([*first, *(() if left.causes else left.commits)])),
        witness=undo.step and undo.step.base,
        undone=tuple(commit for each in likely for commit in (each.commit, *each.rewrites)),
    )


def _on_its_lines(trials: CommitTrials, commit: Commit) -> list[Commit]:
    """The commit and each later one that changes its lines, or those of a revert of it."""
    later = list(rewrites(trials.repository, commit.changes, trials.onward.after(commit)))
    commits = [commit, *(each.commit for each in later)]
    if later and later[-1].takes_back:
        return commits[:-1] + _on_its_lines(trials, commits[-1])
    return commits


def _latest_needed(trials: CommitTrials, commits: Sequence[Commit]) -> ProvenCommit | None:
    """Of commits that change the same lines in turn, the last that must be undone with the rest.

    A pin may be moved again and again, and only one of those moves brings the change.
    """
    for at in reversed(range(len(commits))):
        undone = Undone(commits[at], tuple(commits[at + 1 :]))
        undo = trials.by_build.together([undone], runs=PROVING_RUNS)
        if undo.result == "mends":
            return blame.proven(trials, commits[at], "undo", undo, "revision")
        if undo.result != "persists":  # so it cannot be told from the one before it
            break
    return None


def _by_its_undo(found: ProvenCommit, far: Build) -> ProvenCommit:
    if not (found.witness and found.culprit):
        return found
    stop = messages.proven_by_undo(far, found.undone[1:])
    return replace(found, culprit=replace(found.culprit, proof="undo"), stop=stop)


def _inside_merge(case: Case, lab: CaseLab, found: ProvenCommit) -> ProvenCommit | None:
    """The commit of the merged branch that brings the change, if its undo proves it too.

    The branch is taken back from the far end: by itself it may work, or fail for other causes.
    """
    builds, merge, far = _builds(lab), found.undone[0], case.change.far_end
    repository = builds.checkout.repository
    if not (branch := repository.merged_by(merge.sha)):
        return None
    lab.say(messages.inside_merge(merge.sha, len(branch)))
    shas = [branch[0].parent, *(commit.sha for commit in branch)]

    def up_to(listed: Build) -> Trial:
        later = branch[shas.index(commit_of(listed)) :]
        patch = patched(repository, commit_of(far), backwards(later))
        label = messages.with_(far, messages.branch_up_to(commit_of(listed)))
        return Trial(replace(builds.at(far, commit_of(far), patch.sources), label=label))

    located = lab.locate([builds.listed(far, sha) for sha in shas], "commit", up_to)
    inside = () if isinstance(located, Stop) else branch[located.before : located.after]
    for commit in inside[:FEW]:
        changed = [change.path for change in commit.changes]
        culprit = replace(commit.record(repository.web, changed), proof="undo")
        tight = history.commit_range(repository, commit.parent, commit.sha)
        notes = (messages.merged_by(commit.sha, merge),)
        likely = ProvenCommit(culprit, "revision", tight, notes=notes, undone=(commit,))
        if proven := _undone_alone(lab, far, likely):
            return proven
    return None


def _undone_alone(lab: CaseLab, far: Build, found: ProvenCommit) -> ProvenCommit | None:
    """The commit as proven, if undoing it without any later one gives the old result.

    Files in which the undo clashes stay as they are. Otherwise a changelog would take every later
    commit along.
    """
    commit, repository = found.undone[0], _builds(lab).checkout.repository
    undo = backwards([commit])
    kept = sorted({change.path for change in patched(repository, commit_of(far), undo).clashes})
    changes = [change for change in undo if change.path not in kept]
    label = messages.without(far, messages.some_commits(commit.sha, 1))
    if not (changes and (build := _patched(lab, far, changes, label))):
        return None
    for runs in (1, PROVING_RUNS):
        if lab.behaves_like(Trial(build), cold=True, runs=runs) != "before":
            return None
    stop = messages.proven_by_undo(far, ())
    return replace(found, witness=build, undone=(commit,), kept=tuple(kept), stop=stop)


def _patched(lab: CaseLab, base: Build, changes: Sequence[FileChange], label: str) -> Build | None:
    builds = _builds(lab)
    patch = patched(builds.checkout.repository, commit_of(base), changes)
    if patch.clashes:
        return None
    return replace(builds.at(base, commit_of(base), patch.sources), label=label)


def _offer_revert(
    case: Case, lab: CaseLab, witness: Build, undone: Sequence[Commit], kept: Sequence[str]
) -> Iterator[Result]:
    checkout = _builds(lab).checkout
    shas = list(dict.fromkeys(commit.sha for commit in reversed(undone)))
    committed = [sha for sha in shas if sha not in checkout.uncommitted]
    has_merge = any(map(checkout.repository.merged_by, committed))
    text = messages.revert(committed, kept, has_merge=has_merge, with_stash=committed != shas)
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
        old_files = replace(crossed(good, bad, new), label=messages.with_(bad, "the older files"))
        new_files = replace(
            crossed(bad, good, old), label=messages.with_(bad, "the older packages")
        )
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
        return witness, case.change.far_end
    commit = _culprit(case, lab)
    assert commit
    at = partial(_builds(lab).at, case.after)
    return at(commit.parent), at(commit.sha)


def _culprit(case: Case, lab: CaseLab) -> Commit | None:
    culprit = case.answer.culprit
    sha = culprit and culprit.commit
    return _builds(lab).checkout.repository.commit(sha) if sha else None


def _step(lab: CaseLab, good: Build, bad: Build) -> PythonStep:
    assert good.revision and bad.revision
    diffs = _builds(lab).checkout.diffs(good.revision.tree, bad.revision.tree)
    return PythonStep(bad, tuple(diffs), "", "after")


def _between(case: Case, lab: CaseLab, good: Build, bad: Build) -> Change:
    far = case.change.far_end
    return replace(lab.between(good, bad, () if bad == far else (far,)), first=None, untested=())


def _with_earlier_pins(case: Case, lab: CaseLab, first: Build, bad: Build) -> Iterator[Result]:
    """The commit's files may fail only with a package that had moved before it."""
    old, new = lab.lock(first), lab.lock(bad)
    if not old or old == new:
        return
    pair = crossed(bad, first, old), bad
    seen = lab.behaves_like(Trial(pair[0]), cold=True)
    if seen is None and (alone := _with_culprit_alone(case, lab, first)):
        # Other commits need the newer packages, so it is tried without them.
        pair = crossed(alone, first, old), crossed(alone, bad, new)
        ends = lab.each_behaves_like(list(map(Trial, pair)), cold=True)
        seen = ends[0] if ends[1] == "after" else None
    if seen == "before":
        yield Leads(Lead(_between(case, lab, *pair), "together"))


def _with_culprit_alone(case: Case, lab: CaseLab, first: Build) -> Build | None:
    if not (commit := _culprit(case, lab)):
        return None
    changes = _builds(lab).checkout.repository.changes(commit.parent, commit.sha)
    return _patched(
        lab, first, changes, messages.with_(first, messages.some_commits(commit.sha, 1))
    )


def _with_earlier_files(case: Case, lab: CaseLab, first: Build, bad: Build) -> Iterator[Result]:
    """The commit's pins may fail only with a call that had come before it."""
    if found := _among_commits(lab, commit_of(first), crossed(bad, bad, lab.lock(bad))):
        yield Leads(Lead(found, "together"))


def _among_commits(lab: CaseLab, start: str, end: Build) -> Change | None:
    """Where the change begins, if every commit from `start` has the packages of `end`."""
    builds = _builds(lab)
    if lab.behaves_like(Trial(builds.at(end, start)), cold=True) == "after":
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
        yield from files.fewest_in_time(lab, mix)
    else:
        yield NoAnswer(stop=messages.proven_but(messages.NOT_IN_CONTENT))


# Two environments of one old commit


def follow_to_far_end(case: Case, lab: CaseLab) -> Iterator[Result]:
    """The packages broke an old revision. Are they what breaks the newest?"""
    change, far = case.change, case.change.far_end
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
