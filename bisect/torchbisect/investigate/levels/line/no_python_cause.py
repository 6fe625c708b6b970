"""What to say when no edit flips the result."""

from torchbisect.investigate.levels.line.edit_search import EditSearch
from torchbisect.investigate.levels.line.recorder import read_runs, recorded
from torchbisect.investigate.levels.line.study import Study
from torchbisect.lines import first_divergence
from torchbisect.model.records import Outcome, Parting, Stop
from torchbisect.model.words import count

MOST_UNTRIED = 1 / 3  # of the differences that ran, for the change to be called native


def verdict(search: EditSearch) -> Stop:
    ran = {c.differences[0] for c in search.ranked if len(c.differences) == 1}
    untried = len(ran - search.cleared())
    if untried <= MOST_UNTRIED * len(ran):
        tried = count(len(ran) - untried, "Python difference")
        found = f"undoing the {tried} that ran changes nothing" if ran else "no changed Python ran"
        return Stop("needs_build", f"{found}, so the change is probably native")
    found = f"{untried} of the {len(ran)} Python differences that ran cannot be undone cleanly"
    return Stop("needs_build", f"the change is native, or else in Python, where {found}")


def where_runs_part(study: Study) -> Parting | None:
    """The first operator that differs, or else the first line."""
    trials, job = study.narrowing.trials, study.job
    wanted = [
        (recorded(job, plain.timeout, "operators"), end)
        for plain, end in zip(study.recorded_jobs, study.ends, strict=True)
    ]
    (before, old), (after, new) = read_runs(trials, job, wanted, first_divergence.read_operators)
    # A dispatch mode can hide the change, as when Dynamo will not compile under one.
    if old and new and all(map(_is_alike, (before, after), study.outcomes)):
        [(_, again)] = read_runs(
            trials, job, wanted[:1], first_divergence.read_operators, attempt=1
        )
        if found := first_divergence.first_operator(old, again or {}, new):
            return found
    return first_divergence.first_line_apart(study.evidence)


def _is_alike(one: Outcome, other: Outcome) -> bool:
    return one.status == other.status and {s.type for s in one.signatures} == {
        s.type for s in other.signatures
    }
