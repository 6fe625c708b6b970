"""Whether an edited run got its result by leaving work out, as a graph break does."""

from collections.abc import Callable, Collection

from torchbisect.lines.differences import Pair
from torchbisect.lines.recordings import Recording
from torchbisect.model.words import count

# Of the functions that both builds ran. A true undo may take another way to a few of them.
MOST_LOST, FEW = 0.02, 2


def avoidance(
    run: Recording, ends: Pair[Recording], ordinary: Callable[[], Collection[str]] = tuple
) -> str | None:
    """How it differs from both ends, if it does.

    Torch also steers by exceptions, whose number varies with any change. So one counts only if
    it comes from a new place, and is not among the `ordinary` ones that any program causes.
    """
    for name, times in run.raised.most_common():
        most = max(end.raised[name] for end in ends)
        is_new = run.raised_for[name].difference(*(end.raised_for.get(name, ()) for end in ends))
        if times > most and is_new and not (most and name in ordinary()):
            how = "where neither build does" if most else "as neither build does"
            return f"torch raises and catches {name}, {how}"
    both = {called for called in ends[0].callers.keys() & ends[1].callers if "<" not in called[1]}
    lost = sorted(both - run.callers.keys())
    if len(lost) > FEW + MOST_LOST * len(both):
        return f"it skips {len(lost)} of the {count(len(both), 'function')} that both builds run"
    return None
