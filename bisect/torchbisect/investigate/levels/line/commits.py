"""From lines to the commits that changed them, and the undo that names one."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial

from torchbisect.git.commits import Change, Commit, uncancelled
from torchbisect.investigate.bracket import Bracket, History
from torchbisect.investigate.levels import blame, leads, restart
from torchbisect.investigate.levels.by_overlay import Overlays
from torchbisect.investigate.levels.line import level, time_limit
from torchbisect.investigate.levels.line.answer import with_commit
from torchbisect.investigate.levels.narrowing import CUT_SHORT, apply
from torchbisect.investigate.trials import OutOfTurnError
from torchbisect.lines.origins import Changed, Mark, Trace, changes_in
from torchbisect.lines.sources import Source
from torchbisect.model.records import Stop
from torchbisect.model.words import count

PROBES_AFTER = 40  # for undoing commits and for source builds, which unasked lines may not spend
MOST_FILES = 200  # of one commit, among which a statement that left its file is looked for
MOST_GUESSES = 3  # commits that are undone because they changed a suspect


def by_lines(
    bracket: Bracket, overlays: Overlays, among: Sequence[int]
) -> tuple[Bracket, list[int]]:
    """The bracket after the search among lines, and the steps that changed what it found.

    It is stopped if no source build need follow.
    """
    builds = overlays.builds
    trials = builds.narrowing.trials
    with trials.holding_back(0 if time_limit.is_asked(trials) else PROBES_AFTER):
        found = level.between_ends(bracket, trials)
    if isinstance(found, Stop):
        return bracket.noting(f"lines were not searched: {found.text}"), []
    bracket = found.onto(bracket)
    if found.stop.code in CUT_SHORT:
        return bracket, []
    if found.stop.code == "max_probes" and not time_limit.is_asked(trials):
        found = replace(found, stop=time_limit.OVER)
    writers = [c for c in authors(builds.history, found.marks) if builds.position(c) in among]
    if not found.culprit or not writers:
        bracket = replace(bracket, stop=None).noting(found.stop.text)
    else:
        landed = restart.as_landed(builds.by_overlay, writers)
        remain = f"{count(len(landed), 'commit')} changed these lines, and none is proven alone"
        bracket = blame.leave_open(bracket, builds.repository, landed)
        bracket = bracket.stopped(
            Stop("no_evidence", f"{remain}; the diff is a start for a revert")
        )
    named = apply(lambda *_: _undo_each(bracket, overlays, writers), bracket, trials)
    return named, list(map(builds.position, writers))


def _undo_each(bracket: Bracket, overlays: Overlays, writers: Sequence[Commit]) -> Bracket:
    """The bracket of the one commit whose undo restores the old result, if there is just one."""
    builds, lines = overlays.builds, bracket.culprit
    try:
        with time_limit.limited(builds.narrowing.trials):
            tried = writers[: leads.FEW if lines else MOST_GUESSES]
            undos = [(commit, builds.by_overlay.alone(commit)) for commit in tried]
            mending = [(commit, undo) for commit, undo in undos if undo.result == "mends"]
            if len(mending) != 1:
                return bracket
            [(commit, undo)] = mending
            redo = leads.redo(overlays, commit)
    except OutOfTurnError:
        return bracket.stopped(time_limit.OVER) if bracket.stop else bracket
    # An undo that no proven line vouches for may only have caused a graph break.
    if not lines and redo != "after":
        return bracket
    # It is not enough by itself, so a later commit may have set it off.
    if redo == "before" and builds.position(commit) < builds.last:
        why = f"undoing {commit.sha[:12]} restores the old result, but adding it alone changes none"
        return replace(bracket, stop=None).noting(why)
    redone = redo == "after"
    named = leads.named(replace(bracket, suspects=(), parting=None), overlays, commit, undo, redone)
    return replace(named, culprit=with_commit(lines, named.culprit) if lines else named.culprit)


def authors(history: History, marks: Iterable[Mark]) -> list[Commit]:
    """The route's steps that wrote these statements or their earlier versions, newest first."""
    repository, route = history
    trace, fetched, found = Trace(marks), set[str](), []

    def read(changes: Sequence[Change]) -> list[Changed]:
        blobs = repository.blobs(blob for c in changes for blob in (c.old, c.new) if blob)
        pairs = ([Source(c.path, blobs[b]) if b else None for b in (c.old, c.new)] for c in changes)
        return [each for pair in pairs for each in changes_in(*pair)]

    for at, step in reversed(list(enumerate(route.steps, 1))):
        if new := trace.paths - fetched:  # once, and again only if they came from another file
            touching = (s for s in route.steps[:at] if any(c.path in new for c in s.changes))
            changes = (c for s in touching for part in _parted(s, new) for c in part)
            repository.fetch_blobs(blob for c in changes for blob in (c.old, c.new) if blob)
            fetched |= new
        near, far = _parted(step, trace.paths)
        if near and trace.wrote(read(near), partial(read, far)):
            found.append(step)
    return uncancelled(found[::-1])[::-1]


def _parted(step: Commit, paths: set[str]) -> tuple[list[Change], list[Change]]:
    """The step's changes to these Python files, and to the others."""
    python = [change for change in step.changes if change.python and change.path.endswith(".py")]
    others = [change for change in python if change.path not in paths]
    return [change for change in python if change.path in paths], others[:MOST_FILES]
