"""From what an undo showed to a culprit, to candidates, or to a search that goes on."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from torchbisect.git.commits import Commit
from torchbisect.git.repository import Repository
from torchbisect.investigate import messages
from torchbisect.investigate.explain.case import CommitRange, Suspects
from torchbisect.investigate.explain.commit_trials import CommitTrials
from torchbisect.investigate.explain.history import commit_range
from torchbisect.investigate.explain.results import Candidates, ProvenCommit, SearchAgain
from torchbisect.investigate.explain.undo import Undo, Undoer
from torchbisect.model.errors import InfraError
from torchbisect.model.records import EvidenceKind, Proof

MOST_UNDONE = 16  # after which no more leads are set aside

Conclusion = ProvenCommit | Candidates | SearchAgain  # of a commit level


def proven(
    trials: CommitTrials, commit: Commit, proof: Proof, undo: Undo, evidence: EvidenceKind
) -> ProvenCommit:
    repository, far = trials.repository, undo.at.build
    tight = _tightened(trials, [commit])
    if commit.dropped:
        stop = messages.only_on_older_branch(commit, *trials.ends.values())
        return ProvenCommit(None, evidence, tight, stop=stop)
    stop = messages.proven_by_undo(far, undo.undone[0].rewrites)
    if proof == "build":
        stop = messages.proven_against_parent(far)
    files = commit.files or [change.path for change in commit.changes]
    culprit = replace(commit.record(repository.web, files), proof=proof)
    witness, notes = undo.step and undo.step.base, tuple(_fate(repository, commit))
    undone = (commit, *undo.undone[0].rewrites)
    return ProvenCommit(
        culprit, evidence, tight, witness=witness, notes=notes, undone=undone, stop=stop
    )


def left_open(trials: CommitTrials, suspects: Suspects) -> Candidates:
    """The suspects as the far end has them, with the likely ones first."""
    found = candidates(trials, trials.onward.as_landed(trials.steps(suspects.steps)))
    likely = (trials.route.step(k).sha for k in suspects.likely)
    ordered = dict.fromkeys([*(sha for sha in likely if sha in found.commits), *found.commits])
    nothing_learned = not suspects.is_evidence and len(suspects.steps) == trials.last > 1
    return replace(found, commits=tuple(ordered), level=None if nothing_learned else "commit")


def candidates(trials: CommitTrials, steps: Sequence[Commit]) -> Candidates:
    """These steps, after those set aside that may still be a second cause."""
    aside = trials.set_aside
    gone = {each.commit.sha for each in aside.commits if each.until}
    steps = [step for step in steps if step.sha not in gone] or steps
    every = [*(each.commit for each in aside.standing), *steps]
    return _listed(trials, every, all_in_range=not aside.commits)


def set_aside(trials: CommitTrials, undoer: Undoer, undo: Undo) -> SearchAgain | Candidates | None:
    """What follows an undo that mended nothing: another search, or several causes.

    None if there is no point in another search.
    """
    aside = trials.set_aside
    known = {each.commit.sha for each in aside.commits}
    new = [each for each in undo.undone if each.commit.sha not in known]
    if not new or len(known) >= MOST_UNDONE:
        return None
    aside = replace(aside, commits=(*aside.commits, *new))
    if len(aside.standing) < 2 or undoer.together(aside.standing, undo.at).result != "mends":
        return SearchAgain(aside, undo.at.build)
    needed = undoer.fewest(aside.standing, undo.at)
    if len(needed) < 2:
        return None
    commits = [commit for each in needed for commit in (each.commit, *each.rewrites)]
    stop = messages.several_causes(undo.at.build, commits)
    found = replace(_listed(trials, commits, all_in_range=False), causes=needed, stop=stop)
    return replace(found, evidence="overlay" if undoer.by_overlay else "build")


def _listed(trials: CommitTrials, steps: Sequence[Commit], *, all_in_range: bool) -> Candidates:
    steps = list({step.sha: step for step in steps}.values())
    tight = _tightened(trials, steps)
    if tight and not all_in_range:  # reports look a candidate's subject up among the range's
        listed = {commit.commit for commit in tight.commits}
        outside = (step.record(trials.repository.web) for step in steps if step.sha not in listed)
        tight = tight._replace(commits=(*tight.commits, *outside))
    return Candidates(tuple(step.sha for step in steps), tight)


def _tightened(trials: CommitTrials, steps: Sequence[Commit]) -> CommitRange | None:
    """The steps' range, unless only some of them lie in that of the sides."""
    whole = trials.case.range
    order = {commit.commit: at for at, commit in enumerate(whole.commits if whole else ())}
    if len({step.sha in order for step in steps}) != 1 or any(step.dropped for step in steps):
        return whole
    ordered = sorted(steps, key=lambda step: order.get(step.sha, 0))
    return commit_range(trials.repository, ordered[0].parent, ordered[-1].sha)


def _fate(repository: Repository, commit: Commit) -> Iterator[str]:
    """Notes on where the commit came from, and what became of it."""
    if commit.reverts:
        yield messages.is_revert(commit.sha, commit.reverts)
    if commit.picked_from:
        yield messages.is_cherry_pick(commit.sha, commit.picked_from)
    pr = commit.record(None).pr
    try:
        mentions = list(repository.mentions(commit.sha, *([f"(#{pr})"] if pr else [])))
    except InfraError as error:  # the proof stands without them
        yield messages.reverts_unknown(error)
        return
    for later in mentions:
        if later.reverts and commit.sha.startswith(later.reverts):
            yield messages.was_reverted(commit.sha, later.sha)
        elif pr and later.record(None).pr == pr:
            yield messages.landed_again(pr, later.sha)
