"""The last step: files where two builds' files can be mixed, and otherwise lines."""

from dataclasses import replace

from torchbisect.investigate.bracket import Bracket
from torchbisect.investigate.levels import file
from torchbisect.investigate.levels.narrowing import apply
from torchbisect.investigate.trials import Trials
from torchbisect.model.records import Stop


def find_files_or_lines(bracket: Bracket, trials: Trials) -> Bracket:
    if trials.context.options.depth == "line":
        if bracket.culprit:
            return _below_commit(bracket, trials)
        return _lines(bracket, trials, None)
    found = apply(file.find_files, bracket, trials)
    assert found.stop
    if found.culprit or bracket.python_step or found.stop.code not in ("depth", "no_evidence"):
        return found
    return _lines(bracket, trials, found.stop)


def _lines(bracket: Bracket, trials: Trials, of_files: Stop | None) -> Bracket:
    from torchbisect.investigate.levels.line import level  # most searches never parse anything

    found = level.between_ends(bracket, trials)
    if isinstance(found, Stop):
        return bracket.stopped(of_files or found)
    bracket = found.onto(replace(bracket, lines_tried=True))
    if found.culprit and found.stop.code == "answered":
        step = "`--torch-repo` with a clone of PyTorch names their commit"
        return bracket.stopped(replace(found.stop, text=f"{found.stop.text}; {step}"))
    return bracket


def _below_commit(bracket: Bracket, trials: Trials) -> Bracket:
    from torchbisect.investigate.levels.line import level

    found = level.of_commit(bracket, trials)
    if isinstance(found, Stop) or (not found.culprit and found.stop.code == "needs_build"):
        why = found.text if isinstance(found, Stop) else "no smaller edit flips the result"
        return bracket.stopped(Stop("answered", f"the commit is proven, but {why}"))
    return found.onto(replace(bracket, lines_tried=True))
