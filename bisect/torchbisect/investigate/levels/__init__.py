"""From a located pair down to the nightly, the commit and the file.

Each level is a function from a bracket to a narrower one, or to a `Stop`.
"""

from dataclasses import replace

from torchbisect.investigate.bracket import Bracket
from torchbisect.investigate.levels import cause, commit, file, history, nightly, package
from torchbisect.investigate.levels.narrowing import CUT_SHORT, Narrow, apply
from torchbisect.investigate.trials import Trials

OF_TORCH: tuple[Narrow, ...] = (
    history.compare_wheels,
    nightly.find_nightlies,
    history.list_commits,
    cause.find_cause,
    commit.find_commit,
    file.find_files,
)
OF_A_PACKAGE: tuple[Narrow, ...] = (package.blame_package, package.find_commit)


def narrow(first: Bracket, trials: Trials) -> Bracket:
    """The narrowest bracket that the options and the evidence allow, with why it is the last."""
    bracket = replace(first, stop=None)
    for level in OF_A_PACKAGE if trials.context.options.package else OF_TORCH:
        bracket = apply(level, bracket, trials)
        if bracket.stop:
            break
    if first.stop and bracket.level == first.level:
        bracket = bracket.noting(first.stop.text)  # what the search said of its pair still holds
    return _with_reasons(bracket)


def _with_reasons(bracket: Bracket) -> Bracket:
    """The bracket, with a stop that first tells why the levels above gave no answer."""
    stop, notes = bracket.stop, bracket.notes
    if stop is None or stop.code in CUT_SHORT:
        return bracket
    if reason := bracket.passed_over.get("commit"):
        stop = stop.after(reason)
    # With a deeper answer, that nightlies gave none is only a note.
    if bracket.level == "release" and (reason := bracket.passed_over.get("nightly")):
        stop, notes = stop.after(reason), tuple(note for note in notes if note != reason)
    return replace(bracket, stop=stop, notes=notes)
